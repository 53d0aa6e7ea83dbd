"""Under every optimizer of three packages, a skip ends with the bits of a skip by hand."""

import inspect
import math
import random
import traceback
import types
import warnings

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn

import ddp_sentinel
from benchmarks.programs.measures import bits
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks

STEPS, BAD_STEP = 6, 2


def offered():
    found = {}
    for prefix, package in {
        "torch": torch.optim,
        "schedulefree": schedulefree,
        "pytorch_optimizer": pytorch_optimizer,
    }.items():
        for name, kind in inspect.getmembers(package, inspect.isclass):
            is_optimizer = hasattr(kind, "step") and hasattr(kind, "zero_grad") and kind is not torch.optim.Optimizer
            if is_optimizer and kind not in found.values():
                found[f"{prefix}.{name}"] = kind
    return found


OPTIMIZERS = offered()
LEFT_OUT = {
    "pytorch_optimizer.SafeFP16Optimizer": "it steps copies of the weights, so a bad step halts the job",
    "torch.LBFGS": "a bad step halts the job, by design",
    "pytorch_optimizer.LOMO": "it updates inside backward",
    "pytorch_optimizer.AdaLOMO": "it updates inside backward",
    "pytorch_optimizer.CPUOffloadOptimizer": "it needs a GPU",
    "pytorch_optimizer.DeMo": "it needs einops, which the tests do not install",
}
SHARPNESS_AWARE = {f"pytorch_optimizer.{name}" for name in ("SAM", "BSAM", "FriendlySAM", "LookSAM", "SSAM")}
"""These want one backward before `step`, and a closure for the second."""
NEED_A_CLOSURE = {
    *SHARPNESS_AWARE,
    *(name for name in OPTIMIZERS if name.endswith("ScheduleFreeClosure")),
    *(f"pytorch_optimizer.{name}" for name in ("AliG", "WSAM", "GSAM")),
}
NEED_MUON_GROUPS = {
    f"pytorch_optimizer.{name}" for name in ("AdaGO", "AdaMuon", "DistributedMuon", "Muon", "MuonClip", "NorMuon")
}
NEED_A_GRAPH = {"pytorch_optimizer.AdaHessian", "pytorch_optimizer.SophiaH"}
CASES = [
    (name, form)
    for name in OPTIMIZERS
    for form, unable in {"step": NEED_A_CLOSURE, "closure": ()}.items()
    if name not in LEFT_OUT and name not in unable
]


class Net(nn.Module):
    """It has only matrices, since Muon and its relatives take nothing else."""

    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(8, 8, sparse=sparse)
        self.last = nn.Linear(8, 4, bias=False).requires_grad_(not sparse)

    def forward(self, x):
        return self.last((x * self.table(torch.arange(len(x)))).tanh())


def build(name, model):
    kind, weights = OPTIMIZERS[name], [weight for weight in model.parameters() if weight.requires_grad]
    known = {
        "params": lambda: [{"params": weights, "use_muon": True}] if name in NEED_MUON_GROUPS else weights,
        "model": lambda: model,
        "optimizer": lambda: torch.optim.AdamW(weights, 0.01),
        "base": lambda: torch.optim.SGD(weights, 0.01),
        "base_optimizer": lambda: known["optimizer"]() if name.endswith("GSAM") else torch.optim.AdamW,
        "rho_scheduler": lambda: types.SimpleNamespace(step=lambda: 0.05),
        "num_data": lambda: 48,
        "num_iterations": lambda: 100,
    }
    parameters = inspect.signature(kind).parameters
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty and key in known]
    optimizer = kind(**{key: known[key]() for key in required})
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def with_inner(optimizer):
    inner = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
    return [optimizer, *inner]


def scheduler_for(optimizer):
    for candidate in with_inner(optimizer):
        groups = getattr(candidate, "param_groups", [{}])
        if isinstance(candidate, torch.optim.Optimizer) and all(group.get("lr") for group in groups):
            return torch.optim.lr_scheduler.ExponentialLR(candidate, 0.9)
    return None


def state_of(optimizer):
    """Some optimizers count their steps in an attribute."""
    numbers = {key: value for key, value in vars(optimizer).items() if type(value) in (int, float, torch.Tensor)}
    return [getattr(optimizer, "state", None), numbers]


def train(name, form, watched):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model, x, y = Net(name == "torch.SparseAdam"), torch.randn(STEPS, 8, 8), torch.randn(STEPS, 8, 4)
    x[BAD_STEP, 0] = math.nan
    sentinel = ddp_sentinel.of(ddp_sentinel.wrap(model, diagnose="off", capsules="off")) if watched else None
    try:
        optimizer, ran = build(name, model), set()
        scheduler = scheduler_for(optimizer)
        for step in range(STEPS):

            @torch.enable_grad()
            def closure(step=step):
                ran.add(step)
                model.zero_grad()
                loss = F.mse_loss(model(x[step]), y[step])
                loss.backward(create_graph=name in NEED_A_GRAPH)
                return (None, loss) if name.endswith("GSAM") else loss

            if form == "step" or name in SHARPNESS_AWARE:
                closure()
            if watched or step != BAD_STEP:
                optimizer.step(*[closure] * (form == "closure"))
            elif form == "closure":
                closure()
            if scheduler:
                scheduler.step()
        incident = sentinel and sentinel.last_incident
        return {
            "weights": bits(list(model.parameters())),
            "state": bits([state_of(each) for each in with_inner(optimizer)]),
            "param_groups": bits([getattr(each, "param_groups", None) for each in with_inner(optimizer)]),
            "finite": all(bool(weight.isfinite().all()) for weight in model.parameters()),
            "steps with a backward": sorted(ran),
            "incident": incident and (incident.step, incident.action),
        }
    finally:
        if sentinel:
            sentinel.close()


def attempt(*args):
    try:
        return train(*args)
    except Exception:
        return traceback.format_exc(-3)


def train_all():
    warnings.simplefilter("ignore")
    # The bare runs come first, in a process that the sentinel has not yet touched.
    return [{case: attempt(*case, watched) for case in CASES} for watched in (False, True)]


@pytest.fixture(scope="module")
def runs():
    (results,) = run_ranks(1, train_all, timeout=280)  # Some optimizers need a process group.
    return results


@pytest.mark.parametrize(("name", "form"), CASES)
def test_a_skip_equals_a_skip_by_hand(runs, name, form):
    bare, watched = (results[name, form] for results in runs)
    assert isinstance(bare, dict), bare
    assert isinstance(watched, dict), watched
    assert watched == bare | {"incident": (BAD_STEP, "skipped")}


def test_no_other_optimizer_is_left_out(runs):
    trained = {
        case
        for case, bare in runs[0].items()
        if isinstance(bare, dict) and bare["finite"] and bare["steps with a backward"] == list(range(STEPS))
    }
    assert {case: runs[0][case] for case in CASES if case not in trained} == {}
    assert set(OPTIMIZERS) - {name for name, _ in trained} == set(LEFT_OUT)
    assert {
        "torch.AdamW",
        "schedulefree.ScheduleFreeWrapper",
        "pytorch_optimizer.Lookahead",
        "pytorch_optimizer.SAM",
    } <= set(OPTIMIZERS)
