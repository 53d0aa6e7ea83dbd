"""Buffers as they were before the step, so that a skip can put BatchNorm's statistics and the like back."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddp_sentinel.compat.modules import plain_name
from ddp_sentinel.compat.norms import is_finite
from ddp_sentinel.compat.tensors import checksum, flatten
from ddp_sentinel.probes.caches import CacheLengths

SMALL = 1 << 14
"""Up to this many elements a buffer is always copied; a larger one in the first steps, and if it changes."""
_FIRST_REVIEWS, _REVIEW_EVERY = 3, 100
_MAX_TRIAL_BYTES = 128 << 20


class BufferSlot(NamedTuple):
    """A buffer's place. Forward may put another tensor there."""

    name: str
    owner: dict[str, Any]
    """In a scripted module this is no real dict: it has neither `get` nor an iterator."""
    key: str

    def get(self) -> Tensor | None:
        return self.owner[self.key] if self.key in self.owner else None  # noqa: SIM401


def slots_of(module: nn.Module) -> list[BufferSlot]:
    return [
        BufferSlot(plain_name(prefix, key), child._buffers, key)
        for prefix, child in module.named_modules()
        for key in child._buffers.keys()  # noqa: SIM118
    ]


def _is_ordinary(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)


class _Group(NamedTuple):
    """Buffers of one dtype and device, which one kernel copies."""

    slots: list[BufferSlot]
    tensors: list[Tensor]
    shapes: list[torch.Size]

    def present(self) -> list[Tensor | None]:
        return [owner[key] if key in owner else None for _, owner, key in self.slots]  # noqa: SIM401

    def is_current(self) -> bool:
        same = all(map(operator.is_, self.present(), self.tensors))
        return same and [tensor.shape for tensor in self.tensors] == self.shapes


