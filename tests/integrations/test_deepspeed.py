"""Real DeepSpeed, driven directly: every ZeRO stage in every dtype, with accumulation."""

import itertools
import linecache

import pytest
import torch

import ddp_sentinel
from ddp_sentinel.errors import UnsupportedModel
from tests.support.deepspeed_jobs import (
    BAD_MICRO_BATCH,
    BAD_RANK,
    BAD_STEP,
    DTYPES,
    DeepSpeedJob,
    Runs,
    import_deepspeed,
)
from tests.support.jobs import NAN, rank
from tests.support.proof import without_proof

pytestmark = [pytest.mark.frameworks, pytest.mark.ranks, pytest.mark.timeout(900)]


def save_and_load(engine, step):
    if step == BAD_STEP - 1:
        engine.save_checkpoint("checkpoint")
        engine.load_checkpoint("checkpoint")


STAGES = range(4)
FEW_SKIPS = {"max_skips": 3, "diagnose": "on_halt"}
SETUPS = {f"zero{s}-{dtype}": {"stage": s, "dtype": dtype} for s, dtype in itertools.product(STAGES, DTYPES)} | {
    "fp32-sums": {"stage": 1, "dtype": "bf16", "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "static-scale": {"stage": 2, "dtype": "fp16", "config": {"fp16": {"loss_scale": 128}}},
    "overlap": {"stage": 2, "config": {"zero_optimization": {"overlap_comm": True}}},
    "own-backward": {"stage": 3, "dtype": "fp16", "calls_backward_itself": True},
    "no-accumulation": {"stage": 2, "accumulate": 1},
    "teacher": {"stage": 3, "has_teacher": True},
    "timed-and-saved": {"stage": 3, "config": {"wall_clock_breakdown": True}, "between_steps": save_and_load},
    "offload": {
        "stage": 3,
        "config": {
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
        },
    },
}
ENDLESS = [(0, "fp32"), (0, "fp16"), (1, "bf16"), (2, "fp16"), (3, "fp32"), (3, "fp16")]
BACKING_OFF = {"stage": 2, "dtype": "fp16", "steps": 10, "config": {"fp16": {"initial_scale_power": 19}}}


def spoil_a_weight(engine, step):
    if step == BAD_STEP and rank() == BAD_RANK:
        weight = engine.module.first.weight
        getattr(weight, "ds_tensor", weight).data.view(-1)[0] = NAN


def spoil_a_moment(engine, step):
    if step == 1 and rank() == BAD_RANK:
        next(iter(engine.basic_optimizer.state.values()))["exp_avg_sq"][0] = torch.inf


def overflow_in_the_sum(engine, step):
    """Each micro-batch's gradient fits fp16, and their sum does not."""
    if step == BAD_STEP:
        engine.module.gain.register_hook(lambda gradient: torch.full_like(gradient, 60000))


def flip_a_weight(engine, step):
    if step == 1 and rank() == BAD_RANK:
        engine.module.first.weight.data[0, 0].neg_()


ROLLED_BACK = [(0, "fp32"), (0, "fp16"), (1, "bf16"), (2, "fp32"), (2, "fp16")]


def spoil_the_master_weights(engine, step):
    if step == 3 and rank() == BAD_RANK:
        for weight in (engine.module.first.weight, engine.basic_optimizer.param_groups[0]["params"][0]):
            weight.data.view(-1)[0] = NAN


class PipelineEngine:
    def run(self):
        deepspeed = import_deepspeed()
        model = deepspeed.PipelineModule([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], num_stages=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 2})[0]
        with pytest.raises(UnsupportedModel) as refusal:
            ddp_sentinel.wrap(engine)
        return refusal.value.args


