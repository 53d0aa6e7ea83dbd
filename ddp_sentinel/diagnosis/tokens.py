"""The positions, within a sequence, at which it holds bad values or at which they were born."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat import ops
from ddp_sentinel.compat.tensors import is_freed
from ddp_sentinel.compat.trees import instances_in, leaves_of
from ddp_sentinel.provenance.texts import token_ids
from ddp_sentinel.replay.events import Event

_MAX_RUNS = 32
_TOKEN_TYPES = (torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Span:
    """Where a sample lies in a tensor of token ids of `rows` by `width`."""

    rows: int
    width: int
    row: int
    start: int
    end: int


def in_rows(row: int | None, size: int, tensors: Sequence[Tensor]) -> Span | None:
    """None unless the batch holds `size` rows of token ids."""
    ids = [tensor for tensor in tensors if tensor.dtype in _TOKEN_TYPES and tensor.dim() == 2 and len(tensor) == size]
    width = max((tensor.size(1) for tensor in ids), default=0)
    return Span(size, width, row, 0, width) if row is not None and width > 1 else None


def in_pack(place: int, tensors: Sequence[Tensor], records: Sequence[Any]) -> Span | None:
    """None unless the batch holds the token ids of `records`, laid end to end."""
    ids = [tensor for tensor in tensors if tensor.dtype in _TOKEN_TYPES and 0 < tensor.dim() <= 2]
    leaves = [dict(leaves_of(record, longest=0)) for record in records]
    for path in leaves[place]:
        pieces = [token_ids(record.get(path)) for record in leaves]
        if None in pieces:
            continue
        joined = list(itertools.chain(*pieces))  # type: ignore[arg-type]
        if any(t.numel() == t.size(-1) == len(joined) and t.reshape(-1).tolist() == joined for t in ids):
            ends = [0, *itertools.accumulate(map(len, pieces))]  # type: ignore[arg-type]
            return Span(1, len(joined), 0, ends[place], ends[place + 1])
    return None


def bad_at_birth(birth: Event | None) -> Tensor | None:
    """Where the result of the origin op is not finite. Only an op that changes and draws nothing runs again."""
    if birth is None or birth.call is None:
        return None
    function, args, kwargs = birth.call
    if not hasattr(function, "_schema"):
        return None
    traits = ops.traits(function)
    if traits.random or traits.targets(args, kwargs) or any(map(is_freed, instances_in((args, kwargs)))):
        return None
    try:
        with torch.no_grad():
            result = function(*args, **kwargs)
            first = result[0] if isinstance(result, (tuple, list)) else result
            return first.isnan() if first.isnan().any() else first.isinf()
    except (RuntimeError, TypeError, AttributeError):  # An odd op costs only the positions.
        return None


def positions(span: Span, masks: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The runs of this sample's tokens that `masks` mark. Nothing if they mark all of it."""
    marked = {at - span.start for mask in masks for at in _marked(span, mask) if span.start <= at < span.end}
    if len(marked) == span.end - span.start:
        return []
    firsts, lasts = (sorted(at for at in marked if at + step not in marked) for step in (-1, 1))
    return list(zip(firsts, lasts, strict=True))[:_MAX_RUNS]


def _marked(span: Span, mask: Tensor) -> list[int]:
    # A tensor that is one token short has lost its first or its last, so either neighbour may be meant.
    for width in (span.width, span.width - 1):
        shape = tuple(mask.shape)
        if shape[:2] == (span.rows, width):
            own = mask[span.row]
        elif len(shape) == 4 and (shape[0], shape[2]) == (span.rows, width):  # Attention has its heads in between.
            own = mask[span.row].transpose(0, 1)
        elif shape[:1] == (span.rows * width,) and width > 1:
            own = mask[span.row * width : (span.row + 1) * width]
        else:
            continue
        found = own.reshape(width, -1).any(1).nonzero().flatten().tolist()
        return found if width == span.width else found + [at + 1 for at in found]
    return []
