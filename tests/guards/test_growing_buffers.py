"""A skip in a step in which buffers have changed their shape."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ddp_sentinel
from ddp_sentinel.probes.buffers import SMALL
from tests.support.jobs import NAN, ROWS, Net, parallel, rank
from tests.support.loops import fit, only_culprit, points, twice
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


def with_a_bank(bad, broadcasts, counts=False, scaled=False, policy="skip"):
    model = ddp_sentinel.wrap(parallel(KeepsABank(counts), "ddp", broadcast_buffers=broadcasts), policy=policy)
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


def with_a_bank_that_ddp_ignores():
    net = KeepsABank(counts=True)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["keys", "labels"])
    fit(ddp_sentinel.wrap(parallel(net, "ddp")), points(NAN))
    return len(net.keys), bool(net.keys.isfinite().all())


def test_a_bank_that_ddp_ignores_loses_its_nan():
    assert run_ranks(2, with_a_bank_that_ddp_ignores) == [(1 + 5 * ROWS, True), (1 + 4 * ROWS, True)]


@pytest.mark.parametrize(
    ("counts", "scaled", "policy", "steps_kept"),
    [(True, False, "skip", 5), (True, True, "skip", 5), (True, False, "drop", 5), (False, False, "drop", 4)],
)
def test_a_bank_that_is_broadcast_keeps_one_shape_on_all_ranks(counts, scaled, policy, steps_kept):
    results = run_ranks(2, with_a_bank, NAN, True, counts, scaled, policy)
    assert results == [(1 + steps_kept * ROWS, 1 + steps_kept * ROWS, True)] * 2
    assert only_culprit(results, action="dropped" if policy == "drop" else "skipped").rank == 1


class LogsItsPeaks(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("peaks", torch.zeros(1))

    def forward(self, x):
        self.peaks = torch.cat([self.peaks, (x.abs().max()[None] * 1e6 ** rank()).half().float()])
        return super().forward(x)


def backs_off_with_a_log(wrap, leave_out):
    model = wrap(parallel(LogsItsPeaks(), "ddp"))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 2.0**20)
    for x, y in points():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**20
    return [*model.parameters(), model.module.peaks]


def test_a_back_off_leaves_a_broadcast_buffer_its_shape_though_one_rank_has_written_inf():
    assert run_ranks(2, twice, backs_off_with_a_log) == [True, True]
