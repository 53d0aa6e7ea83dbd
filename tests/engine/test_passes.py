"""A loop that clears its gradients with no update may start another pass of the step, or a new step."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import ShardingStrategy
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from tests.support.jobs import NAN, ROWS, Net, digest, indices, parallel, rank
from tests.support.loops import BAD, only_culprit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks

STEPS, BAD_STEP = 15, 12


class KeepsStatistics(Net):
    """A NaN input reaches only its buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1)
        return super().forward(x.nan_to_num())


def sharpness_aware(subtracts, spoils="all"):
    net = Net(nn.BatchNorm1d(10)) if spoils == "all" else KeepsStatistics()
    model = ddp_sentinel.wrap(parallel(net, "ddp", broadcast_buffers=spoils == "all"))
    optimizer, weights, moved = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters()), []
    for x, y in points(NAN):
        before = [weight.detach().clone() for weight in weights]
        F.mse_loss(model(x), y).backward()
        shifts = [0.05 * weight.grad for weight in weights]
        torch._foreach_add_([weight.data for weight in weights], shifts)
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        for weight, old, shift in zip(weights, before, shifts, strict=True):
            weight.data.copy_(weight.data - shift if subtracts else old)
        optimizer.step()
        optimizer.zero_grad()
        moved.append(digest(weights) != digest(before))
    return moved, all(bool(tensor.isfinite().all()) for tensor in model.state_dict().values())


@pytest.mark.parametrize(("subtracts", "spoils"), [(False, "all"), (True, "all"), (False, "a buffer")])
def test_two_passes_over_a_bad_sample_are_one_skipped_step(subtracts, spoils):
    results = run_ranks(2, sharpness_aware, subtracts, spoils)
    assert results == [([True, True, False, True, True], True)] * 2 and indices(only_culprit(results)) == [BAD]


def batches_of_two(bad, has_loader, steps=STEPS):
    """`bad` maps (rank, step, micro-batch) to a factor for one sample."""
    x, y = points(steps=2 * steps).dataset.tensors
    for (guilty, step, micro_batch), factor in bad.items():
        for field in (x, y) if guilty == rank() else ():
            field[(2 * step + micro_batch) * ROWS] *= factor
    loader = DataLoader(TensorDataset(x, y), 2 * ROWS)
    return loader if has_loader else zip(x.split(2 * ROWS), y.split(2 * ROWS), strict=True)


def accumulate(model, x, y):
    for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
        F.mse_loss(model(part), target).backward()


def climbs(how, spikes="skip"):
    parts = [nn.Linear(6, 6), Net()] if how == "two models" else [Net(nn.BatchNorm1d(10))]
    watched = [ddp_sentinel.wrap(parallel(part, "ddp"), spikes=spikes) for part in parts]
    model, moved = nn.Sequential(*watched), []
    optimizer, weights = torch.optim.Adam(model.parameters(), 0.01), list(model.parameters())
    steps = BAD_STEP - 1 if how == "join" and rank() == 0 else STEPS
    with watched[0].join() if how == "join" else contextlib.nullcontext():
        for x, y in batches_of_two({(1, BAD_STEP, 1): 1e6}, how != "no loader", steps):
            before, state = [weight.detach().clone() for weight in weights], digest(weights, list(model.buffers()))
            accumulate(model, x, y)
            torch._foreach_add_([weight.data for weight in weights], [1e-3 * weight.grad.sign() for weight in weights])
            optimizer.zero_grad()
            accumulate(model, x, y)
            torch._foreach_copy_([weight.data for weight in weights], before)
            if how != "drops the step itself" or len(moved) != BAD_STEP:
                optimizer.step()
            optimizer.zero_grad()
            moved.append(digest(weights, list(model.buffers())) != state)
    return [step for step, has_moved in enumerate(moved) if not has_moved], ddp_sentinel.of(watched[-1]).step


@pytest.mark.parametrize("how", ["no loader", "two models", "join", "drops the step itself"])
def test_two_passes_over_a_spike_in_the_second_micro_batch_are_one_skipped_step(how):
    results = run_ranks(2, climbs, how)
    assert results[1] == ([BAD_STEP], STEPS) and only_culprit(results, BAD_STEP).rank == 1


def test_the_second_pass_over_an_observed_spike_leaves_its_verdict_alone():
    results = run_ranks(2, climbs, "one model", "observe")
    assert only_culprit(results, BAD_STEP, "observed").verdict == "data"


