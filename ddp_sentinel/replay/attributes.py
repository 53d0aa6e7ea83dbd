"""Puts back the Python state that a replay changes: the attributes of modules, and what those lead to."""

import collections
import dataclasses
import functools
import io
import numbers
import operator
import os
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.trees import is_array
from ddp_sentinel.errors import CannotReplay

_CONTAINERS = (dict, list, set, collections.deque)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
_VALUES = (tuple, frozenset, range, str, bytes, numbers.Number, type(None), os.PathLike)
_OF_TORCH = (Tensor, torch.dtype, torch.device, torch.nn.Module, RemovableHandle)
_DATA = (*_CONTAINERS, *_CODE, *_VALUES, *_OF_TORCH)
_NOT_THE_USERS = frozenset(("builtins", "ddp_sentinel", "torch"))
_CONSTANTS = frozenset((bool, int, float, str, type(None)))
_PLAIN_CONTAINERS = frozenset((*_CONTAINERS, collections.OrderedDict))
_DEPTH = 4
_MAX_ARRAY_BYTES = 16 << 20
LONGEST_ENTERED = 10_000
"""A longer container is a dataset or a vocabulary, which would take seconds to go through for each replay."""


def keep(owners: Iterable[Any], patches: Patches) -> None:
    """Restore these objects when `patches` is undone."""
    keeper = _Keeper(patches)
    for owner in owners:
        if is_iterator(owner):
            raise CannotReplay("the step is given an iterator, which cannot be set back")
        keeper.keep(owner, _DEPTH, is_owner=True)


class _Keeper:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._seen: dict[int, tuple[Any, int]] = {}
        """Each object with the depth to which it was entered. Holding it keeps its id from being used again."""
        self._classes: set[type] = set()
        self._empty: list[Any] = []
        patches.on_undo(functools.partial(_empty_again, self._empty))

    def keep(self, item: Any, depth: int, *, is_owner: bool = False) -> None:
        if type(item) in _CONSTANTS or depth < 0 or (not is_owner and self._seen.get(id(item), (None, -1))[1] >= depth):
            return
        self._seen[id(item)] = item, depth
        if type(item) in _PLAIN_CONTAINERS and not item:  # A module has a dozen of these, for hooks.
            self._empty.append(item)
        elif not _keep_value(item, self._patches):
            for part in self._keep_parts(item, depth, is_owner):
                self.keep(part, depth - 1)

    def keep_class(self, kind: type) -> None:
        if kind in self._classes:  # Its variables may be its own instances, as those of an enum are.
            return
        self._classes.add(kind)
        for name, item in list(vars(kind).items()):
            if not name.startswith("__") and not hasattr(type(item), "__get__"):
                self._patches.on_undo(functools.partial(_set_back, kind, name, item))
                self.keep(item, 0)

    def _keep_parts(self, item: Any, depth: int, is_owner: bool) -> Iterable[Any]:
        """Return what `item` leads to."""
        if isinstance(item, (*_CONTAINERS, tuple)):
            return self._keep_items(item)
        if isinstance(item, types.FunctionType):  # A hook often collects into a list of its closure.
            reached = keep_variables(item, self._patches) if _is_the_users(item) else []
            return [part for part in reached if not isinstance(part, _CONTAINERS) or len(part) <= LONGEST_ENTERED]
        if isinstance(item, types.MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, functools.partial):
            return [item.func, *item.args, *item.keywords.values()]
        if not _has_attributes(item) or not (is_owner or _is_a_helper(item, _DEPTH)):
            return []
        for kind in filter(_is_the_users, type(item).__mro__):
            self.keep_class(kind)
        # Parameters are their probe's to isolate, and FSDP swaps them as it goes.
        parameters = vars(item).get("_parameters")
        return [part for part in self._keep_items(vars(item)) if part is not parameters]

    def _keep_items(self, container: Any) -> Iterable[Any]:
        before = dict(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple):
            self._patches.on_undo(functools.partial(_refill, container, before))
        if len(before) > LONGEST_ENTERED:
            return []
        places = before.items() if isinstance(before, dict) else enumerate(before)
        for place, part in places if isinstance(container, (dict, list)) else ():
            if is_iterator(part):
                container[place] = _HeldIterator(str(place), part)
        return before.values() if isinstance(before, dict) else before


