"""What to tell the user of a run that has turned."""

import math

from ddp_sentinel.core.divergence import Turn, last_update, weight_growth
from ddp_sentinel.core.run_up import OPTIMIZER_LOADED, RATE_RAISED, SCALE_DROPPED, SPIKE, WEIGHTS_LOADED, Point, RunUp
from ddp_sentinel.core.verdict import Divergence

_AFTER = {
    OPTIMIZER_LOADED: "after the optimizer's state was loaded",
    WEIGHTS_LOADED: "after weights were loaded",
    SPIKE: "after the gradient spike of that step",
    SCALE_DROPPED: "after the loss scale dropped",
}
_CURES = {
    OPTIMIZER_LOADED: "check that the optimizer's state was saved whole and in fp32, or lower the learning rate",
    WEIGHTS_LOADED: "check that the loaded weights fit this model and its optimizer, or lower the learning rate",
    SPIKE: 'keep such a step from the weights with spikes="skip", or lower the learning rate',
}


def describe(turn: Turn, run_up: RunUp, now: Point, job_offset: int = 0) -> Divergence:
    """`job_offset` is how far the job's own count of steps is ahead of ours."""
    step = f"step {turn.step}" + (f" (the job's {turn.step + job_offset})" if job_offset else "")
    reason = ", ".join(
        filter(None, (f"{_growth(turn, run_up, now)} since {step}", _AFTER.get(turn.event), _rate(turn)))
    )
    cure = _CURES.get(turn.event, "lower the learning rate or lengthen the warm-up")
    go_on = f"resume from before {step}, the last good one" if turn.step + job_offset else "start again"
    layer = f"layer {turn.layer}" if turn.layer[:1].isdigit() else turn.layer
    return Divergence(f"{reason}; {layer} grew first" if layer else reason, f"{cure}, and {go_on}")


def _growth(turn: Turn, run_up: RunUp, now: Point) -> str:
    last = [point for point in (*run_up.points[-2:], now) if point.step > turn.step]

    def fold(values: list[float], usual: float) -> float:
        return max(filter(math.isfinite, values), default=0) / usual if usual > 0 else 0

    folds = {
        "the loss has": fold([point.loss for point in last], turn.loss),
        "the gradient norm has": fold([point.norm for point in last], turn.norm),
        "a layer's weights have": weight_growth(run_up.samples, turn.step),
    }
    for least in (10, 1.5):
        for subject, factor in folds.items():
            if least <= factor < math.inf:
                return f"{subject} grown {_rounded(factor)}-fold"
    if len(last) == 1 and (share := last_update(run_up)):
        return f"one update has moved the weights by {min(share, 10):.0%} of their size"
    return "the loss has not come back"


def _rounded(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,g}" if factor < 9e5 else f"{factor:.0e}".replace("e+0", "e").replace("e+", "e")


def _rate(turn: Turn) -> str:
    if not turn.rate:
        return ""
    if turn.event == RATE_RAISED:
        return f"when the learning rate went from {turn.earlier_rate:.3g} to {turn.rate:.3g}"
    if turn.rate > turn.earlier_rate and turn.event not in _CURES:
        return f"when the learning rate passed {turn.rate:.3g}"
    return f"at a learning rate of {turn.rate:.3g}"
