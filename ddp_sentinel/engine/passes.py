"""Tells a second pass over a bad step's data, as under SAM, from a new step. Both follow cleared gradients."""

import functools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.tensors import holds_data, local
from ddp_sentinel.core.stats import SAME_DATA, SECOND_PASS
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.forwards import ForwardLog
from ddp_sentinel.replay.checksums import Checksums


class Passes:
    def __init__(self, probe: Probe, forwards: ForwardLog) -> None:
        self._probe, self._forwards = probe, forwards
        self._first: weakref.ref[ForwardData] | None = None
        self._deliveries: int | None = None
        self._weights: Checksums | None = None
        self._displaced: Checksums | None = None
        """The weights as the loop has moved them since the incident."""
        self._were_loaded = False

    def first_backward_starts(self) -> None:
        self._first = weakref.ref(self._forwards.pending[0].data) if self._forwards.pending else None

    def note_incident(self, *, may_move_weights: bool) -> None:
        """Syncs with the device, if the loop may move the weights before its update."""
        self._deliveries = self._forwards.recording.batches.deliveries
        self._weights, self._were_loaded = self._checksums() if may_move_weights else None, False

    def note_load(self) -> None:
        self._were_loaded = True

    def forget(self) -> None:
        self._deliveries = self._weights = self._displaced = None

    def evidence(self) -> float:
        """For the first backward after the gradients were cleared. After an incident it syncs with the device."""
        before, self._weights = self._weights, None  # The loop moves them back, too, and that starts no pass.
        if has_moved := bool(before and before.changed()):
            self._displaced = self._checksums()
        if self._forwards.recording.batches.deliveries != self._deliveries:
            return 0
        if self._has_other_inputs():
            return SAME_DATA if has_moved and not self._were_loaded else 0
        return SECOND_PASS if has_moved else SAME_DATA

    def has_moved_back(self) -> bool:
        """At the update. SAM has by now left the weights of its second pass; a loop that only mended them has not.

        Runs a collective, since the weights may have moved on some ranks only.
        """
        has_moved = False
        with console.best_effort("comparing the weights"):
            has_moved = bool(self._displaced and self._displaced.changed())
        if self._probe.may_be_joined():  # A rank that has no inputs left never comes to the update.
            return has_moved
        return bool(self._probe.collectives.all_reduce_max(has_moved)[0])

    def _checksums(self) -> Checksums:
        checksums = Checksums()
        checksums.watch(self._probe, functools.partial(_trained_weights, self._probe))
        return checksums

    def _has_other_inputs(self) -> bool:
        """A loop with no loader shows new data in no other way."""
        first, pending = self._first() if self._first else None, self._forwards.pending
        if first is None or not first.inputs or first.batches or first.candidates or not pending:
            return False
        new = pending[0].data.inputs
        return len(new) != len(first.inputs) or any(map(_differ, map(local, first.inputs), map(local, new)))


def _trained_weights(probe: Probe) -> Iterator[tuple[str, Tensor]]:
    return ((shard.name, shard.weight) for shard in probe.shards() if shard.parameter.requires_grad)


def _differ(old: Tensor, new: Tensor) -> bool:
    if any(t.is_nested or t.is_quantized or t.layout is not torch.strided or not holds_data(t) for t in (old, new)):
        return False
    return old.shape != new.shape or bool(((old != new) & ~(old.isnan() & new.isnan())).any())
