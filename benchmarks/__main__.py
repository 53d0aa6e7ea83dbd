"""Measure what the sentinel costs, and print it as Markdown.

    python -m benchmarks                                     every part but `programs`
    python -m benchmarks --device cuda --quick               a short run on a GPU
    python -m benchmarks steps --models tiny --wrappers ddp --dtypes fp32 --guards none sentinel --profile
    python -m benchmarks programs --seed 7 --count 1         one generated program, with and without the sentinel
    python -m benchmarks divergence --seed 1                 what is said of runs that diverge, and of healthy ones

`flatness`, `quiet` and `recovery` take longest, but time nothing, so they can run on a busy machine.
"""

import argparse
import importlib.util
import os
import platform
import shlex
import sys
import time

import torch

from benchmarks import (
    between,
    example,
    fake_world,
    growth,
    host_work,
    many_tensors,
    memory,
    recovery,
    recovery_cost,
    scan,
    startup,
    steps,
    worker_pool,
    world,
)
from benchmarks.divergence import runner as divergence
from benchmarks.guards import GUARDS
from benchmarks.programs import runner
from benchmarks.workloads import WORKLOADS

PARTS = {
    "steps": steps.run,
    "scan": scan.run,
    "between": between.run,
    "growth": growth.run,
    "host_work": host_work.run,
    "diagnosis": example.diagnosis,
    "many_tensors": many_tensors.run,
    "drift": recovery_cost.drift,
    "drop": recovery_cost.drops,
    "rollback": recovery_cost.copies,
    "recovery": recovery.run,
    "startup": startup.run,
    "fake_world": fake_world.run,
    "world": world.run,
    "memory": memory.peak,
    "flatness": memory.flatness,
    "quiet": example.quiet,
    "divergence": divergence.run,
    "programs": runner.run,
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", None, __doc__, None, [], argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but programs")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, help="by default all; gpt2 only on a GPU")
    parser.add_argument("--wrappers", nargs="+", choices=("ddp", "fsdp2"), default=["ddp", "fsdp2"])
    parser.add_argument("--dtypes", nargs="+", choices=("fp32", "bf16"), default=["fp32", "bf16"])
    parser.add_argument("--guards", nargs="+", choices=GUARDS, default=list(GUARDS), help="none is the noise floor")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, help="by default 2, or 1 on a single GPU")
    parser.add_argument("--seconds", type=float, help="how long a row of steps, growth, drift, drop or rollback runs")
    parser.add_argument("--quick", action="store_true", help="fewer rounds and shorter runs; on a GPU, fewer models")
    parser.add_argument("--profile", action="store_true", help="with steps: add a profile of the sentinel's functions")
    parser.add_argument("--count", type=int, default=1000, help="with programs: how many")
    parser.add_argument("--seed", type=int, default=0, help="of the first program, of divergence and of recovery")
    parser.add_argument("--bare", action="store_true", help="with programs: check bare against bare")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    if args.ranks is not None and args.ranks < 1:
        parser.error("--ranks must be at least 1")
    if args.count < 1 or args.seed < 0:
        parser.error("--count must be at least 1, and --seed at least 0")
    args.parts = args.parts or [part for part in PARTS if part != "programs"]
    args.ranks = args.ranks or (2 if args.device == "cpu" else min(2, torch.cuda.device_count()))
    args.models = args.models or _default_models(args)
    if _needs_transformers(args) and not importlib.util.find_spec("transformers"):
        parser.error("the GPT-2 models and debug_overflow need transformers: install it, or leave them out")
    return args


def _default_models(args: argparse.Namespace) -> list[str]:
    if args.device == "cpu":
        return [name for name in WORKLOADS if name != "gpt2"]
    return ["gpt2", "tiny"] if args.quick else list(WORKLOADS)


def _needs_transformers(args: argparse.Namespace) -> bool:
    for_model = any(WORKLOADS[name].needs_transformers for name in args.models)
    if "steps" in args.parts:
        return for_model or "debug_overflow" in args.guards
    return for_model and not {"memory", "drift", "drop", "rollback"}.isdisjoint(args.parts)


def _hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{os.cpu_count()} {platform.machine()} cores ({torch.backends.cpu.get_cpu_capability()})"


def main() -> int:
    args = _parse()
    worker_pool.preload(
        *["transformers.models.gpt2.modeling_gpt2", "transformers.debug_utils"] * _needs_transformers(args),
        *["benchmarks.programs.execution", "ddp_sentinel.api"] * ("programs" in args.parts),
    )
    print(f"# Benchmarks\n\n`{shlex.join(['python', '-m', 'benchmarks', *sys.argv[1:]])}`\n")
    ranks = f"{args.ranks} {worker_pool.backend_for(args.device, args.ranks)} ranks of one thread"
    print(f"{_hardware(args.device)}, torch {torch.__version__}, Python {platform.python_version()}, {ranks}.")
    failed = False
    for part in args.parts:
        started = time.monotonic()
        failed |= bool(PARTS[part](args))
        print(f"\nThis took {time.monotonic() - started:.0f} s.", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
