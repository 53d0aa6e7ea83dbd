"""Proof that the sentinel is on: the line for a watched model, and what the closing summary needs to know."""

from ddp_sentinel import console
from ddp_sentinel.config import Options
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import closing, counters, sender, snapshot, tally
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.choice import unwatched_driver
from ddp_sentinel.report import wording

_MAX_LINES, _MAX_CAUSES = 3, 32
_said: set[str] = set()


def announce(probe: Probe, options: Options) -> None:
    """Called once for each model, on every rank, when a backward first reaches it. It runs no collective."""
    counts = counters.current
    counts.rank = probe.collectives.rank
    counts.models += 1
    if counts.models == 1:
        sender.announce_training()
        closing.current().note_training()
    # A search over settings builds hundreds of models. The summary counts them all.
    if snapshot.own_rank() == 0 and len(_said) < _MAX_LINES and (line := _line(probe, options)) not in _said:
        _said.add(line)
        console.say(line)
    if driver := unwatched_driver(probe):
        console.lose_protection("unwatched", f"{driver} trains this model, and is not watched: give that to wrap()")


def _line(probe: Probe, options: Options) -> str:
    name = console.clip(probe.title, 80)
    ranks = console.count(probe.collectives.size, "rank")
    parameters = console.count(probe.parameter_count(), "parameter")
    policy = options.policy + (", strict" if options.strict else "")
    return f"watching {name} ({probe.library}) on {ranks}: {parameters}, policy {policy}"


def count_cause(incident: Incident) -> None:
    """Called on every rank that counts the incident. Incidents that differ only in rank or sample share a cause."""
    cause = f"{incident.action.replace('_', ' ')}: {tally.kind_in_words(incident.kind)}"
    for culprit in incident.culprits[: incident.kind != "drift"]:
        cause += f", verdict {culprit.verdict}"
        if place := wording.place(culprit.origin) if culprit.origin else "":
            cause += f", at {place}"
        elif culprit.stage and culprit.stage != culprit.verdict:
            cause += f", stage {culprit.stage}"
    causes = counters.current.causes
    if cause in causes or len(causes) < _MAX_CAUSES:
        causes[cause] = causes.get(cause, 0) + 1
