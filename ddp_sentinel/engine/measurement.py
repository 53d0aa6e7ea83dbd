"""Fills in one model's stats during one call of `backward`, and all-reduces them as early as its probe allows."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.comm.step_all_reduce import LocalStats, StepAllReduce
from ddp_sentinel.compat import own_time
from ddp_sentinel.compat.norms import norm_of, stack
from ddp_sentinel.core.stats import StepStats
from ddp_sentinel.guards.base import Guard
from ddp_sentinel.probes.base import Probe, SyncState


class Measurement:
    def __init__(
        self,
        probe: Probe,
        guards: Sequence[Guard],
        on_host: StepStats,
        scale: Tensor | None,
        losses: Callable[[], list[Tensor]],
        early: bool,
        signals: Mapping[str, Tensor | None],
    ) -> None:
        """`signals` has a place for each guard's, and those that are known already."""
        self._signals = signals
        self._probe, self._guards, self._on_host, self._losses = probe, guards, on_host, losses
        self.scale = scale
        self.all_reduce: StepAllReduce | None = None
        self._earlier: StepAllReduce | None = None
        self.sync = SyncState(self.start_all_reduce if early else None, self._reduces_again)
        probe.start_backward(self.sync)

    def stop(self, *, completed: bool) -> None:
        """The engine has returned or raised."""
        self._probe.sync = self.sync.on_all_read = self.sync.on_reduces_again = None
        if completed:
            self._probe.end_backward(self.sync)
        else:
            self._probe.readings.clear()

    @own_time.counted
    def start_all_reduce(self) -> StepAllReduce:
        """Runs a collective. Whatever fails before it, this rank enters it."""
        local = LocalStats(self._on_host._replace(measure_failed=1), dict(self._signals))
        with console.best_effort("measuring the step"):
            if (earlier := self.all_reduce or self._earlier) is not None:
                self._carry_over(earlier, local)
            self._measure(local)
            local.on_host = self._on_host._replace(measure_failed=self._probe.scan_failed)
        self._probe.scan_failed = False
        self.all_reduce = StepAllReduce(self._probe.collectives, local)
        return self.all_reduce

    def _reduces_again(self) -> None:
        """Runs a collective, unless the earlier reduction has had its own."""
        self._earlier, self.all_reduce = self.all_reduce or self.start_all_reduce(), None

    def _carry_over(self, earlier: StepAllReduce, local: LocalStats) -> None:
        """One backward can reduce twice, as with a checkpoint around the model. The last all-reduce counts."""
        local.signals |= earlier.local.signals
        readings, was_finite = self._probe.readings, earlier.agreed_norm().isfinite()
        if not self._probe.sharded and (later := readings.take(self._probe.device)) is not None:
            readings.add(later.where(was_finite, 0))  # After a fault the later buckets hold it, on every rank.
        if (norm := earlier.local.on_device["norm"]) is not None:
            readings.add(norm)

    def _measure(self, local: LocalStats) -> None:
        """The most important come first, since a failure leaves the rest out."""
        probe, device, stats = self._probe, self._probe.device, local.on_device
        stats["norm"] = probe.readings.take(device)
        stats["scale"] = None if self.scale is None else self.scale.reshape(())
        if losses := self._losses():
            stats["loss"] = stack(losses, device).mean() if len(losses) > 1 else losses[0]
        if probe.reduces_in_fp16():
            stats["reduced_norm"] = norm_of(probe.gradients(), device)
        for guard in self._guards:
            if (signal := guard.signal()) is not None:
                local.signals[guard.finding] = signal
