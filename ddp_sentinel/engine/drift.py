"""Compares the replicas' weights.

A checksum is taken just before an update, where every loop has its weights at rest, and travels in the next step's
all-reduce. Only if the checksums differ do the ranks say more.
"""

import functools
import pickle
from collections.abc import Callable

from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.comm.store import SideChannel
from ddp_sentinel.config import Options
from ddp_sentinel.core import drift, policy
from ddp_sentinel.core.drift import Cause, Disagreement, Replica
from ddp_sentinel.core.policy import Inspection
from ddp_sentinel.core.records import Fault, Finding
from ddp_sentinel.core.stats import ReducedStats
from ddp_sentinel.guards.replicas import ReplicatedWeights
from ddp_sentinel.node import counters
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.report.background import with_time_limit

HIGHEST, LOWEST = SIGNALS = "checksum", "checksum from the top"
"""The maximum of the second gives the least checksum. Both are 0 on a rank that has taken none."""
_FIRST_STEP = 1
_MOST_SPLITS, _MOST_NAMES, _MOST_TRIES_ON_THE_STORE = 4, 256, 3
_STORE_SECONDS = 5.0


class DriftCheck:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._weights = probe, ReplicatedWeights(probe)
        self._checksum: Tensor | None = None
        self._taken_at = -1
        self._steps = self._tries = 0
        self._has_started = self._is_on_purpose = self._is_reported = False
        self._agreed_at = 0
        self.is_urgent = False
        """There has been an incident, which one replica's own weights may explain."""
        self.seen: Cause | None = None
        """What has happened on this rank, since the replicas last agreed, that would part them."""
        probe.patches.on_undo(functools.partial(counters.current.note_state, "drifting", id(probe), holds=False))

    def _is_wanted(self, options: Options) -> bool:
        return options.drift != "off" and not self._is_on_purpose and self._probe.collectives.size > 1

    def step_starts(self, options: Options) -> None:
        if not self._has_started and self._is_wanted(options):
            self._has_started = True
            with console.best_effort("the check for drift"):
                self._weights.before_training()

    def before_update(self, step: int, options: Options) -> None:
        """It may be called several times in a step, and the last counts."""
        self._steps += step != self._taken_at
        self._taken_at = step
        is_due = (step + 1) % options.drift_every == 0 or self._steps == _FIRST_STEP + 1
        if (is_due or (self.is_urgent and not self._is_reported)) and self._is_wanted(options):
            with console.best_effort("the check for drift"):
                self._checksum = self._weights.checksum()

    def signals(self) -> dict[str, Tensor]:
        own = self._checksum
        return {} if own is None else {HIGHEST: own, LOWEST: self._weights.ceiling - own}

    def look_again(self) -> None:
        """After a rollback. If the replicas still differ, that is news."""
        self._note_drift(is_drifting=False)
        self.is_urgent = True

    def last_agreement(self) -> int | None:
        """While the replicas differ: the last step before whose update they were equal."""
        return self._agreed_at if self._is_reported else None

    def compare(self, stats: ReducedStats, found: str | None) -> Finding | None:
        """For a step whose all-reduce held checksums. Runs collectives if they differ, as they do between shards."""
        self._checksum, self.is_urgent, checksum = None, False, stats.own.signals[HIGHEST]
        if stats.agreed.signals[HIGHEST] + stats.agreed.signals[LOWEST] == self._weights.ceiling:
            self._note_drift(is_drifting=False)
            return None
        if found == policy.STATE:  # Weights that are not finite on one replica have an incident of their own.
            return None
        own = self._replica(checksum) if checksum else None
        everyone = self._probe.collectives.all_gather((own, self._is_reported))
        splits = drift.splits([replica for replica, _ in everyone if replica])
        self._is_on_purpose |= any(split.is_on_purpose() for split in splits)
        if not splits or self._is_on_purpose:
            self._note_drift(is_drifting=False)
            return None
        if any(is_reported for _, is_reported in everyone):
            return None
        fault = self._fault_in(splits, own)
        if not self._probe.collectives.all_reduce_max(bool(fault and fault.parameters))[0]:
            return None  # They have been made equal since, as at the end of a `Join`.
        self._note_drift(is_drifting=True)
        return Finding(policy.DRIFT, Inspection(), stats, faults={policy.DRIFT: fault} if fault else {})

    def _note_drift(self, *, is_drifting: bool) -> None:
        if self._is_reported and not is_drifting:
            self.seen = None
        self._is_reported, self._agreed_at = is_drifting, self._agreed_at if is_drifting else self._taken_at
        counters.current.note_state("drifting", id(self._probe), holds=is_drifting)

    def _replica(self, checksum: float) -> Replica:
        own = Replica(self._probe.collectives.rank, self._weights.part, checksum, seen=self.seen)
        with console.best_effort("the check for drift"):
            own = own._replace(settings=self._weights.settings())
            own = own._replace(gradients=self._weights.gradients() if self._probe.has_users_reduction() else None)
        return own

    def _fault_in(self, splits: list[Disagreement], own: Replica | None) -> Fault | None:
        """Runs collectives: a few ranks send a checksum for each parameter, and the odd ones compare theirs."""
        table: dict[str, int] = {}
        differing: set[str] = set()
        with console.best_effort("the check for drift"):
            table = self._weights.table()
        for split in splits[:_MOST_SPLITS]:
            for witness in split.witnesses:
                sent = pickle.dumps(table) if own and own.rank == witness.rank else b""
                theirs = pickle.loads(self._probe.collectives.broadcast_bytes(sent))
                if own in split.odd:
                    differing |= {name for name in table if theirs.get(name, table[name]) != table[name]}
        with console.best_effort("the check for drift"):
            for split in splits:
                if own is not None and own in split.odd:
                    names = [name for name in table if name in differing]
                    reason, advice = drift.cause(split, own, names, self._probe.unwrapped())
                    return Fault(reason=reason, advice=advice, parameters=names[:_MOST_NAMES])
        return None

    def compare_on_store(self, channel: SideChannel, step: int) -> dict[int, Fault]:
        """For a loop in which no backward reduces. No rank waits: the last to come compares, and gets the faults."""
        checksum, self._checksum = self._checksum, None
        if checksum is None or self._is_reported or self._tries >= _MOST_TRIES_ON_THE_STORE:
            return {}
        self._tries += 1
        collectives, entries = self._probe.collectives, []
        key = f"drift/{channel.scope}/{self._probe.parameter_count()}/{step}"
        send: Callable[[], list[dict[str, float]]] = functools.partial(
            channel.collect, key, collectives.size, rank=collectives.rank, checksum=checksum.item()
        )
        with_time_limit(_STORE_SECONDS, lambda: entries.extend(send()))
        replicas = [Replica(int(entry["rank"]), (), entry["checksum"]) for entry in entries]
        if not (splits := drift.splits(replicas)):
            return {}
        self._tries = _MOST_TRIES_ON_THE_STORE
        self._note_drift(is_drifting=True)
        names = [shard.name for shard in self._probe.shards() if shard.gradient is not None][:_MOST_NAMES]
        fault = Fault(reason=drift.WENT_ROUND.reason, advice=drift.WENT_ROUND.advice, parameters=names)
        return {replica.rank: fault for replica in splits[0].odd}
