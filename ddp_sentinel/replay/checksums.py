"""Tells whether tensors have changed, by their values. A kernel can write behind the dispatcher."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ddp_sentinel.compat.tensors import checksum, holds_data, local
from ddp_sentinel.probes.base import Probe

Named = Callable[[], Iterable[tuple[str, Tensor]]]


class Checksums:
    def __init__(self) -> None:
        self._before: dict[int, tuple[Named, dict[str, int]]] = {}

    def watch(self, owner: object, tensors: Named) -> None:
        """Syncs with the device, the first time that it is given this owner."""
        if id(owner) not in self._before:
            self._before[id(owner)] = tensors, _sums(tensors())

    def changed(self) -> list[str]:
        """Syncs with the device."""
        compared = [(before, _sums(tensors())) for tensors, before in self._before.values()]
        return [name for before, now in compared for name in before | now if before.get(name) != now.get(name)]


def state_of(probe: Probe) -> Iterator[tuple[str, Tensor]]:
    for shard in probe.shards():
        yield shard.name, shard.weight
        if shard.gradient is not None:
            yield f"the gradient of {shard.name}", shard.gradient
    yield from probe.module.named_buffers()


def _sums(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        is_special = tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)
        if not is_special and holds_data(tensor := local(tensor)):
            by_device.setdefault(tensor.device, {})[name] = checksum(tensor)
    return {
        name: total
        for totals in by_device.values()
        for name, total in zip(totals, torch.stack(list(totals.values())).tolist(), strict=True)
    }
