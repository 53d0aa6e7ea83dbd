"""The one collective and the one host sync of a healthy step. Its size does not depend on the number of ranks."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.comm.collectives import Collectives
from ddp_sentinel.compat import own_time
from ddp_sentinel.compat.norms import stack
from ddp_sentinel.core.stats import ReducedStats, StepStats

_ON_DEVICE = StepStats._fields[:4]
_ON_HOST = slice(len(_ON_DEVICE), -1)


@dataclass
class LocalStats:
    """This rank's `StepStats`, while some of them are still on the device. None stands for 0."""

    on_host: StepStats
    signals: dict[str, Tensor | None]
    on_device: dict[str, Tensor | None] = field(default_factory=lambda: dict.fromkeys(_ON_DEVICE))


class StepAllReduce:
    def __init__(self, collectives: Collectives, local: LocalStats) -> None:
        """Starts the all-reduce."""
        self.local, zero = local, collectives.zero
        scalars = [*local.on_device.values(), *local.signals.values()]
        try:
            own = stack([zero if scalar is None else scalar for scalar in scalars], zero.device)
            on_host = torch.tensor(local.on_host[_ON_HOST], dtype=zero.dtype, device="cpu", pin_memory=zero.is_cuda)
            # Backends disagree on the maximum of a NaN.
            magnitudes = own.abs().nan_to_num_(math.inf, math.inf)
            self._values = torch.cat((own, magnitudes, on_host.to(zero.device, non_blocking=True)))
        except Exception as error:  # The other ranks are waiting, so this one sends zeros.
            console.note_failure("the step's all-reduce", error)
            failed = tuple(local.on_host._replace(measure_failed=1))
            self._values = zero.new_tensor([0] * 2 * len(scalars) + list(failed[_ON_HOST]))
        # This rank's own numbers lie before the reduced ones, so that one read gets both.
        self._size, self._reduced = len(scalars), self._values[len(scalars) :]
        self._work = collectives.start_all_reduce_max(self._reduced)

    def agreed_norm(self) -> Tensor:
        """On a GPU this does not sync."""
        if self._work is not None:
            self._work.wait()
        return self._reduced[0]

    def finish(self, extras: list[Tensor]) -> tuple[ReducedStats, list[float]]:
        """Syncs with the device once. `extras` are more scalars of this rank alone, which share that sync."""
        parts = [self._values]
        if extras:
            with console.best_effort("the step's all-reduce"):
                parts.append(stack(extras, self._values.device))
        started = own_time.now()
        if self._work is not None:
            self._work.wait()
        values = (torch.cat(parts) if len(parts) > 1 else self._values).tolist()
        if not self._values.is_cpu:
            own_time.waited += own_time.now() - started
        size, end = self._size, self._values.numel()
        own = self._stats(values[:size], self.local.on_host[_ON_HOST])
        return ReducedStats(own, self._stats(values[size : 2 * size], values[2 * size : end])), values[end:]

    def _stats(self, on_device: list[float], on_host: Any) -> StepStats:
        signals = dict(zip(self.local.signals, on_device[len(_ON_DEVICE) :], strict=True))
        return StepStats._make((*on_device[: len(_ON_DEVICE)], *on_host, signals))
