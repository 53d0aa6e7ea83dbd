"""The run-up, and the turns that are and are not found in it."""

import itertools
import json
import math
import random

import pytest

from ddp_sentinel.core import blame, run_up
from ddp_sentinel.core.divergence import find_turn, has_recovered
from ddp_sentinel.core.divergence_words import describe
from ddp_sentinel.core.layers import group_by_layer
from ddp_sentinel.core.records import RankReport
from ddp_sentinel.core.run_up import LayerSample, Point, RunUp
from ddp_sentinel.core.unrest import find_unrest
from ddp_sentinel.core.verdict import Divergence

pytestmark = pytest.mark.pure

INF = math.inf


def noisy(values, spread=0.1, seed=0):
    noise = random.Random(seed)
    return [value * noise.lognormvariate(0, spread) for value in values]


def falling(steps=60, start=4.0, end=1.0):
    return [end + (start - end) * 0.9**step for step in range(steps)]


def growing(steps, factor=3.0, start=1.0):
    return [start * factor**step for step in range(1, steps + 1)]


def run(losses, norms=None, rates=None, weights=(), events=(), update=0.0, embed=True):
    """`weights` maps a step to the size of the layer `mlp`, beside one that stays. `update` is a share of that."""
    made = RunUp()
    for step, kind in events:
        made.add_event(step, kind)
    for step, loss in enumerate(losses):
        made.add(Point(step, loss, norms[step] if norms else abs(loss), rates[step] if rates else 0.01))
    for step, size in dict(weights or {0: 0.2}).items():
        others = {"embed": [0.2, 0, 1]} if embed else {}
        made.add_sample(LayerSample(step, others | {"mlp": [size, size * update, 1]}))
    return made


def failing(made, loss=INF):
    return Point(made.points[-1].step + 1, loss, loss)


def first_warning(made):
    for count, point in enumerate(made.points, 1):
        samples = [sample for sample in made.samples if sample.step <= point.step]
        if find_turn(RunUp(made.points[:count], samples, made.events)):
            return point.step
    return None


