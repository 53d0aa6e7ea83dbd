"""A program's batches, with its fault planted in them."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.programs.description import RANKS, ROWS, Program
from benchmarks.programs.measures import follow

FEATURES, OUTPUTS = 6, 3
DIVISOR, RADICAND = FEATURES, FEATURES + 1
"""Two more columns of the input. A zero in the first makes a NaN in forward, and in the second only in backward."""
_PLANTED = {"input": (0, math.nan), "forward": (DIVISOR, 0.0), "backward": (RADICAND, 0.0), "spike": (0, 100.0)}
Batch = tuple[Tensor, Tensor]


@dataclasses.dataclass
class Collated:
    x: Tensor
    y: Tensor


class Stream(IterableDataset):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __iter__(self) -> Iterator[Batch]:
        return zip(self.x, self.y, strict=True)


def points(batches: int, seed: int) -> Batch:
    generator, size = torch.Generator().manual_seed(seed), batches * ROWS
    x = torch.cat([torch.randn(size, FEATURES, generator=generator), torch.ones(size, 2)], 1)
    return x, torch.randn(size, OUTPUTS, generator=generator)


def training_batches(program: Program, rank: int) -> Iterator[Batch]:
    count = program.skipped_batches + program.steps * program.micro_batches + program.prefetch
    x, y = points(count, program.seed * RANKS + rank)
    if (fault := program.fault) and fault.rank == rank:
        batch = program.skipped_batches + fault.step * program.micro_batches + fault.micro_batch
        column, value = _PLANTED[fault.cause]
        (y if fault.cause == "spike" else x)[batch * ROWS + program.seed % ROWS, column] = value
    batches = _delivered(program, _loader(program.loader, x, y, program.workers), "batches")
    if program.two_loaders:
        targets = _delivered(program, _loader("tensors", x, y), "batches")
        batches = ((first[0], second[1]) for first, second in zip(batches, targets, strict=True))
    batches = itertools.islice(batches, program.skipped_batches, None)
    ahead = collections.deque(itertools.islice(batches, program.prefetch))
    for batch in batches:
        ahead.append(batch)
        yield ahead.popleft()


def evaluation_batches(program: Program) -> Iterator[Batch]:
    return _delivered(program, _loader(program.loader, *points(6, program.seed)), "evaluation batches")


def _to_numpy(samples: list[Batch]) -> list[np.ndarray]:
    return [np.stack([tensor.numpy() for tensor in column]) for column in zip(*samples, strict=True)]


def _to_object(samples: list[Batch]) -> Collated:
    return Collated(*map(torch.stack, zip(*samples, strict=True)))


def _loader(kind: str | None, x: Tensor, y: Tensor, workers: int = 0) -> Any:
    if kind is None:
        return ((a.clone(), b.clone()) for a, b in zip(x.split(ROWS), y.split(ROWS), strict=True))
    if kind == "dicts":
        dataset = [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]
    else:
        dataset = Stream(x, y) if kind == "iterable" else TensorDataset(x, y)
    options = {"num_workers": workers, "multiprocessing_context": "fork", "timeout": 60} if workers else {}
    return DataLoader(dataset, ROWS, collate_fn={"numpy": _to_numpy, "collate": _to_object}.get(kind), **options)


def _delivered(program: Program, loader: Any, kind: str) -> Iterator[Batch]:
    for batch in loader:
        fields = vars(batch) if isinstance(batch, Collated) else batch
        x, y = fields.values() if isinstance(fields, dict) else fields
        follow(kind, x)
        yield torch.as_tensor(x).to(program.device), torch.as_tensor(y).to(program.device)
