"""Tells of an incident: on disk, on the terminal, in the metrics and to the user's callback."""

import copy
import dataclasses
import functools
import os
import pkgutil
import re
import shutil
from pathlib import Path

from ddp_sentinel import console
from ddp_sentinel.comm import store
from ddp_sentinel.compat import place
from ddp_sentinel.config import Options
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import counters as metrics
from ddp_sentinel.node import sender
from ddp_sentinel.report import proof, recurrence, storage, terminal, wording
from ddp_sentinel.report.background import Worker, with_time_limit

FULL_BLOCKS, _MOST_FAULTS = 10, 256
_QUICK_DISK_SECONDS = 0.25
_HALT_DISK_SECONDS = 20.0
_HALT_CALLBACK_SECONDS = 10.0
_STORE_SECONDS = 10.0
_disk, _callbacks = Worker("writing incidents"), Worker("on_incident")


def new_token() -> str:
    return os.urandom(3).hex()  # not `random`, whose stream is the job's


@functools.cache
def _own_run_name() -> str:
    chosen = os.environ.get(place.RUN_ID_VARIABLE) or os.environ.get(place.PROPOSAL_VARIABLE, "")
    return re.sub(r"[^\w.-]", "_", chosen).strip(".")[:100] or place.new_run_name()


def run_name() -> str:
    return _run.name or _own_run_name()


def is_local_rank_zero() -> bool:
    """This rank prints the warnings that every rank knows."""
    return not place.local_rank() and _run.leads_node


def agree_on_run() -> None:
    """Settle on the store what no variable tells: the run's name, and the rank that speaks for its node."""
    if _run.has_agreed or (rank := place.group_rank()) is None:
        return
    _run.has_agreed = True

    def agree() -> None:
        if not os.environ.get(place.RUN_ID_VARIABLE) and not _run.published:
            _run.name = store.first_to_set("run", _own_run_name())
        # The processes of `mp.spawn` have no such variable, or all have that of the Slurm task that started them.
        if "LOCAL_RANK" not in os.environ and not place.local_rank():
            _run.leads_node = store.first_to_set(f"node/{store.node_name()}", str(rank)) == str(rank)

    with_time_limit(_STORE_SECONDS, agree)


@dataclasses.dataclass
class _RunTotals:
    """The limits are those of a run, whatever its number of models."""

    published: int = 0
    capsule_bytes: int = 0
    faults: int = 0
    """Those that were published, each counted once however often it came."""
    has_agreed: bool = False
    name: str = ""
    leads_node: bool = True


_run = _RunTotals()


class Publisher:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, int]] = {}
        """The first step and the count of each fault of this model."""
        self._is_repeating = False

    def _count_repeat(self, incident: Incident) -> tuple[int, int]:
        key = recurrence.fault_key(incident) or ""
        first, times = self._seen.get(key, (incident.step, 0))
        if key and (times or len(self._seen) < _MOST_FAULTS):
            self._seen[key] = first, times + 1
        self._is_repeating = times > 0
        return first, times + 1

    def capsule_room(self, incident: Incident, options: Options) -> float:
        return options.max_capsule_gib * 2**30 - _run.capsule_bytes if self._will_write(incident, options) else 0

    def _will_write(self, incident: Incident, options: Options) -> bool:
        return _run.published < options.max_incidents or incident.action == "halted"

    def publish(
        self,
        incident: Incident,
        options: Options,
        *,
        rank: int,
        writes: bool,
        calls_back: bool,
        capsule: Path | None = None,
        capsule_bytes: int = 0,
    ) -> None:
        """`writes` is true on one rank of each node, and `calls_back` on one rank of the job."""
        kept, halted = self._will_write(incident, options), incident.action == "halted"
        first, times = self._count_repeat(incident)
        _run.published += 1
        _run.faults += times == 1
        _run.capsule_bytes += capsule_bytes
        _count(incident, rank)
        disk_keeps_up = _disk.is_idle()
        if capsule is not None and kept:
            _disk.submit(functools.partial(storage.move_capsule, capsule, options.out_dir, incident), urgent=halted)
        elif capsule is not None:
            shutil.rmtree(capsule.parent, ignore_errors=True)
        if writes and kept:
            _disk.submit(functools.partial(storage.write_incident, options.out_dir, incident), urgent=halted)
        if calls_back and options.on_incident is not None:
            _callbacks.submit(functools.partial(_call_back, options, incident), urgent=halted)
        if writes:
            with console.best_effort("printing the incident"):
                self._print(incident, options, kept, first, times)
        if halted:
            _disk.wait(_HALT_DISK_SECONDS)
            sender.announce_halt(incident)
            _callbacks.wait(_HALT_CALLBACK_SECONDS)
        else:
            sender.flush()
            if disk_keeps_up:  # so that a job which is killed a moment later leaves the file
                _disk.wait(_QUICK_DISK_SECONDS)

    def publish_before_diagnosis(self, incident: Incident, options: Options) -> None:
        """One line and the file, which `publish` then replaces. Nothing is counted or quarantined yet."""
        if (_run.faults < FULL_BLOCKS and not self._is_repeating) or incident.action == "halted":
            console.say(f"diagnosing {wording.step(incident)}: {_first_facts(incident)}")
        if self._will_write(incident, options) and _disk.is_idle():
            _disk.submit(functools.partial(storage.write_incident, options.out_dir, incident, is_final=False))
            _disk.wait(_QUICK_DISK_SECONDS)

    def _print(self, incident: Incident, options: Options, kept: bool, first: int, times: int) -> None:
        seen = f"{times:,} times since step {first}" if times > 1 else ""
        if (_run.faults <= FULL_BLOCKS and not seen) or incident.action == "halted":
            folder = storage.folder_of(options.out_dir, incident) if kept else None
            console.write(terminal.block(incident, folder, seen=seen))
        elif seen:
            if times.bit_count() == 1 and _run.faults <= FULL_BLOCKS:
                console.say(f"{incident.summary}: the same fault, {seen}")
        elif _run.faults == FULL_BLOCKS + 1 or _run.faults.bit_count() == 1:
            console.say(f"{incident.summary} (incident {_run.published}; from here on only some are printed)")
        if not kept:
            console.warn_once(
                "max_incidents", f"{options.max_incidents} incidents are written; later ones are only counted"
            )

    def flush(self) -> None:
        _disk.wait(_HALT_DISK_SECONDS)
        _callbacks.wait(_HALT_CALLBACK_SECONDS)


def _first_facts(incident: Incident) -> str:
    ranks = [culprit.rank for culprit in incident.culprits]
    indices = [
        sample.index for culprit in incident.culprits[:1] for sample in culprit.batch if sample.index is not None
    ]
    where = f" on {wording.ranks(ranks)}" if ranks else ""
    batch = f", in the batch of sample{'s' * (len(indices) > 1)} {console.some(indices, 8)}" if indices else ""
    return f"{incident.kind.replace('non_', 'non-').replace('_', ' ')}{where}{batch}"


def _count(incident: Incident, rank: int) -> None:
    counts = metrics.current
    counts.incidents[incident.kind] += 1
    counts.last_incident_time = incident.time
    proof.count_cause(incident)
    for culprit in incident.culprits:
        if culprit.rank == rank:
            counts.blamed[incident.kind] += 1
            counts.verdicts[culprit.verdict] += incident.kind != "drift"


def _call_back(options: Options, incident: Incident) -> None:
    callback = options.on_incident
    (pkgutil.resolve_name(callback) if isinstance(callback, str) else callback)(copy.deepcopy(incident))  # type: ignore[misc]
