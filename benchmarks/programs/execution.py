"""One run of a program on one rank, with the sentinel or without it."""

import dataclasses
import multiprocessing
import random
import weakref
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import ddp_sentinel
from benchmarks.programs import by_hand, data
from benchmarks.programs.description import EVALUATED_STEPS, RANKS, STEPS, Program
from benchmarks.programs.measures import Census, Counting, local
from benchmarks.programs.trainer import Remedy, Trainer

DELETED = "after the model is deleted"
_COUNTED_STEPS = 0, 2, STEPS - 1
AfterStep = Callable[[Trainer], None]


@dataclasses.dataclass
class Outcome:
    steps: int = 0
    bits: dict[str, str] = dataclasses.field(default_factory=dict)
    censuses: dict[str, Census] = dataclasses.field(default_factory=dict)
    values: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """After the step that may be dropped, and at the end."""
    buffer_bytes: int = 0
    state_sizes: list[int] = dataclasses.field(default_factory=list)
    """The bytes of each tensor that a copy for a rollback holds."""
    incidents: list[ddp_sentinel.Incident] = dataclasses.field(default_factory=list)


def execute(program: Program, watched: bool, after_step: AfterStep | None = None, drops: bool = False) -> Outcome:
    """An exception ends the rank, since its peer may be left inside a collective. `drops` is for a bare run."""
    multiprocessing.current_process().daemon = False  # A daemon may not start a loader's workers.
    outcome = Outcome()
    with Counting() as counting:
        sentinel = _train(program, watched, after_step, drops, counting, outcome)
        left = sentinel and weakref.ref(sentinel)  # A job that deletes its model keeps no handle to the sentinel.
        del sentinel
        outcome.censuses[DELETED] = counting.census()
        if sentinel := left and left():
            sentinel.close()
        del sentinel
    return outcome


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _start(program: Program, watched: bool) -> tuple[Trainer, "ddp_sentinel.Sentinel | None"]:
    trainer = Trainer(program)
    return trainer, ddp_sentinel.of(ddp_sentinel.wrap(trainer.model, **dict(program.options))) if watched else None


def _resume(
    trainer: Trainer, sentinel: "ddp_sentinel.Sentinel | None"
) -> tuple[Trainer, "ddp_sentinel.Sentinel | None"]:
    checkpoint, progress = trainer.checkpoint(), sentinel and sentinel.state_dict()
    if trainer.program.resume == "rebuilt":
        if sentinel:
            sentinel.close()
        trainer, sentinel = _start(trainer.program, sentinel is not None)
    trainer.load(checkpoint)
    if sentinel:
        sentinel.load_state_dict(progress)
    return trainer, sentinel


def _train(
    program: Program, watched: bool, after_step: AfterStep | None, drops: bool, counting: Counting, outcome: Outcome
) -> "ddp_sentinel.Sentinel | None":
    rank = dist.get_rank()
    _seed(program.seed)
    trainer, sentinel = _start(program, watched)
    _seed(program.seed * RANKS + rank + 1)
    outcome.buffer_bytes = sum(buffer.nbytes for buffer in trainer.model.buffers())
    batches = data.training_batches(dataclasses.replace(program, fault=None) if drops else program, rank)
    undone, rollback, upset = program.undone_steps(rank), by_hand.Rollback(), program.upset
    for step in range(program.steps):
        if program.resume and step == program.resume_step:
            trainer, sentinel = _resume(trainer, sentinel)
        if upset and (upset.step, upset.rank) == (step, rank) and (watched or upset.kind == "drift"):
            by_hand.upset(trainer, upset.kind)
        remedy: Remedy | None = None
        is_bad = step == program.bad_step(rank)
        if is_bad and drops:
            remedy = by_hand.Drop(program, rank, trainer)
        elif step in undone and not watched:
            remedy, rollback.is_last_step = rollback, step == undone[-1]
        left_out = not watched and ((is_bad and not drops) or step in undone)
        trainer.step(step, [next(batches) for _ in range(program.micro_batches)], left_out=left_out, remedy=remedy)
        del remedy
        if after_step:
            after_step(trainer)
        if is_bad and program.may_drop():
            outcome.values |= {f"{name} after the drop": part for name, part in trainer.values().items()}
        if step in (*_COUNTED_STEPS, program.steps - 1):
            outcome.censuses[f"after step {step}"] = counting.census()
        if step in EVALUATED_STEPS:
            trainer.evaluate(rank)
        incident = sentinel and sentinel.last_incident
        if incident and not any(incident is known for known in outcome.incidents):
            outcome.incidents.append(incident)
    outcome.steps = sentinel.step if sentinel else program.steps
    outcome.bits = trainer.bits()
    outcome.values |= trainer.values()
    state = [trainer.weights, list(trainer.model.buffers()), [list(each.state.values()) for each in trainer.optimizers]]
    outcome.state_sizes = [local(leaf).nbytes for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
    return sentinel
