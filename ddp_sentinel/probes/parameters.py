"""A hook on each parameter, which sees this backward's local contribution and changes nothing."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ddp_sentinel.probes.base import Probe

_SMALL = 1 << 14
_BATCH = 256


def as_gradient_hook(read: Callable[[Tensor | None], None]) -> Callable[[Tensor | None], None]:
    read_outside_graph = torch.compiler.disable(read)

    @unserializable_hook
    def hook(gradient: Tensor | None) -> None:
        (read_outside_graph if torch.compiler.is_compiling() else read)(gradient)

    return hook


def register(leaf: Tensor, hook: Callable[[Tensor | None], None]) -> list[RemovableHandle]:
    """A frozen parameter gets the hook too, since the loop may unfreeze it in any step, as a GAN's does."""
    if leaf.requires_grad:
        return [leaf.register_hook(hook)]
    if type(leaf) is not torch.nn.Parameter or not leaf.is_floating_point() or leaf.is_inference():
        return []
    try:
        return [leaf.requires_grad_(True).register_hook(hook)]
    finally:
        leaf.requires_grad_(False)


class ParameterHooks:
    def __init__(self, probe: Probe) -> None:
        self._handles: list[RemovableHandle] = []
        self._small: list[Tensor] = []
        small, readings = self._small, probe.readings

        def add(gradient: Tensor) -> None:
            # On a GPU a kernel for each bias would cost more than the copy that holding the gradient causes.
            if gradient.numel() < _SMALL and not gradient.is_cpu:
                small.append(gradient)
                if len(small) >= _BATCH:
                    self.flush()
            else:
                readings.add(gradient)

        def read(gradient: Tensor | None) -> None:
            if (sync := probe.sync) is not None:
                sync.note(reduces=False)  # DDP reduces also where a rank's gradients are all undefined.
                if gradient is not None:
                    probe.scan(add, gradient)

        self._hook, self._readings = as_gradient_hook(read), readings
        probe.patches.on_undo(self._remove)

    def attach(self, parameters: list[Tensor]) -> None:
        self._remove()
        self._handles = [handle for parameter in parameters for handle in register(parameter, self._hook)]

    def flush(self) -> None:
        self._readings.add_all(self._small)
        self._small.clear()

    def _remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
