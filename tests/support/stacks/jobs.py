"""Launch a list of jobs for real, and judge each against its unwatched twin."""

import dataclasses
import json
import linecache
from pathlib import Path

from ddp_sentinel import Incident
from tests.support.launch import Job
from tests.support.proof import without_proof
from tests.support.stacks.scenario import BAD_INDEX, FAULTY, HEALTHY, MARK, ROLLED_BACK

ROOT = Path(__file__).resolve().parents[3]
LAUNCH_SECONDS = 900
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
"""TRL reports each trainer that is built."""
_ONE_PROCESS = {"python": [], "ddp-sentinel": ["exec", "--", "python"]}


@dataclasses.dataclass
class Outcome:
    folder: Path
    ranks: list[dict]
    log: str
    incidents: list[Incident]


class Launch:
    def __init__(self, folder, program, ranks, jobs):
        self._folder, self._ranks = folder, ranks
        arguments = _ONE_PROCESS.get(program, ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks])
        # A loaded machine must not cut a diagnosis short.
        variables = {"PYTHONPATH": ROOT, "DDP_SENTINEL_DIAGNOSE_SECONDS": 600}
        if any(job.startswith("post_training.") for job in jobs):
            variables |= OFFLINE
        launcher = Job(
            folder, "launcher.log", program, [*arguments, "-m", "tests.support.stacks.worker", *jobs], variables
        )
        try:
            code = launcher.process.wait(LAUNCH_SECONDS)
        finally:
            launcher.stop()
        self.log = launcher.log
        assert code == 0, self.log

    def __getitem__(self, job):
        folder = self._folder / job.replace(":", "-")
        log = "".join(path.read_text(errors="replace") for path in sorted(folder.glob("log[0-9]")))
        assert self.log.count(f"{job} ended with 0") == self._ranks, log or self.log
        assert "failed, and training goes on" not in log, log
        ranks = [json.loads((folder / f"result{rank}.json").read_text()) for rank in range(self._ranks)]
        incidents = sorted(map(Incident.load, folder.rglob("incident.json")), key=lambda incident: incident.step)
        return Outcome(folder, ranks, log, incidents)


def unwatched_jobs(stacks):
    return [f"{stack}:{mode}" for stack in stacks for mode in (HEALTHY, ROLLED_BACK)]


def watched_jobs(stacks):
    return [f"{stack}:{mode}" for stack in stacks for mode in (HEALTHY, FAULTY)]


def assert_same_end(watched, reference, parts=("weights", "random", "keys", "steps", "notes")):
    for ours, theirs in zip(watched.ranks, reference.ranks, strict=True):
        assert ours["finite"], watched.log
        assert {part: ours[part] for part in parts} == {part: theirs[part] for part in parts}, watched.log


def assert_unharmed(watched, reference):
    assert any(rank["steps"] >= 3 for rank in reference.ranks)
    assert_same_end(watched, reference)
    assert not watched.incidents and "ddp-sentinel:" not in without_proof(watched.log), watched.log


def assert_blames_the_reader(watched, reference):
    """The step and the ranks are those that the unwatched run found for itself."""
    (bad_step,) = {step for rank in reference.ranks for step in rank["rolled_back"]}
    readers = [number for number, rank in enumerate(reference.ranks) if rank["bad_position"] is not None]
    assert len(watched.incidents) == 1, watched.log
    (incident,) = watched.incidents
    assert (incident.step, incident.kind, incident.action) == (bad_step, "non_finite", "skipped"), watched.log
    assert [culprit.rank for culprit in incident.culprits] == readers, watched.log
    told = without_proof(watched.log)
    assert (told.count("ddp-sentinel:"), told.count("ddp-sentinel: diagnosing")) == (2, 1), watched.log
    return incident.culprits


def assert_diagnosed(watched, reference, micro_batches=1, index=BAD_INDEX):
    for culprit in assert_blames_the_reader(watched, reference):
        assert culprit.verdict == "data", watched.log
        assert [sample.index for sample in culprit.samples] == [index], watched.log
        batches_before = watched.incidents[0].step * micro_batches + culprit.micro_batch
        position = batches_before * len(culprit.batch) + culprit.samples[0].row
        assert position == reference.ranks[culprit.rank]["bad_position"], watched.log
        assert MARK in linecache.getline(culprit.origin.file, culprit.origin.line), watched.log
