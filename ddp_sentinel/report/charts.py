"""The report's charts, as SVG on one step axis. The heat map is a PNG, which stays small however many cells it has."""

import base64
import bisect
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from ddp_sentinel.incident import Incident
from ddp_sentinel.report.markup import escape, number
from ddp_sentinel.report.timeline import Timeline

WIDTH, LEFT, PLOT, TOP, BOTTOM = 1080, 64, 1000, 12, 24
OUTLIER_FACTOR, _HIGHEST_OVER_MEDIAN = 100, 10_000
_SHADES, _NOTES_IN_LEGEND = 64, 6
_MISSING, _OUTLIER, _NON_FINITE = _SHADES, _SHADES + 1, _SHADES + 2
_PALE, _DEEP = (222, 235, 247), (23, 78, 140)  # The same colours as in page.css, which draws the legend.
_PALETTE = bytes(
    [round(a + (b - a) * shade / (_SHADES - 1)) for shade in range(_SHADES) for a, b in zip(_PALE, _DEEP, strict=True)]
    + [243, 244, 246, 245, 158, 11, 220, 38, 38]
)
Marks = Sequence[tuple[str, Incident]]
"""Incidents, each with the anchor that its marker links to."""


def heat_map(timeline: Timeline, marks: Marks) -> str:
    rows = timeline.rows
    finite = sorted(v for row in timeline.norms for v in row if v is not None and 0 < v < math.inf) or [1.0]
    outlier = finite[(len(finite) - 1) // 2] * OUTLIER_FACTOR
    usual = [value for value in finite if value < outlier] or finite
    low, high = usual[len(usual) // 100], usual[-1 - len(usual) // 200]
    pixels = [bytes(_shade(value, low, high, outlier) for value in row) for row in timeline.norms]
    row_height = max(3, min(26, 288 // len(rows)))
    height = row_height * len(rows)
    body = [
        f'<image x="{LEFT}" y="{TOP}" width="{PLOT}" height="{height}" preserveAspectRatio="none" '
        f'href="data:image/png;base64,{base64.b64encode(_png(pixels)).decode()}"/>'
    ]
    for row in range(0, len(rows), math.ceil(16 / row_height)):
        body.append(_tick(TOP + (row + 0.5) * row_height, f"rank {rows[row][0]}" if len(rows) < 17 else rows[row][0]))
    cells = {(timeline.column_of[i.step], timeline.row_of.get(c.rank)) for _, i in marks for c in i.culprits[:8]}
    box_width, box_height = max(PLOT / len(timeline.columns), 10), max(row_height, 12)  # Tiny cells get a box too.
    for column, culprit_row in sorted((column, row) for column, row in cells if row is not None):
        x, y = _x(timeline, column) - box_width / 2, TOP + (culprit_row + 0.5) * row_height - box_height / 2
        body.append(f'<rect class="blamed" x="{x:.1f}" y="{y:.1f}" width="{box_width:.1f}" height="{box_height}"/>')
    legend = (
        f'<span>{number(low)} <i class="ramp"></i> {number(high)}</span>'
        f'<span><i class="outlier"></i> over {OUTLIER_FACTOR} times the median</span>'
        '<span><i class="bad"></i> NaN or inf</span><span><i class="blamed"></i> culprit</span>'
    )
    pooled = ", the worst of each band of ranks" if rows[0][0] != rows[0][1] else ""
    return _figure("norms", f"Gradient norm before the reduce{pooled}", legend, timeline, marks, height, body)


def _value_axis(
    name: str, values: Iterable[float | None], height: int
) -> tuple[Callable[[float], float], list[str], str]:
    """A value's height, the grid, and what the title must add."""
    finite = [value for value in values if value is not None and math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    logarithmic = low > 0 and (high > 100 * low or name in ("scale", "weights"))
    warp: Callable[[float], float] = math.log if logarithmic else lambda value: value / 2  # Halving avoids overflow.

    def y(value: float) -> float:
        extent = warp(high) - warp(low)
        return TOP + 8 + (height - 16) * (1 - (warp(value) - warp(low)) / extent if extent else 0.5)

    middle = math.sqrt(low) * math.sqrt(high) if logarithmic else low / 2 + high / 2
    body = []
    for level in dict.fromkeys((low, high) if name == "scale" or low == high else (low, middle, high)):
        body += [f'<path class="grid" d="M{LEFT} {y(level):.1f}h{PLOT}"/>', _tick(y(level), number(level, name))]
    return y, body, ", log scale" if logarithmic else ""


def curves(
    name: str,
    title: str,
    lines: Mapping[str, list[float | None]],
    timeline: Timeline,
    marks: Marks,
    height: int,
    notes: Mapping[int, str],
) -> str:
    """Finite values, joined across the columns that have none. The first line stands out; `notes` are by step."""
    known = sorted(value for values in lines.values() for value in values if value is not None)
    # The last steps of an explosion would flatten the turn that led to it.
    ceiling = abs(known[(len(known) - 1) // 2]) * _HIGHEST_OVER_MEDIAN or math.inf
    y, body, suffix = _value_axis(name, (min(value, ceiling) for value in known), height)
    suffix += f", cut off at {number(ceiling)}" if known[-1] > ceiling else ""
    for number_from_last, (label, values) in enumerate(reversed(list(lines.items())), 1):
        points = [
            f"{_x(timeline, column):.1f} {y(min(value, ceiling)):.1f}"
            for column, value in enumerate(values)
            if value is not None
        ]
        kind = "line" if number_from_last == len(lines) else "line other"
        body.append(f'<path class="{kind}" d="M{"L".join(points)}h0"><title>{escape(label)}</title></path>')
    body += [f'<path class="gap" d="M{_x(timeline, timeline.column_of[step]):.1f} {TOP}v{height}"/>' for step in notes]
    if first := next(iter(lines)):
        others = f"<span><i class='other'></i> {len(lines) - 1} more</span>" * (len(lines) > 1)
        legend = f"<span><i class='first'></i> {escape(first)}</span>{others}"
    else:
        told = sorted(notes.items())[-_NOTES_IN_LEGEND:] if name == "loss" else ()
        legend = "".join(f"<span>step {step}: {escape(note)}</span>" for step, note in told)
    return _figure(name, title + suffix, legend, timeline, marks, height, body)


def curve(name: str, title: str, values: list[float | None], timeline: Timeline, marks: Marks, height: int) -> str:
    y, body, suffix = _value_axis(name, values, height)
    path, joined, gaps = [], False, set(timeline.gaps)
    for column, value in enumerate(values):
        x = _x(timeline, column)
        if value is not None and math.isfinite(value):
            path.append(f"L{x:.1f} {y(value):.1f}" if joined and column not in gaps else f"M{x:.1f} {y(value):.1f}h0")
        elif value is not None:
            body.append(f'<circle class="bad" cx="{x:.1f}" cy="{TOP + 8}" r="3.5"/>')
        joined = value is not None and math.isfinite(value)
    body.append(f'<path class="line" d="{"".join(path)}"/>')
    steps = dict.fromkeys(timeline.column_of[incident.step] for _, incident in marks)
    body += [f'<path class="event" d="M{_x(timeline, column):.1f} {TOP}v{height}"/>' for column in steps]
    return _figure(name, title + suffix, "", timeline, marks, height, body)


def _figure(name: str, title: str, legend: str, timeline: Timeline, marks: Marks, height: int, body: list[str]) -> str:
    step = PLOT / len(timeline.columns)
    gaps = [f'<path class="gap" d="M{LEFT + column * step:.1f} {TOP}v{height}"/>' for column in timeline.gaps]
    markers = {timeline.column_of[incident.step]: (anchor, incident) for anchor, incident in marks}
    flags = [
        f'<a href="#{anchor}"><title>{escape(incident.summary)}</title>'
        f'<path class="marker {_tone(incident)}" d="M{_x(timeline, column):.1f} {TOP - 1}l-5-10h10z"/></a>'
        for column, (anchor, incident) in markers.items()
    ]
    undone = [] if name == "norms" else _undone(timeline, marks, height)  # A tint would falsify the heat map.
    legend += '<span><i class="undone"></i> undone by a rollback</span>' * bool(undone and name == "loss")
    area = f'<rect class="area" data-series="{name}" x="{LEFT}" y="{TOP}" width="{PLOT}" height="{height}"/>'
    drawing = "".join([*undone, *body, *gaps, _step_axis(timeline, TOP + height + 16), area, *flags])
    return (
        f'<figure class="{name}"><figcaption><b>{title}</b>{legend}</figcaption>'
        f'<svg viewBox="0 0 {WIDTH} {TOP + height + BOTTOM}" role="img" aria-label="{title}">{drawing}</svg></figure>'
    )


def _undone(timeline: Timeline, marks: Marks, height: int) -> list[str]:
    """A band from the step that each rollback went back to, up to its own."""
    spans, ends = set(), [last for _, last in timeline.columns]
    for _, incident in marks:
        if incident.restored_step is not None and incident.restored_step < incident.step:
            spans.add((bisect.bisect_left(ends, incident.restored_step), timeline.column_of[incident.step]))
    edges = [(_x(timeline, first), _x(timeline, last)) for first, last in sorted(spans)]
    return [f'<rect class="undone" x="{a:.1f}" y="{TOP}" width="{b - a:.1f}" height="{height}"/>' for a, b in edges]


def _tone(incident: Incident) -> str:
    if incident.action in ("skipped", "dropped", "rolled_back"):
        return "skipped"
    return "halted" if incident.action == "halted" else "observed"


def _step_axis(timeline: Timeline, y: int) -> str:
    columns = timeline.columns
    every = next(size for size in (1, 2, 5, 10, 20, 50) if len(columns) <= 12 * size)
    labels = [
        f'<text class="middle" x="{_x(timeline, column):.1f}" y="{y}">{columns[column][0]}</text>'
        for column in range(0, len(columns), every)
    ]
    return f'<text x="4" y="{y}">step</text>' + "".join(labels)


def _x(timeline: Timeline, column: int) -> float:
    return LEFT + (column + 0.5) * PLOT / len(timeline.columns)


def _tick(y: float, label: object) -> str:
    return f'<text class="end" x="{LEFT - 8}" y="{y + 4:.1f}">{label}</text>'


def _shade(value: float | None, low: float, high: float, outlier: float) -> int:
    if value is None:
        return _MISSING
    if not math.isfinite(value):
        return _NON_FINITE
    if value >= outlier:
        return _OUTLIER
    if high <= low:
        return _SHADES // 3
    share = (math.log(max(value, low)) - math.log(low)) / max(math.log(high) - math.log(low), 1e-9)
    return round(min(share, 1) * (_SHADES - 1))


def _png(rows: list[bytes]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0)  # 8 bits a pixel, from a palette.
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = chunk(b"IHDR", header) + chunk(b"PLTE", _PALETTE) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks
