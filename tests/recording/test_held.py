"""What the recording keeps alive has a budget. The garbage collector is off, so a cycle would show."""

import contextlib
import gc
import itertools
import time
import types
import weakref

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from tests.support.faults import TRIGGER, Faulty, divides, takes_root
from tests.support.jobs import (
    NAN,
    ROWS,
    WRAPPERS,
    Job,
    Net,
    indices,
    parallel,
    rank,
    watch,
)
from tests.support.loops import fit, live_tensors, only_culprit, points
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def most_outputs_alive(called, context, rollouts=0, data="another loader"):
    gc.disable()
    model, outputs, most = ddp_sentinel.wrap(parallel(Net(), "ddp")), [], 0

    def loss(x, y):
        with torch.no_grad():
            y = sum((model(x) for _ in range(rollouts)), y)
        return F.mse_loss(model(x), y)

    training, other = points(), points(steps=30)
    batches = {"another loader": other, "one that has started": iter(other), "the training loader": training}[data]
    fit(model, training, loss)
    model.train(not rollouts)
    for x, y in batches:
        with context():
            output = (model if called == "wrapper" else model.module)(x)
            F.mse_loss(output, y).item()
        outputs += [weakref.ref(output), weakref.ref(x)]
        del output, x, y
        most = max(most, sum(reference() is not None for reference in outputs))
    return most, sum(reference() is not None for reference in outputs)


@pytest.mark.parametrize("called", ["wrapper", "module"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_leaves_nothing(called, context):
    assert run_ranks(1, most_outputs_alive, called, context) == [(1, 0)]


@pytest.mark.parametrize("context", [torch.no_grad, contextlib.nullcontext])
@pytest.mark.parametrize("data", ["one that has started", "the training loader"])
def test_so_does_one_in_a_loop_whose_rollouts_are_too_long_to_record(context, data):
    ((most, at_the_end),) = run_ranks(1, most_outputs_alive, "module", context, 40, data)
    assert most <= 2 and at_the_end == 0


class Cache:
    def __init__(self, tensor):
        self.layers = [types.SimpleNamespace(keys=tensor)]


def activations_alive_at_backward():
    gc.disable()
    head = nn.Sequential(nn.Identity()).requires_grad_(False)
    head.forward = lambda cache: cache.layers[0].keys + 1
    model, alive = ddp_sentinel.wrap(Net()), []
    for x, y in points(bad=NAN, guilty=0):
        hidden = model(x) + 1
        reference, loss = weakref.ref(hidden), (head(Cache(hidden)) - y).mean()
        del hidden
        alive.append(reference() is not None)
        if loss.isfinite():
            loss.backward()
    return alive


def test_an_activation_inside_an_argument_is_not_kept():
    assert run_ranks(0, activations_alive_at_backward) == [[False] * 5]


class Opaque:
    __slots__ = ("__weakref__", "data")

    def __init__(self, size):
        self.data = bytes(size)


MAKERS = {
    "tensor": lambda size: torch.zeros(size, dtype=torch.uint8),
    "view": lambda size: torch.zeros(size, dtype=torch.uint8)[:8],
    "numpy": lambda size: np.zeros(size, np.uint8),
    "opaque": Opaque,
}


def batches_alive(kind):
    gc.disable()
    model, made = ddp_sentinel.wrap(Net(), max_held_mib=16), []

    def collate(_):
        made.append(weakref.ref(item := MAKERS[kind](1 << 20)))
        return {"x": torch.ones(ROWS, 6), "payload": item}

    optimizer, most = torch.optim.SGD(model.parameters(), 0.1), 0
    for batch in DataLoader(range(60), collate_fn=collate):
        model(batch["x"]).mean().backward()
        most = max(most, sum(reference() is not None for reference in made))
    optimizer.step()
    del batch
    return most, sum(reference() is not None for reference in made)


@pytest.mark.parametrize("kind", MAKERS)
def test_batches_of_any_type_stay_within_the_budget(kind):
    ((most, after_the_step),) = run_ranks(0, batches_alive, kind)
    assert 8 <= most <= 16 and after_the_step == 0


def descriptors_while_skipping():
    model = ddp_sentinel.wrap(Net())
    loader = DataLoader(
        TensorDataset(*torch.randn(4, 200, 6)), num_workers=1, multiprocessing_context="fork", timeout=60
    )
    batches, counts = iter(loader), []
    for _ in range(150):
        next(batches)
        counts.append(psutil.Process().num_fds())
    fit(model, [(next(batches)[0], torch.ones(1, 3))])
    return max(counts) - counts[0], psutil.Process().num_fds() - counts[0]


def test_skipped_batches_hold_few_descriptors():
    ((most, after_a_step),) = run_ranks(0, descriptors_while_skipping)
    assert most <= 48 and after_a_step <= 8


def accumulates(bad_micro_batch, count, budget):
    model = ddp_sentinel.wrap(Faulty(takes_root), max_held_mib=budget)
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(count * ROWS, 6)
    data[bad_micro_batch * ROWS + 1] = TRIGGER
    model = ddp_sentinel.wrap(DDP(model))
    for number, x in enumerate(DataLoader(data, ROWS)):
        with model.no_sync() if number < count - 1 else contextlib.nullcontext():
            for _ in range(40):
                x = x * 1
            model(x).mean().backward()
    optimizer.step()
    return all(bool(parameter.isfinite().all()) for parameter in model.parameters())


def test_the_last_256_micro_batches_of_a_long_step_are_diagnosed():
    culprit = only_culprit(run_ranks(1, accumulates, 345, 600, 256), step=0)
    assert (culprit.micro_batch, indices(culprit), culprit.verdict) == (345, [345 * ROWS + 1], "data")


@pytest.mark.parametrize(("count", "budget"), [(300, 256), (6, 0)])
def test_a_micro_batch_that_is_no_longer_held_accuses_nobody(count, budget):
    results = run_ranks(1, accumulates, 1, count, budget)
    assert results == [True] and only_culprit(results, step=0).verdict == "unknown"


def guilty_rank_holds_nothing():
    options, plant = {"max_held_mib": 0 if rank() == 1 else 64}, {(1, 4 * ROWS): TRIGGER}
    return Job("fsdp2", model=lambda: Faulty(divides), plant=plant, accumulate=2, options=options)


def test_a_sharded_replay_says_which_rank_has_let_its_batch_go():
    reason = watch(2, guilty_rank_holds_nothing)[0].culprit.reason
    assert "on rank 1, " in reason and "max_held_mib" in reason


def with_a_new_teacher_for_each_micro_batch(is_a_slice):
    model, alive = ddp_sentinel.wrap(DDP(Faulty(takes_root)), max_held_mib=1), weakref.WeakSet()
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(20 * ROWS, 6)

    def teacher():
        return nn.Sequential(nn.Linear(6, 8192), nn.Linear(8192, 3), nn.Tanh()).requires_grad_(False)

    data[(5 if is_a_slice else 18) * ROWS + 1], whole = TRIGGER, teacher()
    for number, x in enumerate(DataLoader(data, ROWS)):
        alive.add(new := whole[:2] if is_a_slice else teacher())
        most_alive = len(alive)
        with model.no_sync() if number < 19 else contextlib.nullcontext():
            (model(x) - new(x)).mean().backward()
    optimizer.step()
    return most_alive


@pytest.mark.parametrize(("is_a_slice", "bad_micro_batch", "most_alive"), [(False, 18, 4), (True, 5, 20)])
def test_modules_that_the_loop_drops_stay_within_the_budget(is_a_slice, bad_micro_batch, most_alive):
    results = run_ranks(1, with_a_new_teacher_for_each_micro_batch, is_a_slice)
    assert results[0] <= most_alive and indices(only_culprit(results, step=0)) == [bad_micro_batch * ROWS + 1]


def without_a_budget():
    model = ddp_sentinel.wrap(Net(), max_held_mib=0)
    fit(model, ((x.clone(), y.clone()) for x, y in points(NAN, guilty=0)))


def test_past_the_budget_the_indices_are_kept():
    culprit = only_culprit(run_ranks(0, without_a_budget))
    assert [sample.index for sample in culprit.batch] == list(range(2 * ROWS, 3 * ROWS))


def freed_at_once(options, ends_in_mid_step):
    gc.disable()
    keeper, freed = ddp_sentinel.wrap(Net()), []
    for _ in range(3):
        model, loader = ddp_sentinel.wrap(DDP(Net(nn.BatchNorm1d(10)), **options)), points(TRIGGER)
        fit(model, loader)
        if ends_in_mid_step:
            model(torch.ones(2, 6)) * model.module.last.bias
        references = [
            weakref.ref(thing) for thing in (model.module.last.bias, model.module.middle.running_mean, loader.dataset)
        ]
        del model, loader
        freed.append([reference() is None for reference in references])
    return freed, keeper is not None


@pytest.mark.parametrize("ends_in_mid_step", [False, True])
@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}])
def test_a_deleted_model_and_dataset_are_freed_at_once(options, ends_in_mid_step):
    for freed, _ in run_ranks(3, freed_at_once, options, ends_in_mid_step):
        assert freed[1:] == [[True] * 3] * 2  # The first is kept by the frames of torch's lazy imports.


