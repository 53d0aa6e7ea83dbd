"""A healthy step syncs with the host once, after backward, and its checks wait for the right stream."""

import math
import warnings

import pytest
import torch

import ddp_sentinel
from tests.support import gpu_jobs as jobs
from tests.support.gpus import gpu_count, run_on_gpus


def nccl_world(wrapper):
    """Ranks that share a GPU use gloo, which has syncs of its own."""
    return 1 if wrapper == "plain" else min(2, gpu_count())


def syncs_in_each_step(model):
    optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.01), []
    for batch in jobs.batches():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            jobs.loss_of(model, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    return counts[3:]  # the first steps look at the buffers and rebuild the buckets


def count_syncs(wrapper):
    bare = syncs_in_each_step(jobs.build(wrapper))
    return bare, syncs_in_each_step(ddp_sentinel.wrap(jobs.build(wrapper)))


@pytest.mark.parametrize("wrapper", ["plain", "ddp", "ddp with a hook", "fsdp1", "fsdp2"])
def test_the_sentinel_adds_one_sync_to_a_step(wrapper):
    for bare, watched in run_on_gpus(nccl_world(wrapper), count_syncs, wrapper):
        assert watched == [count + 1 for count in bare]


def forbid_syncs_inside_backward(wrapper):
    """A sync in a hook then raises, which the sentinel reports and `run_on_gpus` fails on."""
    model = ddp_sentinel.wrap(jobs.build(wrapper))
    optimizer, engine = torch.optim.SGD(model.parameters(), lr=0.01), torch.autograd.Variable._execution_engine

    def allow():
        torch.cuda.set_sync_debug_mode("default")

    def forbid(gradient):
        torch.cuda.set_sync_debug_mode("error")
        engine.queue_callback(allow)

    for step, batch in enumerate(jobs.batches()):
        loss = jobs.loss_of(model, *batch)
        if step >= 3:
            loss.register_hook(forbid)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return ddp_sentinel.of(model).step


@pytest.mark.parametrize("wrapper", ["ddp", "ddp with a hook", "fsdp1", "fsdp2"])
def test_no_hook_syncs_inside_backward(wrapper):
    assert set(run_on_gpus(nccl_world(wrapper), forbid_syncs_inside_backward, wrapper)) == {jobs.STEPS}


def spoil_a_gradient_late_on_a_side_stream(wrapper):
    stream = torch.cuda.Stream()

    def spoil(gradient):
        torch.cuda._sleep(200_000_000)  # a check on another stream would read before the NaN is there
        return gradient * math.nan

    with torch.cuda.stream(stream):
        model = ddp_sentinel.wrap(jobs.build(wrapper), diagnose="off")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, batch in enumerate(jobs.batches()):
            loss = jobs.loss_of(model, *batch)
            if step == jobs.BAD_STEP:
                loss.register_hook(spoil)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return ddp_sentinel.of(model).last_incident, jobs.state_of(model)


@pytest.mark.parametrize("wrapper", ["plain", "ddp", "fsdp1", "fsdp2"])
def test_a_job_on_a_side_stream_is_read_after_its_kernels(wrapper):
    for incident, state in run_on_gpus(nccl_world(wrapper), spoil_a_gradient_late_on_a_side_stream, wrapper):
        assert (incident.step, incident.action) == (jobs.BAD_STEP, "skipped")
        assert all(math.isfinite(value) for tensor in state for value in tensor)


def syncs_of_a_back_off(wrapper, depth):
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(depth))).to(jobs.GPU)
    model = ddp_sentinel.wrap(model if wrapper == "plain" else torch.nn.parallel.DistributedDataParallel(model))
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=2.0**60)
    for batch in jobs.batches():
        with torch.autocast("cuda", torch.float16):
            loss = scaler.scale(jobs.loss_of(model, *batch))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loss.backward()
            torch.cuda.set_sync_debug_mode("default")
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2.0 ** (60 - jobs.STEPS) and ddp_sentinel.of(model).last_incident is None
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("wrapper", ["plain", "ddp"])
def test_a_routine_back_off_takes_a_few_syncs_whatever_the_model(wrapper):
    small, large = (run_on_gpus(nccl_world(wrapper), syncs_of_a_back_off, wrapper, depth)[0] for depth in (1, 12))
    assert 1 < small == large <= 6
