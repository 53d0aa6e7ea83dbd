"""An unmodified Trainer job under DeepSpeed, with accumulation and gradient checkpointing."""

import linecache

import pytest

from tests.support.stacks import jobs
from tests.support.stacks.scenario import BAD_INDEX, MARK

STACKS = ["zero.stage0_fp32", "zero.stage1_fp16", "zero.stage2_bf16", "zero.stage3_bf16"]
pytestmark = [pytest.mark.launcher, pytest.mark.frameworks, pytest.mark.timeout(2 * jobs.LAUNCH_SECONDS)]


def test_it_keeps_its_bits_and_a_fault_gets_its_rank_sample_and_line(start):
    unwatched, watched = (start(program, 2, jobs.watched_jobs(STACKS)) for program in ("torchrun", "sentinel-run"))
    for stack in STACKS:
        jobs.assert_unharmed(watched[f"{stack}:healthy"], unwatched[f"{stack}:healthy"])
        faulty, reference = watched[f"{stack}:faulty"], unwatched[f"{stack}:faulty"]
        assert all(rank["finite"] and rank["notes"] == {"skipped": 1} for rank in faulty.ranks), faulty.log
        if stack == "zero.stage0_fp32":  # Here DeepSpeed has no check of its own.
            assert not any(rank["finite"] for rank in reference.ranks)
        else:
            jobs.assert_same_end(faulty, reference)
        ((culprit,),) = [incident.culprits for incident in faulty.incidents]
        position = (faulty.incidents[0].step * 2 + culprit.micro_batch) * 2 + culprit.samples[0].row
        assert [rank["bad_position"] for rank in reference.ranks] == [
            position if rank == culprit.rank else None for rank in range(2)
        ], faulty.log
        assert (culprit.verdict, [sample.index for sample in culprit.samples]) == ("data", [BAD_INDEX]), faulty.log
        assert MARK in linecache.getline(culprit.origin.file, culprit.origin.line), faulty.log
