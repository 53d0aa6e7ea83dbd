"""Runs the command of `exec` as if nothing stood between it and whoever started `exec`."""

import contextlib
import errno
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from ddp_sentinel.errors import OptionError

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
# The command shares this process's group, and so its terminal. Ctrl-C, killpg and a scheduler signal the whole group,
# and such a signal must not be passed on a second time. A handler cannot tell, but a third member of the group can.
_WITNESS = """
import os, signal, sys, time
command = int(sys.stdin.readline() or sys.exit())
for line in sys.stdin:
    time.sleep(0.05)
    is_pending = int(line) in signal.sigpending()
    if is_pending:
        signal.sigwait([int(line)])
    print(int(is_pending), flush=True)
os.kill(command, signal.SIGKILL)
"""


class _Witness:
    """It keeps the signals blocked, and tells which it was sent. If `exec` is killed, it kills the command."""

    def __init__(self, signals: list[signal.Signals]) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # The new process inherits it.
        try:
            line, pipe = [sys.executable, "-I", "-S", "-c", _WITNESS], subprocess.PIPE
            self._process = subprocess.Popen(line, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def tell(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"%d\n" % number)  # type: ignore[union-attr]

    def was_sent(self, number: int) -> bool:
        self.tell(number)
        return self._process.stdout.readline() == b"1\n"  # type: ignore[union-attr]

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, close_fds=False)  # Slurm's PMI, for one, passes a descriptor.
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return subprocess.Popen(["/bin/sh", "-c", 'exec "$@"', "sh", *command], close_fds=False)  # It has no `#!`.


def run(command: Sequence[str]) -> tuple[int, bool]:
    """Return the exit code, negative for a signal, and whether this process was told to stop meanwhile."""
    events: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    was_stopped = False
    with _caught(events) as signals, contextlib.closing(_Witness(signals)) as witness:
        try:
            child = _start(command)
        except OSError as error:
            raise OptionError(f"cannot run {command[0]}: {error.strerror}") from None
        witness.tell(child.pid)

        def wait() -> None:
            child.wait()
            events.put(None)

        threading.Thread(target=wait, name="ddp-sentinel-command", daemon=True).start()
        for number in iter(events.get, None):
            was_stopped |= number in (signal.SIGINT, signal.SIGTERM)
            with contextlib.suppress(ProcessLookupError):
                if not witness.was_sent(number) or os.getpgid(child.pid) != os.getpgrp():
                    child.send_signal(number)
    return child.returncode, was_stopped


@contextlib.contextmanager
def _caught(events: "queue.SimpleQueue[int | None]") -> Iterator[list[signal.Signals]]:
    # One that is ignored, as under nohup, stays ignored in the command only if it gets no handler here.
    signals = [signal.Signals[name] for name in _PASSED_ON if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN]
    for number in signals:
        signal.signal(number, lambda number, _: events.put(number))
    try:
        yield signals
    finally:
        for number in {signal.SIGINT, signal.SIGTERM}.intersection(signals):
            signal.signal(number, signal.default_int_handler)  # From here on they only cut a wait short.
