"""Where DDP's communication hook is taken, parameter hooks must see every backward that it would."""

import functools

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.support.jobs import INF, Job, Net, assert_same_bits, rank
from tests.support.variants import with_hook

pytestmark = pytest.mark.ranks
HOOK_IS_TAKEN = {"before_wrap": with_hook(allreduce_hook), "wrapper_options": {"find_unused_parameters": True}}


class Changed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


class Thawing(Net):
    """Its first layer is frozen until step 4. In step 5 only that layer's gradient is bad, on rank 1."""

    step = 0

    def forward(self, x):
        factor = INF if self.step == 5 and rank() == 1 else 1
        return self.last(Changed.apply(self.first(x), lambda gradient: gradient * factor))


def thawing(views):
    def between_steps(model, step):
        model.module.step = step
        model.module.first.requires_grad_(step >= 4)

    options = {"wrapper_options": {"find_unused_parameters": True, "gradient_as_bucket_view": views}}
    return Job(model=Thawing, between_steps=between_steps, steps=7, **HOOK_IS_TAKEN | options)


@pytest.mark.parametrize(("ranks", "views"), [(2, False), (3, True)])
def test_a_layer_that_is_unfrozen_between_scans_is_read(ranks, views):
    for result in assert_same_bits(ranks, functools.partial(thawing, views), leave_out=[5]):
        assert (result.culprit.rank, result.culprit.stage) == (1, "backward")


def undefined_gradients():
    def loss(model, batch):
        stops = model.module.step == 3 and rank() == 1
        return Changed.apply(model(batch[0]), lambda gradient: None if stops else gradient).square().mean()

    return Job(loss=loss, between_steps=lambda model, step: setattr(model.module, "step", step), **HOOK_IS_TAKEN)


def test_a_rank_whose_gradients_are_all_undefined_stays_in_step():
    assert len(assert_same_bits(2, undefined_gradients)) == 2
