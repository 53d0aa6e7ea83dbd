"""Whether a run that shows no divergence yet is still too unsettled to put a fault down to its samples.

A model on the edge fails first on its hardest ordinary sample, and a replay is clean without that one.
"""

import statistics

from ddp_sentinel.core.divergence import weight_growth
from ddp_sentinel.core.run_up import Point, RunUp

_STRETCH, _RECENT = 8, 16
_WEIGHTS_GREW, _RATE_RAISED = 2, 3


def find_unrest(run_up: RunUp, step: int) -> str | None:
    """What is not ordinary about the run-up to an incident in this step."""
    return _new_rate(run_up.points, step) or _growing_weights(run_up, step)


def _new_rate(points: list[Point], step: int) -> str | None:
    """A warm-up starts with great factors, and a restart returns to a rate that the model has borne."""
    for index in range(_RECENT, len(points)):
        point = points[index]
        if step - point.step <= _RECENT and point.rate >= _RATE_RAISED * max(p.rate for p in points[:index]) > 0:
            return f"the learning rate was raised to {point.rate:.3g} only at step {point.step}"
    return None


def _growing_weights(run_up: RunUp, step: int) -> str | None:
    """A small model may double its weights in its first steps, but then its loss halves too."""
    since = max((sample.step for sample in run_up.samples if sample.step <= step - _RECENT), default=None)
    if since is None or not run_up.points or (growth := weight_growth(run_up.samples, since)) < _WEIGHTS_GREW:
        return None
    first, now = run_up.points[0], statistics.median_low(point.loss for point in run_up.points[-_STRETCH:])
    if since - first.step < _RECENT and 0 <= now < first.loss / 2:
        return None
    return f"a layer's weights have grown {growth:,.1f}-fold since step {since}"
