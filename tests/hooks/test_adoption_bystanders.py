"""Under `enable`, other threads, the garbage collector and an export may all meet a watched model."""

import concurrent.futures
import gc
import threading

import pytest
import torch
from torch import nn

import ddp_sentinel
from ddp_sentinel.hooks import runtime
from tests.support.plain_models import Root, adam, data, is_finite, train
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def in_threads():
    ddp_sentinel.enable()
    models, meeting = [Root() for _ in range(3)], threading.Barrier(3, timeout=60)

    def fit(model):
        meeting.wait()  # All bring their first optimizer at once.
        optimizer = adam(model.parameters())
        for bad in (None, 5, 9):
            train(model, optimizer, bad=bad)
            meeting.wait()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(fit, models))
    return is_finite(*models), {ddp_sentinel.of(model).last_incident.culprits[0].reason for model in models}


def test_no_replay_disturbs_the_models_of_other_threads():
    assert run_ranks(0, in_threads) == [(True, {"another thread trains a model, and a replay would disturb it"})]


def readers_of_a_gradient():
    readers = set()

    class Overheard(nn.Parameter):
        @property
        def grad(self):
            readers.add(threading.current_thread().name)
            return super().grad

        @grad.setter
        def grad(self, value):
            torch.Tensor.grad.__set__(self, value)

    ddp_sentinel.enable()
    ours, theirs = Root(), Root()
    ours.last.bias = Overheard(ours.last.bias.detach())
    train(ours, adam(ours.parameters()))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: train(theirs, adam(theirs.parameters()), bad=5)).result(60)
    return readers, ddp_sentinel.of(theirs).last_incident.action


def test_no_thread_reads_the_gradients_of_a_model_that_another_trains():
    """torch crashes if one thread reads `.grad` while another frees it."""
    assert run_ranks(0, readers_of_a_gradient) == [({"MainThread"}, "skipped")]


def with_a_model_that_dies_in_a_replay():
    ddp_sentinel.enable()
    gc.disable()
    doomed, model = Root(), Root()
    doomed.itself = [doomed]
    train(doomed, adam(doomed.parameters()))
    del doomed
    model.first.register_forward_hook(lambda *_: runtime.current.recording.replay and (gc.collect(), None)[1])
    train(model, adam(model.parameters()), bad=5)
    return ddp_sentinel.of(model).last_incident.culprits[0].verdict


def test_a_model_that_awaits_the_collector_does_not_break_a_diagnosis():
    assert run_ranks(0, with_a_model_that_dies_in_a_replay) == ["data"]


def exported():
    ddp_sentinel.enable()
    train(model := Root(), adam(model.parameters()))
    expected = model.eval()(data())
    return torch.equal(torch.export.export(model, (data(),), strict=True).module()(data()), expected)


def test_a_strict_export_after_a_forward_with_gradients():
    assert run_ranks(0, exported) == [True]