@pytest.fixture(scope="module")
def runs():
    wanted = {}
    for name, setup in SETUPS.items():
        wanted[name, "healthy"], wanted[name, "bare"] = (DeepSpeedJob(**setup), True), (DeepSpeedJob(**setup), False)
        wanted[name, "without"] = DeepSpeedJob(**setup), False, BAD_STEP
        wanted[name, "slope"] = DeepSpeedJob(**setup, fault="slope"), True
    for stage in STAGES:
        for fault in ("input", "loss"):
            wanted[stage, fault] = DeepSpeedJob(stage, fault=fault), True
        wanted[stage, "undiagnosed"] = DeepSpeedJob(stage, fault="slope", options={"diagnose": "off"}), True
    for stage, dtype in ENDLESS:
        wanted[stage, dtype, "endless"] = DeepSpeedJob(stage, dtype, "endless", steps=20, options=FEW_SKIPS), True
    for stage in (2, 3):
        wanted[stage, "weight"] = DeepSpeedJob(stage, between_steps=spoil_a_weight), True
    wanted["moment"] = DeepSpeedJob(2, between_steps=spoil_a_moment), True
    wanted["backs off"], wanted["backs off, bare"] = (
        (DeepSpeedJob(**BACKING_OFF), watched) for watched in (True, False)
    )
    static = {"fp16": {"loss_scale": 1}}
    wanted["sum"] = (
        DeepSpeedJob(1, "fp16", steps=12, config=static, options=FEW_SKIPS, between_steps=overflow_in_the_sum),
        True,
    )
    spike = {"stage": 2, "steps": 28, "accumulate": 1, "bad_step": 26}
    wanted["spike"] = DeepSpeedJob(**spike, fault="spike", options={"spikes": "skip"}), True
    wanted["spike, without"] = DeepSpeedJob(**spike), False, 26
    wanted["observed"] = DeepSpeedJob(2, fault="input", options={"policy": "observe"}), True
    wanted["pipeline engine"] = (PipelineEngine(),)
    wanted["drift"] = DeepSpeedJob(0, between_steps=flip_a_weight), True
    wanted["drop"] = DeepSpeedJob(2, fault="input", options={"policy": "drop"}), True
    for stage, dtype in ROLLED_BACK:
        job = DeepSpeedJob(stage, dtype, between_steps=spoil_the_master_weights, options={"rollback_every": 3})
        wanted[stage, dtype, "rolled back"] = job, True
        wanted[stage, dtype, "last step only"] = DeepSpeedJob(stage, dtype, first_step=4), False
    for stage, watched in itertools.product(STAGES, (True, False)):
        job = DeepSpeedJob(stage, fault="input", accumulate=1, clears_bad_step=True)
        wanted[stage, "own check", watched] = job, watched
    for dtype in DTYPES:  # These come last, since `enable` stays on.
        wanted[dtype, "enabled"] = DeepSpeedJob(0, dtype, enabled=True), True
    return Runs(wanted)


def ends(ranks):
    return [(result["bits"], result["rate"]) for result in ranks]


def only_incident(ranks):
    assert len({tuple(incident.id for incident in result["incidents"]) for result in ranks}) == 1
    (incident,) = ranks[0]["incidents"]
    return incident


@pytest.mark.parametrize("setup", SETUPS)
def test_a_healthy_run_keeps_its_bits(runs, setup):
    assert ends(runs[setup, "healthy"]) == ends(runs[setup, "bare"]) != ends(runs[setup, "without"])
    assert [(result["incidents"], result["step"]) for result in runs[setup, "healthy"]] == [([], 5)] * 2


@pytest.mark.parametrize("setup", SETUPS)
def test_a_fault_gets_its_rank_micro_batch_sample_and_line_and_leaves_no_trace(runs, setup):
    job, incident = DeepSpeedJob(**SETUPS[setup]), only_incident(runs[setup, "slope"])
    assert (incident.step, incident.kind, incident.action, incident.victims) == (BAD_STEP, "non_finite", "skipped", [0])
    (culprit,) = incident.culprits
    assert (culprit.rank, culprit.micro_batch) == (BAD_RANK, min(BAD_MICRO_BATCH, job.accumulate - 1))
    assert ([sample.index for sample in culprit.samples], culprit.verdict) == ([job.bad_index], "data"), culprit.reason
    assert "has no slope at 0" in linecache.getline(culprit.origin.file, culprit.origin.line)
    assert culprit.parameters == ["gain"] and 0 < culprit.loss < 20
    assert ends(runs[setup, "slope"]) == ends(runs[setup, "without"])
    assert [result["skipped"] for result in runs[setup, "slope"]] == [1, 1]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", ["input", "loss"])
