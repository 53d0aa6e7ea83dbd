"""After an incident: which samples a micro-batch held."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.trees import fields_of
from ddp_sentinel.incident import Culprit, Sample
from ddp_sentinel.provenance import conventions
from ddp_sentinel.provenance.batch_info import BatchInfo
from ddp_sentinel.provenance.conventions import Conventions
from ddp_sentinel.provenance.picked import PickedRows, pick
from ddp_sentinel.provenance.rows import bad_rows, count_rows
from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.graph import Batch

_MAX_LISTED = 4096
_MAX_CANDIDATES = 8


@dataclasses.dataclass
class Part:
    """One loader's share of a micro-batch."""

    tree: Any
    size: int | None
    info: BatchInfo = dataclasses.field(default_factory=BatchInfo)
    batch: Batch | None = None
    tag: BatchInfo | None = None
    records: list[Any] | None = None
    """Its samples, if the batch has no row for each. Then a "row" is a place among these."""

    @property
    def is_picked(self) -> bool:
        """Whether its rows are the model's, which the loop has made from delivered samples in its own order."""
        return isinstance(self.info, PickedRows)

    @functools.cached_property
    def has_rows_in_order(self) -> bool:
        return not self.records or [s.row for s in self.info.drawn(range(len(self.records)))] == [
            *range(self.size or 0)
        ]

    def _scan_records(self, spared: Mapping[str, float]) -> dict[int | None, list[str]]:
        found = ((place, bad_rows(record, 1, spared)) for place, record in enumerate(self.records or ()))
        return {place: bad[0] for place, bad in found if bad}

    @functools.cached_property
    def _bad_names(self) -> set[str]:
        return {name for names in bad_rows(self.tree, self.size).values() for name in names}

    @functools.cached_property
    def on_purpose(self) -> Conventions:
        """Its conventions. The names are those of the batch's fields and of its records'."""
        known = self.info.known_conventions()
        if self._bad_names or self.records:
            scan = self._scan_records if self.records else functools.partial(bad_rows, self.tree, self.size)
            found = conventions.in_most_rows(scan, self.size or 0)
            if self.records:  # Collating may have renamed them.
                found |= {name: value for value in found.values() for name in self._bad_names}
            known |= conventions.in_batch(self.tree, found, self._bad_names)
        return known

    def convention_of(self, name: str, tensor: Tensor) -> float | None:
        """A tensor that the loop made has lost its name, and is judged by the inf that it holds."""
        if name in self.on_purpose or name != "batch" or not tensor.is_floating_point():
            return self.on_purpose.get(name)
        return next((value for value in self.on_purpose.values() if (tensor == value).any()), None)

    def damaged_records(self) -> dict[int, list[str]]:
        return {place: names for place, names in self._scan_records(self.on_purpose).items() if place is not None}

    def damaged_fields(self) -> set[str]:
        damage = bad_rows(self.tree, self.size, self.on_purpose) if self._bad_names else {}
        return {name for names in damage.values() for name in names}

    def damaged_rows(self, ignoring: frozenset[str]) -> dict[int, list[str]]:
        self.on_purpose.update(conventions.from_names(ignoring))
        if not self.records:
            damage = bad_rows(self.tree, self.size, self.on_purpose).items()
            rows = {row: [name for name in names if name not in ignoring] for row, names in damage if row is not None}
        else:
            # A record's fields may have other names than the batch's, and collating may have dropped or mended some.
            damaged = self.damaged_fields()
            by_name = bool(damaged & ignoring) or (not damaged and bool(fields_of(self.tree)))
            found = self.damaged_records().items()
            rows = {at: [name for name in names if not by_name or name in damaged - ignoring] for at, names in found}
        return {row: names for row, names in rows.items() if names}

    def samples(self, rows: Sequence[int] | None = None) -> list[Sample]:
        if rows is None and self.info.size() is None and self.size:
            rows = range(self.size)
        samples = self.info.drawn(rows) if self.records and rows is not None else self.info.samples(rows)
        for sample in samples if self.tag else ():
            tagged = self.tag.samples(None if sample.row is None else [sample.row])[0]  # type: ignore[union-attr]
            sample.source, sample.key = sample.source or tagged.source, sample.key or tagged.key
            sample.tags = tagged.tags | sample.tags
        return samples


