"""Grafana's JSON for the few kinds of panel that the dashboard uses, and their layout."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Json = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24


def _panel(kind: str, title: str, description: str, targets: list[Json], defaults: Json, options: Json) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": DATASOURCE,
        "targets": [{"refId": chr(ord("A") + number), **target} for number, target in enumerate(targets)],
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": options,
    }


def _colours(base: str, above: Mapping[float, str]) -> Json:
    steps = [{"value": value, "color": colour} for value, colour in [(None, base), *above.items()]]
    return {"mode": "absolute", "steps": steps}


def stat(
    title: str,
    description: str,
    query: str,
    unit: str = "short",
    colours: Mapping[float, str] | None = None,
    words: Sequence[str] = (),
    empty: str = "no data",
) -> Json:
    """One figure. It is green until it reaches a key of `colours`; `words` stand for the values 0, 1, ..."""
    defaults: Json = {"unit": unit, "noValue": empty, "color": {"mode": "thresholds"}}
    # Text-coloured below 0, which is where Grafana puts a missing value: no data must not look healthy.
    defaults["thresholds"] = _colours("text", {0: "green", **colours} if colours else {})
    if words:
        options = {str(value): {"text": word} for value, word in enumerate(words)}
        defaults["mappings"] = [{"type": "value", "options": options}]
    display = {"reduceOptions": {"calcs": ["lastNotNull"]}, "colorMode": "value", "graphMode": "none"}
    return _panel("stat", title, description, [{"expr": query, "instant": True, "range": False}], defaults, display)


def graph(title: str, description: str, lines: Mapping[str, str], unit: str = "short", log: int | None = None) -> Json:
    """`lines` maps a legend to its query; `log` is the base of a logarithmic axis."""
    targets = [{"expr": query, "legendFormat": legend, "range": True} for legend, query in lines.items()]
    scale = {"type": "log", "log": log} if log else {"type": "linear"}
    defaults = {"unit": unit, "color": {"mode": "palette-classic"}, "custom": {"scaleDistribution": scale}}
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    return _panel("timeseries", title, description, targets, defaults, options)


def table(title: str, description: str, query: str, column: str) -> Json:
    """A row for each series, largest value first. `column` heads the values."""
    targets = [{"expr": query, "instant": True, "range": False, "format": "table"}]
    options = {"showHeader": True, "sortBy": [{"displayName": column, "desc": True}]}
    tidy = {"id": "organize", "options": {"excludeByName": {"Time": True}, "renameByName": {"Value": column}}}
    return {**_panel("table", title, description, targets, {"decimals": 0}, options), "transformations": [tidy]}


def lay_out(rows: Mapping[str, Sequence[Json]]) -> list[Json]:
    """Put each row's panels side by side under its heading."""
    placed: list[Json] = []
    ids, top = itertools.count(1), 0
    for heading, panels in rows.items():
        position = {"x": 0, "y": top, "w": GRID_WIDTH, "h": 1}
        placed.append(
            {"id": next(ids), "type": "row", "title": heading, "collapsed": False, "panels": [], "gridPos": position}
        )
        height = 4 if panels[0]["type"] == "stat" else 8
        edges = [GRID_WIDTH * column // len(panels) for column in range(len(panels) + 1)]
        for panel, (left, right) in zip(panels, itertools.pairwise(edges), strict=True):
            position = {"x": left, "y": top + 1, "w": right - left, "h": height}
            placed.append({"id": next(ids), **panel, "gridPos": position})
        top += 1 + height
    return placed
