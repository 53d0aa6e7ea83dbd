"""Small pieces of HTML. Every text that comes from an incident passes through `escape`."""

import html
import math
from collections.abc import Iterable, Sequence

from ddp_sentinel import console
from ddp_sentinel.console import clip


def escape(value: object) -> str:
    return "" if value is None else html.escape(console.printable(clip(value, 2000)))


def number(value: float, series: str = "") -> str:
    if series == "scale" and 0 < value < math.inf:
        power = math.log2(value)
        if abs(power - round(power)) < 0.01:  # A history's values are rounded.
            return f"2^{round(power)}"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e5 else f"{value:.3g}"


def badge(text: str) -> str:
    return f'<span class="badge" data-word="{escape(text)}">{escape(text).replace("_", " ")}</span>'


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """Cells are HTML. A column in which all are empty is left out."""
    cells = list(rows)
    kept = [column for column in range(len(headings)) if any(row[column] for row in cells)]
    head = "".join(f"<th>{headings[column]}</th>" for column in kept)
    body = "".join("<tr>" + "".join(f"<td>{row[column]}</td>" for column in kept) + "</tr>" for row in cells)
    return f'<div class="scroll {kind}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def rest(total: int, shown: int) -> str:
    return f'<p class="quiet">{total - shown:,} more in incident.json</p>' if total > shown else ""
