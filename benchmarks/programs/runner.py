"""Runs many programs in turn on one pair of ranks."""

import argparse
import collections
import contextlib
import os
import time
from pathlib import Path

from benchmarks.programs import comparison
from benchmarks.programs.comparison import Disagreement
from benchmarks.programs.description import RANKS, Program, generate
from benchmarks.programs.execution import AfterStep, execute
from benchmarks.worker_pool import RankFailed, WorkerPool
from ddp_sentinel import Incident

_START_SECONDS, _HANG_SECONDS = 180, 60


class Pair:
    """Two ranks. After a hang or a crash, the next program gets new ones."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device
        self._pool: WorkerPool | None = None
        self._cleanup = contextlib.ExitStack()
        self.actions: collections.Counter[str] = collections.Counter()
        """How many programs have met each."""

    def __enter__(self) -> "Pair":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        self._cleanup.close()
        self._pool = None

    def check(
        self, program: Program, *, watched: bool = True, after_step: AfterStep | None = None
    ) -> list[Disagreement]:
        """Compare a second run with the bare one. Only the second calls `after_step`."""
        if self._pool is None:
            self._pool = self._cleanup.enter_context(WorkerPool(RANKS, self._device))
            self._pool.call(os.getpid, timeout=_START_SECONDS)
        which = "bare"
        try:
            bare = self._pool.call(execute, program, False, timeout=_HANG_SECONDS)
            which = "watched" if watched else "second"
            other = self._pool.call(execute, program, watched, after_step, timeout=_HANG_SECONDS)
            if program.may_drop() and any(map(comparison.has_dropped, other)):
                which = "bare"
                bare = self._pool.call(execute, program, False, None, True, timeout=_HANG_SECONDS)
        except RankFailed as error:
            self._stop()
            return [Disagreement("ending", f"in the {which} run, {error}")]
        self.actions.update({_action(incident) for outcome in other for incident in outcome.incidents})
        found = list(comparison.in_log(self._pool.log()))
        for log in Path(self._pool.folder).glob("log*"):
            os.truncate(log, 0)
        for rank in range(RANKS):
            found += comparison.in_outcomes(program, rank, bare[rank], other[rank])
            if watched:
                found += comparison.in_incidents(program, rank, other[rank])
        return found


def _action(incident: Incident) -> str:
    return f"{incident.kind} {incident.action}" + f" ({incident.skip_reason})" * bool(incident.skip_reason)


def report(program: Program, found: list[Disagreement]) -> str:
    return "\n".join([f"seed {program.seed}: {program}", *(f"  {kind}: {detail}" for kind, detail in found)])


def run(args: argparse.Namespace) -> bool:
    """True if any program disagreed."""
    if hasattr(os, "SCHED_BATCH"):  # On few cores, gloo's threads otherwise keep preempting each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    print("\n## Programs\n", flush=True)
    started, failed, kinds = time.monotonic(), 0, collections.Counter()
    with Pair(args.device) as pair:
        for seed in range(args.seed, args.seed + args.count):
            program = generate(seed, args.device)
            if found := pair.check(program, watched=not args.bare):
                failed += 1
                kinds.update({disagreement.kind for disagreement in found})
                print(report(program, found), flush=True)
    print(*(f"- {count} x {action}" for action, count in sorted(pair.actions.items())), "", sep="\n")
    by_kind = "".join(f", {count} in {kind}" for kind, count in sorted(kinds.items()))
    print(f"{failed} of {args.count} programs disagree{by_kind} ({time.monotonic() - started:.0f} s).")
    return failed > 0
