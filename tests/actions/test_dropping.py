"""The `drop` policy: the update is that of the innocent micro-batches' mean, or there is none."""

import contextlib
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.nn import all_reduce
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from ddp_sentinel.node import counters
from ddp_sentinel.report import terminal
from tests.support.jobs import NAN, ROWS, Job, Net, assert_same_bits, no_sync, parallel, rank, regress, watch
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks
DROP = {"policy": "drop"}


class Sloped(Net):
    def __init__(self, middle=None):
        super().__init__(middle)
        self.gain = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.gain.weight)

    def forward(self, x, level):
        return super().forward(x) + self.gain(level).sqrt()


@dataclasses.dataclass
class Loop:
    """`faults` maps (rank, step, micro-batch) to `input`, or to `slope`, which spoils one gradient and no loss."""

    wrapper: str = "ddp"
    faults: dict = dataclasses.field(default_factory=dict)
    accumulate: int = 1
    syncs_always: bool = False
    scaled: bool = False
    outside: bool = False
    norm: bool = False
    wrapper_options: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    steps: int = 4
    set_to_none: bool = True

    def loader(self, is_faulty):
        generator, size = torch.Generator().manual_seed(rank()), self.steps * self.accumulate * ROWS
        x, y = torch.randn(size, 6, generator=generator), torch.randn(size, 3, generator=generator)
        level = torch.ones(size, 1)
        for (guilty, step, micro), fault in self.faults.items():
            if is_faulty and guilty == rank():
                field, value = {"input": (x, NAN), "slope": (level, 0), "huge": (y, 1e30)}[fault]
                field[(step * self.accumulate + micro) * ROWS + 1] = value
        return iter(DataLoader(TensorDataset(x, level, y), ROWS))

    def weight(self, step, micro):
        """Of a micro-batch's loss, in a run that does by hand what the policy does."""
        total = self.accumulate * max(dist.get_world_size() if dist.is_initialized() else 1, 1)
        lost = sum(at == step for _, at, _ in self.faults)
        return 0 if (rank(), step, micro) in self.faults else total / (total - lost)

    def run(self, watched):
        torch.manual_seed(0)
        model = parallel(Sloped(nn.BatchNorm1d(10) if self.norm else None), self.wrapper, **self.wrapper_options)
        sentinel = ddp_sentinel.of(ddp_sentinel.wrap(model, **DROP | self.options)) if watched else None
        temperature = nn.Parameter(torch.ones(()), requires_grad=self.outside)
        optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1, 0.9, foreach=False)
        scaler, batches = torch.amp.GradScaler("cpu", enabled=self.scaled), self.loader(watched)
        incidents, norms = [], []
        for step in range(self.steps):
            for micro in range(self.accumulate):
                syncs = self.syncs_always or self.wrapper == "plain" or micro == self.accumulate - 1
                with contextlib.nullcontext() if syncs else no_sync(model):
                    x, level, y = next(batches)
                    loss = F.mse_loss(model(x, level) * temperature, y) / self.accumulate
                    scaler.scale(loss if watched else loss * self.weight(step, micro)).backward()
                if watched and sentinel.last_incident not in (None, *incidents):
                    incidents.append(sentinel.last_incident)
            scaler.unscale_(optimizer)
            is_fsdp1 = isinstance(model, FullyShardedDataParallel)
            norm = model.clip_grad_norm_(1.0) if is_fsdp1 else nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            norms.append(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(self.set_to_none)
        weights = [getattr(p, "_local_tensor", p).detach().reshape(-1) for p in (*model.parameters(), temperature)]
        assert all(buffer.isfinite().all() for buffer in model.buffers())
        if watched:
            sentinel.close()
        return torch.cat(weights), norms, torch.rand(()).item(), scaler.get_scale(), incidents


def both(loop):
    return loop.run(False), loop.run(True), counters.current


def assert_dropped(world, loop):
    ranks = run_ranks(world, both, loop)
    for number, (reference, (weights, norms, draw, scale, incidents), metrics) in enumerate(ranks):
        assert {(incident.action, incident.skip_reason) for incident in incidents} == {("dropped", None)}, ranks.log
        torch.testing.assert_close(weights, reference[0], rtol=1e-4, atol=1e-6)
        assert norms == pytest.approx(reference[1], rel=1e-4) and (draw, scale) == reference[2:4]
        assert (metrics.skipped_steps, metrics.dropped_steps) == (0, len({step for _, step, _ in loop.faults}))
        assert metrics.dropped_micro_batches == sum(guilty == number for guilty, _, _ in loop.faults)
    assert "ddp-sentinel: warning" not in ranks.log
    return ranks


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("fault", ["input", "slope"])
def test_one_rank_of_three(wrapper, fault):
    ranks = assert_dropped(3, Loop(wrapper, {(1, 2, 0): fault}))
    (incident,) = ranks.incidents()
    assert incident.dropped == {"micro_batches": 1, "of": 3} and [c.rank for c in incident.culprits] == [1]
    assert "step 2 updated without 1 of 3 micro-batches: non-finite" in ranks.log


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("syncs_always", [False, True], ids=["no_sync", "every backward syncs"])
def test_accumulation_keeps_the_guilty_ranks_other_micro_batches(wrapper, syncs_always):
    faults = {(1, 1, 0): "slope", (0, 2, 1): "input", (1, 2, 2): "slope", (0, 3, 2): "input"}
    assert_dropped(2, Loop(wrapper, faults, accumulate=3, syncs_always=syncs_always))


@pytest.mark.parametrize(
    "variant",
    [
        {"scaled": True},
        {"outside": True},
        {"norm": True},
        {"options": {"diagnose": "off"}},
        {"options": {"max_skips": 0}},
        {"wrapper_options": {"gradient_as_bucket_view": True}},
        {"wrapper_options": {"find_unused_parameters": True}},
        {"wrapper_options": {"static_graph": True}, "syncs_always": True},
    ],
    ids=str,
)
def test_variants_of_ddp(variant):
    assert_dropped(3, Loop("ddp", {(0, 1, 1): "input", (2, 2, 0): "slope"}, accumulate=2, **variant))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_gradients_that_are_zeroed_in_place(wrapper):
    assert_dropped(2, Loop(wrapper, {(1, 2, 1): "input"}, accumulate=2, syncs_always=True, set_to_none=False))


def test_hybrid_sharding():
    assert_dropped(4, Loop("hybrid2", {(3, 1, 0): "slope"}, accumulate=2))


def test_a_gradient_that_is_finite_and_overflows_its_norm():
    assert_dropped(2, Loop("ddp", {(1, 1, 0): "huge"}, accumulate=2))


@pytest.mark.parametrize("micro", range(3))
def test_one_process_that_accumulates(micro):
    assert_dropped(0, Loop("plain", {(0, 2, micro): "input"}, accumulate=3))


def healthy(wrapper):
    return Job(wrapper, accumulate=2, options=DROP)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_healthy_job_keeps_its_bits(wrapper):
    assert_same_bits(2, healthy, wrapper)


class Mixes(nn.Module):
    def forward(self, x):
        return x + all_reduce(x.mean(0)) / 2


class Counts(nn.Module):
    """Its loss is the same each time, and its gradient is not."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.detach() + (x - x.detach()) * self.calls


def with_a_hook(model):
    model.module.first.weight.register_hook(lambda gradient: gradient * 2)
    return model


def with_a_reduction(model):
    model.register_comm_hook(None, lambda state, bucket: default_hooks.allreduce_hook(state, bucket))
    return model


class Drifts(Counts):
    def forward(self, x):
        self.calls += 1
        return x + self.calls


INEXACT = {
    "no micro-batch of the step is innocent": {"plant": {(0, 2 * ROWS): NAN, (1, 2 * ROWS): NAN}},
    "collective": {"model": lambda: Net(Mixes())},
    "another loss": {"model": lambda: Net(Drifts())},
    "other gradients": {"model": lambda: Net(Counts())},
    "gradient hook": {"before_wrap": with_a_hook},
    "reduced in a way of your own": {"after_wrap": with_a_reduction},
}


def inexact(reason, accumulate):
    plant = {(1, 2 * accumulate * ROWS): NAN}
    return Job(**{"plant": plant, "options": DROP, "accumulate": accumulate} | INEXACT[reason])


@pytest.mark.parametrize(("reason", "accumulate"), [*((reason, 1) for reason in INEXACT), ("collective", 2)])
def test_what_would_not_be_exact_is_skipped_with_the_reason(reason, accumulate):
    for result in assert_same_bits(2, inexact, reason, accumulate, leave_out=[2]):
        (incident,) = result.incidents
        assert incident.action == "skipped" and reason in incident.skip_reason
        assert f"no drop  {incident.skip_reason}" in terminal.block(incident, None)


def two_losses():
    def loss(model, batch):
        first = regress(model, batch)
        second = first * 2
        first.backward(retain_graph=True)
        return second

    return Job("plain", loss=loss, options=DROP, accumulate=2, sync_every_backward=True, plant={(0, 5 * ROWS): NAN})


def test_several_backward_passes_of_one_forward_are_no_micro_batches():
    assert "follow one forward" in watch(0, two_losses)[0].incidents[0].skip_reason


def often_bad(guilty_in):
    plant = {(guilty, step * ROWS): NAN for step in range(60) for guilty in guilty_in(step)}
    return Job(plant=plant, steps=60, options=DROP | {"diagnose": "off", "capsules": "off"})


def always_one(step):
    return [1]


def in_turns(step):
    return [step % 2]


def half_of_the_steps(step):
    return [1] * (step % 2)


@pytest.mark.parametrize(
    ("guilty_in", "world", "reason"),
    [(always_one, 4, "90% of rank 1's micro-batches"), (in_turns, 2, "45% of all"), (half_of_the_steps, 2, None)],
)
def test_dropping_too_much_for_too_long_halts(guilty_in, world, reason):
    for result in watch(world, often_bad, guilty_in):
        assert result.finite and (result.halted is None) == (reason is None)
        assert reason is None or (result.halted.step == 45 and reason in result.halted.halt_reason)


def refused_under_a_scaler(policy):
    plant, scaler = {(1, 2 * ROWS): NAN}, lambda: torch.amp.GradScaler("cpu")
    return Job(model=lambda: Net(Drifts()), plant=plant, scaler=scaler, options={"policy": policy})


def test_a_drop_that_is_given_up_ends_as_a_skip_does():
    dropping, skipping = (watch(2, refused_under_a_scaler, policy)[0] for policy in ("drop", "skip"))
    assert (dropping.bits, dropping.scale) == (skipping.bits, skipping.scale) and dropping.scale == 2**15


def beside_the_micro_batches(wrapper, what):
    """Return the incident of step 1, and the gradient of a parameter that only a penalty reaches."""
    model = ddp_sentinel.wrap(parallel(Net(), wrapper), **DROP)
    optimizer, parameters = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    batches = iter(Job(accumulate=2, plant={(rank() or -(wrapper != "plain"), 3 * ROWS): NAN}).loader())
    for _ in range(2):
        if what == "penalty first":
            parameters[0].sum().backward()
        for _ in range(2):
            regress(model, next(batches)).backward()
            if what == "clips each":
                nn.utils.clip_grad_norm_(parameters, 0.1)
        before = parameters[0].grad.clone()
        if what == "penalty last":
            parameters[0].sum().backward()
        added = parameters[0].grad - before
        optimizer.step()
        for parameter in parameters[what == "keeps some" :]:
            parameter.grad = None
    return ddp_sentinel.of(model).last_incident, getattr(added, "_local_tensor", added)


@pytest.mark.parametrize(
    ("wrapper", "what"),
    [
        *itertools.product(["plain", "ddp"], ["penalty first", "clips each", "keeps some"]),
        ("fsdp2", "keeps some"),
    ],
)
def test_gradients_that_no_replay_would_make_again_are_not_lost(wrapper, what):
    for incident, _ in run_ranks(0 if wrapper == "plain" else 2, beside_the_micro_batches, wrapper, what):
        assert incident.action == "skipped" and incident.skip_reason


@pytest.mark.parametrize(("wrapper", "world"), [("plain", 0), ("ddp", 2)])
def test_a_penalty_after_a_drop_is_not_scaled(wrapper, world):
    for incident, added in run_ranks(world, beside_the_micro_batches, wrapper, "penalty last"):
        assert incident.action == "dropped" and torch.allclose(added, torch.ones(()))
