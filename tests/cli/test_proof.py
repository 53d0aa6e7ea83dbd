"""Whole jobs: the line for a watched model, the closing summary, the gauge, and the exit code of `strict`."""

import sys

import pytest

from tests.support.launch import TWO_RANKS
from tests.support.pages import Page, free_port
from tests.support.proof import proof_in
from tests.support.scripts import FOLDER

pytestmark = pytest.mark.launcher

JOB = FOLDER / "proof_job.py"
WATCHING = "watching Linear (DDP) on 2 ranks: 10 parameters, policy skip"
SUMMARY = "summary: 6 steps watched, 1 skipped, 1 incident (1 non-finite)"
EXEC = {"program": "ddp-sentinel"}
NO_LAUNCHER = {"program": sys.executable, "DDP_SENTINEL_METRICS_PORT": None}


def first_lines(job):
    return [block.splitlines()[0] for block in proof_in(job.log)]


def test_the_launcher_sums_up_all_attempts_once(launch, tmp_path):
    job = launch(*TWO_RANKS, "--strict", "--max-restarts", 1, "--metrics-textfile", "job.prom", JOB, "--end", "raise")
    summary = "summary: 12 steps watched, 2 skipped, 2 incidents (2 non-finite)"
    assert first_lines(job.ends_with(0)) == [f"{WATCHING}, strict"] * 2 + [summary], job.log
    assert "\n  2 skipped: non-finite, verdict data, stage input" in job.log
    assert Page((tmp_path / "job.prom").read_text()).value("watched") == 1


def test_children_of_multiprocessing_sum_up_once_and_their_strict_parent_is_content(launch):
    job = launch(JOB, "--start", "spawn", **NO_LAUNCHER).ends_with(0)
    assert first_lines(job) == [f"{WATCHING}, strict", SUMMARY] and "warning" not in job.log, job.log


def test_a_rank_that_fails_alone_sums_up_since_rank_0_is_killed(launch):
    job = launch(JOB, "--start", "fork", "--end", "raise on one", **NO_LAUNCHER).ends_with(1)
    assert first_lines(job)[1:] == [SUMMARY.replace("6 steps", "5 steps")], job.log


def test_a_halt_keeps_its_code_and_gets_a_summary_where_the_launcher_is_out_of_reach(launch):
    variables = {"DDP_SENTINEL_POLICY": "halt", "DDP_SENTINEL_LAUNCHER": "on-another-node"}
    job = launch(JOB, "--start", "alone", "--wrap", "plain", **NO_LAUNCHER, **variables).ends_with(65)
    assert first_lines(job)[1:] == ["summary: 3 steps watched, 0 skipped, 1 incident (1 non-finite)"], job.log


def test_strict_on_one_rank_ends_both_nodes_with_78_and_no_restart(launch):
    variables = {"PET_NNODES": 2, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port(), "PET_MAX_RESTARTS": 2}
    nodes = [launch("--strict", JOB, "--end", "unprotected", PET_NODE_RANK=rank, **variables) for rank in (0, 1)]
    reason = "strict ends the job: rank 1 lost protection: without a planted part, a bad step may reach the model"
    for node in nodes:
        assert node.process.wait(240) == 78, node.log
        assert f"exit 78: {reason}" in node.log and node.termination_log.read_text() == reason + "\n"
        assert "went on" not in node.log and "Connection" not in node.log and node.log.count("summary: ") == 1
    assert [node.log.count("ddp-sentinel: watching") for node in nodes] == [1, 0]


@pytest.mark.parametrize(("command", "code"), [("true", 78), ("false", 1)])
def test_a_strict_launcher_fails_a_job_that_watched_nothing_unless_it_failed_by_itself(launch, tmp_path, command, code):
    job = launch("exec", "--strict", "--metrics-textfile", "job.prom", "--", command, **EXEC).ends_with(code)
    assert job.log.count("nothing was watched") == 1 and not proof_in(job.log)
    page = Page((tmp_path / "job.prom").read_text())
    assert (page.value("watched"), page.value("halted")) == (0, code == 78)


def test_exec_hears_of_a_strict_argument_and_fails_a_job_whose_model_no_backward_reached(launch):
    line = [sys.executable, JOB, "--start", "alone", "--wrap", "strict", "--end", "untrained"]
    assert launch("exec", "--", *line, **EXEC).ends_with(78).log.count("strict ends the job: nothing was watched") == 1


BARE_TENSOR = """
import torch
weight = torch.ones(2, requires_grad=True)
weight.sum().backward()
try:
    torch.optim.SGD([weight], 0.1).step()
finally:
    print("went on")
"""


def test_exec_strict_ends_the_job_before_an_update_that_nothing_watches(launch, tmp_path):
    flags = ["--strict", "--metrics-textfile", "job.prom"]
    job = launch("exec", *flags, "--", sys.executable, "-c", BARE_TENSOR, **EXEC).ends_with(78)
    assert "exit 78: strict ends the job: rank 0 lost protection" in job.log and "went on" not in job.log
    page = Page((tmp_path / "job.prom").read_text())
    assert [page.value(name) for name in ("watched", "unprotected_total", "halted")] == [0, 1, 1]


@pytest.mark.parametrize(("strict", "code"), [(True, 78), (False, 0)])
def test_enable_says_at_the_exit_that_nothing_was_watched(launch, strict, code):
    job = launch("-c", f"import ddp_sentinel, torch; ddp_sentinel.enable(strict={strict})", **NO_LAUNCHER)
    assert job.ends_with(code).log.count("nothing was watched") == 1