def tensors_around_an_incident(wrapper, fault):
    model = ddp_sentinel.wrap(parallel(Faulty(fault), wrapper))
    optimizer, counts = torch.optim.SGD(model.parameters(), 0.1), []
    fit(model, points(TRIGGER), optimizer=optimizer)  # torch fills its own caches in the first diagnosis.
    gc.collect()
    gc.disable()
    for bad in (None, TRIGGER):
        fit(model, ((x.mul_(1), y) for x, y in points(bad)), optimizer=optimizer)
        dist.barrier()
        time.sleep(0.3)  # gloo's threads let go of a collective's tensors a moment after it ends.
        counts.append(len(live_tensors()))
    return counts


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("fault", [divides, takes_root])
def test_a_diagnosis_leaves_no_tensor_behind(wrapper, fault):
    results = run_ranks(2, tensors_around_an_incident, wrapper, fault)
    assert [incident.culprits[0].verdict for incident in results.incidents()] == ["data"] * 2
    assert all(after <= before for before, after in results), results


def batches_alive_after_the_model():
    gc.disable()
    fit(ddp_sentinel.wrap(parallel(Net(), "ddp")), points())
    seen = [weakref.ref(x) for x, _ in itertools.islice(points(steps=30), 20)]
    return sum(reference() is not None for reference in seen)


def test_no_batches_pile_up_once_the_model_is_deleted():
    assert run_ranks(1, batches_alive_after_the_model)[0] <= 1
