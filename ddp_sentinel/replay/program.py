"""The recorded calls that one micro-batch's loss depends on, ready to run again."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.functions import is_collective_call
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.recording.arguments import decode, shared_objects
from ddp_sentinel.recording.graph import Call, ModuleCall, Value
from ddp_sentinel.recording.micro_batches import BackwardRoots
from ddp_sentinel.recording.tape import outputs_of

_ALWAYS_COPIED = 1 << 16
PARTLY_RECORDED = "a part of the graph was built by code that is not recorded"
_NOT_RECORDED = "the loss was made by code that is not recorded, such as a compiled training step"


class Program:
    sent_from: Any = None
    """The device of the rank that recorded it, if it came from there."""

    def __init__(self, backward: BackwardRoots) -> None:
        self.roots: list[Value] = [value for value in backward.values if value is not None and value.call]
        if not self.roots or len(self.roots) < len(backward.values):
            raise CannotReplay(_NOT_RECORDED)
        self.seeds = backward.seeds
        """One for each root. With none, the step ended before backward, and only its forward is replayed."""
        self.made_seeds = {at: value for at, value in enumerate(backward.seed_values) if value and value.call}
        """Those that an earlier backward of the step made, as under a chunked loss."""
        self.scale = 1.0 if backward.scale is None else backward.scale.item()
        self.calls = _ancestors([*self.roots, *self.made_seeds.values()])
        inputs = (value for call in self.calls for value in call.inputs if value.call is None)
        self.outside: list[Value] = list(dict.fromkeys(inputs))
        self.fields: list[Value] = []
        """Those of `outside` that make up the batch."""
        self.compiled = any(call.runs_compiled_code for call in self.calls)
        self._alive = [value.held for value in self.outside]  # Some are only weakly held.
        if any(tensor is None for tensor in self._alive):
            raise CannotReplay(
                "a tensor that the step used is gone: it was made by code that is not recorded, left the model through "
                "a hook or a list, belongs to an earlier step, or did not fit max_held_mib"
            )
        self._modules = [call.function.module() for call in self.calls if isinstance(call.function, ModuleCall)]
        self.is_partial = any(value.held.grad_fn is not None for value in self.outside)  # type: ignore[union-attr]
        """Code that is not recorded built a part of the graph, which a replay takes as a constant."""
        if self.is_partial and not any(call.from_model for call in self.calls):
            raise CannotReplay(_NOT_RECORDED)
        if any(value.batches and value.is_stale() for value in self.outside):
            raise CannotReplay("the batch was changed in place by code that is not recorded")

    def shared_objects(self) -> list[Any]:
        """The modules and other objects of the job that a replay calls or is given."""
        found = [getattr(call.function, "__self__", None) for call in self.calls if call.compiled]
        found += [call.function.module() for call in self.calls if isinstance(call.function, ModuleCall)]
        found += shared_objects([(call.args, call.kwargs) for call in self.calls])
        return list({id(item): item for item in found if item is not None}.values())

    def unfaithful_reason(self, is_state: Callable[[Tensor], bool]) -> str | None:
        """Why a replay may differ from the step, if there is a reason."""
        if self.is_partial:
            return PARTLY_RECORDED
        for value in self.outside:
            if value.is_stale() and not is_state(value.held):  # type: ignore[arg-type]
                return "a tensor that the step used has been changed since"
        if self.fills_memory_unseen():
            return "the loop hands a tensor's memory to code that is not recorded"
        return None if self.fields else "no batch is known to feed the step"

    def fills_memory_unseen(self) -> bool:
        """Whether the loop itself runs a kernel outside the dispatcher, which no replay runs again."""
        return any(value.root.is_exposed for call in self.calls for value in call.inputs)

    def run(
        self,
        device: torch.device,
        stand_ins: Mapping[int, Tensor],
        replacements: Mapping[Value, Tensor],
        observer: Any,
        *,
        compiled: bool,
        hooks: Mapping[Value, list[Any]],
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """Run the forward part, and return the roots and the seeds of its backward.

        `stand_ins` maps the id of each of the model's tensors to what takes its place. The seeds are those of a loss
        scale of 1, so that what fails is no mere overflow of the scaler's.
        """
        outside = {value: _prepare(value, stand_ins, replacements) for value in self.outside}
        observer.starts(outside)
        results: dict[Call, list[Tensor]] = {}
        last_use = {value.call: call for call in self.calls for value in call.inputs}
        last_use.update({root.call: None for root in (*self.roots, *self.made_seeds.values())})  # type: ignore[misc]

        def tensor_of(value: Value) -> Tensor:
            return outside[value] if value.call is None else results[value.call][value.position]

        for call in self.calls:
            observer.site = call.site
            with _as_recorded(call, device, compiled):
                function = (compiled and call.compiled) or call.function
                kwargs = decode(call.kwargs or {}, tensor_of)
                if is_collective_call(function):
                    kwargs["async_op"] = False  # the wait for it was not recorded
                results[call] = outputs_of(run_call(function, decode(call.args, tensor_of), kwargs))
            for value in (value for value in hooks if value.call is call):
                for hook in hooks[value]:
                    tensor_of(value).register_hook(hook)
            for value in call.inputs:  # let go of activations as the user's own code did
                if last_use[value.call] is call and value.call in results:
                    del results[value.call]
        seeds = [seed if seed is None or self.scale == 1 else seed / self.scale for seed in self.seeds]
        for at, value in self.made_seeds.items():
            seeds[at] = tensor_of(value)
        return [tensor_of(root) for root in self.roots], seeds


def run_call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


ENTRY_POINT = run_call.__code__
"""The job's own stack lies beyond this frame, so a search for the user's line stops here."""


def _ancestors(roots: list[Value]) -> list[Call]:
    pending = [call for root in roots for call in (root.call, root.root.written_by) if call is not None]
    found = set(pending)
    while pending:
        call = pending.pop()
        for earlier in (*(value.call for value in call.inputs), *call.after):
            if earlier is not None and earlier not in found:
                found.add(earlier)
                pending.append(earlier)
    return sorted(found, key=lambda call: call.serial)


def _prepare(value: Value, stand_ins: Mapping[int, Tensor], replacements: Mapping[Value, Tensor]) -> Tensor:
    """A tensor that the replay may differentiate. Writes into one that is not copied here are undone afterwards."""
    held = value.held
    assert held is not None
    if id(held) in stand_ins:
        return stand_ins[id(held)]
    tensor = replacements.get(value, held).data
    if value.batches or value.written_by is not None or tensor.numel() <= _ALWAYS_COPIED:
        tensor = tensor.clone()
    if held.requires_grad:
        tensor.requires_grad_()
    return tensor.clone() if held.requires_grad and value.written_by is not None else tensor


@contextlib.contextmanager
def _as_recorded(call: Call, device: torch.device, compiled: bool) -> Iterator[None]:
    if call.random is not None:
        call.random.restore(device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
        if call.autocast is not None or torch.is_autocast_enabled(device.type):
            # Compiled code guards on the cache. Elsewhere it would hand out casts of the failed step.
            cache = None if compiled else False
            stack.enter_context(torch.autocast(device.type, call.autocast, call.autocast is not None, cache))
        yield
