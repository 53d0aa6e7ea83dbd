"""What follows a loss of protection: it reaches the metrics, and under `strict` it ends the job on every rank."""

import contextlib
import os
import sys
import threading
from typing import NoReturn

from ddp_sentinel import config, console
from ddp_sentinel.actions import halt
from ddp_sentinel.comm.collectives import global_rank
from ddp_sentinel.comm.farewell import Farewell
from ddp_sentinel.errors import OptionError, ProtectionLost
from ddp_sentinel.incident import Incident
from ddp_sentinel.metrics.loading import start_exporter
from ddp_sentinel.node import closing, counters, sender, snapshot
from ddp_sentinel.report.background import with_time_limit
from ddp_sentinel.report.publisher import Publisher, is_local_rank_zero

_POLL_SECONDS = 1.0
_FAREWELL_SECONDS = 5.0
_DISK_SECONDS = 5.0
_ENDING_SECONDS = 60.0
_VARIABLE = config.ENV_PREFIX + "STRICT"

_chosen: bool | None = None
"""What the watched models' options say. Until there is one, the variable decides."""
_follower: threading.Thread | None = None
_ending = threading.Lock()


def choose(strict: bool) -> None:
    """Take the option from the watched models."""
    global _chosen
    _chosen = strict
    if strict:
        _arm()


def expect_training() -> None:
    """For `enable`: an exit with nothing watched is a fault from now on, and the variables may have changed."""
    global _chosen
    _chosen = None
    _arm()


def wait_if_ending() -> None:
    """A peer that leaves first breaks this rank's collective. That error must not become the rank's last words."""
    if _ending.acquire(timeout=_ENDING_SECONDS):
        _ending.release()


def _arm() -> None:
    global _follower
    closing.current().expect_training(_nothing_was_watched)
    if _is_on() and not (_follower and _follower.is_alive()):
        stopped = threading.Event()
        thread = _follower = threading.Thread(target=_follow, args=[stopped], name="ddp-sentinel-strict", daemon=True)

        def stop() -> None:
            stopped.set()
            thread.join(_POLL_SECONDS)  # A thread that comes back from the store to a dying interpreter aborts it.

        thread.start()
        closing.at_exit(stop, priority=0)


def on_lost_protection(message: str) -> None:
    """Under `strict` this does not return. It may be called on any thread, and on one rank only."""
    if _chosen is None and console.unprotected_count == 1:  # No `wrap` has started this rank's metrics.
        counters.current.rank = global_rank()
        with contextlib.suppress(OptionError):
            sender.start(config.resolve({}), start_exporter)
    if _is_on():
        reason = f"rank {snapshot.own_rank()} lost protection: {message}"
        if _is_interactive():  # The job is the statement or the cell, and the session goes on.
            raise ProtectionLost(snapshot.strict_summary(reason))
        if Farewell.is_needed():
            with_time_limit(_FAREWELL_SECONDS, lambda: Farewell().tell(reason))
        _leave(reason)


def _is_on() -> bool:
    if _chosen is not None:
        return _chosen
    try:  # Another variable's wrong value may be the very reason why nothing is watched.
        return config.resolve({}, {_VARIABLE: os.environ.get(_VARIABLE, "")}).strict
    except OptionError:
        return False


def _nothing_was_watched() -> None:
    if _is_on() and not _is_interactive():
        _leave(closing.NOTHING_WATCHED, waits=False)
    elif snapshot.own_rank() == 0:
        console.say(f"warning: {closing.NOTHING_WATCHED}")


def _is_interactive() -> bool:
    return (hasattr(sys, "ps1") or bool(sys.flags.inspect)) and not Farewell.is_needed()


def _leave(reason: str, *, says: bool = True, waits: bool = True) -> NoReturn:
    """No exception would do: the hooks that lose protection swallow them, and so may the script."""
    try:
        _ending.acquire(timeout=_ENDING_SECONDS)  # A second thread waits here for the first to end the process.
        summary = snapshot.strict_summary(reason)
        if says:
            console.say(summary)
        sender.announce_halt(Incident(counters.current.steps, snapshot.STRICT_KIND, "halted", summary))
        with_time_limit(_DISK_SECONDS, Publisher().flush)
        closing.current().summarise(failing=True)
        if waits and Farewell.is_needed():
            with_time_limit(_FAREWELL_SECONDS, lambda: Farewell().wait_for_all(_FAREWELL_SECONDS))
    finally:
        halt.exit_with(snapshot.EXIT_UNPROTECTED)


def _follow(stopped: threading.Event) -> None:
    """Reads the store only while training stands still, as it does once another rank has left."""
    seen = None
    with contextlib.suppress(RuntimeError, ValueError, OSError):  # An error of the store means that the job is ending.
        while not stopped.wait(_POLL_SECONDS):
            before, seen = seen, counters.current.heartbeat_time
            if seen == before and Farewell.is_needed() and (news := Farewell().news()):
                reason, is_from_another_node = news
                _leave(reason, says=is_from_another_node and is_local_rank_zero())
