"""Replicas that should be equal and are not."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import ShardingStrategy
from torch.nn.parallel import DistributedDataParallel

import ddp_sentinel
from ddp_sentinel.compat.fingerprint import fingerprint
from tests.support.jobs import NAN, ROWS, Job, Net, assert_same_bits, indices, no_sync, rank, regress, watch
from tests.support.proof import without_proof
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks
OFTEN = {"drift_every": 4}


def swap(values, first, second):
    values[[first, second]] = values[[second, first]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("size", [64, 1 << 17])
def test_the_checksum_sees_what_a_sum_and_an_xor_miss(dtype, size):
    original = torch.randn(size, generator=torch.Generator().manual_seed(0))
    changes = [
        lambda v: None,
        lambda v: v[3].neg_(),
        lambda v: v[3:5].neg_(),
        lambda v: v.neg_(),
        lambda v: swap(v, 1, 2),
        lambda v: swap(v, 1, min(4094, size - 1)),
        lambda v: swap(v.view(-1, 8), 0, 1),
    ]
    sums = set()
    for change in changes:
        change(values := original.clone())
        sums.add(int(fingerprint([values.to(dtype), original.to(dtype)], values.device)) >> 15)
    assert len(sums) == len(changes)


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor).data


def flipped(wrapper, guilty, options=None, wrapper_options=None, heals=False):
    def flip(model, step):
        weights = [local(p) for name, p in model.named_parameters() if name.endswith("weight") and "last" in name]
        if step == 2 and rank() in guilty:
            weights[0].view(-1)[rank()].neg_()
        if heals and step == 6:
            dist.broadcast(weights[0], 0)
        if heals and step == 10 and rank() in guilty:
            weights[0].view(-1)[0].neg_()

    return Job(wrapper, wrapper_options or {}, between_steps=flip, steps=14, options=OFTEN | (options or {}))


@pytest.mark.parametrize(
    ("wrapper", "world", "guilty", "odd"),
    [
        ("ddp", 3, [2], [2]),
        ("ddp", 3, [0], [0]),
        ("ddp", 2, [1], [0, 1]),
        ("ddp", 5, [1, 3], [1, 3]),
        ("hybrid1", 4, [2], [0, 2]),
        ("hybrid2", 4, [3], [1, 3]),
    ],
)
def test_the_odd_ranks_and_the_parameter_are_named_once(wrapper, world, guilty, odd):
    results = watch(world, flipped, wrapper, guilty)
    (incident,) = results.incidents()
    assert (incident.kind, incident.action, incident.step) == ("drift", "observed", 4)
    assert [(c.rank, c.parameters, c.samples) for c in incident.culprits] == [(r, ["last.weight"], []) for r in odd]
    assert {result.metrics.incidents["drift"] for result in results} == {1}
    assert "weights  last.weight" in results.log and "no cause shows" in results.log


def test_fsdp1_with_no_sharding():
    results = watch(3, flipped, "fsdp1", [1], None, {"sharding_strategy": ShardingStrategy.NO_SHARD})
    assert (results[0].culprit.rank, results[0].culprit.parameters) == (1, ["last.weight"])


def test_a_drift_that_was_mended_can_come_again():
    assert [incident.step for incident in watch(3, flipped, "ddp", [2], None, None, True).incidents()] == [4, 12]


def test_halt_and_off():
    for result in watch(3, flipped, "ddp", [2], {"drift": "halt"}):
        assert (result.halted.kind, result.halted.exit_code, result.culprit.rank) == ("drift", 65, 2)
    assert not watch(3, flipped, "ddp", [2], {"drift": "off"}).incidents()


def flipped_and_bad():
    job = flipped("ddp", [2])
    job.plant = {(0, 4 * ROWS): NAN}
    return job


def test_a_bad_step_does_not_hide_it():
    found = {(incident.step, incident.kind) for incident in watch(3, flipped_and_bad).incidents()}
    assert found == {(4, "non_finite"), (4, "drift")}


def flipped_to_a_huge_value():
    def flip(model, step):
        if (step, rank()) == (7, 1):
            model.module.last.weight.data[0, 0] = 1e37

    return Job(between_steps=flip, steps=14, options={"rollback_every": 3, "drift_every": 3, "max_skips": 2})


def test_a_huge_weight_on_one_replica_blames_no_sample_and_is_rolled_back():
    results = watch(3, flipped_to_a_huge_value)
    incidents = results.incidents()
    (drift,) = [incident for incident in incidents if incident.kind == "drift"]
    assert (drift.step, [(c.rank, c.parameters) for c in drift.culprits]) == (8, [(1, ["last.weight"])])
    assert not any(c.samples or c.verdict == "data" for incident in incidents for c in incident.culprits)
    assert (incidents[-1].restored_step, results[0].halted, results[0].steps) == (3, None, 14)


def unequal_rates():
    return Job(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.2 if rank() == 1 else 0.1))


def test_unequal_rates_show_in_the_first_steps():
    culprit = watch(3, unequal_rates)[0].culprit
    assert (culprit.rank, culprit.reason) == (1, "learning rates differ: 0.2 here, 0.1 on rank 0")


def frozen_first():
    model = Net()
    model.first.requires_grad_(False)
    return model


def unfrozen():
    def unfreeze(model, step):
        model.module.first.bias.requires_grad_(step >= 5)

    return Job(model=frozen_first, between_steps=unfreeze, steps=10, options=OFTEN)


def added():
    def add(model):
        model.module.middle = nn.PReLU()
        return model

    return Job(after_wrap=add)


@pytest.mark.parametrize(("build", "name"), [(unfrozen, "first.bias"), (added, "middle.weight")])
def test_a_parameter_that_the_wrapper_does_not_know(build, name):
    results = watch(2, build)
    (incident,) = results.incidents()
    assert all(c.parameters == [name] and "unfrozen or added" in c.reason for c in incident.culprits)
    assert results.log.index(f"warning: each rank trains its own {name}") < results.log.index("weights differ")


def flipped_and_frozen():
    def flip(model, step):
        if (step, rank()) == (3, 1):
            model.module.first.weight.data[0, 0].neg_()

    return Job(model=frozen_first, between_steps=flip, options=OFTEN)


def test_a_frozen_weight_is_compared_too():
    assert watch(3, flipped_and_frozen)[0].culprit.parameters == ["first.weight"]


def goes_round(options=None, plant=None, wrapper_options=None):
    def loss(model, batch):
        return regress(model.module, batch)

    return Job("ddp", wrapper_options or {}, loss=loss, options=options or {}, plant=plant or {})


@pytest.mark.parametrize("wrapper_options", [{}, {"gradient_as_bucket_view": True}], ids=["comm hook", "tensor hooks"])
def test_a_forward_that_goes_round_the_wrapper(wrapper_options):
    results = assert_same_bits_but_for_drift(3, goes_round, None, None, wrapper_options)
    (incident,) = results.incidents()
    assert [culprit.rank for culprit in incident.culprits] == [0, 1, 2]
    assert "went round the wrapper" in incident.culprits[0].reason and "last.bias" in incident.culprits[0].parameters
    assert "not protected: forward went round the wrapper" in results.log and results[0].steps == 6


def bare_and_watched(build, *args):
    reference, result = build(*args).run(watched=False), build(*args).run()
    assert reference.bits == result.bits
    return result


def assert_same_bits_but_for_drift(world, build, *args):
    return run_ranks(world, bare_and_watched, build, *args)


def test_each_rank_still_keeps_a_nan_from_its_weights():
    results = watch(2, goes_round, {"drift": "off"}, {(1, 2 * ROWS + 1): NAN})
    (incident,) = results.incidents()
    assert all(result.finite for result in results) and (incident.step, incident.action) == (2, "skipped")
    assert (incident.culprits[0].rank, indices(incident.culprits[0])) == (1, [2 * ROWS + 1])


def test_and_halts_on_endless_skips():
    results = watch(2, goes_round, {"drift": "off", "max_skips": 1}, {(1, step * ROWS): NAN for step in range(1, 6)})
    assert results[1].finite and "max_skips is 1" in results[1].halted.halt_reason


def one_update_under_no_sync():
    job = Job(steps=10, options=OFTEN)
    step, calls = job._step, iter(range(100))

    def sometimes_unsynced(model, *rest):
        if next(calls) != 5:
            return step(model, *rest)
        with no_sync(model):
            step(model, *rest)

    job._step = sometimes_unsynced
    return job


def test_an_update_under_no_sync():
    (incident,) = watch(2, one_update_under_no_sync).incidents()
    assert incident.step == 8 and "under no_sync" in incident.culprits[0].reason


def joined(momentum):
    model = ddp_sentinel.wrap(DistributedDataParallel(nn.Linear(2, 1)), drift_every=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum)
    for _ in range(2):
        with Join([model]):
            for _ in range(3 + 2 * rank()):
                optimizer.zero_grad()
                model(torch.randn(4, 2)).square().mean().backward()
                optimizer.step()


def test_join_parts_the_replicas_only_if_the_optimizer_has_state():
    assert not run_ranks(2, joined, 0).incidents()
    assert {"under Join" in i.culprits[0].reason for i in run_ranks(2, joined, 0.9).incidents()} == {True}


def hooked(hook, state=lambda: None):
    def register(model):
        model.register_comm_hook(state(), hook)
        return model

    return register


def ignoring():
    model = Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["last.weight"])
    return model


def with_an_expert(model):
    model.module.middle = nn.PReLU()
    model.module.middle.weight.allreduce = False
    return model


class KeepsAQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue = nn.Parameter(torch.zeros(10), requires_grad=False)

    def forward(self, x):
        self.queue.data.lerp_(x.detach().mean(0), 0.1)
        return x


class Renorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 10, max_norm=1.0)

    def forward(self, x):
        return x + self.table(torch.tensor([rank()]))


def local_sgd_state():
    return post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 3)


def with_weight_noise():
    """Each rank perturbs the weights for its forward and backward, and puts them back for the update."""
    job = Job()

    def step(model, optimizer, scaler, batches, left_out):
        kept = [parameter.detach().clone() for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)
        regress(model, next(batches)).backward()
        for parameter, values in zip(model.parameters(), kept, strict=True):
            parameter.data.copy_(values)
        optimizer.step()
        optimizer.zero_grad()

    job._step = step
    return job


def with_a_penalty():
    """It has a backward of its own, which DDP never sees."""
    job = Job()

    def step(model, optimizer, scaler, batches, left_out):
        regress(model, next(batches)).backward()
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
        optimizer.step()
        optimizer.zero_grad()

    job._step = step
    return job


ON_PURPOSE = {
    "penalty": with_a_penalty,
    "local SGD": lambda: Job(after_wrap=hooked(post_localSGD_hook.post_localSGD_hook, local_sgd_state)),
    "compression": lambda: Job(after_wrap=hooked(default_hooks.fp16_compress_hook)),
    "ignored": lambda: Job(model=ignoring),
    "expert": lambda: Job(after_wrap=with_an_expert),
    "queue": lambda: Job(model=lambda: Net(KeepsAQueue())),
    "max_norm": lambda: Job(model=lambda: Net(Renorms())),
    "weight noise": with_weight_noise,
    "hybrid1": lambda: Job("hybrid1"),
    "hybrid2": lambda: Job("hybrid2"),
}


def on_purpose(name):
    job = ON_PURPOSE[name]()
    job.options, job.steps = {"drift_every": 1}, 8
    return job


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_replicas_that_differ_on_purpose_or_not_at_all_stay_quiet(name):
    results = assert_same_bits(4 if "hybrid" in name else 2, on_purpose, name)
    assert "ddp-sentinel" not in without_proof(results.log)
