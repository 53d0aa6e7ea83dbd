"""Updates with gradients that the wrapper has not reduced. The other ranks may be anywhere, so each decides alone."""

from collections.abc import Callable

from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.comm.store import SideChannel
from ddp_sentinel.core import drift
from ddp_sentinel.core.step import StepState
from ddp_sentinel.diagnosis.case import StepContext
from ddp_sentinel.engine.drift import DriftCheck
from ddp_sentinel.engine.local_faults import LocalFaults
from ddp_sentinel.guards.replicas import is_expert
from ddp_sentinel.incident import Incident
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.optimizers import UpdateTracker
from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.micro_batches import BackwardRoots, MicroBatch
from ddp_sentinel.report.publisher import is_local_rank_zero

_UNSYNCED = "an update followed a backward that reduced no gradients, as under no_sync"
_PAST_THE_LIBRARY = "the optimizer was stepped directly: call the engine's own step()"


class UnreducedUpdates:
    def __init__(self, probe: Probe, updates: UpdateTracker, check: DriftCheck, faults: LocalFaults) -> None:
        self._probe, self._updates, self._drift, self._faults = probe, updates, check, faults
        self._data: ForwardData | None = None
        self.known_outside: list[Tensor] = []

    def note_backward(self, step: StepState, describe: Callable[[], BackwardRoots]) -> None:
        """For one that went round the wrapper, whose forward no hook has seen."""
        is_of_data = True
        with console.best_effort("noting the loss"):
            micro = MicroBatch(0, describe(), [])
            self._data, is_of_data = (
                ForwardData(micro.batches()),
                micro.backward.is_from_model() or bool(micro.batches()),
            )
        # A function of the weights alone is the same on every rank.
        step.went_round |= is_of_data or not step.checks
        step.has_unread_gradients = True

    def warn_of_unwrapped(self) -> None:
        """Call it when the parameters outside the wrapper have been looked for again."""
        probe, (reason, advice) = self._probe, drift.UNWRAPPED
        self.known_outside = probe.outside
        with console.best_effort("the check for drift"):
            trained = {id(p) for p in probe.outside if p.grad is not None and not is_expert(p)}
            named = {shard.name for shard in probe.shards() if id(shard.parameter) in trained}
            names = console.some([name for name in probe.unwrapped() if name in named], 3)
            if names and probe.collectives.size > 1 and is_local_rank_zero():
                console.warn_once("unwrapped", f"each rank trains its own {names}: {reason}. Next: {advice}")

    def warn(self, step: StepState) -> None:
        """Under `strict` this does not return."""
        self._drift.seen = cause = drift.WENT_ROUND if step.went_round else drift.UNSYNCED
        if not step.went_round:
            console.lose_protection("unsynced", _PAST_THE_LIBRARY if self._probe.runs_update else _UNSYNCED)
        elif self._probe.collectives.size > 1:
            console.lose_protection("went round", f"{cause.reason}, and each rank decides alone. Next: {cause.advice}")

    def skip_if_bad(
        self, step: StepState, micro_batches: list[MicroBatch], context: Callable[[], StepContext], skips_in_a_row: int
    ) -> Incident | None:
        """Syncs with the device."""
        data, self._data = self._data, None
        if step.skip or self._probe.sharded or not self._updates.has_bad_gradients():
            return None
        step.skip_at_update()
        known = [data for micro in micro_batches for data in micro.data]
        return self._faults.in_unreduced_update(context(), known[-1] if known else data, skips_in_a_row)

    def find_drift(self, number: int, channel: SideChannel, context: Callable[[], StepContext]) -> Incident | None:
        with console.best_effort("the check for drift"):
            if faults := self._drift.compare_on_store(channel, number):
                return self._faults.in_drift(context(), faults)
        return None
