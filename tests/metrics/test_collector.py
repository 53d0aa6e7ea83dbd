"""Names, values and their sums over ranks and restarts, with no process and no socket."""

import math
import subprocess
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest

import ddp_sentinel
from ddp_sentinel import console
from ddp_sentinel.incident import Culprit, Incident
from ddp_sentinel.metrics import collector
from ddp_sentinel.metrics.collector import NodeTotals
from ddp_sentinel.node import counters, sender, snapshot
from ddp_sentinel.node.monitor import NodeMonitor
from ddp_sentinel.node.snapshot import Halt, Snapshot
from tests.support.pages import Page
from tests.support.servers import require

pytestmark = pytest.mark.servers

NAMES = """
    steps_total skipped_steps_total incidents_total blamed_total verdicts_total last_incident_timestamp_seconds halted
    gradient_norm loss loss_scale scaler_overflows_total scaler_backoffs_total scaler_growths_total steps_since_update
    overflow_headroom_bits gradient_underflow_ratio update_rounded_away_ratio non_finite_evaluations_total
    heartbeat_timestamp_seconds own_seconds_total errors_total rank_memory_bytes rank_cpu_seconds_total
    unprotected_total diverging watched drifting stalled spikes_total dropped_steps_total dropped_micro_batches_total
    rollbacks_total rollback_copy_step rollback_copy_bytes
    host_available_memory_bytes rank_info halt_blamed
"""
MEASURED_LATER = (
    "loss",
    "gradient_norm",
    "overflow_headroom_bits",
    "gradient_underflow_ratio",
    "rollback_copy_step",
    "rollback_copy_bytes",
)


@pytest.fixture
def metrics(monkeypatch):
    monkeypatch.setattr(counters, "current", counters.RankMetrics(rank=3))
    monkeypatch.setattr(snapshot, "_announced", None)
    monkeypatch.setattr(console, "error_count", 0)
    return counters.current


def measure_everything(metrics):
    for name in (*MEASURED_LATER, "update_rounded_away_ratio"):
        setattr(metrics, name, 0.5)


def own_page():
    registry = CollectorRegistry()
    registry.register(ddp_sentinel.MetricsCollector())
    return Page(generate_latest(registry).decode())


def page_of(totals):
    class Node:
        def collect(self):
            return collector.families(totals)

    return Page(generate_latest(Node()).decode())


def lint(text):
    command = [require("promtool"), "check", "metrics"]
    check = subprocess.run(command, input=text, text=True, capture_output=True, timeout=60)
    assert bool(check.returncode) == bool(check.stderr)
    return check.stderr.splitlines()


def report(rank, process=None, final=False, **counters):
    counters = {key.replace("__", ":"): value for key, value in counters.items()}
    return Snapshot(rank, process or rank, counters, {"heartbeat_timestamp_seconds": 9}, final=final)


def test_the_names_are_those_that_dashboards_use(metrics):
    measure_everything(metrics)
    assert {sample.name for sample in own_page().samples} == {f"ddp_sentinel_{name}" for name in NAMES.split()}


def test_the_manual_has_every_series_and_their_number(metrics):
    measure_everything(metrics)
    manual, samples = (Path(__file__).parents[2] / "docs/metrics.md").read_text(), own_page().samples
    assert [name for name in NAMES.split() if f"`{name}`" not in manual] == []
    of_rank = sum("rank" in sample.labels for sample in samples)
    assert f"at most {of_rank} series for each of its ranks and {len(samples) - of_rank} of its own" in manual


def test_promtool_accepts_the_page_even_with_a_hostile_host_name(metrics, monkeypatch):
    measure_everything(metrics)
    metrics.loss = math.nan
    monkeypatch.setattr("socket.gethostname", lambda: 'a"} 1\nup{b="\udcff')
    page = own_page()
    assert lint(page.text) == ['ddp_sentinel_overflow_headroom_bits use base unit "bytes" instead of "bits"']
    # That name is public, and its bits are doublings, not a size. Without it promtool has nothing to say.
    assert lint("".join(line for line in page.text.splitlines(True) if "headroom_bits" not in line)) == []
    assert page.by("rank_info", "host") == {'a"} 1\\nup{b="\\udcff': 1}


