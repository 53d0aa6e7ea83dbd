"""Rerun a capsule in this process, and check whether its fault came back."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ddp_sentinel.capsule import settings
from ddp_sentinel.capsule.allowed_ops import CannotRun
from ddp_sentinel.capsule.machine import Machine, Observations
from ddp_sentinel.capsule.memory import Target
from ddp_sentinel.capsule.reader import Capsule, OpCall
from ddp_sentinel.compat.norms import is_finite
from ddp_sentinel.console import count, some


@dataclass(frozen=True)
class Rerun:
    reproduced: bool
    finding: str
    """What was found, such as "the loss is nan"."""
    device: torch.device
    same_bits: bool | None
    """Whether the loss and each gradient's norm equal the recorded ones exactly. None for a single op."""
    seen: Observations
    notes: list[str]


def replay(
    capsule: Capsule, device: str | None = None, fp32: bool = False, imports: Sequence[str] = (), trace: bool = False
) -> Rerun:
    """Raises FormatError for a damaged capsule, and CannotRun for one that this process cannot run."""
    if capsule.holds == "batch":
        bad = [name for name, tensor in capsule.batch().items() if not is_finite(tensor)]
        state = f"has non-finite values in {some(bad, 4)}" if bad else "is finite"
        raise CannotRun(f"it holds no weights and no op, only the batch, which {state}. capsules=full saves the step")
    with as_in_the_job(capsule, device, fp32, imports) as (target, refused):
        seen = Machine(capsule, target, custom_allowed=bool(imports), trace=trace or capsule.holds == "op").run()
    reproduced, finding = _check_op(capsule, seen) if capsule.holds == "op" else _check_step(capsule, seen)
    same_bits = None if capsule.holds == "op" else _has_same_bits(capsule, seen)
    return Rerun(reproduced, finding, target.device, same_bits, seen, _notes(capsule, target, seen, refused))


@contextlib.contextmanager
def as_in_the_job(
    capsule: Capsule, device: str | None, fp32: bool, imports: Sequence[str]
) -> Iterator[tuple[Target, list[str]]]:
    """Prepare this process for the capsule's ops. Yields where they run, and the settings that torch refused."""
    for module in imports:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise CannotRun(f"importing {module} failed: {type(error).__name__}: {error}") from error
    target = Target(capsule.device, _choose_device(capsule.device, device), fp32)
    accelerators = [] if target.device.type == "cpu" else [target.device]
    with (
        settings.applied(capsule.settings | (settings.FULL_PRECISION if fp32 else {})) as refused,
        torch.random.fork_rng(accelerators, device_type=target.device.type if accelerators else "cuda"),
    ):
        yield target, refused


def _choose_device(recorded: torch.device, asked: str | None) -> torch.device:
    if asked is None:
        candidates = (recorded, torch.device(recorded.type, 0))
        return next((device for device in candidates if _trouble_with(device) is None), torch.device("cpu"))
    trouble = _trouble_with(asked)
    if trouble is not None:
        raise CannotRun(f"the device {asked} cannot be used here: {trouble}")
    return torch.empty(0, device=asked).device


def _trouble_with(device: torch.device | str) -> str | None:
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each backend has its own way of being absent.
        return str(error).partition("\n")[0][:200]
    return None


def _check_op(capsule: Capsule, seen: Observations) -> tuple[bool, str]:
    name = next((step.op for step in capsule.program if isinstance(step, OpCall)), "the op")
    bad = bool(seen.non_finite_calls)
    return bad, f"{name} gives {'a non-finite' if bad else 'a finite'} result on its saved operands"


def _check_step(capsule: Capsule, seen: Observations) -> tuple[bool, str]:
    faults = []
    if seen.loss is not None and not math.isfinite(seen.loss):
        faults.append(f"the loss is {seen.loss}")
    bad = [name for name, norm in seen.gradients if not math.isfinite(norm)]
    if bad:
        verb = "is" if len(bad) == 1 else "are"
        faults.append(f"{len(bad)} of {count(len(seen.gradients), 'gradient')} {verb} non-finite ({some(bad, 3)})")
    if seen.non_finite_buffers:
        faults.append(f"the step spoils {some(seen.non_finite_buffers, 3)}")
    if faults:
        return True, "; ".join(faults)
    if capsule.norm_limit is not None:
        norm = math.hypot(*(norm for _, norm in seen.gradients))
        huge = norm >= capsule.norm_limit
        side = "at or over" if huge else "under"
        return huge, f"the gradient norm is {norm:.4g}, {side} the limit of {capsule.norm_limit:.4g}"
    loss = "" if seen.loss is None else f"the loss ({seen.loss:.6g}) and "
    return False, f"{loss}all gradients are finite"


def _has_same_bits(capsule: Capsule, seen: Observations) -> bool:
    # NaNs count as equal: their payloads differ between kernels and mean nothing.
    same_loss = seen.loss_sha256 == capsule.loss_sha256 or str(seen.loss) == str(capsule.loss) == "nan"
    return same_loss and list(map(str, seen.contributions)) == list(map(str, capsule.gradient_norms))


def _notes(capsule: Capsule, target: Target, seen: Observations, refused: list[str]) -> list[str]:
    notes = []
    recorded = [*capsule.gradient_norms, capsule.loss or 0.0]
    only_finiteness_counts = capsule.holds == "step" and capsule.norm_limit is None and not seen.non_finite_buffers
    if only_finiteness_counts and all(map(math.isfinite, recorded)):
        notes.append("the loss and the gradients were also finite when the job repeated this step to record it")
    return notes + differences(capsule, target, seen, refused)


def differences(capsule: Capsule, target: Target, seen: Observations, refused: list[str]) -> list[str]:
    """Why the values that were computed here may differ from the job's."""
    notes = []
    if target.moved:
        notes.append(f"it was recorded on {capsule.device}, whose kernels differ from those of {target.device}")
    here = settings.versions()
    for name in ("torch", "cpu" if target.device.type == "cpu" else "gpu"):
        if name in capsule.versions and capsule.versions[name] != here.get(name):
            notes.append(f"it was recorded with {name} {capsule.versions[name]}, and this is {here.get(name)}")
    if seen.stand_ins:
        notes.append(f"plain ops stood in for {some(sorted(seen.stand_ins), 4)}")
    if seen.other_draws:
        notes.append(f"the random numbers differ from the job's in {some(sorted(seen.other_draws), 4)}")
    if capsule.left_out:
        notes.append(f"recorded results stood in for {some(sorted(capsule.left_out), 4)}, which a capsule cannot call")
    if refused:
        notes.append(f"these settings could not be restored: {', '.join(refused)}")
    return notes
