"""The cost of a diagnosis where it is greatest: in a model of many tiny tensors, whose ops cost next to nothing."""

import math
import statistics
import time
from argparse import Namespace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from benchmarks import figures
from benchmarks.worker_pool import WorkerPool, own_device

_WIDTH, _ROWS, _BAD_STEP = 16, 8, 6
_CASES = (("A NaN input", "auto"), ("A NaN input", "off"), ("A finite sample", "auto"))


class _Residuals(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + 1e-3 * layer(x)
        return x


def _diagnose(tensors: int, fault: str, capsules: str, kind: str) -> tuple[float, float, int]:
    device, count = own_device(kind), _ROWS * (_BAD_STEP + 1)
    model = nn.parallel.DistributedDataParallel(_Residuals(tensors // 2).to(device))
    sentinel = ddp_sentinel.of(ddp_sentinel.wrap(model, capsules=capsules))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    inputs, divisors, times = torch.randn(count, _WIDTH), torch.ones(count), []
    if dist.get_rank() == 0 and "NaN" in fault:
        inputs[-3, 0] = math.nan
    elif dist.get_rank() == 0:
        divisors[-3] = 0
    for x, divisor in DataLoader(TensorDataset(inputs, divisors), _ROWS):
        started = time.perf_counter()
        (model(x.to(device)).square().mean(1) / divisor.to(device)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - started)
    return statistics.median(times[3:-1]), times[-1], sentinel.last_incident.diagnosis["replays"]


def run(args: Namespace) -> None:
    tensors = 500 if args.quick else 5000
    note = f"{tensors:,} parameter tensors under DDP and AdamW: all that the bad step takes over a good one."
    columns = "Fault", "Capsules", "Step ms", "Incident s", "Replays", "In steps", "Target"
    figures.heading("A diagnosis of many tiny tensors", note, *columns)
    for fault, capsules in _CASES:
        with WorkerPool(args.ranks, args.device) as pool:
            step, bad, replays = pool.call(_diagnose, tensors, fault, capsules, args.device)[0]
        cost = bad / step - 1
        times = f"{step * 1e3:.0f}", f"{bad - step:.1f}"
        figures.row(fault, capsules, *times, replays, f"{cost:.1f}", figures.against(20, cost))
