"""What each policy makes of a run with a bad micro-batch in half of its steps, and one poisoned update."""

import contextlib
import math
import random
from argparse import Namespace
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, StackDataset

import ddp_sentinel
from benchmarks import figures
from benchmarks.worker_pool import WorkerPool, own_device
from ddp_sentinel.node import counters
from examples import train

_STEPS, _QUICK_STEPS, _MICRO_BATCHES, _ROWS = 1200, 100, 2, 8
_ROLLBACK_EVERY, _POISONED_AT = 25, 0.6
_HELD_OUT_SHARE, _HELD_OUT_RECORDS = 0.1, 512
_RATE, _TARGET = 3e-3, 1.02
_CLEAN, _JUDGED = "Clean data, no sentinel", "`drop` with rollback"
_BY_HAND = "The same drops and lost steps by hand, no sentinel"
"""It tells the price of the lost data from a fault of the sentinel's."""
_RUNS: dict[str, dict[str, Any] | None] = {
    _CLEAN: None,
    _JUDGED: {"policy": "drop", "rollback_every": _ROLLBACK_EVERY},
    _BY_HAND: None,
    "`skip` with rollback": {"rollback_every": _ROLLBACK_EVERY},
    "`skip`": {},
    "No sentinel": None,
}


class Result(NamedTuple):
    loss: float
    halted_at: int | None
    loss_before_poison: float
    metrics: counters.RankMetrics
    undone: list[int]


def _texts() -> tuple[torch.Tensor, torch.Tensor]:
    """The example's records overlap, so the text itself is cut in two."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore").decode().split())
    tokens, cut = torch.tensor(list(text.encode())), int(len(text) * (1 - _HELD_OUT_SHARE))
    return tokens[:cut], tokens[cut:]


def _records(text: torch.Tensor, count: int, seed: int) -> train.Batch:
    windows = text.unfold(0, train.CONTEXT + 1, 1)
    chosen = windows[torch.randint(len(windows), (count,), generator=torch.Generator().manual_seed(seed))]
    return {"tokens": chosen[:, :-1], "targets": chosen[:, 1:], "weight": torch.ones(count)}


def _spoil(records: train.Batch, steps: int, seed: int, *, by_hand: bool) -> None:
    """One record, in one step of every two. All ranks draw the same places."""
    chance, rows = random.Random(seed), _MICRO_BATCHES * _ROWS
    for pair in range(0, steps, 2):
        step, rank, row = pair + chance.randrange(2), chance.randrange(dist.get_world_size()), chance.randrange(rows)
        weights, total = records["weight"][step * rows : (step + 1) * rows], _MICRO_BATCHES * dist.get_world_size()
        if by_hand:
            weights *= total / (total - 1)
        if rank == dist.get_rank() and by_hand:
            weights.view(_MICRO_BATCHES, _ROWS)[row // _ROWS] = 0
        elif rank == dist.get_rank():
            weights[row] = math.nan


def _train(name: str, steps: int, seed: int, kind: str, left_out: list[int]) -> Result:
    device, options, (text, held_out) = own_device(kind), _RUNS[name], _texts()
    records = _records(text, steps * _MICRO_BATCHES * _ROWS, seed * dist.get_world_size() + dist.get_rank())
    if name != _CLEAN:
        _spoil(records, steps, seed, by_hand=name == _BY_HAND)
    exam = {field: values.to(device) for field, values in _records(held_out, _HELD_OUT_RECORDS, 0).items()}
    torch.manual_seed(seed)
    net = train.Transformer().to(device)
    model = train.parallelize(net, "ddp", device)
    sentinel = None if options is None else ddp_sentinel.of(ddp_sentinel.wrap(model, **options))
    optimizer, batches = (
        torch.optim.AdamW(model.parameters(), lr=_RATE),
        iter(DataLoader(StackDataset(**records), _ROWS)),
    )

    @torch.no_grad()
    def examine() -> float:
        return train.weighted_loss(net(exam["tokens"]), exam).item()

    halted_at, before_poison, undone = None, math.nan, []
    try:
        for step in range(steps):
            for remaining in reversed(range(_MICRO_BATCHES)):
                batch = {field: values.to(device) for field, values in next(batches).items()}
                with model.no_sync() if remaining else contextlib.nullcontext():
                    (train.weighted_loss(model(batch["tokens"]), batch) / _MICRO_BATCHES).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * step / steps)) / 2
            if step not in left_out:
                optimizer.step()
            optimizer.zero_grad()
            # It falls midway between two copies, which is the usual loss.
            if step == int(steps * _POISONED_AT) // _ROLLBACK_EVERY * _ROLLBACK_EVERY + _ROLLBACK_EVERY // 2:
                before_poison = examine()
                if name not in (_CLEAN, _BY_HAND):
                    net.head.weight.data[0, 0] = math.nan
            if (
                sentinel
                and (incident := sentinel.last_incident)
                and incident.step == step
                and incident.action == "rolled_back"
            ):
                undone += range(incident.restored_step, step + 1)
    except ddp_sentinel.TrainingHalted as halt:
        halted_at = halt.incident.step
    return Result(examine(), halted_at, before_poison, counters.current, undone)


def run(args: Namespace) -> bool:
    """True if the target is missed."""
    steps, results = _QUICK_STEPS if args.quick else _STEPS, {}
    note = f"Seed {args.seed}: {steps} steps of {_MICRO_BATCHES} micro-batches of {_ROWS} records a rank, under DDP."
    columns = (
        "Run",
        "Dropped steps",
        "Skipped steps",
        "Undone steps",
        "Before the poison",
        "Held-out loss",
        "Over clean",
    )
    figures.heading("Training through faults", note, *columns, "Target")
    for name in _RUNS:
        left_out = results[_JUDGED].undone if name == _BY_HAND else []
        with WorkerPool(args.ranks, args.device) as pool:
            results[name] = result = pool.call(_train, name, steps, args.seed, args.device, left_out)[0]
        ratio = result.loss / results[_CLEAN].loss
        counts = result.metrics.dropped_steps, result.metrics.skipped_steps, len(result.undone)
        ending = f"{result.loss:.4f}" if result.halted_at is None else f"halted at step {result.halted_at}"
        cells = (
            "" if left_out else f"{result.loss_before_poison:.4f}",
            ending,
            f"{ratio:.4f}" if math.isfinite(ratio) else "",
        )
        figures.row(name, *counts, *cells, figures.against(_TARGET if name == _JUDGED else None, ratio))
    return not results[_JUDGED].loss <= _TARGET * results[_CLEAN].loss
