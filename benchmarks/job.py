"""One rank of an ordinary training loop with a real DataLoader."""

import contextlib
import cProfile
import ctypes
import io
import pstats
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.guards import GUARDS
from benchmarks.worker_pool import own_device
from benchmarks.workloads import Workload, units_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_BATCHES_AN_EPOCH = 64


@dataclass(frozen=True)
class Setup:
    workload: Workload
    wrapper: str = "ddp"
    dtype: str = "fp32"
    """Of the weights and so of the gradients: under autocast the scan would only ever see fp32."""
    device: str = "cpu"
    micro_batches: int = 1


def _parallel(model: nn.Module, wrapper: str, device: torch.device) -> nn.Module:
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*units_of(model), model):
        fully_shard(unit, mesh=mesh)
    return model


def keep_freed_memory() -> None:
    """As on a GPU. glibc would hand large blocks back, and the page faults differ by tens of percent by process."""
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, -1)


class Job:
    def __init__(self, setup: Setup, guard: str = "none") -> None:
        self._setup, self._guard = setup, contextlib.ExitStack()
        self.device, dtype, workload = own_device(setup.device), DTYPES[setup.dtype], setup.workload
        self.model = _parallel(workload.model().to(self.device, dtype).train(), setup.wrapper, self.device)
        self.optimizer = (torch.optim.AdamW if workload.adam else torch.optim.SGD)(self.model.parameters(), lr=1e-4)
        tensors = workload.data(_BATCHES_AN_EPOCH * workload.batch_size * dist.get_world_size())
        data = TensorDataset(*(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors))
        sampler: DistributedSampler = DistributedSampler(data)
        self._loader = DataLoader(data, workload.batch_size, sampler=sampler, pin_memory=self.device.type == "cuda")
        self._batches = self._endless()
        self.guard_with(guard)

    def guard_with(self, name: str) -> None:
        self._guard.close()
        GUARDS[name](self, self._guard)

    def _endless(self) -> Iterator[list[Tensor]]:
        while True:
            yield from self._loader

    def step(self) -> None:
        for remaining in reversed(range(self._setup.micro_batches)):
            inputs, targets = (tensor.to(self.device, non_blocking=True) for tensor in next(self._batches))
            with self._syncing(not remaining):
                self.loss(inputs, targets, is_last=not remaining).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def loss(self, inputs: Tensor, targets: Tensor, *, is_last: bool) -> Tensor:
        return self._setup.workload.loss(self.model(inputs), targets)

    def _syncing(self, syncs: bool) -> contextlib.AbstractContextManager:
        if self._setup.wrapper == "ddp":
            return contextlib.nullcontext() if syncs else self.model.no_sync()
        if self._setup.micro_batches > 1:
            self.model.set_requires_gradient_sync(syncs)
        return contextlib.nullcontext()

    def time(self, steps: int) -> float:
        """Seconds a step."""
        dist.barrier()
        self._drain()
        started = time.perf_counter()
        for _ in range(steps):
            self.step()
        self._drain()
        return (time.perf_counter() - started) / steps

    def _drain(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def profile(self, steps: int) -> str:
        """The sentinel's functions, by the time in them and below them."""
        with cProfile.Profile() as profile:
            self.time(steps)
        text = io.StringIO()
        pstats.Stats(profile, stream=text).sort_stats("cumulative").print_stats("ddp_sentinel", 45)
        return text.getvalue()

    def check_healthy(self) -> None:
        """A sentinel that has failed or skips steps would be timed doing something else."""
        if "ddp_sentinel.api" in sys.modules:
            from ddp_sentinel import console, of

            sentinel = of(self.model)
            if console.error_count or sentinel.last_incident or not sentinel.step:
                raise RuntimeError(f"the sentinel did not watch a healthy job: {sentinel.last_incident}")
