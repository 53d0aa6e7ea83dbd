"""Code between the batch and the watched forward: what it costs, counted in calls, and what a replay makes of it."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ddp_sentinel
from ddp_sentinel.hooks import compiled
from tests.support.faults import TRIGGER, Faulty, divides, gap
from tests.support.jobs import (
    NAN,
    ROWS,
    Net,
    blamed_line,
    indices,
    parallel,
)
from tests.support.loops import BAD, fit, only_culprit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def encoder():
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()) for _ in range(80)))


def frozen_encoder(model, other, x):
    return other(x)


@torch.no_grad()
def generation(model, other, x):
    for _ in range(150):
        x = other[0](x).tanh() + 0.1 * model.module(x).mean()
    return x


@torch.no_grad()
def bare_ops(model, other, x):
    for _ in range(1000):
        x = F.layer_norm(x, (6,))
    return x


def calls_in(between, watched):
    model, other, calls = parallel(Net(), "ddp"), encoder().requires_grad_(False), []
    if watched:
        ddp_sentinel.wrap(model)

    def loss(x, y):
        calls.append(0)
        sys.setprofile(lambda _, event, __: calls.append(calls.pop() + (event in ("call", "c_call"))))
        x = between(model, other, x)
        sys.setprofile(None)
        return F.mse_loss(model(x), y)

    fit(model, points(steps=26), loss)
    return sum(calls[20:])


@pytest.mark.parametrize("between", [frozen_encoder, generation, bare_ops])
def test_such_code_makes_few_more_calls(between):
    (bare,), (watched,) = (run_ranks(1, calls_in, between, watched) for watched in (False, True))
    assert bare > 6000 and watched <= 1.1 * bare


class Teacher(nn.Sequential):
    def forward(self, x, *, scale):
        return super().forward(x) * scale / gap(x)  # CAUSE


def distils(wrap, leave_out, frozen):
    model, teacher = wrap(parallel(Net(), "ddp")), Teacher(nn.Linear(6, 3), nn.Dropout(0.5))

    def loss(x, y):
        with torch.set_grad_enabled(not frozen):
            target = teacher.eval()(x, scale=y.abs())
        teacher.train()
        return F.mse_loss(model(x), target)

    fit(model, points(TRIGGER), loss, leave_out=leave_out)
    return [
        *model.parameters(),
        torch.get_rng_state(),
        *(p.grad for p in teacher.parameters()),
        len(teacher._forward_hooks),
    ]


@pytest.mark.parametrize("frozen", [True, False])
def test_a_fault_inside_a_teacher_gets_its_line_and_sample(frozen):
    results = run_ranks(2, twice, distils, frozen)
    culprit = only_culprit(results)
    assert results == [True, True] and (indices(culprit), culprit.verdict) == ([BAD], "data")
    assert "# CAUSE" in blamed_line(culprit)


class Jitters(nn.Sequential):
    def forward(self, x):
        SEEN.append(random.random())
        return super().forward(x)


SEEN = []


def draws_of_a_teacher():
    model, teacher = ddp_sentinel.wrap(Faulty(divides)), Jitters(nn.Linear(6, 3)).requires_grad_(False)
    fit(model, points(TRIGGER, guilty=0), lambda x, y: F.mse_loss(model(x), teacher(x)))
    return SEEN


def test_a_teacher_that_draws_from_pythons_generator_draws_the_same_in_a_replay():
    (seen,) = run_ranks(0, draws_of_a_teacher)
    assert len(seen) > 5 and len(set(seen)) == 5


def after_a_long_rollout():
    model, other = ddp_sentinel.wrap(parallel(Faulty(divides), "ddp")), encoder()

    def loss(x, y):
        return F.mse_loss(model(x), y + generation(model, other, y.repeat(1, 2) * 0)[:, :3].nan_to_num() * 0)

    fit(model, points(TRIGGER), lambda x, y: (generation(model, other, torch.ones(ROWS, 6)), loss(x, y))[1])


def test_the_step_after_a_long_rollout_is_still_diagnosed():
    culprit = only_culprit(run_ranks(2, after_a_long_rollout))
    assert (indices(culprit), culprit.verdict) == ([BAD], "data") and "# CAUSE" in blamed_line(culprit)


class Recurs(nn.Sequential):
    def forward(self, x, depth=2):
        if depth < 0:
            raise KeyError("the user's own")
        return self(x, depth - 1) / gap(x) if depth else x  # CAUSE


def with_odd_modules():
    model, odd = ddp_sentinel.wrap(Net()), Recurs(nn.Identity())

    def loss(x, y):
        with pytest.raises(KeyError, match="own"):
            odd(x, -1)
        return F.mse_loss(model(odd(x)), y)

    fit(model, points(TRIGGER, guilty=0), loss)
    return len(odd._forward_hooks)


def test_a_module_may_raise_or_call_itself():
    results = run_ranks(0, with_odd_modules)
    assert results == [0] and "# CAUSE" in blamed_line(only_culprit(results))


def weighted_error(output, x, y):
    return ((output - y).square() / gap(x)).mean()  # CAUSE


def with_a_compiled_loss(when, known_torch=True):
    graphs = []

    def compile_():
        return torch.compile(weighted_error, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    if not known_torch:
        compiled._FUNCTION = "renamed"
    early = compile_()
    model = ddp_sentinel.wrap(Net())
    loss = early if when == "before" else compile_()
    fit(model, points(TRIGGER, guilty=0), lambda x, y: loss(model(x), x, y))
    ddp_sentinel.of(model).close()
    cell = loss.__closure__[loss.__code__.co_freevars.index("fn")]
    return len(graphs), cell.cell_contents is weighted_error


@pytest.mark.parametrize("when", ["before", "after"])
def test_code_that_was_compiled_before_or_after_wrap_is_followed(when):
    results = run_ranks(0, with_a_compiled_loss, when)
    assert results == [(1, True)] and "# CAUSE" in blamed_line(only_culprit(results))


def test_an_unknown_dynamo_costs_only_the_diagnosis():
    results = run_ranks(0, with_a_compiled_loss, "after", known_torch=False)
    assert results == [(1, True)] and only_culprit(results).verdict == "unknown"
    assert "compile_wrapper: bad steps are not diagnosed" in results.log


def with_a_special_teacher(wrap, leave_out, kind):
    net = nn.Sequential(nn.LazyLinear(3) if kind == "lazy" else nn.Linear(6, 3)).eval()
    makers = {
        "script": lambda: torch.jit.script(net),
        "trace": lambda: torch.jit.trace(net, torch.ones(1, 6)),
        "frozen": lambda: torch.jit.freeze(torch.jit.script(net)),
        "lazy": lambda: net[0],
    }
    model, teacher = wrap(Net()), makers[kind]()
    fit(model, points(NAN, guilty=0), lambda x, y: F.mse_loss(model(x), teacher(x).detach()), leave_out=leave_out)
    return list(model.parameters())


@pytest.mark.parametrize("kind", ["script", "trace", "frozen", "lazy"])
def test_a_scripted_or_lazy_teacher(kind):
    results = run_ranks(0, twice, with_a_special_teacher, kind)
    assert results == [True] and indices(only_culprit(results)) == [BAD]
