"""On a CPU the step's all-reduce starts inside backward. No gradient that comes after it may be missed."""

import pytest

from ddp_sentinel.comm.step_all_reduce import StepAllReduce
from ddp_sentinel.compat.autograd import inside_backward
from tests.support.jobs import Job, assert_same_bits
from tests.support.ranks import run_ranks
from tests.support.two_reductions import two_reductions_in_a_backward

pytestmark = pytest.mark.ranks


def where_all_reduces_start(wrapper, options):
    places, start = [], StepAllReduce.__init__
    StepAllReduce.__init__ = lambda *args: places.append(inside_backward()) or start(*args)
    Job(wrapper, options, steps=3).run()
    return places


@pytest.mark.parametrize(
    ("wrapper", "options", "inside"),
    [("ddp", {}, True), ("fsdp2", {}, True), ("ddp", {"find_unused_parameters": True}, False)],
)
def test_one_all_reduce_a_step_starts_beside_the_last_reduction(wrapper, options, inside):
    """The first step waits, since only it shows whether parameters outside the model are trained."""
    assert run_ranks(2, where_all_reduces_start, wrapper, options) == [[False, inside, inside]] * 2


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("bad_pass", [0, 1])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_fault_in_either_of_two_reductions_is_found(wrapper, bad_pass, bad_step):
    results = assert_same_bits(2, two_reductions_in_a_backward, wrapper, bad_pass, bad_step, leave_out=[bad_step])
    assert [culprit.rank for culprit in results[0].incidents[0].culprits] == [1]
