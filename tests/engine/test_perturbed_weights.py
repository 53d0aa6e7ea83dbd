"""A loop such as SAM's adds a first pass's bad gradients to the weights, before any incident has been opened."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

import ddp_sentinel
from tests.support.jobs import NAN, Net, digest, indices, parallel, rank
from tests.support.loops import BAD, assert_quiet, only_culprit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def sharpness_aware(model, batches, *, syncs, scale=None, subtracts=False, before_step=lambda step: None):
    """Return the steps that left the weights as they were."""
    optimizer, weights, unmoved = torch.optim.SGD(model.parameters(), 0.02), list(model.parameters()), []
    scaler = torch.amp.GradScaler("cpu", scale or 1.0, growth_interval=2, enabled=bool(scale))

    def backward(x, y):
        with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
            loss = F.mse_loss(model(x).float(), y)
        scaler.scale(loss).backward()

    for step, (x, y) in enumerate(batches):
        before_step(step)
        before = [weight.detach().clone() for weight in weights]
        with contextlib.nullcontext() if syncs else model.no_sync():
            backward(x, y)
        with torch.no_grad():
            shifts = [0.01 * weight.grad / (weight.grad.abs() + 1e-12) for weight in weights if weight.grad is not None]
            moved = [weight for weight in weights if weight.grad is not None]
            torch._foreach_add_(moved, shifts)
        optimizer.zero_grad()
        backward(x, y)
        with torch.no_grad():
            torch._foreach_sub_(moved, shifts) if subtracts else torch._foreach_copy_(weights, before)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        unmoved += [step] * (digest(weights) == digest(before))
    return unmoved


def backs_off(wrap, leave_out, wrapper, syncs):
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD} if wrapper == "fsdp1" else {}
    model = wrap(parallel(Net(), wrapper, **options))
    unmoved = sharpness_aware(model, points(steps=16), syncs=syncs, scale=2.0**20)
    assert unmoved[:2] == [0, 1] and len(unmoved) < 12
    return [*model.parameters(), *unmoved]


@pytest.mark.parametrize(("wrapper", "syncs"), [("ddp", True), ("ddp", False), ("fsdp1", True)])
def test_an_overflow_in_the_first_pass_is_a_routine_back_off(wrapper, syncs):
    results = run_ranks(2, twice, backs_off, wrapper, syncs)
    assert results == [True, True]
    assert_quiet(results)


def with_a_bad_sample(scale):
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"))
    return sharpness_aware(model, points(NAN), syncs=False, scale=scale), digest(list(model.parameters()))


@pytest.mark.parametrize("scale", [None, 4.0])
def test_a_bad_sample_in_a_first_pass_under_no_sync_is_skipped_and_named(scale):
    results = run_ranks(2, with_a_bad_sample, scale)
    culprit = only_culprit(results)
    assert results[0] == results[1] and results[0][0] == [2] and (culprit.rank, indices(culprit)) == (1, [BAD])


def until_it_halts(wrapper, how):
    model = ddp_sentinel.wrap(parallel(Net(), wrapper), drift="off")

    def poison(step):
        if (how, step, rank()) == ("poisoned", 2, 1):
            next(model.parameters()).detach().fill_(NAN)

    batches, syncs = points(None if how == "poisoned" else NAN), wrapper != "ddp"
    with pytest.raises(ddp_sentinel.TrainingHalted) as halt:
        sharpness_aware(model, batches, syncs=syncs, subtracts=how == "subtracts", before_step=poison)
    return halt.value.incident.step, {culprit.verdict for culprit in halt.value.incident.culprits}


@pytest.mark.parametrize(
    ("wrapper", "how"), [("ddp", "subtracts"), ("ddp", "poisoned"), ("fsdp1", "subtracts"), ("fsdp2", "subtracts")]
)
def test_weights_that_the_loop_does_not_put_back_halt_the_next_step_and_no_update_is_blamed(wrapper, how):
    assert run_ranks(2, until_it_halts, wrapper, how) == [(3, {"state"})] * 2


class WritesInItsForward(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 6, max_norm=1.0)

    def forward(self, x, row):
        return super().forward(x + self.table(torch.tensor(row)))


def accumulate(model, before_step=lambda step: None, between=lambda: None):
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.02)
    scaler = torch.amp.GradScaler("cpu", 4.0)
    for step, (x, y) in enumerate(points(steps=4)):
        before_step(step)
        with model.no_sync():
            scaler.scale(F.mse_loss(model(x, 0), y)).backward()
        between()
        scaler.scale(F.mse_loss(model(x, 5), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def with_a_row_that_was_bad_before(clamps):
    model = ddp_sentinel.wrap(parallel(net := WritesInItsForward(), "ddp"))

    def poison(step):
        if step == 3:
            net.table.weight.detach()[5] = NAN

    with pytest.raises(ddp_sentinel.TrainingHalted) as halt:
        accumulate(model, poison, lambda: clamps and net.last.weight.detach().clamp_(-5, 5))
    return halt.value.incident.step, halt.value.incident.culprits[0].parameters


@pytest.mark.parametrize("clamps", [False, True])
def test_other_writes_inside_a_step_do_not_excuse_a_bad_weight(clamps):
    assert run_ranks(2, with_a_row_that_was_bad_before, clamps) == [(3, ["table.weight"])] * 2


def with_a_weight_that_has_no_version(wrap, leave_out):
    net = WritesInItsForward()
    with torch.inference_mode():
        net.teacher = nn.Linear(6, 6).requires_grad_(False)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        net, ["teacher.weight", "teacher.bias"]
    )
    accumulate(wrap(parallel(net, "ddp")))
    return list(net.parameters())


def test_a_frozen_weight_from_inference_mode_does_no_harm():
    results = run_ranks(2, twice, with_a_weight_that_has_no_version)
    assert results == [True, True]
    assert_quiet(results)
