"""Walk the containers that batches come in."""

import dataclasses
import enum
import itertools
import sys
import types
from collections import UserList, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

MAX_NODES, MAX_DEPTH = 20_000, 12
SEQUENCES = (list, tuple, deque, UserList)
_FILLED = frozenset({str, bytes, int, float, bool, complex})
_SCALARS = _FILLED | {type(None)}
_BUILT_IN = frozenset({tuple, list, dict})
# These have attributes, but are never part of a batch.
_OPAQUE = (torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType, enum.Enum)
_FEW = 8


def is_array(value: Any) -> bool:
    """A tensor or a numpy array. numpy is no dependency, and an array implies that it is loaded."""
    if isinstance(value, torch.Tensor):
        return True
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _holds_only_scalars(items: Any, longest: int = _FEW) -> bool:
    """Judge a long list by its ends, so that 256 file names cost nothing."""
    return len(items) > longest and type(items[0]) in _FILLED and type(items[-1]) is type(items[0])


def _attributes(node: Any) -> dict[str, Any]:
    if isinstance(node, _OPAQUE):
        return {}
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    # Any object can lead to the whole program, so only its own arrays count.
    named = dict(getattr(node, "__dict__", ()))
    slots = getattr(type(node), "__slots__", ())
    named.update((name, getattr(node, name, None)) for name in ([slots] if isinstance(slots, str) else slots))
    return {name: value for name, value in named.items() if is_array(value) or _is_list_of_arrays(value)}


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and bool(value) and is_array(value[0])


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The named or numbered parts of a container; nothing for any other value."""
    if type(node) in _SCALARS or is_array(node):
        return ()
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, SEQUENCES):
        return zip(node._fields, node, strict=False) if hasattr(node, "_fields") else enumerate(node)
    return _attributes(node).items()


def join(path: str, name: Any) -> str:
    if not isinstance(name, str):
        return f"{path}[{name}]"
    return f"{path}.{name}" if path else name


def tensors_of(tree: Any) -> list[torch.Tensor]:
    """The tensors in a batch, in order. Runs on every healthy step."""
    if type(tree) is tuple and len(tree) == 2 and type(tree[1]) is dict and not tree[1]:  # A call without keywords.
        tree = tree[0]
    if type(tree) in (tuple, list) and len(tree) <= _FEW and set(map(type, tree)) <= {torch.Tensor}:
        return list(tree)
    found: list[torch.Tensor] = []
    _collect((tree,), found, set(), MAX_DEPTH)
    return found


def _collect(nodes: Iterable[Any], found: list[torch.Tensor], seen: set[int], depth: int) -> None:
    for node in nodes:
        kind = type(node)
        if kind in _SCALARS or (kind in _BUILT_IN and not node):
            continue
        if kind is torch.Tensor or (kind not in _BUILT_IN and isinstance(node, torch.Tensor)):
            found.append(node)
            if len(found) >= MAX_NODES:
                return
        elif depth and id(node) not in seen:
            if len(seen) >= MAX_NODES or len(found) >= MAX_NODES:
                return
            seen.add(id(node))
            if kind is dict:
                _collect(node.values(), found, seen, depth - 1)
            elif kind is not list and kind is not tuple:
                _collect([child for _, child in children(node)], found, seen, depth - 1)
            elif not _holds_only_scalars(node):
                _collect(node, found, seen, depth - 1)


def leaves_of(tree: Any, scalars: bool = True, longest: int = _FEW) -> list[tuple[str, Any]]:
    """Each value that is no container, with its path. A list of more than `longest` scalars stays whole."""
    found: list[tuple[str, Any]] = []
    seen: dict[int, Any] = {}
    stack = [("", tree, MAX_DEPTH)]
    while stack and len(found) < MAX_NODES and len(seen) < MAX_NODES:
        path, node, depth = stack.pop()
        if id(node) in seen:
            continue
        whole = type(node) is list and _holds_only_scalars(node, longest)
        parts = [] if whole or not depth else list(itertools.islice(children(node), MAX_NODES))
        if parts:
            seen[id(node)] = node
            stack.extend((join(path, name), child, depth - 1) for name, child in reversed(parts))
        elif scalars or is_array(node):
            found.append((path, node))
    return found


def fields_of(tree: Any) -> list[tuple[str, Any]]:
    """Each tensor or numpy array with its path, such as `[0]` or `inputs.x`. A bare tensor's is `batch`."""
    return [(path or "batch", value) for path, value in leaves_of(tree, scalars=False)]


def snapshot(tree: Any, depth: int = 3) -> Any:
    """The same tensors at the same paths, in containers that the training loop cannot change."""
    kind = type(tree)
    if not depth or kind is torch.Tensor or kind in _SCALARS:
        return tree
    if kind is list or kind is tuple:
        return kind(tree) if len(tree) > _FEW else kind([snapshot(item, depth - 1) for item in tree])
    if kind is dict or isinstance(tree, Mapping):
        return {name: snapshot(item, depth - 1) for name, item in tree.items()}
    if is_array(tree) or isinstance(tree, tuple):
        return tree
    if isinstance(tree, SEQUENCES):
        return list(tree)
    return {name: snapshot(item, depth - 1) for name, item in _attributes(tree).items()} or tree


def map_arguments(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply `function` to an op's argument, or to each item of it if it is a list or a tuple."""
    return type(item)(map_arguments(function, part) for part in item) if type(item) in (list, tuple) else function(item)


def instances_in(value: Any, kind: Any = torch.Tensor) -> list[Any]:
    """The objects of one type among an op's arguments or results."""
    if isinstance(value, kind):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ():
        if type(item) not in _SCALARS:
            found += [item] if type(item) is kind else instances_in(item, kind)
    return found
