"""A run's incidents as one HTML page that needs no network and no other file."""

import base64
import hashlib
import json
import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources

from ddp_sentinel import console
from ddp_sentinel.core.layers import MAX_LAYERS, group_by_layer
from ddp_sentinel.incident import Culprit, Incident, Origin, Sample
from ddp_sentinel.report import charts, recurrence, terminal, timeline, whole_run, wording
from ddp_sentinel.report.catalog import StoredIncident
from ddp_sentinel.report.markup import badge, escape, number, rest, table
from ddp_sentinel.version import VERSION

_MAX_DETAILED, _MAX_CULPRITS, _MAX_LINKS, _MAX_SAMPLES = 50, 8, 24, 64


def render(entries: Sequence[StoredIncident]) -> str:
    """`entries` are those of one run, oldest first; at least one."""
    incidents = [entry.incident for entry in entries]
    run = escape(incidents[0].run or entries[0].run_folder.name)
    halts = [n for n, incident in enumerate(incidents) if incident.action == "halted"]
    rollbacks = [n for n, incident in enumerate(incidents) if incident.action == "rolled_back"]
    faults = recurrence.group(incidents)
    # The first faults show how the trouble began; the last ones, the rollbacks and the halts show how it ended.
    detailed = {*(fault[0] for fault in faults[: _MAX_DETAILED - 10] + faults[-10:]), *rollbacks[-10:], *halts[-10:]}
    first_of = {n: n if n in detailed else fault[0] for fault in faults for n in fault}
    anchors = [f"incident-{first}" if first in detailed else "incidents" for _, first in sorted(first_of.items())]
    opened = (halts or rollbacks or [0])[-1]
    details = "".join(_details(anchors[n], entries[n], n == opened) for n in sorted(detailed))
    if others := len(entries) - len(detailed):
        details += f'<p class="quiet"><code>ddp-sentinel show</code> prints the other {others:,}.</p>'
    models = dict.fromkeys(incident.model for incident in incidents)  # Each model counts its own steps.
    marks = list(zip(anchors, incidents, strict=True))
    by_model = [[mark for mark in marks if mark[1].model == model] for model in models]
    plots, runs = ("".join(draw(own, len(models) > 1) for own in by_model) for draw in (_plots, _whole_run))
    diverged = any(culprit.verdict == "divergence" for incident in incidents for culprit in incident.culprits)
    style, script = _asset("page.css"), _asset("page.js")
    policy = f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{run} · ddp-sentinel</title>
<style>{style}</style>
</head>
<body>
<header><div><p class="quiet">ddp-sentinel report</p><h1>Run {run}</h1></div>{_tiles(incidents)}</header>
{plots}
<section id="incidents" class="panel"><h2>Incidents</h2>{_listing(marks, faults)}</section>
{runs + details if diverged else details + runs}
<footer class="quiet">Made by ddp-sentinel {VERSION}. Times are in UTC.</footer>
<div id="readout" hidden></div>
<script>{script}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return resources.files("ddp_sentinel.report").joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _tiles(incidents: Sequence[Incident]) -> str:
    actions = Counter(incident.action for incident in incidents)
    culprits = (culprit for incident in incidents for culprit in incident.culprits)
    blamed = Counter(culprit.rank for culprit in culprits if culprit.verdict != "divergence").most_common(2)
    # A step that accumulates may drop several times, and a later fault may still have it skipped.
    outcomes = {(incident.model, incident.step): incident.action for incident in incidents}
    tiles = _tile(len(incidents), "incident") | _tile(actions["skipped"] + actions["rolled_back"], "step", " skipped")
    if drops := list(outcomes.values()).count("dropped"):
        tiles |= _tile(drops, "step", " with a drop")
    if actions["rolled_back"]:
        tiles |= _tile(actions["rolled_back"], "rollback")
    tiles |= _tile(max(incident.world_size for incident in incidents), "rank")
    if len(blamed) == 1 or (blamed and blamed[0][1] > blamed[1][1]):
        tiles["most blamed"] = f"rank {blamed[0][0]}"
    if actions["halted"]:
        tiles["halted at"] = f"step {[i.step for i in incidents if i.action == 'halted'][-1]}"
    return '<ul class="tiles">' + "".join(f"<li><b>{text}</b>{name}</li>" for name, text in tiles.items()) + "</ul>"


def _tile(count: int, noun: str, suffix: str = "") -> dict[str, str]:
    return {noun + "s" * (count != 1) + suffix: f"{count:,}"}


