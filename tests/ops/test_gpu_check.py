"""`python3 -m tests.gpu`, the one command for a machine with a GPU, in a short rehearsal."""

import subprocess
import sys

from tests.support import simulated_cuda
from tests.support.gpus import needs_simulator
from tests.support.ops.files import ROOT

pytestmark = needs_simulator("it is a rehearsal")


def check(out, *flags):
    simulated_cuda.require()
    command = [sys.executable, "-m", "tests.gpu", "--out", out, "--model", "tiny", *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)


def test_it_writes_the_step_ratio_and_each_area_to_one_file(tmp_path):
    done = check(out := tmp_path / "results.md", "-k", "test_each_kind or test_triton")
    text = out.read_text()
    assert done.returncode == 0 and "This is a rehearsal" in text, text + done.stderr
    assert "| 50 x Linear(64, 64) | ddp | bf16 |" in text
    assert "over NCCL | 1 | 0 | 0 | 1 | 0 |" in text and "Triton kernel | 3 | 0 | 0 | 0 | 0 |" in text


def test_what_outlasts_the_limit_is_stopped_and_fails_the_check(tmp_path):
    assert check(out := tmp_path / "results.md", "--seconds", "0.1").returncode == 1
    assert out.read_text().count("It was stopped at its time limit.") == 2


def test_a_file_that_cannot_be_written_is_refused_at_once(tmp_path):
    done = check(tmp_path / "missing" / "results.md")
    assert done.returncode == 2 and "results.md cannot be written" in done.stderr
