"""Makes on the host the checks that a GPU's kernels make by asserting, which no process survives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.ops import OpTraits
from ddp_sentinel.errors import CannotReplay


def _within(index: Tensor, low: int, end: int) -> bool:
    return not index.numel() or bool(((index >= low) & (index < end)).all())


def _along_a_dimension(tensor: Tensor, dim: int, index: Tensor, *_: Any) -> bool:
    return _within(index, 0, tensor.size(dim) if tensor.dim() else 1)


def _indices(tensor: Tensor, indices: list[Tensor | None], *_: Any) -> bool:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and not _within(index, -tensor.size(dim), tensor.size(dim)):
            return False
        dim += index.dim() if index is not None and is_mask else 1
    return True


def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, *_: Any) -> bool:
    in_order = not offsets[:1].any() and bool((offsets.diff() >= 0).all())
    return in_order and _within(indices, 0, len(weight)) and _within(offsets, 0, len(indices) + 1)


def _classes(scores: Tensor, target: Tensor, _weight: Any, _reduction: int, ignored: int, *_: Any) -> bool:
    return _within(target[target != ignored], 0, scores.size(min(scores.dim() - 1, 1)))


def _fills_the_mask(tensor: Tensor, mask: Tensor, source: Tensor) -> bool:
    return int(torch.broadcast_tensors(mask, tensor)[0].sum()) <= source.numel()


def _are_probabilities(scores: Tensor, target: Tensor, *_: Any) -> bool:
    return all(bool(((tensor >= 0) & (tensor <= 1)).all()) for tensor in (scores, target))


_CHECKS: dict[str, Callable[..., bool]] = {
    name: check
    for names, check in (
        ("index_select index_add index_copy index_reduce", _along_a_dimension),
        ("gather scatter scatter_add scatter_reduce", _along_a_dimension),
        ("index index_put index_put_impl unsafe_index unsafe_index_put", _indices),
        ("index_fill", lambda tensor, dim, index, *_: _within(index, -tensor.size(dim), tensor.size(dim))),
        ("take put", lambda tensor, index, *_: _within(index, -tensor.numel(), tensor.numel())),
        ("embedding", lambda weight, index, *_: _within(index, 0, len(weight))),
        ("embedding_bag embedding_bag_forward_only", _bags),
        ("nll_loss_forward nll_loss2d_forward", _classes),
        ("masked_scatter", _fills_the_mask),
        ("binary_cross_entropy", _are_probabilities),
        ("multinomial", lambda odds, *_: bool((odds.isfinite() & (odds >= 0)).all() & (odds.sum(-1) > 0).all())),
        ("assert_async", lambda condition, *_: bool(condition)),
    )
    for name in names.split()
}


def check_bounds(op: OpTraits, args: Any, kwargs: dict[str, Any]) -> None:
    """Syncs with the device, if the op has a check."""
    name = op.base.strip("_") if op.name.startswith("aten.") else ""
    if name == "repeat_interleave" and len(args) == 1:
        total = int(args[0].sum())
        is_safe = bool((args[0] >= 0).all()) and kwargs.get("output_size") in (None, total)
    else:
        is_safe = name not in _CHECKS or _CHECKS[name](*args)
    if not is_safe:
        raise CannotReplay(f"in a replay, {name} would be out of bounds")