def test_a_bad_value_in_the_data_is_skipped_also_if_deepspeed_sees_no_bad_gradient(runs, stage, fault):
    (culprit,) = only_incident(runs[stage, fault]).culprits
    assert (culprit.rank, culprit.stage, culprit.verdict) == (BAD_RANK, "input", "data")
    assert [sample.index for sample in culprit.samples] == [DeepSpeedJob(stage).bad_index]
    assert ends(runs[stage, fault]) == ends(runs[f"zero{stage}-fp32", "without"])


@pytest.mark.parametrize("stage", STAGES)
def test_the_rank_and_the_micro_batch_need_no_replay(runs, stage):
    (culprit,) = only_incident(runs[stage, "undiagnosed"]).culprits
    assert (culprit.rank, culprit.micro_batch, culprit.verdict) == (BAD_RANK, BAD_MICRO_BATCH, "unknown")
    assert DeepSpeedJob(stage).bad_index in [sample.index for sample in culprit.batch]


@pytest.mark.parametrize(("stage", "dtype"), ENDLESS)
def test_endless_skips_halt_every_rank(runs, stage, dtype):
    for result in runs[stage, dtype, "endless"]:
        assert "max_skips is 3" in result["halted"].halt_reason and result["finite"]
        assert [culprit.rank for culprit in result["halted"].culprits] == [BAD_RANK]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_poisoned_weight_halts_and_is_not_put_down_to_data(runs, stage):
    (culprit,) = runs[stage, "weight"][0]["halted"].culprits
    assert (culprit.rank, culprit.verdict, culprit.parameters) == (BAD_RANK, "state", ["first.weight"])
    assert "no update made them" not in culprit.reason


def test_the_moments_of_the_flat_partitions_are_scanned(runs):
    (culprit,) = runs["moment"][0]["halted"].culprits
    assert (culprit.rank, culprit.stage) == (BAD_RANK, "optimizer") and "exp_avg_sq" in culprit.reason


def test_a_scale_that_backs_off_is_no_incident(runs):
    assert ends(runs["backs off"]) == ends(runs["backs off, bare"])
    for result in runs["backs off"]:
        assert not result["incidents"] and 2 < result["skipped"] < 10 and result["scale"] < 2**19


def test_an_overflow_that_only_the_sum_shows_is_reported_and_limited(runs):
    result = runs["sum"][0]
    assert (result["incidents"][0].step, result["incidents"][0].action) == (BAD_STEP, "skipped")
    assert "max_skips is 3" in result["halted"].halt_reason


def test_a_spike_can_be_skipped(runs):
    incident = only_incident(runs["spike"])
    assert (incident.kind, [culprit.rank for culprit in incident.culprits]) == ("spike", [BAD_RANK])
    assert ends(runs["spike"]) == ends(runs["spike, without"])


def test_under_observe_deepspeed_decides(runs):
    assert only_incident(runs["observed"]).action == "observed"
    assert ends(runs["observed"]) == ends(runs["zero2-fp32", "without"])


def test_drift(runs):
    incident = only_incident(runs["drift"])
    assert (incident.kind, [culprit.parameters for culprit in incident.culprits]) == ("drift", [["first.weight"]] * 2)


def test_drop_skips_and_says_why(runs):
    assert "not built for DeepSpeed" in only_incident(runs["drop"]).skip_reason
    assert ends(runs["drop"]) == ends(runs["zero2-fp32", "without"])


@pytest.mark.parametrize(("stage", "dtype"), ROLLED_BACK)
def test_a_rollback_restores_the_master_weights_too(runs, stage, dtype):
    assert only_incident(runs[stage, dtype, "rolled back"]).restored_step == 0
    for ours, theirs in zip(runs[stage, dtype, "rolled back"], runs[stage, dtype, "last step only"], strict=True):
        assert ours["bits"] == theirs["bits"]


@pytest.mark.parametrize("stage", STAGES)
def test_a_loop_with_its_own_check_keeps_its_bits(runs, stage):
    assert ends(runs[stage, "own check", True]) == ends(runs[stage, "own check", False])


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_optimizer_that_the_engine_steps_while_it_is_built(runs, dtype):
    assert ends(runs[dtype, "enabled"]) == ends(runs[f"zero0-{dtype}", "bare"])


def test_deepspeeds_own_pipeline_is_refused(runs):
    assert runs["pipeline engine"] == [("DeepSpeed's own pipeline engine is not supported",)] * 2


def test_nothing_warns(runs):
    assert "ddp-sentinel: warning" not in without_proof(runs.log)
