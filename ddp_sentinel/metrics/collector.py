"""A node's metrics, added up from its ranks' snapshots across elastic restarts, as prometheus_client families."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ddp_sentinel.incident import KINDS, VERDICTS
from ddp_sentinel.node import counters, snapshot
from ddp_sentinel.node.snapshot import Halt, Snapshot

PREFIX = "ddp_sentinel_"
_Kind = type[CounterMetricFamily | GaugeMetricFamily]
_Values = dict[tuple[str, ...], float]
_HEARTBEAT = "heartbeat_timestamp_seconds"
"""A rank has this gauge only while it runs, so that no alert takes a rank that has exited for hung."""


@dataclass
class RankTotals:
    counters: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    gauges: dict[str, float] = field(default_factory=dict)
    incidents: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By kind, in this attempt alone."""


class NodeTotals:
    """An attempt is one start of the node's workers. Not thread-safe: the caller holds a lock."""

    def __init__(self) -> None:
        self.ranks: dict[int, RankTotals] = {}
        self.verdicts: defaultdict[str, float] = defaultdict(float)
        self.last_incident_time = 0.0
        self.halt: Halt | None = None
        """The halt that the gauges show. It outlasts its attempt, until `forget_halt`."""
        self.halt_blamed: set[int] = set()
        self.resumed = False
        """Whether the job has taken steps since `halt`, after a restart or without one."""
        self.watched = False
        """It outlasts its attempt, so that a restart does not look like a job with nothing watched."""
        self._stepped = False
        self._earlier_incidents: dict[str, float] = {}
        self._last_counters: dict[int, dict[str, float]] = {}

    def begin_attempt(self, ranks: Iterable[int]) -> None:
        """Start these ranks' series before their first step, so that an incident in it shows as an increase."""
        for kind in {kind for totals in self.ranks.values() for kind in totals.incidents}:
            self._earlier_incidents[kind] = self.incidents(kind)
        # A rendezvous may move ranks between nodes. Those that left are dropped, which bounds the series.
        earlier = {rank: totals.counters for rank, totals in self.ranks.items()}
        self.ranks = {rank: RankTotals(earlier.get(rank, defaultdict(float))) for rank in ranks}
        self.resumed = self._stepped = False
        self._last_counters.clear()

    def record(self, taken: Snapshot) -> None:
        totals = self.ranks.setdefault(taken.rank, RankTotals())
        before = self._last_counters.get(taken.process, {})
        self._last_counters[taken.process] = taken.counters
        for key, value in taken.counters.items():
            increase = max(0.0, value - before.get(key, 0.0))
            name, _, label = key.partition(":")
            if name == "incidents":
                totals.incidents[label] += increase
            elif name == "verdicts":
                self.verdicts[label] += increase
            else:
                totals.counters[key] += increase
        totals.gauges = dict(taken.gauges)
        if taken.final:
            totals.gauges.pop(_HEARTBEAT, None)
        self.watched |= taken.is_watched
        self._stepped |= taken.counters.get("steps", 0) > 0
        self.last_incident_time = max(self.last_incident_time, taken.last_incident_time)

    def show_halt(self, halt: Halt | None, culprits: Collection[int]) -> None:
        """Copy the current attempt's halt, or its absence, to the gauges. Only this node's culprits get a series."""
        if halt:
            self.halt, self.halt_blamed = halt, self.ranks.keys() & culprits
        self.resumed = halt is None and self.halt is not None and self._stepped

    def incidents(self, kind: str) -> float:
        """Every rank counts each incident, so the node's count is the highest of theirs."""
        latest = max((totals.incidents.get(kind, 0.0) for totals in self.ranks.values()), default=0.0)
        return self._earlier_incidents.get(kind, 0.0) + latest

    def all_exited(self) -> bool:
        return not any(_HEARTBEAT in totals.gauges for totals in self.ranks.values())

    def forget_halt(self) -> None:
        self.halt, self.halt_blamed, self.resumed = None, set(), False

    def end(self) -> None:
        """Drop the values that would raise false alerts if they stayed in a Pushgateway or a textfile."""
        for totals in self.ranks.values():
            totals.gauges.pop(_HEARTBEAT, None)
        if self.resumed:
            self.forget_halt()


