"""Run a capsule's program, and note what came out."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_sentinel.capsule import allowed_ops, portable
from ddp_sentinel.capsule.memory import Memory, Target
from ddp_sentinel.capsule.reader import Capsule, Gradient, Load, Loss, OpCall
from ddp_sentinel.capsule.values import magnitude, parts_in, shown_value
from ddp_sentinel.capsule.writer import digest
from ddp_sentinel.compat import ops, rng
from ddp_sentinel.compat.norms import is_finite
from ddp_sentinel.compat.trees import instances_in
from ddp_sentinel.errors import FormatError, SentinelError

_WATCHED_BUFFER_ELEMENTS = 1 << 16


@dataclass
class Observations:
    loss: float | None = None
    loss_sha256: str | None = None
    contributions: list[float] = field(default_factory=list)
    """The norm of each gradient as it reached a parameter, in the order of the recording."""
    gradients: list[tuple[str, float]] = field(default_factory=list)
    """Each parameter's name and the norm of its whole gradient."""
    non_finite_buffers: list[str] = field(default_factory=list)
    non_finite_calls: list[OpCall] = field(default_factory=list)
    """Filled only when tracing."""
    stand_ins: set[str] = field(default_factory=set)
    other_draws: set[str] = field(default_factory=set)
    """Random ops that could not be given the job's random numbers."""


