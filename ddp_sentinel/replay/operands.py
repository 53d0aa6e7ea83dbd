"""Says in a few words what an op was given, such as "div got 0 / 0"."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.norms import bad_rows_of, value_range

POLES = frozenset(
    ("sqrt", "rsqrt", "pow", "log", "log1p", "log2", "log10", "acos", "asin", "acosh", "atanh", "atan2", "div", "logit")
)
"""Ops that can be finite where their derivative is not."""

IGNORED, EMPTY, SINGLE, MASKED, LARGE, WRITTEN_INF = "ignored", "empty", "single", "masked", "large", "written inf"

_SPREADS = ("std", "var", "std_mean", "var_mean")
_SOFTMAXES = ("softmax", "log_softmax", "safe_softmax", "masked_softmax")
_SYMBOLS = {"div": " / ", "mul": " * ", "add": " + ", "sub": " - ", "pow": " ** "}


def short_name(op: Any) -> str:
    """`aten._softmax.default` is softmax."""
    parts = str(op).split(".")
    return parts[min(1, len(parts) - 1)].strip("_")


class Operands(NamedTuple):
    text: str | None
    hazard: str | None = None


def describe(op: Any, args: Any, output: Tensor, *, in_place: bool) -> Operands:
    name = short_name(op)
    if in_place and "norm" not in name:
        return Operands(f"{name} made {_first_bad(output):g} in place")
    if torch.Tag.pointwise in op.tags or name in ("to_copy", "copy"):
        return at_element(name, args[1:2] if name == "copy" else args, output)
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.layout is torch.strided and not arg.is_nested]
    if name in ("nll_loss_forward", "nll_loss2d_forward") and bool((args[1] == args[4]).all()):
        return Operands(f"nll_loss got no label but the ignored {args[4]}, so its mean is 0 / 0", IGNORED)
    if empty := [tensor for tensor in tensors[:1] if not tensor.numel()]:
        return Operands(f"{name} got an empty tensor of shape {tuple(empty[0].shape)}", EMPTY)
    if name in _SPREADS and tensors[0].numel() == output.numel():
        return Operands(f"{name} got one value, and that has no spread", SINGLE)
    ranges = [value_range(tensor) for tensor in tensors if tensor.is_floating_point()]
    if "batch_norm" in name:  # It has already written into its running statistics.
        ranges = ranges[:1] + [bounds for bounds in ranges[1:] if math.isfinite(sum(bounds))]
    if not ranges:
        return Operands(None)
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if name in _SOFTMAXES and low == -math.inf:
        return Operands(f"{name} got a row that is all -inf", MASKED)
    peak = max((abs(bound) for bounds in ranges for bound in bounds if math.isfinite(bound)), default=0.0)
    hazard = LARGE if is_large(peak, tensors[0]) else WRITTEN_INF if math.isinf(high - low) else None
    return Operands(f"{name} got values from {low:.4g} to {high:.4g} and made {_first_bad(output):g}", hazard)


def is_large(value: float, like: Tensor) -> bool:
    """Whether a sum of squares of such values can overflow this tensor's dtype."""
    return like.is_floating_point() and abs(value) > math.sqrt(torch.finfo(like.dtype).max / max(like.numel(), 1))


def at_element(name: str, args: Any, bad: Tensor) -> Operands:
    """The operands of an elementwise op, at the first place where `bad` is not finite."""
    where = _first_bad_index(bad)
    values = []
    for arg in args[:3]:
        if isinstance(arg, Tensor) and arg.dtype is not torch.bool:
            try:
                values.append(arg.detach().broadcast_to(bad.shape)[where].item())
            except RuntimeError:
                return Operands(None)
        elif isinstance(arg, (int, float)) and not isinstance(arg, bool):
            values.append(arg)
    text = _SYMBOLS.get(name, ", ").join(f"{value:.6g}" for value in values)
    if name in ("to_copy", "copy"):
        return Operands(f"{text} does not fit {str(bad.dtype).removeprefix('torch.')}", LARGE)
    peak = max(map(abs, values), default=0)
    is_huge = is_large(peak, bad[where]) and 0 not in values[1:]
    hazard = WRITTEN_INF if math.isinf(peak) else LARGE if is_huge else None
    return Operands(f"{name} got {text}" if values else None, hazard)


def rows_of(weight: Tensor) -> str:
    """Such as "row 17", or nothing if every row is bad. Syncs with the device."""
    rows = bad_rows_of(weight)
    if not rows or weight.dim() == 0 or len(rows) == len(weight):
        return ""
    return f"{'row' if weight.dim() > 1 else 'element'}{'s' * (len(rows) > 1)} {console.some(rows, 4)}"


def _first_bad_index(tensor: Tensor) -> tuple[int, ...]:
    flat = int(tensor.isfinite().reshape(-1).byte().argmin())
    index = []
    for size in reversed(tensor.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))


def _first_bad(tensor: Tensor) -> Any:
    return tensor[_first_bad_index(tensor)].item()
