"""Plant random faults over wrappers, ranks and steps, and check that each is found, blamed and skipped.

Then drop, roll back and drift again and again in one job, and check that its ranks hold no more for it.

python -m benchmarks.soak [--faults 1000] [--seed 0] [--cycles 200]
"""

import argparse
import collections
import os
import random
import sys
import time
from collections.abc import Iterator

from benchmarks import figures, soak_recovery, worker_pool
from benchmarks.soak_job import CAUSES, ROWS, TRANSIENT, WRAPPERS, Episode, Fault, Outcome, Rank

PROBLEMS = ("missed", "false alarm", "wrong rank", "wrong sample", "unequal weights", "own failure", "hang or crash")
_FAULTS_AN_EPISODE, _STEPS = 10, 16  # more would pass the limits on diagnoses and on skips in a row
_HANG_SECONDS = 240


def draw(seed: int, faults: int) -> tuple[int, Episode]:
    """The number of ranks, and what they train."""
    chance = random.Random(seed)
    wrapper, micro_batches = chance.choice(WRAPPERS), chance.choice((1, 1, 2, 3))
    ranks = 4 if "hybrid" in wrapper else chance.choice((2, 3, 4))
    planted = tuple(
        Fault(
            step,
            chance.randrange(micro_batches),
            chance.randrange(ROWS),
            tuple(sorted(chance.sample(range(ranks), chance.choice((1, 1, 1, 2))))),
            chance.choice(CAUSES),
        )
        for step in sorted(chance.sample(range(_STEPS), faults))
    )
    return ranks, Episode(seed, wrapper, _STEPS, micro_batches, chance.random() < 0.3, planted)


def problems_in(episode: Episode, outcomes: list[Outcome]) -> Iterator[tuple[str, object]]:
    reports = [{incident.step: incident for incident in outcome.incidents} for outcome in outcomes]
    for fault in episode.faults:
        incidents = [report.pop(fault.step, None) for report in reports]
        if any(incident is None or incident.action != "skipped" for incident in incidents):
            yield "missed", fault
            continue
        blamed = {tuple(culprit.rank for culprit in incident.culprits) for incident in incidents}
        samples = {sample.index for culprit in incidents[0].culprits for sample in culprit.samples}
        if blamed != {fault.ranks}:
            yield "wrong rank", (fault, blamed)
        elif samples - (set() if fault.cause == TRANSIENT else {episode.index_of(fault)}):
            yield "wrong sample", (fault, samples)
    for step in {step for report in reports for step in report}:
        yield "false alarm", f"step {step}"
    if not all(outcome.equals_reference for outcome in outcomes):
        yield "unequal weights", [outcome.equals_reference for outcome in outcomes]
    if any(outcome.own_failures for outcome in outcomes):
        yield "own failure", [outcome.own_failures for outcome in outcomes]


def _run(ranks: int, episodes: list[Episode]) -> Iterator[tuple[Episode, list[tuple[str, object]]]]:
    while episodes:
        with worker_pool.WorkerPool(ranks) as job:
            job.call(Rank, keep=True)
            while episodes:
                episode = episodes.pop(0)
                try:
                    outcomes = job.call("run", episode, timeout=_HANG_SECONDS)
                except worker_pool.RankFailed as error:
                    yield episode, [("hang or crash", error)]
                    break
                yield episode, list(problems_in(episode, outcomes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode; each next one adds 1")
    parser.add_argument("--cycles", type=int, default=200, help="of a drop, a rollback and a drift; 0 leaves them out")
    args = parser.parse_args()
    if args.faults < 0 or args.cycles < 0 or not args.faults + args.cycles:
        parser.error("--faults and --cycles must not be negative, and one must be above 0")
    if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo's threads otherwise keep preempting each other
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    worker_pool.preload("benchmarks.soak_job")
    failed = args.faults > 0 and _plant_faults(args)
    failed |= args.cycles > 0 and soak_recovery.run(args.cycles)
    return int(failed)


def _plant_faults(args: argparse.Namespace) -> bool:
    started = time.monotonic()
    sizes = [min(left, _FAULTS_AN_EPISODE) for left in range(args.faults, 0, -_FAULTS_AN_EPISODE)]
    drawn = [draw(args.seed + number, size) for number, size in enumerate(sizes)]
    counts: dict[str, collections.Counter[str]] = {wrapper: collections.Counter() for wrapper in WRAPPERS}
    for ranks in sorted({ranks for ranks, _ in drawn}):
        for episode, problems in _run(ranks, [episode for size, episode in drawn if size == ranks]):
            counts[episode.wrapper]["faults"] += len(episode.faults)
            counts[episode.wrapper].update(problem for problem, _ in problems)
            again = f"--seed {episode.seed} --faults {len(episode.faults)}"
            print(f"{again}: {episode.wrapper} on {ranks} ranks", *problems, sep="\n  ", file=sys.stderr, flush=True)
    note = f"Seed {args.seed}, on 2 to 4 ranks, in {time.monotonic() - started:.0f} s."
    figures.heading("Soak", note, "Wrapper", "Faults", *map(str.capitalize, PROBLEMS))
    for wrapper, count in counts.items():
        figures.row(wrapper, count["faults"], *(count[problem] for problem in PROBLEMS))
    return any(count[problem] for count in counts.values() for problem in PROBLEMS)


if __name__ == "__main__":
    sys.exit(main())
