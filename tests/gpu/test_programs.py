"""A share of the generated training programs runs the same on GPUs with the sentinel as without it."""

import pytest

from benchmarks.programs.description import generate
from benchmarks.programs.runner import Pair, report
from tests.support.gpus import forking_with_gpus, needs_gpus

pytestmark = needs_gpus(2)


@pytest.fixture(scope="module")
def pair():
    with Pair("cuda") as pair:
        yield pair


@pytest.mark.parametrize("seed", range(100, 116))
def test_a_program_agrees_with_its_bare_run(pair, seed):
    program = generate(seed, "cuda")
    with forking_with_gpus():
        found = pair.check(program)
    assert not found, report(program, found)
