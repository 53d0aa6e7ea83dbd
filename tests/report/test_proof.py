"""The line for a watched model, and the causes of the closing summary."""

import pytest
import torch
from torch import nn

import ddp_sentinel
from ddp_sentinel.incident import Culprit, Incident, Origin
from ddp_sentinel.node import counters
from ddp_sentinel.report import proof
from tests.support.jobs import WRAPPERS, Job, Net
from tests.support.proof import proof_in
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def train(wrapper):
    Job(wrapper, steps=2).run()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_one_line_gives_the_whole_models_parameters(wrapper):
    (line,) = proof_in(run_ranks(3, train, wrapper).log)
    total = sum(parameter.numel() for parameter in Net().parameters())
    assert line.endswith(f"Net ({wrapper.upper()}) on 3 ranks: {total:,} parameters, policy skip")


def search(widths):
    kind = type("Odd\x1b[2J\n", (nn.Linear,), {})
    for width in widths:
        model = ddp_sentinel.wrap(kind(width, 1))
        model(torch.ones(width)).sum().backward()
    return counters.current.models


@pytest.mark.parametrize(("widths", "shown"), [([1] * 30, [2]), (range(1, 31), [2, 3, 4])], ids=["equal", "different"])
def test_a_search_over_many_models_prints_few_lines(widths, shown):
    ranks = run_ranks(2, search, widths)
    line = "watching Odd\\x1b[2J\\n (a plain module) on 1 rank: {} parameters, policy skip"
    assert ranks == [30, 30] and proof_in(ranks.log) == [line.format(count) for count in shown]


def test_incidents_that_differ_only_in_rank_and_step_share_a_cause(monkeypatch):
    monkeypatch.setattr(counters, "current", counters.RankMetrics())
    origin = Origin(file="/src/train.py", line=88)
    for step in range(2):
        proof.count_cause(Incident(step, "non_finite", "skipped", "", [Culprit(step, origin=origin, verdict="data")]))
    proof.count_cause(Incident(2, "spike", "observed", "", [Culprit(0, stage="backward")]))
    proof.count_cause(Incident(3, "scale_collapse", "halted"))
    assert counters.current.causes == {
        "skipped: non-finite, verdict data, at train.py:88": 2,
        "observed: spike, verdict unknown, stage backward": 1,
        "halted: scale collapse": 1,
    }
