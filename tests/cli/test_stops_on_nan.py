"""A script that ends itself on a NaN is replayed on that rank alone."""

import linecache
from pathlib import Path

import pytest

from ddp_sentinel import Incident
from tests.support.jobs import blamed_line, indices
from tests.support.launch import TWO_RANKS

pytestmark = pytest.mark.launcher

SCRIPT = Path(__file__).parents[1] / "support" / "scripts" / "stops_on_nan.py"


@pytest.mark.parametrize(("how", "ranks"), [("exit", [1]), ("in forward", [1]), ("on every rank", [0, 1])])
def test_the_origin_the_sample_and_the_line_that_stopped(launch, tmp_path, how, ranks):
    job = launch(*TWO_RANKS, SCRIPT, how).ends_with(65)
    (incident,) = map(Incident.load, tmp_path.rglob("incident.json"))
    assert (incident.step, [culprit.rank for culprit in incident.culprits]) == (2, ranks), job.log
    culprit = incident.culprits[-1]
    assert (culprit.verdict, indices(culprit)) == ("data", [9]) and "# CAUSE" in blamed_line(culprit)
    stop = culprit.chain[-1]
    assert "# STOPS" in linecache.getline(stop.file, stop.line) and f"stops_on_nan.py:{stop.line}" in job.log
