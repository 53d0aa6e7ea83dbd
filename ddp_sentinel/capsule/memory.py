"""The storages of a program that is being replayed, on the device and in the precision that were asked for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_sentinel.capsule.allowed_ops import CannotRun
from ddp_sentinel.capsule.reader import Instruction
from ddp_sentinel.capsule.values import Sparse, View, check_tensor_size
from ddp_sentinel.compat.trees import instances_in

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
ALIGNMENT = 512  # Kernels choose their path, and so their rounding, by the alignment of their operands.
_ZEROED_BYTES = 1 << 30


@dataclass(frozen=True)
class Target:
    recorded: torch.device
    device: torch.device
    fp32: bool

    @property
    def moved(self) -> bool:
        """Whether the replay runs on another type of device than the job did."""
        return self.device.type != self.recorded.type

    def place(self, device: torch.device) -> torch.device:
        """What a GPU job kept on the CPU stays there."""
        return device if device.type == "cpu" and self.recorded.type != "cpu" else self.device

    def widen(self, dtype: torch.dtype) -> torch.dtype:
        return _WIDER.get(dtype, dtype) if self.fp32 else dtype


@dataclass
class _Extent:
    """The bytes of a storage that the program touches. It is the union of its views, so none reaches outside."""

    start: int
    end: int
    dtypes: set[torch.dtype] = field(default_factory=set)
    last_use: int = 0


class Memory:
    def __init__(self, program: Sequence[Instruction], target: Target) -> None:
        self._target = target
        self._extents: dict[int | None, _Extent] = {}
        self._live: dict[int | None, torch.Tensor] = {}
        self._reshaped: dict[int | None, tuple[View, torch.Tensor]] = {}
        self._dying: dict[int, list[int | None]] = defaultdict(list)
        for position, instruction in enumerate(program):
            for view in instances_in(vars(instruction), View):
                check_tensor_size(max(view.numel, view.span) * view.dtype.itemsize)
                if view.storage is None:
                    continue
                start, end = view.byte_range
                extent = self._extents.setdefault(view.storage, _Extent(start - start % ALIGNMENT, end))
                extent.start, extent.end = min(extent.start, start - start % ALIGNMENT), max(extent.end, end)
                extent.dtypes.add(view.dtype)
                extent.last_use = position
        for storage, extent in self._extents.items():
            check_tensor_size(extent.end - extent.start)
            self._dying[extent.last_use].append(storage)

    def release(self, position: int) -> None:
        """Free what no instruction after this one needs."""
        for storage in self._dying.pop(position, ()):
            self._live.pop(storage, None)
            self._reshaped.pop(storage, None)

    def is_needed_after(self, view: View, position: int) -> bool:
        return view.storage is not None and self._extents[view.storage].last_use > position

    def fetch(self, value: Any, writable: bool = False) -> Any:
        """An argument, with tensors for its views and with the target's devices and dtypes."""
        if isinstance(value, list):
            return [self.fetch(item, writable) for item in value]
        if isinstance(value, View):
            tensor = self._tensor(value)
            return tensor if writable else tensor.to(self._target.widen(tensor.dtype))
        if isinstance(value, Sparse):
            return _sparse(value, [self.fetch(part, writable) for part in value.parts])
        if isinstance(value, torch.dtype):
            return self._target.widen(value)
        return self._target.place(value) if isinstance(value, torch.device) else value

    def store(self, view: View, tensor: torch.Tensor) -> None:
        """Lay a result out as it was recorded, whatever layout this device's kernel gave it."""
        if tuple(tensor.shape) != view.shape and tensor.numel() != view.numel:
            # A kernel's workspace, or a selection that depends on values. It can still be passed on whole.
            self._reshaped[view.storage] = view, tensor
            return
        once = view.unexpanded()._replace(conj=view.conj, neg=view.neg)
        self._tensor(once).copy_(tensor.reshape(view.shape)[tuple(slice(size) for size in once.shape)])

    def _tensor(self, view: View) -> torch.Tensor:
        device, dtype = self._target.place(view.device), self._target.widen(view.dtype)
        if view.storage is None:
            return torch.empty_strided(view.shape, view.stride, dtype=dtype, device=device)
        if view.storage in self._reshaped:
            recorded, tensor = self._reshaped[view.storage]
            if view != recorded:
                shapes = f"{list(tensor.shape)} here and {list(recorded.shape)} in the job"
                raise CannotRun(f"a shape depends on the values, and is {shapes}")
            return tensor
        extent = self._extents[view.storage]
        if len(extent.dtypes) > 1:  # The storage's bits are reinterpreted, so its elements must keep their width.
            dtype = view.dtype
        if view.storage not in self._live:
            size = (extent.end - extent.start) * dtype.itemsize // view.dtype.itemsize
            # A few columns of a huge matrix leave most of their extent untouched, and so unmapped.
            allocate = torch.zeros if size <= _ZEROED_BYTES else torch.empty
            self._live[view.storage] = allocate(size, dtype=torch.uint8, device=device)
        memory = self._live[view.storage]
        typed = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
        tensor = typed.as_strided(view.shape, view.stride, view.offset - extent.start // view.dtype.itemsize)
        tensor = tensor.conj() if view.conj else tensor
        return torch.ops.aten._neg_view(tensor) if view.neg else tensor


def _sparse(value: Sparse, parts: list[torch.Tensor]) -> torch.Tensor:
    if value.layout == torch.sparse_coo:
        indices, data = parts
        return torch.sparse_coo_tensor(indices, data, value.shape, is_coalesced=value.coalesced, check_invariants=True)
    compressed, plain, data = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, data, value.shape, layout=value.layout, check_invariants=True
    )
