"""Copy on write: whatever a replay writes into memory that it did not allocate is put back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ddp_sentinel.compat.ops import OpTraits
from ddp_sentinel.compat.tensors import holds_data, version_of
from ddp_sentinel.compat.trees import instances_in
from ddp_sentinel.probes.choice import is_called_by_wrapper


class _Backup(NamedTuple):
    tensor: Tensor
    memory: Tensor
    """The tensor's memory and layout at the time, which the replay may go on to change."""
    storage_bytes: int
    values: Tensor
    version: int


class WriteBarrier:
    """It lives for one diagnosis: a compiled replay hides its ops, but writes what the eager ones wrote."""

    def __init__(self) -> None:
        self.allocated: dict[StorageWeakRef, int] = {}
        """The bytes of each storage that the running replay has made."""
        self._backups: dict[Any, _Backup] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self.saw_generator = False
        """An op drew from a generator of the user's own, whose state at the time of the step is not known."""

    def before(self, op: OpTraits, args: Any, kwargs: dict[str, Any]) -> int:
        """Return the bytes that were copied."""
        copied = 0
        for generator in instances_in([args, kwargs], torch.Generator) if op.random else ():
            self._generators.setdefault(generator._cdata, (generator, generator.get_state()))
            self.saw_generator = True
        for tensor in filter(_is_dense, instances_in(op.targets(args, kwargs))) if op.computes else ():
            storage = tensor.untyped_storage()
            key = StorageWeakRef(storage), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            # FSDP fills its own buffers, which its probe resets.
            if key[0] not in self.allocated and key not in self._backups and not is_called_by_wrapper():
                memory = tensor.data
                self._backups[key] = _Backup(tensor, memory, storage.nbytes(), memory.clone(), version_of(tensor))
                copied += memory.nbytes
        return copied

    def note_own(self, result: Any) -> int:
        """These tensors belong to the replay. Return the bytes that are new in host memory."""
        added = 0
        for tensor in filter(_is_dense, instances_in(result)):
            storage = tensor.untyped_storage()
            self.allocated[StorageWeakRef(storage)] = storage.nbytes()
            added += storage.nbytes() * tensor.is_cpu
        return added

    def live_bytes(self) -> int:
        return sum(size for storage, size in self.allocated.items() if not storage.expired())

    def restore(self) -> None:
        for backup in reversed(self._backups.values()):
            if backup.memory.untyped_storage().nbytes() >= backup.storage_bytes:  # FSDP frees unsharded weights.
                with torch.inference_mode(backup.memory.is_inference()):
                    backup.memory.copy_(backup.values)
            if not backup.tensor.is_inference():  # A graph that is still alive may have saved this version.
                torch._C._autograd._unsafe_set_version_counter((backup.tensor,), (backup.version,))
        for generator, state in self._generators.values():
            generator.set_state(state)
        self.allocated, self._generators = {}, {}


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and holds_data(tensor)
