"""The ranks that train one model, and the few kinds of collective that the sentinel runs among them."""

import contextlib
import math
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_sentinel.compat.norms import wide_dtype
from ddp_sentinel.compat.tensors import flatten

_BUCKET_BYTES = 25 << 20


def global_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def collectives_so_far() -> int | None:
    """A count that grows with each collective of the process. None in a job of one rank."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    count = 0
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts.
            count += group._get_sequence_number_for_group()
    return count


def _bytes_of(tensor: Tensor) -> bytes:
    data = bytearray(tensor.numel())
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)


class Collectives:
    """Runs collectives on the model's own groups: the sentinel makes none."""

    smallest_group = 2
    """A rank that is alone needs no collective. Checks set this to 1, to run real NCCL on a machine with one GPU."""

    def __init__(self, groups: list[Any], device: torch.device) -> None:
        self.size = math.prod(group.size() for group in groups)
        if len(groups) > 1 and self.size == dist.get_world_size():
            groups = [dist.group.WORLD]
        self.groups = [group for group in groups if group.size() >= self.smallest_group]
        self.device = device
        self.rank = global_rank()
        self.zero = torch.zeros((), dtype=wide_dtype(device), device=device)
        if self.groups:
            self._maximum = dist.AllreduceOptions()
            self._maximum.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
            if hasattr(self._maximum, "asyncOp"):
                self._maximum.asyncOp = False  # NCCL then stays on the current stream.

    def all_reduce_max_(self, tensor: Tensor) -> None:
        """All-reduce in place. On a GPU this does not sync."""
        if (work := self.start_all_reduce_max(tensor)) is not None:
            work.wait()

    def start_all_reduce_max(self, tensor: Tensor) -> Any:
        """Return the work to wait for, if there is any."""
        work = None
        for group in self.groups:
            if work is not None:
                work.wait()
            work = group.allreduce([tensor], self._maximum)
        return work

    def all_reduce_max(self, *numbers: float) -> list[float]:
        """The greatest of each number over the ranks; NaN counts as inf."""
        values = [math.inf if math.isnan(number) else float(number) for number in numbers]
        if not self.groups:
            return values
        tensor = torch.tensor(values, dtype=wide_dtype(self.device), device=self.device)
        self.all_reduce_max_(tensor)
        return tensor.tolist()

    def all_gather(self, item: Any) -> list[Any]:
        """Every rank's item, pickled on its way."""
        items = [item]
        for group in self.groups:
            data = pickle.dumps(items)
            longest = torch.tensor([len(data)], device=self.device)
            dist.all_reduce(longest, dist.ReduceOp.MAX, group)
            mine = self._padded(data, int(longest))
            parts = [torch.empty_like(mine) for _ in range(group.size())]
            dist.all_gather(parts, mine, group)
            items = [item for part in torch.stack(parts).cpu() for item in pickle.loads(_bytes_of(part))]
        return items

    def broadcast_bytes(self, data: bytes, length: int | None = None) -> bytes:
        """One rank passes bytes and the others none. `length` saves a collective if the ranks know it already."""
        length = int(self.all_reduce_max(len(data))[0]) if length is None else length
        if not length or not self.groups:
            return data
        tensor = self._padded(data, length)
        self.all_reduce_max_(tensor)
        return _bytes_of(tensor)

    def all_reduce_sum(self, numbers: list[float]) -> list[float]:
        """The sum of each number over the ranks. A shorter list counts as zeros."""
        length = int(self.all_reduce_max(len(numbers))[0])
        padded = numbers + [0.0] * (length - len(numbers))
        tensor = torch.tensor(padded, dtype=wide_dtype(self.device), device=self.device)
        for group in self.groups if length else ():
            dist.all_reduce(tensor, group=group)
        return tensor.tolist()

    def all_reduce_mean_(self, tensors: list[Tensor]) -> None:
        """In place, in buckets. Every rank must pass tensors of the same shapes."""
        buckets: list[list[Tensor]] = []
        room = 0
        for tensor in sorted(tensors, key=lambda tensor: str(tensor.dtype)) if self.groups else ():
            if tensor.nbytes > room or (tensor.dtype, tensor.device) != (buckets[-1][0].dtype, buckets[-1][0].device):
                buckets.append([])
                room = _BUCKET_BYTES
            buckets[-1].append(tensor)
            room -= tensor.nbytes
        for bucket in buckets:
            flat = flatten(bucket).div_(self.size)
            for group in self.groups:
                dist.all_reduce(flat, group=group)
            parts = flat.split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(bucket, [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)])

    def _padded(self, data: bytes, length: int) -> Tensor:
        return torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8).to(self.device)

    def timeout(self) -> float:
        """The seconds after which a waiting rank gives up."""
        try:
            return min(group._get_backend(self.device).options._timeout.total_seconds() for group in self.groups)
        except (AttributeError, RuntimeError, ValueError):
            return 600.0 if self.groups else math.inf
