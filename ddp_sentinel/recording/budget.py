"""The limit on how much of the user's data the recording keeps alive."""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ddp_sentinel.compat.tensors import local
from ddp_sentinel.compat.trees import MAX_DEPTH, SEQUENCES, children, is_array

MAX_DESCRIPTORS = 32
"""Each tensor from a loader's worker holds a file descriptor. The newest batch does not count."""
_MAX_OF_UNKNOWN_SIZE = 16
_WEIGHED_ITEMS = 16
_SIZED_BY_PYTHON = (str, bytes, bytearray, int, float, complex, type(None))


class Holder(Protocol):
    @property
    def kept_for(self) -> tuple[Any, ...]:
        """The batches whose replay needs it."""

    def release(self) -> None: ...


class _Weight:
    def __init__(self) -> None:
        self.storages: dict[int, int] = {}
        """The bytes of each, by its address. Holders that share a storage pay for it once."""
        self.loose = self.descriptors = 0.0
        self.has_unknown = False


class Budget:
    """Past the limit the oldest holders are released. Loaders' threads may call it too."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.bytes = self._descriptors = 0.0
        self._holders: dict[Holder, _Weight] = {}
        self._users: dict[int, int] = {}
        self._users_own: dict[int, StorageWeakRef] = {}
        """Storages that are too large to hold. One that comes again has outlived that, so it is the user's own."""
        self._lock = threading.RLock()

    def hold(self, holder: Holder, data: Any) -> None:
        weight = _Weight()
        with self._lock:
            self._forget(holder)
            self._weigh(data, weight, 1.0, MAX_DEPTH)
            weight.loose += weight.has_unknown * (self.limit + 1) / _MAX_OF_UNKNOWN_SIZE
            if weight.loose + sum(weight.storages.values()) > self.limit:
                holder.release()
                return
            self._holders[holder] = weight
            self._count(weight, 1)
            while self.bytes > self.limit:
                self.release(next(iter(self._holders)))
            while self._descriptors - weight.descriptors > MAX_DESCRIPTORS:
                self.release(next(other for other, held in self._holders.items() if held.descriptors))

    def bytes_of(self, holder: Holder) -> float:
        weight = self._holders.get(holder)
        return 0.0 if weight is None else weight.loose + sum(weight.storages.values())

    def release(self, holder: Holder) -> None:
        with self._lock:
            self._forget(holder)
        holder.release()

    def release_all(self, *, but_for: list[Any], nor: Sequence[Holder] = ()) -> None:
        """Release every holder that none of these batches needs. Those in `nor` stay too."""
        with self._lock:
            for holder in list(self._holders):
                if holder not in nor and not (but_for and any(batch in but_for for batch in holder.kept_for)):
                    self.release(holder)

    def _forget(self, holder: Holder) -> None:
        if (weight := self._holders.pop(holder, None)) is not None:
            self._count(weight, -1)

    def _count(self, weight: _Weight, sign: int) -> None:
        self.bytes += sign * weight.loose
        self._descriptors += sign * weight.descriptors
        for address, size in weight.storages.items():
            users = self._users.pop(address, 0) + sign
            if users:
                self._users[address] = users
            if users == (sign > 0):
                self.bytes += sign * size
        if not self._holders:  # A storage may have been resized since it was weighed.
            self.bytes = self._descriptors = 0.0

    def _weigh(self, node: Any, weight: _Weight, times: float, depth: int) -> None:
        """`times` is how many items of a long list this node stands for."""
        if isinstance(node, Tensor):
            self._weigh_tensor(node, weight, times)
        elif is_array(node):
            base = node.base if type(node.base) is type(node) and node.base.nbytes <= self.limit else node
            weight.loose += times * base.nbytes
            weight.has_unknown |= node.dtype.kind == "O"
        elif isinstance(node, _SIZED_BY_PYTHON):
            weight.loose += times * (sys.getsizeof(node) + 8)
        elif depth and isinstance(node, (list, tuple)):
            sample = node[:: len(node) // _WEIGHED_ITEMS + 1]
            for item in sample:
                self._weigh(item, weight, times * len(node) / len(sample), depth - 1)
        else:
            parts = [child for _, child in children(node)] if depth else []
            weight.has_unknown |= not parts and not isinstance(node, (Mapping, *SEQUENCES))
            if parts:
                self._weigh(parts, weight, times, depth)

    def _weigh_tensor(self, tensor: Tensor, weight: _Weight, times: float) -> None:
        try:
            storage = local(tensor).untyped_storage()
        except RuntimeError:  # A nested tensor, or a subclass, has no storage to ask.
            weight.has_unknown = True
            return
        address, size = storage._cdata, storage.nbytes()
        if address in self._users_own:
            weight.loose += times * min(size, tensor.numel() * tensor.element_size())
            return
        if size > self.limit:
            self._users_own = {at: known for at, known in self._users_own.items() if not known.expired()}
            self._users_own[address] = StorageWeakRef(storage)
        if address not in weight.storages:
            weight.storages[address] = size
            weight.loose += (times - 1) * size * (tensor._base is None)
            weight.descriptors += times * (tensor.is_cpu and address not in self._users and storage.is_shared())
