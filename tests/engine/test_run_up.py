"""Runs that diverge, resume or repeat a fault, on real ranks."""

import copy
import json

import pytest
import torch
from torch import nn

import ddp_sentinel
from benchmarks.divergence import runner
from benchmarks.divergence.runs import Run
from tests.support.faults import TRIGGER, gap
from tests.support.jobs import NAN, ROWS, WRAPPERS, Job, indices, rank, regress, watch
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks

WARNING = "the run is diverging"


def linear():
    return nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 3))


def steered(act, make=lambda parameters: torch.optim.SGD(parameters, 0.01), **job):
    """`act(model, optimizer, step)` runs before each step."""
    made = []

    def optimizer(parameters):
        made.append(make(parameters))
        return made[-1]

    return Job(optimizer=optimizer, between_steps=lambda model, step: act(model, made[-1], step), **job)


def warm_up(wrapper, steps=90):
    def set_rate(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 0.02 * (step + 1)

    return steered(set_rate, wrapper=wrapper, model=linear, steps=steps, options={"max_skips": 2})


def culprits(result):
    return [culprit for incident in [*result.incidents, result.halted] if incident for culprit in incident.culprits]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_rate_that_is_too_high(wrapper):
    results = watch(2, warm_up, wrapper)
    for result in results:
        assert {(c.verdict, len(c.samples)) for c in culprits(result)} == {("divergence", 0)}
        assert result.halted.to_dict()["culprits"] == results[0].halted.to_dict()["culprits"]
    culprit, run_up = results[0].halted.culprits[0], results[0].halted.history["run_up"]
    assert f"since step {run_up['last_good']}, " in culprit.reason and "the learning rate passed" in culprit.reason
    assert culprit.reason.endswith("grew first") and "lower the learning rate" in culprit.advice
    assert run_up["rate"][:2] == [0.02, 0.04] and all(any(row) for row in run_up["layers"]["1"].values())
    assert results.log.count("verdict  divergence: the loss") <= 4 and "times since step" in results.log


def slow_growth():
    gauge = []

    def watch_gauge(model, optimizer, step):
        from ddp_sentinel.node.counters import current

        gauge.append(current.diverging)
        if step == 30:  # A new process would do the same.
            sentinel = ddp_sentinel.of(model)
            state = json.loads(json.dumps(sentinel.state_dict(), allow_nan=False))
            sentinel.load_state_dict({"format": 1, "step": 0, "skips_in_a_row": 0, "baseline": []})
            assert not current.diverging
            with pytest.raises(ddp_sentinel.SentinelError):
                sentinel.load_state_dict(state | {"run_up": state["run_up"] | {"points": [[1, NAN, 1, 1, 1]]}})
            sentinel.load_state_dict(state)
            assert sentinel.state_dict() == state

    def loss(model, batch):
        step = len(gauge)
        return regress(model, batch) * (2 ** (step - 20) if 20 < step < 34 else 1)

    job = steered(watch_gauge, lambda p: torch.optim.SGD(p, 1e-9), loss=loss, steps=50, options={"spikes": "off"})
    return job.run().incidents, gauge


def test_one_warning_and_a_gauge_that_survives_a_resume_and_falls_on_recovery():
    results = run_ranks(2, slow_growth)
    assert results.log.count(WARNING) == 1
    for incidents, gauge in results:
        assert not incidents and not any(gauge[:22]) and all(gauge[30:40]) and not gauge[-1]


def first_update():
    job = Job(model=linear, optimizer=lambda p: torch.optim.Adam(p, 5.0), options={"max_skips": 1})
    job.loss = lambda model, batch: model(batch[0]).abs().exp().mean()
    return job


@pytest.mark.parametrize("world", [1, 2])
def test_a_first_update_that_wrecks_the_weights(world):
    result = watch(world, first_update)[0]
    assert {c.verdict for c in culprits(result)} == {"divergence"} and "since step 0" in culprits(result)[0].reason


def spoiled_moments():
    def load(model, optimizer, step):
        if step == 12:
            state = copy.deepcopy(optimizer.state_dict())
            for moments in state["state"].values():
                moments["exp_avg"] *= 1e4
            optimizer.load_state_dict(state)

    return steered(load, lambda p: torch.optim.Adam(p, 0.01), model=linear, steps=16)


def test_a_load_is_named_as_the_cause():
    result = watch(2, spoiled_moments)[0]
    assert {c.verdict for c in culprits(result)} == {"divergence"}
    assert "since step 12, after the optimizer's state was loaded" in culprits(result)[0].reason


def bad_shard():
    plant = {(1, step * ROWS): 30.0 * 4 ** (step - 12) for step in range(12, 20)}
    return Job(model=linear, optimizer=lambda p: torch.optim.Adam(p, 1e-3), plant=plant, steps=24)


def test_ever_worse_data_on_one_rank_is_no_divergence():
    results = watch(2, bad_shard)
    assert WARNING not in results.log and {(c.rank, c.verdict) for c in culprits(results[0])} == {(1, "data")}


def outlier_after_a_raise(raised_at, value):
    def set_rate(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 1e-2 if step >= raised_at else 1e-4

    return steered(set_rate, model=linear, plant={(1, 40 * ROWS): value}, steps=42, options={"spikes": "skip"})


@pytest.mark.parametrize(
    ("raised_at", "value", "verdict", "samples"), [(34, 1e4, "unknown", 0), (18, 1e4, "data", 1), (34, NAN, "data", 1)]
)
def test_an_unsettled_run_blames_only_a_sample_that_holds_a_bad_value(raised_at, value, verdict, samples):
    (culprit,) = culprits(watch(2, outlier_after_a_raise, raised_at, value)[0])
    assert (culprit.rank, culprit.verdict, len(culprit.samples)) == (1, verdict, samples)
    assert ("may be diverging" in culprit.reason) == (verdict == "unknown")


@pytest.mark.parametrize(
    ("run", "seed"),
    [
        (Run("convnet", "SGD", 9.0, "slow warm-up"), 7),
        (Run("vae", "SGD", 0.5, "warm-up"), 8),
        (Run("convnet", "AdamW", 15.0, "warm-up", fp16=True), 9),
    ],
    ids=["data fitted", "nothing learned", "fp16"],
)
def test_a_run_that_fails_before_it_has_turned_blames_no_sample(run, seed):
    outcome = run_ranks(2, runner.watch, run, seed)[0]
    assert outcome.incidents and not outcome.blames_a_sample, outcome.said


def outliers(ranks, rows):
    return Job(model=linear, plant={(r, 14 * ROWS + row): 1e3 for r in ranks for row in range(rows)}, steps=15)


@pytest.mark.parametrize(("ranks", "rows", "blamed"), [((0, 1), 2, [0, 0]), ((0, 1), 1, [1, 1]), ((1,), 2, [2])])
def test_a_spike_from_many_samples_on_every_rank_blames_none(ranks, rows, blamed):
    found = culprits(watch(2, outliers, ranks, rows)[0])
    assert [(c.verdict, len(c.samples)) for c in found] == [("data" if n else "unknown", n) for n in blamed]


def bad_sample_in_a_diverging_run():
    steps = []

    def loss(model, batch):
        steps.append(0)
        return regress(model, batch) * 3 ** max(len(steps) - 20, 0) + (model(batch[0] / gap(batch[0])) * 0).sum()

    job = Job(optimizer=lambda p: torch.optim.SGD(p, 1e-9), loss=loss, steps=30, options={"spikes": "off"})
    job.plant = {(1, 28 * ROWS): TRIGGER}
    return job


def test_a_fault_that_no_weight_went_into_is_the_samples_also_in_a_diverging_run():
    results = watch(2, bad_sample_in_a_diverging_run)
    (culprit,) = culprits(results[0])
    assert WARNING in results.log and (culprit.verdict, indices(culprit)) == ("data", [28 * ROWS])


def resumed(counted_by):
    schedulers = []

    def resume(model, optimizer, step):
        if counted_by == "optimizer" and not step:
            for p in model.parameters():
                optimizer.state[p] = {"step": torch.tensor(700.0), "exp_avg": p.data * 0, "exp_avg_sq": p.data * 0}
        elif counted_by != "optimizer" and not step:
            schedulers.append(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1))
            schedulers[0].last_epoch = 700 * (counted_by == "scheduler")
        for _ in range(0 if not step or not schedulers else 1 if counted_by == "scheduler" else 4):
            schedulers[0].step()

    kind = torch.optim.Adam if counted_by == "optimizer" else torch.optim.SGD
    return steered(resume, lambda p: kind(p, 1e-3), plant={(0, 3 * ROWS): NAN, (0, 5 * ROWS): NAN})


@pytest.mark.parametrize(
    ("counted_by", "steps"), [("optimizer", [703, 705]), ("scheduler", [703, 705]), ("fast scheduler", [None, None])]
)
def test_the_jobs_own_step_is_shown_after_a_resume(counted_by, steps):
    results = watch(1, resumed, counted_by)
    assert [incident.job_step for incident in results[0].incidents] == steps
    assert ("step 3 (the job's 703) skipped" in results.log) == bool(steps[0])


def root_of_zero():
    def loss(model, batch):
        return (model(batch[0]) * 0).sqrt().sum() + rank()

    return Job(loss=loss, steps=16, options={"max_skips": 99, "capsules": "off"})


def test_a_repeat_that_is_not_replayed_keeps_its_verdict_and_is_only_counted():
    results = watch(2, root_of_zero)
    found = culprits(results[0])
    assert len(results[0].incidents) == 16 and len({(c.verdict, c.origin.line) for c in found}) == 1
    assert found[0].verdict == "numerics" and "the same values as step 0, and was not replayed" in found[-1].reason
    assert results.log.count("details") == 1 and "the same fault, 16 times since step 0" in results.log


def root_of_zero_then_another_fault():
    steps = []

    def loss(model, batch):
        steps.append(0)
        output = model(batch[0])
        return (
            (output * 0).sqrt().sum()
            if len(steps) <= 12
            else (output * 0).pow(0.5).sum()
            if len(steps) == 20
            else output.sum()
        )

    return Job(loss=loss, steps=20, options={"max_skips": 99, "capsules": "off"})


def test_after_a_pause_a_likeness_passes_on_no_verdict():
    *_, repeat, other = culprits(watch(1, root_of_zero_then_another_fault)[0])
    assert (repeat.verdict, other.verdict, other.origin) == ("numerics", "unknown", None)
