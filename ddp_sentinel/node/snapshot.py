"""What one rank tells its node: a copy of its metrics, as plain JSON data."""

import multiprocessing.util
import os
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from ddp_sentinel import console
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import counters

EXIT_UNPROTECTED = 78
STRICT_KIND = "unprotected"
"""The kind of the incident with which `strict` announces its halt. No such incident is written or counted."""
_MAX_SUMMARY = 4096
_loaded = time.time()


@dataclass(frozen=True)
class Halt:
    summary: str
    exit_code: int
    culprits: list[int] = field(default_factory=list)
    at_exit: bool = False
    """The script had already ended, as by sys.exit on a NaN, so an exit code of 0 does not mean that it recovered."""
    strict: bool = False
    """`strict` made it. It is passed on like any halt that no restart cures, and then becomes EXIT_UNPROTECTED."""


@dataclass(frozen=True)
class Snapshot:
    rank: int
    process: int
    counters: dict[str, float]
    """Totals since the process began. A labelled counter is keyed like "blamed:spike"."""
    gauges: dict[str, float]
    """A gauge that has not been measured is absent."""
    last_incident_time: float = 0.0
    halt: Halt | None = None
    final: bool = False
    """The process is ending, so a missing heartbeat from now on is no hang."""
    models: int = 0
    causes: dict[str, int] = field(default_factory=dict)

    @property
    def is_watched(self) -> bool:
        return bool(self.models or self.counters.get("steps"))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Snapshot":
        return cls(**{**data, "halt": data["halt"] and Halt(**data["halt"])})


_announced: tuple[Halt, int] | None = None


def note_halt(incident: Incident) -> None:
    """Have every snapshot repeat this halt, unless the script catches it and trains on."""
    global _announced
    culprits = [culprit.rank for culprit in incident.culprits]
    is_exiting = not threading.main_thread().is_alive() or multiprocessing.util.is_exiting()
    at_exit, strict = is_exiting and _standing_halt() is None, incident.kind == STRICT_KIND
    halt = Halt(incident.summary[:_MAX_SUMMARY], incident.exit_code, culprits, at_exit, strict)
    _announced = halt, counters.current.steps


def strict_summary(reason: str) -> str:
    return f"strict ends the job: {reason}"


def _standing_halt() -> Halt | None:
    if _announced is None:
        return None
    halt, steps = _announced
    # The halted step itself may be counted after the announcement.
    return halt if halt.strict or counters.current.steps <= steps + 1 else None


def take(final: bool = False) -> Snapshot:
    """Copy this process's metrics. Safe on any thread: it takes no lock and touches no tensor."""
    metrics = counters.current
    # A heartbeat of 0 would read as decades of silence while the first batch loads.
    measured = {
        "errors": console.error_count,
        "unprotected": console.unprotected_count,
        "heartbeat_timestamp_seconds": metrics.heartbeat_time or _loaded,
    }
    values: dict[str, Any] = vars(metrics) | rank_resources() | measured
    counts = {name: float(values[name]) for name in counters.COUNTERS if name in values}
    for name in ("incidents", "verdicts", "blamed"):
        counts.update({f"{name}:{label}": count for label, count in values[name].copy().items()})
    gauges = {name: float(values[name]) for name in counters.GAUGES if values.get(name) is not None}
    latest, halt, causes = metrics.last_incident_time, _standing_halt(), metrics.causes.copy()
    return Snapshot(own_rank(), os.getpid(), counts, gauges, latest, halt, final, metrics.models, causes)


def own_rank() -> int:
    # Workers that form no process group are all rank 0 to torch, but not to the launcher.
    launched_as = os.environ.get("RANK", "")
    return counters.current.rank or (int(launched_as) if launched_as.isdecimal() else 0)


def rank_resources() -> dict[str, float]:
    """This process's memory and CPU time. Empty if the system does not report them."""
    try:
        process = psutil.Process()
        times = process.cpu_times()
        return {"rank_memory_bytes": float(process.memory_info().rss), "rank_cpu_seconds": times.user + times.system}
    except (psutil.Error, OSError):
        return {}


def host_resources() -> dict[str, float]:
    try:
        memory = psutil.virtual_memory()
    except (psutil.Error, OSError):
        return {}
    return {"host_available_memory_bytes": float(memory.available), "host_total_memory_bytes": float(memory.total)}


def host_name() -> str:
    return console.printable(socket.gethostname())
