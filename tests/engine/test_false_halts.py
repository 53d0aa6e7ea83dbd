"""Loops that look like a fault and are none, and faults that look graver than they are."""

import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ddp_sentinel
from ddp_sentinel.comm.store import SideChannel
from ddp_sentinel.guards import watchdog
from ddp_sentinel.guards.weights import WeightGuard
from ddp_sentinel.hooks import runtime
from tests.support.jobs import (
    INF,
    NAN,
    ROWS,
    WRAPPERS,
    Net,
    indices,
    parallel,
    rank,
)
from tests.support.loops import BAD, assert_quiet, fit, only_culprit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def episodes(wrap, leave_out, logged, with_loader):
    model, batches = wrap(parallel(Net(), "ddp")), iter(points(steps=40))

    def episode(*_):
        terms = []
        for _ in range(2 + 3 * rank()):
            output = model(next(batches)[0] if with_loader else torch.ones(1, 6))
            terms.append(output.mean())
            (output.sum() * 0 + logged).item()
        return torch.stack(terms).mean()

    fit(model, [(0, 0)] * 3, episode)
    return list(model.parameters())


@pytest.mark.parametrize(("logged", "with_loader"), [(-INF, False), (NAN, False), (NAN, True)])
def test_a_logged_value_is_not_the_loss(logged, with_loader):
    results = run_ranks(2, twice, episodes, logged, with_loader)
    assert results == [True, True]
    assert_quiet(results)


def draws_again(wrap, leave_out, seconds):
    model = wrap(parallel(Net(), "ddp"))
    losses = (F.mse_loss(model(x), y) for x, y in points(NAN, steps=8))

    def next_finite(*_):
        if (loss := next(losses)).isnan():
            loss = next(losses)
            time.sleep(0 if leave_out else seconds)
        return loss

    fit(model, [(0, 0)] * 5, next_finite)
    return list(model.parameters())


@pytest.mark.parametrize("seconds", [0, 13])
def test_a_rank_that_draws_another_batch_is_reported_and_goes_on(seconds):
    results = run_ranks(2, twice, draws_again, seconds)
    assert results == [True, True] and indices(only_culprit(results, action="observed")) == [BAD]


def finishes(how):
    model = ddp_sentinel.wrap(Net())
    fit(model, points())
    (model.eval() if how == "eval" else model)(torch.ones(2, 6))[:0].mean().item()
    runtime.current.exits.on_exit()


@pytest.mark.parametrize("how", ["eval", "train"])
def test_a_last_metric_that_is_nan_is_no_death(how):
    assert_quiet(run_ranks(0, finishes, how))


