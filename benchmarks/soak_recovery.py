"""One long job that keeps dropping, rolling back and drifting, and what its ranks hold as it goes."""

import gc
import itertools
import math
import time
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from benchmarks import figures
from benchmarks.programs.measures import local
from benchmarks.soak_job import ROWS, parallel, syncing
from benchmarks.worker_pool import RankFailed, WorkerPool
from ddp_sentinel import console
from ddp_sentinel.node import counters

RANKS = {"ddp": 2, "fsdp1": 2, "fsdp2": 2, "hybrid fsdp2": 4}
_REPLICATED = "ddp", "hybrid fsdp2"
_CYCLE, _DROP_AT, _POISON_AT, _DRIFT_AT = 8, 1, 3, (5, 6)
_MICRO_BATCHES, _WIDTH = 2, 256
_WARM_CYCLES = 20
"""By then the windows of past steps are full, and the first diagnoses have run."""
_OPTIONS = {"policy": "drop", "rollback_every": 2, "drift_every": 1, "spike_sigma": 20}
_SECONDS_TO_START, _SECONDS_A_CYCLE = 120, 10


class Holdings(NamedTuple):
    resident_mb: float
    tensors: int
    objects: int
    descriptors: int
    threads: int


_ALLOWED_GROWTH = Holdings(resident_mb=8, tensors=0, objects=2000, descriptors=0, threads=0)
"""The run-up, which has a bound, still adds some objects."""


class Model(nn.Module):
    """It is wide enough for a leaked gradient or copy to show in the resident memory."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.BatchNorm1d(_WIDTH), nn.Tanh())
        self.second = nn.Linear(_WIDTH, 1)
        self.marker = nn.Parameter(torch.zeros(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x)).squeeze(1) + 0 * self.marker.sum()


class Rank:
    def __init__(self, wrapper: str) -> None:
        self._has_replicas = wrapper in _REPLICATED
        shape, names = ((2, 2), ("replicate", "shard")) if "hybrid" in wrapper else ((RANKS[wrapper],), None)
        self._net = Model()
        self._model = parallel(self._net, wrapper, init_device_mesh("cpu", shape, mesh_dim_names=names))
        self._sentinel = ddp_sentinel.of(ddp_sentinel.wrap(self._model, **_OPTIONS))
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4)
        torch.manual_seed(dist.get_rank())

    def run(self, cycles: int) -> tuple[Holdings, dict[str, int]]:
        for cycle in range(cycles):
            self._cycle(is_guilty=cycle % dist.get_world_size() == dist.get_rank())
        seen = counters.current
        counts = {"drops": seen.dropped_steps, "rollbacks": seen.rollbacks, "drifts": seen.incidents["drift"]}
        return _holdings(), counts | {"own failures": console.error_count}

    def _cycle(self, *, is_guilty: bool) -> None:
        x = torch.randn(_CYCLE * _MICRO_BATCHES * ROWS, _WIDTH)
        y = torch.randn(len(x))
        if is_guilty:
            x[_DROP_AT * _MICRO_BATCHES * ROWS] = math.nan
        batches = iter(DataLoader(TensorDataset(x, y), ROWS))
        for step in range(_CYCLE):
            if self._has_replicas:  # It lasts until it is reported, and is then mended, so each cycle's is new.
                local(self._net.marker).data.fill_(is_guilty and step in _DRIFT_AT)
            if is_guilty and step == _POISON_AT:
                local(next(self._net.first.parameters())).data.view(-1)[0] = math.nan
            for number, (inputs, targets) in enumerate(itertools.islice(batches, _MICRO_BATCHES), 1):
                with syncing(self._model, number == _MICRO_BATCHES):
                    (self._model(inputs) - targets).square().mean().backward()
            self._optimizer.step()
            self._optimizer.zero_grad()


def _holdings() -> Holdings:
    """A writer in the background holds a thread and a file for a moment, so the least of a few looks counts."""
    process, looks = psutil.Process(), []
    for _ in range(10):
        time.sleep(0.1)
        looks.append((process.num_fds(), process.num_threads()))
    gc.collect()
    objects = gc.get_objects()
    tensors = sum(issubclass(type(thing), torch.Tensor) for thing in objects)
    return Holdings(process.memory_info().rss / 2**20, tensors, len(objects), *map(min, zip(*looks, strict=True)))


def _soak(wrapper: str, cycles: int) -> list[str]:
    """Print the row, and return the problems."""
    with WorkerPool(RANKS[wrapper]) as job:
        job.call(Rank, wrapper, keep=True, timeout=_SECONDS_TO_START)
        first, last = (
            job.call("run", count, timeout=_SECONDS_TO_START + count * _SECONDS_A_CYCLE)
            for count in (_WARM_CYCLES, cycles)
        )
    total = _WARM_CYCLES + cycles
    planted = {"drops": total, "rollbacks": total, "drifts": total * (wrapper in _REPLICATED), "own failures": 0}
    problems = [f"rank {rank} counted {counts}" for rank, (_, counts) in enumerate(last) if counts != planted]
    growth = [
        max(after[at] - before[at] for (before, _), (after, _) in zip(first, last, strict=True))
        for at in range(len(Holdings._fields))
    ]
    limits = zip(Holdings._fields, growth, _ALLOWED_GROWTH, strict=True)
    problems += [f"{name} grew" for name, grown, allowed in limits if grown > allowed]
    counts = (last[0][1][name] for name in ("drops", "rollbacks", "drifts"))
    figures.row(wrapper, *counts, f"{growth[0]:+.1f}", *(f"{grown:+}" for grown in growth[1:]), "; ".join(problems))
    return problems


def run(cycles: int) -> bool:
    """True if something grew, or a fault was not met as it should be."""
    note = f"The most that a rank has gained in {cycles} cycles of {_CYCLE} steps, after the first {_WARM_CYCLES}."
    gains = "Resident MB", "Tensors", "Python objects", "Descriptors", "Threads"
    figures.heading("Soak of the remedies", note, "Wrapper", "Drops", "Rollbacks", "Drifts", *gains, "Problems")
    failed = False
    for wrapper in RANKS:
        try:
            failed |= bool(_soak(wrapper, cycles))
        except RankFailed as error:
            failed = True
            print(f"{wrapper}: {error}", flush=True)
    return failed