def _plots(marks: charts.Marks, name_model: bool) -> str:
    merged = timeline.merge([incident for _, incident in marks])
    drawn = [charts.heat_map(merged, marks)] if merged.rows else []
    if any(value is not None for value in merged.loss):
        drawn.append(charts.curve("loss", "Loss", merged.loss, merged, marks, 110))
    if any(value not in (None, 1) for value in merged.scale):
        drawn.append(charts.curve("scale", "Loss scale", merged.scale, merged, marks, 56))
    if not drawn:
        return ""
    readout = {
        "columns": merged.columns,
        "rows": merged.rows,
        "loss": [_rounded(merged.loss)],
        "scale": [_rounded(merged.scale)],
        "norms": list(map(_rounded, merged.norms)),
        "ranks": merged.worst_ranks if any(first != last for first, last in merged.rows) else None,
    }
    note = "A dashed line stands for steps that were not recorded." if merged.gaps else ""
    return _panel("The steps before each incident", marks[0][1].model if name_model else None, drawn, note, readout)


def _whole_run(marks: charts.Marks, name_model: bool) -> str:
    drawn, readout = whole_run.draw(marks)
    note = "The greatest loss and norm over the ranks, in the steps whose update ran. Early steps are thinned out."
    return _panel("The whole run", marks[0][1].model if name_model else None, drawn, note, readout) if drawn else ""


def _panel(title: str, model: str | None, drawn: list[str], note: str, readout: Mapping[str, object]) -> str:
    title += f": {escape(model)}" if model else ""
    note = note and f'<p class="quiet">{note}</p>'
    data = json.dumps(readout, separators=(",", ":"))  # Numbers only, so nothing in it can close the element.
    return (
        f'<section class="panel plots"><h2>{title}</h2>{"".join(drawn)}{note}'
        f'<script type="application/json">{data}</script></section>'
    )


def _rounded(values: Sequence[float | None]) -> list[float | str | None]:
    return [v if v is None else float(f"{v:.5g}") if math.isfinite(v) and abs(v) < 1e308 else str(v) for v in values]


def _listing(marks: charts.Marks, faults: list[list[int]]) -> str:
    rows = []
    for fault in faults:
        (anchor, incident), repeats = marks[fault[0]], [marks[n][1] for n in fault]
        verdicts = " ".join(map(badge, wording.verdicts(incident)))
        step = wording.steps(incident, repeats[-1])
        step = step if anchor == "incidents" else f'<a href="#{anchor}">{step}</a>'
        count = f"{len(fault):,}" if len(faults) < len(marks) else ""
        actions = " ".join(map(badge, dict.fromkeys(repeat.action for repeat in repeats)))
        what, cause = escape(terminal.fault(incident)), escape(wording.cause(incident))
        rows.append([step, wording.moment(incident.time), count, actions, what, verdicts, cause])
    return table(("Step", "Time", "Count", "Action", "Fault", "Verdict", "Cause"), rows, "listing")


def _details(anchor: str, entry: StoredIncident, opened: bool) -> str:
    """One incident in full, as a section that folds."""
    incident = entry.incident
    facts = {
        "Dropped": wording.dropped(incident) if incident.dropped else "",
        "No drop": escape(incident.skip_reason),
        "Rollback": "" if incident.restored_step is None else escape(wording.rollback(incident)),
        "Halt": escape(incident.halt_reason),
        "Other culprits": escape(_ranks([culprit.rank for culprit in incident.culprits[_MAX_CULPRITS:]])),
        "Victims": escape(_ranks(incident.victims)),
        "Folder": f"<code>{escape(entry.folder)}</code>",
    }
    if any(culprit.capsule for culprit in incident.culprits):
        facts["Capsule"] = f"<code>ddp-sentinel replay {escape(shlex.quote(str(entry.folder)))}</code>"
    culprits = "".join(_culprit(incident, culprit) for culprit in incident.culprits[:_MAX_CULPRITS])
    return (
        f'<details class="incident" id="{anchor}"{" open" if opened else ""}>'
        f"<summary>{badge(incident.action)} {escape(incident.summary)}</summary>"
        f'<div class="columns"><div>{culprits}{_facts(facts)}</div>{_layers(incident)}</div></details>'
    )


def _ranks(numbers: list[int]) -> str:
    return wording.ranks(numbers, max_ranges=20) if numbers else ""


def _facts(facts: Mapping[str, str]) -> str:
    return "<dl>" + "".join(f"<dt>{name}</dt><dd>{text}</dd>" for name, text in facts.items() if text) + "</dl>"


