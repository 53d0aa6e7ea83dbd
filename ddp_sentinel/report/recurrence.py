"""Which incidents are one fault that recurs."""

from collections.abc import Sequence

from ddp_sentinel.incident import MACHINE_VERDICTS, Culprit, Incident
from ddp_sentinel.report import wording

_CULPRITS_COMPARED = 8


def fault_key(incident: Incident) -> str | None:
    """The same text for the incidents of one fault, or None if too little is known to tell."""
    culprits = incident.culprits[:_CULPRITS_COMPARED]
    if culprits and all(culprit.verdict == "divergence" for culprit in culprits):
        return repr((incident.model, "divergence"))  # It breaks ever more ops, in ever worse ways.
    keys = set(map(_culprit_key, culprits))
    return repr((incident.model, incident.kind, sorted(keys))) if keys and "" not in keys else None


def _culprit_key(culprit: Culprit) -> str:
    """Each bad sample needs its own repair, and each bad machine its own test."""
    samples = [wording.sample(sample) for sample in culprit.samples]
    origin = culprit.origin and (culprit.origin.file, culprit.origin.line, culprit.origin.op)
    if "" in samples or not (samples or origin):
        return ""
    machine = (culprit.rank, culprit.host) if culprit.verdict in MACHINE_VERDICTS else None
    return repr((culprit.verdict, origin, samples, machine))


def group(incidents: Sequence[Incident]) -> list[list[int]]:
    """The indices of each fault's incidents, in the order in which the faults began."""
    groups: dict[object, list[int]] = {}
    for index, incident in enumerate(incidents):
        groups.setdefault(fault_key(incident) or index, []).append(index)
    return list(groups.values())
