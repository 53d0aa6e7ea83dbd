"""Gradients that vanish in fp16, and updates that rounding takes away."""

import pytest
import torch
from torch import nn

from tests.support.jobs import Job, Net, assert_same_bits, regress

pytestmark = pytest.mark.ranks
STEPS = 105


def norm_in(dtype, wrapper="ddp", rate=lambda step: 1e-3, optimizer=torch.optim.AdamW):
    optimizers = []

    def build(parameters):
        optimizers.append(optimizer(parameters, 1e-3))
        return optimizers[-1]

    def schedule(model, step):
        optimizers[-1].param_groups[0]["lr"] = rate(step)

    model, edit = lambda: Net(nn.RMSNorm(10)).to(dtype), lambda x, y: (x.to(dtype), y)
    return Job(wrapper, model=model, edit_data=edit, optimizer=build, between_steps=schedule, steps=STEPS)


def warnings_of(build, *args):
    results = assert_same_bits(2, build, *args)
    found = [line for line in results.log.splitlines() if line.startswith("ddp-sentinel: warning")]
    assert results[0].metrics.stalled == bool(found)
    return found


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_weights_that_bf16_cannot_move_are_named_once(wrapper):
    (warning,) = warnings_of(norm_in, torch.bfloat16, wrapper)
    assert "middle.weight" in warning and "bf16 rounds" in warning and "keep these weights in fp32" in warning
    assert "first.weight" not in warning


class Compensated(torch.optim.AdamW):
    def step(self):
        super().step()
        for state in self.state.values():
            state["kahan_compensation"] = 0


def warming_up(step):
    return 1e-7 * (step + 1)


def decayed(step):
    return 3e-2 if step < 40 else 1e-7


def paused(step):
    return 0.0


def high(step):
    return 2e-2


@pytest.mark.parametrize(
    "how",
    [(torch.float32,), *((torch.bfloat16, "ddp", rate) for rate in (warming_up, decayed, paused, high))],
    ids=["fp32", "warm-up", "end of a decay", "rate of 0", "updates that are large enough"],
)
def test_weights_that_move_or_are_meant_to_rest(how):
    assert not warnings_of(norm_in, *how)


def compensated():
    return norm_in(torch.bfloat16, optimizer=Compensated)


def test_an_optimizer_that_keeps_the_remainder():
    assert not warnings_of(compensated)


class WithAnIdleBranch(Net):
    def __init__(self):
        super().__init__()
        self.idle = nn.Linear(6, 3)

    def forward(self, x):
        return super().forward(x) + 0 * self.idle(x)


def in_fp16(weight, scale=None, model=Net):
    def loss(model, batch):
        return regress(model, batch) * weight

    def scaler():
        return torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))

    return Job(model=model, autocast=torch.float16, loss=loss, scaler=scaler, steps=STEPS)


@pytest.mark.parametrize("weight", [3e-7, 1e-12])
def test_gradients_that_vanish_in_fp16(weight):
    (warning,) = warnings_of(in_fp16, weight)
    assert "first.weight" in warning and "underflow in fp16" in warning and "use a GradScaler" in warning


@pytest.mark.parametrize(
    "how", [(1.0,), (3e-7, 2.0**16), (1.0, None, WithAnIdleBranch)], ids=["large", "scaled", "idle"]
)
def test_gradients_that_do_not(how):
    assert not warnings_of(in_fp16, *how)
