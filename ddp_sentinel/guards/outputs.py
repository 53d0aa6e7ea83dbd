"""Forward passes that no backward checks: those of an evaluation, and the last one of a process that dies."""

import dis
import linecache
import math
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ddp_sentinel.compat.frames import Site, is_users, raising_line
from ddp_sentinel.compat.norms import value_range
from ddp_sentinel.core.records import Fault
from ddp_sentinel.incident import Origin
from ddp_sentinel.recording.forwards import ForwardLog
from ddp_sentinel.recording.graph import Value
from ddp_sentinel.recording.tape import outputs_of

_INNERMOST_FRAMES = 3
_LATEST_RESULTS = 64


class Death(NamedTuple):
    """A process that ends on a non-finite forward."""

    fault: Fault
    how: str
    line: Site | None
    value: Value | None
    """The last result in the recording that is bad."""


def is_bad_loss(tensor: torch.Tensor) -> bool:
    """Syncs with the device. Masked logits are -inf, and so is their minimum, so only NaN and +inf count."""
    return not value_range(tensor)[1] < math.inf


def first_bad_output(output: Any) -> int | None:
    return next((number for number, tensor in enumerate(outputs_of(output)) if is_bad_loss(tensor)), None)


def cause_of_death(forwards: ForwardLog, error: BaseException | None, exit_line: Site | None = None) -> Death | None:
    """The process is ending, with `error` or with none."""
    if not forwards.pending or not _died_of_it(forwards, error):
        return None
    forward, line = forwards.pending[-1], exit_line if error is None else raising_line(error)
    how = "the process exited" if error is None else f"{type(error).__name__} was raised"
    fault = Fault(
        reason=f"{how} before backward, and this rank could not repeat the fault alone",
        advice="if the loop or the loss function stops on a NaN, let it reach backward: the sentinel can skip it",
        chain=[Origin("raise", None, *line, linecache.getline(*line).strip()[:300])] if line else [],
        data=forward.data,
    )
    results = forwards.recording.recorder.tape.live_results()[:_LATEST_RESULTS]
    whole_forward = Value(forward.call, 0, forward.call.batches, True) if forward.call else None
    return Death(fault, how, line, next((value for tensor, value in results if is_bad_loss(tensor)), whole_forward))


def _died_of_it(forwards: ForwardLog, error: BaseException | None) -> bool:
    forward = forwards.pending[-1]
    if forward.training and any(map(is_bad_loss, forwards.scalars_of(forward))):
        return True
    suspects = () if error is None else (*forward.live_outputs(), *_activations_at(error))
    return any(math.isnan(value_range(tensor)[0]) for tensor in suspects)


def _activations_at(error: BaseException) -> Iterator[torch.Tensor]:
    """What the failing library call or check was given. NaNs in the user's other frames may be masked ones."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames[-_INNERMOST_FRAMES:]:
        if not is_users(frame.f_code.co_filename) or (frame is frames[-1] and _is_a_check(error)):
            for value in list(frame.f_locals.values()):
                if isinstance(value, torch.Tensor) and value.grad_fn is not None:
                    yield value


def _is_a_check(error: BaseException) -> bool:
    """Whether an `assert` or a `raise` about values made the error."""
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and isinstance(error, (AssertionError, ValueError, ArithmeticError, RuntimeError))
