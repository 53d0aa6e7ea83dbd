"""Leave a quarantine list's samples out of a later run."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import Sampler

from ddp_sentinel import console
from ddp_sentinel.errors import OptionError
from ddp_sentinel.incident import Sample
from ddp_sentinel.provenance import quarantine, sources
from ddp_sentinel.provenance.quarantine import Entry
from ddp_sentinel.provenance.urls import text_of

_SPARES = 4096
_AHEAD = "quarantine_drawn_early"


class QuarantineSampler(Sampler[Any]):
    """Wraps a sampler or batch sampler, and puts another of its samples in the place of each listed one.

    Every rank keeps its number of batches, with no communication, and every other sample keeps its place.

    Args:
        sampler: The sampler or batch sampler to draw from.
        path: A quarantine list, or a run's folder.
        dataset: Where to look up lines that name a source. By default the sampler's own.
        min_count: Lines with a lower count are passed over.

    Raises:
        FormatError: The list cannot be read, or has bad lines.
    """

    def __init__(
        self, sampler: Iterable[Any], path: str | os.PathLike[str], *, dataset: Any = None, min_count: int = 1
    ) -> None:
        if isinstance(sampler, (str, os.PathLike)) or not isinstance(path, (str, os.PathLike)):
            raise OptionError("QuarantineSampler takes a sampler, and then the path of a quarantine list")
        if not isinstance(min_count, int) or min_count < 1:
            raise OptionError(f"min_count must be a whole number of at least 1, not {min_count!r}")
        self.sampler = sampler
        self._ahead: deque[Any] = deque()
        self._restored: deque[Any] = deque()
        entries = quarantine.read(os.fspath(path))
        entries = [e for e in entries if e.kind == "drop-shard" or (e.kind == "sample" and e.count >= min_count)]
        self.excluded = _indices_of(entries, _dataset_of(sampler) if dataset is None else dataset)
        """The dataset indices that are left out."""

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        # `set_epoch`, `state_dict` and `batch_size` exist exactly if the wrapped sampler has them.
        if name.startswith("_") or name == "sampler":
            raise AttributeError(name)
        attribute = getattr(self.sampler, name)
        if name in ("state_dict", "load_state_dict"):
            return getattr(_Checkpoint(self.sampler, self._ahead, self._restored), name)
        return attribute

    def __iter__(self) -> Iterator[Any]:
        self._ahead, self._restored = self._restored, deque()
        return _Substitutes(iter(self.sampler), self.excluded, self._ahead)


class _Checkpoint:
    """A stateful sampler has counted the items that were drawn early, so its state must carry them."""

    def __init__(self, owner: Any, ahead: deque[Any], restored: deque[Any]) -> None:
        self._owner, self._ahead, self._restored = owner, ahead, restored

    def state_dict(self) -> Any:
        state = self._owner.state_dict()
        return {**state, _AHEAD: list(self._ahead)} if self._ahead else state

    def load_state_dict(self, state: Any) -> None:
        self._restored.clear()
        if isinstance(state, dict) and _AHEAD in state:
            state = dict(state)
            self._restored.extend(state.pop(_AHEAD))
        self._owner.load_state_dict(state)


class _Substitutes(Iterator[Any]):
    def __init__(self, items: Iterator[Any], excluded: frozenset[int], ahead: deque[Any]) -> None:
        self._items, self._excluded = items, excluded
        self._ahead = ahead
        """Items drawn early, when an epoch begins with listed samples and no substitute is known yet."""
        self._spares: deque[Any] = deque(maxlen=_SPARES)
        if hasattr(items, "state_dict") and hasattr(items, "load_state_dict"):
            checkpoint = _Checkpoint(items, ahead, ahead)
            self.state_dict, self.load_state_dict = checkpoint.state_dict, checkpoint.load_state_dict

    def __next__(self) -> Any:
        item = self._ahead.popleft() if self._ahead else self._draw()
        return [self._healthy(index) for index in item] if _is_batch(item) else self._healthy(item)

    def _draw(self) -> Any:
        item = next(self._items)
        self._keep_spares(item)
        return item

    def _keep_spares(self, item: Any) -> None:
        self._spares.extend(index for index in (item if _is_batch(item) else [item]) if not self._is_listed(index))

    def _is_listed(self, index: Any) -> bool:
        return (index if type(index) is int else sources.whole_number(index)) in self._excluded

    def _healthy(self, index: Any) -> Any:
        if not self._is_listed(index):
            return index
        if not self._spares:
            for item in self._ahead:  # These items were restored from a checkpoint.
                self._keep_spares(item)
        while not self._spares:
            try:
                self._ahead.append(self._draw())
            except StopIteration:
                raise OptionError("the quarantine list holds every sample that this rank's sampler has left") from None
        # The spare that was dealt longest ago is the least likely to be in this batch already.
        self._spares.rotate(-1)
        return self._spares[-1]


def _is_batch(item: Any) -> bool:
    return isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0


def _dataset_of(sampler: Any) -> Any:
    for name in ("dataset", "data_source"):
        if hasattr(sampler, name):
            return getattr(sampler, name)
    return _dataset_of(sampler.sampler) if hasattr(sampler, "sampler") else None


def _located(dataset: Any, index: int) -> list[Sample]:
    """Each way to name the sample: a list may give the user's file, or the Arrow file that caches it."""
    sample = Sample(index=index)
    sources.describe(sample, dataset, index)
    if "arrow_file" not in sample.tags:
        return [sample]
    return [sample, Sample(index, sample.tags["arrow_file"], source_row=sample.tags.get("arrow_row"))]


