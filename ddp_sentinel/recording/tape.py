"""Turns torch calls into the recording, and knows which Value each live tensor is."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ddp_sentinel.compat import frames
from ddp_sentinel.compat.rng import RandomState
from ddp_sentinel.compat.trees import tensors_of
from ddp_sentinel.recording.arguments import encode
from ddp_sentinel.recording.budget import Budget
from ddp_sentinel.recording.graph import Batch, Call, Value

MAX_CALLS = 20_000
_MAX_LINEAGE = 64
_MOVES_ROWS = frozenset(("index_select", "gather", "take_along_dim", "sort", "flip", "roll", "cat", "concat"))
_KEEPS_ROWS = (slice, type(...), type(None))


def outputs_of(result: Any) -> list[Tensor]:
    return [result] if type(result) is Tensor or isinstance(result, Tensor) else tensors_of(result)


class Tape:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.device = torch.device("cpu")
        self.calls = 0
        """Since the last backward."""
        self.scalars: collections.deque[Tensor] = collections.deque(maxlen=4)
        """The latest scalars that need a gradient. If no backward follows, they tell whether the loss was finite."""
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        """Only copies of it are iterated, since another thread's update may end the step."""
        self._written: list[Value] = []
        """Each is in a cycle with the call that wrote it, which `end_step` breaks."""
        self.hooks: weakref.WeakKeyDictionary[Value, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()
        """The gradient hooks that the loop has registered. Each lives as long as its graph."""

    def find(self, tensor: Tensor) -> Value | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def find_with_graph(self, tensor: Tensor) -> Value | None:
        """None also for the result of a custom autograd Function of which only the insides were recorded."""
        value = self.find(tensor)
        if value is None or value.call is None or value.call.grad_enabled:
            return value
        return None if tensor.grad_fn is not None and value.root.written_by is None else value

    def _bind(self, tensor: Tensor, value: Value) -> Value:
        # A weak reference would stop torch from swapping a parameter.
        reference: Any = (
            (lambda: tensor) if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter) else weakref.ref(tensor)
        )
        self._values[id(tensor)] = reference, value
        return value

    def value_of(self, tensor: Tensor, kept_for: tuple[Batch, ...] = ()) -> Value:
        value = self.find_with_graph(tensor)
        if value is None:
            value = self._bind(tensor, Value(None, 0, (), False))
        elif value.call is not None or value.written_by is not None:
            return value
        elif value.held is not tensor or value.is_stale():  # Earlier calls keep the value that they saw.
            value = self._add_field(tensor, value.batches)
        elif not value.is_released:
            return value
        value.hold(tensor).kept_for = value.batches or kept_for
        if tensor.grad_fn is not None:  # An activation of unrecorded code would keep its whole graph.
            value.release()
        elif not isinstance(tensor, nn.Parameter):
            self.budget.hold(value, tensor)
        return value

    def add_batch(self, batch: Batch, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            value = self._add_field(tensor, (batch,)).hold(tensor)
            if batch.released:
                value.release()

    def _add_field(self, tensor: Tensor, batches: tuple[Batch, ...]) -> Value:
        value = self._bind(tensor, Value(None, 0, batches, False))
        for batch in batches:
            batch.fields.append(weakref.ref(value))
        return value

    def restart_from(self, inputs: Any) -> None:
        """Treat a model's inputs as the batch, since no loader delivered them."""
        for tensor in tensors_of(inputs):
            value = self.find(tensor)
            if value is not None and not (value.batches or value.from_model or tensor.requires_grad):
                del self._values[id(tensor)]

    def live_results(self) -> list[tuple[Tensor, Value]]:
        """The tensors that were computed from a model's output and are still alive, the latest first."""
        known = (
            (reference(), value) for reference, value in self._values.copy().values() if value.from_model and value.call
        )
        alive = [(tensor, value) for tensor, value in known if tensor is not None]
        return sorted(alive, key=lambda pair: -pair[1].call.serial)  # type: ignore[union-attr]

    def touches_data(self, args: Any, kwargs: Any) -> bool:
        values = map(self.find, tensors_of((args, kwargs)))
        return any(value is not None and (value.batches or value.from_model) for value in values)

    def start(self, function: Any, args: Any, kwargs: Any) -> Call:
        device_type = self.device.type
        autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        call = Call(function, frames.users_line(), autocast)
        self.calls += 1
        call.args = self.add_inputs(call, args)
        call.kwargs = self.add_inputs(call, kwargs) if kwargs else None
        return call

    def add_inputs(self, call: Call, arguments: Any) -> Any:
        """Return the arguments, encoded."""

        def note(tensor: Tensor) -> Value:
            value = self.value_of(tensor, call.batches)
            call.inputs.append(value)
            _inherit(call, value)
            if (write := value.root.written_by) is not None:
                call.after.append(write)
                _inherit(call, write)
            return value

        return encode(arguments, note)

    def note_random(self, call: Call, *, torch_only: bool) -> None:
        call.random = RandomState.capture(self.device, torch_only=torch_only)

    def note_write(self, call: Call, target: Any) -> None:
        """Call this before the write: a tensor from outside has no call that could make it again."""
        for tensor in outputs_of(target):
            root = self.value_of(tensor).root
            if root.written_by is None:
                self._written.append(root)
                if (original := root.held) is not None:
                    fits = original.numel() * original.element_size() <= self.budget.limit / (1 if root.batches else 16)
                    root.hold(original.detach().clone().requires_grad_(original.requires_grad) if fits else None)
                    root.kept_for = root.batches or call.batches
                    self.budget.hold(root, root.held)
            root.written_by = call

    def note_escape(self, func: Any, args: Any) -> None:
        """`func` gives the user's code a way to the tensor that no torch call shows: a hook, or its memory."""
        if (value := self.find(args[0])) is None or value.call is None:
            return
        if func is Tensor.register_hook and len(args) > 1:
            self.hooks.setdefault(value, []).append(weakref.ref(args[1]))
        elif value.root.call is not None and "empty" in getattr(value.root.call.function, "__name__", ""):
            value.root.is_exposed = True

    def is_batch(self, tensor: Tensor) -> bool:
        value = self.find(tensor)
        return value is not None and value.root.call is None and bool(value.batches)

    def writes_outside(self, target: Any) -> bool:
        values = map(self.find, outputs_of(target))
        return all(value is None or value.root.call is None for value in values)

    def finish(self, call: Call, result: Any, *, aliases: bool = False) -> None:
        if len(call.batches) > _MAX_LINEAGE:
            return  # a running total; following it further would keep every batch's calls
        for position, tensor in enumerate(outputs_of(result)):
            if (known := self.find(tensor)) is not None and known in call.inputs:
                continue
            # A count, such as that of the tokens in all micro-batches, does not make their samples a part of this one.
            is_count = (is_scalar := not tensor.ndim) and tensor.dtype is torch.int64 and not call.from_model
            value = self._bind(tensor, Value(call, position, () if is_count else call.batches, call.from_model))
            if call.inputs and (aliases or (call.random is None and self._is_view_of(tensor, call))):
                value.base = call.inputs[0].root
            if is_scalar and tensor.requires_grad:
                self.scalars.append(scalar := tensor.detach())
                self._bind(scalar, value)

    def rebind(self, call: Call, results: list[Any]) -> None:
        """These tensors are the results of `call` from now on, though it may also have read them."""
        for position, tensor in enumerate(results):
            self._bind(tensor, Value(call, position, call.batches, call.from_model))

    def _is_view_of(self, tensor: Tensor, call: Call) -> bool:
        return tensor._base is not None and self.find(tensor._base) is call.inputs[0].root

    def end_step(self, waiting: list[Batch]) -> None:
        """Forget the step. Batches that were fetched ahead stay; tensors of used ones only remember which.

        A later step takes such a tensor's rows for those of its batch, so one whose rows were moved is forgotten.
        """
        kept = {}
        for key, (reference, value) in self._values.copy().items():
            if not value.batches or value.from_model or reference() is None:
                continue
            if all(batch in waiting for batch in value.batches):
                kept[key] = reference, value
            elif len(value.batches) == 1 and (_keeps_rows(value.call) if value.call else value.position == 0):
                kept[key] = reference, Value(None, -1, value.batches, False)
        self._values, self.calls = kept, 0
        self.scalars.clear()
        written, self._written = self._written, []
        for value in written:
            if (call := value.written_by) and call.batches and all(batch in waiting for batch in call.batches):
                self._written.append(value)
            else:
                value.release()

    def forget_dead(self) -> None:
        if len(self._values) > 1024:
            self._values = {key: entry for key, entry in self._values.copy().items() if entry[0]() is not None}

    def forget_calls(self) -> None:
        """Unrecorded code is about to run, and may write into any result. Only the batches' own tensors stay known."""
        entries = self._values.copy().items()
        self._values = {key: (ref, v) for key, (ref, v) in entries if v.batches and not (v.call or v.written_by)}
        self.calls = 0

    def clear(self) -> None:
        self._values, self.calls = {}, 0


def _keeps_rows(last: Call) -> bool:
    calls = [last]
    for call in calls:
        name = getattr(call.function, "__name__", "")
        index = call.args[1] if name == "__getitem__" else None
        first = index[0] if type(index) is tuple and index else index
        if name in _MOVES_ROWS or not isinstance(first, _KEEPS_ROWS) or len(calls) > _MAX_LINEAGE:
            return False
        calls += [value.call for value in call.inputs if value.call and value.batches and value.call not in calls]
    return True


def _inherit(call: Call, source: Value | Call) -> None:
    call.from_model |= source.from_model
    if source.batches and source.batches is not call.batches:
        call.batches = tuple(dict.fromkeys(call.batches + source.batches)) if call.batches else source.batches