def _culprit(incident: Incident, culprit: Culprit) -> str:
    where = [f"stage {culprit.stage}"] * bool(culprit.stage)
    if culprit.pipeline_stage is not None:
        where = [f"pipeline stage {culprit.pipeline_stage}", str(culprit.stage)]
    where += [f"micro-batch {culprit.micro_batch}"] * (culprit.micro_batch is not None)
    reason = culprit.reason or wording.VERDICT_MEANINGS.get(culprit.verdict)
    in_weights, is_drift = wording.is_in_weights(incident, culprit), incident.kind == "drift"
    weights = escape(console.some(culprit.parameters, 12)) if in_weights else ""
    facts = {
        "Cause": escape(reason) if is_drift else "",
        "Verdict": "" if is_drift else f"{badge(culprit.verdict)} {escape(reason)}",
        "Next": escape(culprit.advice),
        "Compile": "only the compiled model fails" if culprit.compiled_only else "",
        "Odd weights" if is_drift else "Bad weights": weights,
        "Bad gradients": "" if in_weights else escape(console.some(culprit.parameters, 4)),
        "Bad buffers": escape(console.some(culprit.buffers, 12)),
    }
    parts = [
        f"<h3>Rank {culprit.rank}{escape(wording.machine(culprit))} <small>{escape(', '.join(where))}</small></h3>",
        _facts(facts),
    ]
    chain = culprit.chain or ([culprit.origin] if culprit.origin else [])
    if chain:
        links = "".join(map(_link, chain[:_MAX_LINKS]))
        parts += [f'<h4>From the origin to the damage</h4><ol class="chain">{links}</ol>', rest(len(chain), _MAX_LINKS)]
    if culprit.samples:
        together = ", only together" if any(sample.together for sample in culprit.samples) else ""
        parts.append(f"<h4>Samples at fault{together}</h4>{_samples(culprit.samples)}")
    if culprit.batch:
        parts.append(_folded(f"The whole micro-batch, {console.count(len(culprit.batch), 'sample')}", culprit.batch))
    for position, batch in enumerate(culprit.candidates[:4], 1):
        parts.append(_folded(f"Candidate {position} of {len(culprit.candidates)} for the micro-batch", batch))
    return f'<section class="culprit">{"".join(parts)}</section>'


def _link(link: Origin) -> str:
    notes = [link.module and f"module {link.module}", link.dtype, "backward" if link.stage == "backward" else None]
    source = f"<pre>{escape(str(link.source).strip())}</pre>" if link.source else ""
    operands = f'<p class="operands">{escape(link.operands)}</p>' if link.operands else ""
    return (
        f'<li><code>{escape(link.op)}</code> <b title="{escape(link.file)}">{escape(wording.place(link))}</b> '
        f'<span class="quiet">{escape(", ".join(str(note) for note in notes if note))}</span>{source}{operands}</li>'
    )


def _folded(title: str, samples: list[Sample]) -> str:
    return f"<details><summary>{title}</summary>{_samples(samples)}</details>"


def _samples(samples: list[Sample]) -> str:
    headings = ("Row", "Index", "Source", "Record", "Key", "Worker", "Position", "Bad in", "At tokens", "Tags")
    rows = [
        [
            *map(escape, (s.row, s.index, s.source, s.source_row, s.key, s.worker, s.position)),
            escape(console.some(s.fields, 6)),
            escape(wording.token_positions(s)),
            escape(console.some([f"{name}={value}" for name, value in s.tags.items()], 6)),
        ]
        for s in samples[:_MAX_SAMPLES]
    ]
    return table(headings, rows) + rest(len(samples), _MAX_SAMPLES)


def layer_norms(norms: Mapping[str, float]) -> dict[str, float]:
    groups = {layer: [norms[name] for name in names] for layer, names in group_by_layer(norms).items()}
    return {name: math.nan if any(map(math.isnan, group)) else math.hypot(*group) for name, group in groups.items()}


def _layers(incident: Incident) -> str:
    layers = layer_norms(incident.parameter_norms)
    if not layers:
        return ""
    worst = sorted(layers, key=lambda name: -layers[name] if math.isfinite(layers[name]) else -math.inf)
    shown = set(worst[: 4 * MAX_LAYERS])
    logs = [math.log10(norm) for norm in layers.values() if 0 < norm < math.inf] or [0.0]
    floor, ceiling = min(logs) - 1, max(logs)
    rows = []
    for name, norm in layers.items():
        if name in shown:
            share = (math.log10(norm) - floor) / (ceiling - floor) if 0 < norm < math.inf else float(norm != 0)
            kind = "bar" if math.isfinite(norm) else "bar bad"
            bar = f'<svg class="{kind}" aria-hidden="true"><rect width="{share:.0%}" height="100%" rx="2"/></svg>'
            rows.append([escape(name), bar, number(norm)])
    listing = table(("Layer", "Log scale", "Norm"), rows, "layers")
    title = "Reduced gradient by layer" + ", before the drop" * (incident.action == "dropped")
    return f"<aside><h4>{title}</h4>{listing}{rest(len(layers), len(shown))}</aside>"
