"""A replay cannot write to the job. Each loop ends as one that was never replayed."""

import collections
import enum
import itertools
import queue
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ddp_sentinel import console
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.replay import attributes
from tests.support.faults import TRIGGER, gap
from tests.support.jobs import (
    NAN,
    WRAPPERS,
    Job,
    Net,
    assert_same_bits,
    indices,
    parallel,
)
from tests.support.loops import BAD, fit, only_culprit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


TOTAL = torch.zeros(1 << 17)


COLLECTED = []


class Counted(Net):
    all_calls = 0


class Schedule:
    def __init__(self, inner=None):
        self.calls, self.inner = 0, inner

    def advance(self, *_):
        self.calls += 1
        return self.inner and self.inner.advance()


class Writes(Counted):
    """Forward changes everything that it can reach, by finite amounts."""

    def __init__(self):
        super().__init__()
        self.key = nn.Linear(10, 3).requires_grad_(False)
        self.register_buffer("visits", torch.zeros(1 << 15, dtype=torch.int32))
        self.plain, self.moved, self.calls = torch.zeros(3), torch.zeros(3), 0
        self.array, self.schedule, self.pair = np.zeros(2), Schedule(Schedule()), ([], {})
        self.log, self.stats = collections.defaultdict(list), types.SimpleNamespace(count=0)
        self.generators = torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)
        self.numbers, self.generator, self.python, self.numpy = [], *self.generators

    def forward(self, x, memory, notes, rng):
        self.key.weight.data.mul_(0.9).add_(0.1)
        self.key.bias.data = self.key.bias.data + 1
        self.moved.data = self.moved + 1
        for tensor in (self.visits, self.plain, TOTAL, memory):
            tensor.add_(1)
        self.calls, self.stats.count, notes.count = self.calls + 1, self.stats.count + 1, notes.count + 1
        self.array += 1
        Counted.all_calls += 1
        self.schedule.advance()
        self.pair[0].append(rng.random())
        self.log["calls"].append(self.calls)
        draws = torch.rand((), generator=self.generator).item(), self.python.random(), self.numpy.random()
        self.numbers += [*draws, random.random(), np.random.rand()]
        return super().forward(x) / gap(x)


def writes_everywhere(wrap, leave_out, wrapper):
    random.seed(0)
    np.random.seed(0)
    TOTAL.zero_()
    Counted.all_calls = 0
    COLLECTED.clear()
    net, memory, notes = Writes(), torch.zeros(1 << 17), types.SimpleNamespace(count=0)
    rng, hooked, seen = np.random.default_rng(0), Schedule(), []
    net.last.register_forward_hook(hooked.advance)
    net.last.register_forward_hook(lambda *_: COLLECTED.append(seen.append(0)))
    model = wrap(parallel(net, wrapper))
    fit(
        model,
        points(TRIGGER, guilty=int(wrapper != "plain")),
        lambda x, y: F.mse_loss(model(x, memory, notes, rng), y),
        leave_out=leave_out,
    )
    numbers = (
        net.calls,
        Counted.all_calls,
        repr((net.schedule.inner.calls, net.pair, hooked.calls, len(COLLECTED), len(seen))),
        net.stats.count,
        notes.count,
        repr(net.log),
        repr(net.array),
        repr(net.numbers),
        memory._version,
    )
    return [*model.parameters(), net.visits, net.plain, net.moved, TOTAL.clone(), memory, *numbers]


@pytest.mark.parametrize("wrapper", ["plain", "ddp"])
def test_nothing_that_forward_changes_is_changed_by_a_replay(wrapper):
    results = run_ranks(0 if wrapper == "plain" else 2, twice, writes_everywhere, wrapper)
    assert all(results) and indices(only_culprit(results)) == [BAD] and "warning" not in results.log


class Scheduled(Net):
    def __init__(self, in_a_dict):
        super().__init__()
        self.owner = {} if in_a_dict else vars(self)
        self.owner["temperatures"] = itertools.count(1)

    def forward(self, x):
        return super().forward(x) / gap(x) / next(self.owner["temperatures"])


def draws_from_an_iterator(wrap, leave_out, in_a_dict):
    model = wrap(parallel(Scheduled(in_a_dict), "ddp"))
    fit(model, points(TRIGGER), leave_out=leave_out)
    return [*model.parameters(), repr(model.module.owner["temperatures"])]


@pytest.mark.parametrize("in_a_dict", [False, True])
def test_a_replay_draws_from_no_iterator(in_a_dict):
    results = run_ranks(2, twice, draws_from_an_iterator, in_a_dict)
    culprit = only_culprit(results)
    assert all(results) and (culprit.rank, culprit.verdict) == (1, "unknown") and "`temperatures`" in culprit.reason


def test_state_that_leads_back_to_itself():
    class Mode(Schedule):
        pass

    owner, Mode.default = Schedule(Mode()), Mode()
    owner.kind, owner.itself = enum.Enum("Kind", "A B").A, [owner]
    with Patches() as patches:
        attributes.keep([owner], patches)
        owner.inner.calls = Mode.default.calls = 1
    assert (owner.inner.calls, Mode.default.calls) == (0, 0)


def test_what_other_threads_share_is_left_alone():
    owner, jobs = Schedule(), queue.Queue()
    owner.inner, owner.submit = Schedule(jobs), jobs.put
    with Patches() as patches:
        attributes.keep([owner], patches)
        owner.calls = owner.inner.calls = 1
        jobs.put("from another thread")
    assert (owner.calls, owner.inner.calls, jobs.qsize()) == (0, 1, 1)


class Momentum(Net):
    def __init__(self):
        super().__init__()
        self.key, self.calls = nn.Parameter(torch.zeros(4), requires_grad=False), 0

    def forward(self, x):
        self.key.data.add_(1)
        self.calls += 1
        return super().forward(x) / gap(x) + self.key[:3] * 0.01 * self.calls


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_weight_that_forward_moves_under_each_wrapper(wrapper):
    assert "warning" not in assert_same_bits(2, moves_a_weight, wrapper, leave_out=[2]).log


def moves_a_weight(wrapper):
    return Job(wrapper, model=Momentum, plant={(1, BAD): TRIGGER})


class Kernel(Net):
    def __init__(self):
        super().__init__()
        self.counter = nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, x):
        with _disable_current_modes():
            self.counter.detach().numpy()[0] += 1
        return super().forward(x)


def writes_behind_the_dispatcher():
    Job("plain", model=Kernel, plant={(0, BAD): NAN}).run()
    return console.unprotected_count


def test_a_write_that_could_not_be_undone_is_told():
    results = run_ranks(0, writes_behind_the_dispatcher)
    assert results == [1] and "not protected: a replay of step 2 changed counter" in results.log
