"""Watch a user's collate function, where it runs, for what the batch no longer shows."""

import functools
import operator
import types
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ddp_sentinel import console
from ddp_sentinel.compat.trees import children, is_array
from ddp_sentinel.provenance.matching import match
from ddp_sentinel.provenance.notes import CollateResult, Notes, Order, StreamReader
from ddp_sentinel.provenance.rows import count_rows, row_axis
from ddp_sentinel.provenance.saved import SampleKeeper

_REORDERING_NAMES = {"sort", "sorted", "argsort", "shuffle", "randperm", "permutation", "reversed", "reverse"}
_ROWS_TO_TRUST = 32
_RECHECK_EVERY = 4096
_MAX_OUTLINES, _OUTLINE_FIELDS = 64, 4


def may_reorder(function: Any, depth: int = 2) -> bool:
    """Whether its code, or a helper's that it names, mentions sorting or shuffling."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        function = getattr(type(function), "__call__", None)  # noqa: B004
    if not isinstance(function, types.FunctionType) or (function.__module__ or "").startswith("torch."):
        return False
    codes = [function.__code__, *(c for c in function.__code__.co_consts if isinstance(c, types.CodeType))]
    names = {name for code in codes for name in code.co_names}
    if names & _REORDERING_NAMES:
        return True
    helpers = [function.__globals__.get(name, getattr(type(owner), name, None)) for name in names]
    return depth > 0 and any(may_reorder(h, depth - 1) for h in helpers if isinstance(h, types.FunctionType))


def unverified_order(batch: Any, count: int, suspect: bool) -> list[int | None] | None:
    """With no values to go by, rows are in order if they are all there and nothing hints otherwise."""
    size = count_rows(batch, count)
    if size == count and (count == 1 or not suspect):
        return None
    return [None] * (size or 0)


class WatchedCollate:
    """Calls the collate function and returns its batch in a CollateResult. Each worker gets its own copy."""

    def __init__(self, collate: Any, batched: bool, stock: bool, reader: StreamReader | None) -> None:
        self.collate, self._batched, self._reader = collate, batched, reader
        self._order = None if stock or not batched else RowOrder(may_reorder(collate))
        self._keeper = SampleKeeper()

    def __call__(self, samples: Any) -> CollateResult:
        notes = Notes()
        given = samples[:] if self._batched and type(samples) is list else None
        with console.best_effort("naming a stream's shards"):
            if given:
                notes.count = len(given)
            if given and self._order is not None:
                # The labels are read first, since collate functions pop what they cannot stack.
                notes.sources, notes.keys = _labels(given, "__url__"), _labels(given, "__key__")
            if self._reader is not None:
                self._reader.note(notes)
        saver = self._keeper.before(given) if given and self._order is not None else None
        batch = self.collate(samples)
        if given and self._order is not None:
            notes.saved = self._keeper.after(saver, given, batch)
            try:
                if self._order.suspect and get_worker_info() is None:
                    # This is the training thread, which can keep the samples and match them only on an incident.
                    notes.order, notes.find_order = [], functools.partial(self._order.of, given, samples)
                else:
                    notes.order = self._order.of(given, samples, batch)
            except Exception as error:
                notes.order = []
                console.note_failure("matching rows to samples", error)
        return CollateResult(batch, notes)


class RowOrder:
    """Learns whether one collate function keeps its samples in order.

    Matching rows to samples costs more than a healthy step may pay. So it is done until the function has been seen
    to keep the order, again when a batch's outline is new, and on every batch once the function is suspect.
    """

    def __init__(self, suspect: bool) -> None:
        self.suspect = suspect
        self._batches = self._rows_in_order = self._rows_unmatched = 0
        self._ever_matched = False
        self._orderly_outlines: set[tuple[Any, ...]] = set()

    def of(self, given: list[Any], left: list[Any], batch: Any) -> Order | None:
        """`Notes.order` for a batch. `left` is the list of samples as the function left it."""
        count = len(given)
        outline = _outline(batch, count)
        self._batches += 1
        gaps = _holds_none(given)
        usual = not gaps and len(left) == count and left[0] is given[0] and left[-1] is given[-1]
        trusted = not self.suspect and self._rows_in_order >= _ROWS_TO_TRUST and self._batches % _RECHECK_EVERY
        if usual and trusted and outline in self._orderly_outlines:
            return None
        order = self._examine(given, left, batch, gaps)
        if order is None and not gaps:
            self._rows_in_order += count
            # An outline in which nothing has `count` rows would not change if a sample were dropped.
            if any(axis is not None for axis in outline) and len(self._orderly_outlines) < _MAX_OUTLINES:
                self._orderly_outlines.add(outline)
        return order

    def _examine(self, given: list[Any], left: list[Any], batch: Any, gaps: bool) -> Order | None:
        count = len(given)
        changed_in_place = len(left) != count or not all(map(operator.is_, left, given))
        self.suspect |= changed_in_place
        hopeless = not self._ever_matched and self._rows_unmatched >= _ROWS_TO_TRUST and self._batches % _RECHECK_EVERY
        found = None if hopeless else match(given, batch)
        if found is None:
            self._rows_unmatched += count
        else:
            self._ever_matched = True
            rows = found.candidates
            if found.misleading:
                return [None] * len(rows)
            in_order = len(rows) == count and all(row in places for row, places in enumerate(rows))
            self.suspect |= not in_order and len(rows) == count and not gaps
            if in_order and not self.suspect:
                return None
            if found.strong:
                return [min(places) if len(places) == 1 else frozenset(places) for places in rows]
        if changed_in_place and count_rows(batch, len(left)) == len(left):
            places = {id(sample): place for place, sample in enumerate(given)}
            order = [places.get(id(sample)) for sample in left]
            if len(places) == count and (found is None or _agrees(order, found.candidates)):
                return order
        return unverified_order(batch, count, self.suspect or gaps)


def _outline(node: Any, count: int, depth: int = 3) -> tuple[int | None, ...]:
    """For each of a batch's first few parts, the dimension that has `count` entries."""
    if type(node) is torch.Tensor or is_array(node):
        return (row_axis(node, count),)
    is_list = isinstance(node, (list, tuple))
    outline: tuple[int | None, ...] = (0 if len(node) == count else None,) if is_list else ()
    if depth and not (is_list and len(node) > 2 * _OUTLINE_FIELDS):
        for _, child in node.items() if type(node) is dict else enumerate(node) if is_list else children(node):
            outline += _outline(child, count, depth - 1)
            if len(outline) >= _OUTLINE_FIELDS:
                break
    return outline


def _holds_none(samples: list[Any]) -> bool:
    """None is how datasets mark an unreadable sample, which the collate function then drops or replaces."""
    if type(samples[0]) in (tuple, dict, list) and all(samples):
        return False
    return type(None) in map(type, samples)


def _agrees(order: list[int | None], candidates: list[set[int]]) -> bool:
    return len(order) == len(candidates) and all(map(operator.contains, candidates, order))


def _labels(samples: list[Any], name: str) -> list[Any] | None:
    if type(samples[0]) is not dict or not isinstance(samples[0].get(name), str):
        return None
    try:
        return list(map(operator.itemgetter(name), samples))
    except (LookupError, TypeError):
        return [sample.get(name) if isinstance(sample, dict) else None for sample in samples]
