"""Ending the process."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from ddp_sentinel.incident import Incident
from ddp_sentinel.node import closing


def exit_now(incident: Incident) -> None:
    """For a training thread that is blocked in a collective, where no exception reaches it."""
    closing.current().summarise(failing=True)
    exit_with(incident.exit_code)


def exit_with(code: int) -> NoReturn:
    """End the process at once, with no exit handlers."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


@contextlib.contextmanager
def sigterm_held_off() -> Iterator[None]:
    """Collectives fail within moments, and then the launcher ends this rank too."""
    previous = signal.getsignal(signal.SIGTERM)
    can_hold = previous is not None and threading.current_thread() is threading.main_thread()
    if can_hold:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        if can_hold:
            signal.signal(signal.SIGTERM, previous)
