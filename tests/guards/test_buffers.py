"""Buffers that go bad, and what a skip puts back."""

import pytest
import torch
from torch import nn

import ddp_sentinel
from ddp_sentinel.probes.buffers import SMALL
from tests.support.faults import BAD
from tests.support.jobs import (
    INF,
    NAN,
    WRAPPERS,
    Job,
    Net,
    assert_same_bits,
    indices,
    parallel,
)
from tests.support.loops import fit, points
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


class Tracks(nn.Module):
    """Buffers that change in place, by assignment, and not at all."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(10)
        self.register_buffer("average", torch.zeros(10))
        self.register_buffer("queue", torch.zeros(SMALL + 1))
        self.register_buffer("table", torch.ones(SMALL + 1))
        self.register_buffer("lowest", torch.tensor(INF))

    def forward(self, h):
        with torch.no_grad():
            self.average = 0.9 * self.average + 0.1 * h.mean(0)
            self.queue[:10] = h[1]
            self.lowest.copy_(torch.minimum(self.lowest, h.min()))
        return self.norm(h)


def with_buffers(wrapper, scaler):
    job = Job(wrapper, model=lambda: Net(Tracks()), plant={(0, BAD): NAN}, steps=4)
    seen = []

    def look(model, step):
        seen.append([buffer.clone() for buffer in model.buffers()])
        copied = {slot.key for slot, _, _ in ddp_sentinel.of(model)._probe.buffers.saved()}
        assert step < 3 or ("queue" in copied and "table" not in copied)

    job.between_steps = look
    if scaler:
        job.autocast, job.scaler = torch.float16, lambda: torch.amp.GradScaler("cpu", 8.0)
    return job.run().finite and all(map(torch.equal, seen[2], seen[3]))


@pytest.mark.parametrize(("wrapper", "scaler"), [*((wrapper, False) for wrapper in WRAPPERS), ("ddp", True)])
def test_a_skip_puts_the_buffers_back(wrapper, scaler):
    assert run_ranks(2, with_buffers, wrapper, scaler) == [True, True]


def only_a_buffer_goes_bad():
    class Squares(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("power", torch.zeros(()))

        def forward(self, h):
            self.power += h.detach().square().mean()
            return h.tanh()

    return Job(model=lambda: Net(Squares()), plant={(1, BAD): 1e25}, options={"spikes": "off"})


def test_a_buffer_that_goes_bad_alone():
    result = assert_same_bits(2, only_a_buffer_goes_bad, leave_out=[2])[0]
    assert (result.culprit.rank, result.culprit.buffers, indices(result.culprit)) == (1, ["middle.power"], [BAD])
    assert result.finite


def beside_a_scripted_module(scripts_the_norm):
    norm = torch.jit.script(nn.BatchNorm1d(10)) if scripts_the_norm else nn.BatchNorm1d(10)
    model = ddp_sentinel.wrap(parallel(Net(nn.Sequential(norm, torch.jit.script(nn.Tanh()))), "ddp"))
    fit(model, points(NAN, guilty=0))
    return bool(norm.running_mean.isfinite().all()), int(norm.num_batches_tracked)


@pytest.mark.parametrize("scripts_the_norm", [False, True])
def test_a_skip_puts_back_the_buffers_of_a_model_with_scripted_parts(scripts_the_norm):
    results = run_ranks(2, beside_a_scripted_module, scripts_the_norm)
    assert results == [(True, 4)] * 2 and "failed" not in results.log, results.log
