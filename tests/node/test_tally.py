"""The closing summary's sums and words."""

import pytest

from ddp_sentinel.node.snapshot import Snapshot
from ddp_sentinel.node.tally import Tally


def taken(rank, process, models=1, causes=None, **counters):
    counters = {key.replace("__", ":"): float(value) for key, value in counters.items()}
    return Snapshot(rank, process, counters, {}, final=True, models=models, causes=causes or {})


def summary(*events):
    tally = Tally()
    for event in events:
        tally.begin_attempt() if event == "restart" else tally.record(event)
    return tally.summary().removeprefix("ddp-sentinel: summary: ")


@pytest.mark.parametrize(
    ("events", "steps"),
    [
        pytest.param([taken(0, 1, steps=3), taken(0, 1, steps=9), taken(1, 2, steps=8)], "9 steps", id="ranks"),
        pytest.param([taken(0, 1, steps=9), "restart", taken(4, 2, steps=1000)], "1,009 steps", id="a rank moves"),
        pytest.param([taken(0, 1, steps=9), taken(0, 2, 0, steps=2)], "11 steps", id="an untold restart"),
        pytest.param(
            [taken(0, 1), taken(1, 1, steps=1), taken(0, 2, steps=1)], "1 step", id="a rank learns its number"
        ),
    ],
)
def test_each_step_counts_once(events, steps):
    assert summary(*events) == f"{steps} watched, 0 skipped, 0 incidents"


def test_all_that_went_wrong_is_named():
    counts = {"steps": 50, "skipped_steps": 5, "scaler_backoffs": 3, "unprotected": 1, "errors": 2}
    assert summary(taken(0, 1, 3, incidents__non_finite=2, incidents__spike=4, incidents__desync=0, **counts)) == (
        "50 steps watched in 3 models, 5 skipped (3 by the loss scaler), 6 incidents (4 spike, 2 non-finite), "
        "protection lost 1 time, 2 errors of the sentinel's own"
    )


def test_the_commonest_causes_are_listed_and_stay_text():
    causes = {f"at \x1b[2J\n{times}.py": times for times in range(1, 8)}
    lines = summary(taken(0, 1, causes=causes, incidents__spike=28), taken(1, 2, causes=causes)).splitlines()
    assert lines[1:] == [f"  {n} at \\x1b[2J\\n{n}.py" for n in (7, 6, 5, 4, 3)] + ["  3 more: see `ddp-sentinel list`"]