def _is_the_users(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] not in _NOT_THE_USERS


def _has_attributes(item: Any) -> bool:
    return isinstance(getattr(item, "__dict__", None), dict) and not isinstance(item, (types.ModuleType, Tensor))


def _is_a_helper(item: Any, depth: int) -> bool:
    """Whether it only holds data, as a schedule does. Other threads may be changing a trainer, a logger or a queue."""
    if isinstance(item, types.SimpleNamespace) or dataclasses.is_dataclass(item):
        return True
    if not depth or not _has_attributes(item) or not _is_the_users(type(item)) or isinstance(item, torch.nn.Module):
        return False
    others = (part for part in vars(item).values() if not isinstance(part, (*_DATA, *_generator_types())))
    return all(is_array(part) or _is_a_helper(part, depth - 1) for part in others)


def keep_variables(function: types.FunctionType, patches: Patches) -> list[Any]:
    """Restore the variables of its closure and the globals that it names, and return their values."""
    reached = []
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            reached.append(cell.cell_contents)
            patches.set_cell(cell, reached[-1])
    for name in function.__globals__.keys() & function.__code__.co_names:
        reached.append(function.__globals__[name])
        patches.put(function.__globals__, name, reached[-1])
    return reached


def keep_class(kind: type, patches: Patches) -> None:
    """Restore the variables of a class, such as a count of calls."""
    _Keeper(patches).keep_class(kind)


def _set_back(kind: type, name: str, item: Any) -> None:
    if vars(kind).get(name) is not item:
        setattr(kind, name, item)


def is_iterator(item: Any) -> bool:
    return isinstance(item, Iterator) and not isinstance(item, (io.IOBase, torch.nn.Module, _HeldIterator))


class _HeldIterator:
    """An iterator cannot be set back, so a replay must not draw from it. The job's other threads still may."""

    def __init__(self, name: str, iterator: Iterator[Any]) -> None:
        self.__name, self.__iterator, self.__thread = name, iterator, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__iterator, name)

    def __iter__(self) -> "_HeldIterator":
        return self

    def __next__(self) -> Any:
        if threading.get_ident() == self.__thread:
            raise CannotReplay(f"the step draws from the iterator `{self.__name}`, which cannot be set back")
        return next(self.__iterator)


def holds_generator(owner: Any) -> bool:
    """Whether it has a random generator of its own, whose state at the time of the step is not known."""
    return any(isinstance(item, _generator_types()) for item in getattr(owner, "__dict__", {}).values())


def _generator_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))


def _keep_value(item: Any, patches: Patches) -> bool:
    """Return whether it is a tensor, an array or a generator, and so leads no further."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(item, Tensor):
        if type(item) is Tensor and item.layout is torch.strided and not (item.requires_grad or item.is_nested):
            patches.on_undo(functools.partial(_point_back, item, item.data))
    elif type(item) is random.Random:
        patches.on_undo(functools.partial(item.setstate, item.getstate()))
    elif type(item) is torch.Generator:
        patches.on_undo(functools.partial(item.set_state, item.get_state()))
    elif is_array(item):
        if item.flags.writeable and item.nbytes <= _MAX_ARRAY_BYTES:
            patches.on_undo(functools.partial(item.__setitem__, ..., item.copy()))
    elif numpy and isinstance(item, numpy.Generator):
        patches.on_undo(functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state))
    elif numpy and isinstance(item, numpy.RandomState):
        patches.on_undo(functools.partial(item.set_state, item.get_state(legacy=False)))
    else:
        return False
    return True


def _refill(container: Any, before: Any) -> None:
    is_dict = isinstance(before, dict)
    pairs = [(container, before), (container.values(), before.values())] if is_dict else [(container, before)]
    if len(container) == len(before) and all(all(map(operator.is_, now, then)) for now, then in pairs):
        return
    container.clear()
    if isinstance(container, (list, collections.deque)):
        container.extend(before)
    else:
        container.update(before)


def _empty_again(containers: list[Any]) -> None:
    for container in filter(None, containers):
        container.clear()


def _point_back(tensor: Tensor, memory: Tensor) -> None:
    """An assignment to `.data` passes no dispatcher."""
    if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
        tensor.data = memory
