"""A rank's side of the metrics: all that the rest of the sentinel calls. Nothing here raises or runs a collective."""

import atexit
import contextlib
import errno
import functools
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from ddp_sentinel import config, console
from ddp_sentinel.compat import place
from ddp_sentinel.config import Options
from ddp_sentinel.errors import OptionError
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import channel, closing, mailbox, settings, snapshot
from ddp_sentinel.node.monitor import NodeMonitor

_PERIOD_SECONDS = 0.5
_PAUSE_SECONDS = 0.02
_SEND_SECONDS = 2.0
_HALT_SECONDS = 5.0


class _SnapshotSender:
    """Sends this rank's snapshots to the node's monitor. If no launcher hosts it, the first rank to start does."""

    def __init__(self, wanted: settings.Settings, start_exporter: Callable[[NodeMonitor], object]) -> None:
        self.settings = wanted
        self.process = os.getpid()
        self.wake, self._sending = threading.Event(), threading.Lock()
        self._finished = False
        launcher = os.environ.get(channel.LAUNCHER_VARIABLE)
        self._channel = launcher or _job_channel()
        self._monitor = None if _has_monitor(self._channel) else _host_monitor(self._channel, start_exporter)
        # `srun` takes the launcher's variables to other nodes, and `exec` may have started a launcher of its own.
        self._posts = self._monitor is not None or not mailbox.is_for(self._channel)
        self._posted: object = None
        atexit.register(self._finish)
        # multiprocessing ends its children with os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
        threading.Thread(target=self._run, name="ddp-sentinel-metrics", daemon=True).start()

    def publish(self, timeout: float = _SEND_SECONDS, urgent: bool = False) -> None:
        """Send a snapshot and wait until the monitor has it. Snapshots hold totals, so losing one loses no count."""
        if not self._sending.acquire(timeout=timeout):  # Snapshots must arrive in the order they were taken.
            return
        try:
            taken = snapshot.take(final=self._finished)
            message = {
                "snapshot": asdict(taken) | {"rank": taken.rank or _rank()},
                "settings": self.settings,
                "urgent": urgent,
                "ends_well": self._finished and not closing.is_failing(),
            }
            with contextlib.suppress(OSError):
                channel.send(self._channel, message, timeout)
            if self._posts and self._posted != (news := (taken.is_watched, taken.halt, taken.final)):
                self._posted = news
                mailbox.post(message)
        finally:
            self._sending.release()

    def _run(self) -> None:
        while True:
            urgent = self.wake.wait(_PERIOD_SECONDS)
            self.wake.clear()
            if self._finished:
                return
            with console.best_effort("publishing metrics"):
                self.publish(urgent=urgent)
            time.sleep(_PAUSE_SECONDS)  # A storm of incidents must leave the interpreter to the training thread.

    def _finish(self) -> None:
        if self._finished or self.process != os.getpid():
            return
        self._finished = True
        with console.best_effort("publishing metrics"):
            self.publish()
            if self._monitor:
                self._monitor.notify(lambda subscriber: subscriber.finish())


_sender: _SnapshotSender | None = None
_last_options: Options | None = None
_start_again: Callable[[], None] | None = None


def start(options: Options, start_exporter: Callable[[NodeMonitor], object]) -> None:
    """Publish this rank's metrics, if the launcher or `options` has a use for them. Cheap when repeated.

    Args:
        options: Says where the metrics go.
        start_exporter: Subscribes an exporter to a monitor. It is not called if the node has a monitor already.
    """
    global _sender, _last_options, _start_again
    sender = _own_sender()
    if options == _last_options and sender:
        return
    _last_options, _start_again = options, functools.partial(start, options, start_exporter)
    with console.best_effort("starting metrics"):
        wanted = settings.of(options)
        if sender is None:
            if settings.exports(wanted) or os.environ.get(channel.LAUNCHER_VARIABLE):
                _sender = _SnapshotSender(wanted, start_exporter)
                _sender.publish()
            return
        # Only what a call chose counts: a second model, wrapped with no options, must not undo the first one's.
        wanted = {**sender.settings, **settings.changes(_default_settings(), wanted)}
        if wanted != sender.settings:
            sender.settings = wanted
            sender.publish()


def flush() -> None:
    """Have the metrics published now, without waiting for it."""
    if sender := _running_sender():
        sender.wake.set()


def announce_training() -> None:
    """Waits a few seconds at most. A process that ended abruptly after its first step would pass for unwatched."""
    with console.best_effort("publishing metrics"):
        if sender := _running_sender():
            sender.publish()
    flush()


def announce_halt(incident: Incident) -> None:
    """Make the halt known, so that the process may end at once. Waits a few seconds at most, on any thread."""
    with console.best_effort("announcing the halt"):
        snapshot.note_halt(incident)
        if sender := _running_sender():
            sender.publish(_HALT_SECONDS, urgent=True)


def resources() -> dict[str, float]:
    """This rank's memory and CPU time and the host's memory, for an incident."""
    return snapshot.rank_resources() | snapshot.host_resources()


def _own_sender() -> _SnapshotSender | None:
    """A forked child inherits the object, but not its threads."""
    return _sender if _sender and _sender.process == os.getpid() else None


def _running_sender() -> _SnapshotSender | None:
    """A forked child may train a model that its parent had watched."""
    if _sender and _start_again and not _own_sender():
        _start_again()
    return _own_sender()


def _rank() -> int:
    """Until its first step the sentinel has not learned it, and a rank of another node must not pass for rank 0."""
    return place.task() if (rank := place.group_rank()) is None else rank


def _default_settings() -> settings.Settings:
    try:
        return settings.of(config.resolve({}))
    except OptionError:  # A variable is invalid, but the call's own arguments overrode it.
        return settings.of(Options())


def _job_channel() -> str:
    """A channel name that is the same for this job's ranks on this node, and differs between jobs."""
    is_grouped = place.group_rank() is not None
    if "MASTER_PORT" in os.environ and (is_grouped or "RANK" in os.environ):
        return place.channel_name(*map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")))
    has_siblings = is_grouped or multiprocessing.parent_process() is not None
    return place.channel_name(place.job() or (os.getppid() if has_siblings else os.getpid()))


def _has_monitor(name: str) -> bool:
    try:
        channel.send(name, {}, _SEND_SECONDS)
    except OSError as error:
        return isinstance(error, TimeoutError)
    return True


def _host_monitor(name: str, start_exporter: Callable[[NodeMonitor], object]) -> NodeMonitor | None:
    monitor = NodeMonitor()
    start_exporter(monitor)  # This comes first, so that the exporter misses no message.
    try:
        monitor.listen(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            console.warn_once("monitor", f"no metrics on this node: {error}. The job is still protected")
        return None
    return monitor
