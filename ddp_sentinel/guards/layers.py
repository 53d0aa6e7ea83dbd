"""The size of each layer's weights, update and gradient, estimated from a few of its values with no sync."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddp_sentinel.compat.norms import wide_dtype
from ddp_sentinel.compat.tensors import in_memory_order
from ddp_sentinel.core.layers import group_by_layer
from ddp_sentinel.probes.base import Probe

_MOST_LAYERS = 96
_VALUES_IN_ALL, _VALUES_OF_A_TENSOR = 1 << 17, 2048


class _Pick(NamedTuple):
    """Evenly spaced values of one parameter, in the order of its memory."""

    at: int
    layer: str
    size: tuple[int]
    stride: tuple[int]


class LayerSampler:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._names: list[str] = []
        self._picks: list[_Pick] = []
        self._planned_for: Any = None
        self._before: Tensor | None = None
        """The sampled weights of the step before, if an update is to be measured."""
        self._pending: list[tuple[str, int, int]] = []
        """For each norm that `start` returned: its layer, its place in a `LayerSample`, and its number of values."""

    def start(self, *, keep: bool) -> list[Tensor]:
        """Scalars on the device, whose values `read` wants back. With `keep`, the next call measures the update."""
        before, self._before, self._pending = self._before, None, []
        weights, gradients = self._probe.local_tensors()
        kinds = [p.requires_grad for p in self._probe.parameters()], [(t.shape, t.dtype, t.device) for t in weights]
        if kinds != self._planned_for or self._probe.flattens:
            self._probe.forget_parameters()  # The names must be those of the same tensors.
            weights, gradients = self._probe.local_tensors()
            picks, self._picks, self._planned_for = self._picks, self._plan(weights), kinds
            before = before if picks == self._picks else None
        if not self._picks:
            return []
        values = self._gather(weights, self._picks)
        parts = self._by_layer(values, self._picks, 0)
        if before is not None and before.device == values.device:
            parts += self._by_layer(values - before, self._picks, 1)
        dense = [
            pick
            for pick in self._picks
            if (gradient := gradients[pick.at]) is not None
            and (gradient.layout, gradient.shape) == (torch.strided, weights[pick.at].shape)
        ]
        if dense:
            parts += self._by_layer(self._gather(gradients, dense), dense, 2)
        self._before = values if keep else None
        return list(torch._foreach_norm(parts))

    def _plan(self, weights: list[Tensor]) -> list[_Pick]:
        trained = {shard.name: at for at, shard in enumerate(self._probe.shards()) if shard.parameter.requires_grad}
        layers = list(group_by_layer(trained).items())
        kept = dict(layers[:: math.ceil(len(layers) / _MOST_LAYERS) or 1])
        count = min(_VALUES_OF_A_TENSOR, _VALUES_IN_ALL // max(1, sum(map(len, kept.values()))) + 1)
        self._names, picks = list(kept), []
        for layer, names in kept.items():
            for index in (trained[name] for name in names if _is_readable(weights[trained[name]])):
                stride = (weights[index].numel() // count) | 1
                picks.append(_Pick(index, layer, (math.ceil(weights[index].numel() / stride),), (stride,)))
        return picks

    def _gather(self, tensors: list[Any], picks: list[_Pick]) -> Tensor:
        """A copy, in a dtype whose norm does not overflow."""
        device, (indices, _, sizes, strides) = self._probe.device, zip(*picks, strict=True)
        with torch.no_grad():
            views = map(Tensor.as_strided, map(tensors.__getitem__, indices), sizes, strides)
            values = torch.cat([view if view.device == device else view.to(device) for view in views])
        # An inf may be a mask. Where weights have overflowed, the finite ones beside them show the growth.
        return values.to(wide_dtype(device)).nan_to_num_(0, 0, 0)

    def _by_layer(self, values: Tensor, picks: list[_Pick], place: int) -> list[Tensor]:
        counts = dict.fromkeys([pick.layer for pick in picks], 0)
        for pick in picks:
            counts[pick.layer] += pick.size[0]
        self._pending += zip(counts, itertools.repeat(place), counts.values())
        return list(values.split(list(counts.values())))

    def read(self, norms: list[float], scale: float) -> dict[str, list[float]]:
        sizes = {name: [0.0, 0.0, 0.0] for name in self._names}
        for (name, place, count), norm in zip(self._pending, norms, strict=False):
            size = norm / count**0.5 / (scale or 1 if place == 2 else 1)
            sizes[name][place] = float(f"{size:.4g}") if size < 1e300 else 0.0
        return sizes

    def forget(self) -> None:
        self._before = None


def _is_readable(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_floating_point() or tensor.is_meta:
        return False
    # A library that shards or offloads may have freed the memory behind a tensor.
    has_memory = tensor.layout is torch.strided and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0
    return has_memory and tensor.element_size() > 1 and in_memory_order(tensor).is_contiguous()
