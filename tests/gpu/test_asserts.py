"""A device-side assert ends the process, wherever it surfaces. The job still says which batch it was."""

import sys

import pytest

import ddp_sentinel
from tests.support.gpus import needs_gpus, needs_simulator, run_on_gpus
from tests.support.jobs import indices
from tests.support.launch import TWO_RANKS
from tests.support.scripts import late_assert

pytestmark = needs_simulator("it chooses when a device-side assert surfaces")

HALTED, IN_BACKWARD, AT_THE_SYNC = 65, 4, 1000


def assert_halted_on_sample_18(incidents, step, rank):
    (incident,) = incidents
    (culprit,) = incident.culprits
    assert (incident.step, incident.action, culprit.rank, culprit.micro_batch) == (step, "halted", rank, 0)
    assert ([sample.index for sample in culprit.batch], indices(culprit)) == ([16, 17, 18, 19], [18])


@needs_gpus(2)
def test_the_job_exits_as_halted_while_its_peer_waits(launch_on_gpus, tmp_path):
    launch_on_gpus(2, "sentinel-run", *TWO_RANKS, late_assert.__file__, IN_BACKWARD).ends_with(HALTED)
    assert_halted_on_sample_18(map(ddp_sentinel.Incident.load, tmp_path.rglob("incident.json")), step=4, rank=1)


def die(delay, *habits):
    try:
        late_assert.train(delay, habits, ddp_sentinel.wrap)
    except RuntimeError:
        sys.excepthook(*sys.exc_info())


@pytest.mark.parametrize("delay", [0, IN_BACKWARD, 8, 12, 16, 20, AT_THE_SYNC])
def test_it_may_surface_in_backward_in_the_scan_or_in_the_sentinels_sync(delay):
    assert_halted_on_sample_18(run_on_gpus(1, die, delay).incidents(), step=4, rank=0)


@pytest.mark.parametrize(
    ("habit", "delay", "step"),
    [
        ("accumulates", AT_THE_SYNC, 2),
        ("moves in place", AT_THE_SYNC, 4),
        ("asserts after backward", 0, 4),
        ("asserts after backward", AT_THE_SYNC, 4),
    ],
)
def test_it_may_surface_a_micro_batch_later_or_after_the_diagnosis(habit, delay, step):
    assert_halted_on_sample_18(run_on_gpus(1, die, delay, habit).incidents(), step, rank=0)


def test_with_no_nan_in_sight_it_is_no_incident_and_the_batch_is_named():
    ranks = run_on_gpus(1, die, AT_THE_SYNC, "bad label")
    assert "step 4: a device-side assert failed on samples 16, 17, 18, 19," in ranks.log, ranks.log
    assert not ranks.incidents()
