"""Run a function on ranks that have GPUs: the machine's own if torch has CUDA, and simulated ones otherwise."""

import contextlib
import functools
import os
from multiprocessing import forkserver, resource_tracker

import pytest
import torch
import torch.distributed as dist

from ddp_sentinel.comm.collectives import Collectives
from tests.support import simulated_cuda
from tests.support.ranks import PRELOADED, run_ranks

SIMULATED_GPUS = int(os.environ.get("SENTINEL_SIMULATED_GPUS", 4))
"""Set the variable to 1 to rehearse a machine with one GPU."""


def has_real_gpu():
    return torch.cuda.is_available() and not simulated_cuda.is_active()


def gpu_count():
    return torch.cuda.device_count() if has_real_gpu() else SIMULATED_GPUS


def needs_simulator(reason):
    return pytest.mark.skipif(has_real_gpu(), reason=f"needs the CUDA simulator: {reason}")


def needs_gpus(count):
    """For what ranks cannot do while they share a GPU, such as anything that depends on NCCL."""
    return pytest.mark.skipif(gpu_count() < count, reason=f"needs {count} GPUs, one for each NCCL rank")


def world_for(wrapper):
    """Two ranks where they can be had. FSDP needs NCCL, as gloo has no reduce-scatter on a GPU in some releases."""
    return 2 if wrapper.startswith("ddp") or (wrapper != "plain" and gpu_count() > 1) else 1


def run_on_gpus(world, function, *args, gpus=None, **options):
    """Like `run_ranks`, with each rank's GPU as its current device. `gpus` is the most GPUs to use.

    The default group is NCCL if there is a GPU for each rank. Otherwise the ranks share the first GPU over gloo,
    since NCCL refuses two ranks on one GPU.
    """
    __tracebackhide__ = True
    gpus = min(gpus or gpu_count(), gpu_count())
    with forking_with_gpus():
        return run_ranks(world, function, *args, prepare=functools.partial(_take_gpu, gpus), **options)


def forking_with_gpus():
    """Each process that multiprocessing's forkserver starts within this context has GPUs."""
    __tracebackhide__ = True
    return contextlib.nullcontext() if has_real_gpu() else _forking_from(_simulator_server())


def _take_gpu(gpus, rank, world):
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", NCCL_SOCKET_IFNAME="lo")
    if simulated_cuda.is_active():
        simulated_cuda.set_device_count(gpus)
    Collectives.smallest_group = 1
    torch.cuda.set_device(rank if world <= gpus else 0)
    return dist.Backend.NCCL if world <= gpus else dist.Backend.GLOO


@functools.cache
def _simulator_server():
    """The simulator must be loaded before torch, so the forkserver of `run_ranks` cannot serve."""
    __tracebackhide__ = True
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*PRELOADED, __name__])
    resource_tracker.ensure_running()  # Both servers share the tracker, which needs none of the variables.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in simulated_cuda.environment(SIMULATED_GPUS).items():
            patch.setenv(name, value)
        server.ensure_running()
    return server


@contextlib.contextmanager
def _forking_from(server):
    """multiprocessing knows of one forkserver only, and reaches it through this function."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "connect_to_new_process", server.connect_to_new_process)
        yield
