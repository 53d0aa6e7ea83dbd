"""What goes into one rank's diagnosis, and what comes out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ddp_sentinel.compat.frames import Site
from ddp_sentinel.config import Options
from ddp_sentinel.core.rate_limit import TokenBucket
from ddp_sentinel.core.records import Finding, RankReport, RankSummary
from ddp_sentinel.core.verdict import Divergence, Verdict
from ddp_sentinel.incident import Culprit, Incident
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.recording.micro_batches import MicroBatch
from ddp_sentinel.recording.session import Recording


class FullDiagnosis(NamedTuple):
    step: int
    verdict: Verdict
    mend: str | None


@dataclass
class DiagnosisHistory:
    """What limits the diagnoses of one model."""

    incidents: TokenBucket = field(default_factory=lambda: TokenBucket(10, 30.0))
    backoffs: TokenBucket = field(default_factory=lambda: TokenBucket(3, 60.0))
    origins: dict[object, list[FullDiagnosis]] = field(default_factory=dict)


@dataclass(frozen=True)
class StepContext:
    """All that the stages of a bad step may know of the model."""

    step: int
    options: Options
    probe: Probe
    probes: list[Probe]
    """Of every watched model in the process."""
    recording: Recording
    micro_batches: list[MicroBatch]
    history: DiagnosisHistory
    in_half: bool
    updates_in_backward: bool
    divergence: Divergence | None = None
    unrest: str | None = None
    models: list[Any] = field(default_factory=list)
    """Those of `probes`, so that the collector frees none during a replay."""


@dataclass(frozen=True)
class Case:
    context: StepContext
    finding: Finding
    reports: list[RankReport]
    incident: Incident
    reduced_norms: dict[str, float]
    suspects: list[int]
    capsule_room: float
    """The bytes that this incident's capsules may take."""
    alone: bool = False
    """No other rank takes part, as in an evaluation or a rank that is dying."""
    raised_at: Site | None = None


@dataclass
class Conclusion:
    culprit: Culprit
    guilty: bool = False
    reproduced: bool = False
    failure: str | None = None
    """What made this rank end the diagnosis for all."""
    mend: str | None = None
    """What to change at the origin's line."""
    replays: int = 0
    seconds: float = 0.0
    capsule: Path | None = None
    capsule_bytes: int = 0

    def summary(self) -> RankSummary:
        culprit = self.culprit
        found = self.guilty, self.reproduced, culprit.stage, culprit.micro_batch, culprit.verdict
        return RankSummary(culprit.rank, *found, self.failure, self.replays, round(self.seconds, 4), self.capsule_bytes)
