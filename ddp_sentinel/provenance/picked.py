"""The rows that a loop has made from delivered samples in its own order, as when it generates, shuffles and splits.

Nothing leads from such rows back to a batch, so each is matched by what it holds.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ddp_sentinel.compat.trees import children
from ddp_sentinel.incident import Sample
from ddp_sentinel.provenance.batch_info import BatchInfo
from ddp_sentinel.provenance.matching import match
from ddp_sentinel.provenance.rows import records_in
from ddp_sentinel.provenance.texts import Speller, length_held

_TOO_LONG_FOR_CHANCE = 8
"""In characters. Half as many will do at the start of a row."""
_MAX_ROWS = 1024
_MAX_LISTED = 8
Fit = tuple[BatchInfo, int]
"""A batch, and one of its rows."""


class PickedRows(BatchInfo):
    def __init__(self, fits: list[list[Fit]]) -> None:
        """`fits` has for each row the delivered samples that it may stem from."""
        self._fits = fits

    def size(self) -> int:
        return len(self._fits)

    def may_be(self, info: BatchInfo) -> bool:
        """Whether nothing speaks against these being the rows of that batch, in its order."""
        in_order = all(not fits or (info, row) in fits for row, fits in enumerate(self._fits))
        return in_order and info.size() == self.size()

    def samples(self, rows: Sequence[int] | None = None) -> list[Sample]:
        return [self._describe(row) for row in (range(self.size()) if rows is None else rows)]

    def _describe(self, row: int) -> Sample:
        found = [info.samples([at])[0] for info, at in self._fits[row]]
        indices = {sample.index for sample in found}
        # A stream that repeats a sample gives it a new position each time.
        if len({(sample.index, sample.source, sample.key) for sample in found}) == 1:
            same_place = len({(sample.worker, sample.position) for sample in found}) == 1 or None not in indices
            return dataclasses.replace(found[0], row=row, position=found[0].position if same_place else None)
        listed = sorted(index for index in indices if index is not None)
        return Sample(row=row, tags={"index_one_of": listed} if 1 < len(listed) <= _MAX_LISTED else {})

    def find_record(self, sample: Sample) -> None:
        if sample.row is not None and self._fits[sample.row]:
            self._fits[sample.row][0][0].find_record(sample)


def pick(batches: Sequence[BatchInfo], inputs: Sequence[Tensor]) -> PickedRows | None:
    """Match the rows of a model's inputs to these batches' samples. None unless most fit. Syncs with the device."""
    tensors = [tensor for tensor in inputs if tensor.dim() > 1 and not tensor.is_nested and not tensor.is_sparse]
    tensors = [tensor for tensor in tensors if len(tensor) == len(tensors[0]) <= _MAX_ROWS]
    held = [(info, size) for info in batches if info.batch is not None and (size := info.size())]
    if not tensors or not held:
        return None
    speller = Speller()
    ids = [tensor.tolist() for tensor in tensors if tensor.dim() == 2 and not tensor.is_floating_point()]
    texts = [[text for row in rows for text in speller.spellings(row)] for rows in zip(*ids, strict=True)]
    places = [(info, at) for info, size in held for at in range(size)]
    records = [record for info, size in held for record in records_in(info.batch, size)]
    found = (_by_text(records, texts, speller) if any(texts) else None) or _by_values(records, tensors)
    # Another batch may happen to hold one of the same prompts.
    counts = Counter(info for row in found for info in {places[at][0] for at in row})
    most = max(counts.values(), default=0)
    if 2 * most <= len(tensors[0]):
        return None
    return PickedRows([[places[at] for at in sorted(row) if counts[places[at][0]] == most] for row in found])


def _by_values(records: Sequence[Any], tensors: list[Tensor]) -> list[set[int]]:
    matches = (match(records, tensor.cpu()) for tensor in tensors if tensor.is_floating_point())
    rows = (found.candidates for found in matches if found and found.strong and not found.misleading)
    return next((candidates for candidates in rows if len(candidates) == len(tensors[0])), [])


def _by_text(records: Sequence[Any], texts: list[list[str]], speller: Speller) -> list[set[int]] | None:
    """One column decides, that of which the rows hold most. A short answer may turn up in any completion."""
    parts = [dict(children(record)) if isinstance(record, (dict, tuple)) else {"": record} for record in records]
    columns = [[speller.strings(part.get(name)) for part in parts] for name in (parts[0] if parts else ())]
    columns = [column for column in columns if any(column)]
    columns = [column for column in columns if any(strings != column[0] for strings in column)] or columns
    longest = max(
        columns, key=lambda column: sum(len(string) for strings in column for string in strings), default=None
    )
    readings = [[_best_fit(column, row, is_main=column is longest) for row in texts] for column in columns]
    best = max(readings, key=lambda rows: sum(length for length, _ in rows), default=[])
    return [places for _, places in best] if any(places for _, places in best) else None


def _best_fit(column: list[list[str]], texts: list[str], *, is_main: bool) -> tuple[int, set[int]]:
    """The records of which a row holds most, and how much that is. What all records share counts for none."""
    shared = set(column[0]).intersection(*column)
    own = [[string for string in strings if string not in shared] for strings in column]
    column = own if any(own) else [[max(column[0], key=len)]] * len(column)
    lengths = [length_held(strings, texts) for strings in column]
    places = {place for place, length in enumerate(lengths) if length == max(lengths) > 0}
    opens = any(text.startswith(tuple(column[place])) for place in places for text in texts)
    return (max(lengths), places) if is_main or max(lengths) * (1 + opens) >= _TOO_LONG_FOR_CHANCE else (0, set())
