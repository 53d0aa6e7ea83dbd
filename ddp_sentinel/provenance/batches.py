"""The identity of a batch that a DataLoader delivered."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ddp_sentinel import console
from ddp_sentinel.compat.trees import snapshot, tensors_of
from ddp_sentinel.incident import Sample
from ddp_sentinel.provenance import ancestry, huggingface, sources
from ddp_sentinel.provenance.batch_info import BatchInfo
from ddp_sentinel.provenance.collation import unverified_order
from ddp_sentinel.provenance.notes import Notes
from ddp_sentinel.provenance.rows import count_rows

_MAX_SHARDS_LISTED = 8


@dataclass(frozen=True)
class Feed:
    """What the batches of one iterator have in common. It does not refer to the iterator."""

    loader: int
    get_dataset: Callable[[], Any]
    stream: bool
    workers: int
    batched: bool
    """False under `batch_size=None`, where the dataset's item is the batch."""
    batch_size: int | None
    stock_collate: bool
    suspect_collate: bool
    label_fields: tuple[Any, Any]
    """Where a batch keeps its samples' sources and keys."""
    get_collate: Callable[[], Any]
    """Weak, since a collate function may refer to the dataset."""
    conventions: dict[str, float] = dataclasses.field(default_factory=dict)
    is_weak: bool = False

    @functools.cached_property
    def weakened(self) -> "Feed":
        """For batches that only name their samples, which must not keep a deleted dataset alive."""
        try:
            return dataclasses.replace(self, get_dataset=weakref.ref(self.get_dataset()), is_weak=True)
        except TypeError:
            return dataclasses.replace(self, get_dataset=lambda: None, is_weak=True)


