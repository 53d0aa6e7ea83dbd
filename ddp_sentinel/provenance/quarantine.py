"""A run's quarantine list: its blamed samples and shards with their counts, as text that people edit by hand."""

import codecs
import contextlib
import hashlib
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddp_sentinel.compat import files
from ddp_sentinel.errors import FormatError
from ddp_sentinel.incident import Incident, blames_data
from ddp_sentinel.provenance.urls import text_of

NAME = "quarantine.txt"
KINDS = ("sample", "shard", "drop-shard")
MAX_ENTRIES = 2000
"""The limit for samples, and again for shards. A full list still counts the entries that it has."""
_NUMBERS = ("count", "index", "source_row")
_FIELD_NAMES = (*_NUMBERS, "source", "key")
_FIELD = re.compile(r"""([A-Za-z_]+)\s*=\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^\s"'#]\S*)(?:\s+|$|(?=#))""")
_BARE = re.compile(r"[\w./:@+%~-]+", re.ASCII)
_MAX_PROBLEMS = 10
_REMEMBERED_INCIDENTS = 64
_LOCK_SECONDS = 5.0
_COUNTED = "# Incidents last counted:"
_FULL = "# The list is full: further samples or shards are in the incidents only."
_HEADER = [
    "# Samples and shards that ddp-sentinel blamed, and how often. Edit it freely.",
    "# QuarantineSampler leaves out each `sample`; a line with only a number is a dataset index.",
    "# A `shard` line is a tally: change the word to `drop-shard` to leave out all of it.",
]


@dataclass
class Entry:
    kind: str
    """`sample` is left out; `shard` is only a tally; `drop-shard` leaves out the whole shard."""
    count: int = 1
    index: int | None = None
    source: str | None = None
    source_row: int | None = None
    key: str | None = None
    comment: str = ""

    def identity(self) -> tuple[object, ...]:
        if self.kind != "sample":
            return ("shard", self.source)
        return ("sample", self.index, self.source, self.source_row, self.key)

    def line(self) -> str:
        fields = [f"{self.kind:6} count={self.count:<3}"]
        for name in ("index", "source", "source_row", "key"):
            value = getattr(self, name)
            if value is not None:
                fields.append(f"{name}={value if name in _NUMBERS else _quoted(value)}")
        return " ".join(fields) + (f"  {self.comment}" if self.comment else "")


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())


def _unquoted(text: str) -> str:
    if text[0] != '"':
        return text[1:-1] if text[0] == "'" else text
    try:
        return json.loads(text, strict=False)
    except ValueError:
        raise ValueError(f"{text} has a bad escape: write a backslash as \\\\, or use single quotes") from None


def _number(name: str, text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,19}", text) or (name != "index" and text[0] == "-"):
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def parse_line(line: str) -> Entry | None:
    """None for a blank line or a comment. Raises ValueError with the reason."""
    rest = line.replace("\ufeff", "").strip().removesuffix("\x1a")
    if not rest or rest.startswith("#"):
        return None
    if number := re.fullmatch(r"(?:sample\s+)?([0-9]+)\s*(#.*)?", rest, re.IGNORECASE):
        return Entry("sample", index=_number("index", number[1]), comment=number[2] or "")
    word = rest.split()[0]
    if word.lower() not in KINDS:
        raise ValueError(f"expected one index, or one of the words {', '.join(KINDS)}, not {word[:40]!r}")
    entry, rest, given = Entry(word.lower()), rest[len(word) :].lstrip(), set()
    while rest and not rest.startswith("#"):
        field = _FIELD.match(rest)
        if field is None:
            raise ValueError(f"expected name=value, with quotes around a value that has spaces, not {rest[:40]!r}")
        name, value, rest = field[1].lower(), _unquoted(field[2]), rest[field.end() :]
        if name not in _FIELD_NAMES:
            raise ValueError(f"{name!r} is not one of {', '.join(_FIELD_NAMES)}")
        if name in given:
            raise ValueError(f"{name} is given twice")
        given.add(name)
        setattr(entry, name, _number(name, value) if name in _NUMBERS else value)
    entry.comment = rest
    if entry.kind != "sample" and given - {"count"} != {"source"}:
        raise ValueError(f"{entry.kind} takes a source, and no index, source_row or key")
    if entry.kind == "sample" and not given & {"index", "source", "key"}:
        raise ValueError("sample needs an index, a source or a key")
    return entry


