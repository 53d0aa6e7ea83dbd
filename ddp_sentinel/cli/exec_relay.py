"""Stands between the ranks and the monitor of `exec`, which neither starts them nor sees their exit codes."""

import os
import secrets
import threading
import time
from dataclasses import asdict

import psutil

from ddp_sentinel import config, console
from ddp_sentinel.compat import place
from ddp_sentinel.node import channel, mailbox
from ddp_sentinel.node.monitor import NodeMonitor
from ddp_sentinel.node.snapshot import Halt, Snapshot

_SEND_SECONDS = 5.0


class Relay:
    """It also serves the other `exec`s of the node, when a launcher such as `srun` starts one for each task."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(10)
        self.variables = {
            channel.LAUNCHER_VARIABLE: self._name,
            mailbox.VARIABLE: mailbox.folder_for(config.resolve({}).out_dir, self._name),
            place.PROPOSAL_VARIABLE: os.environ.get(place.PROPOSAL_VARIABLE) or place.new_run_name(),
        }
        self._is_open = threading.Event()
        self._tasks = {place.task(): os.getpid()}
        self._ranks: dict[int, int] = {}
        """By process, for those of this attempt."""
        self._successor: int | None = None
        """A process that began after all the earlier ones had ended."""
        self._halted: set[int] = set()
        """The processes that have halted, and have not been seen to train on or to end well."""

    def open(self, monitor: NodeMonitor) -> None:
        """Call this once the monitor listens."""
        self._monitor, self._monitors_channel = monitor, os.environ[channel.LAUNCHER_VARIABLE]
        try:
            channel.ChannelServer(self._name, self._hear_rank)
        except OSError as error:
            console.warn_once("relay", f"the ranks cannot reach exec: {error}. They are still protected")
        self._is_open.set()

    def hear_task(self, message: channel.Message) -> channel.Message:
        self._is_open.wait(_SEND_SECONDS)
        if "code" in message:
            halt = self.halt_behind(message["code"])
            return {"halt": halt and asdict(halt)}
        # Two commands of one batch script both take themselves for task 0, and are two jobs.
        is_new = self._tasks.setdefault(message["task"], message["process"]) == message["process"]
        return {"variables": self.variables if is_new else None}

    def await_other_tasks(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(map(_is_running, set(self._tasks.values()) - {os.getpid()})):
            time.sleep(0.05)

    def read_mailbox(self) -> None:
        with console.best_effort("reading the other nodes' reports"):
            for letter in mailbox.collect(self.variables[mailbox.VARIABLE]):
                self._monitor.record(taken := Snapshot.from_dict(letter["snapshot"]))
                self._note_halt(taken, letter)
                self._monitor.notify(lambda subscriber: subscriber.refresh())

    def halt_behind(self, code: int) -> Halt | None:
        """A halt explains any failure. It also stands against a 0, unless the script itself got over it."""
        halt = self._monitor.halt
        return halt if halt and (code or halt.at_exit or halt.strict or self._halted) else None

    def _hear_rank(self, message: channel.Message) -> channel.Message:
        if "snapshot" in message:
            self._note_restart(taken := Snapshot.from_dict(message["snapshot"]))
            self._note_halt(taken, message)
        return channel.send(self._monitors_channel, message, _SEND_SECONDS)

    def _note_halt(self, taken: Snapshot, message: channel.Message) -> None:
        is_over = taken.halt is None or message.get("ends_well")
        (self._halted.discard if is_over else self._halted.add)(taken.process)

    def _note_restart(self, taken: Snapshot) -> None:
        """Once the launcher in between has started the ranks again, an earlier halt no longer decides the code."""
        if self._monitor.halt and taken.process not in self._ranks and not any(map(_is_running, self._ranks)):
            self._successor = taken.process
        self._ranks[taken.process] = taken.rank
        if taken.process == self._successor and taken.is_watched:
            self._monitor.begin_attempt(sorted(set(self._ranks.values())))
            self._ranks = {process: rank for process, rank in self._ranks.items() if _is_running(process)}
            self._successor, self._halted = None, set()


def _is_running(process: int) -> bool:
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
