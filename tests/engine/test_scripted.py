"""TorchScript modules refuse some hooks, and the parameters of a loaded one are plain tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ddp_sentinel
from ddp_sentinel.cli.main import main
from tests.support.jobs import NAN, Net, digest, indices, parallel, rank
from tests.support.loops import BAD, fit, only_culprit, points
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def scripted(module, how):
    if how == "loaded":
        torch.jit.script(module).save(f"module{rank()}.pt")
        return torch.jit.load(f"module{rank()}.pt")
    return torch.jit.script(module) if how == "scripted" else module


def wholly_scripted(how, *, is_watched):
    torch.manual_seed(0)
    model = parallel(scripted(Net(), how), "ddp")
    fit(ddp_sentinel.wrap(model) if is_watched else model, points(NAN), leave_out=() if is_watched else (2,))
    return digest(model.state_dict())


@pytest.mark.parametrize("how", ["scripted", "loaded"])
def test_ddp_around_a_scripted_model_is_watched(how):
    # Each job has its own processes, since the JIT's warm-up changes the bits of a second one.
    bare, watched = (run_ranks(2, wholly_scripted, how, is_watched=each) for each in (False, True))
    assert list(watched) == list(bare) and indices(only_culprit(watched)) == [BAD]


def saves_a_nan():
    model = ddp_sentinel.wrap(parallel(torch.jit.script(Net()), "ddp"))
    fit(model, points())
    next(model.parameters()).detach().fill_(NAN)
    with pytest.raises(ddp_sentinel.TrainingHalted) as halt:
        model.module.state_dict()
    return halt.value.incident.culprits[0].parameters


def test_a_scripted_model_is_checked_before_it_is_saved():
    assert run_ranks(1, saves_a_nan) == [["first.weight"]]


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(10))

    def forward(self, x, factor: float):
        return x + (self.weight.square() * factor).sqrt()


class TakesARoot(Net):
    def forward(self, x, factor):
        return self.last(self.middle(self.first(x), factor))


def with_one_bad_gradient(wrapper, how):
    net = TakesARoot(scripted(Root(), how))
    model = ddp_sentinel.wrap(parallel(net, wrapper, **({"ignored_modules": [net.middle]} if wrapper != "ddp" else {})))
    factors = iter([1.0, 1.0, 1.0 - rank(), 1.0, 1.0])
    fit(model, points(), loss=lambda x, y: F.mse_loss(model(x, next(factors)), y))


@pytest.mark.parametrize(("wrapper", "how"), [("ddp", "loaded"), ("fsdp1", "scripted"), ("fsdp1", "eager")])
def test_a_replay_sees_the_gradient_of_a_loaded_or_ignored_parameter(wrapper, how):
    results = run_ranks(2, with_one_bad_gradient, wrapper, how)
    culprit = only_culprit(results)
    assert (culprit.rank, culprit.verdict) == (1, "numerics")
    assert main(["replay", str(results.folder / "sentinel-runs")]) == 0
