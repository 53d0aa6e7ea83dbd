"""Non-finite weights and optimizer state, and the checkpoints that must not hold them."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import ddp_sentinel
from tests.support.faults import BAD
from tests.support.jobs import (
    INF,
    NAN,
    WRAPPERS,
    Job,
    Net,
    absolute,
    assert_same_bits,
    huge_input,
    parallel,
    rank,
    regress,
    watch,
)
from tests.support.loops import fit, only_culprit, points
from tests.support.proof import without_proof
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def bad_from_the_start(wrapper, name, value):
    def model():
        net = Net(nn.BatchNorm1d(10))
        net.state_dict()[name].view(-1)[-1] = value
        return net

    return Job(wrapper, model=model)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("name", "value"), [("last.bias", NAN), ("first.weight", INF), ("middle.running_var", NAN)])
def test_bad_state_at_the_start(wrapper, name, value):
    halted = watch(2, bad_from_the_start, wrapper, name, value)[0].halted
    assert halted.step == 0 and halted.culprits
    assert {(c.stage, c.verdict, *c.parameters, *c.buffers) for c in halted.culprits} == {("state", "state", name)}
    assert wrapper != "fsdp2" or "running" in name or [culprit.rank for culprit in halted.culprits] == [1]


def intended_infs():
    class Masked(Net):
        def __init__(self):
            super().__init__()
            self.mask = nn.Parameter(torch.tensor([0, 0, -INF]), requires_grad=False)
            self.register_buffer("best", torch.tensor(NAN))

        def forward(self, x):
            return (super().forward(x) + self.mask).softmax(-1)

    return Job(model=Masked, plant={(1, BAD): NAN})


def test_values_that_are_there_on_purpose_are_no_bad_state():
    assert assert_same_bits(2, intended_infs, leave_out=[2])[0].culprit.stage == "input"


def corrupted_later(how):
    def corrupt(model, step):
        if step == 4 and how == "load":
            model.load_state_dict(model.state_dict() | {"module.last.bias": torch.full((3,), NAN)})
        elif step == 4 and rank() == 1:
            model.module.last.bias.data[0] = NAN

    return Job(between_steps=corrupt)


@pytest.mark.parametrize(("how", "ranks"), [("load", [0, 1]), ("write", [1])])
def test_weights_that_no_update_spoiled(how, ranks):
    halted = watch(2, corrupted_later, how)[0].halted
    assert halted.step == 4
    assert [(c.rank, c.stage, c.parameters, c.samples) for c in halted.culprits] == [
        (r, "state", ["last.bias"], []) for r in ranks
    ]


def adam_in_fp16():
    def loss(model, batch):
        return model(batch[0][:, 0].gt(0).long()).float().square().mean()

    return Job(model=lambda: nn.Embedding(4, 3).half(), loss=loss)


def second_moment_overflows():
    job = huge_input("ddp", 6e4, 5)
    job.model, job.edit_data = lambda: nn.Sequential(nn.Linear(6, 3)).half(), lambda x, y: (x.half(), y)
    job.optimizer, job.loss = lambda p: torch.optim.Adam(p, 1e-4, (0.9, 0.9), 1e-3), lambda m, b: absolute(m, b).float()
    return job


@pytest.mark.parametrize(
    ("build", "step", "name"), [(adam_in_fp16, 0, "weight"), (second_moment_overflows, 5, "0.weight")]
)
def test_an_update_that_spoils_the_state_is_blamed_and_not_the_next_batch(build, step, name):
    (incident,) = watch(2, build).incidents()
    assert (incident.step, incident.kind, incident.action) == (step, "non_finite", "halted")
    assert {(c.stage, *c.parameters, *c.samples) for c in incident.culprits} == {("optimizer", name)}
    assert "fp32" in incident.culprits[0].advice


def saves_after_a_bad_update(policy):
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"), policy=policy)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(Job().loader()):
        regress(model, batch).backward()
        if step == 5:
            model.module.last.bias.grad /= 0
        optimizer.step()
        optimizer.zero_grad()
        if rank() == 0:
            try:
                torch.save(model.module.state_dict(), "checkpoint")
            except ddp_sentinel.TrainingHalted:
                break
    return rank() == 0 and bool(torch.load("checkpoint")["last.bias"].isfinite().all())


@pytest.mark.parametrize(("policy", "action"), [("skip", "halted"), ("observe", "observed")])
def test_a_checkpoint_on_one_rank_is_guarded(policy, action):
    results = run_ranks(2, saves_after_a_bad_update, policy)
    (incident,) = results.incidents()
    assert (incident.step, incident.action, incident.culprits[0].parameters) == (5, action, ["last.bias"])
    assert results[0] == (policy == "skip")


class Tagged(nn.Parameter):
    """A subclass whose values are plain ones."""


def odd_weight(kind, value):
    values = torch.ones(4, 3)
    values[2] = value
    weight = {
        "fp8": lambda: nn.Parameter(values.to(torch.float8_e4m3fn), requires_grad=False),
        "subclass": lambda: Tagged(values, requires_grad=False),
        "wrapper": lambda: nn.Parameter(TwoTensor(torch.ones(4, 3), values), requires_grad=False),
        "quantised": lambda: Tagged(values.byte(), requires_grad=False),
    }[kind]()

    class Odd(Net):
        def forward(self, x):
            return super().forward(x) + torch.tensor(getattr(self.odd, "b", self.odd).float().sum().item())

    model = Odd()
    model.odd = weight
    with contextlib.suppress(ddp_sentinel.TrainingHalted):
        fit(ddp_sentinel.wrap(model), points(steps=3))


@pytest.mark.parametrize("kind", ["fp8", "subclass", "wrapper"])
def test_weights_of_any_type_are_scanned(kind):
    culprit = only_culprit(run_ranks(0, odd_weight, kind, NAN), 0, "halted")
    assert (culprit.verdict, culprit.parameters) == ("state", ["odd"]) and "row 2" in culprit.reason
    assert "ddp-sentinel" not in without_proof(run_ranks(0, odd_weight, kind, 1).log)


def test_weights_that_cannot_be_scanned_are_named_once():
    log = run_ranks(0, odd_weight, "quantised", 1).log
    assert log.count("not scanned") == 1 and "odd" in log


def written_on(guilty):
    def write(model, step):
        if step == 4 and rank() in guilty:
            model.module.last.bias.data[0] = NAN

    return Job(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1), between_steps=write)


def test_an_update_that_another_replica_has_survived_is_not_blamed():
    result = watch(2, written_on, [1])[0]
    assert (result.halted.step, result.culprit.rank, result.culprit.verdict) == (4, 1, "state")
