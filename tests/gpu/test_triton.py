"""A kernel that the dispatcher never sees: Triton's on a real GPU, and NumPy's on the simulator."""

import numpy as np
import pytest
import torch
from torch import nn

import ddp_sentinel
from tests.support import simulated_cuda
from tests.support.gpus import run_on_gpus
from tests.support.hazards import BAD_INDEX, BAD_STEP, WIDTH, features, train
from tests.support.jobs import blamed_line, indices, parallel


def launch(source, target):
    if simulated_cuda.is_active():
        with np.errstate(all="ignore"), torch.utils._python_dispatch._disable_current_modes():
            np.log(simulated_cuda.host_view(source).numpy(), out=simulated_cuda.host_view(target).numpy())
    else:
        from tests.support import triton_kernels

        triton_kernels.log(source, target)


class Log(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        launch(x, result := torch.empty_like(x))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0]


class LogOfEnergy(nn.Linear):
    def forward(self, x, signs, counts):
        energy = (super().forward(x).square() + 1) * signs * counts / counts  # BEFORE
        return Log.apply(energy)


def run(fault):
    """The bad record is finite: a sign of -1 fails in the "kernel", and a count of 0 "before" it."""
    x = features(WIDTH)
    signs, counts = torch.ones(2, len(x), 1)
    if fault == "kernel":
        signs[BAD_INDEX] = -1
    elif fault == "before":
        counts[BAD_INDEX] = 0
    torch.manual_seed(0)
    model = ddp_sentinel.wrap(parallel(LogOfEnergy(WIDTH, WIDTH), "ddp", "cuda"))
    incident = train(model, lambda *batch: model(*batch).mean(), x, signs, counts)
    return incident, all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("fault", ["kernel", "before"])
def test_a_nan_from_the_kernel_or_through_it_is_skipped_and_keeps_its_origin(fault):
    ((incident, is_finite),) = run_on_gpus(1, run, fault)
    (culprit,) = incident.culprits
    assert (incident.step, incident.action, is_finite) == (BAD_STEP, "skipped", True)
    assert (culprit.verdict, indices(culprit)) == ("data", [BAD_INDEX]), culprit.reason
    assert "empty" not in culprit.origin.op, culprit.origin
    assert ("# BEFORE" in blamed_line(culprit)) == (fault == "before"), culprit.origin


def test_a_healthy_run_has_no_incident():
    assert run_on_gpus(1, run, None) == [(None, True)]
