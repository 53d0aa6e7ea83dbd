"""The last words of a process that has no launcher of ours to say them: its summary, or that nothing was watched."""

import atexit
import contextlib
import dataclasses
import multiprocessing.util
import os
import sys
from collections.abc import Callable

import psutil

from ddp_sentinel import console
from ddp_sentinel.node import channel, mailbox, snapshot
from ddp_sentinel.node.tally import Tally

NOTHING_WATCHED = "nothing was watched: no backward pass reached a model that the sentinel knew of"
_ANSWER_SECONDS = 2.0


def at_exit(action: Callable[[], object], priority: int) -> Callable[[], None]:
    """Run `action` as this process ends, perhaps twice. Returns what cancels that.

    multiprocessing may end a child with os._exit, which skips atexit. There the highest `priority` runs first.
    """
    process = os.getpid()

    def run() -> None:
        if os.getpid() == process:  # A fork inherits the handlers.
            action()

    def cancel() -> None:
        atexit.unregister(run)
        finalizer.cancel()

    atexit.register(run)
    finalizer = multiprocessing.util.Finalize(None, run, exitpriority=priority)
    return cancel


class Closing:
    """One process's. A launcher speaks for the processes that it hears, and so does a parent that expects training."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.is_first_to_fail: Callable[[], bool | None] = lambda: None
        """Asks the other ranks, which this layer cannot reach. None if there is no answer."""
        self._has_spoken = self._child_trained = False
        self._if_nothing_watched: Callable[[], object] | None = None
        self._server: channel.ChannelServer | None = None
        at_exit(self._on_exit, priority=1)

    def expect_training(self, otherwise: Callable[[], object]) -> None:
        """Call `otherwise` at a clean exit if neither this process nor one that it started has had a model watched."""
        self._if_nothing_watched = otherwise
        if self._server is None and not _has_launcher():
            with contextlib.suppress(OSError):
                self._server = channel.ChannelServer(_channel_of(self.process), self._hear_child)

    def note_training(self) -> None:
        """The parent of `mp.spawn` trains nothing itself, and must not take that for a fault."""
        if not _has_launcher():
            _tell_parents(trained=True)

    def summarise(self, *, failing: bool) -> None:
        """Print the summary, once, if that falls to this process."""
        has_spoken, self._has_spoken = self._has_spoken, True
        with console.best_effort("the closing summary"):
            taken = snapshot.take()
            if has_spoken or not taken.is_watched or _has_launcher():
                return
            # A rank that fails gets the others killed, so it cannot leave the summary to rank 0.
            is_first = self.is_first_to_fail() if failing else None
            if taken.rank == 0 if is_first is None else is_first:
                tally = Tally()
                tally.record(dataclasses.replace(taken, final=True))
                console.write(tally.summary())

    def _hear_child(self, message: channel.Message) -> channel.Message:
        self._child_trained |= message["trained"]
        return {"speaks": True}

    def _on_exit(self) -> None:
        self.summarise(failing=is_failing())
        otherwise, self._if_nothing_watched = self._if_nothing_watched, None
        if otherwise is None or self._server is None or is_failing():
            return
        with console.best_effort("the closing summary"):
            if not (snapshot.take().is_watched or self._child_trained or _tell_parents(trained=False)):
                otherwise()


_current: Closing | None = None


def current() -> Closing:
    """The first call in a process sets its exit handler, which runs after those that are set later."""
    global _current
    if _current is None or _current.process != os.getpid():
        _current = Closing()
    return _current


def is_failing() -> bool:
    """Whether an exception ends the process: an uncaught one, or one that multiprocessing is about to report."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _channel_of(process: int) -> str:
    return f"parent-{os.getuid() if hasattr(os, 'getuid') else ''}-{process}"


def _tell_parents(*, trained: bool) -> bool:
    """Return whether any of them expects training."""
    try:
        parents = psutil.Process().parents()
    except (psutil.Error, OSError):
        return False
    answers = [_speaks(_channel_of(parent.pid), {"trained": trained}) for parent in parents]
    return any(answers)


def _has_launcher() -> bool:
    """The variable alone proves nothing: `srun` takes it to other nodes, where `exec` hears only of the mailbox."""
    name = os.environ.get(channel.LAUNCHER_VARIABLE)
    return name is not None and (mailbox.is_for(name) or _speaks(name, {}))


def _speaks(name: str, message: channel.Message) -> bool:
    """Whether the channel has a server that speaks for this process. A monitor that a rank hosts does not."""
    try:
        return bool(channel.send(name, message, _ANSWER_SECONDS).get("speaks"))
    except OSError as error:
        return isinstance(error, TimeoutError)
