"""A rank that leaves out a backward pass, or dies before one."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ddp_sentinel
from tests.support.jobs import NAN, ROWS, Job, Net, indices, parallel, rank, regress
from tests.support.proof import without_proof
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks

BAD = 2 * ROWS + 1


def train(wrapper, batch_norm, habit, bad=BAD, **options):
    model = ddp_sentinel.wrap(parallel(Net(nn.BatchNorm1d(10) if batch_norm else None), wrapper), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for step, batch in enumerate(Job(plant={(1, bad): NAN}).loader()):
            optimizer.zero_grad()
            loss = regress(model, batch)
            if habit(step, loss):
                continue
            loss.backward()
            optimizer.step()
    except ddp_sentinel.TrainingHalted as halt:
        return halt.incident
    dist.barrier()
    return None


def continues_on_nan(step, loss):
    return loss.isnan()


@pytest.mark.parametrize("diagnose", ["auto", "off"])
def test_ranks_that_mix_steps_are_reported_and_halted_once_they_block(diagnose):
    results = run_ranks(3, train, "ddp", False, continues_on_nan, diagnose=diagnose, check=False, timeout=80)
    assert [(incident.step, incident.action) for incident in results.incidents()] == [(2, "observed"), (5, "halted")]
    for incident in results.incidents():
        (culprit,) = incident.culprits
        assert (incident.kind, culprit.rank, indices(culprit)) == ("desync", 1, [BAD])
    assert 65 in results.codes and all(results.codes), results.log


@pytest.mark.parametrize(
    ("wrapper", "batch_norm", "bad"), [("ddp", True, BAD), ("fsdp2", False, BAD), ("ddp", False, 5 * ROWS)]
)
def test_ranks_blocked_in_different_collectives_are_ended(wrapper, batch_norm, bad):
    results = run_ranks(2, train, wrapper, batch_norm, continues_on_nan, bad, check=False, timeout=60, group_timeout=90)
    assert results.incidents(), results.log
    (incident,) = results.incidents()
    assert (incident.kind, incident.action, [culprit.rank for culprit in incident.culprits]) == (
        "desync",
        "halted",
        [1],
    )
    assert 65 in results.codes and all(results.codes), results.log


def blocks_after_its_model_is_gone():
    def run():
        model = ddp_sentinel.wrap(parallel(Net(), "ddp"))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in Job(plant={(1, BAD): NAN}).loader():
            if (loss := regress(model, batch)).isfinite():
                loss.backward()
                optimizer.step()

    run()
    dist.barrier()


def test_a_rank_that_finishes_early_is_ended_though_its_model_is_freed():
    results = run_ranks(2, blocks_after_its_model_is_gone, check=False, timeout=80, group_timeout=90)
    assert [incident.action for incident in results.incidents()] == ["observed", "halted"] and 65 in results.codes


def continues_once(step, loss):
    return rank() == 1 and step == 2


def test_mismatched_collectives_are_evidence_too():
    results = run_ranks(2, train, "ddp", True, continues_once, 0 * ROWS, check=False, timeout=60, group_timeout=90)
    assert [(incident.kind, incident.culprits[0].rank) for incident in results.incidents()][-1] == ("desync", 1)


def continues_together(step, loss):
    bad = loss.detach().isnan().float()
    dist.all_reduce(bad)
    return bad > 0


def is_slow(step, loss):
    time.sleep(13 * (rank() == 1 and step == 2))


def test_a_skip_that_the_ranks_agreed_on_is_no_desync():
    results = run_ranks(2, train, "ddp", False, continues_together)
    assert results == [None, None] and results.incidents() == []


def test_a_slow_rank_with_a_bad_loss_is_no_desync():
    results = run_ranks(2, train, "ddp", True, is_slow)
    assert [(incident.kind, incident.action) for incident in results.incidents()] == [("non_finite", "skipped")]


def unequal_micro_batches():
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"))
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), iter(Job(steps=20).loader())
    for _ in range(4):
        with model.no_sync():
            for _ in range(1 + 2 * rank()):
                regress(model, next(batches)).backward()
        if rank() == 0:
            with torch.no_grad():
                model(torch.full((1, 6), NAN))
        regress(model, next(batches)).backward()
        optimizer.step()
    return ddp_sentinel.of(model).step


def test_unequal_counts_are_legitimate():
    results = run_ranks(2, unequal_micro_batches)
    assert results == [4, 4] and "ddp-sentinel" not in without_proof(results.log)


def dies(how):
    """Run the hooks that an interpreter runs at its end."""
    import sys

    from ddp_sentinel.hooks import runtime

    def loss(model, batch):
        if how == "raises":
            return F.binary_cross_entropy(model(batch[0]).sigmoid(), batch[1].sigmoid())
        if how == "unrelated":
            batch[1][0, 0] = NAN
            errors = model(batch[0].nan_to_num()) - batch[1]
            return errors.nanmean() * {}["missing"]
        loss = regress(model, batch)
        return sys.exit(1) if loss.isnan() else loss

    try:
        Job("plain", loss=loss, plant={(0, BAD): NAN}).run()
    except SystemExit:
        pass
    except Exception:
        sys.excepthook(*sys.exc_info())
    runtime.current.exits.on_exit()


@pytest.mark.parametrize("how", ["raises", "exits"])
def test_a_death_before_backward_leaves_an_incident(how):
    (incident,) = run_ranks(0, dies, how).incidents()
    assert (incident.step, incident.action, incident.culprits[0].stage) == (2, "halted", "input")
    assert indices(incident.culprits[0]) == [BAD]


def test_an_unrelated_error_leaves_none():
    assert run_ranks(0, dies, "unrelated").incidents() == []
