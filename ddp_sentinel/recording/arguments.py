"""A call's arguments with a Value in the place of each tensor, and the way back."""

import dataclasses
import enum
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ddp_sentinel.recording.graph import Value

_ATOMS = frozenset((int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size))
_OPAQUE = (nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_MAX_DEPTH = 8
_SEARCHED_DEPTH, _SEARCHED_ATTRIBUTES = 4, 32


@dataclasses.dataclass
class _Object:
    """An object of the user's own class that holds tensors. Its code runs only in a replay, on a copy."""

    kind: Any
    items: Any
    attributes: dict[str, Any]


@dataclasses.dataclass
class _SavedGenerator:
    device: torch.device
    state: Tensor


def encode(item: Any, value_of: Callable[[Tensor], Value], depth: int = 0) -> Any:
    kind = type(item)
    if kind in _ATOMS:
        return item
    if (kind is tuple or kind is list) and depth <= _MAX_DEPTH:
        return kind([value_of(part) if type(part) is Tensor else encode(part, value_of, depth + 1) for part in item])
    if isinstance(item, Tensor):
        return value_of(item)
    if depth > _MAX_DEPTH:
        return item
    if kind is dict:
        return {key: encode(part, value_of, depth + 1) for key, part in item.items()}
    if kind is slice:
        return slice(*encode((item.start, item.stop, item.step), value_of, depth + 1))
    if kind is torch.Generator:
        return _SavedGenerator(item.device, item.get_state())
    if not _holds_a_tensor(item, _SEARCHED_DEPTH):
        return item
    return _Object(kind, encode(_items_of(item), value_of, depth), encode(_attributes_of(item), value_of, depth))


def _items_of(item: Any) -> Any:
    """Other containers, such as a UserDict, keep their items in an attribute."""
    if isinstance(item, dict) or (isinstance(item, Mapping) and not hasattr(item, "__dict__")):
        return dict(item)
    return list(item) if isinstance(item, (tuple, list)) else None


def _attributes_of(item: Any) -> dict[str, Any]:
    if hasattr(item, "__dict__") or not dataclasses.is_dataclass(item):
        return dict(getattr(item, "__dict__", ()))
    return {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}


def _holds_a_tensor(item: Any, depth: int) -> bool:
    """Any object can lead to the whole program, so the search is shallow, and judges a list by its first items."""
    if isinstance(item, Tensor):
        return True
    if not depth or type(item) in _ATOMS or isinstance(item, _OPAQUE):
        return False
    if isinstance(item, (tuple, list)):
        parts: Any = item[: _SEARCHED_ATTRIBUTES if hasattr(item, "_fields") else 2]
    else:
        parts = itertools.islice(
            (item if isinstance(item, Mapping) else _attributes_of(item)).values(), _SEARCHED_ATTRIBUTES
        )
    return any(_holds_a_tensor(part, depth - 1) for part in parts)


def decode(item: Any, tensor_of: Callable[[Value], Tensor]) -> Any:
    kind = type(item)
    if kind is Value:
        return tensor_of(item)
    if kind is tuple or kind is list:
        return kind([decode(part, tensor_of) for part in item])
    if kind is dict:
        return {key: decode(part, tensor_of) for key, part in item.items()}
    if kind is slice:
        return slice(*decode((item.start, item.stop, item.step), tensor_of))
    if kind is _SavedGenerator:
        return torch.Generator(item.device).set_state(item.state)
    return _rebuild(item.kind, *decode((item.items, item.attributes), tensor_of)) if kind is _Object else item


def _rebuild(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return kind._make(items) if hasattr(kind, "_fields") else kind(items)
    if items is not None and not issubclass(kind, (dict, list)):
        return kind(items)
    rebuilt = kind.__new__(kind)
    for name, part in attributes.items():
        if hasattr(rebuilt, "__dict__"):
            vars(rebuilt)[name] = part
        else:
            object.__setattr__(rebuilt, name, part)
    if isinstance(items, list):
        list.extend(rebuilt, items)
    for key in items if isinstance(items, dict) else ():
        rebuilt[key] = items[key]
    return rebuilt


def shared_objects(item: Any) -> Iterator[Any]:
    """The objects among encoded arguments that a replay gets by reference."""
    if type(item) in (tuple, list, dict, _Object):
        parts = (
            (item.items, item.attributes) if type(item) is _Object else item.values() if type(item) is dict else item
        )
        for part in parts:
            yield from shared_objects(part)
    elif type(item) not in (*_ATOMS, Value, slice, _SavedGenerator):
        yield item
