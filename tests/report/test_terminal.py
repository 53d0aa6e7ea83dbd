from pathlib import Path

import pytest

from ddp_sentinel.cli.main import main
from ddp_sentinel.core import drift
from ddp_sentinel.incident import Culprit, Origin, Sample
from ddp_sentinel.report.terminal import block, summary
from tests.support.incidents import culprit, incident, store


def test_the_block_of_the_readme():
    assert block(incident(), Path("sentinel-runs/run-a/incidents/step-412")).splitlines() == [
        "ddp-sentinel: step 412 skipped on all 4 ranks: non-finite loss on rank 2 (node-7, cuda:2)",
        "  data     shard train-003.jsonl, sample 1337 (row 5 of micro-batch 1)",
        "  origin   train.py:88  per_sample = losses.sum(1) / tokens.sum(1)",
        "           div got 0 / 0",
        "  verdict  data: the same step is clean without this sample",
        "  next     drop or repair the sample, or guard the division",
        "  details  sentinel-runs/run-a/incidents/step-412/",
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"culprits": []}, "step 412 skipped on all 4 ranks: non-finite value, origin rank not established"),
        ({"world_size": 1, "culprits": [Culprit(0, stage="input")]}, "step 412 skipped: non-finite input"),
        (
            {"action": "halted", "kind": "desync", "culprits": [Culprit(1)]},
            "training halted at step 412: backward pass left out on rank 1",
        ),
        (
            {"action": "observed", "kind": "spike", "culprits": [culprit(0), culprit(3)]},
            "step 412 observed, nothing changed: gradient spike on ranks 0, 3 (node-7)",
        ),
        (
            {"action": "halted", "kind": "scale_collapse", "culprits": [], "loss_scale": 2.0**-17},
            "training halted at step 412: the loss scale collapsed to 7.63e-06",
        ),
        (
            {"world_size": 2, "culprits": [culprit(0, stage="forward"), culprit(1)]},
            "step 412 skipped on both ranks: non-finite value on every rank",
        ),
        (
            {"world_size": 8192, "kind": "overflow", "culprits": [Culprit(rank) for rank in range(4096)]},
            "step 412 skipped on all 8,192 ranks: gradient norm overflows fp32 on ranks 0-4095",
        ),
        (
            {"world_size": 8192, "culprits": [Culprit(rank, stage="state") for rank in range(0, 8192, 2)]},
            "step 412 skipped on all 8,192 ranks: non-finite model state on 4,096 ranks (0, 2, 4, 6, 8, 10, ...)",
        ),
    ],
)
def test_summary(changes, expected):
    assert summary(incident(**changes)) == expected


def test_what_else_the_block_tells():
    state = Culprit(
        1,
        stage="state",
        parameters=list("abcde"),
        buffers=["norm.running_var"],
        candidates=[[Sample(index=1), Sample(index=2)], [Sample(index=3), Sample(index=4)]],
        compiled_only=True,
        verdict="state",
        capsule="capsule-1",
    )
    text = block(incident(action="halted", culprits=[state], halt_reason="no skip can help"), None)
    for expected in (
        "weights  a, b, c and 2 more",
        "buffers  norm.running_var",
        "batch    not established; 2 candidates:\n           samples 1, 2\n           samples 3, 4",
        "only the compiled model fails",
        "verdict  state: the model was already bad",
        "halt     no skip can help",
        "saved by rank 1; it holds training data",
    ):
        assert expected in text
    assert "details" not in text


def test_the_block_is_bounded_and_printable():
    hostile = "\x1b[2J\n\udc80" * 5000
    samples = [Sample(row, hostile, hostile, row, fields=[hostile] * 99, tags={hostile: hostile}) for row in range(99)]
    origin = Origin(hostile, hostile, hostile, 1, hostile, hostile, hostile)
    texts = dict.fromkeys(("host", "device", "reason", "advice", "verdict"), hostile)
    detailed = [culprit(rank, samples=samples, origin=origin, buffers=[hostile] * 99, **texts) for rank in range(8)]
    culprits = detailed + [Culprit(rank) for rank in range(8, 4096)]
    lines = block(incident(culprits=culprits, world_size=5000, halt_reason=hostile), Path("a\nb")).split("\n")
    assert len(lines) <= 60
    assert all(line.isprintable() and len(line) < 700 for line in lines)
    assert "  also     ranks 3-4095" in lines


def test_a_cause_that_ranks_share_is_told_once():
    culprits = [culprit(rank, samples=[Sample(index=100 + rank)]) for rank in (0, 1)]
    text = block(incident(culprits=[*culprits, culprit(2, verdict="precision", reason=None)]), None)
    assert "sample 101 (micro-batch 1)\n    verdict  data: the same cause as on rank 0\n  rank 2" in text
    assert text.count("div got 0 / 0") == 2 and "precision: the same step is clean in fp32" in text


def test_a_divergence_is_told_once_and_each_rank_keeps_its_norm():
    culprits = [Culprit(r, verdict="divergence", reason="it grew", advice="slow", gradient_norm=r + 5) for r in (0, 1)]
    text = block(incident(kind="spike", culprits=culprits), None)
    assert text.count("it grew") == 1 and "norm     5 before" in text and "norm     6 before" in text


def drifted(cause):
    odd = Culprit(1, parameters=["a", "b"], reason=cause.reason, advice=cause.advice, gradient_norm=0.5)
    return incident(100, kind="drift", action="observed", culprits=[odd])


def test_a_drift_in_full():
    assert block(drifted(drift.UNWRAPPED), None, full=True).splitlines() == [
        "ddp-sentinel: step 100 observed, nothing changed: replicated weights differ on rank 1",
        "  weights  a, b",
        f"  cause    {drift.UNWRAPPED.reason}",
        f"  next     {drift.UNWRAPPED.advice}",
    ]


@pytest.mark.parametrize(
    ("made", "ending"),
    [
        (drifted(drift.UNSYNCED), "observed drift 1 - a and 1 more; an update followed a backward under no_sync"),
        (drifted(drift.UNSEEN), "observed drift 1 - a and 1 more; no cause shows"),
        (
            incident(action="rolled_back", restored_step=400, culprits=[Culprit(2)]),
            "rolled_back to 400 non_finite 2 unknown -",
        ),
    ],
    ids=["drift", "drift with no cause", "rollback"],
)
def test_the_line_in_the_list(made, ending, tmp_path, capsys):
    store(tmp_path, made)
    assert main(["list", str(tmp_path)]) == 0
    assert " ".join(capsys.readouterr().out.split()).endswith(ending)


@pytest.mark.parametrize(("runs", "text"), [([(3, 3)], "at position 3"), ([(3, 3), (17, 20)], "at positions 3, 17-20")])
def test_token_positions_follow_the_sample(runs, text):
    made = incident(culprits=[culprit(samples=[Sample(index=7, fields=["weights"], token_positions=runs)])])
    assert f"sample 7 (micro-batch 1), bad in weights, {text}\n" in block(made, Path("folder"))
