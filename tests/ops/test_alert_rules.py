import re
import subprocess
import sys

import pytest
import yaml

from tests.support.ops.alert_cases import CASES
from tests.support.ops.files import K8S, ROOT, RULES, RULES_FILE
from tests.support.servers import require

pytestmark = pytest.mark.servers


def promtool_test(case):
    name = f"DdpSentinel{case.alert}"
    rule = RULES[name]
    expected = [
        {"exp_labels": {**labels, **rule["labels"]}, "exp_annotations": {**rule["annotations"], "summary": summary}}
        for summary, labels in case.fires.items()
    ]
    ever_fired = f'count(count_over_time(ALERTS{{alertname="{name}", alertstate="firing"}}[2h])) or vector(0)'
    return {
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in case.series.items()],
        "alert_rule_test": [{"eval_time": f"{case.minute}m", "alertname": name, "exp_alerts": expected}],
        "promql_expr_test": [{"expr": ever_fired, "eval_time": "90m", "exp_samples": [{"value": len(expected)}]}],
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.alert}: {case.story}")
def test_alert(case, tmp_path):
    tests = {"rule_files": [str(RULES_FILE)], "evaluation_interval": "30s", "tests": [promtool_test(case)]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(tests))
    command = [require("promtool"), "test", "rules", tmp_path / "test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", RULES)
def test_each_alert_has_a_case_that_fires_a_case_that_does_not_and_a_runbook(name):
    assert {bool(case.fires) for case in CASES if f"DdpSentinel{case.alert}" == name} == {True, False}
    page, anchor = RULES[name]["annotations"]["runbook_url"].split("#")
    assert anchor in re.findall(r"^### (\w+)$", (ROOT / page).read_text().lower(), re.MULTILINE)


def generate(folder, *flags):
    command = [sys.executable, "-m", "k8s.monitoring", "--out", folder, *flags]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True, timeout=60)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.*")}


def test_the_committed_files_are_what_the_source_gives(tmp_path):
    written = generate(tmp_path)
    assert len(written) == 4
    stale = [name for name, text in written.items() if (K8S / name).read_text() != text]
    assert not stale, "run `make monitoring`"


def test_a_site_sets_its_own_runbook_and_data_source(tmp_path):
    written = generate(tmp_path, "--runbook-url", "/wiki/nan", "--datasource-uid", "thanos")
    assert not any("docs/alerts.md" in text for text in written.values())
    rule = yaml.safe_load(written["components/grafana-alerts/alerts.yaml"])["groups"][0]["rules"][0]
    assert rule["annotations"]["runbook_url"] == "/wiki/nan#ddpsentinelhalted"
    assert [query["datasourceUid"] for query in rule["data"]] == ["thanos", "__expr__"]
