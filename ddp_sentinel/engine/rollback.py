"""When a copy of the training state is made, whether it counts as good, and which one a rollback goes back to."""

from collections.abc import Callable
from typing import Any

import torch

from ddp_sentinel import console
from ddp_sentinel.actions.rollback import HostCopy, bytes_of, state_tensors
from ddp_sentinel.compat.norms import is_finite, norm_of
from ddp_sentinel.config import Options
from ddp_sentinel.guards.weights import WeightGuard
from ddp_sentinel.node import counters
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.optimizers import UpdateTracker
from ddp_sentinel.replay.memory import free_bytes
from ddp_sentinel.report import wording
from ddp_sentinel.report.publisher import is_local_rank_zero

_HOST = torch.device("cpu")
_RETRY_AFTER = 10
_ROOM_FOR_TWO = 4
"""A second copy is kept only if as much memory again stays free."""


class Rollbacks:
    def __init__(self, probe: Probe, updates: UpdateTracker, weights: WeightGuard) -> None:
        self._probe, self._updates, self._weights = probe, updates, weights
        self._copies: list[HostCopy] = []
        """The oldest first."""
        self._slots = 0
        self._next = self._in_a_row = 0
        self._obstacle: str | None = None
        probe.patches.on_undo(self.forget)

    def forget(self) -> None:
        """No rollback may undo a load."""
        self._copies, self._next = [], 0

    def is_due(self, step: int, options: Options) -> bool:
        return options.rollback_every is not None and step >= self._next and not self._obstacle

    def copy(self, step: int, options: Options, is_ordinary: Callable[[], bool], scaler: Any, scale: float) -> None:
        """Runs a collective. Every rank calls it after a check that found nothing, if a copy is due on any."""
        is_good, every = False, options.rollback_every or 1
        with console.best_effort("the copy for a rollback"):
            self._obstacle = self._obstacle or self._find_obstacle(options)
            is_good = not self._obstacle and is_ordinary() and self._is_clean()
        is_bad, is_off = self._probe.collectives.all_reduce_max(not is_good, bool(self._obstacle))
        self._next = step + min(every, _RETRY_AFTER) if is_bad else step - step % every + every
        if is_off:
            if self._obstacle and (is_local_rank_zero() or "memory" in self._obstacle):
                console.warn_once("rollback", f"there will be no rollback: {self._obstacle}")
            self._obstacle, self._copies = self._obstacle or "another rank cannot keep a copy", []
        elif not is_bad:
            with console.best_effort("the copy for a rollback"):
                copy = self._copies.pop(0) if len(self._copies) >= self._slots else HostCopy()
                copy.save(self._probe, step, scaler, scale)
                self._copies.append(copy)
                self._in_a_row = 0
        counts = counters.current
        counts.rollback_copy_step = self._copies[-1].step if self._copies else None
        counts.rollback_copy_bytes = sum(copy.bytes for copy in self._copies)

    def _find_obstacle(self, options: Options) -> str | None:
        if options.rollback_every is None:
            return "rollback_every is not set on every rank"
        self._updates.find_optimizers()
        if reason := self._probe.declines_rollback or self._updates.obstacle():
            return reason
        if len(self._copies) > 1 and self._copies[0].bytes == self._copies[1].bytes:
            return None  # The next copy goes into the memory of the oldest.
        needed, free = bytes_of(self._probe), free_bytes(_HOST) + sum(copy.bytes for copy in self._copies)
        self._slots = max(len(self._copies), 2 if free >= _ROOM_FOR_TWO * needed else 1)
        if free < needed:
            return f"a copy takes {wording.size(needed)} of host memory, and this rank has {wording.size(max(free, 0))}"
        return None

    def _is_clean(self) -> bool:
        """The guard reads only the state that has a parameter's shape."""
        shapes = {weight.shape for weight in self._probe.local_tensors()[0]}
        rest = [t for t in state_tensors(self._probe) if t.shape not in shapes and t.is_floating_point() and t.dim()]
        norm = norm_of(rest, self._probe.device)
        return self._weights.is_clean() and (norm is None or is_finite(norm) or all(map(is_finite, rest)))

    def offer(self, options: Options) -> tuple[tuple[int, ...], str | None]:
        """The steps that this rank can go back to, or why there are none."""
        if options.rollback_every is None:
            return (), None
        if self._in_a_row >= options.max_rollbacks:
            times = console.count(self._in_a_row, "rollback")
            return (), f"{times} in a row gave no good copy, and max_rollbacks is {options.max_rollbacks}"
        steps: tuple[int, ...] = ()
        with console.best_effort("the rollback"):
            steps = tuple(copy.step for copy in self._copies if copy.fits(self._probe))
        return steps, None if steps else self._obstacle or "there is no good copy to roll back to"

    def restore(self, step: int) -> None:
        self._copies = [copy for copy in self._copies if copy.step <= step]
        self._copies[-1].restore(self._probe)
        self._weights.note_load()

    def note_rollback(self, now: int, options: Options) -> None:
        """A run that is about to turn again must not earn a good copy at once."""
        self._in_a_row += 1
        self._next = now + (options.rollback_every or 1)
        counters.current.rollbacks += 1
        counters.current.rollback_copy_step = self._copies[-1].step if self._copies else None
