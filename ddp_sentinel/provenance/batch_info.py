"""A batch as it was handed to the training loop, and who is told of it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ddp_sentinel.incident import Sample


class BatchInfo:
    """One batch and its identity. Making one is cheap; names are looked up only when asked for."""

    batch: Any = None
    """The object that the loop received. None for a tag, and after `release`."""
    loader: int = 0
    """Equal for deliveries of one loader."""

    def size(self) -> int | None:
        """How many samples it holds, if that is known."""
        return None

    def samples(self, rows: Sequence[int] | None = None) -> list[Sample]:
        """Describe these rows, or the whole batch. Never raises, and never loads a sample again."""
        return [Sample(row=row) for row in (range(self.size() or 0) if rows is None else rows)]

    def records(self) -> list[Any] | None:
        """A new copy of the samples as the collate function got them. Kept only if the batch has no row for each."""
        return None

    def drawn(self, places: Sequence[int]) -> list[Sample]:
        """Describe the samples at these places of `records`."""
        return self.samples(places)

    def find_record(self, sample: Sample) -> None:
        """Add the record that one of its samples was made from. It may take a second, and never raises."""

    def collate_function(self) -> Callable[[list[Any]], Any] | None:
        return None

    def known_conventions(self) -> dict[str, float]:
        """The inf that earlier incidents have shown a field of this loader to hold on purpose. Callers add to it."""
        return {}

    def held(self) -> Any:
        """All of the user's data that it keeps alive until `release`."""
        return self.batch

    def release_dataset(self) -> None:
        """From now on the dataset names the samples only while the loop itself keeps it."""

    def release(self) -> None:
        """Let go of the batch's memory. `samples` still says what it can."""
        self.batch = None


class Listener(Protocol):
    def fetching(self) -> None:
        """Loader code is about to run on this thread. Each call is followed by one of `fetched`."""

    def fetched(self, info: BatchInfo | None) -> None:
        """It has returned: with a batch, or with None if it made an iterator, ended or raised."""

    def tagged(self, info: BatchInfo) -> None:
        """`tag()` has described the next batch."""


class _LoaderThread(threading.local):
    in_loader = False
    """True while loader code runs: a loader inside it feeds the dataset, not the model."""
    starting: Any = None
    """The outermost loader whose iterator is being made."""


loader_thread = _LoaderThread()
subscribed: tuple[Listener, ...] = ()


def listeners() -> tuple[Listener, ...]:
    """Who is to be told of a batch here: nobody inside a loader or its workers."""
    if not subscribed or loader_thread.in_loader:
        return ()
    from torch.utils.data import get_worker_info  # Not at the top: `tag` must not import torch.

    return () if get_worker_info() else subscribed
