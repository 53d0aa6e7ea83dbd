"""One fault that recurs is one entry with a count."""

import dataclasses

import pytest

from ddp_sentinel.cli.main import main
from ddp_sentinel.incident import Sample
from ddp_sentinel.report import recurrence, terminal
from tests.support.incidents import culprit, incident, store

pytestmark = pytest.mark.pure


def with_culprit(step, kind="non_finite", **changes):
    return incident(step, kind=kind, culprits=[culprit(**{"verdict": "numerics", "samples": [], **changes})])


ELSEWHERE = dataclasses.replace(culprit().origin, line=3)


@pytest.mark.parametrize(
    ("first", "second", "is_one"),
    [
        ({"rank": 0}, {"rank": 1}, True),
        ({}, {"origin": ELSEWHERE}, False),
        ({}, {"verdict": "precision"}, False),
        ({"verdict": "divergence", "kind": "spike"}, {"verdict": "divergence", "origin": ELSEWHERE}, True),
        ({"samples": [Sample(1, row=0)]}, {"samples": [Sample(1, row=3)]}, True),
        ({"samples": [Sample(1)]}, {"samples": [Sample(2)]}, False),
        ({"samples": [Sample(row=1)]}, {"samples": [Sample(row=1)]}, False),
        ({"verdict": "device", "rank": 0}, {"verdict": "device", "rank": 1}, False),
        ({"verdict": "unknown", "origin": None}, {"verdict": "unknown", "origin": None}, False),
    ],
)
def test_what_counts_as_one_fault(first, second, is_one):
    groups = recurrence.group([with_culprit(1, **first), with_culprit(2, **second)])
    assert groups == ([[0, 1]] if is_one else [[0], [1]])


def test_the_list_and_the_report_count_repeats(tmp_path, capsys):
    repeats = [dataclasses.replace(with_culprit(step, rank=step % 2), job_step=step + 500) for step in range(5, 9)]
    repeats[-1].action = "halted"
    store(tmp_path, incident(2), *repeats)
    assert main(["list", str(tmp_path)]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1::2]] == [
        "STEP COUNT TIME (UTC) ACTION KIND RANKS VERDICT CAUSE",
        "5-8 (job: 505-508) 4 2023-11-14 22:13:25 skipped, halted non_finite 0, 1 numerics train.py:88",
    ]
    assert main(["list", str(tmp_path), "--all"]) == 0 and len(capsys.readouterr().out.splitlines()) == 7
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "<td>4</td>" in page and page.count('class="incident"') == 3


def test_a_finite_loss_is_not_called_non_finite():
    assert terminal.fault(with_culprit(1, loss=0.5)).startswith("non-finite gradient from a finite loss on rank 2")
    assert terminal.fault(with_culprit(1, loss=float("nan"))).startswith("non-finite loss on rank 2")


@pytest.mark.parametrize(("verdict", "is_blamed"), [("numerics", True), ("divergence", False)])
def test_the_report_blames_no_rank_for_a_divergence(tmp_path, verdict, is_blamed):
    store(tmp_path, with_culprit(1, verdict=verdict))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    assert ("most blamed" in (tmp_path / "page.html").read_text()) == is_blamed