def _file_name(source: str | None) -> str | None:
    return source and os.path.basename(text_of(source))


def _indices_of(entries: list[Entry], dataset: Any) -> frozenset[int]:
    size = len(dataset) if hasattr(dataset, "__len__") else None
    indices, unmatched = set(), []
    for entry in entries:
        if entry.index is not None and not _has_moved(entry, entry.index, dataset, size):
            indices.add(entry.index)
        else:
            unmatched.append(entry)
    if unmatched and size is not None:
        found, unmatched = _search(unmatched, dataset, size)
        indices |= found
    if unmatched:
        hint = "" if size is not None else " (pass dataset= for lines with no index)"
        first = " ".join(unmatched[0].line().split())
        console.say(f"warning: {len(unmatched)} quarantine line(s) fit no sample{hint}, such as: {first}")
    return frozenset(indices)


def _has_moved(entry: Entry, index: int, dataset: Any, size: int | None) -> bool:
    """Whether that index is another sample by now. The folder may differ: data gets mounted elsewhere."""
    if size is None:
        return False
    if not -size <= index < size:
        return True
    names = _located(dataset, index)
    return _differs(entry, names[-1] if _is_cache(entry.source) else names[0])


def _is_cache(source: str | None) -> bool:
    return source is not None and source.endswith(".arrow")


def _is_mapped(source: str | None) -> bool:
    return _is_cache(source) and str(_file_name(source)).startswith("cache-")


def _differs(entry: Entry, now: Sample) -> bool:
    if _is_cache(now.source) and not _is_cache(entry.source) and entry.source is not None:
        return False  # This run does not know the user's file, so the index stands.
    if _is_mapped(now.source) and _is_cache(entry.source) and not _is_mapped(entry.source):
        return False  # The line names the record that this row was made from, which only a diagnosis can find.
    pairs = (_file_name(entry.source), _file_name(now.source)), (entry.source_row, now.source_row), (entry.key, now.key)
    return any(listed is not None and actual is not None and listed != actual for listed, actual in pairs)


def _search(entries: list[Entry], dataset: Any, size: int) -> tuple[set[int], list[Entry]]:
    """Look up every index once. A line's source may be the end of the path, such as the file's name."""
    wanted: dict[tuple[Any, ...], list[Entry]] = {}
    for entry in entries:
        # A moved sample that was known by its shard alone must not take the whole shard with it.
        if entry.index is None or entry.source_row is not None or entry.key is not None:
            wanted.setdefault((_file_name(entry.source), entry.source_row, entry.key), []).append(entry)
    found, matched = set(), set()
    for index, now in ((at, now) for at in range(size if wanted else 0) for now in _located(dataset, at)):
        name = _file_name(now.source)
        for place in {(n, row, key) for n in (name, None) for row in (now.source_row, None) for key in (now.key, None)}:
            for entry in wanted.get(place, ()):
                if entry.source is None or f"/{now.source}".endswith("/" + text_of(entry.source).lstrip("/")):
                    found.add(index)
                    matched.add(id(entry))
    return found, [entry for entry in entries if id(entry) not in matched]
