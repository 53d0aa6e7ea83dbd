"""What the sentinel must get right on a GPU, and cannot get wrong on a CPU."""

import pytest

from tests.support import hazards
from tests.support.gpus import needs_gpus, needs_simulator, run_on_gpus
from tests.support.hazards import BAD_INDEX, BAD_STEP
from tests.support.jobs import blamed_line, indices


def skipped_for_its_data(incident):
    """Check what all of these jobs have in common, and return the culprit."""
    (culprit,) = incident.culprits
    assert (incident.step, incident.action, culprit.rank) == (BAD_STEP, "skipped", 1)
    assert (culprit.verdict, indices(culprit)) == ("data", [BAD_INDEX]), culprit.reason
    return culprit


@needs_simulator("it sets a memory limit")
@pytest.mark.parametrize("diagnose", ["off", "auto"])
def test_an_incident_leaves_no_memory_behind(diagnose):
    for incident, in_use in run_on_gpus(2, hazards.train_near_the_memory_limit, diagnose):
        assert (incident.step, incident.action) == (BAD_STEP, "skipped")
        before, with_checksum, *later = in_use[BAD_STEP - 1 :]
        assert with_checksum == before + 8  # The replicas' checksum waits for the next step's all-reduce.
        assert later == [before] * (hazards.STEPS - BAD_STEP - 1) != []


@pytest.mark.parametrize("diagnose", ["off", "auto"])
def test_ranks_stay_equal_under_a_compiler_that_reuses_its_outputs(diagnose):
    (incident, first), (_, second) = run_on_gpus(2, hazards.train_through_a_spike_with_static_outputs, diagnose)
    assert (incident.step, incident.kind, incident.action) == (hazards.SPIKE_STEP, "spike", "observed")
    assert first == second


def test_the_sample_search_builds_no_inconsistent_batch():
    for incident in run_on_gpus(2, hazards.train_on_batches_whose_rows_cannot_be_swapped):
        skipped_for_its_data(incident)


@needs_gpus(2)
@pytest.mark.parametrize("spelling", hazards.MOVES)
def test_a_step_that_is_sent_to_another_rank_runs_on_that_ranks_gpu(spelling):
    for rank, (incident, gpus_used) in enumerate(run_on_gpus(2, hazards.train_with_the_gpu_named_by_rank, spelling)):
        assert gpus_used == [rank], incident.culprits[0].reason
        skipped_for_its_data(incident)


PADDINGS = [False, True]


@pytest.mark.parametrize("pads_with_inf", PADDINGS)
def test_a_nan_from_the_backward_of_attention_is_placed_in_backward(pads_with_inf):
    for incident in run_on_gpus(2, hazards.train_with_a_padded_logsumexp, "backward", 2, pads_with_inf):
        culprit = skipped_for_its_data(incident)
        assert (culprit.stage, culprit.origin.stage) == ("backward", "backward"), culprit.origin
        assert "# CAUSE" in blamed_line(culprit)


@pytest.mark.parametrize("pads_with_inf", PADDINGS)
def test_the_origin_keeps_its_operands_behind_many_layers_of_attention(pads_with_inf):
    for incident in run_on_gpus(2, hazards.train_with_a_padded_logsumexp, "loss", 34, pads_with_inf):
        culprit = skipped_for_its_data(incident)
        assert (culprit.stage, culprit.origin.op) == ("loss", "aten.div.Tensor")
        assert "0 / 0" in (culprit.origin.operands or ""), culprit.origin


@needs_simulator("it writes to device memory without torch")
@pytest.mark.parametrize("through_a_loader", [False, True])
def test_a_loader_that_refills_its_buffers_never_gets_the_machine_blamed(through_a_loader):
    for incident in run_on_gpus(2, hazards.train_from_a_buffer_that_is_refilled_unseen, through_a_loader):
        (culprit,) = incident.culprits
        assert (incident.action, culprit.rank) == ("skipped", 1)
        assert culprit.verdict == "unknown" and "may have overwritten" in culprit.reason, culprit.reason


def test_a_replay_from_state_that_has_moved_on_trips_no_assert():
    for incident in run_on_gpus(2, hazards.train_with_a_moving_position):
        (culprit,) = incident.culprits
        assert (incident.step, incident.action, indices(culprit)) == (BAD_STEP, "skipped", [BAD_INDEX])
        assert "embedding would be out of bounds" in culprit.reason


@needs_gpus(2)
def test_a_replay_moves_the_generator_of_no_gpu():
    (off,), (auto,) = (run_on_gpus(1, hazards.train_on_two_gpus, diagnose) for diagnose in ("off", "auto"))
    assert off == auto and auto[0] == BAD_STEP


def test_a_model_may_move_between_devices():
    ranks = run_on_gpus(1, hazards.train_and_visit_the_cpu)
    assert (ranks[0].step, ranks[0].action) == (BAD_STEP, "skipped") and "failed" not in ranks.log
