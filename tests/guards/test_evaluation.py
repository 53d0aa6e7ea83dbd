"""The option `check_eval`."""

import pytest
import torch
from torch import nn

import ddp_sentinel
from tests.support.faults import BAD
from tests.support.jobs import (
    NAN,
    Job,
    Net,
    blamed_line,
    indices,
    parallel,
    rank,
)
from tests.support.loops import fit, only_culprit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def evaluates_alone(check_eval):
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"), check_eval=check_eval).eval()
    if rank() == 1:
        with torch.no_grad():
            for batch in Job(plant={(1, BAD): NAN, (1, BAD + 8): NAN}).loader():
                model(batch[0])


def test_evaluation_is_checked_on_request_with_no_collective():
    assert run_ranks(2, evaluates_alone, False).incidents() == []
    (incident,) = run_ranks(2, evaluates_alone, True).incidents()
    (culprit,) = incident.culprits
    assert (incident.action, culprit.rank, culprit.stage, indices(culprit)) == ("observed", 1, "evaluation", [BAD])


class Whitens(nn.BatchNorm1d):
    def forward(self, h):
        if self.training:
            return super().forward(h)
        return h / (self.running_var * 0)  # CAUSE


def fails_only_in_evaluation(wrap, leave_out, context):
    model = wrap(parallel(Net(Whitens(10)), "ddp"))
    fit(model, points())
    with context():
        for x, _ in points(steps=2):
            model.eval()(x=x)
    fit(model.train(), points())
    return [*model.parameters(), *model.buffers()]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_origin_in_an_evaluation_is_found_and_the_job_keeps_its_bits(context):
    results = run_ranks(1, twice, fails_only_in_evaluation, context, check_eval=True)
    culprit = only_culprit(results, step=5, action="observed")
    assert results == [True] and (culprit.stage, culprit.samples) == ("evaluation", [])
    assert "# CAUSE" in blamed_line(culprit)
