"""The tensors that the loop itself made from a batch's records, and whose rows are whose."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.rng import RandomState
from ddp_sentinel.provenance.matching import Match, match
from ddp_sentinel.provenance.rows import length_of
from ddp_sentinel.recording.arguments import decode
from ddp_sentinel.recording.graph import Call, Value
from ddp_sentinel.replay.program import Program

_FROM_PYTHON = ("tensor", "as_tensor", "asarray")
_PICKS_ROWS = ("__getitem__", "index_select")


def _name(call: Call) -> str:
    return getattr(call.function, "__name__", "")


def _made_again(call: Call) -> Tensor:
    """The result of a call that takes no tensor."""
    args, kwargs = decode((call.args, call.kwargs or {}), _no_tensor)
    device = torch.device("cpu" if call.random is None or call.random.gpu is None else "cuda")
    with Patches() as patches:
        if call.random is not None:
            patches.on_undo(functools.partial(RandomState.capture(device).restore, device))
            call.random.restore(device)
        return call.function(*args, **kwargs)


def _no_tensor(value: Value) -> Tensor:
    raise AssertionError("the call takes a tensor")


def lift_literals(program: Program, size: int) -> None:
    """Turn each `torch.tensor([...])` with an item for each sample into a tensor that can be replaced."""
    for value in dict.fromkeys(value for call in program.calls for value in call.inputs):
        call = value.call
        if call is None or call.inputs or not call.args or _name(call) not in _FROM_PYTHON:
            continue
        if length_of(call.args[0]) == size and call in program.calls:
            value.call = None
            made = _made_again(call)
            value.hold(made.detach().clone().requires_grad_(made.requires_grad))
            program.calls.remove(call)
            program.outside.append(value)


def shuffles(program: Program, size: int) -> dict[Value, list[int]]:
    """The indices with which the loop puts rows into another order, and keeps no use for the old one."""
    found = {}
    for call in program.calls:
        if _name(call) not in _PICKS_ROWS or call.from_model or len(call.inputs) != 2:
            continue
        rows, index = call.inputs
        made = index.call
        if made is not None and (made.inputs or _name(made) not in (*_FROM_PYTHON, "randperm")):
            continue
        tensor = index.held if made is None else _made_again(made)
        only_use = all(other is call or rows not in other.inputs for other in program.calls)
        is_index = tensor is not None and tensor.shape == (size,) and not index.batches
        if only_use and is_index and sorted(order := tensor.tolist()) == list(range(size)):  # type: ignore[union-attr]
            found[index] = order
    return found


def tables(program: Program) -> set[Value]:
    """The tensors from which the loop picks rows by an index. Their own rows are not the micro-batch's."""
    picks = (call for call in program.calls if _name(call) in _PICKS_ROWS and not call.from_model)
    return {call.inputs[0] for call in picks if len(call.inputs) == 2}


def made_beforehand(program: Program) -> dict[Call, set[Value]]:
    """What recorded code made before the model's forward, such as advantages, by the later call that reads it."""
    start = min((call.serial for call in program.calls if call.from_model), default=0)
    early = {value for call in program.calls for value in call.inputs if value.call and value.call.serial < start}
    early -= tables(program)
    return {call: read for call in program.calls if call.serial > start and (read := early.intersection(call.inputs))}


def matched(records: Sequence[Any], tensor: Tensor) -> Match | None:
    """Which records fit each row of `tensor`, if its values are theirs."""
    found = match(records, tensor.cpu()) if tensor.layout is torch.strided and records else None
    return found if found and not found.misleading and len(found.candidates) == len(records) else None


def order_of_rows(evidence: Sequence[Sequence[set[int]]], size: int) -> Sequence[int | None]:
    """For each row its record, from the records that fit it in each tensor. In order, unless values say otherwise."""
    fitting = [set(range(size)) for _ in range(size)]
    for candidates in evidence:
        common = [a & b for a, b in zip(fitting, candidates, strict=True)]
        fitting = common if all(common) else fitting
    if all(row in places for row, places in enumerate(fitting)):
        return range(size)
    return [min(places) if len(places) == 1 else None for places in fitting]