@dataclasses.dataclass
class Identity:
    parts: list[Part]
    candidates: list[BatchInfo]
    inputs: list[Tensor]
    others: tuple[Batch, ...] = ()

    def whole_batch(self) -> list[Sample]:
        return [] if self.candidates else [sample for part in self.parts for sample in part.samples()][:_MAX_LISTED]

    def candidate_batches(self) -> list[list[Sample]]:
        return [info.samples()[:_MAX_LISTED] for info in self.candidates[-_MAX_CANDIDATES:]]

    def describe_batch(self, culprit: Culprit) -> None:
        culprit.batch, culprit.candidates = self.whole_batch(), self.candidate_batches()

    def bad_fields(self) -> set[str]:
        """Those that hold NaN or inf, apart from an inf that is how the data is made."""
        return {name for part in self.parts for name in part.damaged_fields()}

    def conventions(self) -> set[str]:
        """The fields that hold an inf on purpose, in the form that `bad_samples` takes among what it ignores."""
        return {name for part in self.parts for name in conventions.as_names(part.on_purpose)}

    def bad_samples(self, ignoring: frozenset[str] = frozenset()) -> list[Sample]:
        """The rows that hold NaN or inf, outside the fields in which healthy batches hold them too."""
        found = []
        for part in self.parts:
            rows = part.damaged_rows(ignoring)
            for sample, fields in zip(part.samples(list(rows)) if rows else (), rows.values(), strict=False):
                sample.fields = fields
                found.append(sample)
        return found[:_MAX_LISTED]


def identify(batches: tuple[Batch, ...], data: ForwardData) -> Identity:
    tag = data.tags[0] if len(data.tags) == 1 else None
    batches = batches or data.batches or _matching(data.candidates, data.inputs)
    inputs = {f"input {number}": tensor for number, tensor in enumerate(data.inputs)}
    if tag is None and len(batches) < 2 and (picked := _picked(batches, data)):
        return Identity([Part(inputs, picked.size(), picked)], [], data.inputs)
    if batches:
        parts = [_part_of(batch, tag) for batch in batches]
        return Identity(parts, [], data.inputs, data.others)
    if tag is not None:
        return Identity([Part(inputs, tag.size() or _rows_in(inputs), tag)], [], data.inputs)
    candidates = list(data.tags) or [batch.info for batch in data.candidates]
    return Identity([Part(inputs, _rows_in(inputs))], candidates, data.inputs)


def _picked(batches: tuple[Batch, ...], data: ForwardData) -> PickedRows | None:
    """The samples that the model's inputs hold, unless those are simply the rows of the one batch in `batches`."""
    if data.inputs and not data.picked:
        data.picked = (None,)
        with contextlib.suppress(RuntimeError):  # After a failed device-side assert no tensor can be read.
            pool = dict.fromkeys((*batches, *data.candidates, *data.earlier))
            data.picked = (pick([batch.info for batch in pool], data.inputs),)
    picked = data.picked[0] if data.picked else None
    return None if picked is None or any(picked.may_be(batch.info) for batch in batches) else picked


def _part_of(batch: Batch, tag: BatchInfo | None) -> Part:
    info, records = batch.info, batch.info.records()
    return Part(info.batch, len(records) if records else info.size() or _rows_in(info.batch), info, batch, tag, records)


def describe_data(culprit: Culprit, data: ForwardData) -> None:
    """Name the batch of a forward that had no backward, and its rows that hold NaN or inf."""
    identity = identify((), data)
    identity.describe_batch(culprit)
    culprit.samples = identity.bad_samples() or culprit.samples
    if culprit.samples:
        culprit.stage = culprit.stage or "input"


def _rows_in(tree: Any) -> int | None:
    return None if tree is None else count_rows(tree)


def _matching(candidates: tuple[Batch, ...], inputs: list[Tensor]) -> tuple[Batch, ...]:
    """The batches that alone hold the contents of some input."""
    found: dict[Batch, None] = {}
    for tensor in inputs:
        holders = [batch for batch in candidates if any(_is_copy(tensor, held) for held in batch.tensors)]
        if len(holders) == 1:
            found[holders[0]] = None
    return tuple(found) if len({batch.info.loader for batch in found}) == len(found) else ()


def _is_copy(tensor: Tensor, original: Tensor) -> bool:
    if tensor.numel() != original.numel() or tensor.numel() < 2 or {tensor.layout, original.layout} != {torch.strided}:
        return False
    left, right = tensor.reshape(-1), original.to(tensor.device, tensor.dtype).reshape(-1)
    return bool(((left == right) | (left.isnan() & right.isnan())).all())
