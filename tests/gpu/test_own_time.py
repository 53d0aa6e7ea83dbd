"""`own_seconds_total`, by a clock that ticks for each call that the sentinel makes and jumps for the rest."""

import os
import sys

import pytest
import torch

import ddp_sentinel
from ddp_sentinel.compat import own_time
from ddp_sentinel.node import counters
from tests.support import gpu_jobs as jobs
from tests.support import simulated_cuda
from tests.support.gpus import needs_gpus, needs_simulator, run_on_gpus

pytestmark = [needs_simulator("it counts the waits for the GPU"), needs_gpus(2)]

PACKAGE, JUMP, WARM_STEPS = os.path.dirname(ddp_sentinel.__file__), 1e6, 3


def count_by_calls(wrapper):
    ticks = jumps = 0

    def tick(frame, event, _):
        nonlocal ticks
        ticks += event in ("call", "c_call") and frame.f_code.co_filename.startswith(PACKAGE)

    def jump(*_):
        nonlocal jumps
        jumps += 1

    own_time.now = lambda: ticks + JUMP * (jumps + simulated_cuda.syncs())
    model = ddp_sentinel.wrap(jobs.build(wrapper))
    optimizer, marks = torch.optim.SGD(model.parameters(), lr=0.01), []
    model.get_submodule("module.head" if wrapper == "ddp" else "head").register_forward_hook(jump)
    # On the calling thread the profile also sees the hooks inside backward.
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(tick)
        for batch in jobs.batches():
            loss = jobs.loss_of(model, *batch)
            loss.register_hook(jump)
            loss.item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            marks.append((counters.current.own_seconds, ticks))
        sys.setprofile(None)
    return [last - first for first, last in zip(marks[WARM_STEPS], marks[-1], strict=True)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_it_counts_the_hooks_of_the_whole_step_and_neither_the_job_nor_the_wait_for_the_gpu(wrapper):
    for counted, calls in run_on_gpus(2, count_by_calls, wrapper):
        # The rest are the few lines with which each patch passes its call on.
        assert 0.85 * calls < counted <= calls
