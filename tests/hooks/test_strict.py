"""`strict` with no launcher: every rank must end by itself."""

import contextlib
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddp_sentinel
from ddp_sentinel import api, console
from ddp_sentinel.errors import ProtectionLost
from tests.support.pages import Page, until
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def update_without_a_reduction(loser=0, others=int, **options):
    """One rank leaves the reduction out of its third step. Each update leaves a file."""
    model = ddp_sentinel.wrap(nn.parallel.DistributedDataParallel(nn.Linear(2, 1)), **options)
    optimizer, rank = torch.optim.SGD(model.parameters(), 0.1), dist.get_rank()
    for step in range(3):
        if step == 2 and rank != loser:
            others()
        with model.no_sync() if (step, rank) == (2, loser) else contextlib.nullcontext():
            model(torch.ones(2)).sum().backward()
        optimizer.step()
        Path(f"update-{rank}-{step}").touch()


def as_a_script(*arguments):
    try:
        update_without_a_reduction(*arguments, strict=True)
    except Exception:
        sys.excepthook(*sys.exc_info())


def wait_for_ever():
    """As in an NCCL collective, which does not fail when a peer exits."""
    time.sleep(600)


@pytest.mark.parametrize(("loser", "others"), [(0, wait_for_ever), (2, int)], ids=["asleep", "in a collective"])
def test_all_ranks_exit_78_before_the_unprotected_update(loser, others):
    ranks = run_ranks(3, as_a_script, loser, others, check=False)
    assert ranks.codes == [78] * 3 and "Traceback" not in ranks.log, ranks.log
    assert sorted(path.name[-1] for path in ranks.folder.glob("update-*")) == list("000111")
    assert ranks.log.count(f"strict ends the job: rank {loser} lost protection: an update followed a backward") == 1
    assert ranks.log.count("summary: 2 steps watched") == 1


def with_the_variable(function, **arguments):
    os.environ["DDP_SENTINEL_STRICT"] = "1"
    return function(**arguments)


def test_an_argument_beats_the_variable():
    ranks = run_ranks(1, with_the_variable, update_without_a_reduction, strict=False)
    assert "warning: not protected" in ranks.log and (ranks.folder / "update-0-2").exists()


def adopt_with_a_wrong_option():
    os.environ["DDP_SENTINEL_POLICY"] = "skipp"
    api.adopt(nn.Linear(1, 1))


def test_a_model_that_cannot_be_watched_ends_the_job_though_no_sentinel_exists():
    ranks = run_ranks(0, with_the_variable, adopt_with_a_wrong_option, check=False)
    assert ranks.codes == [78] and "DDP_SENTINEL_POLICY must be" in ranks.log, ranks.log


def lose_protection_at_a_prompt():
    sys.ps1 = ">>> "
    with pytest.raises(ProtectionLost, match="strict ends the job"):
        update_without_a_reduction(strict=True)
    return Path("update-0-2").exists()


def test_an_interactive_session_loses_the_statement_and_goes_on():
    assert run_ranks(1, lose_protection_at_a_prompt) == [False]


def lose_protection_with_no_model():
    os.environ["DDP_SENTINEL_METRICS_TEXTFILE"] = "job.prom"
    console.lose_protection("planted", "nothing watches this update")
    page = until(lambda: (page := Page(Path("job.prom").read_text())).value("unprotected_total") and page)
    return page.value("unprotected_total"), page.value("watched")


def test_a_rank_with_nothing_watched_exports_what_the_alert_needs():
    assert run_ranks(0, lose_protection_with_no_model) == [(1, 0)]
