"""An incident as text: one line, and the block that the job prints."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ddp_sentinel import console
from ddp_sentinel.incident import Culprit, Incident, Origin, Sample
from ddp_sentinel.report import wording

Row = tuple[str, str]
"""A label and its text. An empty label continues the row above."""

_FAULT_BY_STAGE = {
    "input": "non-finite input",
    "forward": "non-finite value in forward",
    "loss": "non-finite loss",
    "backward": "non-finite gradient",
    "reduce": "non-finite value in the gradient reduction",
    "optimizer": "non-finite value from the optimizer step",
    "state": "non-finite model state",
    "evaluation": "non-finite output in evaluation",
}
_FAULT_BY_KIND = {
    "overflow": "gradient norm overflows fp32",
    "spike": "gradient spike",
    "desync": "backward pass left out",
    "drift": "replicated weights differ",
}


@dataclass(frozen=True)
class _Limits:
    culprits: int
    samples: int
    names: int
    width: int


_IN_JOB = _Limits(culprits=3, samples=4, names=3, width=300)
_ON_REQUEST = _Limits(culprits=8, samples=64, names=32, width=1000)


def summary(incident: Incident) -> str:
    """Such as "step 412 skipped on all 4 ranks: non-finite loss on rank 2 (node-7, cuda:2)"."""
    return console.printable(f"{_outcome(incident)}: {fault(incident)}")


def fault(incident: Incident) -> str:
    """What went wrong and where, without the step and the action."""
    culprits = incident.culprits
    if incident.kind == "scale_collapse":
        scale = incident.loss_scale
        what = "the loss scale collapsed" + (f" to {scale:.3g}" if scale is not None else "")
        if not culprits:
            return what
        what += " after non-finite gradients"
    elif incident.kind == "non_finite":
        stages = {culprit.stage for culprit in culprits} - {None}
        what = _FAULT_BY_STAGE.get(str(stages.pop()) if len(stages) == 1 else "", "non-finite value")
        if what == _FAULT_BY_STAGE["loss"] and all(c.loss is not None and math.isfinite(c.loss) for c in culprits):
            what = "non-finite gradient from a finite loss"
    else:
        what = _FAULT_BY_KIND.get(incident.kind, incident.kind)
        what = "loss spike" if incident.kind == "spike" and incident.history.get("spike_in") == "loss" else what
    if incident.world_size == 1 and all(culprit.rank == 0 for culprit in culprits):
        return what + (wording.machine(culprits[0]) if culprits else "")
    if not culprits:
        return f"{what}, origin rank not established"
    if len(culprits) == 1:
        return f"{what} on rank {culprits[0].rank}{wording.machine(culprits[0])}"
    if len(culprits) == incident.world_size:
        return f"{what} on every rank"
    hosts = {culprit.host for culprit in culprits}
    host = f" ({console.clip(culprits[0].host, 64)})" if len(hosts) == 1 and culprits[0].host else ""
    return f"{what} on {wording.ranks(culprit.rank for culprit in culprits)}{host}"


def block(incident: Incident, folder: Path | None, *, full: bool = False, seen: str = "") -> str:
    """The printable lines that tell of an incident, at most about 60. `full` is for `ddp-sentinel show`.

    `seen` says how often its fault has come.
    """
    limits = _ON_REQUEST if full else _IN_JOB
    lines = [console.PREFIX + _safe(incident.summary or summary(incident), 2 * limits.width)]
    shown = sorted(incident.culprits, key=_lacks_details)[: limits.culprits]
    if len(incident.culprits) == 1:
        rows = [*_data_rows(shown[0], limits, full), *_cause_rows(incident, shown[0], limits, full)]
        lines += _lay_out(rows, 2, limits)
    else:
        shown = [culprit for culprit in shown if not _lacks_details(culprit)]
        first_with: dict[tuple[Row, ...], int] = {}
        for culprit in shown:
            cause = tuple(_cause_rows(incident, culprit, limits, full))
            own: tuple[Row, ...] = ()
            if culprit.verdict == "divergence":  # The ranks' norms differ, and would have the verdict told again.
                own, cause = tuple(r for r in cause if r[0] == "norm"), tuple(r for r in cause if r[0] != "norm")
            if first_with.setdefault(cause, culprit.rank) != culprit.rank and len(cause) > 1:
                same = f"the same cause as on rank {first_with[cause]}"
                cause = (("cause", same),) if incident.kind == "drift" else (("verdict", f"{culprit.verdict}: {same}"),)
            stage = f", stage {culprit.stage}" if culprit.stage and culprit.pipeline_stage is None else ""
            lines.append("  " + _safe(f"rank {culprit.rank}{wording.machine(culprit)}{stage}", limits.width))
            lines += _lay_out([*_data_rows(culprit, limits, full), *own, *cause], 4, limits)
    lines += _lay_out([*_labelled("seen", [seen]), *_closing_rows(incident, shown, full)], 2, limits)
    if folder is not None:  # The path is never clipped, since users copy it.
        lines.append(f"  details  {console.printable(folder)}/")
    return "\n".join(lines)


def _outcome(incident: Incident) -> str:
    world = incident.world_size
    everywhere = "" if world == 1 else " on both ranks" if world == 2 else f" on all {world:,} ranks"
    if incident.action == "skipped":
        return f"{wording.step(incident)} skipped{everywhere}"
    if incident.action == "dropped":
        return f"{wording.step(incident)} updated without {wording.dropped(incident)}"
    if incident.action == "rolled_back":
        return f"{wording.step(incident)} rolled back to step {incident.restored_step}{everywhere}"
    if incident.action == "halted":
        return f"training halted at {wording.step(incident)}"
    return f"{wording.step(incident)} {incident.action}, nothing changed"


def _lacks_details(culprit: Culprit) -> bool:
    details = (culprit.samples, culprit.origin, culprit.parameters, culprit.buffers, culprit.batch, culprit.candidates)
    return not (any(details) or culprit.reason or culprit.verdict != "unknown")


def _safe(text: str, width: int) -> str:
    return console.clip(console.printable(console.clip(text, width)), width)


def _lay_out(rows: Iterable[Row], indent: int, limits: _Limits) -> list[str]:
    return [" " * indent + f"{label:<9}{_safe(text, limits.width)}" for label, text in rows]


def _labelled(label: str, texts: list[str]) -> Iterator[Row]:
    for number, text in enumerate(filter(None, texts)):
        yield "" if number else label, text


def _data_rows(culprit: Culprit, limits: _Limits, full: bool) -> Iterator[Row]:
    yield from _labelled("data", _sample_lines(culprit, limits))
    if full or not culprit.samples:
        yield from _labelled("batch", _batch_lines(culprit, limits))


def _cause_rows(incident: Incident, culprit: Culprit, limits: _Limits, full: bool) -> Iterator[Row]:
    if culprit.pipeline_stage is not None:
        yield "pipeline", f"stage {culprit.pipeline_stage}, micro-batch {culprit.micro_batch}, {culprit.stage}"
    if culprit.origin:
        yield from _labelled("origin", _origin_lines(culprit.origin))
    if full and len(culprit.chain) > 1:
        yield from _labelled("chain", [_link_line(link) for link in culprit.chain[: limits.samples]])
    in_weights = wording.is_in_weights(incident, culprit)
    explained = culprit.origin or (culprit.stage == "input" and culprit.samples)
    if culprit.parameters and (full or in_weights or not explained):
        yield "weights" if in_weights else "grads", console.some(culprit.parameters, limits.names)
    if culprit.buffers:
        yield "buffers", console.some(culprit.buffers, limits.names)
    wants_norm = incident.kind in ("spike", "overflow") or (full and incident.kind != "drift")
    if culprit.gradient_norm is not None and wants_norm:
        yield "norm", f"{culprit.gradient_norm:.4g} before the reduce"
    if culprit.compiled_only:
        yield "compile", "only the compiled model fails: the same step is clean when run eagerly"
    reason = culprit.reason or wording.VERDICT_MEANINGS.get(culprit.verdict)
    if incident.kind == "drift":
        yield "cause", reason or ""
    else:
        yield "verdict", f"{culprit.verdict}: {reason}" if reason else culprit.verdict
    if culprit.advice:
        yield "next", culprit.advice


def _sample_lines(culprit: Culprit, limits: _Limits) -> list[str]:
    micro_batch = culprit.micro_batch if culprit.pipeline_stage is None else None  # Its rows are the whole batch's.
    lines = [_sample_line(sample, micro_batch) for sample in culprit.samples[: limits.samples]]
    if len(culprit.samples) > limits.samples:
        lines.append(f"and {len(culprit.samples) - limits.samples:,} more")
    if any(sample.together for sample in culprit.samples):
        lines.append("these rows spoil the step only together")
    return lines


def _sample_line(sample: Sample, micro_batch: int | None) -> str:
    position = [f"row {sample.row}"] * (sample.row is not None)
    position += [f"micro-batch {micro_batch}"] * (micro_batch is not None)
    name, where = wording.sample(sample), " of ".join(position)
    text = f"{name} ({where})" if name and where else name or where or "an unnamed sample"
    text += f", bad in {console.some(sample.fields, 3)}" if sample.fields else ""
    if positions := wording.token_positions(sample):
        text += f", at {'position' if positions.isdigit() else 'positions'} {positions}"
    return text


def _batch_lines(culprit: Culprit, limits: _Limits) -> list[str]:
    if culprit.batch:
        return [_batch_line(culprit.batch, limits)]
    if not culprit.candidates:
        return []
    lines = [_batch_line(batch, limits) for batch in culprit.candidates[: limits.names]]
    return [f"not established; {console.count(len(culprit.candidates), 'candidate')}:", *lines]


def _batch_line(batch: list[Sample], limits: _Limits) -> str:
    indices = [sample.index for sample in batch if sample.index is not None]
    sources = list(dict.fromkeys(sample.source for sample in batch if sample.source is not None))
    keys = [sample.key for sample in batch if sample.key is not None]
    parts = [f"samples {console.some(indices or keys, 2 * limits.samples)}"] if indices or keys else []
    parts += [f"from {console.some(sources, limits.names)}"] if sources else []
    if len(batch) == 1 or not parts:
        names = list(dict.fromkeys(filter(None, map(wording.sample, batch))))
        return console.some(names, limits.names) or console.count(len(batch), "unnamed row")
    return " ".join(parts)


def _origin_lines(origin: Origin) -> list[str]:
    where = "  ".join(filter(None, (wording.place(origin), (origin.source or "").strip())))
    low_precision = origin.dtype is not None and not origin.dtype.endswith(("float32", "float64"))
    notes = [f"module {origin.module}"] * bool(origin.module) + [str(origin.dtype)] * low_precision
    notes += ["in backward"] * (origin.stage == "backward")
    what = origin.operands or origin.op or ""
    return [where, f"{what} ({', '.join(notes)})".strip() if notes else what]


def _link_line(link: Origin) -> str:
    op = f"{link.op or '?'}{' (backward)' if link.stage == 'backward' else ''}"
    return "  ".join(filter(None, (op, wording.place(link), (link.source or "").strip())))


def _closing_rows(incident: Incident, shown: list[Culprit], full: bool) -> Iterator[Row]:
    others = {culprit.rank for culprit in incident.culprits} - {culprit.rank for culprit in shown}
    if others and shown:
        yield "also", wording.ranks(others)
    if full and incident.victims:
        yield "victims", f"{wording.ranks(incident.victims)} only received the bad value"
    if incident.skip_reason:
        yield "no drop", incident.skip_reason
    if incident.restored_step is not None:
        yield "rollback", wording.rollback(incident)
    if incident.halt_reason:
        yield "halt", incident.halt_reason
    saved = [culprit.rank for culprit in incident.culprits if culprit.capsule]
    if saved:
        by = f" by {wording.ranks(saved)}" if incident.world_size > 1 else ""
        yield "capsule", f"saved{by}; it holds training data. `ddp-sentinel replay` reruns it"
