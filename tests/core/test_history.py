"""The baseline that tells a spike from a noisy gradient."""

import random
import statistics

import pytest

from ddp_sentinel.config import Options
from ddp_sentinel.core.history import Baseline

pytestmark = pytest.mark.pure


def spikes_in(norms):
    baseline, found = Baseline(), []
    for step, norm in enumerate(norms):
        if 0 < baseline.limit(1000, norms[0]) <= norm:
            found.append(step)
        baseline.add(norm)
    return found


def test_warm_up_a_rate_change_and_heavy_tails_are_no_spikes():
    draw = random.Random(0)
    assert spikes_in([1e-6 * 4**step for step in range(10)] + [0.3] * 200) == []
    assert spikes_in([0.2] * 200 + [20.0] * 200) == []
    assert spikes_in([draw.lognormvariate(0, 1.5) for _ in range(20_000)]) == []
    assert spikes_in([0.2] * 50 + [1e18, 0.2, 250.0] + [0.2] * 5) == [50, 52]


@pytest.mark.parametrize(
    ("first", "later", "quiet", "spike"), [(0.4, 1e-8, 30, 50), (1e4, 1.0, 900, 1100), (1e-6, 1e-6, 9e-4, 2e-3)]
)
def test_a_run_that_has_converged_may_have_an_ordinary_gradient_again(first, later, quiet, spike):
    assert [spikes_in([first, *[later] * 200, last]) for last in (quiet, spike)] == [[], [201]]


@pytest.mark.parametrize("steps", [3, 20])
def test_a_huge_factor_gives_a_limit_that_no_norm_reaches(steps):
    assert Baseline([2.0] * steps).limit(1e308) == float("inf")
    assert Baseline([0.0] * steps).limit(1e308) == 0


def test_the_limits_by_sigma_are_those_of_the_sample_deviation_over_the_window():
    values = [1 + (step * 7 % 11) / 10 for step in range(300)]
    baseline = Baseline()
    for value in values:
        baseline.add(value, 2 * value)
    limit = statistics.mean(values[-128:]) + 6 * statistics.stdev(values[-128:])
    assert baseline.limits(Options(spike_sigma=6), 1) == pytest.approx((limit, 2 * limit))
    assert baseline.limits(Options(), 1)[1] == 0 and baseline.limits(Options(spike_sigma=6, spikes="off"), 1) == (0, 0)


def test_no_spike_by_sigma_in_a_short_a_constant_or_a_negative_series():
    assert not Baseline([1.0] * 31, [1.0] * 31).is_spike(50, 50, 6)
    assert not Baseline([1.0] * 99, [1.0] * 99).is_spike(1.001, 1.001, 6)
    assert not Baseline([1.0] * 99, [-1.0] * 99).is_spike(1, 50, 6)
    assert Baseline([1.0] * 99, [1.0] * 99).is_spike(1, 1.1, 6)
