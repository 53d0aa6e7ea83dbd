"""Whether a run has run away, and since when. These are pure functions of the run-up.

A loss that merely steps up is no evidence, since other data does that too. It must keep growing, or the weights
must have grown with it, or it must follow a load or a raised rate.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ddp_sentinel.core.run_up import (
    OPTIMIZER_LOADED,
    RATE_RAISED,
    SCALE_DROPPED,
    SPIKE,
    WEIGHTS_LOADED,
    LayerSample,
    Point,
    RunUp,
)

_CHANGES = (OPTIMIZER_LOADED, WEIGHTS_LOADED, RATE_RAISED)
_CAUSES = (*_CHANGES, SPIKE, SCALE_DROPPED)
"""The events that may explain a turn, the most telling first."""
_EVENT_REACH = 3
_BASELINE, _LOOK_BACK = 64, 16
_FAR, _VERY_FAR = 30, 1e4
_WEIGHTS_GREW, _WEIGHTS_JUMPED, _WEIGHTS_EXPLODED = 1.5, 4, 100
_SMALL_WEIGHTS = 0.1
"""Growth is counted from here, since layers that start near zero grow many times over in any run."""
_HUGE_UPDATE = 0.03
"""Of a layer's weights, in one step. A sound run stays near a thousandth."""
_WRECKING_UPDATE = 0.25
"""The same share, in the middle layer of the model."""
_LONG, _CALM = 16, 8


class Turn(NamedTuple):
    """Where a run left its course."""

    step: int
    """The last good one."""
    loss: float
    norm: float
    """These two were usual until then."""
    loss_limit: float
    norm_limit: float
    """A step within both is ordinary."""
    rate: float
    earlier_rate: float
    event: str
    layer: str
    """The one that grew first. Like `event`, it is empty if none is known."""

    def is_ordinary(self, loss: float, norm: float) -> bool:
        return loss <= self.loss_limit and norm <= self.norm_limit