def _lines_of(data: bytes) -> list[str]:
    """Decode and split a list. Bytes that are not UTF-8 survive, as they do in file names."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    lines = re.split(r"\r*\n|\r", text)
    return lines if lines[-1] else lines[:-1]


def read(path: str | Path) -> list[Entry]:
    """Read a quarantine list, or the one in a run's folder. Raises FormatError with each bad line's number."""
    path = Path(os.path.expanduser(path))
    file = path / NAME if path.is_dir() else path
    try:
        lines = _lines_of(file.read_bytes())
    except OSError as error:
        raise FormatError(f"cannot read {file}: {error.strerror}") from None
    entries, problems = [], []
    for number, line in enumerate(lines, 1):
        try:
            entries.append(parse_line(line))
        except ValueError as error:
            problems.append(f"{file}, line {number}: {error}")
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more bad lines"]
    if problems:
        raise FormatError("\n".join(problems))
    return [entry for entry in entries if entry is not None]


def record(run_dir: Path, incident: Incident) -> None:
    """Count the incident's samples, once however many nodes call this. Other lines stay as they are."""
    blamed = _blamed(incident)
    if not blamed:
        return
    file = Path(run_dir) / NAME
    file.parent.mkdir(parents=True, exist_ok=True)
    mark = hashlib.sha256(ascii(incident.id or (incident.step, incident.time)).encode()).hexdigest()[:10]
    with _locked(file.with_name(f".{NAME}.lock")):
        data = file.read_bytes() if file.exists() else "\n".join(_HEADER).encode()
        lines = _lines_of(data)
        counted = [mark for line in lines if line.startswith(_COUNTED) for mark in line[len(_COUNTED) :].split()]
        if mark in counted:
            return
        lines = _merge([line for line in lines if not line.startswith(_COUNTED)], blamed)
        lines.append(" ".join([_COUNTED, *[*counted, mark][-_REMEMBERED_INCIDENTS:]]))
        ending = "\r\n" if b"\r\n" in data else "\n"
        files.write_atomically(file, "".join(line + ending for line in lines).encode("utf-8", "surrogateescape"))


def _blamed(incident: Incident) -> list[Entry]:
    entries = []
    for sample in (sample for culprit in incident.culprits if blames_data(culprit) for sample in culprit.samples):
        source, key = (None if text is None else text_of(text) for text in (sample.source, sample.key))
        if sample.index is not None or key is not None or (source is not None and sample.source_row is not None):
            entries.append(Entry("sample", 1, sample.index, source, sample.source_row, key))
        if source is not None:
            entries.append(Entry("shard", source=source))
    return entries


def _merge(lines: list[str], blamed: list[Entry]) -> list[str]:
    listed: dict[tuple[object, ...], tuple[int, Entry]] = {}
    for number, line in enumerate(lines):
        with contextlib.suppress(ValueError):  # A malformed line is kept; `read` reports it.
            if entry := parse_line(line):
                listed.setdefault(entry.identity(), (number, entry))
    totals = Counter(identity[0] for identity in listed)
    for new in blamed:
        if new.identity() in listed:
            number, entry = listed[new.identity()]
            entry.count += 1
            lines[number] = entry.line()
        elif totals[new.kind] < MAX_ENTRIES:
            totals[new.kind] += 1
            listed[new.identity()] = len(lines), new
            lines.append(new.line())
        elif _FULL not in lines:
            lines.append(_FULL)
    return lines


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock `path`, or go on unlocked if the disk has no locks or the holder is stuck: at worst a count is off.

    The `filelock` package is no substitute inside a job: while it waits for a slow disk, it holds up every fork.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with open(path, "a") as lock:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.01)
            except OSError:
                break
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Closing does not unlock while a forked worker shares the descriptor.
                fcntl.flock(lock, fcntl.LOCK_UN)