def test_counters_start_at_zero_and_unmeasured_gauges_are_absent(metrics):
    page = own_page()
    counters = [s for s in page.samples if s.name.endswith("_total") and "cpu" not in s.name]
    assert len(counters) > 20 and not any(sample.value for sample in counters)
    assert [page.value(name) for name in MEASURED_LATER] == [None] * len(MEASURED_LATER)
    assert page.value("halted") == page.value("halt_blamed", rank=3) == page.value("watched") == 0
    assert page.value("heartbeat_timestamp_seconds") > 1e9
    assert page.value("rank_memory_bytes") > 1e6 and page.value("host_available_memory_bytes") > 1e6


def test_a_users_registry_follows_the_metrics_and_the_halt(metrics):
    metrics.steps, metrics.gradient_norm, metrics.blamed["spike"], console.error_count = 7, math.nan, 2, 4
    sender.announce_halt(Incident(6, "spike", "halted", "too big", [Culprit(3), Culprit(9)]))
    page = own_page()
    assert page.by("steps_total", "rank") == {"3": 7}
    assert page.value("blamed_total", rank=3, kind="spike") == 2
    assert page.value("errors_total") == 4
    assert page.value("gradient_norm") == math.inf
    assert page.value("halted") == 1 and page.by("halt_blamed", "rank") == {"3": 1}


def test_a_halt_that_the_script_trains_past_no_longer_decides_the_exit_code(metrics):
    monitor, totals = NodeMonitor(), NodeTotals()
    sender.announce_halt(Incident(0, "spike", "halted"))
    for metrics.steps, stands in ((0, True), (1, True), (2, False)):
        monitor.record(taken := snapshot.take())
        totals.record(taken)
        totals.show_halt(monitor.halt, monitor.culprits)
        assert (monitor.halt is not None, totals.resumed) == (stands, not stands)


def test_a_registry_refuses_a_clash_with_a_gauge_that_is_not_measured_yet(metrics):
    registry = CollectorRegistry()
    registry.register(ddp_sentinel.MetricsCollector())
    with pytest.raises(ValueError, match="ddp_sentinel_loss"):
        Gauge("ddp_sentinel_loss", "mine", registry=registry)


def test_resources_for_incidents():
    usage = sender.resources()
    assert 1e6 < usage["rank_memory_bytes"] < usage["host_total_memory_bytes"]
    assert usage["rank_cpu_seconds"] > 0 and usage["host_available_memory_bytes"] > 0


def test_incidents_count_once_a_node_and_verdicts_once_a_culprit():
    totals = NodeTotals()
    for rank, seen in ((0, 2), (1, 3), (1, 3)):
        totals.record(report(rank, incidents__spike=seen, verdicts__data=1))
    page = page_of(totals)
    assert page.value("incidents_total", kind="spike") == 3
    assert page.value("verdicts_total", verdict="data") == 2


def test_counters_go_on_across_a_restart_that_moves_ranks():
    totals = NodeTotals()
    totals.begin_attempt([0, 1])
    assert page_of(totals).by("skipped_steps_total", "rank") == {"0": 0, "1": 0}
    for rank in (0, 1):
        totals.record(report(rank, steps=10, incidents__spike=2, verdicts__device=1))
    totals.begin_attempt([1, 2])
    assert page_of(totals).by("heartbeat_timestamp_seconds", "rank") == {}
    for rank in (1, 2):
        totals.record(report(rank, steps=4, incidents__spike=1))
    page = page_of(totals)
    assert page.by("steps_total", "rank") == {"1": 14, "2": 4}
    assert page.value("incidents_total", kind="spike") == 3
    assert page.value("verdicts_total", verdict="device") == 2


def test_a_counter_never_falls_when_one_rank_runs_two_programs():
    totals = NodeTotals()
    totals.record(report(0, process=100, steps=10))
    totals.record(report(0, process=101, steps=1))
    assert page_of(totals).value("steps_total") == 11


def test_the_series_of_a_node_do_not_grow_with_the_culprits_elsewhere():
    totals = NodeTotals()
    totals.begin_attempt([8, 9])
    totals.record(report(8))
    before = len(page_of(totals).samples)
    halt = Halt("all but one", 65, [rank for rank in range(4096) if rank != 8])
    totals.show_halt(halt, halt.culprits)
    page = page_of(totals)
    assert len(page.samples) == before
    assert page.by("halt_blamed", "rank") == {"8": 0, "9": 1}


def test_a_rank_that_has_finished_is_not_silent():
    totals = NodeTotals()
    totals.record(report(0, final=True))
    totals.record(report(1))
    assert page_of(totals).by("heartbeat_timestamp_seconds", "rank") == {"1": 9}
    totals.end()
    assert page_of(totals).by("heartbeat_timestamp_seconds", "rank") == {}
