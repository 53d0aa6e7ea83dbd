"""A skip in a step in which buffers have changed their shape."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ddp_sentinel
from ddp_sentinel.probes.buffers import SMALL
from tests.support.jobs import NAN, ROWS, Net, parallel
from tests.support.loops import fit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


class GrowsItsCache(Net):
    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("mask", torch.empty(0))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.mask = len(x), torch.full((len(x), len(x)), -torch.inf).triu(1)
        return super().forward(self.mask[: len(x), : len(x)].softmax(1) @ x)


class GrowsItsChild(Net):
    def __init__(self):
        super().__init__()
        self.length, self.child = 0, nn.Module()
        self.child.register_buffer("positions", torch.empty(0, 1))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.child.positions = len(x), torch.arange(len(x))[:, None] / 8
        return super().forward(x + self.child.positions[: len(x)])


class GrowsALargeBufferToo(Net):
    def __init__(self):
        super().__init__()
        self.build(2)

    def build(self, length):
        self.register_buffer("mask", torch.ones(length, SMALL, dtype=torch.bool))
        self.register_buffer("positions", torch.arange(length)[:, None] / 8)

    def forward(self, x):
        if len(x) > len(self.mask):
            self.build(len(x))
        return super().forward(x + self.positions[: len(x)])


def with_a_longer_bad_batch(wrap, leave_out, kind):
    model = wrap(parallel(kind(), "ddp", broadcast_buffers=False))
    batches = [(x[:2], y[:2]) if step < 2 else (x, y) for step, (x, y) in enumerate(points(NAN))]
    fit(model, batches, leave_out=leave_out)
    return list(model.parameters())


@pytest.mark.parametrize("kind", [GrowsItsCache, GrowsItsChild, GrowsALargeBufferToo])
def test_a_cache_that_has_grown_in_a_skipped_step_keeps_its_size(kind):
    assert run_ranks(2, twice, with_a_longer_bad_batch, kind) == [True, True]


class KeepsABank(Net):
    def __init__(self, counts=False):
        super().__init__()
        self.calls, self.counts = 0, counts
        self.register_buffer("keys", torch.zeros(1, 6))
        self.register_buffer("labels", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.calls += self.counts
        self.keys, self.labels = torch.cat([self.keys, x]), torch.cat([self.labels, (x[:, 0] > 0).long()])
        return super().forward(x - self.keys[self.labels == 0].mean(0))


def with_a_bank(bad, broadcasts, counts=False, scaled=False):
    model = ddp_sentinel.wrap(parallel(KeepsABank(counts), "ddp", broadcast_buffers=broadcasts))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 2.0, enabled=scaled)
    for x, y in points(bad):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    return len(model.module.keys), len(model.module.labels), bool(model.module.keys.isfinite().all())


@pytest.mark.parametrize(
    ("bad", "broadcasts", "scaled"), [(NAN, True, False), (-math.inf, False, False), (NAN, False, True)]
)
def test_a_bank_loses_the_skipped_step_on_every_rank(bad, broadcasts, scaled):
    results = run_ranks(2, with_a_bank, bad, broadcasts, False, scaled)
    assert results == [(1 + 4 * ROWS, 1 + 4 * ROWS, True)] * 2 and len(results.incidents()) == 1


def test_buffers_that_may_be_a_cache_go_back_together_if_one_holds_a_nan():
    kept, put_back = run_ranks(2, with_a_bank, NAN, False, True)
    assert kept == (1 + 5 * ROWS, 1 + 5 * ROWS, True) and put_back == (1 + 4 * ROWS, 1 + 4 * ROWS, True)
