"""Which module holds an optimizer's parameters. An optimizer is given only tensors, and they know no module."""

import collections
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from ddp_sentinel.compat.compiler import untraced
from ddp_sentinel.compat.patches import Patches

_MAX_PARTS = 8
"""Each watched model costs a host sync a step, so a container of more parts is watched as one."""


class LiveModules:
    """The modules of the process. A search of the heap for each optimizer would slow a loop that builds many."""

    def __init__(self, existing: Iterable[nn.Module], on_child: Callable[[Any, Any], None], patches: Patches) -> None:
        """`on_child` gets each module that is given a submodule, and that submodule."""
        live = self._live = weakref.WeakValueDictionary({id(module): module for module in existing})
        set_state = nn.Module.__setstate__

        @untraced
        def registered(module: nn.Module, name: str, member: Any) -> None:
            if not torch.compiler.is_compiling():
                live[id(module)] = module
                if isinstance(member, nn.Module):
                    on_child(module, member)

        @functools.wraps(set_state)
        def __setstate__(module: nn.Module, state: Any) -> None:
            set_state(module, state)
            live[id(module)] = module

        patches.on_undo(module_hooks.register_module_module_registration_hook(registered).remove)
        patches.on_undo(module_hooks.register_module_parameter_registration_hook(registered).remove)
        patches.replace(nn.Module, "__setstate__", __setstate__)  # A copy or an unpickled module registers nothing.

    def outermost(self, parameters: set[int]) -> list[nn.Module]:
        """The modules that hold some of these ids and lie in no other. The one that holds most comes first."""
        parents, holders = collections.defaultdict(list), []
        for reference in self._live.valuerefs():
            members = getattr(module := reference(), "__dict__", {})
            for child in _values(members.get("_modules")):
                parents[id(child)].append(module)
            if not parameters.isdisjoint(map(id, _values(members.get("_parameters")))):
                holders.append(module)
        seen = set(map(id, holders))
        for module in holders:
            for parent in parents[id(module)]:
                if id(parent) not in seen:
                    seen.add(id(parent))
                    holders.append(parent)
        roots: list[Any] = [module for module in holders if not parents[id(module)]]
        return sorted(roots, key=lambda root: -len(parameters & parameter_ids(root)))


def _values(members: Any) -> list[Any]:
    return list(members.values()) if hasattr(members, "values") else []  # TorchScript's are no dicts.


def parameter_ids(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def models_in(module: nn.Module) -> list[nn.Module]:
    """What a loop calls: the module itself or, if it has no `forward`, its parts, such as an actor and a critic."""
    parts = _called_parts(module)
    return parts if 0 < len(parts) <= _MAX_PARTS else [module]


def _called_parts(module: nn.Module) -> list[nn.Module]:
    if inspect.getattr_static(module, "forward") is not nn.Module.forward:
        return [module]
    return [part for child in module.children() if is_trainable(child) for part in _called_parts(child)]
