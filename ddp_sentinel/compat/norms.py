"""Norms that stay on the device, and the exact checks that follow: a norm of finite values can overflow."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ddp_sentinel.compat.tensors import LOW_PRECISION, local

_LARGE_SCALE = 2.0**30
_CHUNK = 1 << 18
_DOT_PAYS_FROM = 1 << 14


def wide_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class _HalfReader:
    """On the CPU only a product reads fp16 at the speed of memory, and its result has fp16's small range."""

    def __init__(self) -> None:
        self._factor = 1.0
        """It brought the last sum of squares near 1."""

    def squares(self, flat: Tensor) -> Tensor:
        row = flat[None]
        scaled = flat.new_zeros(1, 1).addmm_(row, row.T, alpha=self._factor).reshape(()).float()
        if 1e-3 < scaled.item() < math.inf:
            return scaled.div_(self._factor)
        room = flat.new_empty(min(flat.numel(), _CHUNK), dtype=torch.float32)
        parts = [room[: len(chunk)].copy_(chunk).dot(room[: len(chunk)]) for chunk in flat.split(len(room))]
        squares = torch.stack(parts).sum()
        if 0 < (found := squares.item()) < math.inf:
            self._factor = 2.0 ** -round(math.log2(found))
        return squares


class Readings:
    """The norms taken since the last `take`."""

    def __init__(self) -> None:
        self._norms: list[Tensor] = []
        self._squares: list[Tensor] = []
        self._unit = 1.0
        self._halves = _HalfReader()

    def expect_scale(self, scale: float) -> None:
        """Under a huge loss scale ordinary gradients overflow the norm, so they are read in a larger unit."""
        if not self._norms and not self._squares:
            self._unit = 2.0 ** int(math.log2(scale)) if _LARGE_SCALE < scale < math.inf else 1.0

    def add(self, tensor: Tensor) -> None:
        tensor = local(tensor)
        if self._unit != 1.0 and tensor.dtype is not torch.float16:
            self._norms.append(torch.linalg.vector_norm(tensor * (1 / self._unit)))
            return
        if tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous():
            flat = tensor if tensor.dim() == 1 else tensor.view(-1)
            self._squares.append(torch.dot(flat, flat))
            return
        if tensor.is_cpu and tensor.dtype is torch.float16 and tensor.numel():
            norm = self._halves.squares(tensor.reshape(-1)).sqrt()
        else:
            widen = not tensor.is_cpu and tensor.dtype in LOW_PRECISION
            norm = torch.linalg.vector_norm(tensor, dtype=torch.float32 if widen else None)
        self._norms.append(norm if self._unit == 1.0 else norm / self._unit)

    def add_all(self, tensors: Iterable[Tensor]) -> None:
        """Read many tensors in few kernels."""
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        tensors = list(tensors)
        if self._unit == 1.0 and _are_alike(tensors):
            groups[tensors[0].device, tensors[0].dtype], tensors = tensors, []
        for tensor in map(local, tensors):
            if tensor.element_size() == 1:  # No norm takes fp8, and a whole copy would be four times its size.
                for chunk in tensor.reshape(-1).split(_CHUNK * 64):
                    self.add(chunk.float())
            elif self._unit != 1.0 or (tensor.is_cpu and tensor.numel() >= _DOT_PAYS_FROM):
                self.add(tensor)
            elif tensor.numel():
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        for (_, dtype), group in groups.items():
            self._norms += torch._foreach_norm(group, 2, torch.float32 if dtype in LOW_PRECISION else None)

    def take(self, device: torch.device) -> Tensor | None:
        """The norm of all that was added, as a scalar on `device`. It does not sync."""
        norms, squares, self._norms, self._squares = self._norms, self._squares, [], []
        parts = [_stack_as_is(squares, device).sum(dtype=wide_dtype(device))] if squares else []
        if norms:
            parts.append(stack(norms, device).square_().sum())
        if not parts:
            return None
        norm = (parts[0] if len(parts) == 1 else parts[0] + parts[1]).sqrt_()
        return norm if self._unit == 1.0 else norm.mul_(self._unit)

    def clear(self) -> None:
        self._norms, self._squares = [], []


