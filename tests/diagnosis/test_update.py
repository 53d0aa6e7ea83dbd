"""Weights that an optimizer's own `step` spoils. `# CAUSE` marks the line that must be named."""

import pytest
import torch
import torch.distributed as dist

from tests.support.jobs import NAN, Job, Net, blamed_line, rank, watch

pytestmark = pytest.mark.ranks


class Scheduled(torch.optim.Optimizer):
    """Its step size has a pole at the fourth update. With `shared`, rank 1 computes it for all."""

    def __init__(self, parameters, shared):
        super().__init__(parameters, {"updates": 0})
        self.shared = shared

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
            change = torch.zeros_like(weight)
            if not self.shared or rank() == 1:
                change = momentum * 0.01 / (3 - group["updates"])  # CAUSE
            if self.shared:
                dist.broadcast(change, 1)
            weight.sub_(change)
        group["updates"] += 1


def pole(wrapper, shared):
    return Job(wrapper, optimizer=lambda parameters: Scheduled(parameters, shared))


@pytest.mark.parametrize(
    ("wrapper", "shared", "ranks"), [("ddp", False, [0, 1]), ("ddp", True, [1]), ("fsdp2", False, [0, 1])]
)
def test_the_line_of_step_is_named_on_the_rank_that_ran_it(wrapper, shared, ranks):
    halted = watch(2, pole, wrapper, shared)[0].halted
    assert (halted.step, [culprit.rank for culprit in halted.culprits]) == (3, ranks)
    for culprit in halted.culprits:
        assert (culprit.stage, culprit.samples) == ("optimizer", []) and "# CAUSE" in blamed_line(culprit)


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("seen", torch.zeros_like(weight)).add_(1)
            weight.sub_(weight.grad / weight.grad.norm(), alpha=0.01)  # CAUSE


def zero_gradient():
    def model():
        net = Net()
        torch.nn.init.zeros_(net.last.weight)
        return net

    return Job(model=model, optimizer=Signs)


def written_by_the_loop():
    def spoil(model, step):
        if step == 4:
            model.module.last.bias.data[0] = NAN

    return Job(optimizer=Signs, between_steps=spoil)


def test_a_gradient_of_zero():
    culprit = watch(2, zero_gradient)[0].halted.culprits[0]
    assert "# CAUSE" in blamed_line(culprit) and "gradients of zero" in culprit.reason


def test_a_step_that_would_spoil_other_values_is_not_blamed():
    culprit = watch(2, written_by_the_loop)[0].halted.culprits[0]
    assert (culprit.verdict, culprit.origin, culprit.parameters) == ("state", None, ["last.bias"])
    assert "element 0" in culprit.reason and "no update made" not in culprit.reason


class Marks(torch.optim.RMSprop):
    updates = 0

    def step(self):
        super().step()
        self.updates += 1
        if self.updates == 4:
            self.param_groups[0]["params"][1].data[2:4] = torch.tensor(NAN)  # CAUSE


def writes_a_constant():
    return Job(optimizer=Marks, options={"rollback_every": 2})


def test_a_constant_that_step_writes_is_named_also_before_a_rollback():
    culprit = watch(2, writes_a_constant)[0].incidents[0].culprits[0]
    assert culprit.stage == "optimizer" and "# CAUSE" in blamed_line(culprit)
