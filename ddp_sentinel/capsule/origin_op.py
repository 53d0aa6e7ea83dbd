"""Take the incident's origin op out of a capsule, with the values that it read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ddp_sentinel.capsule import allowed_ops, settings
from ddp_sentinel.capsule.allowed_ops import CannotRun
from ddp_sentinel.capsule.machine import Machine
from ddp_sentinel.capsule.memory import Memory
from ddp_sentinel.capsule.reader import Capsule, OpCall
from ddp_sentinel.capsule.replay import as_in_the_job, differences
from ddp_sentinel.capsule.values import Sparse, View
from ddp_sentinel.compat import ops
from ddp_sentinel.compat.trees import instances_in
from ddp_sentinel.errors import FormatError, SentinelError
from ddp_sentinel.incident import Culprit


class NoOriginOp(SentinelError):
    """The capsule is sound, but has no single op to show."""


@dataclass(frozen=True)
class OriginOp:
    call: OpCall
    op: Any
    values: dict[View | Sparse, torch.Tensor]
    """Each operand's own elements on the CPU: none that lie between them, and one for an expanded dimension."""
    rng: torch.Tensor | None
    """The generator's state, if the op draws from it."""
    device: torch.device
    backward_of: str | None
    settings: list[str]
    versions: dict[str, Any]
    imports: Sequence[str]
    notes: list[str]


def extract(capsule: Capsule, culprit: Culprit | None, device: str | None, imports: Sequence[str]) -> OriginOp:
    """With weights, this reruns the step up to the op. Raises NoOriginOp, FormatError or CannotRun."""
    if capsule.origin is None:
        raise NoOriginOp(f"no script can be written for {capsule.folder}: {_why_unmarked(capsule, culprit)}")
    call = capsule.program[capsule.origin]
    assert isinstance(call, OpCall)
    operands = list(instances_in([call.args, call.kwargs], (View, Sparse)))
    with as_in_the_job(capsule, device, False, imports) as (target, refused):
        op = _resolve(call, custom_allowed=bool(imports))
        machine = Machine(capsule, target, bool(imports), trace=False, stop=capsule.origin)
        seen = machine.run()
        values = {operand: _own_elements(machine.memory, operand) for operand in operands}
        statements = settings.statements(capsule.settings.keys() - refused)
    recomputed = any(isinstance(step, OpCall) for step in capsule.program[: capsule.origin])
    notes = differences(capsule, target, seen, refused) if recomputed else []
    devices = [view.device for view in instances_in(operands, View)] or [capsule.device]
    origin = culprit.origin if culprit else None
    return OriginOp(
        call,
        op,
        values,
        capsule.blob(call.rng[1], torch.uint8) if call.rng and _draws(op, call) else None,
        next((one for one in devices if one.type != "cpu"), devices[0]),
        origin.op if origin and origin.stage == "backward" and origin.op != call.op else None,
        statements,
        capsule.versions,
        [] if op.namespace == "aten" else imports,
        [f"the operands were recomputed and may differ from the job's: {note}" for note in notes],
    )


def _why_unmarked(capsule: Capsule, culprit: Culprit | None) -> str:
    if culprit is not None and culprit.stage == "input":
        return "the bad values came in with the batch, and no op made them"
    if culprit is not None and (culprit.origin is None or culprit.origin.op is None):
        return "the incident names no op that made a NaN or inf"
    if capsule.holds == "batch":
        return "it holds only the batch. capsules=full saves the step"
    return (
        "it marks no origin op. Either no op of the recorded step made the bad values, or an older release saved it. "
        "--trace lists the ops whose results are non-finite"
    )


def _resolve(call: OpCall, custom_allowed: bool) -> Any:
    """After this, the names of the op and of its arguments are known to be torch's own."""
    op = allowed_ops.resolve(call.op, custom_allowed)
    traits = ops.traits(op)
    if len(call.args) > len(traits.arguments) or call.kwargs.keys() - traits.arguments[len(call.args) :]:
        raise FormatError(f"the capsule passes arguments that {op} does not take in torch {torch.__version__}")
    allowed_ops.check_enums(op, traits.named(call.args, call.kwargs))
    return op


def _draws(op: Any, call: OpCall) -> bool:
    given = dict(ops.traits(op).named(call.args, call.kwargs))
    return "dropout_p" not in ops.traits(op).arguments or bool(given.get("dropout_p"))


def _own_elements(memory: Memory, operand: View | Sparse) -> torch.Tensor:
    try:
        if isinstance(operand, Sparse):
            return memory.fetch(operand).to("cpu", copy=True)
        once = operand.unexpanded()
        if operand.storage is None:  # Its values do not matter, and fetching it would give uninitialised memory.
            return torch.zeros(once.shape, dtype=once.dtype)
        tensor = memory.fetch(operand._replace(conj=False))[tuple(map(slice, once.shape))]
        return tensor.resolve_neg().to("cpu", copy=True, memory_format=torch.contiguous_format)
    except (RuntimeError, ValueError) as error:
        raise CannotRun(f"an operand cannot be built here: {str(error).splitlines()[0][:300]}") from error
