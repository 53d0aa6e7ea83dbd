"""The limits of dropping, and the choice of a step to roll back to."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_sentinel.core import policy
from ddp_sentinel.core.records import RankReport

DROP_WINDOW = 50
MOST_OF_A_RANK, MOST_OF_ALL = 0.9, 0.45
"""The shares of the micro-batches in the window from which the job halts."""


@dataclass
class Dropped:
    """A step that has lost micro-batches. The counts are those of all ranks, and of the step so far."""

    lost: int
    total: int
    own: frozenset[int]
    """The numbers of this rank's."""
    is_scaled: bool = True
    """The gradients are the mean of the rest. While a later micro-batch adds its own, they are their plain sum."""

    @property
    def factor(self) -> float:
        return self.total / (self.total - self.lost) if self.total > self.lost else 1.0


class DropHistory:
    def __init__(self) -> None:
        self._shares: collections.deque[tuple[int, float, float]] = collections.deque(maxlen=DROP_WINDOW)

    def add(self, step: int, dropped: Dropped, own_total: int) -> None:
        self._shares.append((step, len(dropped.own) / max(own_total, 1), dropped.lost / dropped.total))

    def excess(self, step: int, rank: int) -> str | None:
        """Why the job has dropped too much to go on, if it has."""
        recent = [shares for shares in self._shares if step - DROP_WINDOW <= shares[0] < step]
        own, overall = (round(sum(shares[at] for shares in recent) / DROP_WINDOW, 6) for at in (1, 2))
        if own >= MOST_OF_A_RANK:
            return f"{own:.0%} of rank {rank}'s micro-batches were dropped in the last {DROP_WINDOW} steps"
        if overall >= MOST_OF_ALL:
            return f"{overall:.0%} of all micro-batches were dropped in the last {DROP_WINDOW} steps"
        return None


def is_cured_by_rollback(finding: str, *, diverges: bool) -> bool:
    return finding == policy.STATE or (diverges and finding not in (policy.DRIFT, policy.DESYNC))


def step_to_restore(reports: Sequence[RankReport]) -> int | None:
    """The latest of which every rank has a copy. A run may have turned before a copy that looked good."""
    common = sorted(set(reports[0].copies).intersection(*(report.copies for report in reports)))
    last_good = min((report.last_good for report in reports if report.last_good is not None), default=None)
    early_enough = [step for step in common if last_good is None or step <= last_good]
    return early_enough[-1] if early_enough else next(iter(common), None)
