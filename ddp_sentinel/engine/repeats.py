"""Gives an incident that could not be replayed the verdict of the diagnosed one that it repeats."""

import dataclasses
import math

from ddp_sentinel.diagnosis.case import Case
from ddp_sentinel.incident import MACHINE_VERDICTS, Culprit

_MOST_FAULTS = 64


@dataclasses.dataclass
class _Diagnosed:
    step: int
    culprit: Culprit
    last_seen: int
    longest_gap: int = 1
    """Between two of its incidents that were both replayed."""


class Repeats:
    """Every rank feeds it the same incidents."""

    def __init__(self) -> None:
        self._known: dict[int, _Diagnosed | None] = {}
        """By what shows without a replay. None if faults of different causes have looked like that."""

    def note(self, case: Case) -> None:
        """For a complete incident that was replayed."""
        culprits, signs = case.incident.culprits, _signs(case)
        if not culprits or culprits[0].verdict in ("unknown", "divergence"):
            return
        new = _Diagnosed(case.incident.step, culprits[0], case.incident.step)
        if signs not in self._known:
            if len(self._known) < _MOST_FAULTS:
                self._known[signs] = new
        elif (old := self._known[signs]) and _cause(old.culprit) != _cause(new.culprit):
            self._known[signs] = None
        elif old:
            old.longest_gap, old.last_seen = max(old.longest_gap, new.step - old.last_seen), new.step

    def explain(self, case: Case) -> None:
        """For a complete incident that was not. No sample is named for a likeness."""
        if (earlier := self._known.get(_signs(case))) is None:
            return
        if case.incident.step - earlier.last_seen > 2 * earlier.longest_gap:
            return  # Most bad losses look alike, so after a pause it may well be another fault.
        like, earlier.last_seen = earlier.culprit, case.incident.step
        for culprit in case.incident.culprits:
            if culprit.verdict == "unknown" and (like.verdict not in MACHINE_VERDICTS or like.rank == culprit.rank):
                why = f": {culprit.reason}" if culprit.reason else ""
                culprit.reason = (
                    f"presumably, since it spoils the same values as step {earlier.step}, and was not replayed{why}"
                )
                culprit.verdict, culprit.stage, culprit.advice = like.verdict, like.stage, like.advice
                culprit.origin = like.origin and dataclasses.replace(like.origin, operands=None)


def _signs(case: Case) -> int:
    suspects = [rank for rank in case.reports if rank.rank in case.suspects]
    spoiled = tuple(name for name, norm in case.reduced_norms.items() if not math.isfinite(norm))
    fields = frozenset(name for rank in suspects for name in rank.bad_fields)
    return hash((case.finding.name, spoiled, fields, any(rank.bad_loss for rank in suspects)))


def _cause(culprit: Culprit) -> object:
    return culprit.verdict, culprit.origin and (culprit.origin.file, culprit.origin.line, culprit.origin.op)
