"""What a run is compared by: its bits, its live tensors and its open files."""

import collections
import gc
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch.utils._pytree import tree_leaves

_followed: list[tuple[str, weakref.ref]] = []


def local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def values(thing: Any) -> np.ndarray:
    """All its numbers in a row, for a comparison that allows for rounding."""
    leaves = [
        local(leaf).detach().cpu().double().numpy() if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(thing)
    ]
    return np.concatenate([np.zeros(0), *(np.ravel(leaf) for leaf in leaves)])


def bits(thing: Any) -> str:
    sha = hashlib.sha256()
    for part in _bytes_of(thing):
        sha.update(part)
    return sha.hexdigest()[:16]


def _bytes_of(thing: Any) -> Iterator[bytes]:
    if torch.is_tensor(thing):
        dense = local(thing).detach().cpu().to_dense()
        yield dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    elif isinstance(thing, np.ndarray):
        yield thing.tobytes()
    elif isinstance(thing, (dict, list, tuple, collections.deque)):
        for item in thing.items() if isinstance(thing, dict) else thing:
            yield from _bytes_of(item)
    elif isinstance(thing, (int, float, str, np.number)):
        yield f"{thing!r},".encode()
    else:  # The text of any other object may hold its address.
        yield type(thing).__name__.encode()


def follow(kind: str, thing: Any) -> None:
    """A tensor is followed by its storage, which a view or a graph keeps alive too."""
    with torch._C.DisableTorchFunction():
        _followed.append((kind, weakref.ref(_storage_of(thing) if torch.is_tensor(thing) else thing)))


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return local(tensor).untyped_storage()


class Census(NamedTuple):
    alive: collections.Counter[str]
    """The `tensors` and their `bytes`, and how many there are of each followed kind."""
    files: int


class Counting:
    """Counts what is made inside it. The garbage collector is off, so that a cycle shows as a leak."""

    def __enter__(self) -> "Counting":
        _followed.clear()
        gc.disable()
        gc.freeze()  # Older objects are then not listed, which makes a census fast.
        self._files = psutil.Process().num_fds()
        return self

    def __exit__(self, *_: object) -> None:
        gc.collect()
        gc.enable()

    def census(self) -> Census:
        with torch._C.DisableTorchFunction():  # A mode that the sentinel has left on must not see the count.
            tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
            storages = {_storage_of(tensor) for tensor in tensors if tensor.layout is torch.strided}
        alive = collections.Counter(kind for kind, reference in _followed if reference() is not None)
        alive.update(tensors=len(tensors), bytes=sum(storage.nbytes() for storage in storages))
        return Census(alive, psutil.Process().num_fds() - self._files)
