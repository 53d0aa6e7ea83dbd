"""Phrases that the terminal and the HTML report share. They hold users' text as it came: escape them where shown."""

import json
import time
from collections.abc import Iterable
from typing import Any

from ddp_sentinel.console import clip, some
from ddp_sentinel.incident import Culprit, Incident, Origin, Sample

VERDICT_MEANINGS = {
    "state": "the model was already bad before this step",
    "divergence": "the model has run away, and ordinary samples tip it over",
    "unreproducible": "the same step is clean when repeated on the same rank",
    "device": "it repeats on this rank, and the same batch is clean on a healthy one",
    "kernel": "the same op on the same operands is clean with another layout, backend or device",
    "precision": "the same step is clean in fp32",
    "data": "the same step is clean without the listed samples",
    "numerics": "it repeats, and neither other data nor fp32 cures it",
}


def ranks(numbers: Iterable[int], max_ranges: int = 6) -> str:
    """Such as "rank 2", "ranks 1, 3" or "4,000 ranks (0-7, 9, ...)"."""
    ordered = sorted(set(numbers))
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ", ".join(str(a) if a == b else f"{a}, {b}" if b == a + 1 else f"{a}-{b}" for a, b in spans[:max_ranges])
    if len(spans) > max_ranges:
        return f"{len(ordered):,} ranks ({text}, ...)"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def step(incident: Incident) -> str:
    """Such as "step 12", or after a resume "step 12 (the job's 5012)"."""
    return f"step {incident.step}" + ("" if incident.job_step is None else f" (the job's {incident.job_step})")


def steps(first: Incident, last: Incident) -> str:
    """Such as "12-19", or "12-19 (job: 5012-5019)", for a table."""

    def span(start: int | None, end: int | None) -> str:
        return str(start) if end in (start, None) else f"{start}-{end}"

    ours = span(first.step, last.step)
    return ours if first.job_step is None else f"{ours} (job: {span(first.job_step, last.job_step)})"


def dropped(incident: Incident) -> str:
    """Such as "1 of 8 micro-batches"."""
    return f"{incident.dropped.get('micro_batches', 0):,} of {incident.dropped.get('of', 0):,} micro-batches"


def rollback(incident: Incident) -> str:
    return (
        f"weights, buffers and optimizer state are as before the update of step {incident.restored_step}; "
        "the schedule and the data go on"
    )


def verdicts(incident: Incident) -> list[str]:
    """Those of the first culprits, each once. A drift is not diagnosed, so it has a cause and no verdict."""
    return [] if incident.kind == "drift" else list(dict.fromkeys(culprit.verdict for culprit in incident.culprits[:8]))


def is_in_weights(incident: Incident, culprit: Culprit) -> bool:
    """Whether its `parameters` name weights, and not gradients."""
    return culprit.stage in ("state", "optimizer") or incident.kind == "drift"


def machine(culprit: Culprit) -> str:
    """Such as " (node-7, cuda:2)", or nothing."""
    known = [clip(part, 64) for part in (culprit.host, culprit.device) if part]
    return f" ({', '.join(known)})" if known else ""


def sample(item: Sample) -> str:
    """Such as "shard train-003.jsonl, sample 1337"; empty if only its row is known."""
    parts = []
    if item.source is not None:
        parts.append(f"shard {clip(item.source, 120)}")
    if item.source_row is not None:
        parts.append(f"record {item.source_row}")
    if item.index is not None:
        parts.append(f"sample {item.index}")
    if item.key is not None:
        parts.append(f"key {clip(item.key, 80)}")
    if not parts and item.position is not None:
        parts.append(f"item {item.position} of " + ("the stream" if item.worker is None else f"worker {item.worker}"))
    tags = [
        f"{name}={_tag_text(value)}"
        for name, value in item.tags.items()
        if (name, value) != ("source", item.source) and not name.startswith("arrow_")
    ]
    return ", ".join([*parts, some(tags, 4)] if tags else parts)


def token_positions(item: Sample) -> str:
    """Such as "3, 17-20"; empty if none are known."""
    return some([str(first) if first == last else f"{first}-{last}" for first, last in item.token_positions], 6)


def _tag_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def place(origin: Origin) -> str:
    """Such as "train.py:88"."""
    if origin.file is None:
        return ""
    name = clip(str(origin.file).replace("\\", "/").rpartition("/")[2], 80)
    return name if origin.line is None else f"{name}:{origin.line}"


def size(number: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if number < 1024:
            return f"{number:.0f} {unit}" if unit == "bytes" else f"{number:.1f} {unit}"
        number /= 1024
    return f"{number:.1f} TiB"


def moment(seconds: float) -> str:
    """A time in UTC; empty if it is not known."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds)) if seconds else ""


def cause(incident: Incident) -> str:
    """The first culprit's line and sample, its bad weight, or why it drifted, for a table."""
    for culprit in incident.culprits[:1]:
        if incident.kind == "drift":
            # The reason goes on to say what follows from it, which a table has no room for.
            reason = (culprit.reason or "").partition(", so ")[0]
            reason = "no cause shows" if reason.startswith("no cause shows") else reason
            return "; ".join(filter(None, (some(culprit.parameters, 1), reason)))
        parts = [place(culprit.origin)] if culprit.origin else []
        parts += [some([sample(item) or f"row {item.row}" for item in culprit.samples], 1)]
        if is_in_weights(incident, culprit):
            parts.append(some(culprit.parameters + culprit.buffers, 1))
        return "; ".join(filter(None, parts))
    return ""
