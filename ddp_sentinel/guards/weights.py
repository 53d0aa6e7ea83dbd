"""Non-finite weights and optimizer state, found without a scan on every step."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.norms import is_finite, norm_of
from ddp_sentinel.compat.tensors import float_values, local
from ddp_sentinel.core import policy
from ddp_sentinel.core.records import Fault
from ddp_sentinel.core.stats import ReducedStats
from ddp_sentinel.core.step import StepState
from ddp_sentinel.guards.base import Guard
from ddp_sentinel.probes.base import Shard
from ddp_sentinel.probes.buffers import slots_of
from ddp_sentinel.recording.micro_batches import MicroBatch
from ddp_sentinel.replay.operands import rows_of

SCAN_EVERY = 100
_FIRST_UPDATES = 2
_CHECKED_SAVES_IN_A_ROW = 6


class WeightGuard(Guard):
    finding = policy.STATE

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.due = True
        self._updates = 0
        """Since the start, or since weights were last loaded."""
        self._unscanned_updates = 0
        self._last_update_step = 0
        self._checked_for_saving = self._saves = self._usual_saves = self._saves_in_a_row = 0
        self._saved_at, self._has_named_unscanned = -2, False
        self._clean_at = 0
        """The count of updates at the last scan that was clean."""
        self._versions: tuple[list[Tensor], list[int]] = [], []
        """The parameters after the last update, and their versions then."""
        self._finite_in: int | None = None
        """The step at whose bad backward the weights were finite, if no update has run since."""
        self._awaits_return = False
        """The loop has made them non-finite inside a step, and they have not been seen finite since."""
        self._accepted: dict[str, int] = {}
        """How many non-finite values a tensor held during a clean step: those are there on purpose."""
        self.probe.patches.on_undo(self._forget_versions)
        self._risky_norm = math.inf
        self.found: Fault | None = None
        """A fault that this rank has mended alone. The next step reports it, so that all ranks roll back."""

    def _forget_versions(self) -> None:
        self._versions = [], []

    def note_load(self) -> None:
        self.due, self._updates, self._unscanned_updates, self._checked_for_saving = True, 0, 0, 0
        self._clean_at, self._finite_in = 0, None

    def after_update(self, number: int, step: StepState) -> None:
        self._updates += 1
        self._unscanned_updates += 1
        self._last_update_step, self._finite_in = number, None
        routine = self._updates <= _FIRST_UPDATES or self._unscanned_updates >= SCAN_EVERY
        self.due |= routine or step.has_incident or step.agreed_norm >= self._risky_norm
        self._versions = self._trained_versions()

    def signal(self) -> Tensor | None:
        if self.found:
            return torch.full((), math.inf, device=self.probe.device)
        if not self.due:
            return None
        self.due, self._unscanned_updates = False, 0
        return self.state_norm()

    def inspect(self, stats: ReducedStats) -> Fault | None:
        if self.found:
            found, self.found = self.found, None
            return found
        if math.isfinite(stats.agreed.norm + stats.agreed.loss):
            return None if math.isfinite(stats.agreed.signals[self.finding]) else self.find(step_is_bad=False)
        # An optimizer inside backward has already applied this very step's bad gradients.
        if self.updates.run_in_backward():
            return None
        if (fault := self._scan_bad_step()) is None:
            self._finite_in, self._awaits_return = int(stats.agreed.step), False
        return fault

    def _scan_bad_step(self) -> Fault | None:
        norm = self.state_norm()
        return None if norm is None or math.isfinite(norm.item()) else self.find(step_is_bad=True)

    def _trained_versions(self) -> tuple[list[Tensor], list[int]]:
        """A version rises with each write, but for one through `.data`. Those of shards say nothing."""
        trained = [] if self.probe.sharded else [each for each in self.probe.parameters() if each.requires_grad]
        return trained, [parameter._version for parameter in trained]

    def after_unchecked_backward(self) -> None:
        self.forwards.unchecked[-1].weight_versions = self._trained_versions()

    def before_later_forward(self) -> None:
        """A forward may write to weights too, as an embedding with `max_norm` does. That is not the loop's write."""
        micro = self.forwards.unchecked[-1]
        if micro.weight_versions is not None:
            versions, micro.weight_versions = zip(*micro.weight_versions, strict=True), None
            micro.written_after = frozenset([id(weight) for weight, then in versions if weight._version != then])

    def spoiled_in_step(self, stats: ReducedStats) -> list[MicroBatch] | None:
        """If the loop has added bad gradients to the weights, as SAM does: the unchecked micro-batches before that.

        It may yet put the weights back, so the verdict on them waits for the next step. Syncs with the device.
        """
        if math.isfinite(stats.own.loss) or self._awaits_return or self.updates.run_in_backward():
            return None
        micros = self.forwards.unchecked
        before = next((micros[: at + 1] for at, micro in enumerate(micros) if micro.written_after), [])
        follows_backoff = stats.agreed.scale > 0 and self._finite_in == stats.agreed.step
        if not (follows_backoff or before) or (fault := self._scan_bad_step()) is None:
            return None
        if not follows_backoff:
            written = {shard.name for shard in self.probe.shards() if id(shard.parameter) in before[-1].written_after}
            if fault.stage == "optimizer" or not fault.parameters or not written.issuperset(fault.parameters):
                return None
        self.due = self._awaits_return = True
        self._checked_for_saving = -1
        return [] if follows_backoff else before

    def step_closes(self) -> None:
        self._awaits_return = self._awaits_return and self._scan_bad_step() is not None

    def before_saving(self) -> Fault | None:
        """One read and one sync. Before the first update the weights may still await their checkpoint.

        A loop that calls `state_dict()` after every update keeps an average, and is soon left alone.
        """
        if self._saved_at != self._updates:
            self._saves_in_a_row = self._saves_in_a_row + 1 if self._saved_at == self._updates - 1 else 1
            self._saved_at, self._usual_saves, self._saves = self._updates, self._saves, 0
        self._saves += 1
        is_routine = self._saves_in_a_row > (1 if self.probe.sharded else _CHECKED_SAVES_IN_A_ROW)
        if self._checked_for_saving == self._updates or (is_routine and self._saves <= self._usual_saves):
            return None
        if (fault := self._scan()) is None:
            self._checked_for_saving = self._updates
        return fault

    def is_clean(self) -> bool:
        """One read and one sync. If it is not, the next step reports the fault."""
        self.due |= (fault := self._scan()) is not None
        self._unscanned_updates = 0  # This stands in for the routine scan.
        return fault is None

    def _scan(self) -> Fault | None:
        norm = self.state_norm()
        fault = None if norm is None or math.isfinite(norm.item()) else self.find(step_is_bad=False)
        if fault is None:
            self._clean_at = self._updates
        return fault

    def state_norm(self) -> Tensor | None:
        """The norm of the weights, the optimizer's state and the buffers, on the device."""
        shards = list(self.probe.shards())
        floats = {
            shard.weight.dtype for shard in shards if shard.weight.is_floating_point() and shard.parameter.requires_grad
        }
        # Near the root of the dtype's range a second moment can overflow while the weights stay finite.
        self._risky_norm = min((math.sqrt(torch.finfo(dtype).max) / 16 for dtype in floats), default=math.inf)
        tensors = [shard.weight for shard in shards] + [t for shard in shards for _, t in self._state_of(shard)]
        tensors += [tensor for _, tensor in (*self._buffers_before(), *self._state_of_copies())]
        if unscanned := [shard.name for shard in shards if float_values(shard.weight) is None]:
            self._name_unscanned(unscanned)
        return norm_of([part for tensor in tensors for part in float_values(tensor) or ()], self.probe.device)

    def _name_unscanned(self, names: list[str]) -> None:
        if not self._has_named_unscanned and self.probe.collectives.rank == 0:
            console.say(f"not scanned for NaN, since their type hides their values: {console.some(names, 3)}")
        self._has_named_unscanned = True

    def _state_of(self, shard: Shard) -> Iterator[tuple[str, Tensor]]:
        for optimizer in self.probe.optimizers:
            for key, value in optimizer.state.get(shard.parameter, {}).items():
                if isinstance(value, Tensor) and value.shape == shard.parameter.shape:
                    yield key, local(value) if shard.span is None else local(value)[shard.span]

    def _state_of_copies(self) -> Iterator[tuple[str, Tensor]]:
        """The optimizer's state, where a library gives it flat copies of the weights."""
        for optimizer in self.probe.optimizers if self.probe.runs_update else ():
            for state in optimizer.state.values():
                yield from ((key, value) for key, value in state.items() if isinstance(value, Tensor) and value.dim())

    def _buffers_before(self) -> list[tuple[str, Tensor]]:
        saved = {slot.name: before for slot, _, before in self.probe.buffers.saved()}
        buffers = ((slot.name, saved.get(slot.name, slot.get())) for slot in slots_of(self.probe.module))
        return [(name, local(tensor)) for name, tensor in buffers if tensor is not None]

    def find(self, *, step_is_bad: bool) -> Fault | None:
        """An exact check of this rank's state. Syncs with the device; runs no collective."""
        shards, made_by_update, moments = [], False, []
        for shard in self.probe.shards():
            bad_moments = [key for key, t in self._state_of(shard) if _bad_part(t) is not None]
            if self._is_bad_weight(shard, step_is_bad) or (bad_moments and shard.name not in self._accepted):
                shards.append(shard)
                moments += bad_moments
                made_by_update |= self._update_could_make(shard, bool(bad_moments))
        if of_copies := [key for key, tensor in self._state_of_copies() if _bad_part(tensor) is not None]:
            moments, made_by_update = moments + of_copies, self._updates > 0
        names = [shard.name for shard in shards]
        buffers = [name for name, t in self._buffers_before() if self._is_bad_buffer(name, t, step_is_bad)]
        if made_by_update:
            also = f", and so is the optimizer's {', '.join(dict.fromkeys(moments))}" if moments else ""
            reason = f"the weights are non-finite after an update{also}"
            if all(_bad_part(shard.weight) is None for shard in shards):
                reason = f"the optimizer's {moments[0]} overflowed, which freezes these weights for good"
            advice = _advice_for_update([] if self.probe.runs_update else shards)
            fault = Fault("optimizer", "numerics", reason, advice, names, buffers, step=self._last_update_step)
            is_torchs = all(
                type(optimizer).__module__.startswith("torch.optim.") for optimizer in self.probe.optimizers
            )
            if (
                moments
                or self.probe.sharded
                or not is_torchs
                or not self.probe.covered() >= {id(s.parameter) for s in shards}
            ):
                return fault
            reason = "the weights are non-finite here, and finite on replicas that have made the same update"
            advice = "resume from the last checkpoint, and look at the code that writes to these weights on this rank"
            return fault._replace(if_alone=Fault("state", "state", reason, advice, names, buffers))
        unsaved = set(buffers) - {slot.name for slot, _, _ in self.probe.buffers.saved()}
        if step_is_bad and self._updates and not names and unsaved and self.forwards.unchecked:
            reason = "a large buffer that had not changed before is non-finite, and there is no copy to go back to"
            advice = "resume from the last checkpoint; this step's batch may have spoiled the buffer"
            data = self.forwards.unchecked[-1].data
            return Fault(reason=reason, advice=advice, buffers=buffers, data=data[-1] if data else None)
        return self._bad_state(shards, buffers) if shards or buffers or moments else None

    def _bad_state(self, shards: list[Shard], buffers: list[str]) -> Fault:
        names, step = [shard.name for shard in shards], None
        bad = _bad_part(shards[0].weight) if shards and not self.probe.sharded else None
        rows = rows_of(bad) if bad is not None and bad.shape == shards[0].weight.shape else ""
        reason = f"{names[0]} holds non-finite values in {rows}" if rows else "the model holds non-finite values"
        advice = "check the checkpoint, and that every layer is initialised after a meta-device build"
        unscanned = [
            shard for shard in shards if self._was_last_written_by_update(shard) and self._clean_at < self._updates
        ]
        if shards and self._finite_in is not None:
            reason += f", written since the bad backward of step {self._finite_in}"
            advice = "resume from the last checkpoint, and look at the code that writes to these weights"
        elif not self._updates:
            reason += ", and no update has run since they were made or loaded"
        elif not unscanned:
            reason += ", and no update made them"
        else:
            reason += ", which the last update or a write through .data has made"
            advice = "resume from the last checkpoint, and look at the code that writes to these weights"
            # An optimizer of torch's would have spoiled its moments too.
            if any(not type(optimizer).__module__.startswith("torch.") for optimizer in self.probe.optimizers):
                step = self._last_update_step
        return Fault("state", "state", reason, advice, names, buffers, step=step)

    def _is_bad_weight(self, shard: Shard, step_is_bad: bool) -> bool:
        if (weight := _bad_part(shard.weight)) is None:
            return False
        trained = shard.parameter.requires_grad
        if bool(weight.isnan().any()):
            return self._is_unaccepted(shard.name, weight, trained or step_is_bad, step_is_bad)
        # An inf may be the user's own mask. An update that overflows has a cause, and spoils more than a mask does.
        above, below = bool(weight.isposinf().any()), bool(weight.isneginf().any())
        fills_it = bool(weight.isinf().all()) and not self.probe.sharded
        overflowed = self._updates > 0 and (self._is_fragile(shard) or (above and below) or fills_it)
        explains_step = step_is_bad and (above or not self._updates)
        return self._is_unaccepted(shard.name, weight, trained and (overflowed or explains_step), step_is_bad)

    def _is_bad_buffer(self, name: str, buffer: Tensor, step_is_bad: bool) -> bool:
        if (tensor := _bad_part(buffer)) is None:
            return False
        # Training never reads BatchNorm's statistics, so a clean step does not clear them.
        statistics = name.rpartition(".")[2] in ("running_mean", "running_var")
        return self._is_unaccepted(
            name, tensor, statistics or (step_is_bad and bool(tensor.isnan().any())), step_is_bad
        )

    def _is_unaccepted(self, name: str, tensor: Tensor, suspect: bool, step_is_bad: bool) -> bool:
        count = int((~tensor.isfinite()).sum())
        if not suspect and (not step_is_bad or name not in self._accepted):
            self._accepted[name] = count
        return suspect and count > self._accepted.get(name, 0)

    def _groups_of(self, shard: Shard) -> list[dict[str, Any]]:
        groups = (group for optimizer in self.probe.optimizers for group in optimizer.param_groups)
        is_copied = self.probe.runs_update
        return [group for group in groups if is_copied or any(p is shard.parameter for p in group["params"])]

    def _was_last_written_by_update(self, shard: Shard) -> bool:
        parameter = shard.parameter
        written_since = self._finite_in is not None or any(
            p is parameter and p._version != then for p, then in zip(*self._versions, strict=True)
        )
        return parameter.requires_grad and not written_since and bool(self._updates and self._groups_of(shard))

    def _update_could_make(self, shard: Shard, bad_moments: bool) -> bool:
        if bad_moments or self.probe.runs_update or not self._was_last_written_by_update(shard):
            return bad_moments and self._updates > 0 and shard.parameter.requires_grad
        # A bad gradient would have spoiled the moments too. Without them only the arithmetic is left.
        return self._is_fragile(shard) or not any(True for _ in self._state_of(shard))

    def _is_fragile(self, shard: Shard) -> bool:
        risky = (group.get("eps") == 0 or not float(group.get("lr") or 0) < 1e3 for group in self._groups_of(shard))
        return shard.weight.dtype is torch.float16 or any(risky)


def _advice_for_update(shards: list[Shard]) -> str:
    if any(shard.weight.dtype is torch.float16 for shard in shards):
        return "keep the weights in fp32 and use autocast: in fp16 Adam's eps is 0 and its moments overflow"
    return "resume from the last checkpoint; check the learning rate, eps, and what clipping does to the gradients"


def _bad_part(tensor: Tensor) -> Tensor | None:
    """The first of its plain tensors that holds NaN or inf, in a dtype that every op takes. Syncs with the device."""
    bad = next((part for part in float_values(tensor) or () if not is_finite(part)), None)
    return bad.float() if bad is not None and bad.element_size() == 1 else bad
