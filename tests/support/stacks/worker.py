"""A worker that runs several jobs, each written `script.function:mode`, in one launch.

Imports take most of a small job's time. So this does them once, and forks a process for each job, which has its own
folder, log and process group.
"""

import atexit
import datetime
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

from tests.support.stacks.scenario import Scenario

JOB_SECONDS = 400


def function_of(job):
    script, _, name = job.partition(":")[0].partition(".")
    return getattr(importlib.import_module(f"tests.support.stacks.scripts.{script}"), name)


def run(job):
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    folder = Path(job.replace(":", "-")).absolute()
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    log = os.open(f"log{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["DDP_SENTINEL_OUT_DIR"] = str(folder / "incidents")
    if "RANK" in os.environ:
        timeout = datetime.timedelta(seconds=JOB_SECONDS / 2)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
    torch.manual_seed(0)
    scenario = Scenario(job.partition(":")[2])
    result = scenario.result(function_of(job)(scenario))
    (folder / f"result{rank}.json").write_text(json.dumps(result))
    if dist.is_initialized():
        dist.barrier()


def run_and_exit(job):
    """End as a script does, with its exit handlers, which `multiprocessing` would leave out."""
    code = 0
    try:
        run(job)
    except Exception:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    sys.exit(code)


def main(jobs):
    for job in jobs:
        function_of(job)
    for job in jobs:
        process = multiprocessing.get_context("fork").Process(target=run_and_exit, args=(job,))
        process.start()
        process.join(JOB_SECONDS)
        process.kill()
        print(f"{job} ended with {process.exitcode}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
