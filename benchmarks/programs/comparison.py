"""How a run may differ from its bare reference."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.programs.description import RANKS, Program
from benchmarks.programs.execution import DELETED, Outcome

_ALARMS = ("Traceback", "ddp-sentinel: warning")
_WRONG_VERDICTS = ("device", "unreproducible", "state")
_SPARE_BATCHES = 16
"""A diagnosis needs this step's batches and the last clean ones, of up to two loaders."""
_SPARE_TENSORS, _SPARE_BYTES = 96, 32 << 10
_SPARE_FILES, _SPARE_FILES_WITH_WORKERS = 16, 48
_COPIES = 2
_NOT_ROLLED_BACK = "averages", "evaluation scores", "scale"
"""These have seen the undone updates, which the reference never made."""
_ROUNDING, _ROUNDING_IN_HALF = 1e-4, 1e-2
"""Of a part's largest value. A drop sums in another order than its reference."""
_REASONS_TO_SKIP: dict[str, Callable[[Program], object]] = {
    "no micro-batch of the step is innocent": lambda program: (
        program.wrapper == "plain"
        and (program.micro_batches == 1 or program.fault.step == program.fault.micro_batch == 0)
    ),
    "a gradient hook lies on the path": lambda program: (
        {"activation_gradient", "parameter_gradient"} & {*program.hooks}
    ),
    "state that is not recorded": lambda program: (
        {*program.state} - {"batch_norm", "python", "numpy"}
        or (program.update == "two_passes" and not program.set_to_none)
    ),
    "the loop has changed it between them": lambda program: program.update == "two_passes" and not program.set_to_none,
    "another model's gradients": lambda program: "head" in program.second_models,
}
"""What a program must have to earn each. Otherwise a policy that always skipped would pass."""


class Disagreement(NamedTuple):
    kind: str
    """One of `bits`, `ending`, `tensors`, `files` and `incidents`."""
    detail: str


def in_log(log: str) -> Iterator[Disagreement]:
    for line in dict.fromkeys(log.splitlines()):
        if any(alarm in line for alarm in _ALARMS):
            yield Disagreement("ending", f"the log has: {line}")


def has_dropped(outcome: Outcome) -> bool:
    return any(incident.action == "dropped" for incident in outcome.incidents)


def _unequal(program: Program, rank: int, bare: Outcome, other: Outcome) -> list[str]:
    names = [name for name in bare.bits if other.bits[name] != bare.bits[name]]
    if program.undone_steps(rank):
        return [name for name in names if name not in _NOT_ROLLED_BACK]
    if not has_dropped(other):
        return names
    limit = _ROUNDING_IN_HALF if program.autocast else _ROUNDING
    gaps = {name: _gap(values, other.values[name]) for name, values in bare.values.items()}
    far = [f"{name} by {gap:.1g}" for name, gap in gaps.items() if not gap <= limit]
    return [name for name in names if name not in gaps] + far


def _gap(reference: np.ndarray, found: np.ndarray) -> float:
    if reference.shape != found.shape:
        return np.inf
    return np.abs(found - reference).max(initial=0) / np.abs(reference).max(initial=1e-30)


def in_outcomes(program: Program, rank: int, bare: Outcome, other: Outcome) -> Iterator[Disagreement]:
    if other.steps != bare.steps:
        yield Disagreement("ending", f"rank {rank} counted {other.steps} steps, not {bare.steps}")
    if unequal := _unequal(program, rank, bare, other):
        yield Disagreement("bits", f"rank {rank} differs in {', '.join(unequal)}")
    spare_files = _SPARE_FILES_WITH_WORKERS if program.workers else _SPARE_FILES
    for moment, reference in bare.censuses.items():
        census = other.censuses[moment]
        # Weights, activations and evaluation's batches have no allowance.
        spare = {"tensors": _SPARE_TENSORS, "bytes": _SPARE_BYTES, "batches": _SPARE_BATCHES}
        if moment != DELETED or reference.alive["weights"]:  # FSDP's own cycles keep a deleted model alive.
            spare["bytes"] += 2 * bare.buffer_bytes
            if "rollback_every" in dict(program.options):
                spare["tensors"] += _COPIES * len(bare.state_sizes)
                spare["bytes"] += _COPIES * sum(bare.state_sizes)
        extra = census.alive - reference.alive
        if excess := [f"{count} more {kind}" for kind, count in extra.items() if count > spare.get(kind, 0)]:
            yield Disagreement("tensors", f"rank {rank} has {', '.join(excess)} {moment}")
        if abs(census.files - reference.files) > spare_files:
            yield Disagreement("files", f"rank {rank} has opened {census.files}, not {reference.files}, {moment}")


def _expected(program: Program, rank: int, watched: Outcome) -> list[tuple[int, str, list[int]]]:
    upset = program.upset
    if (step := program.bad_step(rank)) is not None:
        drops = program.may_drop() and not any(incident.skip_reason for incident in watched.incidents)
        return [(step, "dropped" if drops else "skipped", [program.fault.rank])]
    if program.undone_steps(rank):
        # A fault that is put down to the optimizer bears the step of the update.
        stages = {culprit.stage for incident in watched.incidents for culprit in incident.culprits}
        return [(upset.step - (stages == {"optimizer"}), "rolled_back", [upset.rank])]
    # Two replicas have no majority, so both are named.
    return [(upset.step + 1, "observed", list(range(RANKS)))] if upset and upset.kind == "drift" else []


def _in_remedies(program: Program, rank: int, watched: Outcome) -> Iterator[str]:
    undone = program.undone_steps(rank)
    for incident in watched.incidents:
        reason = incident.skip_reason
        if reason and not any(words in reason and fits(program) for words, fits in _REASONS_TO_SKIP.items()):
            yield f"skipped without cause: {reason}"
        if incident.action == "dropped" and incident.dropped["micro_batches"] != 1:
            yield f"dropped {incident.dropped}"
        if undone and incident.restored_step != undone[0]:
            yield f"went back to step {incident.restored_step}, not {undone[0]}"
        if incident.kind == "drift" and any(culprit.parameters != ["first.weight"] for culprit in incident.culprits):
            yield f"saw a drift in {[culprit.parameters for culprit in incident.culprits]}"


def in_incidents(program: Program, rank: int, watched: Outcome) -> Iterator[Disagreement]:
    yield from (Disagreement("incidents", f"rank {rank} {detail}") for detail in _in_remedies(program, rank, watched))
    expected = _expected(program, rank, watched)
    found = [(each.step, each.action, [culprit.rank for culprit in each.culprits]) for each in watched.incidents]
    if found != expected:
        yield Disagreement("incidents", f"rank {rank} has (step, action, culprits) {found}, not {expected}")
    for culprit in (culprit for incident in watched.incidents for culprit in incident.culprits):
        if culprit.verdict in _WRONG_VERDICTS and not (program.upset and culprit.verdict == "state"):
            yield Disagreement("incidents", f"rank {rank} has the verdict {culprit.verdict}: {culprit.reason}")
