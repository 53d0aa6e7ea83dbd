"""Stand-ins for kernels that exist only on one device or in one precision."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ddp_sentinel.compat import ops, private

_ATTENTION = tuple(
    f"aten._scaled_dot_product_{kind}"
    for kind in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
)
_SOFTMAX = ("aten._softmax.default", "aten._log_softmax.default")
_SOFTMAX_BACKWARD = ("aten._softmax_backward_data.default", "aten._log_softmax_backward_data.default")


def is_attention(name: str) -> bool:
    """Whether the op is a fused kernel of scaled_dot_product_attention, or the backward of one."""
    return name.rpartition(".")[0].removesuffix("_backward") in _ATTENTION


def stand_in(op: Any, other_device: bool, fp32: bool) -> Callable[..., Any] | None:
    """What to call instead of an op that would fail, or whose backward would, on this target."""
    name = str(op).rpartition(".")[0]
    if is_attention(str(op)) and (other_device or (fp32 and "for_cpu" not in name)):
        return functools.partial(_attention_backward if name.endswith("_backward") else _attention_forward, op)
    if str(op) in _SOFTMAX and (other_device or fp32):  # Only CUDA fuses the cast, and only from fp16.
        return lambda tensor, dim, half_to_float: op(tensor.float() if half_to_float else tensor, dim, False)
    if str(op) in _SOFTMAX_BACKWARD and other_device:
        return lambda gradient, output, dim, dtype: op(gradient, output, dim, gradient.dtype).to(dtype)
    return None


def decomposition(op: Any) -> Callable[..., Any] | None:
    """torch's own rendering of the op in simpler ones, for a device that has no kernel for it."""
    return (private.find("torch._decomp:decomposition_table") or {}).get(op)


def _attend(operands: list[Any], named: dict[str, Any]) -> torch.Tensor:
    """Attention in at least fp32, as the fused kernels accumulate. A fully masked row gives zeros, as it does there."""
    query, key, value, bias = operands
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    key, value = (tensor.repeat_interleave(query.size(-3) // tensor.size(-3), -3) for tensor in (key, value))
    scale = query.size(-1) ** -0.5 if named.get("scale") is None else named["scale"]
    scores = query.to(wide) @ key.to(wide).mT * scale
    if bias is not None:
        scores = scores + bias
    if named.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(masked, 0).softmax(-1).masked_fill(masked, 0)
    if dropout := named.get("dropout_p"):
        # The fused kernel's mask is not available. A fixed seed gives forward and backward the same mask.
        draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        weights = weights * (draws >= dropout).to(weights.device) / max(1 - dropout, 1e-12)
    return (weights @ value.to(wide)).to(dtype)


def _operands(named: dict[str, Any]) -> list[Any]:
    return [named["query"], named["key"], named["value"], named.get("attn_bias", named.get("attn_mask"))]


def _attention_forward(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    # The kernel's other results only serve its own backward, whose stand-in does not read them.
    named = dict(ops.traits(op).named(args, kwargs))
    return _attend(_operands(named), named)


def _attention_backward(op: Any, *args: Any, **kwargs: Any) -> list[torch.Tensor | None]:
    named = dict(ops.traits(op).named(args, kwargs))
    wanted = named.get("grad_input_mask", [True, True, True, False])
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_() if want else t for t, want in zip(_operands(named), wanted, strict=True)]
        output = _attend(inputs, named)
        gradients = iter(torch.autograd.grad(output, [t for t, w in zip(inputs, wanted, strict=True) if w], args[0]))
    return [next(gradients) if want else None for want in wanted]