class LoaderBatchInfo(BatchInfo):
    def __init__(
        self, feed: Feed, batch: Any, index: Any, worker: int | None, position: int | None, notes: Notes | None
    ) -> None:
        """`index` is what the sampler gave, if that was seen; `position` counts the stream's items before it."""
        self.loader = feed.loader
        self.batch = snapshot(batch)
        self._feed, self._index, self._worker, self._position, self._notes = feed, index, worker, position, notes
        self._sources, self._keys = _field(self.batch, feed.label_fields[0]), _field(self.batch, feed.label_fields[1])
        if notes is not None and notes.count is None and notes.keys:
            self._sources, self._keys = notes.sources, notes.keys
        self._shards: list[Any] | None = None
        self._order: Sequence[int | None] | None = None

    def size(self) -> int | None:
        with console.best_effort("counting a batch's rows"):
            return len(self._rows()) or None
        return None

    def samples(self, rows: Sequence[int] | None = None) -> list[Sample]:
        with console.best_effort("naming samples"):
            order = self._rows()
            if rows is not None:
                return [self._describe(row, self._place(row, order)) for row in rows]
            # Samples whose row is not known are in the batch all the same.
            placed = [self._describe(row, place) for row, place in enumerate(order) if place is not None]
            if order and len(placed) == len(order):
                return placed
            count = self._count()
            if count is None:
                return [self._describe(row, None) for row in range(len(order))]
            return placed + [self._describe(None, place) for place in sorted(set(range(count)) - set(order))]
        return [Sample(row=row) for row in rows or ()]

    def records(self) -> list[Any] | None:
        if self._notes is not None and self._notes.saved is not None:
            with contextlib.suppress(Exception):  # Not every object that can be pickled can be loaded.
                return self._notes.saved.load(self.batch)
        return None

    def drawn(self, places: Sequence[int]) -> list[Sample]:
        with console.best_effort("naming samples"):
            order, indices = list(self._rows()), self._indices()
            if indices is None or len(indices) == self._count():
                return [self._describe(order.index(place) if place in order else None, place) for place in places]
        return [Sample() for _ in places]

    def find_record(self, sample: Sample) -> None:
        if sample.index is not None and huggingface.is_table(dataset := self._feed.get_dataset()):
            with console.best_effort("finding a sample's record"):
                ancestry.find_record(sample, dataset, sample.index)

    def collate_function(self) -> Callable[[list[Any]], Any] | None:
        return self._feed.get_collate()

    def known_conventions(self) -> dict[str, float]:
        return self._feed.conventions

    def held(self) -> Any:
        if (notes := self._notes) is None:
            return self.batch
        held = self.batch if notes.saved is None else (self.batch, *notes.saved.own_bytes())
        return (held, notes.find_order.args) if isinstance(notes.find_order, functools.partial) else held

    def release_dataset(self) -> None:
        if not self._feed.is_weak:
            self._feed = self._feed.weakened

    def release(self) -> None:
        feed = self._feed
        if self.batch is None:
            return
        if feed.stream and feed.batched and feed.stock_collate and self._notes is None:
            # Only the batch shows how many samples a stream gave.
            self._notes = Notes(count=next((len(tensor) for tensor in tensors_of(self.batch) if tensor.ndim), None))
        super().release()
        self.release_dataset()
        if self._notes is not None:
            self._notes.find_order = self._notes.saved = None

    def _indices(self) -> list[Any] | None:
        if self._feed.stream or self._index is None:
            return None
        return self._index if type(self._index) is list else [self._index]

    def _count(self) -> int | None:
        """How many items the dataset gave."""
        if self._notes is not None and self._notes.count is not None:
            return self._notes.count
        indices = self._indices()
        return None if indices is None else len(indices)

    def _rows(self) -> Sequence[int | None]:
        """For each row, the place of its sample among those that the dataset gave."""
        if self._order is None:
            self._order = self._work_out_rows()
        return self._order

    def _work_out_rows(self) -> Sequence[int | None]:
        feed, notes, count, indices = self._feed, self._notes, self._count(), self._indices()
        if not feed.batched and not feed.stream and type(self._index) is not list:
            return [0]
        if notes is not None and notes.count is not None:
            places = notes.order if notes.find_order is None else notes.find_order(self.batch)
            order = range(notes.count) if places is None else [_settle_tie(place, indices) for place in places]
            # A dataset's `__getitems__` can drop samples before the collate function sees them.
            return order if indices is None or len(indices) == count else [None] * len(order)
        # A collate function that ran unwatched may have done anything to the order.
        vouched = feed.stock_collate if feed.batched else not feed.suspect_collate
        if count is None:
            return range(self._own_size()) if vouched else [None] * self._own_size()
        if self.batch is None:
            return range(count) if vouched and feed.batched else []
        if feed.stock_collate and feed.batched:
            size = count_rows(self.batch) or count
            return range(count) if size == count else [None] * size
        guess = unverified_order(self.batch, count, suspect=not vouched)
        return range(count) if guess is None else guess

    def _own_size(self) -> int:
        for labels in (self._keys, self._sources):
            if isinstance(labels, (list, tuple)):
                return len(labels)
        if not self._feed.batched:
            return 1 if self._keys is not None else count_rows(self.batch) or 1
        return count_rows(self.batch, None if self._feed.stock_collate else self._feed.batch_size) or 0

    def _place(self, row: int, order: Sequence[int | None]) -> int | None:
        if not self._feed.batched and len(order) == 1:
            return order[0]  # All rows of an unbatched item come from that item.
        return order[row] if 0 <= row < len(order) else None

    def _describe(self, row: int | None, place: int | None) -> Sample:
        sample = Sample(row=row, worker=self._worker)
        indices, notes = self._indices(), self._notes
        if notes is not None and (notes.sources or notes.keys):
            labels = _label(notes.sources, place), _label(notes.keys, place)
        else:
            labels = _label(self._sources, row), _label(self._keys, row)
        sources.fill(sample, {"source": labels[0], "key": labels[1]})
        if sample.source is None and notes is not None and notes.shards is not None:
            self._name_shard(sample, notes.shards)
        if place is None and indices:
            place = _settle_tie(frozenset(range(len(indices))), indices)
        if place is None:
            return sample
        if self._position is not None:
            sample.position = self._position + (place if self._feed.batched else 0)
        if indices is not None and place < len(indices):
            sample.index = sources.whole_number(indices[place])
            if sample.index is None:
                sources.fill(sample, {"key": indices[place]})
            sources.describe(sample, self._feed.get_dataset(), indices[place] if sample.index is None else sample.index)
        return sample

    def _name_shard(self, sample: Sample, open_shards: tuple[int, int, int]) -> None:
        if self._shards is None:
            self._shards = []
            with console.best_effort("naming a stream's shards"):
                self._shards = huggingface.open_shards(
                    self._feed.get_dataset(), open_shards, self._worker, self._feed.workers
                )
        if len(self._shards) == 1:
            sources.fill(sample, {"source": self._shards[0]})
        elif 1 < len(self._shards) <= _MAX_SHARDS_LISTED:
            sources.fill(sample, {"one_of": self._shards})


def _settle_tie(place: int | frozenset[int] | None, indices: list[Any] | None) -> int | None:
    """Several samples fit a row. That is no doubt if they are one sample, drawn more than once."""
    if not isinstance(place, frozenset):
        return place
    drawn = {sources.whole_number(indices[at]) for at in place} if indices and max(place) < len(indices) else {None}
    return min(place) if len(drawn) == 1 and None not in drawn else None


def _field(batch: Any, name: Any) -> Any:
    if type(batch) is dict:
        value = batch.get(name)
    elif type(name) is int and isinstance(batch, (list, tuple)) and name < len(batch):
        value = batch[name]
    else:
        return None
    return value if isinstance(value, (str, list, tuple)) else None


def _label(labels: Any, place: int | None) -> Any:
    """One sample's label. With no place, the label that all share, if any."""
    if not isinstance(labels, (list, tuple)):
        return labels
    if place is not None:
        return labels[place] if 0 <= place < len(labels) else None
    return labels[0] if labels and all(label == labels[0] for label in labels) else None
