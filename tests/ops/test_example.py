"""The example job, as `make demo` runs it."""

import math
import re
import subprocess
import sys

import pytest

from ddp_sentinel.incident import Incident
from examples.train import BAD_INDEX, ShardedText, write_shards
from tests.support.ops.files import ROOT
from tests.support.ops.processes import free_ports, running

pytestmark = pytest.mark.launcher


def bad_indices(dataset):
    return [index for index in range(len(dataset)) if not dataset[index]["weight"].isfinite()]


def test_one_record_is_bad_and_the_dataset_says_where_it_is(tmp_path):
    dataset = ShardedText(write_shards(tmp_path))
    assert bad_indices(dataset) == [BAD_INDEX]
    place = dataset.sample_source(BAD_INDEX)
    assert "NaN" in (tmp_path / place["source"]).read_text().splitlines()[place["source_row"]]


def test_the_bad_record_can_be_left_out(tmp_path):
    assert bad_indices(ShardedText(write_shards(tmp_path, bad_index=None))) == []


@pytest.fixture
def run_demo(tmp_path, monkeypatch):
    """It gives the demo's output and its incidents, the oldest first."""

    def run(*arguments):
        for variable, port in zip(("PET_MASTER_PORT", "DDP_SENTINEL_METRICS_PORT"), free_ports(2), strict=True):
            monkeypatch.setenv(variable, str(port))
        command = [sys.executable, ROOT / "examples/demo.py", "--device", "cpu", *arguments]
        with running(command, tmp_path / "demo.log", cwd=tmp_path) as demo:
            assert demo.wait(timeout=280) == 0
        return (tmp_path / "demo.log").read_text(), list(map(Incident.load, sorted(tmp_path.rglob("incident.json"))))

    return run


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step +(\d+) +loss (\S+)", output, re.MULTILINE)}


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_the_demo_names_the_record_skips_its_step_and_goes_on_learning(parallel, run_demo):
    output, (incident,) = run_demo("--parallel", parallel, "--steps", 60)
    (culprit,) = incident.culprits
    assert (incident.step, incident.action, culprit.rank) == (20, "skipped", 3)
    assert [(s.index, s.source, s.source_row) for s in culprit.samples] == [(BAD_INDEX, "train-007.jsonl", 107)]
    assert "train-007.jsonl" in output

    losses = losses_in(output)
    assert all(map(math.isfinite, losses.values()))
    assert losses[59] < losses[20] < losses[0]
    assert 'ddp_sentinel_skipped_steps_total{rank="0"} 1.0' in output
    assert 'ddp_sentinel_blamed_total{kind="non_finite",rank="3"} 1.0' in output


def test_the_drop_demo_updates_without_the_bad_batch(run_demo):
    output, (incident,) = run_demo("--fault", "drop", "--steps", 60)
    assert (incident.step, incident.action, incident.dropped) == (20, "dropped", {"micro_batches": 1, "of": 4})
    assert losses_in(output)[59] < losses_in(output)[20] and "0 skipped" in output
    assert 'ddp_sentinel_dropped_micro_batches_total{rank="3"} 1.0' in output


def test_the_divergence_demo_warns_first_and_blames_no_sample(run_demo):
    output, incidents = run_demo("--fault", "divergence")
    culprits = [culprit for incident in incidents for culprit in incident.culprits]
    assert incidents[-1].action == "halted" and {culprit.verdict for culprit in culprits} == {"divergence"}
    assert not any(culprit.samples for culprit in culprits)
    assert output.index("the run is diverging") < output.index("diagnosing step")
    assert "exited with 65, as this demo intends" in output and "ddp_sentinel_halted 1.0" in output


def test_the_drift_demo_names_the_rank_and_the_cause(run_demo):
    output, (incident,) = run_demo("--fault", "drift")
    assert (incident.kind, incident.step, [culprit.rank for culprit in incident.culprits]) == ("drift", 60, [0])
    assert "learning rates differ: 0.0015 here, 0.003 on rank 1" in output
    assert 'ddp_sentinel_drifting{rank="0"} 1.0' in output


def test_the_rollback_demo_goes_back_and_goes_on_learning(run_demo):
    output, (incident,) = run_demo("--fault", "rollback")
    assert (incident.step, incident.action, incident.restored_step) == (50, "rolled_back", 40)
    assert [(culprit.rank, culprit.parameters) for culprit in incident.culprits] == [(3, ["head.weight"])]
    assert losses_in(output)[119] < losses_in(output)[40]
    assert 'ddp_sentinel_rollbacks_total{rank="0"} 1.0' in output


def test_a_wrong_fault_gets_one_line_with_the_choices():
    # Make is told that the environment is up to date, so that it installs nothing.
    command = [
        "make",
        "--no-print-directory",
        "--old-file=.venv/.has-demo",
        "demo",
        "VENV=.venv",
        f"RUN={sys.executable}",
        "FAULT=drfit",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, "")
    assert [line for line in done.stderr.splitlines() if not line.startswith("make")] == [
        "There is no demo of 'drfit'. Set FAULT to one of: record, drop, divergence, drift, rollback."
    ]
