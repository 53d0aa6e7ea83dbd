"""Write a capsule's three files, privately, within a size and a time limit, and all or nothing."""

import contextlib
import ctypes
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ddp_sentinel.capsule import settings
from ddp_sentinel.capsule.values import View, encode_view
from ddp_sentinel.compat.tensors import holds_data

FORMAT = 1
MAGIC = "ddp-sentinel capsule"
MANIFEST, PROGRAM, TENSORS = "capsule.json", "program.jsonl", "tensors.bin"
MAX_TEXT_BYTES = 256 << 20
"""The largest manifest or program that a reader opens."""
_CHUNK_BYTES = 1 << 25
_COMPACT = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


@dataclass(frozen=True)
class Contents:
    """What a capsule says about the step that it holds."""

    rank: int
    step: int
    kind: str
    batch: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The micro-batch's tensors, by their paths in it."""
    rng: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Generator states at the start of the micro-batch, by device."""
    autocast: Mapping[str, str] = field(default_factory=dict)
    norm_limit: float | None = None
    """For a spike or an overflow: the gradient norm, as backward gives it, from which it counts as reproduced."""


class OverLimit(Exception):
    """The capsule would take more space or time than it was given."""


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, valid while it lives. This needs neither numpy nor a copy."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).resolve_conj().resolve_neg().cpu().contiguous()


def digest(tensor: torch.Tensor) -> str:
    host = on_host(tensor)
    return hashlib.sha256(memory_of(host)).hexdigest()


class Writer:
    def __init__(self, folder: Path, contents: Contents, max_bytes: float, deadline: float) -> None:
        self._folder, self._contents, self._max_bytes, self._deadline = folder, contents, max_bytes, deadline
        self._size = 0
        self.instructions = 0
        self._blobs: dict[str, tuple[int, int]] = {}
        """The number and size of each blob, by its checksum."""
        self._program_hash = hashlib.sha256()
        self._files: list[BinaryIO] = []
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._draft = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", suffix=".tmp", dir=folder.parent))  # Mode 0700.
        try:
            self._tensors, self._program = self._create(TENSORS), self._create(PROGRAM)
            # The batch is saved first, since the step may write into it.
            self._batch, self._rng = self._add_named(contents.batch), self._add_named(contents.rng)
        except BaseException:
            self.discard()
            raise

    def add_blob(self, tensor: torch.Tensor) -> int:
        """Store the values in row-major order, once however often they come, and return their number."""
        if tensor.nbytes > self._max_bytes:
            raise OverLimit(self._too_large())
        host = on_host(tensor)
        memory, checksum = memory_of(host), hashlib.sha256()
        chunks = [memory[start : start + _CHUNK_BYTES] for start in range(0, len(memory), _CHUNK_BYTES)]
        for chunk in chunks:
            self._spend(0)
            checksum.update(chunk)
        key = checksum.hexdigest()
        if key not in self._blobs:
            self._spend(len(memory))
            for chunk in chunks:
                self._spend(0)
                self._tensors.write(chunk)
            self._blobs[key] = len(self._blobs), len(memory)
        return self._blobs[key][0]

    def add_instruction(self, instruction: dict[str, Any]) -> None:
        line = _COMPACT.encode(instruction).encode() + b"\n"
        self._spend(len(line))
        if self._program.tell() + len(line) > MAX_TEXT_BYTES:
            raise OverLimit(f"its program would be larger than {MAX_TEXT_BYTES >> 20} MiB")
        self._program_hash.update(line)
        self._program.write(line)
        self.instructions += 1

    def commit(self, **facts: Any) -> None:
        contents = self._contents
        manifest = {
            "file": MAGIC,
            "format": FORMAT,
            "rank": contents.rank,
            "step": contents.step,
            "kind": contents.kind,
            "norm_limit": None if contents.norm_limit is None else str(float(contents.norm_limit)),
            **facts,
            "autocast": {str(device): str(dtype) for device, dtype in contents.autocast.items()},
            "settings": settings.current(),
            "versions": settings.versions(),
            "byte_order": sys.byteorder,
            "batch": self._batch,
            "rng": self._rng,
            "program_sha256": self._program_hash.hexdigest(),
            "blobs": [[size, key] for key, (_, size) in self._blobs.items()],
        }
        lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in manifest.items())
        text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        self._deadline = float("inf")  # The work is done: do not throw it away for the last few bytes.
        self._spend(len(text))
        self._create(MANIFEST).write(text)
        for file in self._files:
            file.close()
        self._draft.rename(self._folder)

    def discard(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):  # Closing flushes, which fails again on a full disk.
                file.close()
        shutil.rmtree(self._draft, ignore_errors=True)

    def _create(self, name: str) -> BinaryIO:
        self._files.append(os.fdopen(os.open(self._draft / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"))
        return self._files[-1]

    def _add_named(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        entries = {}
        for name, tensor in tensors.items():
            plain = torch.is_tensor(tensor) and holds_data(tensor)
            if plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized):
                dense = tensor.detach().to("cpu", copy=True)  # This keeps the memory format, and closes gaps.
                blob = self.add_blob(dense.as_strided((dense.numel(),), (1,)))
                entries[str(name)] = {"layout": encode_view(View.of(dense, None)), "blob": blob}
        return entries

    def _spend(self, size: int) -> None:
        self._size += size
        if self._size > self._max_bytes:
            raise OverLimit(self._too_large())
        if time.monotonic() > self._deadline:
            raise OverLimit("the time for it ran out")

    def _too_large(self) -> str:
        return f"it would take more than the {self._max_bytes:,.0f} bytes that are left for it"
