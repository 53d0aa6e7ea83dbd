"""The charts of a whole run: its loss, gradient norm and learning rate, and the sizes of its layers."""

import math
from collections.abc import Mapping
from typing import Any

from ddp_sentinel.incident import Incident
from ddp_sentinel.report import charts
from ddp_sentinel.report.timeline import Timeline

_CURVES = {"loss": ("Loss", 96), "norm": ("Gradient norm", 72), "rate": ("Learning rate", 56)}
_SIZES = {"weights": "Weights by layer", "update": "Update by layer", "gradient": "Gradient by layer"}
_MAX_POINTS, _MAX_LAYERS, _MAX_NOTES = 400, 16, 32
Series = list[float | None]


def draw(marks: charts.Marks) -> tuple[list[str], dict[str, Any]]:
    """The figures, and what the pointer reads from them. Both are empty if no incident holds a run-up."""
    run_ups = (incident.history.get("run_up") for _, incident in reversed(marks))
    run_up = next((found for found in run_ups if isinstance(found, dict)), {})
    steps, layer_steps = _steps(run_up.get("steps")), _steps(run_up.get("layer_steps"))
    if not steps:
        return [], {}
    rollbacks = [mark for mark in marks if mark[1].restored_step is not None][-_MAX_NOTES:]
    notes = _notes(run_up, [incident for _, incident in rollbacks])
    marks = [*marks[:-1][: _MAX_POINTS // 8], *rollbacks, marks[-1]]
    shown = sorted({*steps, *layer_steps, *notes, *(incident.step for _, incident in marks)})
    # Each column reaches to the next, since the steps between them were thinned out and not lost.
    columns = [(step, after - 1) for step, after in zip(shown, [*shown[1:], shown[-1] + 1], strict=True)]
    axis = Timeline(columns, [], {step: column for column, step in enumerate(shown)}, {}, [], [], [], [])
    series = {name: _series(axis, steps, run_up.get(name)) for name in _CURVES}
    figures = [
        charts.curves(name, title, {"": series[name]}, axis, marks, height, notes)
        for name, (title, height) in _CURVES.items()
        if any(series[name])
    ]
    layers = list(_mapping(run_up.get("layers")).items())[:_MAX_LAYERS]
    for name, title in _SIZES.items():
        lines = {layer: _series(axis, layer_steps, _mapping(sizes).get(name)) for layer, sizes in layers}
        lines = {layer: [value or None for value in values] for layer, values in lines.items() if any(values)}
        if lines:
            series[name] = next(iter(lines.values()))
            figures.append(charts.curves(name, f"{title}, root mean square", lines, axis, marks, 72, notes))
    return figures, {"columns": [(step, step) for step in shown], **{name: [row] for name, row in series.items()}}


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_step(value: Any) -> bool:
    return type(value) is int and abs(value) < 1e18


def _steps(values: Any) -> list[int]:
    return values[-_MAX_POINTS:] if isinstance(values, list) and all(map(_is_step, values)) else []


def _series(axis: Timeline, steps: list[int], values: Any) -> Series:
    row: Series = [None] * len(axis.columns)
    for step, value in zip(reversed(steps), reversed(values) if isinstance(values, list) else (), strict=False):
        if type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value):
            row[axis.column_of[step]] = float(value)
    return row


def _notes(run_up: Mapping[str, Any], rollbacks: list[Incident]) -> dict[int, str]:
    events = run_up.get("events")
    pairs = [*(events[-_MAX_NOTES:] if isinstance(events, list) else ()), [run_up.get("last_good"), "last good step"]]
    pairs += [[incident.restored_step, f"restored at step {incident.step}"] for incident in rollbacks]
    notes: dict[int, str] = {}
    for pair in pairs:
        if isinstance(pair, list) and len(pair) == 2 and _is_step(pair[0]):
            notes[pair[0]] = ", ".join(filter(None, (notes.get(pair[0]), str(pair[1]))))
    return notes
