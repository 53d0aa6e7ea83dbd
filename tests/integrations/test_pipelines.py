"""torch.distributed.pipelining, with plain, DDP and FSDP2 stages."""

import dataclasses

import pytest

from ddp_sentinel.report import terminal
from tests.support.pipeline_jobs import (
    BAD_INDEX,
    BAD_MICRO_BATCH,
    BAD_STEP,
    STEPS,
    PipelineJob,
    needs_pipelines_on_gloo,
)
from tests.support.proof import without_proof
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.ranks, needs_pipelines_on_gloo]
SETUPS = [
    *[
        (schedule, "plain")
        for schedule in ("GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
    ],
    ("1F1B", "ddp"),
    ("GPipe", "fsdp2"),
    ("Interleaved1F1B", "fsdp2"),
]


def world_of(job):
    return 2 if job.wrapper == "plain" else 4


def run_all(jobs):
    return [job.run(*how) for job, *how in jobs]


def results_of(*jobs):
    ranks = run_ranks(world_of(jobs[0][0]), run_all, jobs)
    assert "warning" not in "".join(line for line in without_proof(ranks.log).splitlines() if "ddp-sentinel:" in line)
    return [list(results) for results in zip(*ranks, strict=True)]


def bits(ranks):
    return [result["bits"] for result in ranks]


def assert_located(ranks, stage, direction, samples):
    assert len({tuple(incident.id for incident in result["incidents"]) for result in ranks}) == 1
    (incident,) = ranks[0]["incidents"]
    (culprit,) = incident.culprits
    guilty = max(rank for rank, result in enumerate(ranks) if stage in result["stages"])
    assert (incident.step, incident.action, incident.world_size) == (BAD_STEP, "skipped", len(ranks))
    assert (culprit.rank, culprit.pipeline_stage, culprit.micro_batch) == (guilty, stage, BAD_MICRO_BATCH)
    assert (culprit.stage, [sample.index for sample in culprit.samples]) == (direction, samples)
    assert incident.victims == [rank for rank in range(len(ranks)) if rank != guilty]
    assert culprit.verdict == "unknown" and "not replayed" in culprit.reason
    assert f"stage {stage}, micro-batch {BAD_MICRO_BATCH}, {direction}" in terminal.block(incident, None)
    if samples:
        assert [sample.index for sample in culprit.batch] == [BAD_INDEX - 1, BAD_INDEX]


@pytest.mark.parametrize(("schedule", "wrapper"), SETUPS)
def test_all_stages_skip_together_and_the_first_bad_pass_is_named(schedule, wrapper):
    job = PipelineJob(schedule, wrapper)
    last = 1 if schedule in ("GPipe", "1F1B") else 3
    faults = [("input", 0), ("target", last), ("forward", last - 1), ("backward", 1), ("backward", 0)]
    faulty = [(dataclasses.replace(job, fault=fault, stage=stage),) for fault, stage in faults]
    healthy, bare, without, *results = results_of((job,), (job, False), (job, False, BAD_STEP), *faulty)
    assert bits(healthy) == bits(bare) != bits(without)
    assert all((result["incidents"], result["step"]) == ([], STEPS) for result in healthy)
    for (fault, stage), ranks in zip(faults, results, strict=True):
        from_data = fault in ("input", "target")
        assert_located(ranks, stage, "input" if from_data else fault, [BAD_INDEX] * from_data)
        assert bits(ranks) == bits(without)


def test_endless_skips_halt_every_stage():
    (ranks,) = results_of((PipelineJob(fault="input", endless=True, options={"max_skips": 1}),))
    assert {(result["halted"].step, result["halted"].culprits[0].rank) for result in ranks} == {(BAD_STEP + 1, 0)}


def test_an_evaluation_is_no_step():
    job = PipelineJob(evaluates=True)
    watched, bare = results_of((job,), (job, False))
    assert bits(watched) == bits(bare) and all((r["incidents"], r["step"]) == ([], STEPS) for r in watched)


def test_a_frozen_stage_with_no_wrapper_and_no_optimizer_takes_part():
    job = PipelineJob(wrapper="ddp", frozen_first=True)
    ranks, without = results_of((dataclasses.replace(job, fault="input"),), (job, False, BAD_STEP))
    assert_located(ranks, 0, "input", [BAD_INDEX])
    assert bits(ranks) == bits(without) and {result["step"] for result in ranks} == {STEPS}


@pytest.mark.parametrize("variant", [{"passes": 2}, {"scaled": True}], ids=["accumulation", "GradScaler"])
def test_a_fault_in_one_stages_backward_stops_every_stage(variant):
    job = PipelineJob(**variant)
    faulty = dataclasses.replace(job, fault="backward")
    healthy, bare, ranks, without = results_of((job,), (job, False), (faulty,), (job, False, BAD_STEP // job.passes))
    assert bits(healthy) == bits(bare) and bits(ranks) == bits(without)
    stages = [culprit.pipeline_stage for incident in ranks[0]["incidents"] for culprit in incident.culprits]
    assert stages == ([] if job.scaled else [0])  # With no replay it cannot be told from the scaler's routine.


def test_a_loop_that_clears_a_bad_step_itself_keeps_its_next_update():
    job = PipelineJob(fault="input", clears_bad_step=True)
    ranks, without = results_of((job,), (PipelineJob(), False, BAD_STEP))
    assert bits(ranks) == bits(without)


def test_wrapping_a_stage_in_place_of_the_schedule_gets_a_warning():
    assert (
        "schedule trains this model, and is not watched"
        in run_ranks(2, run_all, [(PipelineJob(wraps_stages=True),)]).log
    )
