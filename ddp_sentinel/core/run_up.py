"""The course of a whole run in a bounded size: the last steps in full, and ever fewer of the earlier ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

RECENT_STEPS, EARLY_STEPS = 128, 128
RECENT_SAMPLES, EARLY_SAMPLES = 12, 20
MAX_EVENTS, _REPORTED_LAYERS = 32, 12
_UNKNOWN = (0.0, 0.0, 0.0)
_RATE_CHANGE, _SCALE_DROP, _SCALE_SETTLES = 3, 4, 16
WEIGHTS_LOADED, OPTIMIZER_LOADED, SPIKE, RATE_RAISED = "weights loaded", "optimizer loaded", "spike", "rate raised"
RATE_LOWERED, SCALE_DROPPED = "rate lowered", "scale dropped"


class Point(NamedTuple):
    """A step whose update ran. The loss and the unscaled gradient norm are the greatest over the ranks."""

    step: int
    loss: float
    norm: float
    rate: float = 0.0
    """The greatest over the parameter groups; 0 if it is not known."""
    scale: float = 1.0


class LayerSample(NamedTuple):
    step: int
    sizes: Mapping[str, Sequence[float]]
    """The root mean square of each layer's weights, last update and gradient. 0 stands for one that is not known."""


class RunEvent(NamedTuple):
    step: int
    """The first step whose forward or update it bears on."""
    kind: str


@dataclass
class RunUp:
    points: list[Point] = field(default_factory=list)
    samples: list[LayerSample] = field(default_factory=list)
    events: list[RunEvent] = field(default_factory=list)

    def add(self, point: Point) -> None:
        points = self.points
        if points and point.step <= points[-1].step:
            self.go_back(point.step)
        if points:
            last = points[-1]
            if point.rate >= _RATE_CHANGE * last.rate > 0:
                self.add_event(point.step, RATE_RAISED)
            elif last.rate >= _RATE_CHANGE * point.rate > 0:
                self.add_event(point.step, RATE_LOWERED)
            if last.scale >= _SCALE_DROP * point.scale and len(points) >= _SCALE_SETTLES:
                self.add_event(point.step, SCALE_DROPPED)
        points.append(point)
        if len(points) > RECENT_STEPS + EARLY_STEPS:
            points[:-RECENT_STEPS] = _spread(points[:-RECENT_STEPS], EARLY_STEPS // 2)

    def add_sample(self, sample: LayerSample) -> None:
        samples = self.samples = [*(earlier for earlier in self.samples if earlier.step < sample.step), sample]
        if len(samples) > RECENT_SAMPLES + EARLY_SAMPLES:
            samples[:-RECENT_SAMPLES] = _spread(samples[:-RECENT_SAMPLES], EARLY_SAMPLES)

    def add_event(self, step: int, kind: str) -> None:
        if (step, kind) not in self.events:
            self.events = [*self.events[1 - MAX_EVENTS :], RunEvent(step, kind)]

    def go_back(self, step: int) -> None:
        """The count or the state was set back, so what follows `step` belongs to a run that was given up."""
        self.points[:] = [point for point in self.points if point.step < step]
        self.samples = [sample for sample in self.samples if sample.step <= step]
        self.events = [event for event in self.events if event.step <= step]

    def state(self) -> dict[str, Any]:
        """Plain data with finite numbers. A callback may ask in every step, so the samples are not copied."""
        return {name: list(map(list, rows)) for name, rows in vars(self).items()}

    def for_report(self, first_layer: str) -> dict[str, Any]:
        """Columns of rounded numbers, with `first_layer` and those whose weights have grown most."""
        first, last = (self.samples[0].sizes, self.samples[-1].sizes) if self.samples else ({}, {})
        growth = {name: sizes[0] / (first.get(name, _UNKNOWN)[0] or math.inf) for name, sizes in last.items()}
        names = sorted(growth, key=lambda name: (name != first_layer, -growth[name]))[:_REPORTED_LAYERS]
        return {
            "steps": [point.step for point in self.points],
            **{key: [float(f"{getattr(p, key):.4g}") for p in self.points] for key in Point._fields[1:]},
            "events": list(map(list, self.events)),
            "layer_steps": [sample.step for sample in self.samples],
            "layers": {
                name: {
                    key: [sample.sizes.get(name, _UNKNOWN)[place] for sample in self.samples]
                    for place, key in enumerate(("weights", "update", "gradient"))
                }
                for name in names
            },
        }

    @classmethod
    def from_state(cls, state: Any) -> "RunUp":
        """Raises KeyError, TypeError, ValueError or OverflowError if it is damaged."""
        points = [Point(int(step), *finite_numbers(numbers, 4)) for step, *numbers in state["points"]]
        samples = [
            LayerSample(int(step), {str(name): finite_numbers(sizes, 3) for name, sizes in dict(layers).items()})
            for step, layers in state["samples"]
        ]
        return cls(points, samples, [RunEvent(int(step), str(kind)) for step, kind in state["events"]])


def finite_numbers(values: Any, count: int) -> list[float]:
    numbers = list(map(float, values))
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise ValueError(f"the run-up needs {count} finite numbers in a row")
    return numbers


def _spread(rows: list[Any], count: int) -> list[Any]:
    """At most `count` of the rows: the first in each of as many equal spans."""
    first, span = rows[0].step, abs(rows[-1].step - rows[0].step) + 1
    return [*{(row.step - first) * count // span: row for row in reversed(rows)}.values()][::-1]
