"""All that is tracked of one model's course: the baselines, the loss scale, the range, stalls and the run-up."""

import math

from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.core.history import USUAL_SIGMA, Baseline, ScaleHistory
from ddp_sentinel.core.stats import ReducedStats
from ddp_sentinel.core.step import StepState
from ddp_sentinel.engine.run_up import RunUpTracker, warn_of_range
from ddp_sentinel.guards.ranges import RangeMonitor
from ddp_sentinel.guards.stalls import StallMonitor
from ddp_sentinel.node import counters
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.report.publisher import is_local_rank_zero


class Vitals:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.run_up, self.baseline, self.scales = RunUpTracker(probe), Baseline(), ScaleHistory()
        self.ranges, self._stalls = RangeMonitor(probe), StallMonitor(probe)
        self._counts = 0, 0
        """How many of the pending samples are the range's and the stalls'."""

    def sample(self, number: int, *, scaled: bool) -> list[Tensor]:
        """Scalars on the device that share the step's host sync. Most steps have none."""
        ranges, stalls = [], []
        with console.best_effort("tracking the range"):
            ranges = self.ranges.sample(number, scaled)
            stalls = self._stalls.sample(in_half=self.ranges.in_half)
        self._counts = len(ranges), len(stalls)
        return ranges + stalls + self.run_up.sample(number)

    def read(self, number: int, step: StepState, stats: ReducedStats, values: list[float]) -> None:
        """After each check, with the values of the samples."""
        (ranges, stalls), agreed, counts = self._counts, stats.agreed, counters.current
        counts.scaler_growths += self.scales.note_scale(agreed.scale)
        counts.loss, counts.gradient_norm, counts.loss_scale = step.loss, step.norm, agreed.scale or 1.0
        self.run_up.read(number, values[ranges + stalls :], agreed.scale)
        with console.best_effort("tracking the range"):
            self.ranges.read(values[:ranges], stats.own.norm, agreed.scale, counts)
            warn_of_range(number, self.ranges.warning(agreed.norm, agreed.scale), agreed.scale)
            if stalls and (warning := self._stalls.read(values[ranges : ranges + stalls], agreed.loss, agreed.scale)):
                counts.note_state("stalled", id(self._probe), holds=True)
                if is_local_rank_zero() or self._probe.locates_faults:
                    console.say(f"warning: at step {number}: {warning}")

    def is_ordinary(self, number: int, step: StepState) -> bool:
        """Whether the step that has just been checked, and the run up to it, give no cause for doubt."""
        is_spike = self.baseline.is_spike(step.agreed_norm, step.agreed_loss, USUAL_SIGMA)
        return bool(step.backwards) and not is_spike and self.run_up.is_ordinary(number, step)

    def close_step(self, number: int, step: StepState, sigma: float | None) -> None:
        counts = counters.current
        if not step.is_skipped:
            self.scales.note_clean_step()
            self._stalls.updates += 1
        counts.scaler_overflows += step.overflowed
        counts.scaler_backoffs += step.scaler_skips
        if math.isfinite(step.agreed_norm):
            counts.spikes += self.baseline.is_spike(step.agreed_norm, step.agreed_loss, sigma or USUAL_SIGMA)
            self.baseline.add(step.agreed_norm, step.agreed_loss)
        self.ranges.after_update()
        self.run_up.close_step(number, step)

    def go_back(self, number: int) -> None:
        """After a rollback."""
        self.run_up.go_back(number)
        points = self.run_up.run_up.points
        self.baseline = Baseline((point.norm for point in points), (point.loss for point in points))