class _Departure(NamedTuple):
    """The end of a series, where it stands above what came before."""

    last_good: int = 0
    """An index."""
    away: Sequence[float] = ()
    usual: float = math.inf
    """The high end of the values just before."""
    highest: float = math.inf
    """The greatest of that, the first value and 1. A run that has converged may bounce far under it."""

    @property
    def level(self) -> float:
        """The lesser of the last two, which one bad sample does not move."""
        return min(self.away[-2:]) if len(self.away) > 1 else -math.inf

    def grows(self, factor: float, steps: int) -> bool:
        return len(self.away) >= steps and self.level >= factor * max(self.away[: len(self.away) // 2])


def alarm_level(values: Sequence[float]) -> float:
    """No turn is found while the series is at or under this."""
    middle = statistics.median_low(values)
    return middle + abs(middle) / 2


def _high_end(values: Sequence[float], share: float = 0.9) -> float:
    return sorted(values)[int(share * len(values))]


def _departure(values: Sequence[float]) -> _Departure:
    limit, last = alarm_level(values), len(values) - 1
    if values[last] <= limit:
        return _Departure()
    while last and max(values[last - 1 : last + 1]) > limit:  # A run that swings wildly dips now and then.
        last -= 1
    while values[last + 1] <= limit:
        last += 1
    while last and values[last] > _high_end(values[max(0, last - _LOOK_BACK) : last], 0.75):
        last -= 1
    usual = _high_end(values[max(0, last + 1 - _BASELINE) : last + 1])
    first = next((i for i in range(last + 1, len(values)) if values[i] > usual + abs(usual) / 4), len(values))
    return _Departure(last, values[first:], usual, max(1, abs(usual), abs(values[0])))


def find_turn(run_up: RunUp, failing: Point | None = None, *, witnessed: bool = False) -> Turn | None:
    """`failing` is the step of an incident, with inf for what is not finite. Less evidence will do then.

    `witnessed` says that other ranks, with other samples, must confirm the answer.
    """
    points = [*run_up.points, failing] if failing else run_up.points
    if len(points) < 2:
        return None
    loss, norm = _departure([point.loss for point in points]), _departure([point.norm for point in points])
    if loss.away and _loss_shows_it(run_up, points, loss, norm, fails=bool(failing)):
        return _turn(run_up, points, loss.last_good)
    if norm.away and _norm_shows_it(run_up, points, norm, fails=bool(failing)):
        return _turn(run_up, points, norm.last_good)
    if failing and witnessed and _has_taken_off(run_up, points, loss, norm):
        return _turn(run_up, points, loss.last_good)
    if failing and _weights_show_it(run_up, points):
        return _turn(run_up, points, len(points) - 2)
    if failing and witnessed and (_follows_change(run_up, points, loss) or _follows_wrecking_update(run_up)):
        return _turn(run_up, points, len(points) - 2)
    if has_huge_updates(run_up.samples) and (best := _best_stretch_left_behind(run_up.points, failing)) is not None:
        return _turn(run_up, points, best)
    return None


def last_update(run_up: RunUp) -> float:
    """The share by which the run's last update moved its middle layer, or 0 if that update was not measured."""
    later = (sample for sample in run_up.samples if run_up.points and sample.step > run_up.points[-1].step)
    sizes, shares = next((sample.sizes for sample in later), {}), []
    for name, (first, _, _) in run_up.samples[0].sizes.items() if sizes else ():
        weights, update, _ = sizes.get(name, (0, 0, 0))
        # The first updates of a layer that starts near zero are as large as the layer.
        least = _SMALL_WEIGHTS if first < _SMALL_WEIGHTS / 100 else 0
        shares.append(update / max(weights, least) if weights else 0)
    return statistics.median_low(shares or [0])


def _follows_wrecking_update(run_up: RunUp) -> bool:
    return last_update(run_up) >= _WRECKING_UPDATE


def has_huge_updates(samples: Sequence[LayerSample]) -> bool:
    """Whether a layer has far outgrown its first size, and is still thrown about by each update."""
    for last in reversed(samples):
        if updated := {name: sizes for name, sizes in last.sizes.items() if sizes[1]}:
            thrown = [name for name, (weights, update, _) in updated.items() if update >= _HUGE_UPDATE * weights]
            later = _growths([samples[0], last], samples[0].step, 0, _SMALL_WEIGHTS) if thrown else []
            return any(growths.get(name, 0) >= _WEIGHTS_JUMPED for growths in later for name in thrown)
    return False


def _best_stretch_left_behind(points: list[Point], failing: Point | None) -> int | None:
    """Adam bounds each update, so its loss only drifts up. Return where the best steps ended, if it has."""
    starts = range(0, len(points) - 2 * _LONG + 1, _LONG // 2)
    if not starts:
        return None
    losses, norms = [point.loss for point in points], [point.norm for point in points]
    start = min(starts, key=lambda start: statistics.median_low(losses[start : start + _LONG]))
    best, last = slice(start, start + _LONG), slice(-_LONG, None)
    is_worse = statistics.median_low(losses[last]) > max(_high_end(losses[best], 0.75), max(1, losses[0]) / 2)
    is_steeper = statistics.median_low(norms[last]) >= 3 * statistics.median_low(norms[best])
    has_unlearned = failing is not None and statistics.median_low(losses[last]) > max(1, losses[0])
    return best.stop - 1 if is_worse and (is_steeper or has_unlearned) else None


def _loss_shows_it(run_up: RunUp, points: list[Point], loss: _Departure, norm: _Departure, *, fails: bool) -> bool:
    good, left = points[loss.last_good].step, points[-len(loss.away)].step
    growth, is_new = weight_growth(run_up.samples, good), len(loss.away) <= _LONG
    if loss.level >= _FAR * loss.highest:
        if loss.grows(4, 3 if fails else 4) and norm.away:
            return True
        # A second stage of training starts with a load, a new rate and other data. Its loss is high before any update.
        if _event_near(run_up, good, left if fails and is_new else left - 1) in _CHANGES:
            return True
    if fails:
        if is_new and growth >= _WEIGHTS_JUMPED and loss.level >= 3 * loss.highest:
            return True
        is_high = loss.level >= 5 * loss.highest or (len(loss.away) > 3 and loss.level >= loss.highest / 2)
        return growth >= _WEIGHTS_GREW and loss.grows(1, 2) and is_high
    at_once = weight_growth([sample for sample in run_up.samples if sample.step <= left + 1], good)
    return loss.level >= 3 * loss.highest and (growth if loss.grows(1, 3) else at_once) >= _WEIGHTS_JUMPED


def _norm_shows_it(run_up: RunUp, points: list[Point], norm: _Departure, *, fails: bool) -> bool:
    """For a loss that is bounded, negative or not known."""
    if norm.grows(4, 4) and norm.level >= _VERY_FAR * norm.highest:
        return True
    losses = [point.loss for point in points]
    usual = _high_end(losses[max(0, norm.last_good + 1 - _LOOK_BACK) : norm.last_good + 1])
    is_worse = statistics.median_low(losses[-min(len(norm.away), _LONG) :]) > usual + abs(usual) / 5
    return is_worse and norm.level >= _FAR * max(1, norm.usual) and norm.grows(4, 4 if fails else _LONG)


def _has_taken_off(run_up: RunUp, points: list[Point], loss: _Departure, norm: _Departure) -> bool:
    """The step before was the first to leave the course, and the loss of this one is far off."""
    is_steep = 1 < len(loss.away) <= _LONG and norm.level >= 3 * norm.highest
    is_far = _FAR * loss.highest <= points[-1].loss < math.inf
    return is_steep and is_far and weight_growth(run_up.samples, points[loss.last_good].step) >= _WEIGHTS_GREW


def _weights_show_it(run_up: RunUp, points: list[Point]) -> bool:
    """The step before was ordinary, so they must have jumped in its update, or by more than training explains."""
    good, now = points[-2].step, points[-1].step
    before = [sample for sample in run_up.samples if sample.step <= good][-1:]
    is_fresh = bool(before and before[0].step == good) or bool(_event_near(run_up, good, now))
    return weight_growth(run_up.samples, good) >= (_WEIGHTS_JUMPED if is_fresh else _WEIGHTS_EXPLODED)


def _follows_change(run_up: RunUp, points: list[Point], loss: _Departure) -> bool:
    is_far = _FAR * loss.highest <= points[-1].loss < math.inf
    return is_far and _event_near(run_up, points[-2].step, points[-1].step) in _CHANGES


def has_recovered(turn: Turn, run_up: RunUp) -> bool:
    """A network whose weights have blown up may die, and its loss is then calm but no better than at the start."""
    last, has_grown = run_up.points[-_CALM:], weight_growth(run_up.samples, turn.step) >= _WEIGHTS_JUMPED
    if not last or last[0].step <= turn.step:
        return False
    if not all(turn.is_ordinary(point.loss, point.norm) for point in last):
        return not has_grown and _has_settled(turn, run_up)
    has_learned = max(point.loss for point in last) < run_up.points[0].loss / 2
    return has_learned or not has_grown


def _has_settled(turn: Turn, run_up: RunUp) -> bool:
    """At a new level, far under its peak, as on harder data."""
    losses = [point.loss for point in run_up.points if point.step > turn.step]
    return len(losses) > _BASELINE and 4 * max(losses[-_LONG:]) < max(losses) and find_turn(run_up) is None


def _event_near(run_up: RunUp, good: int, left: int) -> str:
    """A scale that drops after the last good step is a symptom."""
    near = (event for event in run_up.events if good - _EVENT_REACH <= event.step <= left)
    kinds = {kind for step, kind in near if kind != SCALE_DROPPED or step <= good}
    return next((kind for kind in _CAUSES if kind in kinds), "")


def _growths(samples: Sequence[LayerSample], good: int, place: int, floor: float) -> list[dict[str, float]]:
    """For each sample after the step `good`, how many times each layer's size is that of the last one before."""
    before = next((sample.sizes for sample in reversed(samples) if sample.step <= good), {})
    bases = {name: base for name, sizes in before.items() if (base := max(sizes[place], floor))}
    later = (sample.sizes for sample in samples if sample.step > good)
    return [{name: sizes[name][place] / base for name, base in bases.items() if name in sizes} for sizes in later]


def weight_growth(samples: Sequence[LayerSample], good: int) -> float:
    """Of the layer that has grown most since the step `good`."""
    return max((max(last.values(), default=0) for last in _growths(samples, good, 0, _SMALL_WEIGHTS)[-1:]), default=0)


def _first_to_grow(samples: Sequence[LayerSample], good: int) -> str:
    """A gradient grows in every layer at once, so it counts only where no weights have grown."""
    for place, floor, factor in ((0, _SMALL_WEIGHTS / 10, _WEIGHTS_GREW), (2, 0, 10)):
        for growths in _growths(samples, good, place, floor):
            if len(growths) > 1 and max(growths.values()) >= factor:
                return max(growths, key=growths.__getitem__)
    return ""


def _cause(run_up: RunUp, points: list[Point], index: int) -> tuple[str, int]:
    """The event that explains a turn after this point, and the last good point by it. Noise may shift that."""
    good, reach = points[index].step, points[min(index + _EVENT_REACH, len(points) - 1)].step
    event = _event_near(run_up, good, reach)
    if event not in (*_CHANGES, SPIKE):
        return event, index
    step = min(step for step, kind in run_up.events if kind == event and step >= good - _EVENT_REACH)
    at = max((i for i, p in enumerate(points[:-1]) if p.step <= step - (event == WEIGHTS_LOADED)), default=index)
    if event == SPIKE:  # One that the norm had been climbing to is a symptom.
        usual = _high_end([point.norm for point in points[max(0, index + 1 - _LOOK_BACK) : index + 1]])
        if not at or points[at - 1].norm > 2 * usual:
            return "", index
    return event, at


def _turn(run_up: RunUp, points: list[Point], index: int) -> Turn:
    event, index = _cause(run_up, points, index)
    before, good = points[max(0, index + 1 - _BASELINE) : index + 1], points[index]
    calm = before[:-1] if event == SPIKE else before
    losses, norms = [point.loss for point in calm], [point.norm for point in calm]
    high = _high_end(losses)
    return Turn(
        good.step,
        statistics.median_low(losses[-_LOOK_BACK:]),
        statistics.median_low(norms[-_LOOK_BACK:]),
        loss_limit=high + max(0, points[0].loss - high) / 4,
        norm_limit=max(1, 3 * _high_end(norms)),
        rate=good.rate,
        earlier_rate=points[max(0, index - 1)].rate,
        event=event,
        layer=_first_to_grow(run_up.samples, good.step),
    )