def _are_alike(tensors: list[Tensor]) -> bool:
    """Whether one batched norm is the best way to read them all, as it mostly is. This calls nothing for each."""
    kinds = {(type(t), t.layout, t.dtype, t.device, t.requires_grad) for t in tensors}
    if not kinds or kinds != {(Tensor, torch.strided, tensors[0].dtype, tensors[0].device, False)}:
        return False
    width, sizes = tensors[0].itemsize, [tensor.nbytes for tensor in tensors]
    return width > 1 and 0 not in sizes and not (tensors[0].is_cpu and max(sizes) >= _DOT_PAYS_FROM * width)


def _stack_as_is(scalars: list[Tensor], device: torch.device) -> Tensor:
    to_gpu = device.type != "cpu"
    return torch.stack([s if s.device == device else s.to(device, non_blocking=to_gpu) for s in scalars])


def stack(scalars: list[Tensor], device: torch.device) -> Tensor:
    """Scalars of any dtype and device as one new vector of the widest float."""
    return _stack_as_is(scalars, device).to(wide_dtype(device))


def norm_of(tensors: Iterable[Tensor], device: torch.device) -> Tensor | None:
    readings = Readings()
    readings.add_all(tensors)
    return readings.take(device)


def value_range(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest value; both are NaN if any value is. Syncs with the device."""
    tensor = local(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or not tensor.numel() or tensor.is_meta:
        return 0.0, 0.0
    low, high = torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)
    return low.item(), high.item()


def is_finite(tensor: Tensor) -> bool:
    """Exact. Syncs with the device."""
    return all(map(math.isfinite, value_range(tensor)))


def exact_norm(tensor: Tensor) -> float:
    """A norm that does not overflow: it is inf or NaN only if a value is. Syncs with the device."""
    low, high = value_range(tensor)
    peak = max(-low, high)
    if not 0 < peak < math.inf:
        return abs(peak)
    shrink = 1.0 if peak < 1e12 else 1 / peak
    chunks = local(tensor).reshape(-1).split(_CHUNK * 16)
    widened = (chunk.float() if chunk.element_size() < 4 else chunk for chunk in chunks)
    return math.hypot(*(torch.linalg.vector_norm(chunk * shrink).item() for chunk in widened)) / shrink


def exact_norms(tensors: list[Tensor]) -> list[float]:
    """`exact_norm` of each. On a GPU all share one sync, but for those of finite values whose norm overflows."""
    tensors, groups = list(map(local, tensors)), dict[object, list[int]]()
    for at, tensor in enumerate(tensors):
        if not tensor.is_cpu and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(at)
    places, pairs = [at for group in groups.values() for at in group], list[Tensor]()
    for group in ([tensors[at] for at in group] for group in groups.values()):
        norms = torch._foreach_norm(group, 2, torch.float32 if group[0].dtype in LOW_PRECISION else None)
        pairs += [scalar for pair in zip(norms, torch._foreach_norm(group, math.inf), strict=True) for scalar in pair]
    values = stack(pairs, pairs[0].device).view(-1, 2).tolist() if pairs else []
    known = {at: norm for at, (norm, peak) in zip(places, values, strict=True) if norm != math.inf or peak == math.inf}
    return [known[at] if at in known else exact_norm(tensor) for at, tensor in enumerate(tensors)]


def bad_rows_of(weight: Tensor) -> list[int]:
    """The places along its first dimension that hold NaN or inf. Syncs with the device."""
    weight = torch.atleast_1d(local(weight))
    chunks = weight.split(max(1, _CHUNK * len(weight) // max(1, weight.numel())))
    floats = (chunk.float() if chunk.element_size() == 1 else chunk for chunk in chunks)
    return torch.cat([~chunk.isfinite().reshape(len(chunk), -1).all(1) for chunk in floats]).nonzero()[:, 0].tolist()
