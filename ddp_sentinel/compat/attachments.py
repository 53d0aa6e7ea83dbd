"""Hooks and overrides on one module that its copies and pickles do not inherit."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ddp_sentinel.compat.patches import PERMANENT, Patches


class _StateFilter:
    """Stands in for a module's `__getstate__`, which `copy` and `pickle` both look up on the instance."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)
        self.hook_ids: set[int] = set()
        self.overrides: set[str] = set()

    def __call__(self) -> Any:
        module = self._module()
        module_class: Any = type(module)
        state = module_class.__getstate__(module)
        if not isinstance(state, dict):
            return state
        state = {name: value for name, value in state.items() if name not in (*self.overrides, "__getstate__")}
        for name, hooks in state.items():
            if "_hooks" in name and isinstance(hooks, dict) and not self.hook_ids.isdisjoint(hooks):
                state[name] = kept = copy.copy(hooks)
                for hook_id in self.hook_ids:
                    kept.pop(hook_id, None)
        return state


def _filter_of(module: nn.Module) -> _StateFilter:
    existing = vars(module).get("__getstate__")
    if not isinstance(existing, _StateFilter):
        existing = vars(module)["__getstate__"] = _StateFilter(module)
    return existing


def _on_undo(module: nn.Module, patches: Patches, remove: Callable[[nn.Module], object]) -> None:
    state_filter, reference = _filter_of(module), weakref.ref(module)

    def undo() -> None:
        if (alive := reference()) is not None:
            remove(alive)
            if not state_filter.hook_ids and not state_filter.overrides:
                vars(alive).pop("__getstate__", None)

    patches.on_undo(undo)


def hook(module: nn.Module, handle: RemovableHandle, patches: Patches) -> None:
    """Hide a hook that was just registered on `module`, and remove it with `patches`."""
    hook_ids = _filter_of(module).hook_ids
    hook_ids.add(handle.id)

    def remove(alive: nn.Module) -> None:
        handle.remove()
        hook_ids.discard(handle.id)

    _on_undo(module, patches, remove)


def override(module: nn.Module, name: str, method: Callable[..., Any], patches: Patches) -> None:
    """Replace a method of this one module. The method must not hold the module strongly."""
    overrides = _filter_of(module).overrides
    overrides.add(name)
    vars(module)[name] = method

    def remove(alive: nn.Module) -> None:
        vars(alive).pop(name, None)
        overrides.discard(name)

    if patches is not PERMANENT:  # That list would grow with every model of a search.
        _on_undo(module, patches, remove)


def around(owner: Any, name: str, wrapper: Callable[..., Any], patches: Patches) -> None:
    """Have `wrapper(method, *args, **kwargs)` run in the place of a method of this one object."""
    reference, original = weakref.ref(owner), getattr(type(owner), name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original.__get__(reference()), *args, **kwargs)

    override(owner, name, functools.wraps(original)(method), patches)
    method.__signature__ = inspect.signature(original.__get__(owner))  # type: ignore[attr-defined]
