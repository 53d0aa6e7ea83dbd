"""The Python calls and ATen ops that the sentinel adds to a healthy step. They are counted, so no noise enters.

The models have as many tensors as real ones, and tiny ones. On a GPU each op would be a kernel launch.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from benchmarks import figures
from benchmarks.worker_pool import WorkerPool

_EARLY, _LONG = (5, 4), (100, 200)
"""The steps to pass over, and the steps to count."""
JOBS = {
    "32-layer transformer, DDP": ("transformer", False, 0, 600, 10),
    "53-block convnet with BatchNorm, DDP": ("convnet", False, 0, 700, 17),
    "The transformer in 33 FSDP2 units": ("transformer", True, 0, 2000, 42),
    "The transformer with 4 no-grad rollouts a step": ("transformer", False, 4, 1700, 10),
}
"""The model, whether it is sharded, the rollouts, and the targets for calls and ops."""


class _OpCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        self.total += not func.is_view
        return func(*args, **(kwargs or {}))


def _ops_in(work: Callable[[], None]) -> int:
    with _OpCounter() as counter:
        work()
    return counter.total


def _calls_in(work: Callable[[], None]) -> int:
    events = {"call": 0, "c_call": 0}

    def hear(frame: Any, event: str, argument: Any) -> None:
        if event in events:
            events[event] += 1

    sys.setprofile(hear)
    try:
        work()
    finally:
        sys.setprofile(None)
    return sum(events.values())


def _build(kind: str, sharded: bool) -> tuple[nn.Module, nn.Module, tuple[int, ...]]:
    if kind == "convnet":
        blocks = ((nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(53))
        net, shape = nn.Sequential(*(layer for block in blocks for layer in block)), (4, 4, 4)
    else:
        block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        net, shape = nn.TransformerEncoder(block, 32, enable_nested_tensor=False), (4, 8)
    if not sharded:
        return net, nn.parallel.DistributedDataParallel(net), shape
    mesh = init_device_mesh("cpu", (1,))
    for unit in (*net.layers, net):
        fully_shard(unit, mesh=mesh)
    return net, net, shape


def _per_step(job: str, window: tuple[int, int], watched: bool) -> tuple[float, float]:
    """The ops are counted first, and the calls in as many steps after those."""
    (kind, sharded, rollouts, *_), (warm_up, steps) = JOBS[job], window
    torch.manual_seed(0)
    net, model, shape = _build(kind, sharded)
    sentinel = ddp_sentinel.of(ddp_sentinel.wrap(model)) if watched else None
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, foreach=True)
    batches = iter(DataLoader(TensorDataset(torch.randn(4 * (warm_up + 2 * steps + 1), *shape)), 4))

    def train(count: int = steps) -> None:
        for _, (x,) in zip(range(count), batches, strict=False):
            with torch.no_grad():
                for _ in range(rollouts):
                    x = net(x)
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    train(warm_up)
    ops, calls = _ops_in(train), _calls_in(train)
    if sentinel:
        sentinel.close()
    return calls / steps, ops / steps


def added(job: str, window: tuple[int, int] = _EARLY) -> list[int]:
    bare, watched = _per_step(job, _EARLY, False), _per_step(job, window, True)
    return [round(ours - theirs) for ours, theirs in zip(watched, bare, strict=True)]


def run(args: Namespace) -> None:
    note = (
        "Added to a step on one rank: in steps 5 to 12, and as a mean over 200 later ones with their periodic checks."
    )
    figures.heading("Host work", note, "Job", "Calls", "Target", "Ops", "Target", "Later: calls, ops")
    with WorkerPool(1) as pool:
        for job, (*_, most_calls, most_ops) in JOBS.items():
            calls, ops = pool.call(added, job)[0]
            later = "" if args.quick else "{:,}, {}".format(*pool.call(added, job, _LONG)[0])
            verdicts = figures.against(most_calls, calls), figures.against(most_ops, ops)
            figures.row(job, f"{calls:,}", verdicts[0], ops, verdicts[1], later)
