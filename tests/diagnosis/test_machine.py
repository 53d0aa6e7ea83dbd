"""A machine is accused only on evidence."""

import concurrent.futures
import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.support.faults import BAD, TRIGGER, gap
from tests.support.jobs import NAN, WRAPPERS, Job, Net, assert_same_bits, indices, rank, watch

pytestmark = pytest.mark.ranks


class Misbehaves(nn.Module):
    def __init__(self, when):
        super().__init__()
        self.when, self.calls = when, 0

    def forward(self, h):
        self.calls += 1
        return h * NAN if rank() == 1 and self.when(self.calls) else h


def bad_machine(wrapper, lasting):
    when = (lambda calls: calls >= 3) if lasting else (lambda calls: calls == 3)
    return Job(wrapper, model=lambda: Net(Misbehaves(when)), options={"policy": "halt"})


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("lasting", "verdict"), [(False, "unreproducible"), (True, "device")])
def test_a_machine_is_accused(wrapper, lasting, verdict):
    result = watch(3, bad_machine, wrapper, lasting)[0]
    assert (result.culprit.rank, result.culprit.verdict, result.culprit.samples) == (1, verdict, [])
    assert result.halted.exit_code == 75


class Counts(Misbehaves):
    def forward(self, h):
        return super().forward(h) * self.calls


def unfaithful():
    return Job(model=lambda: Net(Counts(lambda calls: calls == 3)))


def test_an_unfaithful_replay_accuses_nobody():
    culprit = watch(2, unfaithful)[0].culprit
    assert culprit.verdict == "unknown" and "not recorded" in culprit.reason


def partly_in_another_thread(model_too):
    def loss(model, batch):
        output = model(batch[0])
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            unseen = pool.submit(lambda: output / gap(batch[0])).result(60)
        return (unseen + output if model_too else unseen).mean()

    return Job(loss=loss, plant={(1, BAD): TRIGGER})


@pytest.mark.parametrize("model_too", [False, True])
def test_a_step_with_an_unrecorded_part_gets_no_verdict(model_too):
    culprit = assert_same_bits(2, partly_in_another_thread, model_too, leave_out=[2])[0].culprit
    assert (culprit.rank, culprit.verdict) == (1, "unknown") and "not recorded" in culprit.reason


def leaks_through_python():
    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1]) / torch.tensor(gap(batch[0]).min().item())

    return Job(loss=loss, plant={(1, BAD): TRIGGER})


def test_data_that_passes_through_python_is_no_device_fault():
    culprit = watch(2, leaks_through_python)[0].culprit
    assert culprit.verdict in ("numerics", "unknown") and culprit.samples == []


def flaky(wrapper, variant):
    """It fails once, in step 2, and never in a replay."""
    accumulate = 2 if variant == "accumulation" else 1

    def model():
        net = Net(Misbehaves(lambda calls: calls == 2 * accumulate + 1))
        if variant == "hook":
            net.last.bias.register_hook(lambda gradient: gradient * 1)
        elif variant == "generator":
            net.middle.coin = random.Random(0)
        elif variant == "backward state":
            net.last.register_full_backward_hook(lambda _, given, __: (given[0] * next(FACTORS),))
        return net

    return Job(wrapper, model=model, accumulate=accumulate, steps=3)


FACTORS = itertools.count(1)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_replays_are_shown_faithful_under_accumulation_too(wrapper):
    culprit = watch(2, flaky, wrapper, "accumulation")[0].culprit
    assert culprit.verdict == "unreproducible", culprit.reason
    assert "race" in culprit.advice and "Python state" in culprit.advice


@pytest.mark.parametrize(
    ("variant", "says"), [("hook", "gradient hook"), ("generator", "generator"), ("backward state", "its gradients")]
)
def test_a_clean_replay_that_may_be_unfaithful_accuses_nobody(variant, says):
    culprit = watch(2, flaky, "ddp", variant)[0].culprit
    assert culprit.verdict == "unknown" and says in culprit.reason


class Whitens(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.ones(()))

    def forward(self, h):
        return h / self.spread


def own_buffer():
    def collapse(model, step):
        model.module.middle.spread.fill_((step, rank()) != (2, 1))

    options = {"broadcast_buffers": False}
    return Job(wrapper_options=options, model=lambda: Net(Whitens()), between_steps=collapse, steps=3)


def gathered_rewards(wrapper):
    def loss(model, batch):
        everyone = torch.empty(2 * len(batch[0]), 1)
        dist.all_gather_into_tensor(everyone, gap(batch[0]))
        return (model(batch[0]) / everyone.chunk(2)[rank()]).mean()

    return Job(wrapper, loss=loss, plant={(1, BAD): TRIGGER}, steps=3)


def test_a_rank_with_other_buffers_is_no_bad_device():
    culprit = watch(2, own_buffer)[0].culprit
    assert (culprit.rank, culprit.verdict) == (1, "unknown") and "buffers differ" in culprit.reason


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_reward_that_comes_through_a_collective_is_no_bad_device(wrapper):
    culprit = watch(2, gathered_rewards, wrapper)[0].culprit
    assert (culprit.rank, culprit.verdict, indices(culprit)) == (1, "data", [BAD])
