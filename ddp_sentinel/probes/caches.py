"""Tells a cache that has grown, whose length is also kept where a skip cannot put it back, from other buffers."""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import nn


class CacheLengths:
    """A module is known by the id of its `_buffers`. It is held weakly, since the model owns its sentinel."""

    def __init__(self) -> None:
        self._modules: dict[int, list[weakref.ref[nn.Module]]] = {}
        """Each module that has buffers, and its parents."""
        self._copied: Collection[tuple[int, str]] = ()
        self._noted: dict[int, list[Any]] = {}

    def find_modules(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._modules = {id(module._buffers): [weakref.ref(module)] for module in modules if module._buffers}
        for parent in modules:
            for child in parent._modules.values():
                if child is not None and id(child._buffers) in self._modules:
                    self._modules[id(child._buffers)].append(weakref.ref(parent))

    def note(self, copied: Collection[tuple[int, str]]) -> None:
        """Call it before a step, whenever a shape has changed. `copied` has the buffers that a skip can put back."""
        self._copied = copied
        self._noted = {key: self._places(key) for key in self._modules}

    def may_have_changed(self, key: int) -> bool:
        return self._places(key) != self._noted.get(key)

    def _places(self, key: int) -> list[Any]:
        """Enough to tell whether one has been set, without keeping anything alive."""
        places: list[Any] = []
        for module in (module for reference in self._modules.get(key, ()) if (module := reference()) is not None):
            if isinstance(module, torch.jit.ScriptModule):  # Its attributes cannot be listed.
                return [object()]
            places += [
                item if type(item) is int else id(item) for name, item in vars(module).items() if name != "training"
            ]
            uncopied = (t for name, t in module._buffers.items() if (id(module._buffers), name) not in self._copied)
            places += [tensor.size() for tensor in uncopied if type(tensor) is torch.Tensor and not tensor.is_nested]
        return places
