"""Trains each run under the sentinel on real ranks, and counts what it said."""

import argparse
import contextlib
import io
import math
from typing import NamedTuple

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddp_sentinel
from benchmarks import figures
from benchmarks.divergence.runs import DIVERGING, HEALTHY, Run, train
from benchmarks.worker_pool import WorkerPool
from ddp_sentinel.incident import MACHINE_VERDICTS, Incident

_WARNING = "the run is diverging"
_MOST_SKIPS = 3


class Outcome(NamedTuple):
    warned_at: int | None
    incidents: list[Incident]
    said: str

    @property
    def verdicts(self) -> set[str]:
        return {culprit.verdict for incident in self.incidents for culprit in incident.culprits}

    @property
    def blames_a_sample(self) -> bool:
        return "data" in self.verdicts or any(c.samples for incident in self.incidents for c in incident.culprits)

    @property
    def accuses(self) -> bool:
        return not self.verdicts.isdisjoint({*MACHINE_VERDICTS, "kernel"})

    @property
    def warned_in_time(self) -> bool:
        first_nan = min((i.step for i in self.incidents if i.kind == "non_finite"), default=math.inf)
        told = [i.step for i in self.incidents if any(culprit.verdict == "divergence" for culprit in i.culprits)]
        return any(step is not None and step < first_nan for step in (self.warned_at, *told))


def watch(run: Run, seed: int) -> Outcome:
    """On each rank."""
    models, incidents, warned_at = [], {}, None

    def prepare(model: nn.Module) -> nn.Module:
        models.append(ddp_sentinel.wrap(DistributedDataParallel(model)))
        return models[0]

    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            for step, _ in enumerate(train(run, seed, prepare, dist.get_rank())):
                if warned_at is None and _WARNING in said.getvalue():
                    warned_at = step
                if incident := ddp_sentinel.of(models[0]).last_incident:
                    incidents[incident.id] = incident
                if sum(i.action == "skipped" for i in incidents.values()) >= _MOST_SKIPS:
                    break
        except ddp_sentinel.TrainingHalted as halt:
            incidents[halt.incident.id] = halt.incident
        ddp_sentinel.of(models[0]).close()
    return Outcome(warned_at, list(incidents.values()), said.getvalue())


def run(args: argparse.Namespace) -> bool:
    """Return whether a target was missed."""
    note = (
        f"Seed {args.seed}. A run with a rate that is too high ends at its halt, or after {_MOST_SKIPS} skipped steps."
    )
    figures.heading("Divergence", note, "Model", "Optimizer", "Rate", "Schedule", "Warned at", "Incidents", "Verdicts")
    outcomes = {}
    with WorkerPool(args.ranks) as pool:
        for job in [*DIVERGING, *HEALTHY][:: 6 if args.quick else 1]:
            outcome = outcomes[job] = pool.call(watch, job, args.seed, timeout=600)[0]
            if job in DIVERGING or outcome.incidents or outcome.warned_at is not None:
                incidents = outcome.incidents and f"{len(outcome.incidents)} from step {outcome.incidents[0].step}"
                found = outcome.warned_at, incidents or "none", ", ".join(sorted(outcome.verdicts))
                figures.row(job.task, job.optimizer, f"{job.rate:g}", job.schedule, *found)
    diverging = [outcome for job, outcome in outcomes.items() if job in DIVERGING]
    failed = [outcome for outcome in diverging if outcome.incidents]
    healthy = [outcome for job, outcome in outcomes.items() if job not in DIVERGING]
    named = sum(outcome.verdicts == {"divergence"} for outcome in failed)
    wrong = {
        "A sample is blamed": (sum(outcome.blames_a_sample for outcome in diverging), len(diverging)),
        "A machine or a kernel is accused": (sum(outcome.accuses for outcome in diverging), len(diverging)),
        "A healthy run is warned of": (sum(outcome.warned_at is not None for outcome in healthy), len(healthy)),
        "A healthy run has a sample blamed": (sum(outcome.blames_a_sample for outcome in healthy), len(healthy)),
        "A healthy run gets `divergence`": (sum("divergence" in o.verdicts for o in healthy), len(healthy)),
    }
    right = {
        "An incident is raised": (len(failed), len(diverging)),
        "Every incident has the verdict `divergence`": (named, len(failed)),
        "The warning or the verdict comes before any NaN": (sum(o.warned_in_time for o in diverging), len(diverging)),
    }
    figures.heading("In all", "The target is `divergence` in nine runs of ten, and nothing wrong.", "", "Runs")
    for name, (count, total) in (right | wrong).items():
        figures.row(name, f"{count} of {total}")
    return named < 0.9 * len(failed) or any(count for count, _ in wrong.values())
