"""Each parameter's local gradient norm, for a library whose own hooks reduce the gradients or take them away."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ddp_sentinel.compat.norms import exact_norm, norm_of, stack
from ddp_sentinel.compat.tensors import LOW_PRECISION, local
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.parameters import as_gradient_hook, register


class NamedNorms(NamedTuple):
    names: list[str]
    norms: Tensor
    """One for each name, on the device."""


class GradientLog:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._handles: list[RemovableHandle] = []
        self._read: list[tuple[str, Tensor]] | None = None
        probe.patches.on_undo(lambda: self.attach(()))

    def attach(self, leaves: Iterable[tuple[str, Tensor]]) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
        for name, leaf in leaves:
            self._handles += register(leaf, as_gradient_hook(functools.partial(self._hear, name)))

    def start(self) -> None:
        self._read = []

    def stop(self) -> NamedNorms | None:
        """What was read since `start`, if anything. It does not sync."""
        read, self._read = self._read, None
        if not read:
            return None
        return NamedNorms([name for name, _ in read], stack([norm for _, norm in read], self._probe.device))

    def _hear(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and (read := self._read) is not None:
            self._probe.scan(lambda: read.append((name, _norm(local(gradient)))))


def _norm(gradient: Tensor) -> Tensor:
    """One kernel on a GPU. On the CPU a look at the result is free, so there it never overflows."""
    if not gradient.is_cpu:
        return torch.linalg.vector_norm(gradient, dtype=torch.float32 if gradient.dtype in LOW_PRECISION else None)
    norm = norm_of([gradient], gradient.device)
    if norm is None or math.isinf(norm.item()):
        return torch.tensor(exact_norm(gradient), dtype=torch.float64, device="cpu")
    return norm
