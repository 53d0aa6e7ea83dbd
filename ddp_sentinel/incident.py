"""The record of a bad step, and its format on disk. What is not established is None or empty."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from ddp_sentinel.errors import FormatError

FORMAT = 1
KINDS = ("non_finite", "overflow", "spike", "scale_collapse", "desync", "drift")
VERDICTS = ("state", "divergence", "unreproducible", "device", "kernel", "precision", "data", "numerics", "unknown")
MACHINE_VERDICTS = ("unreproducible", "device")
EXIT_HALTED, EXIT_RETRY_ELSEWHERE = 65, 75
MAX_FILE_BYTES, MAX_DEPTH = 64 << 20, 32
_NON_FINITE = ("nan", "inf", "-inf")


@dataclass
class Sample:
    index: int | None = None
    """The index into the DataLoader's dataset."""
    source: str | None = None
    """The shard or file."""
    key: str | None = None
    row: int | None = None
    """Its row in the batch."""
    source_row: int | None = None
    """Its record number within `source`."""
    worker: int | None = None
    position: int | None = None
    """For a stream: how many samples this worker had yielded before it."""
    fields: list[str] = field(default_factory=list)
    """The parts of the batch in which it holds bad values."""
    together: bool = False
    """True if the step fails only when this row comes with the other listed rows."""
    tags: dict[str, Any] = field(default_factory=dict)
    token_positions: list[tuple[int, int]] = field(default_factory=list)
    """For a sequence: the first and last position, within this sample, of each run of tokens that is at fault."""


@dataclass
class Origin:
    """An op and its place in the user's code. The links of a chain have the same shape."""

    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    """The text of that line."""
    operands: str | None = None
    """What it was given, such as "div got 0 / 0"."""
    dtype: str | None = None
    stage: str | None = None


@dataclass
class Culprit:
    rank: int
    host: str | None = None
    device: str | None = None
    stage: str | None = None
    micro_batch: int | None = None
    parameters: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    origin: Origin | None = None
    verdict: str = "unknown"
    reason: str | None = None
    """The evidence for the verdict, or why it is unknown."""
    advice: str | None = None
    chain: list[Origin] = field(default_factory=list)
    """From the origin to the non-finite loss or gradient."""
    batch: list[Sample] = field(default_factory=list)
    """Every sample of the micro-batch."""
    candidates: list[list[Sample]] = field(default_factory=list)
    """The batches that the model may have consumed, where `batch` could not be established."""
    buffers: list[str] = field(default_factory=list)
    loss: float | None = None
    gradient_norm: float | None = None
    compiled_only: bool = False
    """True if the compiled model fails and its eager form does not."""
    resources: dict[str, float] = field(default_factory=dict)
    capsule: str | None = None
    """The capsule's folder, relative to the incident's, on this rank's host."""
    pipeline_stage: int | None = None
    """In a pipeline, the stage in which the first bad value was seen. `stage` gives the direction."""


