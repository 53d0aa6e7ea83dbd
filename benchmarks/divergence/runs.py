"""The runs of the benchmark, and the ordinary loop that trains them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.divergence.tasks import TASKS

STEPS = 200
SCHEDULES: dict[str, Callable[[int], float]] = {
    "constant": lambda step: 1.0,
    "warm-up": lambda step: min(1.0, (step + 1) / 100),
    "slow warm-up": lambda step: 1000 ** min(0.0, step / 120 - 1),
    "raised": lambda step: 1.0 if step >= 70 else 0.002,
    "restarts": lambda step: (1 + math.cos(math.pi * (step % 60) / 60)) / 2,
}


class Run(NamedTuple):
    task: str
    optimizer: str
    rate: float
    schedule: str = "constant"
    batch: int = 16
    noise: float = 0.5
    changes_data: bool = False
    """Half-way it goes on with other patterns and more noise."""
    fp16: bool = False


_SOUND = {"transformer": (0.1, 1e-2), "convnet": (0.03, 1e-2), "vae": (0.003, 5e-3)}
_TOO_HIGH = {"transformer": (3.0, 1.0), "convnet": (3.0, 3.0), "vae": (0.1, 0.5)}


def _rates(table: dict[str, tuple[float, float]]) -> Iterator[tuple[str, str, float]]:
    return ((task, name, rate) for task in table for name, rate in zip(("SGD", "AdamW"), table[task], strict=True))


# Adam's updates are bounded, so in fp32 a classifier only gets worse. It takes fp16 to end in a NaN.
DIVERGING = [
    Run(task, optimizer, rate * factor, schedule, fp16=optimizer == "AdamW" and task != "vae")
    for task, optimizer, rate in _rates(_TOO_HIGH)
    for schedule, factor in (
        ("constant", 1),
        ("constant", 10),
        ("warm-up", 1),
        ("warm-up", 5),
        ("slow warm-up", 3),
        ("raised", 2),
    )
]
HEALTHY = [
    run
    for task, optimizer, rate in _rates(_SOUND)
    for run in (
        Run(task, optimizer, rate),
        Run(task, optimizer, rate / 3, batch=2, noise=1.5),
        Run(task, optimizer, rate, "warm-up", fp16=task != "vae"),
        Run(task, optimizer, rate, "restarts", noise=0.0),
        Run(task, optimizer, rate, "raised"),
        Run(task, optimizer, rate / 3, changes_data=True),
    )
]


def train(run: Run, seed: int, prepare: Callable[[nn.Module], nn.Module], rank: int = 0) -> Iterator[float]:
    """Yields the loss of each step, after its update. Every rank has the same task, and its own order of samples."""
    torch.manual_seed(seed)
    task, half = TASKS[run.task], STEPS // 2 * run.batch
    model = prepare(task.model())
    first = TensorDataset(*task.data(half, run.noise))
    second = TensorDataset(*task.data(half, 3 * run.noise)) if run.changes_data else first
    if run.optimizer == "SGD":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), run.rate, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), run.rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, SCHEDULES[run.schedule])
    scaler = torch.amp.GradScaler("cpu", growth_interval=20, enabled=run.fp16)
    torch.manual_seed(1000 * seed + rank)
    for data in (first, second):
        for batch in DataLoader(data, run.batch, shuffle=True):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=run.fp16):
                loss = task.loss(model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            yield loss.item()