_swing = random.Random(1)
DRIFTING = falling(64, 2.8, 1.7) + growing(50, 1.004, 1.7), [0.3] * 64 + growing(50, 1.05, 0.3)
OUTGROWN = {0: 0.02, 35: 0.7, 94: 1.3}
HEALTHY = {
    "noisy and converging": run(noisy(falling(200), 0.5)),
    "heavy tails": run(noisy(falling(200), 2.0), noisy([1.0] * 200, 2.0, seed=1)),
    "converged to nothing, and bouncing": run(noisy(falling(200, 2, 1e-7), 3.0)),
    "a warm-up": run(noisy(falling(100)), rates=[step / 100 for step in range(100)]),
    "a restart of the schedule": run(falling() + falling(40, 2.5), rates=[1e-5] * 60 + [1e-2] * 40),
    "a loss around zero": run([_swing.gauss(0, 2) for _ in range(200)], noisy([3.0] * 200, 1.0)),
    "a loss that falls far under zero": run([1 - step**1.5 for step in range(200)], growing(200, 1.03)),
    "a penalty that grows from nothing": run(growing(60, 1.4, 1e-9), noisy([0.5] * 60)),
    "harder data": run(noisy(falling() + falling(60, 500, 200))),
    "harder data, and weights that adapt": run(falling() + falling(60, 500, 20), weights={0: 0.2, 61: 0.2, 90: 1.5}),
    "a mix that shifts over 60 steps": run(noisy(falling() + [5.0 * step for step in range(1, 60)])),
    "one huge sample": run([*falling(), 1e12, *falling(20, 1)]),
    "two huge samples in a row": run([*falling(), 1e6, 1e12, *falling(20, 1)]),
    "gradients that grow from a zero init": run(falling(), [min(5, 1e-9 * 4**step) for step in range(60)]),
    "a drift under small updates": run(*DRIFTING, weights=OUTGROWN, update=0.002),
    "a drift with weights that stay": run(*DRIFTING, weights={0: 0.2, 35: 0.3}, update=0.1),
    "huge updates on a plateau": run(noisy(falling(150, 2.8, 1.7)), noisy([0.3] * 150), weights=OUTGROWN, update=0.1),
    "huge updates that converge and bounce": run(falling(90, 9, 0) + [0.3] * 30, weights=OUTGROWN, update=0.1),
    "a second stage, on harder data": run(
        falling() + falling(60, 900, 400), events=[(60, run_up.WEIGHTS_LOADED)], rates=[1e-4] * 60 + [1e-2] * 60
    ),
    "a load that changes nothing": run(noisy(falling(100)), events=[(60, run_up.WEIGHTS_LOADED)]),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_never_warned_of(name):
    assert first_warning(HEALTHY[name]) is None


@pytest.mark.parametrize("loss", [INF, 1e9])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_bad_sample_at_the_end_of_a_healthy_run_is_no_divergence(name, loss):
    assert find_turn(HEALTHY[name], failing(HEALTHY[name], loss), witnessed=True) is None


@pytest.mark.parametrize("steps", range(5))
def test_a_bad_sample_in_the_first_steps_is_no_divergence(steps):
    made = run(falling(steps), weights={step: 0.02 * step for step in range(steps + 1)})
    assert find_turn(made, Point(steps, INF, INF), witnessed=True) is None


RAISED = [1e-3] * 59 + [0.5] * 20
WARNED = {
    "steady growth": (run(falling() + growing(12)), 59, 66),
    "slow growth in noise": (run(noisy(falling() + growing(100, 1.1))), 59, 125),
    "from the first step": (run([3.0, 40, 2e4], weights={0: 0.2, 1: 2, 2: 90}), 0, 2),
    "a plateau after a raised rate": (run(falling() + [900.0] * 9, rates=RAISED), 59, 61),
    "a plateau after a load": (run(falling() + [900.0] * 9, events=[(59, run_up.OPTIMIZER_LOADED)]), 59, 61),
    "a plateau after the weights jumped": (run(falling() + [50.0] * 9, weights={40: 0.2, 61: 3}), 59, 61),
    "a bounded loss": (
        run(falling(60, 11, 2.5) + [3.2 + step / 9 for step in range(40)], [0.3] * 60 + growing(40, 1.3, 0.3)),
        59,
        90,
    ),
    "a drift under huge updates": (run(*DRIFTING, weights=OUTGROWN, update=0.1), 63, 100),
    "a negative loss": (run([-1.0] * 60 + [-loss for loss in growing(14)]), 59, 70),
}


@pytest.mark.parametrize("name", WARNED)
def test_a_run_that_turns_is_warned_of_in_time(name):
    made, last_good, latest = WARNED[name]
    assert last_good < first_warning(made) <= latest
    assert find_turn(made, failing(made)).step == pytest.approx(last_good, abs=6 * ("noise" in name))


@pytest.mark.parametrize(
    ("made", "loss", "last_good"),
    [
        (run([2.0], weights={0: 0.05, 1: 3}), INF, 0),
        (run([2.0, 300], weights={0: 0.2, 1: 0.3, 2: 0.5}), INF, 0),
        (run(falling(), weights={30: 0.2, 60: 1e30}), INF, 59),
        (run(falling(), rates=RAISED, weights={30: 0.2, 60: 1}), INF, 59),
        (run(falling(), rates=RAISED), 5e3, 59),
        (run(falling(), events=[(60, run_up.WEIGHTS_LOADED)]), 5e3, 59),
        (run(falling(), weights={30: 0.2, 60: 0.3}, update=0.8, embed=False), INF, 59),
    ],
    ids=["first update", "two steps", "overflow", "rate and weights", "rate and loss", "load and loss", "one update"],
)
def test_a_jump_shows_only_in_the_step_that_fails(made, loss, last_good):
    assert first_warning(made) is None
    assert find_turn(made, failing(made, loss), witnessed=True).step == last_good


@pytest.mark.parametrize(
    ("norm", "size", "witnessed", "diverged"),
    [(18, 0.5, True, True), (18, 0.5, False, False), (18, 0.2, True, False), (2, 0.5, True, False)],
)
def test_a_run_that_takes_off_within_two_steps(norm, size, witnessed, diverged):
    made = run([*falling(), 6], [1.0] * 60 + [norm], weights={35: 0.2, 61: size})
    assert bool(find_turn(made, failing(made, 500), witnessed=witnessed)) is diverged


@pytest.mark.parametrize(
    "others", [{}, {"mlp": [0.2, 0, 1], "embed": [0.2, 0, 1]}], ids=["alone", "beside layers that are now NaN"]
)
def test_the_first_update_of_a_layer_that_starts_at_zero_is_no_divergence(others):
    made = run([2.0])
    made.samples = [LayerSample(0, others | {"head": [0, 0, 1]}), LayerSample(1, {"head": [0.02, 0.02, 1]})]
    assert find_turn(made, failing(made), witnessed=True) is None


def test_one_layer_that_an_update_throws_about_is_no_divergence():
    made = run(falling(), weights={30: 0.2, 60: 0.3}, update=0.8)
    assert find_turn(made, failing(made), witnessed=True) is None


@pytest.mark.parametrize(("size", "diverged"), [(3.0, True), (0.25, False)])
def test_a_short_high_plateau_before_a_failure_needs_grown_weights(size, diverged):
    made = run([*falling(), 14.0, 13.0, 14.0], weights={30: 0.2, 63: size})
    assert bool(find_turn(made, failing(made))) is diverged


@pytest.mark.parametrize(("update", "diverged"), [(0.1, True), (0.002, False)])
def test_a_run_that_has_unlearned_everything_under_huge_updates(update, diverged):
    made = run(falling(64, 2.8, 1.7) + [3.0] * 40, [0.3] * 104, weights={0: 0.02, 35: 0.7}, update=update)
    assert first_warning(made) is None and bool(find_turn(made, failing(made))) is diverged


@pytest.mark.parametrize(("lead_in", "event", "last_good"), [([], run_up.SPIKE, 60), ([4, 20], "", 59)])
def test_a_spike_is_a_cause_only_if_it_came_from_nowhere(lead_in, event, last_good):
    made = run([*falling(), *lead_in, *growing(4, 100, 50)], events=[(60 + len(lead_in), run_up.SPIKE)])
    assert (find_turn(made).event, find_turn(made).step) == (event, last_good)


def test_any_numbers_give_an_answer():
    pick, sizes = random.Random(0), [0.0, 1e-300, 1e-9, 1.0, 1.0, 50.0, 1e9, 1e300]
    for _ in range(3000):
        steps = range(pick.randrange(1, 9))
        losses, norms = [pick.choice(sizes) * pick.choice([1, 1, -1]) for _ in steps], pick.choices(sizes, k=len(steps))
        kinds = [run_up.SPIKE, run_up.WEIGHTS_LOADED, run_up.OPTIMIZER_LOADED, run_up.SCALE_DROPPED]
        weights, events = {s: pick.choice(sizes) for s in steps}, [(pick.randrange(9), pick.choice(kinds))]
        made = run(losses, norms, pick.choices(sizes, k=len(steps)), weights, events)
        now = failing(made, pick.choice([INF, *sizes]))
        for turn in filter(None, (find_turn(made), find_turn(made, now, witnessed=True))):
            assert turn.step < now.step and "-inf" not in (reason := describe(turn, made, now).reason)
            assert "inf-fold" not in reason and "nan" not in reason


def test_a_rank_alone_cannot_tell_a_bad_sample_from_a_bad_load():
    made = run(falling(), events=[(60, run_up.WEIGHTS_LOADED)])
    assert find_turn(made, failing(made, 5e3)) is None


@pytest.mark.parametrize(("votes", "agreed"), [("y", True), ("yn", False), ("nyy", True), ("yynn", False)])
def test_most_ranks_must_agree(votes, agreed):
    reports = [RankReport(n, divergence=Divergence(str(n), "") if v == "y" else None) for n, v in enumerate(votes)]
    assert blame.divergence(reports) == (Divergence(str(votes.index("y")), "") if agreed else None)


def test_the_words():
    rates = [0.35 * (step + 1) / 42 for step in range(47)]
    made = run([1.0] * 42 + [3, 20, 100, 900, 4000], rates=rates, weights={30: 0.2, 44: 0.5})
    assert describe(find_turn(made), made, failing(made)) == (
        "the loss has grown 4,000-fold since step 41, when the learning rate passed 0.35; mlp grew first",
        "lower the learning rate or lengthen the warm-up, and resume from before step 41, the last good one",
    )
    made = WARNED["a plateau after a load"][0]
    assert describe(find_turn(made), made, failing(made), job_offset=5000).reason == (
        "the loss has grown 890-fold since step 59 (the job's 5059), after the optimizer's state was loaded, "
        "at a learning rate of 0.01"
    )


@pytest.mark.parametrize(("loss", "weights", "recovered"), [(1.0, 0.3, True), (90, 0.3, False), (1.0, 50, True)])
def test_recovery(loss, weights, recovered):
    turn = find_turn(run(falling() + growing(8)))
    later = run(falling() + growing(8) + [loss] * 8, weights={0: 0.2, 70: weights})
    assert has_recovered(turn, later) is recovered


@pytest.mark.parametrize(("steps", "weights", "recovered"), [(100, 0.3, True), (30, 0.3, False), (100, 50, False)])
def test_a_run_that_settles_at_a_new_level(steps, weights, recovered):
    turn = find_turn(run(falling() + growing(8)))
    later = run(falling() + growing(8) + [90.0] * steps, weights={0: 0.2, 70: weights})
    assert has_recovered(turn, later) is recovered


def test_a_dead_network_has_not_recovered():
    turn = find_turn(run([2.0] * 9 + growing(8, start=2)))
    assert not has_recovered(turn, run([2.0] * 9 + growing(8) + [2.0] * 8, weights={0: 0.2, 20: 1e9}))


def test_a_long_run_stays_small_spans_all_of_it_and_survives_json():
    made = RunUp()
    for step in range(20_000):
        made.add(Point(step, 1.0, 1.0, 0.1 if step % 100 else 1.0))
        if not step % 50:
            made.add_sample(LayerSample(step, {"a": [1.0, 1.0, 1.0]}))
    assert len(made.points) <= 256 and len(made.samples) <= 32 and len(made.events) == 32
    for rows, widest in ((made.points, 2000), (made.samples, 4000)):
        steps = [row.step for row in rows]
        assert steps[0] == 0 and max(b - a for a, b in itertools.pairwise(steps)) < widest
    assert RunUp.from_state(json.loads(json.dumps(made.state(), allow_nan=False))) == made


def test_a_count_that_is_set_back_drops_what_followed():
    made = run(falling() + growing(8), weights={0: 0.2, 66: 9}, events=[(64, run_up.SPIKE)])
    made.add(Point(50, 1.0, 1.0, 0.01))
    assert ([point.step for point in made.points], len(made.samples), made.events) == (list(range(51)), 1, [])


def test_a_deep_model_is_grouped_by_block():
    names = [f"blocks.{n}.{part}.weight" for n in range(24) for part in ("attention", "mlp")]
    assert list(group_by_layer(names)) == [f"blocks.{n}" for n in range(24)]
    assert list(group_by_layer(names[:2])) == ["blocks.0.attention", "blocks.0.mlp"]


RELAPSE = [*falling(), *(1 + step / 10 for step in range(25))]


@pytest.mark.parametrize(
    ("made", "says"),
    [
        (run(RELAPSE, weights={0: 0.2, 85: 0.5}), "grown 2.5-fold since step 0"),
        (run([loss - 5 for loss in RELAPSE], weights={0: 0.2, 85: 0.5}), "grown 2.5-fold since step 0"),
        (run([1.0] * 18, weights={0: 0.2, 17: 0.4, 18: 0.5}), "grown 2.5-fold since step 0"),
        (run(falling(95, end=0.0), weights={0: 0.2, 35: 0.25, 95: 0.75}), "grown 3.0-fold since step 35"),
        (run(falling(), rates=[0.01] * 52 + [1.0] * 8), "raised to 1 only at step 52"),
    ],
    ids=["relapse", "negative loss", "nothing learned", "data fitted", "new rate"],
)
def test_an_unsettled_run_up(made, says):
    assert says in find_unrest(made, len(made.points))


@pytest.mark.parametrize(
    "made",
    [
        run([]),
        run(noisy(falling(), 0.3), weights={0: 0.2, 60: 2.0}),
        run([1.0] * 10, weights={0: 0.2, 10: 2.0}),
        run([1.0] * 200, weights={0: 0.2, 100: 1.5, 200: 2.0}),
        run(RELAPSE, weights={0: 0.2, 85: 0.22}),
        run(falling(), rates=[0.01] * 30 + [1.0] * 30),
        run(falling(), rates=[1.0] * 20 + [0.01] * 32 + [1.0] * 8),
        run(falling(10), rates=[1e-9, *(step / 100 for step in range(1, 10))]),
        run(falling(), rates=[0.0] * 60),
    ],
    ids=["no step", "learning", "start", "slowed", "harder data", "rate borne", "restart", "warm-up", "rate not known"],
)
def test_an_ordinary_run_up(made):
    assert find_unrest(made, len(made.points)) is None
