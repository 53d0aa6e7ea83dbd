"""From a batch to its rows: how many there are, and which hold NaN or inf."""

import cmath
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ddp_sentinel.compat.trees import MAX_DEPTH, SEQUENCES, children, fields_of, is_array, join

_MOST_FIELDS_IN_A_PLAIN_TUPLE = 3


def _shape(array: Any) -> tuple[int, ...]:
    return (array.size(0),) if getattr(array, "is_nested", False) else array.shape


def row_axis(tensor: Any, size: int) -> int | None:
    """The dimension that holds a batch's `size` rows: the first if it fits, else the only other that does."""
    shape = _shape(tensor)
    if shape and shape[0] == size:
        return 0
    return shape.index(size) if shape.count(size) == 1 else None


def _kind(item: Any) -> Any:
    if is_array(item):
        return item.dtype, item.ndim
    return numbers.Number if isinstance(item, numbers.Number) else type(item)


def _is_uncollated(node: Any, size: int) -> bool:
    """A list of (array, bare label) pairs: collating would have turned the labels into an array."""
    return (
        type(node) is list
        and len(node) == size
        and all(type(item) is tuple and len(item) > 1 and is_array(item[0]) and type(item[-1]) is int for item in node)
    )


def is_per_sample(node: Any, size: int, top: bool = False) -> bool | None:
    """Whether a container has an item for each sample, rather than for each field. None if it could be either."""
    if not isinstance(node, SEQUENCES) or hasattr(node, "_fields") or len(node) != size:
        return False
    if len({_kind(item) for item in node if item is not None}) > 1:
        return False
    if _is_uncollated(node, size):
        return True
    arrays = [array for _, array in fields_of(node)]
    if arrays:
        could_be_fields = all(row_axis(array, size) is not None for array in arrays)
    else:
        could_be_fields = all(isinstance(item, SEQUENCES) and len(item) == size for item in node)
    if not could_be_fields:
        return True
    return False if top and size <= _MOST_FIELDS_IN_A_PLAIN_TUPLE else None


def _has_list_of(node: Any, size: int, depth: int = 0) -> bool:
    if is_per_sample(node, size, top=not depth):
        return True
    return depth < 2 and any(_has_list_of(child, size, depth + 1) for _, child in children(node))


def count_rows(tree: Any, expected: int | None = None) -> int | None:
    """`expected` if the batch bears it out, else the first dimension that all of its arrays share, if any."""
    if expected is not None and _is_uncollated(tree, expected):
        return expected
    shapes = [shape for _, array in fields_of(tree) if (shape := _shape(array))]
    leading = {shape[0] for shape in shapes}
    if expected is not None:
        time_major = shapes and all(shape[1:2] == (expected,) for shape in shapes)
        shared = len(leading) == 1 and 0 < len(shapes) <= _MOST_FIELDS_IN_A_PLAIN_TUPLE
        if expected in leading or time_major or (not shared and _has_list_of(tree, expected)):
            return expected
    return leading.pop() if len(leading) == 1 else None


def length_of(column: Any) -> int | None:
    return len(column) if isinstance(column, SEQUENCES) or (is_array(column) and column.ndim) else None


def records_in(tree: Any, size: int) -> Sequence[Any]:
    """The batch as a list with an item for each sample."""
    if type(tree) is list and is_per_sample(tree, size, top=True) is not False:
        return tree
    columns = [(name, column) for name, column in children(tree) or [("batch", tree)] if length_of(column) == size]
    return [{str(name): column[row] for name, column in columns} for row in range(size)]


def bad_rows(tree: Any, size: int | None, spared: Mapping[str, float] | None = None) -> dict[int | None, list[str]]:
    """The fields that hold NaN or inf, by row; under None those that fit no row. Syncs with the device.

    `spared` gives, by a field's name, an inf that does not count.
    """
    found: dict[int | None, list[str]] = {}
    if size is None:
        size = count_rows(tree)
    with torch.no_grad():
        _search(tree, "", size, 0 if size == 1 else None, found, (), spared or {})
    return dict(sorted(found.items(), key=lambda item: (item[0] is None, item[0])))


def _search(
    node: Any,
    path: str,
    size: int | None,
    row: int | None,
    found: dict[int | None, list[str]],
    above: tuple[int, ...],
    spared: Mapping[str, float],
) -> None:
    """`row` is set once the whole node is known to belong to one sample."""
    if len(above) > MAX_DEPTH or id(node) in above:
        return
    above = (*above, id(node))
    if is_array(node) or isinstance(node, numbers.Number):
        for bad in _rows_of_leaf(node, size if row is None else None, spared.get(path or "batch")):
            fields = found.setdefault(bad if row is None else row, [])
            if (path or "batch") not in fields:
                fields.append(path or "batch")
        return
    per_sample = row is None and size is not None and is_per_sample(node, size, top=len(above) == 1)
    for name, child in children(node):
        if per_sample:
            _search(child, path, size, name, found, above, spared)
        else:
            # A list of numbers is one field, however long.
            inner = path if isinstance(name, int) and isinstance(child, float) and path else join(path, name)
            _search(child, inner, None if per_sample is None else size, row, found, above, spared)


def _rows_of_leaf(leaf: Any, size: int | None, spared: float | None) -> list[int | None]:
    if isinstance(leaf, numbers.Number):
        is_fine = isinstance(leaf, numbers.Integral) or leaf == spared or cmath.isfinite(leaf)  # type: ignore[arg-type]
        return [] if is_fine else [None]
    if getattr(leaf, "is_nested", False) or getattr(leaf.dtype, "kind", "") == "O":
        parts = leaf.unbind() if isinstance(leaf, torch.Tensor) else leaf.reshape(-1)
        bad = [
            row for row, part in enumerate(parts) if bad_rows(part, 1, None if spared is None else {"batch": spared})
        ]
        return list(bad) if len(parts) == size else [None] * bool(bad)
    mask = _bad_values(leaf)
    if mask is not None and spared is not None and mask.shape == leaf.shape:
        mask &= torch.as_tensor(leaf != spared, device=mask.device)
    if mask is None or not mask.any():
        return []
    axis = None if size is None else row_axis(mask, size)
    if size is None or axis is None:
        return [None]
    return mask.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()


def _bad_values(array: Any) -> torch.Tensor | None:
    if not isinstance(array, torch.Tensor):
        return torch.tensor(~sys.modules["numpy"].isfinite(array), device="cpu") if array.dtype.kind in "fc" else None
    if array.is_meta or not (array.is_floating_point() or array.is_complex()):
        return None
    tensor = array.to_local() if hasattr(array, "to_local") else array  # A DTensor would run a collective.
    if tensor.layout is not torch.strided:
        return _bad_sparse_values(tensor.to_sparse_coo().coalesce())
    return ~(tensor.float() if tensor.element_size() == 1 else tensor).isfinite()


def _bad_sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """A mask of the first dimension only: the dense form may not fit in memory."""
    bad = ~tensor.values().isfinite()
    mask = torch.zeros(len(tensor), dtype=torch.bool, device=tensor.device)
    mask[tensor.indices()[0][bad.flatten(1).any(1) if bad.ndim > 1 else bad]] = True
    return mask
