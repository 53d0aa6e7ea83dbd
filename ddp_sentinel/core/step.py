"""The phase of one optimizer step, and what was decided about it."""

import dataclasses
import enum
import math
from dataclasses import dataclass

from ddp_sentinel.core import policy
from ddp_sentinel.core.stats import SAME_DATA, SECOND_PASS, ReducedStats, StepStats

_MAX_PASSES = 4


class Phase(enum.Enum):
    OPEN = "no backward has been checked yet"
    CHECKED = "the ranks have checked a backward, and the update may run"
    SKIPPING = "the ranks have decided to leave the update out"
    CLOSED = "the optimizer has had its turn"


@dataclass(frozen=True)
class Skip:
    leads: bool
    """The incident was opened for this model, not for another in the same backward."""
    gradients_were_zero: bool = False
    related: frozenset[int] = frozenset()
    """The ids of the unwatched parameters that the bad backward reached."""


@dataclass
class StepState:
    phase: Phase = Phase.OPEN
    backwards: int = 0
    checks: int = 0
    gradients_kept: float = 1
    """As in `StepStats`."""
    after_cleared_skip: bool = False
    """The loop cleared a bad backward's gradients itself. It may have kept a copy, to combine with later ones."""
    after_cleared_spike: bool = False
    """That backward was a spike, and the next one may have had the same data."""
    awaits_repeat: bool = False
    """What looks like a second pass of this skipped step has been sound so far, and so may be a new step."""
    has_side_backward: bool = False
    """A backward ran that did not reach the model."""
    went_round: bool = False
    """Since the last check, a backward has given the model gradients without the wrapper's knowledge."""
    has_unread_gradients: bool = False
    """A backward that needs no reduction, such as a regulariser's, has followed the check."""
    is_counted: bool = False
    """It turned out to be the rest of the step before, which has been counted as skipped."""
    finding: str | None = None
    has_incident: bool = False
    skip: Skip | None = None
    skip_is_fresh: bool = False
    """The latest backward is one of this step, and no other has started since."""
    bad_gradients: bool = False
    spoiled_weights: bool = False
    """As in `Inspection`."""
    was_refused: bool = False
    """The library that runs the update has left it out by itself."""
    overflowed: bool = False
    """This rank's own gradients overflowed under a GradScaler."""
    loss: float = math.nan
    norm: float = math.nan
    agreed_norm: float = math.nan
    agreed_loss: float = math.nan
    """The greatest magnitude over the ranks, with the sign of this rank's."""
    scale: float = 0.0
    stats: ReducedStats | None = None

    @property
    def scaler_skips(self) -> bool:
        return self.bad_gradients and self.scale > 0

    @property
    def is_skipped(self) -> bool:
        """By the sentinel, by GradScaler or by the library."""
        return self.skip is not None or self.scaler_skips or self.was_refused

    def start_backward(self) -> None:
        self.skip_is_fresh = False

    def end_backward(self) -> int:
        """Return the number of the micro-batch that it was."""
        self.backwards += 1
        return self.backwards - 1

    def is_abandoned(self, agreed: StepStats) -> bool:
        """Whether the loop has dropped this step with no update, so that the backward of `agreed` starts another."""
        if self.phase is Phase.OPEN or agreed.gradients_kept >= SECOND_PASS:
            return False
        # Another bad pass over what may be the same data is the same fault.
        return not (self.skip and _is_bad(agreed) and agreed.gradients_kept == SAME_DATA and self.checks < _MAX_PASSES)

    def successor(self, backwards: int, *, same_data: bool) -> "StepState":
        """The step that these backwards have begun, after the loop abandoned this one."""
        was_skipped = self.skip is not None and self.skip.leads
        is_spike = was_skipped and self.finding == "spike" and same_data
        return StepState(
            backwards=backwards,
            checks=0 if was_skipped else self.checks,
            after_cleared_skip=was_skipped or self.after_cleared_skip,
            after_cleared_spike=is_spike or self.after_cleared_spike,
        )

    def limit_at_update(self) -> float:
        """The norm from which gradients that the loop has combined still hold the spike."""
        limit = self.stats.agreed.spike_limit if self.after_cleared_spike and self.stats and not self.scale else 0
        return limit or math.inf

    def check(self, stats: ReducedStats) -> None:
        """The ranks have reduced their stats. A decided skip stays in force."""
        self._move(Phase.SKIPPING if self.skip else Phase.CHECKED)
        own, agreed = self.stats = stats
        self.went_round = self.has_unread_gradients = False
        if self.skip and (self.awaits_repeat or agreed.gradients_kept == SECOND_PASS):
            self.awaits_repeat = not _is_bad(agreed)
        self.checks, self.skip_is_fresh = self.checks + 1, self.skip is not None
        self.scale, self.agreed_norm = agreed.scale, agreed.unscaled(agreed.norm)
        if self.finding is None:  # Later micro-batches hold the reduced fault, on every rank.
            self.loss, self.norm = own.loss, agreed.unscaled(own.norm)
            self.agreed_loss = -agreed.loss if own.loss < 0 else agreed.loss

    def inspect(self, stats: ReducedStats, inspection: policy.Inspection, finding: str | None) -> bool:
        """Return whether the finding is news."""
        if inspection.bad_gradients and not self.bad_gradients:
            self.bad_gradients, self.overflowed = True, self.scale > 0 and not math.isfinite(stats.own.norm)
        self.spoiled_weights = inspection.spoiled_weights
        self.awaits_repeat &= finding is None  # A guard may find the fault again, as in a buffer.
        if is_news := policy.is_news(finding, inspection):
            self.finding = finding
        return is_news

    def decide(self, finding: str, skip: Skip | None) -> None:
        """An incident was opened in this step. `skip` is None if it is only observed."""
        self.finding, self.has_incident = finding, True
        if skip is not None:
            self._move(Phase.SKIPPING)
            related = skip.related | self.skip.related if self.skip else skip.related
            self.skip, self.skip_is_fresh = dataclasses.replace(skip, related=related), True

    def mend(self) -> None:
        """The guilty micro-batches have been dropped, so the update may run and a later fault is news."""
        self.finding, self.has_incident, self.bad_gradients, self.overflowed = None, True, False, False

    def skip_at_update(self) -> None:
        """The optimizer was about to get non-finite gradients, after the checks had passed."""
        self._move(Phase.SKIPPING)
        self.skip, self.is_counted = Skip(leads=True), self.after_cleared_skip

    def close(self) -> bool:
        """Return whether the update was left out."""
        self._move(Phase.CLOSED)
        return self.is_skipped

    def _move(self, phase: Phase) -> None:
        if self.phase is Phase.CLOSED:
            raise RuntimeError(f"a closed step cannot become {phase.name}")
        self.phase = phase


def _is_bad(agreed: StepStats) -> bool:
    norm = agreed.unscaled(agreed.norm)
    return not math.isfinite(norm + agreed.loss) or policy.is_spike(agreed, norm, agreed.loss)
