"""Records, for each op of a replay whose result is not finite, which bad values went in."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_sentinel.compat import ops
from ddp_sentinel.compat.norms import is_finite, value_range
from ddp_sentinel.compat.tensors import LOW_PRECISION, holds_data, is_wrapper, local, memory_of, past_modes
from ddp_sentinel.compat.trees import instances_in, map_arguments
from ddp_sentinel.probes.base import IsolatedModels
from ddp_sentinel.recording.graph import Value
from ddp_sentinel.replay import operands
from ddp_sentinel.replay.events import Event, Place
from ddp_sentinel.replay.isolation import OUTSIDE
from ddp_sentinel.replay.places import Places
from ddp_sentinel.replay.replayer import Observer
from ddp_sentinel.replay.weights import ORDINARY, DataLineage, WeightLineage, ordinary_like

_UNSET = ("empty", "new_empty", "resize_", "set_", "record_stream", "wait_tensor", "_local_scalar_dense")
_BUFFERS_OF_KERNELS = ("zeros", "zeros_like", "new_zeros", "clone")
_READ_UNWRITTEN = "this memory is read before anything is written to it"
_BORN_HERE = ("op", "input", "hidden")
_KEPT_BIRTHS = 32
_SMALL = 1 << 16


def _tensors(item: Any) -> list[Tensor]:
    floats = (t for t in instances_in(item) if holds_data(t) and (t.is_floating_point() or t.is_complex()))
    return [tensor if tensor.layout is torch.strided else local(tensor) for tensor in floats if not tensor.is_nested]


def _bad_among(tensors: list[Tensor]) -> list[Tensor]:
    with past_modes():
        return [tensor for tensor in tensors if not is_finite(tensor)]


class Tracer(TorchDispatchMode, Observer):
    supports_higher_order_operators = True

    def __init__(
        self,
        modules: Mapping[int, str],
        fields: list[Value],
        masks: list[Value],
        healed: frozenset[Any],
        loss_counts: bool,
    ) -> None:
        """`masks` are fields whose -inf is on purpose. Births whose key is in `healed` are made finite."""
        super().__init__()
        self._fields, self._masks, self._healed = fields, masks, healed
        self._places = Places(modules, weakref.proxy(self))
        self._loss_counts = loss_counts
        self._events: dict[StorageWeakRef, Event] = {}
        self._linked: list[Place] = []
        self._births: list[Event] = []
        self._made: dict[StorageWeakRef, Place | None] = {}
        """The memory that this replay allocated, with the call that a hidden kernel's write to it would belong to."""
        self._weights, self._data = WeightLineage(), DataLineage()
        self._poisoned = False
        self.latest: Event | None = None
        """The last result that held a NaN or an inf by accident."""
        self.saw_blank_memory = False
        self.last_model_op = -1
        self.saw_low_precision = self.sent_bad_values = False
        self.spoiled: Event | None = None
        """The loss if that is bad, else the first bad gradient or buffer."""

    @contextlib.contextmanager
    def watching(self, models: IsolatedModels) -> Iterator[None]:
        names = {id(leaf): name for name, leaf in models.leaves if name != OUTSIDE}
        self._weights.names = names | {id(slot.get()): slot.name for slot, _ in models.buffers}
        self._poisoned = models.poisoned
        try:
            with self:
                yield
        finally:
            self._places.forget_arguments()
            self._weights, self._data = WeightLineage(), DataLineage()

    def __del__(self) -> None:
        # An event and its place refer to each other, and would keep their operands until the collector runs.
        for place in self._linked:
            place.event = None

    def starts(self, outside: Mapping[Value, Tensor]) -> None:
        for value in self._fields:
            self._data.add(outside[value])
            for tensor in _tensors(outside[value]):
                low, high = value_range(tensor)
                if not math.isfinite(low + high):
                    on_purpose = value in self._masks and not math.isnan(high)
                    event = self._events[memory_of(tensor)] = Event("input", field=value, on_purpose=on_purpose)
                    self._births += [] if on_purpose else [event]

    def model_returns(self) -> None:
        if torch._C._current_autograd_node() is None:
            self.last_model_op = self._places.order

    def loss_made(self, roots: list[Tensor]) -> None:
        for root in roots:
            if self._loss_counts and root.numel() == 1 and not is_finite(root):
                self.bad_gradient(local(root))

    def bad_gradient(self, gradient: Tensor) -> None:
        self.spoiled = self.spoiled or self._cause_of(gradient)

    def raised(self) -> None:
        self.spoiled = self.spoiled or self.latest or next(iter(self._births), None)

    def bad_buffer(self, buffer: Tensor) -> None:
        self.bad_gradient(buffer)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if ops.only_views(func, args):
            self._places.order += self.spoiled is None
            with past_modes():
                return func(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented
        if self.spoiled is not None or not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        self._places.order += 1
        traits = ops.traits(func)
        if traits.collective:
            return self._collective(func, args, kwargs)
        self._weights.see(_tensors(args))
        if func.is_view or traits.base.startswith(_UNSET) or func.namespace in ("fsdp", "profiler"):
            result = func(*args, **kwargs)
            for tensor in _tensors(result) if traits.blank else ():
                self._allocated_blank(func, traits, tensor)
            return result
        return self._op(func, traits, args, kwargs)

    def _allocated_blank(self, func: Any, traits: ops.OpTraits, tensor: Tensor) -> None:
        """The replay fills it: with NaN to see whether it is read unwritten, and else with zeros."""
        self._places.note_forward_op(func, traits.base, ())
        self.saw_blank_memory = True
        if self._poisoned:
            self._events[memory_of(tensor)] = Event("unset", self._places.of(func), operands=_READ_UNWRITTEN)
        else:
            self._made[memory_of(tensor)] = self._places.of_kernel(func)

    def _collective(self, func: Any, args: Any, kwargs: Any) -> Any:
        known = [(tensor, self._events.get(memory_of(tensor))) for tensor in _tensors(args)]
        own = [event for t, event in known if event and event.source in _BORN_HERE and not is_finite(t)]
        result = func(*args, **kwargs)
        received = Event("received", self._places.of(func), [event for event in own if not event.on_purpose])
        self.sent_bad_values |= bool(received.parents)
        for tensor in _tensors(args) if func.namespace == "c10d" else _tensors(result):
            self._events[memory_of(tensor)] = received
        return result

    def _op(self, func: Any, traits: ops.OpTraits, args: Any, kwargs: Any) -> Any:
        targets = _tensors(traits.targets(args, kwargs))
        reads_targets = targets and not traits.overwritten
        if self._healed:
            args = map_arguments(lambda item: self._mended(item, targets), args)
        parents = list(map(self._cause_of, _bad_among(targets))) if reads_targets else []
        place = self._places.note_forward_op(func, traits.base, args)
        result = func(*args, **kwargs)
        given, returned = _tensors([*args, *kwargs.values()]), _tensors(result)
        outputs = list({id(tensor): tensor for tensor in returned + targets}.values())
        weights = self._weights.follow(func, [] if traits.shape_only else given, outputs)
        of_data = self._data.follow(() if traits.shape_only else (args, kwargs), (result, targets))
        if place is not None:
            place.weights = weights
        if traits.allocates:
            kernel = self._places.of_kernel(func) if traits.base in _BUFFERS_OF_KERNELS else None
            self._made.update(dict.fromkeys(map(memory_of, returned), kernel))
        is_clean_so_far = True
        for number, output in enumerate(outputs):
            self.saw_low_precision |= output.dtype in LOW_PRECISION
            with past_modes():
                low, high = value_range(output)
            if math.isfinite(low) and math.isfinite(high):
                continue
            inputs = [tensor for tensor in given if not any(tensor is target for target in targets)]
            causes = parents + list(map(self._cause_of, _bad_among(inputs)))
            causes = [cause for cause in dict.fromkeys(causes) if cause.source != "padding"]
            # Attention pads its logsumexp with inf, beside a finite result.
            is_side_result = is_clean_so_far and 0 < number < len(returned) and not traits.written
            if is_side_result and not math.isnan(low) and torch._C._current_autograd_node() is None:
                self._events[memory_of(output)] = Event("padding", self._places.of(func))
                continue
            is_clean_so_far = False
            event = Event("op", place or self._places.of(func), causes, dtype=output.dtype, of_data=of_data)
            event.place.weights = weights  # type: ignore[union-attr]
            self._note_bad(event, output, math.isnan(low), (func, args, kwargs), in_place=bool(reads_targets))
        return result

    def _mended(self, item: Any, targets: list[Tensor]) -> Any:
        """What an op is given in the place of a tensor that no op of the replay made bad, and that is to be healed."""
        if not isinstance(item, Tensor) or not _tensors(item) or any(item is target for target in targets):
            return item
        if memory_of(item) in self._weights.parameters and (ORDINARY, self._weights.label(item)) in self._healed:
            return ordinary_like(item)
        if is_finite(item) or (cause := self._cause_of(item)).source not in ("outside", "hidden"):
            return item
        return item.nan_to_num(0.0, 1.0, -1.0) if cause.key in self._healed and not cause.parents else item

    def _note_bad(self, event: Event, output: Tensor, has_nan: bool, call: Any, *, in_place: bool) -> None:
        func, args, kwargs = call
        if all(parent.on_purpose for parent in event.parents):
            writes_inf = any(isinstance(arg, float) and math.isinf(arg) for arg in (*args, *kwargs.values()))
            event.on_purpose = not has_nan and bool(writes_inf or event.parents) and "norm" not in func.__name__
            if event.on_purpose:
                event.all_bad = output.numel() <= _SMALL and not output.isfinite().any()
            elif event.key in self._healed:
                output.nan_to_num_(0.0, 1.0, -1.0)
                return
            elif len(self._births) < _KEPT_BIRTHS:
                self._births.append(event)
                event.operands, event.hazard = _operands(event, call, output, in_place)
                event.call = None if in_place and "norm" not in func.__name__ else call
        self.latest = self.latest if event.on_purpose else event
        memory = memory_of(output)
        earlier = self._events.get(memory)
        if (
            earlier
            and earlier.source != "unset"
            and output.numel() * output.element_size() < output.untyped_storage().nbytes()
        ):
            event.parents += [earlier] if earlier not in event.parents and event.parents else []
        self._events[memory] = event
        if event.place is not None and event.place.event is None:
            event.place.event = event
            self._linked.append(event.place)

    def _cause_of(self, tensor: Tensor) -> Event:
        memory = memory_of(tensor)
        if memory not in self._events:
            self._events[memory] = self._hidden(tensor) if memory in self._made else self._outside(tensor)
        return self._events[memory]

    def _hidden(self, tensor: Tensor) -> Event:
        """No op made it bad, so a kernel outside the dispatcher did. Any earlier birth may have passed through that."""
        kernel = getattr(tensor.grad_fn, "_forward_cls", None)
        place = self._made[memory_of(tensor)] or self._places.of_function(kernel)
        parents = [birth for birth in self._births if birth.key not in self._healed]
        low, high = value_range(tensor)
        made = "NaN" if math.isnan(low) else "inf"
        event = Event("hidden", place, parents, not parents and high < math.inf, dtype=tensor.dtype)
        event.operands = f"{place.op} made {made} outside torch's dispatcher"
        return event

    def _outside(self, tensor: Tensor) -> Event:
        """A constant, a weight, a buffer, or what an earlier step left. Only a mask is -inf in a parameter."""
        low, high = value_range(tensor)
        is_damage = math.isnan(low) or (high == math.inf and memory_of(tensor) in self._weights.parameters)
        event = Event("outside", on_purpose=not is_damage, label=self._weights.label(tensor))
        if is_damage and tensor.layout is torch.strided:
            event.operands = operands.rows_of(self._weights.whole(tensor))
            self._births.append(event)
        return event


def _operands(event: Event, call: Any, output: Tensor, in_place: bool) -> operands.Operands:
    place = event.place
    try:
        if not (place and place.forward) or place.site:  # Backward code of the user's own is described as it is.
            return operands.describe(call[0], call[1], output, in_place=in_place)
        name = operands.short_name(place.forward.op)
        arguments = [arg() if isinstance(arg, weakref.ref) else arg for arg in place.forward.arguments or [None]]
        given = operands.at_element(name, arguments, output).text if arguments[0] is not None else None
        text = f"{given}, where its derivative is not finite" if given else f"the derivative of {name} is not finite"
        return operands.Operands(text, operands.WRITTEN_INF if event.parents else None)
    except (RuntimeError, TypeError, IndexError):  # An odd op costs only its description.
        return operands.Operands(None)
