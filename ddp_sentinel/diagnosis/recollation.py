"""Runs the user's collate function on another choice of a batch's samples, and leaves no trace of it."""

import copy
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_sentinel.compat import ops
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.rng import RandomState
from ddp_sentinel.compat.trees import is_array, leaves_of
from ddp_sentinel.diagnosis.variants import Variant
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.provenance.batch_info import BatchInfo, loader_thread
from ddp_sentinel.recording.arguments import encode
from ddp_sentinel.recording.graph import Value
from ddp_sentinel.replay import attributes
from ddp_sentinel.replay.replayer import describe_error


class Recollation:
    def __init__(self, info: BatchInfo, size: int, values: Sequence[Value]) -> None:
        """Raises CannotReplay if the function fails. `values` are the tensors that may stem from it."""
        self._info = info
        self._arrays, self._numbers = _contents(self._collate(range(size)))
        self.sources = {value: at for value in values if (at := self._source_of(value.held)) is not None}
        """For each of `values` that collating gives again, bit for bit: its place among the batch's arrays."""

    def _source_of(self, tensor: Tensor | None) -> int | None:
        if tensor is None or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        fitting = [at for at, array in enumerate(self._arrays) if array.shape == tensor.shape]
        for at in sorted(fitting, key=lambda at: self._arrays[at].dtype != tensor.dtype):
            array = self._arrays[at].to(tensor.device, tensor.dtype)
            if ((array == tensor) | (array.isnan() & tensor.isnan())).all():
                return at
        return None

    def add(self, places: Sequence[int], variant: Variant) -> None:
        """Put the batch of the samples at these places into `variant`."""
        arrays, numbers = _contents(self._collate(places))
        if len(arrays) != len(self._arrays):
            raise CannotReplay("other samples make a batch with other fields")
        for value, at in self.sources.items():
            variant.replace(value, arrays[at])
        used = set(self.sources.values())
        for at, (before, after) in enumerate(zip(self._arrays, arrays, strict=True)):
            if at not in used:  # The loop may have read it on the host, as it does lengths.
                variant.note_array(before, after)
        for path in self._numbers.keys() & numbers.keys():
            variant.note_number(path.rpartition(".")[2], self._numbers[path], numbers[path])

    def _collate(self, places: Sequence[int]) -> Any:
        function = self._info.collate_function()
        if function is None:
            raise CannotReplay("the loader is gone, and its collate function with it")
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        with Patches() as patches:
            patches.on_undo(functools.partial(RandomState.capture(device).restore, device))
            patches.on_undo(functools.partial(setattr, loader_thread, "in_loader", loader_thread.in_loader))
            loader_thread.in_loader = True
            _keep_state(function, patches)
            try:
                with torch.autocast(device.type, enabled=False), _Alone():
                    return function(list(self._copies(places)))
            except Exception as error:
                raise CannotReplay(f"collating again failed: {describe_error(error)}") from None

    def _copies(self, places: Sequence[int]) -> Iterator[Any]:
        """A sample that comes twice must be two objects, since the function may change each."""
        records, seen = self._info.records() or [], set()
        for place in places:
            yield copy.deepcopy(records[place]) if place in seen else records[place]
            seen.add(place)


class _Alone(TorchDispatchMode):
    """The other ranks are not collating, so a collective would hang."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(func, "_schema") and ops.traits(func).collective:
            raise CannotReplay("the collate function runs a collective")
        return func(*args, **(kwargs or {}))


def _contents(batch: Any) -> tuple[list[Tensor], dict[str, Any]]:
    """A batch's arrays, found as the recorder finds a call's, and its Python numbers and lists by path."""
    arrays: list[Tensor] = []
    encode(batch, arrays.append)  # type: ignore[arg-type]
    numbers = {}
    for path, leaf in leaves_of(batch, longest=0):
        if is_array(leaf) and not isinstance(leaf, Tensor) and leaf.dtype.kind in "biuf":
            arrays.append(torch.from_numpy(leaf.copy()))
        elif type(leaf) in (int, float, list):
            numbers[path] = leaf
    return arrays, numbers


def _refill(own: dict[str, Any], before: dict[str, Any]) -> None:
    for name in own.keys() - before.keys():
        del own[name]
    own.update(before)


def _keep_state(function: Any, patches: Patches, depth: int = 2) -> None:
    """Put back its object's attributes, and the variables that its code and its helpers' name."""
    reached: list[Any] = []
    while isinstance(function, functools.partial):
        reached += [*function.args, *function.keywords.values()]
        function = function.func
    owner = getattr(function, "__self__", function)
    has_own = isinstance(getattr(owner, "__dict__", None), dict) and not isinstance(owner, types.ModuleType)
    own = vars(owner) if has_own else {}
    patches.on_undo(functools.partial(_refill, own, dict(own)))
    reached += own.values()
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        function = getattr(type(function), "__call__", None)  # noqa: B004
    if isinstance(function, types.FunctionType):
        reached += attributes.keep_variables(function, patches)
    if any(map(attributes.is_iterator, reached)):
        raise CannotReplay("the collate function holds an iterator, which cannot be set back")
    for kind in (type(owner), *reached):
        if isinstance(kind, type) and kind.__module__ == getattr(function, "__module__", None):
            attributes.keep_class(kind, patches)
    longest = attributes.LONGEST_ENTERED
    attributes.keep(
        [[item for item in reached if not isinstance(item, (list, dict, set)) or len(item) <= longest]], patches
    )
    for helper in reached if depth else ():
        if callable(helper) and not isinstance(helper, (type, torch.nn.Module)):
            _keep_state(helper, patches, depth - 1)
