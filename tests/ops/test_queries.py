"""Every query that Grafana would send, on a real Prometheus that scrapes a real job."""

import contextlib
import json
import os
import re
import sysconfig
import time
from pathlib import Path

import pytest

from ddp_sentinel.metrics.collector import MetricsCollector
from tests.support.ops.files import DASHBOARD, GRAFANA_ALERTS, ROOT
from tests.support.ops.monitoring import monitoring
from tests.support.ops.processes import free_ports, running, wait_for

pytestmark = [pytest.mark.launcher, pytest.mark.servers]

TARGETS = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
ALERT_QUERIES = {rule["title"]: rule["data"][0]["model"]["expr"] for rule in GRAFANA_ALERTS["groups"][0]["rules"]}
CHOICES = {"namespace": ".*", "job": "train", "rank": ".*", "__range": "10800s", "__rate_interval": "1m"}


def interpolate(query, **choices):
    return re.sub(r"\$(\w+)", lambda match: (CHOICES | choices)[match[1]], query)


def ask(watcher, target, **choices):
    query = interpolate(target["expr"], **choices)
    if target.get("instant"):
        return watcher.query(query)
    return watcher.api("query_range", query=query, start=time.time() - 60, end=time.time(), step=1)["result"]


def values(watcher, title, **choices):
    found = ask(watcher, TARGETS[f"{title} A"], **choices)
    return [(series["metric"], float(series["value"][1])) for series in found]


def latest(watcher, title):
    """The last value of each of a graph's lines, by rank if it has one."""
    found = ask(watcher, TARGETS[f"{title} A"])
    return {series["metric"].get("rank"): float(series["values"][-1][1]) for series in found}


def alerts_with_a_result(watcher):
    return {name: found for name, query in ALERT_QUERIES.items() if (found := watcher.query(query))}


@contextlib.contextmanager
def scraped(folder, script, *flags):
    port, master_port = free_ports(2)
    command = [
        Path(sysconfig.get_path("scripts"), "sentinel-run"),
        *("--nproc", 2, "--master-addr", "127.0.0.1", "--master-port", master_port),
        *("--metrics-port", port, "--out-dir", folder / "incidents"),
        *("--rollback-every", 10, *flags, ROOT / "tests/support/ops" / script),
    ]
    with (
        monitoring(folder, {port: {"job": "train", "__meta_kubernetes_pod_node_name": "machine"}}) as watcher,
        running(command, folder / "job.log", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}),
    ):
        yield watcher


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with scraped(tmp_path_factory.mktemp("queries"), "fp16_job.py") as watcher:
        wait_for("the job to pass its bad step", lambda: watcher.query("min(ddp_sentinel_steps_total) > 50"), 180)
        yield watcher


def test_every_panel_has_data_and_the_labels_that_its_legend_names(watcher):
    for name, target in TARGETS.items():
        found = wait_for(f"data in {name}", lambda target=target: ask(watcher, target), 60)
        named = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
        assert all(named <= series["metric"].keys() for series in found), name


def test_the_panels_tell_what_happened(watcher):
    assert values(watcher, "Status") == values(watcher, "Watched") == [({}, 1)]
    assert values(watcher, "Incidents") == values(watcher, "Skipped steps") == [({}, 1)]
    assert values(watcher, "Blame") == [({"rank": "1", "host": "machine"}, 1)]
    assert values(watcher, "Blame", rank="0") == []
    assert values(watcher, "Status", job="another") == []


def test_the_variables_offer_the_job_and_its_ranks(watcher):
    offered = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", interpolate(variable["query"])).groups()
        offered[variable["name"]] = watcher.api(f"label/{label}/values", **{"match[]": selector})
    assert offered == {"namespace": [], "job": ["train"], "rank": ["0", "1"]}


def test_the_incident_is_marked_once_at_its_own_time(watcher):
    (series,) = ask(watcher, DASHBOARD["annotations"]["list"][0])
    (milliseconds,) = {float(value) for _, value in series["values"]}
    (recorded,) = watcher.query("ddp_sentinel_last_incident_timestamp_seconds")
    assert milliseconds == pytest.approx(1000 * float(recorded["value"][1]), abs=1)


def test_of_grafanas_alerts_only_the_non_finite_step_has_a_result(watcher):
    results = alerts_with_a_result(watcher)
    assert list(results) == ["DdpSentinelNonFiniteStep"]
    (series,) = results["DdpSentinelNonFiniteStep"]
    assert (series["metric"], series["value"][1]) == ({"job": "train", "rank": "1", "host": "machine"}, "1")


def test_a_drop_raises_no_alert_and_the_faults_after_it_raise_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("GO_ON", str(tmp_path / "go-on"))
    with scraped(tmp_path, "recovering_job.py", "--policy", "drop", "--drift-every", 10) as watcher:
        wait_for("the drop", lambda: watcher.query("min(ddp_sentinel_dropped_steps_total) == 1"), 180)
        assert values(watcher, "Blame") == [({"rank": "1", "host": "machine"}, 1)]
        assert not alerts_with_a_result(watcher)
        assert latest(watcher, "Drift") == latest(watcher, "Stalled learning") == {None: 0}
        assert values(watcher, "Rollbacks") == [({}, 0)]

        (tmp_path / "go-on").touch()
        for title in ("Drift", "Stalled learning"):
            wait_for(title, lambda title=title: latest(watcher, title) == {None: 1})
        expected = {f"DdpSentinel{name}" for name in ("NonFiniteStep", "RolledBack", "Drifting", "Stalled")}
        assert alerts_with_a_result(watcher).keys() == expected
        assert values(watcher, "Rollbacks") == [({}, 1)] and latest(watcher, "Spikes since the start")[None] >= 1
        assert latest(watcher, "Rollback copy")[None] > 0 < latest(watcher, "Memory of the rollback copies")["1"]
        dropped = latest(watcher, "Dropped micro-batches a step")
        assert dropped["0"] == 0 < dropped["1"] and 0 < latest(watcher, "Steps with a drop")[None] < 0.5


def test_the_queries_name_only_metrics_that_the_sentinel_exports():
    exported = {family.name + "_total" * (family.type == "counter") for family in MetricsCollector().describe()}
    queried = set(re.findall(r"ddp_sentinel_\w+", json.dumps([DASHBOARD, ALERT_QUERIES])))
    assert queried
    assert queried <= exported
