"""What travels with a batch from the process that made it to the one that trains on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ddp_sentinel.provenance.saved import SavedSamples

Order = Sequence[int | frozenset[int] | None]
"""For each row the place of its sample, or the places of all that fit it."""


@dataclass
class Notes:
    """What is known of a batch's samples. It is not a container, so that torch's pinning leaves it alone."""

    count: int | None = None
    """How many samples went into the collate function."""
    order: Order | None = None
    """For each row, its sample's place among them. None if they are in order; empty if there are no rows to tell."""
    find_order: Callable[[Any], Order | None] | None = None
    """Works out `order` from the batch, where that was put off until an incident. It holds the samples."""
    sources: list[Any] | None = None
    keys: list[Any] | None = None
    shards: tuple[int, int, int] | None = None
    """For a Hugging Face stream: the epoch, and which shard was open before and after this batch."""
    saved: SavedSamples | None = None
    """The samples, if the batch has no row for each."""


class CollateResult(NamedTuple):
    """A batch on its way from the collate function to the iterator, which unpacks it."""

    batch: Any
    notes: Notes


class StreamReader(Protocol):
    def note(self, notes: Notes) -> None:
        """Add what the stream knows of the samples that it has yielded since the last call."""
