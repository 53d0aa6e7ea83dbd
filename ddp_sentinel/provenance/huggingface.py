"""The files behind Hugging Face `datasets` tables and streams. The package is never imported here."""

import copy
import inspect
import itertools
import os
import sys
from typing import Any

from torch.utils.data import get_worker_info

from ddp_sentinel.provenance import data_files
from ddp_sentinel.provenance.notes import Notes

_ROW_KEEPING_REPLAYS = {
    *("add_column", "append_column", "remove_column", "rename_columns", "set_column", "drop", "select"),
    *("cast", "combine_chunks", "flatten", "replace_schema_metadata"),
}
_READERS = {"ExamplesIterable", "ArrowExamplesIterable"}
# Stages under which the shards are read once, in order. The mapping and rebatching ones may hold samples back.
_SEQUENTIAL = {
    *("RebatchedArrowExamplesIterable", "MappedExamplesIterable", "FilteredExamplesIterable"),
    *("FormattedExamplesIterable", "SelectColumnsIterable", "StepExamplesIterable"),
    *("SkipExamplesIterable", "TakeExamplesIterable"),
}
_MEDIA = ("Image", "Audio", "Video")
_FILE_ARGUMENTS = ("base_files", "files", "files_iterables", "tar_paths")


def is_table(dataset: Any) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and isinstance(dataset, module.Dataset)


def locate(dataset: Any, index: int) -> dict[str, Any]:
    """Follow `shuffle`, `select`, `filter` and concatenation to the user's file, or else to the Arrow file."""
    row = table_row(dataset, index)
    cached = in_arrow_file(dataset.data, row)
    if path := _media_file(dataset, row):
        return {"source": path} | _cached_at(cached)
    if cached:
        return own_file(dataset, cached)
    return {} if row == index % len(dataset) else {"table_row": row}


def table_row(dataset: Any, index: int) -> int:
    row = index % len(dataset)
    return row if dataset._indices is None else dataset._indices.column(0)[row].as_py()


def own_file(dataset: Any, cached: dict[str, Any]) -> dict[str, Any]:
    """The user's file and record behind a row of an Arrow file, as far as they are known."""
    own = data_files.locate(dataset, cached["source"], cached["source_row"])
    return own | _cached_at(cached) if "source" in own else own | cached


def _cached_at(cached: dict[str, Any]) -> dict[str, Any]:
    return {"arrow_file": cached.get("source"), "arrow_row": cached.get("source_row")}


def _media_file(dataset: Any, row: int) -> str | None:
    """An image, audio or video column keeps each file's path. Of an embedded file it keeps only the name."""
    for name, feature in dataset.features.items():
        if type(feature).__name__ in _MEDIA and (cell := dataset.data.column(name)[row]).is_valid:
            path = cell["path"].as_py()
            if path and (os.path.isabs(path) or "://" in path):
                return path
    return None


def in_arrow_file(table: Any, row: int) -> dict[str, Any]:
    """Empty for a table in memory."""
    for blocks in getattr(table, "blocks", ()):
        if row < blocks[0].num_rows:
            table = next((block for block in blocks if hasattr(block, "path")), blocks[0])
            break
        row -= blocks[0].num_rows
    if not hasattr(table, "path"):
        return {}
    return {"source": table.path, "source_row": _row_in_file(table, row)}


def _row_in_file(table: Any, row: int) -> int | None:
    for name, args, kwargs in table.replays:
        if name == "slice":
            row += args[0] if args else kwargs.get("offset", 0)
        elif name not in _ROW_KEEPING_REPLAYS:
            return None
    return row


def is_stream(dataset: Any) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(dataset, module.IterableDataset)


class ShardWatch:
    """Reads which shard is open from the state that a stream keeps for its checkpoints."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._state: Any = None
        self._shard = 0

    def note(self, notes: Notes) -> None:
        worker = get_worker_info()
        dataset: Any = worker.dataset if worker else self._dataset
        state = reader = dataset._state_dict
        while "examples_iterable" in reader:
            reader = reader["examples_iterable"]
        before = self._shard if state is self._state else 0
        self._state, self._shard = state, reader.get("shard_idx", 0)
        notes.shards = state.get("epoch", 0), before, self._shard


def open_shards(dataset: Any, shards: tuple[int, int, int], worker: int | None, workers: int) -> list[Any]:
    """The files that a batch's samples can have come from. Opens none, and leaves the stream's state alone."""
    epoch, before, after = shards
    top = _stages_of(dataset, epoch)
    if top is None:
        return []
    if worker is not None:
        top = top.shard_data_sources(num_shards=workers, index=worker, contiguous=False)
    *stages, reader = _chain(top)
    files = next((reader.kwargs[name] for name in _FILE_ARGUMENTS if name in reader.kwargs), None)
    if not isinstance(files, list) or len(files) != reader.num_shards:
        return []
    if not all(isinstance(file, (str, os.PathLike)) for file in files):
        return []
    if any(type(stage).__name__ not in _SEQUENTIAL for stage in stages):
        return list(dict.fromkeys(files))
    return list(dict.fromkeys(files[0 if any(map(_holds_back, stages)) else before : after + 1]))


def _chain(stage: Any) -> list[Any]:
    return [stage, *_chain(stage.ex_iterable)] if hasattr(stage, "ex_iterable") else [stage]


def _stages_of(dataset: Any, epoch: int) -> Any:
    """Let the package deal this rank's shards as it did in that epoch, on copies: doing so resets their state."""
    stages = [copy.copy(stage) for stage in _chain(dataset._ex_iterable)]
    if type(stages[-1]).__name__ not in _READERS:
        return None
    for outer, inner in itertools.pairwise(stages):
        outer.ex_iterable = inner
    twin = object.__new__(type(dataset))  # copy.copy would share the attribute dict.
    vars(twin).update(vars(dataset), _ex_iterable=stages[0], _epoch=epoch, _starting_state_dict=None)
    return twin._prepare_ex_iterable_for_iteration()


def _holds_back(stage: Any) -> bool:
    if type(stage).__name__ == "RebatchedArrowExamplesIterable":
        return bool(stage.batch_size != 1)
    function = getattr(stage, "mask_function", getattr(stage, "function", None))
    return bool(getattr(stage, "batched", False)) or inspect.iscoroutinefunction(function)
