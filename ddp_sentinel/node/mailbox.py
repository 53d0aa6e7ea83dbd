"""Snapshots left on a shared disk, for a launcher whose channel a rank cannot reach, as under `exec -- srun`."""

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path

from ddp_sentinel.compat import files
from ddp_sentinel.node import channel, snapshot

VARIABLE = "DDP_SENTINEL_MAILBOX"
_WRITE_SECONDS = 2.0


def folder_for(out_dir: str, launcher: str) -> str:
    return os.path.join(out_dir, f".exec-{launcher}")


def is_for(launcher: str) -> bool:
    return os.environ.get(VARIABLE, "").endswith(launcher)


def post(message: channel.Message) -> None:
    """Replace this process's letter. A disk that fails or hangs costs the letter and a short wait."""
    if not (folder := os.environ.get(VARIABLE)):
        return

    def write() -> None:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            letter = Path(folder, f"{snapshot.host_name()}-{os.getpid()}.json")
            files.write_atomically(letter, json.dumps(message).encode())

    writer = threading.Thread(target=write, name="ddp-sentinel-mailbox", daemon=True)
    try:
        writer.start()
    except RuntimeError:  # No thread starts once Python is exiting.
        write()
    else:
        writer.join(_WRITE_SECONDS)


def collect(folder: str) -> list[channel.Message]:
    """Read the letters and delete them, with `out_dir` if it holds nothing else: a healthy job leaves nothing."""
    if not os.path.isdir(folder):
        return []
    letters = [json.loads(path.read_bytes()) for path in Path(folder).glob("*.json")]
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(folder))
    return letters
