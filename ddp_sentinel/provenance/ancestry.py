"""From a row of a Hugging Face table that was tokenised, filtered or packed, to the record that it was made from.

`datasets` keeps no trail through `map`, so the record is sought by the text that the row's tokens spell.
"""

import bisect
import itertools
import os
import sys
import types
from typing import Any

from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.incident import Sample
from ddp_sentinel.provenance import data_files, huggingface, sources
from ddp_sentinel.provenance.texts import Speller, length_held, token_ids
from ddp_sentinel.provenance.urls import text_of

_MAX_ROWS_READ, _MAX_BYTES_READ = 20_000, 16 << 20
_MAX_TABLES, _MAX_DOCUMENTS = 4, 32
_CLEAR_LEAD = 32
_LEAST_SHARE_OF_TEXT = 0.2


def find_record(sample: Sample, dataset: Any, index: int) -> None:
    """Add the record's number to `sample`. A pack gets that of the document at fault, or else those of all."""
    table, row = dataset.data, huggingface.table_row(dataset, index)
    columns, cache = _token_columns(table, row), huggingface.in_arrow_file(table, row).get("source")
    if not columns or (sample.source_row is not None and sample.source != cache):
        return
    width, documents = max(map(len, columns)), [columns]
    if lengths := next((ids for ids in columns if sum(ids) == width > len(ids) and min(ids) > 0), None):
        ends = [0, *itertools.accumulate(lengths)]
        hit = {bisect.bisect_right(ends, at) - 1 for run in sample.token_positions for at in run}
        numbers = sorted(hit & set(range(len(lengths)))) or range(len(lengths))
        sample.tags |= {"document": numbers[0]} if len(numbers) == 1 else {}
        numbers = range(numbers[0], numbers[-1] + 1)[:_MAX_DOCUMENTS]
        documents = [[ids[ends[at] : ends[at + 1]] for ids in columns if len(ids) == width] for at in numbers]
    # Blocks of one length may be cut from a run of many records, so only the record with the row's number will do.
    widths = {max(map(len, _token_columns(table, at)), default=0) for at in range(min(len(table), 8))}
    search = _Search(documents, row, len(table), only_same_row=not lengths and widths == {width})
    found = _in_memory(search, dataset) if cache is None else _in_files(search, dataset, cache)
    if len(found) > 1 and any(found):
        sample.tags["pack_of"] = list(map(_short_name, found))
    elif any(found):
        sample.tags.pop("one_of", None)
        sources.fill(sample, found[0])


def _short_name(record: dict[str, Any]) -> Any:
    if "source" in record:
        return f"{os.path.basename(text_of(record['source']))}:{record['source_row']}"
    return record.get("table_row")


def _in_files(search: "_Search", dataset: Any, cache: str) -> list[dict[str, Any]]:
    package, folder = sys.modules["datasets"], os.path.dirname(cache)
    if not os.path.isfile(os.path.join(folder, "dataset_info.json")):
        return []
    info = package.DatasetInfo.from_directory(folder)  # A table that was joined with another has lost its own.
    if not info.splits or not (files := data_files.unmapped_files(info, str(dataset.split), cache)):
        return []
    whole = package.table.concat_tables([package.table.MemoryMappedTable.from_file(file) for file in files])
    original, rows = types.SimpleNamespace(info=info, split=None), search.rows_in(whole)
    return [
        {} if row is None else huggingface.own_file(original, huggingface.in_arrow_file(whole, row)) for row in rows
    ]


def _in_memory(search: "_Search", dataset: Any) -> list[dict[str, Any]]:
    """The job's other tables must agree. One that is as long as this one tells no more than this one's row does."""
    others = find_instances(lambda kind: kind is type(dataset))
    tables = {id(other.data): other.data for other in others if not other.cache_files}.values()
    found = [search.rows_in(table) for table in [t for t in tables if 0 < len(t) != len(dataset.data)][:_MAX_TABLES]]
    answers = [set(rows) - {None} for rows in zip(*found, strict=True)]
    return [{"table_row": rows.pop()} if len(rows) == 1 else {} for rows in answers]


def _token_columns(table: Any, row: int) -> list[list[int]]:
    """Read from the table itself, so that no transform of the user's runs."""
    return [ids for cell in table.fast_slice(row, 1).to_pylist()[0].values() if (ids := token_ids(cell))]


class _Search:
    def __init__(self, documents: list[list[list[int]]], row: int, rows: int, *, only_same_row: bool) -> None:
        """`documents` has the token columns of each. They lie in row `row` of a table of `rows`."""
        self._speller, self._row, self._rows, self._only_same_row = Speller(), row, rows, only_same_row
        self._texts = [[text for ids in columns for text in self._speller.spellings(ids)] for columns in documents]

    def rows_in(self, table: Any) -> list[int | None]:
        """The record that each document spells. Of a large table only the rows around the likely place are read."""
        count = max(2, min(_MAX_ROWS_READ, len(table) * _MAX_BYTES_READ // max(table.nbytes, 1)))
        start = max(0, min(self._row * len(table) // self._rows - count // 2, len(table) - count))
        records = [self._speller.strings(record) for record in table.fast_slice(start, count).to_pylist()]
        return [self._best(texts, records, start, len(table)) for texts in self._texts]

    def _best(self, texts: list[str], records: list[list[str]], start: int, size: int) -> int | None:
        scores = sorted((length_held(strings, texts), start + at) for at, strings in enumerate(records))
        (second, _), (best, row) = [(0, 0), *scores][-2:]
        if best == second or best < _LEAST_SHARE_OF_TEXT * min(map(len, texts)):
            return None
        if row == self._row and size == self._rows:
            return row
        is_clear = len(records) == size or best - second >= _CLEAR_LEAD
        return row if is_clear and not self._only_same_row else None