def guards_itself(bad, goes_back, same_batch=False):
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"), spikes="skip")
    optimizer, weights, unmoved = torch.optim.SGD(model.parameters(), 0.01), list(model.parameters()), []
    batches = list(batches_of_two(bad, has_loader=False))
    for step, (x, y) in enumerate(batches):
        accumulate(model, batches[0][0] if same_batch else x, y)
        if nn.utils.get_total_norm([weight.grad for weight in weights]) < 100:
            before = digest(weights)
            optimizer.step()
            unmoved += [step] * (digest(weights) == before)
        elif goes_back:
            torch._foreach_mul_([weight.data for weight in weights], 0.5)
        optimizer.zero_grad()
    return unmoved, ddp_sentinel.of(model).step


@pytest.mark.parametrize(("micro_batch", "factor"), [(0, NAN), (1, 1e6)])
def test_bad_steps_in_a_row_on_other_data_are_told_apart_without_a_loader(micro_batch, factor):
    bad = {(1, BAD_STEP, micro_batch): factor, (0, BAD_STEP + 1, micro_batch): factor}
    results = run_ranks(2, guards_itself, bad, False)
    assert results == [([], STEPS)] * 2
    assert [(each.step, each.culprits[0].rank) for each in results.incidents()] == [(BAD_STEP, 1), (BAD_STEP + 1, 0)]


def with_one_hot_batches():
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(5):
        loss = model(torch.eye(6).roll(step, 0)).mean() * (NAN if step in (2, 3) else 1)
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()


def test_inputs_with_the_same_values_in_another_order_are_other_data():
    assert [incident.step for incident in run_ranks(1, with_one_hot_batches).incidents()] == [2, 3]


@pytest.mark.parametrize("same_batch", [False, True])
def test_a_loop_that_mends_its_weights_after_a_bad_step_keeps_its_next_update(same_batch):
    assert run_ranks(2, guards_itself, {(1, BAD_STEP, 1): NAN}, True, same_batch) == [([], STEPS)] * 2


def combines_tasks(wrapper):
    model, unmoved = ddp_sentinel.wrap(parallel(Net(), wrapper), spikes="skip"), []
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.01), list(model.parameters())
    for step, (x, y) in enumerate(points(steps=STEPS)):
        tasks, before = [], digest(weights)
        for factor in (1e6 if (rank(), step) == (1, BAD_STEP) else 1, 1, 1):
            optimizer.zero_grad()
            F.mse_loss(model(x), y * factor).backward()
            tasks.append([weight.grad.clone() for weight in weights])
        for weight, *gradients in zip(weights, *tasks, strict=True):
            weight.grad = sum(gradients[1:], gradients[0])
        optimizer.step()
        optimizer.zero_grad()
        unmoved += [step] * (digest(weights) == before)
    return unmoved, ddp_sentinel.of(model).step


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_spike_that_the_loop_combines_with_other_gradients_is_left_out(wrapper):
    results = run_ranks(2, combines_tasks, wrapper)
    assert results == [([BAD_STEP], STEPS)] * 2 and only_culprit(results, BAD_STEP).rank == 1


def climbs_once(wrapper, first_only):
    """Two models, of which only the first has a spike."""
    models = [ddp_sentinel.wrap(parallel(Net(), wrapper), spikes="skip") for _ in range(2)]
    optimizers, unmoved = [torch.optim.SGD(model.parameters(), 0.01) for model in models], []
    weights = [weight for model in models for weight in model.parameters()]
    for step, (x, y) in enumerate(points(steps=STEPS)):
        before, states = [weight.detach().clone() for weight in weights], [digest(list(m.parameters())) for m in models]
        for is_first in (True, False):
            is_bad, output = (rank(), step) == (1, BAD_STEP) and (is_first or not first_only), models[0](x)
            output.register_hook(lambda gradient, factor=1e6 if is_bad else 1: gradient * factor)
            for optimizer in optimizers:
                optimizer.zero_grad()
            F.mse_loss(output + models[1](x), y).backward()
            with torch.no_grad():
                for weight, old in zip(weights, before, strict=True):
                    weight.copy_(old + 1e-3 * weight.grad.sign() if is_first else old)
        for optimizer in optimizers:
            optimizer.step()
        unmoved += [
            step for model, state in zip(models, states, strict=True) if digest(list(model.parameters())) == state
        ]
    return unmoved, [ddp_sentinel.of(model).step for model in models]


