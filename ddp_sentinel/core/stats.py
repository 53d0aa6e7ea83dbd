"""The few numbers that the ranks all-reduce in each step."""

import math
from collections.abc import Mapping
from typing import NamedTuple

NORM_LIMIT = math.sqrt((2 - 2.0**-23) * 2.0**127)
"""From here on an fp32 norm is inf, though every value is finite."""
HALF_MAX = 65504.0
SAME_DATA, SECOND_PASS = 0.5, 0.75
MENDED, UNSOUND = 1, 2


class StepStats(NamedTuple):
    """The first four are measured on the device, the others but the last are known to the host."""

    norm: float = 0.0
    """Of the local gradients, as scaled."""
    loss: float = 0.0
    scale: float = 0.0
    """0 means that there is no GradScaler."""
    reduced_norm: float = 0.0
    """Measured only where finite gradients may overflow in the reduction."""
    step: float = 0
    spike_limit: float = 0.0
    forwards: float = 0
    """Training forwards since the last check."""
    negated_forwards: float = -math.inf
    """Its maximum over the ranks gives the fewest forwards."""
    gradients_kept: float = 0
    """1 if the loop kept the gradients of the last checked backward. If it cleared them after an incident: SAME_DATA
    if this may be another pass of that step, and SECOND_PASS if the loop has also moved the weights for it."""
    measure_failed: float = 0
    """A rank failed to measure, so its zeros prove nothing."""
    loss_limit: float = 0.0
    """From here on the loss is a spike. Like `spike_limit`, it is 0 while there is none."""
    copy_is_due: float = 0
    """For a rollback."""
    so_far: float = 0
    """What the step's earlier checks have led to: nothing, MENDED or UNSOUND. A rank under `Join` would not know."""
    signals: Mapping[str, float] = {}
    """One number for each guard, by the name of its finding."""

    def unscaled(self, norm: float) -> float:
        return norm / self.scale if self.scale > 0 else norm


class ReducedStats(NamedTuple):
    own: StepStats
    agreed: StepStats
    """The greatest magnitude of each number over the ranks, with NaN as inf. Only these may steer a collective."""
