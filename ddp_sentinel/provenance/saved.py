"""A copy of the samples that went into a batch without a row for each, so that they can be collated again."""

import ctypes
import io
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddp_sentinel.compat.trees import children, is_array, tensors_of

MAX_BYTES = 1 << 20
_LARGE_BYTES = 16 << 10
_PROBES = 16
_MOST_FIELDS = 16
_BATCHES_OF_DOUBT = 32
_MOST_DOUBLINGS = 10
_PLAIN = (str, bytes, int, float, bool, type(None))


def has_rows(node: Any, count: int, depth: int = 0) -> bool:
    """Whether every part of a batch has an entry for each of `count` samples. Runs on every healthy step."""
    if type(node) is Tensor or is_array(node):
        if getattr(node, "is_nested", False):
            return False
        # One row that is as long as the batch is large may be samples of one token, but is more likely packed.
        return not node.ndim or len(node) == count or (len(node) > 1 and node.shape[1:2] == (count,))
    if isinstance(node, _PLAIN):
        return True
    if isinstance(node, (list, tuple)):
        if len(node) == count and (depth or (type(node) is list and not is_array(node[0]))):
            return True
        if len(node) > _MOST_FIELDS or (node and depth and isinstance(node[0], _PLAIN)):
            return False
        parts: Any = node
    elif not (parts := [child for _, child in children(node)]):
        return depth > 0  # A batch of an unknown class may be anything; a part of one is likely a setting.
    return depth > 3 or all(has_rows(part, count, depth + 1) for part in parts)


class _Stretch(NamedTuple):
    """Where a sample's array lies in the flattened tensor number `field` of the batch."""

    field: int
    start: int
    shape: tuple[int, ...]
    is_tensor: bool


@dataclass
class SavedSamples:
    """Bytes keep none of the user's objects alive, and cross from a worker at the cost of one copy."""

    data: bytes
    stretches: list[_Stretch | bytes]
    """For each large array: its place in the batch, or its own bytes."""

    def own_bytes(self) -> list[bytes]:
        return [self.data, *(place for place in self.stretches if isinstance(place, bytes))]

    def load(self, batch: Any) -> list[Any]:
        """New objects each time, since collate functions change what they are given."""
        return _RecordUnpickler(self.data, self.stretches, tensors_of(batch)).load()


def _tensor_from(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def _large_array(number: int) -> Any:
    raise pickle.UnpicklingError(f"array {number} lies in a batch that was not given")


class _RecordUnpickler(pickle.Unpickler):
    """Only for bytes that this job's own loader wrote."""

    def __init__(self, data: bytes, stretches: list[_Stretch | bytes], tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        # The unpickler remembers this function, which must not lead back to it.
        self._array = lambda number: _array_at(stretches[number], tensors)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._array if found is _large_array else found


def _array_at(place: _Stretch | bytes, tensors: list[Tensor]) -> Any:
    if isinstance(place, bytes):
        return pickle.loads(place)
    flat = tensors[place.field].detach().reshape(-1)
    array = flat.narrow(0, place.start, torch.Size(place.shape).numel()).view(place.shape).to("cpu", copy=True)
    return array if place.is_tensor else array.numpy()


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise OverflowError("the samples are too large to keep")
        return super().write(data)


class SampleSaver(pickle.Pickler):
    """Copies samples before the collate function can change them. Large arrays are looked for in the batch instead."""

    def __init__(self, samples: Any, *, defers: bool = True) -> None:
        self._stream = _Bounded()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self._large: list[Any] = []
        self._most_bytes = _LARGE_BYTES if defers else MAX_BYTES
        self.dump(samples)
        self.clear_memo()

    def reducer_override(self, item: Any) -> Any:
        if not is_array(item):
            return NotImplemented
        if isinstance(item, Tensor) and not (type(item) is Tensor and item.is_cpu and item.layout is torch.strided):
            raise pickle.PicklingError("only plain tensors on the host can be copied without a sync")
        if item.nbytes > self._most_bytes:
            self._large.append(item)
            return _large_array, (len(self._large) - 1,)
        if not isinstance(item, Tensor):
            return NotImplemented
        dense = item.contiguous()  # torch's own way would take a view's whole storage along.
        return _tensor_from, (ctypes.string_at(dense.data_ptr(), dense.nbytes), dense.dtype, tuple(dense.shape))

    def finish(self, batch: Any) -> SavedSamples:
        """Raises OverflowError if what the batch does not hold is too large."""
        data, tensors = self._stream.getvalue(), tensors_of(batch) if self._large else []
        room, ends = MAX_BYTES - len(data), [0] * len(tensors)
        stretches: list[_Stretch | bytes] = []
        for array in self._large:
            place: _Stretch | bytes | None = _find(array, tensors, ends)
            if place is None:
                if (room := room - array.nbytes) < 0:
                    raise OverflowError("the samples are too large to keep")
                place = SampleSaver(array, defers=False)._stream.getvalue()
            stretches.append(place)
        return SavedSamples(data, stretches)


def _find(array: Any, tensors: list[Tensor], ends: list[int]) -> _Stretch | None:
    """Arrays that were laid end to end follow each other. A few values decide; collating again checks them all."""
    is_tensor = isinstance(array, Tensor)
    count = array.numel() if is_tensor else array.size
    step = count // _PROBES | 1
    values = repr((array.reshape(-1) if is_tensor else array.flat)[::step].tolist())  # As text, NaN equals NaN.
    for field, tensor in enumerate(tensors):
        start = ends[field]
        fits = tensor.is_cpu and tensor.layout is torch.strided and start + count <= tensor.numel()
        if not fits or not tensor.is_contiguous() or str(tensor.dtype).rpartition(".")[2] not in str(array.dtype):
            continue
        if repr(tensor.view(-1)[start : start + count : step].tolist()) == values:
            ends[field] += count
            return _Stretch(field, start, tuple(array.shape), is_tensor)
    return None


class SampleKeeper:
    """Decides for one collate function which batches get their samples saved. Never raises."""

    def __init__(self) -> None:
        self._wanted_for = 0
        """How many more batches. One that seems to have rows may do so by chance, as with one image a sample."""
        self._is_first = True
        self._rest = self._failures = 0

    def before(self, samples: list[Any]) -> SampleSaver | None:
        if not (self._wanted_for or self._is_first) or self._rest or len(samples) < 2:
            return None
        try:
            return SampleSaver(samples)
        except Exception:
            self._back_off()
            return None

    def after(self, saver: SampleSaver | None, samples: list[Any], batch: Any) -> SavedSamples | None:
        self._is_first = False
        if self._rest or len(samples) < 2:
            self._rest = max(self._rest - 1, 0)
            return None
        try:
            self._wanted_for = max(self._wanted_for - 1, 0) if has_rows(batch, len(samples)) else _BATCHES_OF_DOUBT
            if not self._wanted_for:
                return None
            saved = (saver or SampleSaver(samples)).finish(batch)
        except Exception:
            self._back_off()
            return None
        self._failures = 0
        return saved

    def _back_off(self) -> None:
        """Samples that are too large, or cannot be pickled, are tried less and less often."""
        self._rest, self._failures = 1 << self._failures, min(self._failures + 1, _MOST_DOUBLINGS)