@dataclass
class Incident:
    """A bad step: what was wrong, what was done, and who caused it. docs/incidents.md describes each field."""

    step: int
    kind: str
    action: str
    summary: str = ""
    culprits: list[Culprit] = field(default_factory=list)
    victims: list[int] = field(default_factory=list)
    """Ranks that only received the bad value."""
    id: str = ""
    run: str = ""
    time: float = 0.0
    """Seconds since the epoch."""
    model: str | None = None
    world_size: int = 1
    halt_reason: str | None = None
    loss_scale: float | None = None
    history: dict[str, Any] = field(default_factory=dict)
    """The last steps: `steps`, `loss` and `scale` are lists of one length; `norms` maps a rank to another such list.

    `run_up` spans the whole run.
    """
    parameter_norms: dict[str, float] = field(default_factory=dict)
    """Unscaled norms of the reduced gradient in the bad step."""
    diagnosis: dict[str, Any] = field(default_factory=dict)
    """`seconds` and `replays`."""
    format: int = FORMAT
    job_step: int | None = None
    """The job's own number for this step, where a resume has set it apart from `step`."""
    dropped: dict[str, int] = field(default_factory=dict)
    """`micro_batches` were left out, `of` as many as all ranks had run in the step by then."""
    skip_reason: str | None = None
    """Under the `drop` policy: why the guilty micro-batches could not be dropped alone."""
    restored_step: int | None = None
    """After a rollback: the state is as it was before this step's update."""

    @property
    def exit_code(self) -> int:
        """What `sentinel-run` exits with if this incident halted the job."""
        accuses_machine = self.culprits and all(c.verdict in MACHINE_VERDICTS for c in self.culprits)
        return EXIT_RETRY_ELSEWHERE if accuses_machine else EXIT_HALTED

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data. JSON has no NaN, so non-finite numbers become "nan", "inf" and "-inf"."""
        return {"format": self.format, **plain(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    @classmethod
    def from_dict(cls, data: Any) -> "Incident":
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise FormatError("it is not a ddp-sentinel incident")
        if data["format"] > FORMAT:
            raise FormatError(f"it has format {data['format']}, and this release reads {FORMAT}: upgrade ddp-sentinel")
        try:
            incident = typed(cls, data, "incident")
            incident.history = _numbers(incident.history)
        except (TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"it is damaged: {error}") from None
        return incident

    @classmethod
    def load(cls, path: str | Path) -> "Incident":
        """Read an incident.json, or the folder that holds one. Raises FormatError if it is damaged or too large."""
        path = Path(os.path.expanduser(path))
        file = path / "incident.json" if path.is_dir() else path
        try:
            return cls.from_dict(json.loads(read_at_most(file, MAX_FILE_BYTES)))
        except (OSError, ValueError, RecursionError) as error:
            raise FormatError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def plain(value: Any) -> Any:
    """JSON data. Whatever a dataset or a tag put in becomes text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return plain(vars(value)) if dataclasses.is_dataclass(value) else str(value)


def _numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_numbers(item) for item in value]
    return float(value) if value in _NON_FINITE else value


def blames_data(culprit: Culprit) -> bool:
    """Whether its samples are at fault. Under another verdict they only set the fault off."""
    return culprit.verdict == "data" or (culprit.verdict == "unknown" and culprit.stage == "input")


def culprit_from_dict(data: Any) -> Culprit:
    return typed(Culprit, data, "culprit")


def read_at_most(file: Path, max_bytes: int) -> bytes:
    """The file's content. Raises ValueError if there is more of it."""
    with file.open("rb") as stream:
        data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{file.name} is larger than the limit of {max_bytes >> 20} MiB")
    return data


def typed(kind: Any, value: Any, where: str, depth: int = 0) -> Any:
    """Check JSON data against an annotation, and build the dataclasses that the annotation names.

    Args:
        kind: A class, `Any`, or a list, tuple, dict or union of these. Only a union's first member may be compound.
        value: The data. A dataclass passes over unknown keys, which a later release may add within a format.
        where: The value's name in messages.
        depth: How many containers hold the value.

    Raises:
        TypeError: A value has the wrong type, or a required field is missing.
        ValueError: The data is nested more than `MAX_DEPTH` deep.
        OverflowError: A whole number is too large for a float.
    """
    if kind is Any:
        if type(value) not in (list, dict):
            return value
        kind = list[Any] if type(value) is list else dict[str, Any]
    if depth > MAX_DEPTH:
        raise ValueError(f"{where} is nested more than {MAX_DEPTH} deep")
    origin, members = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return value if type(value) in members else typed(members[0], value, where, depth)
    if origin is list and type(value) is list:
        if members[0] is Any and {list, dict}.isdisjoint(map(type, value)):
            return value  # A large job's history holds many thousands of numbers.
        return [typed(members[0], item, where, depth + 1) for item in value]
    if origin is tuple and type(value) is list and len(value) == len(members):
        return tuple(typed(member, item, where, depth + 1) for member, item in zip(members, value, strict=True))
    if origin is dict and type(value) is dict:
        return {key: typed(members[1], item, where, depth + 1) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        given = [part for part in dataclasses.fields(kind) if part.name in value]
        return kind(**{p.name: typed(p.type, value[p.name], f"{where}.{p.name}", depth + 1) for p in given})
    if kind is float and (type(value) is int or value in _NON_FINITE):
        return float(value)
    if origin is None and isinstance(value, kind) and (kind is bool or type(value) is not bool):
        return value
    raise TypeError(f"a value of type {type(value).__name__} is out of place in {where}")
