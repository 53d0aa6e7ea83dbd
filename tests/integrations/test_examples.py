"""The examples for frameworks, started as their docstrings say."""

import sys
from pathlib import Path

import pytest

from ddp_sentinel import Incident
from tests.support.launch import Job
from tests.support.stacks.jobs import LAUNCH_SECONDS, OFFLINE, ROOT

pytestmark = [pytest.mark.launcher, pytest.mark.frameworks, pytest.mark.timeout(LAUNCH_SECONDS)]


def run(folder, program, *arguments):
    job = Job(folder, "log", program, arguments, {"DDP_SENTINEL_DIAGNOSE_SECONDS": 600} | OFFLINE)
    try:
        job.ends_with(0)
    finally:
        job.stop()
    (incident,) = map(Incident.load, folder.rglob("incident.json"))
    (culprit,) = incident.culprits
    assert (incident.action, culprit.verdict) == ("skipped", "data"), job.log
    return culprit, job.log


def test_the_callback_under_lightnings_own_launcher(tmp_path):
    culprit, log = run(tmp_path, sys.executable, ROOT / "examples/lightning_callback.py")
    assert [sample.index for sample in culprit.samples] == [77] and "prices.log()" in culprit.origin.source
    assert "the weights are finite: True" in log
    assert "sentinel/skipped_steps" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


def test_the_trainer_example(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel  # slow, so not while collecting

    GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)).save_pretrained(tmp_path / "tiny")
    script = ROOT / "examples/huggingface_trainer.py"
    culprit, _ = run(tmp_path, "sentinel-run", "--standalone", "--nproc", 2, script, "--model", "tiny")
    assert [sample.index for sample in culprit.samples] == [17] and "losses.sum(1) /" in culprit.origin.source


def test_the_fine_tuning_example(tmp_path):
    culprit, _ = run(tmp_path, "ddp-sentinel", "exec", "--", "python", ROOT / "examples/trl_sft.py")
    assert [(Path(sample.source).name, sample.source_row) for sample in culprit.samples] == [("sums.jsonl", 17)]
    assert culprit.origin.file.endswith("trl_sft.py") and "/ outputs.label_mask" in culprit.origin.source


def test_the_reinforcement_learning_example(tmp_path):
    culprit, _ = run(tmp_path, "ddp-sentinel", "exec", "--", "python", ROOT / "examples/trl_grpo.py")
    assert {sample.index for sample in culprit.samples} == {17} and culprit.origin.file.endswith("grpo_trainer.py")
