"""The `drop` policy over the life of a step: a bad micro-batch may be followed by more before the update."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from ddp_sentinel import console
from ddp_sentinel.actions import drop
from ddp_sentinel.actions.skip import with_bad_gradients
from ddp_sentinel.compat.autograd import graph_leaves
from ddp_sentinel.compat.norms import norm_of
from ddp_sentinel.config import Options
from ddp_sentinel.core import policy
from ddp_sentinel.core.records import Finding
from ddp_sentinel.core.recovery import DropHistory, Dropped
from ddp_sentinel.core.step import StepState
from ddp_sentinel.diagnosis.case import StepContext
from ddp_sentinel.diagnosis.conclude import OTHER_THREADS, has_memory
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import counters
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.recording.forwards import MAX_MICRO_BATCHES
from ddp_sentinel.recording.micro_batches import BackwardRoots, MicroBatch


class Dropping:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._history = probe, DropHistory()
        self._checked: list[MicroBatch] = []
        self.dropped: Dropped | None = None
        """Of the step in progress. It is set on all ranks or on none."""
        self._usual_checks = 0
        self._marks: list[int] = []
        """Of the gradients, after the last backward or update."""
        self._at_start: list[int] = []
        self._has_foreign_gradients = False
        self._left_over: Tensor | None = None
        """The norm of the gradients before the step's first backward, if the loop has not cleared them all."""

    def _take_marks(self) -> list[int]:
        with console.best_effort("dropping micro-batches"):
            return self._probe.gradient_versions()
        return []

    def backward_starts(self, step: StepState, describe: Callable[[], BackwardRoots]) -> None:
        self._at_start = start = self._take_marks()
        if not step.backwards:
            # FSDP's gradients count no versions, so those that the loop has zeroed look untouched.
            marks = start if self._probe.sharded else self._marks
            is_untouched = [now for now, then in zip(start, marks, strict=False) if 0 <= now == then]
            with console.best_effort("dropping micro-batches"):
                self._left_over = norm_of(self._probe.gradients(), self._probe.device) if is_untouched else None
        if self.dropped and describe().is_from_model():
            self._scale(as_mean=False)

    def backward_stops(self, step: StepState, *, reached: bool, is_summing: bool) -> None:
        """A replay can make again only what the step's micro-batches have put into `.grad`."""
        if not is_summing:
            self._scale(as_mean=True)
        before, start, self._marks = self._marks, self._at_start, self._take_marks()
        if step.backwards and not self._probe.sharded:
            self._has_foreign_gradients |= start != before or not (reached or start == self._marks)

    def is_wanted(self, finding: str, options: Options, step: StepState) -> bool:
        rule = policy.RULES[finding]
        return options.policy == "drop" and rule.option == "policy" and not rule.incurable and not step.skip

    def excess(self, number: int) -> str | None:
        return self._history.excess(number, self._probe.collectives.rank)

    def remember(self, micro_batches: list[MicroBatch]) -> None:
        """A later fault in the step spoils their reduced gradients too."""
        if len(self._checked) <= MAX_MICRO_BATCHES:
            self._checked += micro_batches

    def attempt(
        self,
        incident: Incident,
        context: StepContext,
        finding: Finding,
        step: StepState,
        roots: list[Tensor],
        models: int,
    ) -> None:
        """Runs collectives, and writes the outcome into the incident."""
        own, rank, refusal = finding.stats.own, self._probe.collectives.rank, "the sentinel failed"
        with console.best_effort("dropping micro-batches"):
            refusal = self._obstacle(context, roots, models) or ""
        if finding.inspection.spoiled_weights:
            refusal = policy.SPOILED_WEIGHTS
        is_bad_here = not math.isfinite(own.norm + own.loss) or bool(finding.faults.keys() - {policy.DESYNC})
        is_culprit = any(culprit.rank == rank for culprit in incident.culprits)
        bad_step = drop.BadStep(
            self._checked,
            context.micro_batches,
            self.dropped.own if self.dropped else frozenset(),
            own,
            is_bad_here,
            may_be_overflow=own.scale > 0 and is_bad_here and not is_culprit,
            expects_more=step.checks < self._usual_checks,
        )
        outcome = drop.drop(self._probe, context.probes, context.recording, bad_step, refusal)
        if isinstance(outcome, str):
            spread = "innocent" in outcome and len(incident.culprits) < incident.world_size
            incident.skip_reason = outcome + ", since a collective in forward has spread the fault" * spread
            self.dropped = None
            if finding.inspection.bad_gradients:
                with console.best_effort("dropping micro-batches"):
                    drop.spoil_gradients(self._probe)
            return
        self.dropped, self._marks = outcome, self._take_marks()
        incident.action, incident.halt_reason = "dropped", None
        incident.dropped = {"micro_batches": outcome.lost, "of": outcome.total}
        with console.best_effort("undoing the step", protects=True):
            self._probe.buffers.restore(only_non_finite=not is_bad_here)
            self._probe.forget_bad_step()

    def _obstacle(self, context: StepContext, roots: list[Tensor], models: int) -> str | None:
        if reason := self._probe.declines_drop():
            return reason
        known = self._probe.covered() | set(map(id, (*self._probe.parameters(), *self._probe.outside)))
        others = [leaf for leaf in graph_leaves(roots) if id(leaf) not in known and isinstance(leaf, nn.Parameter)]
        if models > 1 or with_bad_gradients(others):
            return "the backward has spoiled another model's gradients too"
        if self._has_foreign_gradients or (self._left_over is not None and self._left_over.item() != 0):
            return "`.grad` holds more than this step's micro-batches, or the loop has changed it between them"
        if not context.recording.recorder.enabled:
            return "this version of torch cannot be recorded"
        if context.recording.trains_on_other_threads():
            return OTHER_THREADS
        if context.updates_in_backward:
            return "the optimizer runs inside backward"
        if len(self._checked) > MAX_MICRO_BATCHES:
            return f"the step has more than {MAX_MICRO_BATCHES} micro-batches"
        return None if has_memory(context, ending=False) else "a rank lacks the memory for a replay"

    def _scale(self, *, as_mean: bool) -> None:
        if (dropped := self.dropped) and dropped.is_scaled != as_mean:
            dropped.is_scaled = as_mean
            with console.best_effort("dropping micro-batches"):
                drop.scale_gradients(self._probe, dropped.factor if as_mean else 1 / dropped.factor)

    def more_have_come(self, micro_batches: list[MicroBatch]) -> None:
        """Runs a collective, in a step that has dropped some."""
        (count,) = self._probe.collectives.all_reduce_sum([sum(m.backward.is_from_model() for m in micro_batches)])
        if self.dropped:
            self.dropped.total += int(count)
        self._scale(as_mean=True)
        self._marks = self._take_marks()

    def has_nothing_left(self) -> bool:
        return self.dropped is not None and self.dropped.lost == self.dropped.total

    def end_step(self, number: int, step: StepState | None) -> None:
        """None if the loop has abandoned it."""
        dropped, self.dropped, self._checked = self.dropped, None, []
        self._marks, self._has_foreign_gradients, self._left_over = self._take_marks(), False, None
        if step is None:
            return
        self._usual_checks = step.checks
        if dropped and not step.is_skipped:
            self._history.add(number, dropped, step.backwards)
            counters.current.dropped_steps += 1
            counters.current.dropped_micro_batches += len(dropped.own)
