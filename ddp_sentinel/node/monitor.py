"""What a node knows of its ranks, and the halt that decides the launcher's exit code."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from ddp_sentinel import console
from ddp_sentinel.node import channel
from ddp_sentinel.node.settings import Settings
from ddp_sentinel.node.snapshot import Halt, Snapshot
from ddp_sentinel.node.tally import Tally

EXPORTING = "exporting metrics"
"""The `best_effort` part for all calls of the exporter, so that a broken exporter gets one warning."""


class Subscriber(Protocol):
    """Each method is called after the monitor has updated its own state."""

    def begin_attempt(self, ranks: Sequence[int]) -> None:
        """The launcher is about to start these ranks."""

    def record(self, snapshot: Snapshot, wanted: Settings, urgent: bool) -> None:
        """A rank has sent a snapshot, and waits for this call to return."""

    def refresh(self) -> None:
        """The monitor has learned of a halt from elsewhere than its ranks."""

    def finish(self) -> None:
        """The rank that hosts the monitor is exiting. A later atexit handler may still announce a halt."""


class NodeMonitor:
    """Receives the messages of a node's ranks. It lives in a launcher of ours, or else in one rank.

    An attempt is one start of the node's workers. A failure of the subscriber changes nothing here.
    """

    def __init__(self, *, in_launcher: bool = False) -> None:
        self._in_launcher = in_launcher
        self.halt: Halt | None = None
        """The halt of the current attempt."""
        self.culprits: frozenset[int] = frozenset()
        """The ranks that any announcement of `halt` blamed: ranks that die alone each announce their own."""
        self.subscriber: Subscriber | None = None
        self.strict: bool | None = None
        """The option as the ranks have it, where an argument may have beaten the flag. None until one is heard."""
        self._halted_processes: set[int] = set()
        self._watched = False
        self._tally = Tally()
        self._lock = threading.RLock()
        self._server: channel.ChannelServer | None = None

    def listen(self, name: str) -> None:
        """Take messages from the channel `name`. Raises OSError, with EADDRINUSE if it has a monitor already."""
        self._server = channel.ChannelServer(name, self._handle)

    def close(self) -> None:
        if self._server:
            self._server.close()

    @property
    def nothing_watched(self) -> bool:
        """Whether no rank told of a watched model, although the channel was open."""
        return self._server is not None and not self._watched and self.halt is None

    def summary(self) -> str | None:
        """The closing summary of all attempts, or None if nothing was watched."""
        with self._lock:
            return self._tally.summary() if self._watched else None

    def begin_attempt(self, ranks: Sequence[int]) -> None:
        with self._lock:
            self.halt, self._halted_processes = None, set()
            self._tally.begin_attempt()
        self.notify(lambda subscriber: subscriber.begin_attempt(ranks))

    def record(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._watched |= snapshot.is_watched
            self._tally.record(snapshot)
            if snapshot.halt:
                self._halted_processes.add(snapshot.process)
                self._merge(snapshot.halt)
            elif snapshot.process in self._halted_processes:
                self._halted_processes.remove(snapshot.process)
                if not self._halted_processes:  # The script caught the halt and trains on.
                    self.halt = None

    def record_remote_halt(self, halt: Halt) -> None:
        """Take in a halt that none of this node's ranks announced."""
        self._merge(halt)
        self.notify(lambda subscriber: subscriber.refresh())

    def notify(self, call: Callable[[Subscriber], None]) -> None:
        if self.subscriber:
            with console.best_effort(EXPORTING):
                call(self.subscriber)

    def _merge(self, halt: Halt) -> None:
        """The first halt stands, unless it names no culprit and a later one does. No script can catch a strict one."""
        with self._lock:
            self.culprits = self.culprits.union(halt.culprits) if self.halt else frozenset(halt.culprits)
            if self.halt is None or (halt.strict, bool(halt.culprits)) > (self.halt.strict, bool(self.halt.culprits)):
                self.halt = halt

    def _handle(self, message: channel.Message) -> channel.Message:
        if "warning" in message:
            console.warn_once(message["warning"], message["warning"])
        elif "snapshot" in message:  # An empty message only asks whether the monitor is there.
            snapshot = Snapshot.from_dict(message["snapshot"])
            self.strict = message["settings"].get("strict", False)
            self.record(snapshot)
            self.notify(lambda subscriber: subscriber.record(snapshot, message["settings"], message["urgent"]))
        return {"speaks": self._in_launcher}
