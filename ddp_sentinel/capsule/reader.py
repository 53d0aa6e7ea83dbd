"""Open a capsule. Its files hold JSON and raw numbers, so opening one runs no code of its own."""

import hashlib
import itertools
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ddp_sentinel.capsule.values import Sparse, View, check_tensor_size, decode, expect, whole
from ddp_sentinel.capsule.writer import FORMAT, MAGIC, MANIFEST, MAX_TEXT_BYTES, PROGRAM, TENSORS, memory_of
from ddp_sentinel.errors import FormatError
from ddp_sentinel.incident import read_at_most, typed

_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError)


@dataclass(frozen=True)
class Load:
    into: View
    blob: int
    name: str | None


@dataclass(frozen=True)
class OpCall:
    op: str
    args: list[Any]
    results: list[View | None]
    """One for each dense tensor that the op returns; None where it is empty or aliases an argument."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    rng: tuple[torch.device, int] | None = None
    grad_mode: bool = False
    at: str | None = None


@dataclass(frozen=True)
class Gradient:
    parameter: int
    name: str
    value: View | Sparse


@dataclass(frozen=True)
class Loss:
    value: View


Instruction = Load | OpCall | Gradient | Loss
_INSTRUCTIONS = {"load": Load, "call": OpCall, "gradient": Gradient, "loss": Loss}


@dataclass(frozen=True)
class _Recorded:
    """What the job computed. Numbers are text, since JSON has no NaN."""

    loss: str | None = None
    loss_sha256: str | None = None
    gradient_norms: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _NamedTensor:
    layout: dict[str, Any]
    blob: int


@dataclass(frozen=True)
class _Manifest:
    rank: int
    step: int
    kind: str
    holds: str
    device: str
    norm_limit: str | None
    recorded: _Recorded
    left_out: dict[str, int]
    autocast: dict[str, str]
    settings: dict[str, str | int | float | bool | None]
    versions: dict[str, str | int | None]
    batch: dict[str, _NamedTensor]
    rng: dict[str, _NamedTensor]
    program_sha256: str
    blobs: list[tuple[int, str]]
    origin: int | None = None


class Capsule:
    """A capsule folder whose manifest and program are sound. Each tensor is checked as it is read."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(os.path.expanduser(folder))
        data = self._read_manifest()
        try:
            manifest: _Manifest = typed(_Manifest, data, "manifest")
            self.rank, self.step = whole(manifest.rank), whole(manifest.step)
            self.kind, self.holds = manifest.kind, manifest.holds
            if self.holds not in ("step", "op", "batch"):
                raise ValueError(f"it holds {self.holds!r}")
            self.device = torch.device(manifest.device)
            self.norm_limit = None if manifest.norm_limit is None else float(manifest.norm_limit)
            self.autocast, self.settings = manifest.autocast, manifest.settings
            self.versions, self.left_out = manifest.versions, manifest.left_out
            self.loss = None if manifest.recorded.loss is None else float(manifest.recorded.loss)
            self.loss_sha256 = manifest.recorded.loss_sha256
            self.gradient_norms = [float(norm) for norm in manifest.recorded.gradient_norms]
            self._blobs = [(whole(size), checksum) for size, checksum in manifest.blobs]
            check_tensor_size(max((size for size, _ in self._blobs), default=0))
            self._offsets = [0, *itertools.accumulate(size for size, _ in self._blobs)]
            self._batch, self._rng = self._named(manifest.batch), self._named(manifest.rng)
            self._check_size()
            self.program = [self._instruction(json.loads(line)) for line in self._program(manifest.program_sha256)]
            self.origin = len(self.program) - 1 if self.holds == "op" else manifest.origin
            """The position of the incident's origin op in `program`, if the capsule gives it."""
            if self.origin is not None:
                expect(self.program[whole(self.origin)], OpCall)
        except FormatError:
            raise
        except _MALFORMED as error:
            raise self._error(f"it is damaged ({type(error).__name__}: {error})") from None

    def batch(self) -> dict[str, torch.Tensor]:
        """The micro-batch's tensors on the CPU, in the memory format that they had."""
        return self._tensors(self._batch)

    def rng(self) -> dict[str, torch.Tensor]:
        """The generators' states at the start of the micro-batch, by device."""
        return self._tensors(self._rng)

    def blob(self, number: int, dtype: torch.dtype) -> torch.Tensor:
        """A stored run of values, as a flat CPU tensor."""
        size, checksum = self._blobs[number]
        data = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
        try:
            with open(self.folder / TENSORS, "rb") as file:
                file.seek(self._offsets[number])
                file.readinto(memory_of(data))
        except OSError as error:
            raise self._error(f"{TENSORS}: {error.strerror}") from None
        if hashlib.sha256(memory_of(data)).hexdigest() != checksum:
            raise self._error(f"{TENSORS} is damaged: tensor {number} does not match its checksum")
        return data

    def verify(self) -> None:
        """Check every tensor against its checksum."""
        for number in range(len(self._blobs)):
            self.blob(number, torch.uint8)

    def _error(self, reason: str) -> FormatError:
        return FormatError(f"cannot read the capsule {self.folder}: {reason}")

    def _read(self, name: str) -> bytes:
        try:
            return read_at_most(self.folder / name, MAX_TEXT_BYTES)
        except OSError as error:
            raise self._error(f"{name}: {error.strerror}") from None
        except ValueError as error:
            raise self._error(str(error)) from None

    def _read_manifest(self) -> dict[str, Any]:
        text = self._read(MANIFEST)
        try:
            manifest = json.loads(text)
        except (ValueError, RecursionError):
            if MAGIC.encode() in text[:100]:
                raise self._error(f"{MANIFEST} is truncated or damaged") from None
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("file") != MAGIC or type(manifest.get("format")) is not int:
            raise self._error(f"{MANIFEST} was not written by ddp-sentinel")
        if manifest["format"] > FORMAT:
            raise self._error(
                f"it has format {manifest['format']}, and this release reads {FORMAT}: upgrade ddp-sentinel"
            )
        if manifest.get("byte_order") != sys.byteorder:
            raise self._error("it was written on a machine with another byte order")
        return manifest

    def _check_size(self) -> None:
        try:
            size = (self.folder / TENSORS).stat().st_size
        except OSError as error:
            raise self._error(f"{TENSORS}: {error.strerror}") from None
        if size != self._offsets[-1]:
            state = "truncated" if size < self._offsets[-1] else "damaged"
            raise self._error(f"{TENSORS} is {state}: it has {size:,} bytes, not {self._offsets[-1]:,}")

    def _program(self, checksum: str) -> list[bytes]:
        text = self._read(PROGRAM)
        if hashlib.sha256(text).hexdigest() != checksum:
            raise self._error(f"{PROGRAM} is truncated or damaged: it does not match its checksum")
        return text.splitlines()

    def _instruction(self, data: dict[str, Any]) -> Instruction:
        if data["do"] not in _INSTRUCTIONS:
            raise ValueError(f"unknown instruction {data['do']!r}")
        fields = data | {name: decode(data[name]) for name in data.keys() & {"into", "args", "results", "value"}}
        if "kwargs" in data:
            fields["kwargs"] = {name: decode(value) for name, value in data["kwargs"].items()}
        if "rng" in data:
            device, blob = data["rng"]
            fields["rng"] = [torch.device(expect(device, str)), self._blob_number(blob)]
        instruction = typed(_INSTRUCTIONS[data["do"]], fields, data["do"])
        if isinstance(instruction, Load):
            self._blob_for(instruction.into, instruction.blob)
        return instruction

    def _blob_number(self, number: Any) -> int:
        if whole(number) >= len(self._blobs):
            raise ValueError(f"there is no tensor {number}")
        return number

    def _blob_for(self, view: View, number: Any) -> int:
        if self._blobs[self._blob_number(number)][0] != view.numel * view.dtype.itemsize:
            raise ValueError(f"tensor {number} does not have the size of its view")
        return number

    def _named(self, entries: dict[str, _NamedTensor]) -> dict[str, tuple[View, int]]:
        named = {}
        for name, entry in entries.items():
            view = expect(decode(entry.layout), View)
            if view.span > view.numel:
                raise ValueError(f"the view of {name} reaches beyond its data")
            named[name] = view, self._blob_for(view, entry.blob)
        return named

    def _tensors(self, named: dict[str, tuple[View, int]]) -> dict[str, torch.Tensor]:
        return {name: self.blob(blob, v.dtype).as_strided(v.shape, v.stride) for name, (v, blob) in named.items()}
