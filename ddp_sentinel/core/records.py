"""The frozen records that pass between the stages of a bad step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ddp_sentinel.core.policy import Decision, Inspection
from ddp_sentinel.core.stats import ReducedStats
from ddp_sentinel.core.verdict import Divergence
from ddp_sentinel.incident import Culprit, Origin, Sample


class GuiltyRows(NamedTuple):
    """The part of a batch that a pipeline's guilty micro-batches were cut from."""

    numbers: Sequence[int]
    of: int
    hold_bad_values: bool


class Fault(NamedTuple):
    """What a guard or a probe found on this rank."""

    stage: str | None = None
    verdict: str = "unknown"
    reason: str | None = None
    advice: str | None = None
    parameters: Sequence[str] = ()
    buffers: Sequence[str] = ()
    samples: Sequence[Sample] = ()
    chain: Sequence[Origin] = ()
    micro_batch: int | None = None
    step: int | None = None
    """The step that caused it, if that is an earlier one."""
    data: Any = None
    """The `ForwardData` whose samples are to be named."""
    pipeline_stage: int | None = None
    rows: GuiltyRows | None = None
    if_alone: Any = None
    """The `Fault` that it is instead, if other replicas have made the same update and are sound."""

    def describe(self, culprit: Culprit) -> None:
        culprit.stage, culprit.verdict, culprit.reason = self.stage, self.verdict, self.reason
        culprit.advice, culprit.micro_batch, culprit.chain = self.advice, self.micro_batch, list(self.chain)
        culprit.pipeline_stage = self.pipeline_stage
        culprit.parameters, culprit.buffers, culprit.samples = (
            list(self.parameters),
            list(self.buffers),
            list(self.samples),
        )


@dataclass(frozen=True)
class Finding:
    """Something is wrong. `name`, `inspection` and `stats.agreed` are the same on every rank."""

    name: str
    inspection: Inspection
    stats: ReducedStats
    norms: Mapping[str, float] = field(default_factory=dict)
    """Of this rank's part of each reduced gradient, as scaled."""
    faults: Mapping[str, Fault] = field(default_factory=dict)
    """What this rank's guards found, by the name of the finding."""


class RankReport(NamedTuple):
    """What one rank knows before any replay. Every rank gets all reports, so they stay small."""

    rank: int
    step: int = 0
    decision: Decision = Decision("observed")
    norm: float = 0.0
    """Unscaled."""
    loss: float = 0.0
    bad_gradients: bool = False
    findings: tuple[str, ...] = ()
    """Those of its own guards."""
    bad_fields: tuple[str, ...] = ()
    """The fields of its batches that hold NaN or inf."""
    conventions: tuple[str, ...] = ()
    """Those that hold an inf on purpose, as `name=-inf`."""
    declines_replay: str | None = None
    host: str = ""
    node: str = ""
    device: str = ""
    run: str = ""
    token: str = ""
    """For the incident's id. The first rank's is used."""
    earlier: tuple[int, str] | None = None
    """The step and the id of its last incident."""
    norms: Sequence[float] = ()
    losses: Sequence[float] = ()
    divergence: Divergence | None = None
    may_be_alone: bool = False
    """Its fault has an `if_alone`."""
    may_drop: bool = False
    copies: tuple[int, ...] = ()
    """The steps that it can roll back to."""
    last_good: int | None = None
    """If its run has turned, or the replicas have parted."""
    drifts: bool = False

    @property
    def bad_loss(self) -> bool:
        return not math.isfinite(self.loss)


class RankSummary(NamedTuple):
    """The part of a rank's conclusion that every other rank gets."""

    rank: int
    guilty: bool
    reproduced: bool
    stage: str | None
    micro_batch: int | None
    verdict: str
    failure: str | None
    replays: int
    seconds: float
    capsule_bytes: int
