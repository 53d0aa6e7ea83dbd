"""Follow one DataLoader iterator: which indices went out, and which of them came back as this batch."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, default_collate, default_convert

from ddp_sentinel.compat import own_time
from ddp_sentinel.provenance import huggingface, webdatasets
from ddp_sentinel.provenance.batches import Feed, LoaderBatchInfo
from ddp_sentinel.provenance.collation import WatchedCollate, may_reorder
from ddp_sentinel.provenance.notes import CollateResult, Notes, StreamReader

_KNOWN_MODULES = ("torch.utils.data.", "torchdata.stateful_dataloader.")


def is_known(definition: Any) -> bool:
    """Whether torch or torchdata defines this class or function."""
    return bool(definition.__module__.startswith(_KNOWN_MODULES))


class _NextData:
    """Stands in for one iterator's `_next_data`, for good: the workers go on making CollateResults after an undo."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = weakref.ref(iterator)  # A cycle would delay the shutdown of its workers.
        self.notes: Notes | None = None

    def __call__(self) -> Any:
        iterator: Any = self.iterator()
        data = type(iterator)._next_data(iterator)
        if type(data) is not CollateResult:
            return data
        self.notes = data.notes
        return data.batch


class Tracker:
    """Lives on the iterator. Its memory is bounded by the number of batches in flight."""

    def __init__(self, iterator: Any, owner: object, newborn: bool) -> None:
        self.owner = owner
        self._newborn = newborn
        # Another library's `_next_data` may hand batches over in any order.
        self._in_step = is_known(type(iterator)._next_data)
        self._has_workers = iterator._num_workers > 0
        collate = iterator._collate_fn
        collate = collate.collate if isinstance(collate, WatchedCollate) else collate
        batched = bool(iterator._auto_collation)
        stock = collate is default_collate or (collate is default_convert and not batched)
        dataset = iterator._dataset
        self._feed = Feed(
            loader=hash((id(iterator._dataset), id(iterator._index_sampler))),
            get_dataset=lambda: dataset,
            stream=isinstance(iterator._dataset, IterableDataset),
            workers=iterator._num_workers,
            batched=batched,
            batch_size=getattr(iterator._index_sampler, "batch_size", None) if batched else None,
            stock_collate=stock,
            suspect_collate=not stock and may_reorder(collate),
            label_fields=webdatasets.label_fields(iterator._dataset),
            get_collate=_weakly(collate),
        )
        self.restart()
        # Another library's iterator might look inside the batch, and running workers have their own copy.
        watched = isinstance(iterator._collate_fn, WatchedCollate)
        if not watched and is_known(type(iterator)) and (newborn or not self._has_workers):
            self._watch_collate(iterator)

    def _watch_collate(self, iterator: Any) -> None:
        feed = self._feed
        reader: StreamReader | None = None
        if huggingface.is_stream(feed.get_dataset()):
            reader = huggingface.ShardWatch(feed.get_dataset())
        elif self._newborn and (traced := webdatasets.with_trail(feed.get_dataset(), feed.batched)):
            iterator._dataset, reader = traced
        if reader is None and (feed.stock_collate or not feed.batched):
            return
        collate = WatchedCollate(iterator._collate_fn, feed.batched, feed.stock_collate, reader)
        iterator._next_data = _NextData(iterator)
        iterator._collate_fn = collate
        if hasattr(iterator, "_dataset_fetcher"):
            iterator._dataset_fetcher.collate_fn = collate

    def restart(self) -> None:
        """A new epoch begins."""
        self._in_flight: dict[int, Any] = {}
        self._index: Any = None
        self._worker: int | None = None
        self._batches: dict[int | None, int | None] | None = None

    def dealt(self, iterator: Any, index: Any) -> None:
        """The sampler has given the index of a batch."""
        if self._feed.stream or not self._in_step:
            return
        index = index[:] if type(index) is list else _copy_of(index, self._feed.batched)
        if self._has_workers:
            self._in_flight[iterator._send_idx] = index
        else:
            self._index = index

    def received(self, iterator: Any, worker: int) -> None:
        """A worker's result is about to be returned or raised."""
        self._worker = worker
        if iterator._in_order:
            self._index = self._in_flight.pop(iterator._rcvd_idx - 1, None)
            return
        # Find the task that torch has just removed. `_send_idx` is an index that no worker had room for.
        done = self._in_flight.keys() - iterator._task_info.keys() - {iterator._send_idx}
        indices = [self._in_flight.pop(task) for task in done]
        self._index = indices[0] if len(indices) == 1 else None

    def failed(self) -> None:
        """A fetch has raised, and may have used up any number of a stream's samples."""
        self._batches = {**(self._batches or {}), self._worker: None}
        self._index = None

    @own_time.counted
    def delivered(self, iterator: Any, batch: Any, nested: bool) -> LoaderBatchInfo:
        notes, unpacker = None, vars(iterator).get("_next_data")
        if type(unpacker) is _NextData:
            notes, unpacker.notes = unpacker.notes, None
        index, self._index = self._index, None
        position = self._advance(iterator, nested) if self._feed.stream and self._in_step else None
        return LoaderBatchInfo(self._feed, batch, index, self._worker, position, notes)

    def _advance(self, iterator: Any, nested: bool) -> int | None:
        if self._batches is None:
            self._batches = self._starting_counts(iterator, nested)
        before = self._batches.get(self._worker)
        if before is None:
            return None
        self._batches[self._worker] = before + 1
        return before * (self._feed.batch_size or 1)

    def _starting_counts(self, iterator: Any, nested: bool) -> dict[int | None, int | None]:
        """How many batches each worker made before the first that was seen, as far as that is certain."""
        earlier = iterator._num_yielded - 1
        if self._has_workers:
            return {} if earlier else dict.fromkeys(range(iterator._num_workers), 0)
        if nested:
            return {None: 0}  # StatefulDataLoader is replaying a stream from its start, and counts those twice.
        return {None: earlier} if self._newborn or not earlier or not hasattr(iterator, "state_dict") else {}


def _weakly(function: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function


def _copy_of(index: Any, batched: bool) -> Any:
    """A list if it names several samples. Never iterates: the fetcher may need a one-shot iterator."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, (range, list)) or (batched and isinstance(index, tuple)):
        return list(index)
    return None if batched or isinstance(index, slice) else index
