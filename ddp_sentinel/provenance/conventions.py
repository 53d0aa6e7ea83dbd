"""Tells an inf that is how the data is made, such as padding or a mask, from damage."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.trees import fields_of

Conventions = dict[str, float]
"""The inf that each field holds on purpose, by the field's name."""
Scan = Callable[[Mapping[str, float]], dict[int | None, list[str]]]
"""Gives the bad fields of each row, apart from the values that it is told to spare."""

_INFINITIES = (-math.inf, math.inf)
_IGNORED_LABEL = -100


def in_most_rows(scan: Scan, size: int) -> Conventions:
    bad, found = scan({}), Conventions()
    names = {name for fields in bad.values() for name in fields}
    for value in _INFINITIES if names and size > 1 else ():
        other = scan(dict.fromkeys(names, value))
        only_this = (name for row in bad if row is not None for name in bad[row] if name not in other.get(row, ()))
        found |= {name: value for name, rows in collections.Counter(only_this).items() if 2 * rows > size}
    return found


def _plain_tensors(tree: Any) -> list[tuple[str, Tensor]]:
    fields = fields_of(tree)
    return [(name, t) for name, t in fields if type(t) is Tensor and t.layout is torch.strided and not t.is_nested]


def in_batch(tree: Any, by_rows: Conventions, bad_fields: Iterable[str]) -> Conventions:
    """Correct what the rows suggest: a field with nothing finite is damage, and inf under a mask never is."""
    found, tensors, bad = dict(by_rows), _plain_tensors(tree), set(bad_fields)
    for name, tensor in tensors:
        if name not in bad or not tensor.is_floating_point() or tensor.element_size() == 1:
            continue
        if tensor.shape[1:].numel() > 1 and not tensor.isfinite().any():
            found.pop(name, None)
            continue
        for value in _INFINITIES:
            if (places := tensor == value).any() and any(_is_mask_of(other, places) for _, other in tensors):
                found[name] = value
    return found


def _is_mask_of(mask: Tensor, places: Tensor) -> bool:
    if mask.is_floating_point() or mask.is_complex() or mask.dim() < 2 or mask.shape != places.shape[: mask.dim()]:
        return False
    mask = mask.to(places.device, torch.int64).view(*mask.shape, *[1] * (places.dim() - mask.dim())).expand_as(places)
    marks = (0, 1) if ((mask == 0) | (mask == 1)).all() else (_IGNORED_LABEL,)
    return any(torch.equal(mask == mark, places) for mark in marks)


def as_names(conventions: Conventions) -> set[str]:
    """The form in which ranks tell each other, among the names of the fields that are usually bad."""
    return {f"{name}={value}" for name, value in conventions.items()}


def from_names(names: Iterable[str]) -> Conventions:
    pairs = (name.rpartition("=") for name in names)
    return {name: float(value) for name, _, value in pairs if name and value in ("inf", "-inf")}
