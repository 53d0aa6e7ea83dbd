"""Turn ops into instructions, keeping track of which memory the program so far can rebuild.

Whatever an op reads that the program cannot rebuild is stored as a constant at that moment: weights, the batch, the
results of collectives, and what a kernel wrote behind the dispatcher's back.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ddp_sentinel.capsule.values import Unrecordable, View, check_recordable, encode, encode_view, parts, parts_in
from ddp_sentinel.capsule.writer import Writer
from ddp_sentinel.compat import rng
from ddp_sentinel.compat.ops import OpTraits
from ddp_sentinel.compat.tensors import past_modes
from ddp_sentinel.compat.trees import instances_in


@dataclass
class _Storage:
    number: int
    reference: StorageWeakRef
    """It lets the memory go, and keeps the storage's address from being taken by another."""
    allocation: tuple[int, int]
    """Address and size. FSDP frees and refills a storage without replacing it."""
    complete: bool = False
    blank: bool = False
    """Allocated during the recording, and not yet written by a recorded op."""
    ranges: set[tuple[int, int]] = field(default_factory=set)
    views: set[View] = field(default_factory=set)

    def holds(self, view: View) -> bool:
        if self.complete or not view.numel or view.byte_range in self.ranges:
            return True
        start, end = view.byte_range
        return view.unexpanded() in self.views or any(low <= start and end <= high for low, high in self.ranges)

    def add(self, view: View) -> None:
        if _is_gapless(view):
            self.ranges.add(view.byte_range)
        else:
            self.views.add(view.unexpanded())


def _is_gapless(view: View) -> bool:
    reach = 1
    for step, size in sorted(zip(view.stride, view.shape, strict=True)):
        if size > 1 and step > reach:
            return False
        reach += (size - 1) * step
    return True


class Transcript:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._storages: dict[int, _Storage] = {}
        self._names: dict[tuple[StorageWeakRef, int], str] = {}
        self._count = 0
        self.devices: Counter[str] = Counter()

    def name(self, tensor: torch.Tensor, name: str) -> None:
        if tensor.layout == torch.strided and not tensor.is_nested:
            self._names[StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset())] = name

    def can_rebuild(self, value: Any) -> bool:
        return all(self._storage(part).holds(View.of(part, self._storage(part).number)) for part in parts_in(value))

    def forget(self, value: Any) -> None:
        """Something that the program does not repeat has written to these tensors."""
        for tensor in instances_in(value):
            with contextlib.suppress(Unrecordable):
                for part in parts(tensor):
                    self._storages.pop(part.untyped_storage()._cdata, None)

    def note_blank(self, result: Any) -> None:
        for part in parts_in(result):
            self._storage(part).blank = True

    def begin_call(self, traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Store the constants that the op is about to read, and return its instruction, still without results."""
        check_recordable([*args, *kwargs.values()])  # This raises before anything is written.
        encoded = {}
        # What is read comes first: an argument that is overwritten may alias it.
        for name, value in sorted(traits.named(args, kwargs), key=lambda pair: pair[0] in traits.overwritten):
            view_of = self._overwritten if name in traits.overwritten else self.read
            encoded[name] = encode(value, _shape_of if name in traits.shape_only else view_of)
        call: dict[str, Any] = {"do": "call", "op": traits.name}
        call["args"] = [encoded[name] for name in traits.arguments[: len(args)]]
        if kwargs:
            call["kwargs"] = {name: encoded[name] for name in kwargs}
        if torch.is_grad_enabled():  # Some kernels only then keep what their backward needs.
            call["grad_mode"] = True
        if traits.random:
            call["rng"] = self._random_state([args, kwargs])
        return call

    def end_call(self, call: dict[str, Any], result: Any) -> None:
        views, results = [], [(part, self._storage(part)) for part in parts_in(result)]
        for part, storage in results:
            view = View.of(part, storage.number)
            known = storage.complete or storage.ranges or storage.views
            views.append(None if known or not view.numel else encode_view(view))
            self.devices[str(part.device)] += 1
        # This needs a second pass, since several results may share a new storage.
        for (_, storage), encoded in zip(results, views, strict=True):
            storage.complete |= encoded is not None
        self._writer.add_instruction({**call, "results": views})

    def read(self, tensor: torch.Tensor) -> View:
        if not tensor.numel():
            return _shape_of(tensor)
        storage = self._storage(tensor)
        view = View.of(tensor, storage.number)
        if not storage.holds(view):
            check_recordable(tensor)
            # Only what is read is stored: the batch may be a few columns of the whole data set.
            window = view.flat() if _is_gapless(view) else view.unexpanded()
            memory = tensor.untyped_storage()
            with past_modes():
                raw = torch.empty(0, dtype=view.dtype, device=view.device)
                raw.set_(memory, window.offset, window.shape, window.stride)  # type: ignore[call-overload]
                blob = self._writer.add_blob(raw)
            name = self._names.get((StorageWeakRef(memory), view.offset))
            self._writer.add_instruction({"do": "load", "into": encode_view(window), "blob": blob, "name": name})
            storage.add(window)
            storage.blank = False
        return view

    def _overwritten(self, tensor: torch.Tensor) -> View:
        if not tensor.numel():
            return _shape_of(tensor)
        storage = self._storage(tensor)
        view = View.of(tensor, storage.number)
        storage.complete |= storage.blank
        storage.add(view)
        return view

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        memory = tensor.untyped_storage()
        key, allocation = memory._cdata, (memory.data_ptr(), memory.nbytes())
        if (storage := self._storages.get(key)) is None or storage.allocation != allocation:
            storage = self._storages[key] = _Storage(self._count, StorageWeakRef(memory), allocation)
            self._count += 1
        return storage

    def _random_state(self, arguments: list[Any]) -> list[Any]:
        if generators := instances_in(arguments, torch.Generator):
            return [str(generators[0].device), self._writer.add_blob(generators[0].get_state())]
        devices = [*instances_in(arguments, torch.device), *(tensor.device for tensor in instances_in(arguments))]
        device = devices[0] if devices else torch.device("cpu")
        return [str(device), self._writer.add_blob(rng.state_of(device))]


def _shape_of(tensor: torch.Tensor) -> View:
    return View.of(tensor, None)._replace(offset=0)
