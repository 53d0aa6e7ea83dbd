"""A job's totals for its closing summary, added up from snapshots over ranks, processes and restarts."""

from collections import Counter, defaultdict

from ddp_sentinel import console
from ddp_sentinel.node.snapshot import Snapshot

_SHOWN_CAUSES = 5


class Tally:
    """Every rank counts each step and each incident, so an attempt's total is the highest of its ranks'."""

    def __init__(self) -> None:
        self._earlier: Counter[str] = Counter()
        self._latest: dict[int, Snapshot] = {}
        """By process. Under a launcher that does not tell of its restarts, a rank has had several."""

    def begin_attempt(self) -> None:
        self._earlier, self._latest = self._totals(), {}

    def record(self, taken: Snapshot) -> None:
        self._latest[taken.process] = taken

    def _totals(self) -> Counter[str]:
        ranks: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for taken in self._latest.values():
            ranks[taken.rank].update({name: int(value) for name, value in taken.counters.items()}, models=taken.models)
            ranks[taken.rank].update({f"cause:{cause}": times for cause, times in taken.causes.items()})
        highest: Counter[str] = Counter()
        for counts in ranks.values():
            highest |= counts
        # A restart builds the same models again.
        return highest + self._earlier - Counter(models=min(highest["models"], self._earlier["models"]))

    def summary(self) -> str:
        """One line of totals, and one for each of the commonest causes. It is printable."""
        totals = self._totals()
        kinds, causes = _labelled(totals, "incidents"), _labelled(totals, "cause")
        steps = console.count(totals["steps"], "step") + " watched"
        if not all(taken.final for taken in self._latest.values()):  # A process was killed, or left by `os._exit`.
            steps = f"at least {steps}"
        if totals["models"] > 1:
            steps += f" in {totals['models']:,} models"
        # An incident is sent at once, and its step is counted only at the update.
        reported = sum(times for cause, times in causes.items() if cause.startswith("skipped"))
        skips = f"{max(totals['skipped_steps'], min(reported, totals['skipped_steps'] + 1)):,} skipped"
        if by_scaler := min(totals["scaler_backoffs"], totals["skipped_steps"]):
            skips += f" ({by_scaler:,} by the loss scaler)"
        incidents = console.count(kinds.total(), "incident")
        if kinds:
            incidents += f" ({', '.join(f'{times:,} {kind_in_words(kind)}' for kind, times in kinds.most_common())})"
        parts = [steps, skips]
        if totals["dropped_steps"]:
            parts.append(f"{totals['dropped_steps']:,} with micro-batches dropped")
        if totals["rollbacks"]:
            parts.append(console.count(totals["rollbacks"], "rollback"))
        parts.append(incidents)
        if totals["unprotected"]:
            parts.append(f"protection lost {console.count(totals['unprotected'], 'time')}")
        if totals["errors"]:
            parts.append(f"{console.count(totals['errors'], 'error')} of the sentinel's own")
        lines = [f"{console.PREFIX}summary: {', '.join(parts)}"]
        lines += [f"  {times:,} {cause}" for cause, times in causes.most_common(_SHOWN_CAUSES)]
        if causes and (others := kinds.total() - sum(times for _, times in causes.most_common(_SHOWN_CAUSES))) > 0:
            lines.append(f"  {others:,} more: see `ddp-sentinel list`")
        return "\n".join(map(console.printable, lines))


def kind_in_words(kind: str) -> str:
    return kind.replace("non_", "non-").replace("_", " ")


def _labelled(totals: Counter[str], name: str) -> Counter[str]:
    return Counter({key.partition(":")[2]: times for key, times in totals.items() if key.startswith(f"{name}:")})
