"""Origins beyond a plain forward and backward. `# CAUSE` marks the line that must be named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import ddp_sentinel
from tests.support.faults import BAD, TRIGGER, gap
from tests.support.jobs import (
    INF,
    NAN,
    ROWS,
    Job,
    Net,
    assert_same_bits,
    blamed_line,
    indices,
    no_sync,
    parallel,
    watch,
)
from tests.support.loops import fit, only_culprit, points, twice
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def normalise(gradient):
    return gradient / gradient.norm()  # CAUSE


def hooked(where):
    def model():
        net = Net()
        if where == "parameter":
            net.last.weight.register_hook(normalise)
        elif where == "module":
            net.last.register_full_backward_hook(lambda module, given, _: (normalise(given[0]),))
        return net

    def loss(model, batch):
        output = model(batch[0])
        if where == "activation":
            output.register_hook(normalise)
        return F.mse_loss(output, batch[1]) * gap(batch[0]).min().sign()

    return Job(model=model, loss=loss, plant={(1, BAD): TRIGGER}, steps=3)


@pytest.mark.parametrize("where", ["parameter", "module", "activation"])
def test_a_gradient_hook(where):
    culprit = assert_same_bits(2, hooked, where, leave_out=[2])[0].culprit
    assert (culprit.stage, culprit.verdict, indices(culprit)) == ("backward", "data", [BAD])
    assert "# CAUSE" in blamed_line(culprit) and "0 / 0" in culprit.origin.operands


def cleaned_by_hooks():
    def model():
        net = Net()
        for parameter in net.parameters():
            parameter.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return net

    def loss(model, batch):
        output = model(batch[0])
        return row_loss(output, batch[0]) + (output[:, 0] * 0).sqrt().sum()

    return Job(model=model, loss=loss, plant={(1, BAD): TRIGGER}, steps=3)


def test_a_nan_that_hooks_clean_in_every_step_hides_no_sample():
    culprit = assert_same_bits(2, cleaned_by_hooks, leave_out=[2])[0].culprit
    assert (culprit.verdict, indices(culprit)) == ("data", [BAD]) and "# CAUSE" in blamed_line(culprit)


def row_loss(output, x):
    return (output.square() / gap(x)).sum()  # CAUSE


def chunked(model, x):
    hidden = model(x)
    detached = hidden.detach().requires_grad_()
    for part, rows in zip(detached.chunk(2), x.chunk(2), strict=True):
        row_loss(part, rows).backward()
    hidden.backward(detached.grad)


def cached(model, x):
    """The loss sees outputs that were made without a graph, and each chunk is then run again."""
    with torch.no_grad():
        outputs = [model(rows) for rows in x.chunk(2)]
    row_loss(torch.cat([output.requires_grad_() for output in outputs]), x).backward()
    first, second = x.chunk(2)
    with no_sync(model):
        (model(first) * outputs[0].grad).sum().backward()
    (model(second) * outputs[1].grad).sum().backward()


def several_backwards(wrap, leave_out, backward, wrapper):
    model = wrap(parallel(nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3)), wrapper))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, _) in enumerate(points(TRIGGER)):
        optimizer.zero_grad()
        backward(model, x)
        if step not in leave_out:
            optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize(("backward", "wrapper"), [(chunked, "ddp"), (chunked, "fsdp2"), (cached, "ddp")])
def test_a_loss_that_calls_backward_several_times(backward, wrapper):
    results = run_ranks(2, twice, several_backwards, backward, wrapper)
    culprit = only_culprit(results)
    assert results == [True, True] and (culprit.rank, culprit.verdict, indices(culprit)) == (1, "data", [BAD])
    assert "# CAUSE" in blamed_line(culprit)


class Teacher(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 3)
        self.requires_grad_(False).embed.weight[5] = value

    def forward(self, x):
        return self.head(self.embed(5 * (x[:, 0] == TRIGGER)))  # CAUSE


class Frozen(Net):
    def __init__(self, value):
        super().__init__()
        self.teacher = Teacher(value)

    def forward(self, x):
        return super().forward(x) + self.teacher(x)


def bad_row(where, value):
    teacher, job = Teacher(value), Job(plant={(1, BAD): TRIGGER}, steps=3)
    if where == "teacher":
        job.loss = lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0]))
    else:
        job.model = lambda: Frozen(value)
    return job


@pytest.mark.parametrize(
    ("where", "value", "name"),
    [
        ("teacher", NAN, "Teacher.embed.weight"),
        ("teacher", INF, "Teacher.embed.weight"),
        ("frozen", NAN, "teacher.embed.weight"),
    ],
)
def test_a_frozen_weight_is_named_with_its_row(where, value, name):
    culprit = watch(2, bad_row, where, value)[0].culprit
    assert (culprit.verdict, culprit.stage, culprit.parameters, culprit.samples) == ("state", "state", [name], [])
    assert "row 5" in culprit.reason and "# CAUSE" in blamed_line(culprit)


class Tempered(Net):
    def __init__(self, use):
        super().__init__()
        self.use, self.gain, self.temperature = use, nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        if self.use == "divisor":
            return super().forward(x) * self.gain / self.temperature  # CAUSE
        return super().forward(x) * (self.gain * self.temperature).sqrt()  # CAUSE


def bad_operand(wrapper, use):
    return Job(wrapper, model=lambda: Tempered(use), steps=1)


@pytest.mark.parametrize(("wrapper", "use"), [("ddp", "divisor"), ("ddp", "root"), ("fsdp2", "divisor")])
def test_a_parameter_that_is_the_bad_operand(wrapper, use):
    (incident,) = watch(2, bad_operand, wrapper, use)[0].incidents
    for culprit in incident.culprits:
        assert (culprit.verdict, culprit.parameters, culprit.samples) == ("numerics", ["temperature"], [])
        assert "temperature" in culprit.advice and "# CAUSE" in blamed_line(culprit)
    assert len(incident.culprits) == 2


def advice_on(fault):
    model = ddp_sentinel.wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fault(model(torch.randn(ROWS, 6))).sum().backward()
    optimizer.step()
    return ddp_sentinel.of(model).last_incident.culprits[0].advice


ADVICE = [
    (lambda h: h[:1, 0].std(), "single value", "eps"),
    (lambda h: (h * 0).sqrt(), "root", "large"),
    (lambda h: h[h > 1e9].mean(), "empty", "eps"),
    (lambda h: (h + 1e3).exp(), "clamp", "eps"),
    (lambda h: (h + 1e30) * 1e30, "too large", "clamp"),
    (lambda h: (h + 1e38) / 0.01, "too large", "divisor"),
    (lambda h: (h * 0).log_softmax(-1) * 3e38 * 3e38, "too large", "mask"),
    (lambda h: F.logsigmoid(h).logsumexp(-1) / 0, "divisor", "pole"),
    (lambda h: (h.exp() * h.masked_fill(h > 0, INF)).nan_to_num(0, 0, 0), "replace the inf", "eps"),
]


def wrong_advice():
    found = [(advice_on(fault), right, wrong) for fault, right, wrong in ADVICE]
    return [(advice, right) for advice, right, wrong in found if right not in (advice or "") or wrong in advice]


def test_advice_follows_the_op_and_its_operands():
    assert run_ranks(0, wrong_advice) == [[]]


def spread_of_one():
    model = ddp_sentinel.wrap(parallel(Net(), "ddp"))
    fit(model, DataLoader(points().dataset, 19), lambda x, y: (model(x) / y.std(0)).mean())


def test_a_last_batch_of_one_on_every_rank_is_no_samples_fault():
    (incident,) = run_ranks(2, spread_of_one).incidents()
    assert [(culprit.verdict, culprit.samples) for culprit in incident.culprits] == [("numerics", [])] * 2
