"""`ddp-sentinel list`, `show` and `report`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ddp_sentinel.cli.main import main
from tests.support.incidents import history, incident, store

pytestmark = pytest.mark.launcher


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DDP_SENTINEL_OUT_DIR", raising=False)
    newest = incident(7, run="run-b", time=1.8e9, action="halted")
    return store(Path("sentinel-runs"), incident(90, history=history(90, 4)), incident(412, kind="overflow"), newest)


def test_list(folders, capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == [
        "sentinel-runs/run-a: 2 incidents",
        "  STEP  TIME (UTC)           ACTION   KIND        RANKS  VERDICT  CAUSE",
        "  90    2023-11-14 22:14:50  skipped  non_finite  2      data     "
        "train.py:88; shard train-003.jsonl, sample 1337",
    ]
    assert lines[5] == "sentinel-runs/run-b: 1 incident"


def test_json(folders, capsys):
    assert main(["list", "run-a", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [(item["step"], item["folder"]) for item in listed] == [(90, str(folders[0])), (412, str(folders[1]))]
    assert main(["show", "90", "--json"]) == 0
    assert capsys.readouterr().out == (folders[0] / "incident.json").read_text()


@pytest.mark.parametrize(
    ("target", "step"),
    [
        ([], 7),
        (["90"], 90),
        (["step-90"], 90),
        (["run-a"], 412),
        (["sentinel-runs/run-a/incidents"], 412),
        (["sentinel-runs/run-a/incidents/step-90"], 90),
        (["sentinel-runs/run-a/incidents/step-90/incident.json"], 90),
    ],
)
def test_ways_to_name_an_incident(target, step, folders, capsys):
    Path("90").mkdir()  # A checkpoint.
    assert main(["show", *target]) == 0
    shown = capsys.readouterr().out
    assert f"step {step}" in shown.splitlines()[0] and "aten.mean.default  train.py:89" in shown


def test_report_takes_the_newest_run_or_the_named_one(folders, capsys):
    assert main(["report"]) == main(["report", "run-a"]) == 0
    assert capsys.readouterr().out.split() == [f"sentinel-runs/{run}/report.html" for run in ("run-b", "run-a")]
    assert "step 412" not in Path("sentinel-runs/run-b/report.html").read_text()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"step": 412', '"step": "late"'),
        lambda text: text.replace('"rank": 2', '"rank": null'),
        lambda text: text.replace('"tags": {}', '"tags": 3'),
        lambda text: text.replace('"time": 1700000412.0', '"time": 1e300'),
    ],
)
def test_a_damaged_incident_costs_only_itself(damage, folders, capsys):
    file = folders[1] / "incident.json"
    file.write_text(damage(file.read_text()))
    assert main(["list", "--json"]) == 0
    printed = capsys.readouterr()
    assert [item["step"] for item in json.loads(printed.out)] == [90, 7]
    assert f"warning: cannot read {file}" in printed.err
    assert main(["report", "run-a"]) == 0
    assert main(["show", str(folders[1])]) == 2
    assert f"error: cannot read {file}" in capsys.readouterr().err


def test_a_folder_that_is_still_being_written_is_passed_over(folders, capsys):
    folders[1].rename(folders[1].with_name(".draft"))
    assert main(["list", "run-a"]) == 0
    assert "1 incident\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "5"], "5 is no path, and no run, incident or step in sentinel-runs"),
        (["list", "--out-dir", "absent"], "there is no folder absent"),
        (["report", "sentinel-runs/run-a", "-o", "absent/page.html"], "cannot write absent/page.html"),
        (["replay"], "sentinel-runs has no capsule"),
        (["doctor", "--nproc", "0"], "--nproc must be"),
        ([], "usage: ddp-sentinel"),
    ],
)
def test_mistakes_get_a_message(arguments, message, folders, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_a_healthy_job_leaves_nothing_to_list(folders, capsys, monkeypatch):
    monkeypatch.setenv("DDP_SENTINEL_OUT_DIR", "elsewhere")
    assert main(["list"]) == main(["list", "--json"]) == 0
    assert capsys.readouterr().out == "no incidents in elsewhere\n[]\n"
    assert main(["show"]) == 2


def test_reading_needs_no_torch(folders):
    code = "import sys; from ddp_sentinel.cli.main import main\n"
    code += "sys.exit(any(main([name]) for name in ('list', 'show', 'report')) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=60)