class Machine:
    def __init__(
        self, capsule: Capsule, target: Target, custom_allowed: bool, trace: bool, stop: int | None = None
    ) -> None:
        """The instruction at `stop` and those after it do not run, and their ops need not exist here."""
        self._capsule, self._target, self._trace = capsule, target, trace
        self._program = capsule.program[:stop]
        calls = [step for step in self._program if isinstance(step, OpCall)]
        names = dict.fromkeys(call.op for call in calls)
        try:  # Check every op and every size before anything runs.
            self._ops = {name: allowed_ops.resolve(name, custom_allowed) for name in names}
            for call in calls:
                op = self._ops[call.op]
                allowed_ops.check_enums(op, ops.traits(op).named(call.args, call.kwargs))
            self.memory = Memory(capsule.program, target)
        except ValueError as error:
            raise FormatError(f"cannot read the capsule {capsule.folder}: {error}") from None
        self._awaited = Counter(step.parameter for step in capsule.program if isinstance(step, Gradient))
        self._sums: dict[int, torch.Tensor] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        self._seen = Observations()

    def run(self) -> Observations:
        for position, step in enumerate(self._program):
            try:
                if isinstance(step, OpCall):
                    self._call(step, position)
                elif isinstance(step, Load):
                    self._load(step)
                elif isinstance(step, Gradient):
                    self._gradient(step)
                elif isinstance(step, Loss):
                    loss = self.memory.fetch(step.value)
                    self._seen.loss, self._seen.loss_sha256 = shown_value(loss), digest(loss)
            except SentinelError:
                raise
            except Exception as error:
                raise allowed_ops.CannotRun(self._explain(step, error)) from error
            self.memory.release(position)
        self._seen.non_finite_buffers = [name for name, tensor in self._buffers.items() if not is_finite(tensor)]
        return self._seen

    def _explain(self, step: object, error: Exception) -> str:
        what = f"{step.op}{f' ({step.at})' if step.at else ''}" if isinstance(step, OpCall) else "loading a tensor"
        hint = f"; it was recorded on {self._target.recorded.type}, so try it there" if self._target.moved else ""
        first_line = str(error).strip().partition("\n")[0][:300]
        return f"{what} failed on {self._target.device}: {type(error).__name__}: {first_line}{hint}"

    def _load(self, step: Load) -> None:
        data = self._capsule.blob(step.blob, step.into.dtype)
        self.memory.store(step.into, data)
        # BatchNorm's statistics can go bad while the loss and the gradients stay finite.
        small = step.into.numel <= _WATCHED_BUFFER_ELEMENTS
        if step.name and not re.match(r"batch($|[.\[])", step.name) and small and is_finite(data):
            self._buffers[step.name] = self.memory.fetch(step.into, writable=True)

    def _gradient(self, step: Gradient) -> None:
        gradient = self.memory.fetch(step.value)
        norm = magnitude(gradient)
        self._seen.contributions.append(norm)
        self._awaited[step.parameter] -= 1
        if step.parameter in self._sums:  # Reentrant checkpoints deliver a shared parameter's gradient in parts.
            gradient = self._sums.pop(step.parameter) + gradient
            norm = magnitude(gradient)
        if self._awaited[step.parameter]:
            self._sums[step.parameter] = gradient.clone()
        else:
            self._seen.gradients.append((step.name, norm))

    def _call(self, step: OpCall, position: int) -> None:
        op = self._ops[step.op]
        traits = ops.traits(op)
        # The random numbers of a seed depend on the device and the dtype, so draw them as the job did.
        as_recorded = traits.draws and step.rng is not None and step.rng[0].type in ("cpu", self._target.device.type)
        fetched = {
            name: self.memory.fetch(value, writable=name in traits.written)
            for name, value in traits.named(step.args, step.kwargs)
        }
        if "pin_memory" in fetched:
            fetched["pin_memory"] = None
        self._seed(step, as_recorded, fetched)
        with torch.set_grad_enabled(step.grad_mode):
            result = self._draw(op, step, fetched) if as_recorded else self._invoke(op, step, fetched)
        tensors = list(parts_in(result))
        for view, tensor in zip(step.results, tensors, strict=False):
            if view is not None and self.memory.is_needed_after(view, position):
                self.memory.store(view, tensor)
        if self._trace and not all(map(is_finite, [*tensors, *instances_in([fetched.get(n) for n in traits.written])])):
            self._seen.non_finite_calls.append(step)

    def _drawing_device(self, recorded: torch.device) -> torch.device:
        return recorded if recorded.type == "cpu" else self._target.device

    def _seed(self, step: OpCall, as_recorded: bool, fetched: dict[str, Any]) -> None:
        if step.rng is None:
            return
        recorded, blob = step.rng
        if as_recorded or self._target.place(recorded).type == recorded.type:
            rng.set_state(self._drawing_device(recorded), self._capsule.blob(blob, torch.uint8))
        elif step.op.startswith("aten.") and ("attention" not in step.op or fetched.get("dropout_p")):
            self._seen.other_draws.add(step.op)

    def _draw(self, op: Any, step: OpCall, fetched: dict[str, Any]) -> Any:
        assert step.rng is not None
        device, traits = self._drawing_device(step.rng[0]), ops.traits(op)
        restored = {}
        for name, recorded in traits.named(step.args, step.kwargs):
            value = fetched[name]
            if isinstance(value, torch.Tensor):
                value = value.to(device, getattr(recorded, "dtype", value.dtype))
            elif isinstance(value, (torch.dtype, torch.device)):
                value = recorded if isinstance(value, torch.dtype) else device
            restored[name] = value
        result = _apply(op, op, step, restored)
        for name in traits.written & fetched.keys():
            if restored[name] is not fetched[name]:
                fetched[name].copy_(restored[name])
        return result

    def _invoke(self, op: Any, step: OpCall, fetched: dict[str, Any]) -> Any:
        function = portable.stand_in(op, self._target.moved, self._target.fp32)
        if function is None:
            try:
                return _apply(op, op, step, fetched)
            except NotImplementedError:
                if (function := portable.decomposition(op)) is None:
                    raise
        if "softmax" not in step.op:  # Softmax's stand-in calls the same kernel.
            self._seen.stand_ins.add(step.op)
        if fetched.get("dropout_p"):
            self._seen.other_draws.add(step.op)
        return _apply(function, op, step, fetched)


def _apply(function: Any, op: Any, step: OpCall, named: dict[str, Any]) -> Any:
    positional = [named[name] for name in ops.traits(op).arguments[: len(step.args)]]
    return function(*positional, **{name: named[name] for name in step.kwargs})