class MetricsCollector(Collector):
    """This rank's sentinel metrics, for a prometheus_client registry of your own.

    It takes no arguments, needs no port and starts no thread. Collecting reads plain numbers that the last step left,
    so it is safe on any thread and never waits for a device. It shows only the rank of its own process; the endpoint
    of `metrics_port` shows the whole node. docs/metrics.md lists the series.

    Example:
        >>> prometheus_client.REGISTRY.register(ddp_sentinel.MetricsCollector())
    """

    def collect(self) -> Iterator[Metric]:
        """The current values. A gauge that has not been measured is absent."""
        node, taken = NodeTotals(), snapshot.take()
        node.record(taken)
        if taken.halt:
            node.show_halt(taken.halt, taken.halt.culprits)
        return iter(families(node))

    def describe(self) -> Iterator[Metric]:
        """Every name, measured yet or not, so that a registry can refuse a clash."""
        return _all_families(NodeTotals())


def families(node: NodeTotals) -> list[Metric]:
    return [family for family in _all_families(node) if family.samples]


def _all_families(node: NodeTotals) -> Iterator[Metric]:
    ranks = [(str(rank), totals) for rank, totals in sorted(node.ranks.items())]
    for name, meaning in counters.COUNTERS.items():
        yield _counter(name, meaning, ["rank"], {(rank,): totals.counters.get(name, 0) for rank, totals in ranks})
    for name, meaning in counters.GAUGES.items():
        values: _Values = {(rank,): totals.gauges[name] for rank, totals in ranks if name in totals.gauges}
        if name == "gradient_norm":
            # NaN would hide the guilty rank from `>` and max().
            values = {labels: math.inf if math.isnan(norm) else norm for labels, norm in values.items()}
        yield _gauge(name, meaning, ["rank"], values)

    incidents: _Values = {(kind,): node.incidents(kind) for kind in KINDS}
    yield _counter("incidents", "Incidents of the job. Every node counts each one.", ["kind"], incidents)
    blamed: _Values = {(rank, k): totals.counters.get(f"blamed:{k}", 0) for rank, totals in ranks for k in KINDS}
    yield _counter("blamed", "Incidents that began on this rank.", ["rank", "kind"], blamed)
    verdicts: _Values = {(verdict,): node.verdicts.get(verdict, 0) for verdict in VERDICTS}
    yield _counter("verdicts", "Verdicts on this node's culprits.", ["verdict"], verdicts)
    latest: _Values = {(): node.last_incident_time}
    yield _gauge("last_incident_timestamp_seconds", "When the latest incident happened; 0 before any.", [], latest)
    yield _gauge("watched", "1 once a backward pass has reached a watched model on this node.", [], {(): node.watched})
    yield _gauge("halted", "1 once the sentinel has halted the job.", [], {(): node.halt is not None})
    guilty: _Values = {(str(r),): r in node.halt_blamed for r in sorted(node.ranks.keys() | node.halt_blamed)}
    yield _gauge("halt_blamed", "1 for a culprit of the incident that halted the job.", ["rank"], guilty)

    host = snapshot.host_name()
    yield _gauge("rank_info", "The host of each rank.", ["rank", "host"], {(r, host): 1 for (r,) in guilty})
    available = snapshot.host_resources().get("host_available_memory_bytes")
    memory: _Values = {} if available is None else {(): available}
    yield _gauge("host_available_memory_bytes", "Memory that the host can give without swapping.", [], memory)


def _family(kind: _Kind, name: str, meaning: str, labels: list[str], values: _Values) -> Metric:
    family = kind(PREFIX + name, meaning, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, float(value))
    return family


_counter, _gauge = partial(_family, CounterMetricFamily), partial(_family, GaugeMetricFamily)
