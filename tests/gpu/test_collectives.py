"""The sentinel's own collectives over NCCL. A group of one rank keeps them, so one GPU is enough."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import ddp_sentinel
from ddp_sentinel.comm.collectives import Collectives
from tests.support import gpu_jobs as jobs
from tests.support.gpus import needs_gpus, run_on_gpus

pytestmark = pytest.mark.parametrize("world", [1, pytest.param(2, marks=needs_gpus(2))])


def run_each_kind():
    collectives, rank = Collectives([dist.group.WORLD], torch.empty(0, device="cuda").device), dist.get_rank()
    assert (dist.get_backend(), collectives.groups) == ("nccl", [dist.group.WORLD])
    return (
        collectives.all_reduce_max(rank, math.nan if rank == 0 else 1, -math.inf, 2.0**60 + 256),
        collectives.all_gather("rank" * rank),
        collectives.broadcast_bytes(bytes(range(256)) if rank == 0 else b""),
        collectives.all_reduce_sum([1.5] * (rank + 1)),
    )


def test_each_kind_gives_exact_results(world):
    maxima, sums = [world - 1, math.inf, -math.inf, 2.0**60 + 256], [[1.5], [3.0, 1.5]][world - 1]
    assert run_on_gpus(world, run_each_kind) == [(maxima, ["", "rank"][:world], bytes(range(256)), sums)] * world


class WideAllReduces(TorchDispatchMode):
    """The job's own collectives are in fp32, and the sentinel's is in fp64."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.c10d.allreduce_.default and args[0][0].dtype is torch.float64
        return func(*args, **(kwargs or {}))


def count_in_a_healthy_run():
    model = ddp_sentinel.wrap(jobs.build("ddp"))
    with WideAllReduces() as seen:
        jobs.train(model)
    return seen.count


def test_each_healthy_step_runs_one(world):
    assert run_on_gpus(world, count_in_a_healthy_run) == [jobs.STEPS] * world
