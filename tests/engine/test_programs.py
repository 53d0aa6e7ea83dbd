"""Generated training programs run the same with the sentinel as without it."""

import os
import sys

import pytest
import torch

from benchmarks import worker_pool
from benchmarks.programs.description import Fault, Program, Upset, generate
from benchmarks.programs.runner import Pair, report

pytestmark = pytest.mark.ranks

KEPT = []


@pytest.fixture(scope="module")
def pair():
    worker_pool.preload("pytest", "ddp_sentinel.api")  # The other tests' ranks come from the same forkserver.
    with Pair() as pair:
        yield pair


# The later seeds have a second trained head, a frozen part and a prefetching loop in rarer mixtures.
@pytest.mark.parametrize("seed", [*range(48), 63, 159, 187, 327, 545, 666, 909, 929])
def test_a_program_agrees_with_its_bare_run(pair, seed):
    program = generate(seed)
    found = pair.check(program)
    assert not found, report(program, found)


@pytest.mark.parametrize("seeds", [(99, 100, 101), (435, 436, 437), (172, 173, 174, 175)])
def test_what_one_job_leaves_behind_keeps_no_evaluation_of_the_next_alive(pair, seeds):
    assert [found for seed in seeds for found in pair.check(generate(seed))] == []


DROP = ("policy", "drop")
SIGMA = ("spike_sigma", 10), ("spikes", "skip")
REMEDIES = {
    "non_finite dropped": {"options": (DROP,), "fault": Fault("backward", 2, 1, 0)},
    "non_finite rolled_back": {"options": (("rollback_every", 2),), "upset": Upset("poison", 4, 0)},
    "spike skipped": {"options": SIGMA, "steps": 38, "fault": Fault("spike", 35, 0, 1)},
}


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("action", REMEDIES)
def test_a_remedy_agrees_with_the_same_by_hand(pair, wrapper, action):
    program = Program(wrapper=wrapper, micro_batches=2, no_sync=True, state=("batch_norm",), **REMEDIES[action])
    pair.actions.clear()
    assert pair.check(program) == [] and pair.actions == {action: 1}


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("fault", [REMEDIES["spike skipped"], {"fault": Fault("input", 2, 1, 1)}], ids=["spike", "NaN"])
def test_two_passes_over_a_fault_in_a_later_micro_batch_are_one_skipped_step(pair, wrapper, fault):
    loop = {"micro_batches": 4, "update": "two_passes", "state": ("batch_norm",)}
    assert pair.check(Program(wrapper=wrapper, **loop, **fault)) == []


@pytest.mark.parametrize(("options", "kinds"), [((("drift_every", 1),), set()), ((("drift", "off"),), {"incidents"})])
def test_a_planted_drift_must_be_found(pair, options, kinds):
    found = pair.check(Program(options=options, upset=Upset("drift", 2, 1)))
    assert {disagreement.kind for disagreement in found} == kinds, found


def shrink_the_weights(trainer):
    for weight in trainer.weights:
        weight.data.mul_(0.999)


@pytest.mark.parametrize("action", ["non_finite dropped", "non_finite rolled_back"])
def test_the_comparison_catches_a_remedy_that_is_slightly_off(pair, action):
    found = pair.check(Program(**REMEDIES[action]), after_step=shrink_the_weights)
    assert {disagreement.kind for disagreement in found} == {"bits"}, found


def move_a_weight(trainer):
    trainer.weights[0].data[0, 0] += 1e-6


def warn(trainer):
    print("ddp-sentinel: warning: planted", file=sys.stderr, flush=True)


def crash(trainer):
    raise RuntimeError("planted")


def keep_a_weight(trainer):
    KEPT.append(trainer.weights[0].detach())


def make_a_cycle(trainer):
    cycle = [torch.zeros(1 << 16)]
    cycle.append(cycle)


def open_files(trainer):
    for _ in range(8):
        os.open(os.devnull, os.O_RDONLY)


@pytest.mark.parametrize(
    ("plant", "kinds"),
    [
        (move_a_weight, {"bits"}),
        (warn, {"ending"}),
        (crash, {"ending"}),
        (keep_a_weight, {"tensors"}),
        (make_a_cycle, {"tensors"}),
        (open_files, {"files"}),
        (None, set()),
    ],
)
def test_the_comparison_catches_a_planted_difference(pair, plant, kinds):
    found = pair.check(Program(wrapper="plain"), watched=False, after_step=plant)
    assert {disagreement.kind for disagreement in found} == kinds, found