class Masks(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("nearest", torch.zeros(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls >= 2:
            self.nearest.fill_(INF if self.calls % 2 else 0)
        return super().forward(x)


def writes_inf(wrap, leave_out, bad):
    model, steps = wrap(parallel(Masks(), "ddp")), iter(range(9))

    def loss(x, y):
        if next(steps) == 1:
            model.module.last.bias.data[2] = -INF
        model.state_dict()
        return F.cross_entropy(model(x), (y[:, 0] > 0).long())

    fit(model, points(bad), loss, leave_out=leave_out)
    return list(model.parameters())


def test_an_inf_that_the_user_writes_is_no_fault():
    results = run_ranks(2, twice, writes_inf, None, leave_out=())
    assert results == [True, True]
    assert_quiet(results)


def test_nor_is_it_blamed_for_a_bad_sample():
    results = run_ranks(2, twice, writes_inf, NAN)
    assert results == [True, True] and indices(only_culprit(results)) == [BAD]


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.zeros(2000, 10))

    def forward(self, h):
        self.codes.data.lerp_(h.detach().mean(0), 0.1)
        return h + self.codes[0]


def spoils_a_buffer(how, step):
    model = ddp_sentinel.wrap(parallel(Net(Codebook() if how == "codebook" else nn.BatchNorm1d(10)), "ddp"))
    loader = points()
    loader.dataset.tensors[0][step * ROWS + 1] = NAN if rank() else 0

    def loss(x, y):
        if how != "codebook":
            with torch.no_grad():
                y = (model if how == "wrapper" else model.module)(x)
        return F.mse_loss(model(x), y)

    fit(model, loader, loss)
    return all(bool(tensor.isfinite().all()) for tensor in model.state_dict().values())


@pytest.mark.parametrize("step", [0, 1, 3])
@pytest.mark.parametrize("how", ["wrapper", "module", "codebook"])
def test_a_buffer_that_a_sample_spoils_is_that_samples_fault(how, step):
    results = run_ranks(2, spoils_a_buffer, how, step)
    culprit = only_culprit(results, step)
    assert results == [True, True] and (culprit.rank, indices(culprit), culprit.verdict) == (
        1,
        [step * ROWS + 1],
        "data",
    )


def with_threads(wrap, leave_out, wrapper, how):
    model, probe = wrap(parallel(Net(), wrapper)), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def in_a_thread(function):
        (thread := threading.Thread(target=function)).start()
        thread.join(60)

    def fit_probe():
        probe(torch.full((2,), NAN)).sum().backward()
        torch.optim.SGD(probe.parameters(), 0.1).step()

    for step, (x, y) in enumerate(points(NAN)):
        optimizer.zero_grad()
        loss = F.mse_loss(output := model(x), y)
        if how == "beside" and rank() == 0:
            output.register_hook(lambda _: in_a_thread(fit_probe))
        in_a_thread(loss.backward) if how == "own" else loss.backward()
        if step not in leave_out:
            optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("how", ["beside", "own"])
def test_a_backward_on_another_thread(wrapper, how):
    results = run_ranks(2, twice, with_threads, wrapper, how)
    assert results == [True, True] and only_culprit(results).rank == 1


def saves_a_bad_shard(wrapper):
    model = ddp_sentinel.wrap(parallel(Net(), wrapper))
    fit(model, points(steps=4))
    if rank() == 1:
        for parameter in model.parameters():
            getattr(parameter, "_local_tensor", parameter).data.fill_(NAN)
    model.state_dict()
    with pytest.raises(ddp_sentinel.TrainingHalted):
        fit(model, points())


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_a_sharded_state_dict_warns_and_the_next_step_halts_all_ranks(wrapper):
    results = run_ranks(2, saves_a_bad_shard, wrapper)
    assert "state_dict() holds non-finite values" in results.log and only_culprit(results, 4, "halted").rank == 1


def scans_of_an_average(wrapper):
    model, scans, scan = ddp_sentinel.wrap(parallel(Net(), wrapper)), [], WeightGuard.state_norm
    WeightGuard.state_norm = lambda guard: scans.append(ddp_sentinel.of(model).step) or scan(guard)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(points(steps=30)):
        fit(model, [batch], optimizer=optimizer)
        for _ in range(1 + (step == 19)):  # One step also saves a checkpoint.
            model.state_dict()
    return [step for step in scans if step > 6]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_an_average_through_state_dict_pays_no_scan(wrapper):
    assert run_ranks(2, scans_of_an_average, wrapper) == [[20], [20]]


def store_calls_in_slow_steps():
    watchdog._STALL_SECONDS, watchdog._TICK_SECONDS = 0.5, 0.05
    model, steps = ddp_sentinel.wrap(parallel(Net(), "ddp")), []
    for name in ("put", "get"):
        setattr(SideChannel, name, lambda *args, **kwargs: steps.append(ddp_sentinel.of(model).step))

    def loss(x, y):
        (output := model(x)).register_hook(lambda _: time.sleep(1.5))
        return F.mse_loss(output, y)

    fit(model, points(steps=4), loss)
    return set(steps)


def test_slow_steps_use_the_store_only_until_they_are_known_to_be_slow():
    assert run_ranks(2, store_calls_in_slow_steps) == [{0}, {0}]


def at_two_cadences():
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"))
    often, seldom = (torch.optim.SGD(part.parameters(), 0.01) for part in (model.module.first, model.module.last))
    for step, (x, y) in enumerate(points(NAN, steps=16)):
        F.mse_loss(model(x), y).backward()
        for optimizer in (often, seldom)[: 1 + (step == 15)]:
            optimizer.step()
            optimizer.zero_grad()


def test_an_optimizer_that_steps_seldom_does_not_keep_a_bad_gradient():
    assert indices(only_culprit(run_ranks(2, at_two_cadences))) == [BAD]
