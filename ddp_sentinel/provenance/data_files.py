"""From a row of a Hugging Face cache to the user's file that it was read from. Imports neither torch nor `datasets`."""

import bisect
import functools
import itertools
import os
import re
from typing import Any, NamedTuple

from ddp_sentinel import console

_MAX_COUNTED_BYTES = 256 << 20
_MAX_LISTED = 8
_HEADER_LINES = {"json": 0, "text": 0, "csv": 1}
_SHARD = re.compile(r"-(\d{5})-of-\d{5}$")
_files_by_folder: dict[str, dict[str, tuple[str, ...]]] = {}


def note_builder(builder: Any) -> None:
    """A builder knows the files of each split, and recent tables do not."""
    with console.best_effort("noting a dataset's files"):
        splits = builder.config.data_files
        if isinstance(splits, dict):
            folder = os.path.abspath(builder.cache_dir)
            _files_by_folder[folder] = {str(split): tuple(map(str, files)) for split, files in splits.items()}


class _Split(NamedTuple):
    files: tuple[str, ...]
    info: Any
    first_row: int | None
    """Where the Arrow file begins within the split. None for one that `map` wrote, whose rows may be any."""


def locate(dataset: Any, arrow_file: str, row: int | None) -> dict[str, Any]:
    """The source and the record number, as far as they are certain."""
    split = _split_of(dataset, arrow_file)
    if split is None or not split.files:
        return {}
    files = split.files
    row = None if row is None or split.first_row is None else split.first_row + row
    if len(files) == 1:
        return {"source": files[0], "source_row": row}
    lengths = getattr(split.info, "original_shard_lengths", None) or _count(files, dataset.info.builder_name)
    if row is None or len(lengths) != len(files) or sum(lengths) != split.info.num_examples:
        return {"one_of": list(files)} if len(files) <= _MAX_LISTED else {}
    ends = [0, *itertools.accumulate(lengths)]
    at = bisect.bisect_right(ends, row) - 1
    return {"source": files[at], "source_row": row - ends[at]}


def unmapped_files(info: Any, split: str, arrow_file: str) -> list[str]:
    """The Arrow files that `map` made `arrow_file` from: those of `split`, or of all splits if that is none."""
    folder, name = os.path.split(arrow_file)
    stems = {f"{info.dataset_name}-{own}" for own in ([split] if split in info.splits else info.splits)}
    names = [other for other in sorted(os.listdir(folder)) if _SHARD.sub("", other.removesuffix(".arrow")) in stems]
    return [] if name in names else [os.path.join(folder, other) for other in names]


def _split_of(dataset: Any, arrow_file: str) -> _Split | None:
    info, (folder, name) = dataset.info, os.path.split(os.path.abspath(arrow_file))
    if not info.splits:  # Tables of several builders were joined.
        return None
    known = _files_by_folder.get(folder)
    if known is None and len(info.splits) == 1 and info.download_checksums:
        known = dict.fromkeys(info.splits, tuple(info.download_checksums))
    stem = name.removesuffix(".arrow")
    shard = _SHARD.search(stem)
    for split, files in (known or {}).items():
        if _SHARD.sub("", stem) == f"{info.dataset_name}-{split}":
            before = info.splits[split].shard_lengths[: int(shard[1])] if shard else ()
            return _Split(files, info.splits[split], sum(before))
    split = str(dataset.split)
    return _Split(known[split], info.splits[split], None) if known and split in known else None


@functools.lru_cache(maxsize=16)
def _count(files: tuple[str, ...], builder: str | None) -> list[int]:
    """The records in each file, for formats with a line for each. The caller checks the total."""
    if builder not in _HEADER_LINES or not all(map(os.path.isfile, files)):
        return []
    if sum(map(os.path.getsize, files)) > _MAX_COUNTED_BYTES:
        return []
    lengths = []
    for path in files:
        with open(path, "rb") as file:
            lengths.append(sum(builder == "text" or not line.isspace() for line in file) - _HEADER_LINES[builder])
    return lengths
