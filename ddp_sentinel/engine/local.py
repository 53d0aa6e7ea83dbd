"""Incidents that a rank must report with no collective. Ranks with the same news meet on the store."""

import copy
import socket
import time
from collections.abc import Callable
from typing import Any

from ddp_sentinel import console
from ddp_sentinel.comm.store import MERGE_SECONDS, SideChannel, node_name
from ddp_sentinel.config import Options
from ddp_sentinel.core.policy import Decision
from ddp_sentinel.core.records import Fault
from ddp_sentinel.engine.assemble import incident_id
from ddp_sentinel.engine.run_up import RunUpTracker
from ddp_sentinel.incident import Culprit, Incident, culprit_from_dict, plain
from ddp_sentinel.node import sender
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.recording.identity import describe_data
from ddp_sentinel.report import terminal
from ddp_sentinel.report.background import with_time_limit
from ddp_sentinel.report.publisher import Publisher, is_local_rank_zero, new_token, run_name

_STORE_SECONDS = 5.0
Diagnose = Callable[[Incident], None]
"""Replays on this rank alone, and completes the incident."""


class LocalIncidents:
    def __init__(self, probe: Probe, publisher: Publisher, run_up: RunUpTracker) -> None:
        self._probe, self._publisher, self._run_up = probe, publisher, run_up
        self.latest: Incident | None = None
        """The model's latest incident of any kind."""
        self.channel: SideChannel | None = None

    def build(self, step: int, kind: str, decision: Decision, fault: Fault, state: Fault | None = None) -> Incident:
        """An incident with this rank as its culprit. `state` is a fault of the weights that explains `fault`."""
        collectives = self._probe.collectives
        culprit = Culprit(collectives.rank, socket.gethostname(), str(self._probe.device))
        fault.describe(culprit)
        with console.best_effort("naming the samples"):
            culprit.resources = sender.resources()
            if fault.data is not None:
                describe_data(culprit, fault.data)
        if state is not None:
            state._replace(chain=fault.chain, micro_batch=fault.micro_batch).describe(culprit)
            culprit.samples = []
        incident = Incident(step, kind, decision.action, culprits=[culprit], halt_reason=decision.halt_reason)
        incident.id, incident.run, incident.time = incident_id(step, new_token()), run_name(), time.time()
        incident.world_size = collectives.size
        return incident

    def publish(
        self, incident: Incident, options: Options, *, merge: bool = True, diagnose: Diagnose | None = None
    ) -> None:
        """With `merge`, the ranks that report the same step within moments write one incident."""
        earlier, self.latest = self.latest, incident
        self._run_up.annotate(incident)
        with console.best_effort("telling of the incident"):
            self._publish(incident, options, earlier, merge=merge, diagnose=diagnose)

    def _publish(
        self, incident: Incident, options: Options, earlier: Incident | None, *, merge: bool, diagnose: Diagnose | None
    ) -> None:
        if earlier is not None:
            incident.run = earlier.run
            incident.id = earlier.id if merge and earlier.step == incident.step else incident.id
        rank, own = self._probe.collectives.rank, incident.culprits[0]
        entries = self._exchange(incident, "local") if merge else []
        ranks = [entry["culprit"]["rank"] for entry in entries]
        writes = not entries or [e["culprit"]["rank"] for e in entries if e["node"] == node_name()][:1] == [rank]
        if entries:
            incident.id, incident.run = entries[0]["id"], entries[0]["run"]
        if diagnose is not None:
            if writes:
                self._publisher.publish_before_diagnosis(_merged(copy.copy(incident), own, entries), options)
            with console.best_effort("the diagnosis"):
                diagnose(incident)
            entries += self._exchange(incident, "diagnosed") if len(entries) > 1 else []
        _merged(incident, incident.culprits[0], entries)
        self._publisher.publish(incident, options, rank=rank, writes=writes, calls_back=ranks[:1] in ([], [rank]))
        if not writes:
            time.sleep(MERGE_SECONDS)  # The first rank to exit gets the writer killed.

    def _exchange(self, incident: Incident, topic: str) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        if (channel := self.channel) is not None:
            own = {"id": incident.id, "run": incident.run, "node": node_name(), "culprit": plain(incident.culprits[0])}
            key = f"{topic}/{incident.kind}/{incident.step}"
            with_time_limit(_STORE_SECONDS, lambda: entries.extend(channel.exchange(key, **own)))
        return entries

    def announce_end(self, incident: Incident) -> None:
        """Tell the other ranks that this one is about to end, so that they stop waiting for it."""
        if (channel := self.channel) is not None:
            with_time_limit(_STORE_SECONDS, lambda: channel.put("ended", incident=incident.to_dict(), node=node_name()))

    def follow_end(self, options: Options) -> Incident | None:
        """If another rank has ended the job, publish its incident on this node too. Reads the store."""
        if self.channel is None or (news := self.channel.get("ended")) is None:
            return None
        incident = Incident.from_dict(news["incident"])
        if self.latest is None or self.latest.action != "halted":
            writes = news["node"] != node_name() and is_local_rank_zero()
            self._publisher.publish(
                incident, options, rank=self._probe.collectives.rank, writes=writes, calls_back=False
            )
        self.latest = incident
        return incident


def _merged(incident: Incident, own: Culprit, entries: list[dict[str, Any]]) -> Incident:
    others = [*incident.culprits, *(culprit_from_dict(entry["culprit"]) for entry in entries)]
    culprits = {culprit.rank: culprit for culprit in (*others, own)}
    incident.culprits = [culprits[rank] for rank in sorted(culprits)]
    incident.summary = terminal.summary(incident)
    return incident
