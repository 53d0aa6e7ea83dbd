"""The CPU tests' job on GPUs, under each wrapper. `# CAUSE` marks the line that must be named."""

import pytest

from tests.support.faults import BAD, FAULTS, TRIGGER, Faulty, divides, takes_root
from tests.support.gpus import run_on_gpus, world_for
from tests.support.jobs import NAN, ROWS, WRAPPERS, Job, assert_same_bits, blamed_line, indices
from tests.support.two_reductions import two_reductions_in_a_backward

pytestmark = pytest.mark.parametrize("wrapper", WRAPPERS)


def job(wrapper, fields):
    return Job(wrapper, device="cuda", **fields)


@pytest.mark.parametrize("fields", [{}, {"accumulate": 2, "clip": True}], ids=["simple", "accumulated and clipped"])
def test_a_healthy_job_keeps_its_bits(wrapper, fields):
    for result in assert_same_bits(world_for(wrapper), job, wrapper, fields, run=run_on_gpus):
        assert result.steps == Job.steps


def test_every_rank_skips_the_step_that_one_rank_spoils(wrapper):
    world = world_for(wrapper)
    fields = {"plant": {(world - 1, BAD): NAN}}
    for result in assert_same_bits(world, job, wrapper, fields, leave_out=[BAD // ROWS], run=run_on_gpus):
        (incident,) = result.incidents
        assert (incident.action, incident.victims, result.finite) == ("skipped", list(range(world - 1)), True)
        assert (result.culprit.rank, result.culprit.stage, indices(result.culprit)) == (world - 1, "input", [BAD])


def faulty_job(wrapper, fault, guilty):
    return Job(wrapper, model=lambda: Faulty(fault), plant={(guilty, BAD): TRIGGER}, device="cuda")


@pytest.mark.parametrize("fault", [divides, takes_root])
def test_the_diagnosis_names_the_rank_the_sample_the_line_and_the_verdict(wrapper, fault):
    world, (stage, op, operands) = world_for(wrapper), FAULTS[fault]
    arguments = wrapper, fault, world - 1
    for result in assert_same_bits(world, faulty_job, *arguments, leave_out=[BAD // ROWS], run=run_on_gpus):
        culprit = result.culprit
        assert (culprit.rank, indices(culprit), culprit.verdict) == (world - 1, [BAD], "data")
        assert "# CAUSE" in blamed_line(culprit)
        assert (culprit.stage, culprit.origin.op) == (stage, op)
        assert operands in culprit.origin.operands


@pytest.mark.parametrize("bad_pass", [0, 1])
def test_of_two_reductions_in_a_backward_the_first_spoils_no_other_ranks_name(wrapper, bad_pass):
    if world_for(wrapper) < 2:
        pytest.skip("needs 2 GPUs, one for each NCCL rank")
    arguments = wrapper, bad_pass, 2, "cuda"
    for result in assert_same_bits(2, two_reductions_in_a_backward, *arguments, leave_out=[2], run=run_on_gpus):
        assert result.culprit.rank == 1
