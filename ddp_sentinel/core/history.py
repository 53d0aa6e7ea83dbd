"""What is remembered of earlier steps: the baselines for spikes, and the course of the loss scale."""

import bisect
import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from ddp_sentinel.config import Options

WINDOW = 128
_FEWEST_NORMS = 3
_SETTLED = 10
_TAIL_MARGIN = 10
_CONVERGED = 10
USUAL_SIGMA = 6.0
_FEWEST_FOR_SIGMA = 32
_LEAST_DEVIATION = 1e-3
"""Of the mean. A series that has stood still would otherwise make a spike of its last digit."""


class PastStep(NamedTuple):
    """This rank's part of an incident's run-up. NaN stands for a value that was not measured."""

    loss: float
    scale: float
    norm: float


class Baseline:
    """The greatest unscaled norm and the greatest loss over the ranks, for each of the last steps."""

    def __init__(self, norms: Iterable[float] = (), losses: Iterable[float] = ()) -> None:
        self.losses = collections.deque(losses, maxlen=WINDOW)
        self.norms: collections.deque[float] = collections.deque()
        self._sorted: list[float] = []
        for norm in norms:
            self.add(norm)

    def add(self, norm: float, loss: float = math.nan) -> None:
        if math.isfinite(loss):
            self.losses.append(loss)
        if len(self.norms) == WINDOW:
            del self._sorted[bisect.bisect_left(self._sorted, self.norms.popleft())]
        self.norms.append(norm)
        bisect.insort(self._sorted, norm)

    @property
    def median(self) -> float:
        return self._sorted[len(self._sorted) // 2] if self._sorted else 0.0

    def limit(self, factor: float, first_norm: float = 0.0) -> float:
        """The least norm that is a spike, or 0 while that is unknown. `first_norm` is that of the run's first step."""
        if len(self._sorted) < _FEWEST_NORMS:
            return 0.0
        # A run that has fitted its data has almost no gradient, and an ordinary one is then no fault.
        usual = max(self.median, min(first_norm, 1) / _CONVERGED)
        # Gradients may grow fast from a zero init, so the first steps get the factor twice.
        limit = usual * factor * (1 if len(self._sorted) >= _SETTLED else factor)  # `**` raises on overflow.
        # Heavy-tailed data comes near the limit again and again. A fault stands far above that tail too.
        below = bisect.bisect_left(self._sorted, limit)
        margin = min(_TAIL_MARGIN, factor**0.5)
        return max(limit, self._sorted[below - 1] * margin) if below else limit

    def limits(self, options: Options, first_norm: float) -> tuple[float, float]:
        """The least norm and the least loss that the options call a spike; 0 where there is none."""
        if options.spikes == "off":
            return 0.0, 0.0
        by_factor = self.limit(options.spike_factor, first_norm)
        norm, loss = self._sigma_limits(options.spike_sigma) if options.spike_sigma else (0.0, 0.0)
        return min(norm, by_factor) if norm and by_factor else norm or by_factor, loss

    def is_spike(self, norm: float, loss: float, sigma: float) -> bool:
        norm_limit, loss_limit = self._sigma_limits(sigma)
        return 0 < norm_limit <= norm or 0 < loss_limit <= loss

    def _sigma_limits(self, sigma: float) -> tuple[float, float]:
        """For the norm and the loss; 0 while unknown. Ranks agree only on magnitudes, so a negative loss has none."""
        is_signed = bool(self.losses) and min(self.losses) < 0
        return _over_mean(self.norms, sigma), math.inf if is_signed else _over_mean(self.losses, sigma)


def _over_mean(values: collections.deque[float], sigma: float) -> float:
    if (count := len(values)) < _FEWEST_FOR_SIGMA:
        return 0.0
    mean, root_mean_square = sum(values) / count, math.hypot(*values) / count**0.5
    variance = (root_mean_square - mean) * (root_mean_square + mean) * count / (count - 1)
    return mean + sigma * max(variance, mean * mean * _LEAST_DEVIATION**2) ** 0.5


class ScaleHistory:
    """Tells the back-offs that the scale explains from the others. Every rank feeds it the same numbers."""

    def __init__(self) -> None:
        self.scale = 0.0
        self._settled = False

    def note_scale(self, scale: float) -> bool:
        """Return whether it has grown."""
        grew = scale > self.scale > 0
        self.scale = scale
        self._settled &= not grew
        return grew

    def note_clean_step(self) -> None:
        self._settled = True

    def explains_overflow(self) -> bool:
        """In warm-up and after a growth the scaler is probing for the limit. A scale under 1 is reported by itself."""
        return not self._settled or self.scale < 1