class BufferSnapshot:
    def __init__(self) -> None:
        self.is_broadcast: Callable[[str], bool] = lambda name: False
        self._steps = 0
        self._reviewed_at = -1
        self._groups: list[_Group] = []
        self._copies: list[Tensor] = []
        self._tracked: list[BufferSlot] = []
        self._checksums: dict[str, int] = {}
        self._changing: set[str] = set()
        self._holds_inf: dict[str, bool] = {}
        self._lengths = CacheLengths()

    def end_step(self) -> None:
        self._steps += 1

    def save(self, module: nn.Module) -> None:
        is_due = self._steps < _FIRST_REVIEWS or self._steps % _REVIEW_EVERY == 0
        if not self._steps or (self._steps != self._reviewed_at and is_due):
            self._reviewed_at = self._steps
            self._review(module)
        elif not all(group.is_current() for group in self._groups):
            self._regroup()
        self._copies = []
        if self._groups:
            with torch.no_grad():
                self._copies = [flatten(group.tensors) for group in self._groups]

    def _review(self, module: nn.Module) -> None:
        self._tracked = []
        self._lengths.find_modules(module)
        for slot in slots_of(module):
            if (tensor := slot.get()) is None or not _is_ordinary(tensor):
                continue
            if slot.name not in self._holds_inf:
                self._holds_inf[slot.name] = tensor.numel() <= SMALL and not is_finite(tensor)
            if tensor.numel() <= SMALL or slot.key.startswith("running_") or self._may_change(slot.name, tensor):
                self._tracked.append(slot)
        self._regroup()

    def _may_change(self, name: str, tensor: Tensor) -> bool:
        """A large buffer is copied until a step has left it unchanged. Syncs with the device.

        Its version says nothing: DDP's broadcast raises that of a constant, and a write through `.data` does not.
        """
        if name in self._changing or not tensor.is_floating_point():
            return name in self._changing
        before, self._checksums[name] = self._checksums.get(name), int(checksum(tensor))
        if before not in (None, self._checksums[name]):
            self._changing.add(name)
        return name in self._changing or (self._steps < _FIRST_REVIEWS - 1 and tensor.nbytes <= _MAX_TRIAL_BYTES)

    def _regroup(self) -> None:
        groups: dict[Any, _Group] = {}
        for slot in self._tracked:
            if (tensor := slot.get()) is not None and _is_ordinary(tensor):
                group = groups.setdefault((tensor.dtype, tensor.device), _Group([], [], []))
                group.slots.append(slot)
                group.tensors.append(tensor)
                group.shapes.append(tensor.shape)
        if [group.shapes for group in groups.values()] != [group.shapes for group in self._groups]:
            self._lengths.note({(id(slot.owner), slot.key) for slot in self._tracked})
        self._groups = list(groups.values())

    def saved(self) -> Iterator[tuple[BufferSlot, Tensor, Tensor]]:
        """Each place, the tensor that was there before the step, and its values then."""
        for group, copy in zip(self._groups, self._copies, strict=False):
            parts = copy.split([shape.numel() for shape in group.shapes])
            for slot, tensor, shape, part in zip(*group, parts, strict=True):
                if (now := slot.get()) is not None and now.device != tensor.device:  # The model has been moved since.
                    tensor, part = now, part.to(now.device)
                yield slot, tensor, part.view(shape)

    def has_new_non_finite(self, device: torch.device) -> Tensor | None:
        """True, on the device, if a value has become NaN or +inf. Masks are -inf, so that is left alone."""
        flags = []
        for group, before in zip(self._groups, self._copies, strict=False):
            if before.is_floating_point():
                present = [tensor for tensor in group.present() if tensor is not None]
                with torch.no_grad():
                    now = flatten(present or group.tensors)
                if now.shape == before.shape:
                    was_fine = before.to(now.device) < math.inf
                    flags.append(was_fine.gt_(now < math.inf).any().to(device, non_blocking=True))
        return torch.stack(flags).any() if len(flags) > 1 else flags[0] if flags else None

    def non_finite(self) -> list[str]:
        """The buffers that went bad in this step. Syncs with the device."""
        return [slot.name for slot, _, before in self.saved() if self.went_bad(slot, before)]

    def accept_inf(self, names: Sequence[str]) -> None:
        """The user's code writes inf into these on purpose."""
        self._holds_inf |= dict.fromkeys(names, True)

    def went_bad(self, slot: BufferSlot, before: Tensor) -> bool:
        now = slot.get()
        if now is None or not now.is_floating_point() or is_finite(now):
            return False
        new_inf = not self._holds_inf.get(slot.name) and now.isposinf().sum() > before.isposinf().sum()
        return bool(new_inf or now.isnan().sum() > before.isnan().sum())

    def restore(self, *, only_non_finite: bool = False, after_incident: bool = True) -> None:
        """`only_non_finite` may differ between ranks, and `after_incident` may not."""
        for slot, tensor, before in self._to_restore(only_non_finite, after_incident):
            slot.owner[slot.key] = tensor
            # Through `.data`, since a graph that is still alive may have saved this very version.
            if tensor.shape == before.shape:
                tensor.data.copy_(before)
            else:
                tensor.data = before.clone()

    def _to_restore(self, only_non_finite: bool, after_incident: bool) -> Iterator[tuple[BufferSlot, Tensor, Tensor]]:
        """A module's buffers that have changed their shape go back together or not at all, so that they still fit."""
        reshaped: dict[int, list[tuple[BufferSlot, Tensor, Tensor]]] = {}

        def is_due(slot: BufferSlot, before: Tensor) -> bool:
            return not only_non_finite or _has_turned_non_finite(slot.get(), before)

        for slot, tensor, before in self.saved():
            if (now := slot.get()) is not None and now.shape != before.shape:
                reshaped.setdefault(id(slot.owner), []).append((slot, tensor, before))
            elif is_due(slot, before):
                yield slot, tensor, before
        for key, saved in reshaped.items():
            may_be_cache = self._lengths.may_have_changed(key)
            # A broadcast aborts on unequal shapes, so this rank's values must not decide.
            if any(self.is_broadcast(slot.name) for slot, _, _ in saved):
                goes_back = after_incident and not may_be_cache
            else:
                goes_back = any((self.went_bad if may_be_cache else is_due)(slot, before) for slot, _, before in saved)
            if goes_back:
                yield from saved


def _has_turned_non_finite(now: Tensor | None, before: Tensor) -> bool:
    return now is not None and not is_finite(now) and bool(is_finite(before) or now.isnan().any())
