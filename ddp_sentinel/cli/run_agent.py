"""torchrun's agent, extended for halts and replaced nodes. All the launcher's private names that we use are here."""

import argparse
import contextlib
import json
import os
import time
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.launcher import api as launcher_api

from ddp_sentinel import console
from ddp_sentinel.cli.run_roster import Roster
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.place import RUN_ID_VARIABLE, new_run_name
from ddp_sentinel.errors import OptionError
from ddp_sentinel.incident import EXIT_HALTED
from ddp_sentinel.node.monitor import NodeMonitor
from ddp_sentinel.node.snapshot import Halt
from ddp_sentinel.report.background import with_time_limit

_RUN_ID_KEY, _HALT_KEY, _INFORMED_KEY = (f"ddp_sentinel/{name}" for name in ("run_id", "halt", "informed"))
_EXPORTER_SECONDS = 5.0
_INFORM_SECONDS = 5.0
_STORE_SECONDS = _INFORM_SECONDS + 1
"""The node that holds the store may be gone, or dead with its connections open."""


def launch(arguments: argparse.Namespace, monitor: NodeMonitor) -> None:
    """Do what torchrun does, and raise what it raises, but OptionError for a flag that it refuses."""
    if share_run_id := not os.environ.get(RUN_ID_VARIABLE):
        os.environ[RUN_ID_VARIABLE] = new_run_name()
    agents: list[LocalElasticAgent] = []

    def make_agent(*args: Any, **kwargs: Any) -> LocalElasticAgent:
        agent = _Agent(*args, **kwargs)
        agent.monitor, agent.share_run_id = monitor, share_run_id
        agents.append(agent)
        return agent

    with Patches() as patches:
        if can_steer_agent():
            patches.replace(launcher_api, "LocalElasticAgent", make_agent)
        else:
            console.say(
                "warning: this torch's launcher is new to ddp-sentinel, so --max-restarts will retry a halt too"
            )
        try:
            record(torchrun.run)(arguments)
        except (ValueError, AssertionError, RuntimeError) as error:
            # torchrun checks its flags as it goes. Subclasses of RuntimeError are network errors.
            if agents or type(error) not in (ValueError, AssertionError, RuntimeError):
                raise
            raise OptionError(f"torchrun refuses its flags: {error}") from None


def can_steer_agent() -> bool:
    methods = ("_rendezvous", "_start_workers", "_monitor_workers")
    return hasattr(launcher_api, "LocalElasticAgent") and all(hasattr(LocalElasticAgent, name) for name in methods)


class _Agent(LocalElasticAgent):
    monitor: NodeMonitor
    share_run_id: bool
    _told: Halt | None = None
    _roster: Roster | None = None

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        super()._rendezvous(worker_group)
        handler: Any = worker_group.spec.rdzv_handler
        # Other backends notice a new node themselves, and nodes that may restart can take one in.
        if handler.get_backend() != "static" or worker_group.spec.max_restarts or _nodes(worker_group) == 1:
            return
        self._roster = Roster(handler.master_addr, handler.master_port, handler.run_id, handler.rank)
        while not self._roster.sign(_shared_store(worker_group)):
            console.say("this node replaces one of a job that has begun: waiting for the other nodes to start again")
            self._roster.await_new_store(handler.timeout.total_seconds())
            handler._store = None  # The handler connects only when it has no store.
            super()._rendezvous(worker_group)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        ranks = [worker.global_rank for worker in worker_group.workers]
        # On the main thread, the guard around the exporter would swallow the exception that torchrun raises on SIGTERM.
        with_time_limit(_EXPORTER_SECONDS, lambda: self.monitor.begin_attempt(ranks))
        if self.share_run_id and (store := _shared_store(worker_group)):
            # The first node's proposal holds, so that a shared disk gets one folder for the run.
            with contextlib.suppress(RuntimeError):
                os.environ[RUN_ID_VARIABLE] = store.compare_set(_RUN_ID_KEY, "", os.environ[RUN_ID_VARIABLE]).decode()
        return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        # This comes first, since a failure makes the call below wait for the other workers to end.
        self._tell_other_nodes(worker_group)
        result = super()._monitor_workers(worker_group)
        if result.state in (WorkerState.FAILED, WorkerState.UNHEALTHY):
            self._tell_other_nodes(worker_group)
            if store := _shared_store(worker_group):
                with_time_limit(_STORE_SECONDS, lambda: self._hear_other_nodes(worker_group, store))
            if self._halted_for_good():
                self._remaining_restarts = 0  # The same data would halt the job again.
            elif self.monitor.halt and self._remaining_restarts:
                console.say("restarting the workers, since this halt may not happen again")
        elif result.state == WorkerState.HEALTHY and self._roster:
            self._roster.check()  # The agent stops its workers on any exception.
        return result

    def _halted_for_good(self) -> bool:
        return self.monitor.halt is not None and self.monitor.halt.exit_code == EXIT_HALTED

    def _tell_other_nodes(self, worker_group: WorkerGroup) -> None:
        """A rank that dies on a NaN tells only its own node. The others would see a broken connection, and retry."""
        halt = self.monitor.halt if self._halted_for_good() else None
        if halt is not self._told and (store := _shared_store(worker_group)):
            self._told = halt  # None takes back a halt that the script has trained past.
            with_time_limit(_STORE_SECONDS, lambda: store.set(_HALT_KEY, json.dumps(halt and vars(halt))))

    def _hear_other_nodes(self, worker_group: WorkerGroup, store: Any) -> None:
        """Read another node's halt from the store. Called only after a failure, so a healthy job never waits for it."""
        if self.monitor.halt is None and store.check([_HALT_KEY]) and (halt := json.loads(store.get(_HALT_KEY))):
            self.monitor.record_remote_halt(Halt(**halt))
        if not self._halted_for_good():
            return
        informed, deadline = store.add(_INFORMED_KEY, 1), time.monotonic() + _INFORM_SECONDS
        # The first node usually hosts the store, so it stays until the other nodes have read the halt.
        while worker_group.group_rank == 0 and informed < _nodes(worker_group) and time.monotonic() < deadline:
            time.sleep(0.05)
            informed = store.add(_INFORMED_KEY, 0)


def _nodes(worker_group: WorkerGroup) -> int:
    return worker_group.group_world_size or 1


def _shared_store(worker_group: WorkerGroup) -> Any:
    return worker_group.store if _nodes(worker_group) > 1 else None
