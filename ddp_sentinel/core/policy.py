"""From the reduced stats to a finding, and from a finding to an action."""

import math
from typing import NamedTuple

from ddp_sentinel.config import Options
from ddp_sentinel.core.stats import NORM_LIMIT, StepStats

ACTIONS = ("observed", "skipped", "rolled_back", "halted")
BACKOFF, BUFFERS, OUTSIDE, STATE, DESYNC = "backoff", "buffers", "outside", "state", "desync"
DRIFT = "drift"
SPOILED_WEIGHTS = "the loop has written to the weights inside the step, and they are non-finite"


class Rule(NamedTuple):
    kind: str
    """Of the incident."""
    option: str | None = "policy"
    """The option that chooses the action. With none, the finding is only reported."""
    incurable: str | None = None
    """Why no skip can help. Such a fault halts the job, or is reported once if it is only observed."""
    replayed: bool = True


RULES = {
    DRIFT: Rule("drift", "drift", incurable="drift is set to halt", replayed=False),
    # The ranks may only have drawn different numbers of batches. The watchdog halts a job that really blocks.
    DESYNC: Rule("desync", option=None, replayed=False),
    "spike": Rule("spike", "spikes"),
    "overflow": Rule("overflow"),
    BUFFERS: Rule("non_finite"),
    OUTSIDE: Rule("non_finite"),
    # Non-finite gradients that GradScaler will handle. It is an incident only if a replay at scale 1 fails too.
    BACKOFF: Rule("non_finite"),
    "non_finite": Rule("non_finite"),
    "scale_collapse": Rule(
        "scale_collapse", incurable="the loss scale fell under {0.min_scale:g}, and no scale cures this fault"
    ),
    STATE: Rule(
        "non_finite",
        incurable="the weights or the optimizer's state are already bad, so no skip can help",
        replayed=False,
    ),
}
"""Every finding, the gravest last."""


class Inspection(NamedTuple):
    """The result of the exact checks that follow a suspicious stat. Each field is reduced by its maximum."""

    bad_gradients: bool = False
    reduced_norm: float = 0.0
    gravest_fault: int = 0
    """The severity of what the guards found."""
    severity_so_far: int = 0
    """Of what has been found in this step already."""
    reported_as_lasting: int = 0
    """The severity of a fault that was only observed, and is known to persist."""
    bad_before: bool = False
    """An earlier backward of this step has spread bad gradients to every rank."""
    backoff_needs_no_replay: bool = False
    spoiled_weights: bool = False
    """The loop has made the weights non-finite inside this step, so later losses say nothing."""
    bad_loss_of_its_own: bool = False
    """A loss is non-finite, and such weights do not explain it."""


class Decision(NamedTuple):
    action: str
    halt_reason: str | None = None


def severity(finding: str | None) -> int:
    return [None, *RULES].index(finding)


def is_spike(agreed: StepStats, norm: float, loss: float) -> bool:
    return 0 < agreed.spike_limit <= norm or 0 < agreed.loss_limit <= loss


def is_spike_in_loss_alone(agreed: StepStats) -> bool:
    return 0 < agreed.loss_limit <= agreed.loss and not 0 < agreed.spike_limit <= agreed.unscaled(agreed.norm)


def needs_inspection(agreed: StepStats, min_scale: float) -> bool:
    norm = agreed.unscaled(agreed.norm)
    return (
        not (norm < NORM_LIMIT and math.isfinite(agreed.loss + agreed.reduced_norm))
        or agreed.measure_failed > 0
        or is_spike(agreed, norm, agreed.loss)
        or 0 < agreed.scale < min_scale
    )


def true_norm(norm: float, agreed: StepStats, inspection: Inspection, ranks: int) -> float:
    """The unscaled norm. Where only the scan overflowed, the reduced gradient tells its size."""
    if math.isinf(norm) and not inspection.bad_gradients:
        norm = max(inspection.reduced_norm * ranks, NORM_LIMIT)
    return agreed.unscaled(norm)


def classify(agreed: StepStats, inspection: Inspection, min_scale: float, ranks: int) -> str | None:
    """The gravest thing that is wrong with this backward."""
    bad_loss = inspection.bad_loss_of_its_own if inspection.spoiled_weights else not math.isfinite(agreed.loss)
    norm = true_norm(agreed.norm, agreed, inspection, ranks)
    finding: str | None
    if not bad_loss and not inspection.bad_gradients:
        finding = "overflow" if norm >= NORM_LIMIT else "spike" if is_spike(agreed, norm, agreed.loss) else None
    elif 0 < agreed.scale < min_scale:
        finding = "scale_collapse"
    else:
        finding = BACKOFF if agreed.scale > 0 and not bad_loss else "non_finite"
    return max(finding, [None, *RULES][inspection.gravest_fault], key=severity)


def is_news(finding: str | None, inspection: Inspection) -> bool:
    return severity(finding) > inspection.severity_so_far and severity(finding) != inspection.reported_as_lasting


def decide(
    finding: str, options: Options, skips_in_a_row: int = 0, scaler_skips: bool = False, obstacle: str | None = None
) -> Decision:
    """`obstacle` says why this update cannot be left out, if it cannot."""
    rule = RULES[finding]
    wanted = getattr(options, rule.option) if rule.option else "observe"
    if wanted in ("observe", "off"):
        return Decision("observed")
    if rule.incurable:
        return Decision("halted", rule.incurable.format(options))
    if wanted == "halt":
        return Decision("halted", f"{rule.option} is set to halt")
    if obstacle and not scaler_skips:
        return Decision("halted", f"the update cannot be skipped: {obstacle}")
    if skips_in_a_row >= options.max_skips and not scaler_skips:
        return Decision("halted", f"{skips_in_a_row} steps in a row were skipped, and max_skips is {options.max_skips}")
    return Decision("skipped")


def gravest(decisions: list[Decision]) -> Decision:
    """One decision for all, even if the ranks' options or optimizers differ."""
    return max(decisions, key=lambda decision: ACTIONS.index(decision.action))
