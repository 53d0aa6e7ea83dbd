"""From every rank's report to the ranks on which the fault may have been born."""

import statistics

from ddp_sentinel.core import policy
from ddp_sentinel.core.records import RankReport
from ddp_sentinel.core.stats import HALF_MAX, NORM_LIMIT, StepStats
from ddp_sentinel.core.verdict import Divergence

_STANDS_OUT = 30


def is_locally_bad(rank: RankReport) -> bool:
    return rank.bad_gradients or rank.bad_loss or not {policy.BUFFERS, policy.OUTSIDE}.isdisjoint(rank.findings)


def born_in_reduction(finding: str, reports: list[RankReport]) -> bool:
    """The reduced gradients are bad, and nothing that went in was."""
    return finding in ("non_finite", "scale_collapse", policy.BACKOFF) and not any(map(is_locally_bad, reports))


def suspects(finding: str, reports: list[RankReport], agreed: StepStats) -> list[int]:
    if found_by_guards := [rank.rank for rank in reports if finding in rank.findings]:
        return found_by_guards
    if not policy.RULES[finding].replayed:
        return []
    if finding == "spike" and policy.is_spike_in_loss_alone(agreed):
        return [rank.rank for rank in reports if rank.loss >= agreed.loss_limit]
    if finding in ("spike", "overflow"):
        return _outliers(reports, agreed.spike_limit if finding == "spike" else NORM_LIMIT)
    if born_in_reduction(finding, reports):
        return _outliers(reports, HALF_MAX / (agreed.scale or 1))
    if agreed.scale and any(rank.bad_loss for rank in reports):  # The others' overflows may be the scaler's routine.
        return [rank.rank for rank in reports if rank.bad_loss]
    # DDP broadcasts buffers before each forward, so a bad one may have come from another rank.
    computed = [rank.rank for rank in reports if rank.bad_loss or rank.bad_gradients or policy.OUTSIDE in rank.findings]
    return computed or [rank.rank for rank in reports if is_locally_bad(rank)]


def _outliers(reports: list[RankReport], limit: float) -> list[int]:
    over = [rank for rank in reports if rank.norm >= limit]
    if len(over) == len(reports):  # Every norm is high, yet one may stand far above the rest.
        usual = statistics.median_low(rank.norm for rank in reports)
        over = [rank for rank in over if rank.norm > usual * _STANDS_OUT] or over
    return [rank.rank for rank in over]


def divergence(reports: list[RankReport]) -> Divergence | None:
    """One answer for all. A model that has run away fails on most ranks, and one rank's bad shard does not."""
    found = [rank.divergence for rank in reports if rank.divergence]
    return found[0] if 2 * len(found) > len(reports) else None


def usual_bad_fields(reports: list[RankReport], suspected: list[int]) -> frozenset[str]:
    """Fields that hold NaN or inf on healthy ranks too: missing targets, or a mask."""
    guilty = set(suspected)
    conventions = frozenset(name for rank in reports for name in rank.conventions)
    return conventions | {name for rank in reports if rank.rank not in guilty for name in rank.bad_fields}


def without_replay(reports: list[RankReport], suspected: list[int]) -> list[int]:
    """A collective in forward spoils every rank. If only some had bad inputs, the others are not shown guilty."""
    if len(suspected) < len(reports) or not all(rank.bad_loss for rank in reports):
        return suspected
    return [rank.rank for rank in reports if rank.bad_fields] or suspected
