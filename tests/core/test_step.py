"""The transitions of a step."""

import math

import pytest

from ddp_sentinel.core import policy
from ddp_sentinel.core.stats import SAME_DATA, SECOND_PASS, ReducedStats, StepStats
from ddp_sentinel.core.step import Phase, Skip, StepState

pytestmark = pytest.mark.pure


def stats(**own):
    return ReducedStats(StepStats(**own), StepStats(**own))


def overflow(step, scale):
    step.check(overflowed := stats(norm=math.inf, scale=scale))
    step.inspect(overflowed, policy.Inspection(bad_gradients=True), policy.BACKOFF if scale else "non_finite")


EVENTS = {
    "backward": lambda step: (step.start_backward(), step.end_backward()),
    "check": lambda step: step.check(stats(norm=1)),
    "overflow": lambda step: overflow(step, 0),
    "backoff": lambda step: overflow(step, 256),
    "observe": lambda step: step.decide("spike", None),
    "skip": lambda step: step.decide("non_finite", Skip(leads=True)),
}


def after(events):
    step = StepState()
    for event in events.split():
        EVENTS[event](step)
    return step


@pytest.mark.parametrize(
    ("events", "phase", "skipped"),
    [
        ("", Phase.OPEN, False),
        ("backward backward", Phase.OPEN, False),
        ("backward check", Phase.CHECKED, False),
        ("backward check observe", Phase.CHECKED, False),
        ("backward overflow observe", Phase.CHECKED, False),
        ("backward backoff", Phase.CHECKED, True),
        ("backward overflow skip", Phase.SKIPPING, True),
        ("backward skip", Phase.SKIPPING, True),
        ("backward overflow skip backward check", Phase.SKIPPING, True),
        ("backward overflow skip backward check observe", Phase.SKIPPING, True),
    ],
)
def test_phases(events, phase, skipped):
    step = after(events)
    assert (step.phase, step.backwards) == (phase, events.count("backward"))
    assert step.close() == skipped and step.phase is Phase.CLOSED


@pytest.mark.parametrize("event", [EVENTS["check"], EVENTS["skip"], StepState.close])
def test_a_closed_step_stays_closed(event):
    (step := StepState()).close()
    with pytest.raises(RuntimeError, match="closed"):
        event(step)


def test_a_skip_is_fresh_until_the_next_backward():
    assert after("backward skip").skip_is_fresh and not after("backward skip backward").skip_is_fresh


def test_the_stats_of_the_first_bad_backward_are_kept():
    assert after("overflow check").norm == math.inf and after("check overflow").norm == math.inf


def test_only_an_overflow_under_a_scaler_counts_as_one():
    assert after("backoff").overflowed and not after("overflow").overflowed


@pytest.mark.parametrize(
    ("so_far", "lasting", "finding", "is_news"),
    [
        (None, None, None, False),
        (None, None, "spike", True),
        ("spike", None, "non_finite", True),
        ("non_finite", None, "non_finite", False),
        ("non_finite", None, "spike", False),
        (None, policy.STATE, policy.STATE, False),
        (None, "scale_collapse", policy.STATE, True),
    ],
)
def test_what_is_news(so_far, lasting, finding, is_news):
    inspection = policy.Inspection(
        severity_so_far=policy.severity(so_far), reported_as_lasting=policy.severity(lasting)
    )
    assert StepState().inspect(stats(), inspection, finding) == is_news


@pytest.mark.parametrize(
    ("events", "kept", "norm", "abandoned"),
    [
        ("backward", 0, 1, False),
        ("check", 1, 1, False),
        ("check", 0, 1, True),
        ("check", SAME_DATA, math.inf, True),
        ("overflow skip", 0, math.inf, True),
        ("overflow skip", SAME_DATA, 1, True),
        ("overflow skip", SAME_DATA, math.inf, False),
        ("overflow skip overflow overflow overflow", SAME_DATA, math.inf, True),
        ("overflow skip overflow overflow overflow", SECOND_PASS, math.inf, False),
        ("check observe", SECOND_PASS, 1, False),
    ],
)
def test_when_cleared_gradients_end_a_step(events, kept, norm, abandoned):
    assert after(events).is_abandoned(StepStats(norm=norm, gradients_kept=kept)) == abandoned