@pytest.mark.parametrize(("wrapper", "first_only"), [("ddp", True), ("ddp", False), ("fsdp2", True)])
def test_a_sound_second_pass_keeps_the_skip_if_the_weights_are_moved_back(wrapper, first_only):
    results = run_ranks(2, climbs_once, wrapper, first_only)
    assert results == [([BAD_STEP] * 2, [STEPS] * 2)] * 2 and only_culprit(results, BAD_STEP).rank == 1


def reloads():
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"))
    optimizer, checkpoint = torch.optim.SGD(model.parameters(), 0.01), copy.deepcopy(model.state_dict())
    for x, y in batches_of_two({(1, 3, 0): NAN, (0, 4, 0): NAN}, has_loader=False, steps=7):
        optimizer.zero_grad()
        accumulate(model, x, y)
        if nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).isfinite():
            optimizer.step()
        else:
            model.load_state_dict(checkpoint)


def test_a_fault_on_other_data_after_a_reload_is_a_new_incident():
    assert [(each.step, each.culprits[0].rank) for each in run_ranks(2, reloads).incidents()] == [(3, 1), (4, 0)]


class TakesAnExtra(Net):
    def forward(self, x, extra):
        return super().forward(x)


def climbs_with_a_quantized_input():
    model = ddp_sentinel.wrap(parallel(TakesAnExtra(), "ddp"))
    optimizer, extra = (
        torch.optim.SGD(model.parameters(), 0.01),
        torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.qint8),
    )
    for x, y in batches_of_two({(0, 2, 0): NAN}, has_loader=False, steps=4):
        for _ in range(2):
            optimizer.zero_grad()
            F.mse_loss(model(x, extra), y).backward()
        optimizer.step()


def test_inputs_that_cannot_be_compared_count_as_the_same():
    results = run_ranks(1, climbs_with_a_quantized_input)
    assert only_culprit(results).rank == 0 and "failed" not in results.log


def climbs_on_one_rank():
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"), spikes="skip")
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.01), list(model.parameters())
    for step, (x, y) in enumerate(points(steps=STEPS)):
        before = [weight.detach().clone() for weight in weights]
        (loss := F.mse_loss(model(x), y) * (1e6 if (rank(), step) == (1, BAD_STEP) else 1)).backward()
        for weight in weights if loss < 100 else ():
            weight.data.add_(1e-3 * weight.grad.sign())
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        torch._foreach_copy_([weight.data for weight in weights], before)
        optimizer.step()
        optimizer.zero_grad()
    return digest(weights), ddp_sentinel.of(model).step


def test_the_ranks_agree_on_a_second_pass_that_only_one_has_moved_its_weights_for():
    first, second = run_ranks(2, climbs_on_one_rank)
    assert first == second and first[1] == STEPS


def climbs_under_join(where):
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"), spikes="skip")
    optimizer, weights, unmoved = torch.optim.SGD(model.parameters(), 0.01), list(model.parameters()), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(model.join())
        if where == "after":
            stack.close()
        for step, (x, y) in enumerate(points(steps=STEPS - 4 * (where == "uneven" and rank() == 0))):
            before = [weight.detach().clone() for weight in weights]
            (F.mse_loss(model(x), y) * (1e6 if (rank(), step) == (1, BAD_STEP) else 1)).backward()
            torch._foreach_add_([weight.data for weight in weights], [1e-3 * weight.grad.sign() for weight in weights])
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            torch._foreach_copy_([weight.data for weight in weights], before)
            optimizer.step()
            optimizer.zero_grad()
            unmoved += [step] * (digest(weights) == digest(before))
    return unmoved, ddp_sentinel.of(model).step


@pytest.mark.parametrize("where", ["even", "uneven", "after"])
def test_a_sound_second_pass_stays_in_its_skipped_step_under_join(where):
    results = run_ranks(2, climbs_under_join, where)
    assert results[1] == ([BAD_STEP], STEPS) and only_culprit(results, BAD_STEP).rank == 1


def with_gathered_weights(wrap, leave_out):
    """Under SHARD_GRAD_OP the modules hold views of the whole weights when backward starts."""
    model = wrap(parallel(Net(), "fsdp1", sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, y) in enumerate(list(batches_of_two({(1, 2, 0): NAN}, has_loader=True, steps=5))):
        optimizer.zero_grad()
        accumulate(model, x, y)
        if step != 2:
            optimizer.step()
    return list(model.parameters())


def test_weights_that_fsdp_has_gathered_have_not_been_moved():
    assert run_ranks(2, twice, with_gathered_weights) == [True, True]
