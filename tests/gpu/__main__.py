"""Check the sentinel on this machine's GPU, and write one file of results. Nothing is installed or downloaded.

    python3 -m tests.gpu --out gpu-results.md

It needs torch, transformers, psutil, prometheus-client, pytest, pytest-timeout and pytest-xdist. With a CPU-only torch
it is a rehearsal on one simulated GPU.
"""

import argparse
import collections
import contextlib
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NEEDED = "torch", "transformers", "psutil", "prometheus_client", "pytest", "pytest_timeout", "xdist"
AREAS = {
    "The sentinel's collectives over NCCL": "test_collectives.py",
    "Inductor with `reduce-overhead`": "test_reduce_overhead_mode",
    "A Triton kernel": "test_triton.py",
    "All GPU tests": "",
}
OUTCOMES = "PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL"
GRACE_SECONDS = 10


def parse():
    parser = argparse.ArgumentParser("python3 -m tests.gpu", None, __doc__, None, [], argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.md"), help="the file of results")
    parser.add_argument("--seconds", type=float, default=450, help="what is still running then is stopped")
    parser.add_argument("--model", help="the one to time; by default gpt2, and distilgpt2 in a rehearsal")
    parser.add_argument("-k", default="", help="run only the tests that match, as in pytest")
    args = parser.parse_args()
    if absent := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        parser.error(f"this Python lacks {', '.join(absent)}")
    if not args.seconds > 0:
        parser.error("--seconds must be more than 0")
    try:
        args.out.write_text("")
    except OSError as error:
        parser.error(f"{args.out} cannot be written: {error.strerror}")
    return parser, args


def run(arguments, variables, deadline):
    """Return the exit code, or None if it was stopped, and the output."""
    import psutil

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-u", "-m", *arguments]
        process = psutil.Popen(command, cwd=ROOT, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT)
        try:
            code = process.wait(max(deadline - time.monotonic(), 0))
        except psutil.TimeoutExpired:
            code, family = None, [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far.
            psutil.wait_procs([process], GRACE_SECONDS)
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        log.seek(0)
        return code, log.read()


def ending(code):
    return "It was stopped at its time limit." if code is None else f"It exited with {code}."


def table_of(log):
    found = re.findall(rf"^\[gw\d+\].*? ({'|'.join(OUTCOMES)}) (tests/.*)", log, re.M)
    rows = [["Tests", *map(str.capitalize, OUTCOMES)], ["---"] * (len(OUTCOMES) + 1)]
    for title, part in AREAS.items():
        counts = collections.Counter(outcome for outcome, name in found if part in name)
        rows.append([title, *(str(counts[outcome]) for outcome in OUTCOMES)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    started, (parser, args) = time.monotonic(), parse()
    import torch

    from tests.support import simulated_cuda

    is_real = torch.cuda.is_available()
    if not is_real and (reason := simulated_cuda.build.why_unavailable()):
        parser.error(f"torch finds no GPU, and {reason}")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    os.environ |= {"HF_HUB_OFFLINE": "1", "SENTINEL_SIMULATED_GPUS": "1"}
    where = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if is_real else "One simulated GPU"
    caveat = (
        ""
        if is_real
        else " This is a rehearsal: its times mean nothing, and stand-ins take the place of NCCL, Inductor and Triton."
    )

    def write(*blocks):
        with args.out.open("a") as file:
            file.write("\n\n".join(blocks) + "\n\n")

    write("# GPU results", f"{where}, torch {torch.__version__}, Python {platform.python_version()}.{caveat}")

    # It comes first and alone, so that nothing else runs on the GPU while steps are timed.
    model = args.model or ("gpt2" if is_real else "distilgpt2")
    timing = f"benchmarks steps --device cuda --wrappers ddp --dtypes bf16 --guards none sentinel --models {model}"
    variables = {} if is_real else simulated_cuda.environment(1)
    timed, log = run(
        [*timing.split(), "--seconds", "40" if is_real else "0.1"], variables, started + args.seconds * 0.4
    )
    rows = "\n".join(line for line in log.splitlines() if line.startswith("|"))
    write("## Step time over bare", f"`python3 -m {timing}`", ending(timed), rows if timed == 0 else f"```\n{log}\n```")

    workers = str(max(1, min(8, (os.cpu_count() or 1) // 2)))
    pytest = "pytest tests/gpu -v --tb=short --color=no -p no:cacheprovider --maxschedchunk=1"
    tested, log = run([*pytest.split(), "-n", workers, "-k", args.k], {}, started + args.seconds)
    write(
        "## Tests", ending(tested), table_of(log), f"````\n{log}\n````", f"All took {time.monotonic() - started:.0f} s."
    )
    print(f"{table_of(log)}\n\n{rows}\n\nThe results are in {args.out}.")
    return int((timed, tested) != (0, 0))


if __name__ == "__main__":
    sys.exit(main())
