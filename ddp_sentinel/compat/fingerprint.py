"""A checksum of many tensors that depends on where each value lies, so that swapped or negated values show."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ddp_sentinel.compat.tensors import flatten, float_values, in_memory_order

_WIDTH = 4093
"""A prime, so that no pattern of a weight's own rows or columns cancels out."""
_SMALL, _JOINED = 1 << 16, 1 << 21
_INTEGERS = {1: torch.int8, 2: torch.int16}


def fingerprint(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """An int64 scalar on `device`. It reads the values twice, copies only small tensors, and does not sync."""
    sums = [_line_sums(flat).to(device) for flat in _flat_runs(tensors)]
    if not sums:
        return torch.zeros((), dtype=torch.int64, device=device)
    weights = _weights(max(len(sums), *map(len, sums)), device)
    totals = torch.stack([(part * weights[: len(part)]).sum() for part in sums])
    return (totals * weights[: len(sums)]).sum()


def _flat_runs(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    small: dict[object, list[Tensor]] = {}
    held = 0
    for values in (values for tensor in tensors for values in float_values(tensor) or ()):
        if (size := values.numel()) >= _SMALL:
            yield in_memory_order(values).reshape(-1)
        elif size:
            small.setdefault((values.dtype, values.device), []).append(values)
            if (held := held + size) >= _JOINED:
                yield from map(flatten, small.values())
                small, held = {}, 0
    yield from map(flatten, small.values())


def _line_sums(flat: Tensor) -> Tensor:
    """Its bits are laid out as a table. Two values share a row or a column, never both."""
    bits = flat.detach().view(_INTEGERS.get(flat.element_size(), torch.int32))
    if len(bits) < 2 * _WIDTH:
        return bits
    whole = len(bits) - len(bits) % _WIDTH
    table = bits[:whole].view(-1, _WIDTH)
    return torch.cat([table.sum(0, dtype=bits.dtype), table.sum(1, dtype=bits.dtype), bits[whole:]])


def _weights(count: int, device: torch.device) -> Tensor:
    """Odd and scattered, and the same on every rank. No generator is drawn from."""
    mixed = torch.arange(1, count + 1, device=device) * 0x5851F42D4C957F2D
    return (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D | 1
