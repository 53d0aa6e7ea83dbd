"""The line, the sample and the verdict. `# CAUSE` marks the line that must be named."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

import ddp_sentinel
from ddp_sentinel.diagnosis.search import find_guilty
from tests.support.faults import BAD, FAULTS, TRIGGER, Faulty, Reciprocal, divides, gap, takes_root
from tests.support.jobs import NAN, ROWS, WRAPPERS, Job, Net, assert_same_bits, blamed_line, indices, watch
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def misdiagnosed(wrapper, checkpointed):
    wrong = {}
    for fault, (stage, op, operands) in FAULTS.items():
        job = Job(wrapper, model=lambda fault=fault: Faulty(fault, checkpointed), steps=4)
        job.plant = {(int(wrapper != "plain"), BAD): TRIGGER}
        bare, watched = job.run(watched=False, leave_out=[2]), job.run()
        culprit = watched.culprit
        found = culprit.stage, culprit.origin and culprit.origin.op, indices(culprit), culprit.verdict
        if found != (stage, op, [BAD], "data") or "# CAUSE" not in blamed_line(culprit) or bare.bits != watched.bits:
            wrong[fault.__name__] = found, culprit.origin, culprit.reason, bare.bits == watched.bits
        elif operands not in culprit.origin.operands or culprit.chain[0] != culprit.origin:
            wrong[fault.__name__] = culprit.origin
    return wrong


@pytest.mark.parametrize(
    ("wrapper", "checkpointed"),
    [(wrapper, None) for wrapper in ("plain", *WRAPPERS)] + [("ddp", True), ("ddp", False), ("fsdp2", False)],
)
def test_origin_sample_and_verdict(wrapper, checkpointed):
    for wrong in run_ranks(0 if wrapper == "plain" else 2, misdiagnosed, wrapper, checkpointed):
        assert wrong == {}


def before_the_model(model, batch):
    batch[0].sub_(TRIGGER)
    scaled = batch[0] / batch[0].abs().sum(1, keepdim=True)  # CAUSE
    return F.mse_loss(model(scaled), batch[1])


def after_the_model(model, batch):
    errors = (model(batch[0]) - batch[1] + torch.randn(3)).square()
    return (errors / gap(batch[0])).mean()  # CAUSE


def with_a_gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    score = model(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score + (slope * gap(batch[0])).square().sum(1).sqrt().mean()  # CAUSE


def beside_missing_targets(model, batch):
    targets = batch[1].clone()
    guess = model(batch[0]) / gap(batch[0])  # CAUSE
    return (guess - targets)[targets.isfinite()].abs().mean()


def through_a_function(model, batch):
    return Reciprocal.apply(model(batch[0]), gap(batch[0])).mean()


def in_the_loop(loss):
    def edit(x, y):
        y[::3, 0] = NAN if loss is beside_missing_targets else 0
        return x, y

    return Job(loss=loss, plant={(1, BAD): TRIGGER}, edit_data=edit)


@pytest.mark.parametrize(
    ("loss", "stage"),
    [
        (before_the_model, "forward"),
        (after_the_model, "loss"),
        (with_a_gradient_penalty, "backward"),
        (beside_missing_targets, "loss"),
        (through_a_function, "backward"),
    ],
)
def test_the_users_code_around_the_model(loss, stage):
    culprit = assert_same_bits(2, in_the_loop, loss, leave_out=[2])[0].culprit
    assert (culprit.rank, culprit.stage, indices(culprit), culprit.verdict) == (1, stage, [BAD], "data")
    assert "# CAUSE" in blamed_line(culprit)


reciprocal = Reciprocal.apply


def through_an_alias(model, batch):
    return reciprocal(model(batch[0]), gap(batch[0])).mean()


def through_an_alias_at_the_root(model, batch):
    return reciprocal(model(batch[0]).mean(), gap(batch[0]).min())


@pytest.mark.parametrize("loss", [through_an_alias, through_an_alias_at_the_root])
def test_an_alias_of_a_function_is_never_misjudged(loss):
    culprit = assert_same_bits(2, in_the_loop, loss, leave_out=[2])[0].culprit
    if torch.__version__ < "2.14":
        assert (culprit.rank, culprit.verdict, indices(culprit)) == (1, "data", [BAD])
    else:
        assert (culprit.rank, culprit.verdict) == (1, "unknown") and "not recorded" in culprit.reason


def masked_and_real_nans(diagnose):
    def edit(x, y):
        y[::2, 0] = NAN
        return x, y

    def loss(model, batch):
        return (model(batch[0]) - batch[1])[batch[1].isfinite()].abs().mean()

    return Job(loss=loss, plant={(1, BAD): NAN}, edit_data=edit, options={"diagnose": diagnose})


@pytest.mark.parametrize("diagnose", ["auto", "off"])
def test_masked_targets_are_not_blamed_with_a_bad_input(diagnose):
    culprit = assert_same_bits(2, masked_and_real_nans, diagnose, leave_out=[2])[0].culprit
    assert (culprit.stage, indices(culprit)) == ("input", [BAD])


def guilty_together():
    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1]) / (2 - (batch[0][:, 0] == TRIGGER).sum())

    return Job(loss=loss, plant={(1, BAD): TRIGGER, (1, BAD + 2): TRIGGER})


def guilty_apart():
    return Job(model=lambda: Faulty(divides), plant={(1, BAD): TRIGGER, (1, BAD + 2): TRIGGER})


@pytest.mark.parametrize(("build", "together"), [(guilty_together, True), (guilty_apart, False)])
def test_several_guilty_rows(build, together):
    samples = watch(2, build)[0].culprit.samples
    assert [(sample.index, sample.together) for sample in samples] == [(BAD, together), (BAD + 2, together)]


@given(
    st.integers(1, 300).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=3)))
)
@settings(derandomize=True, deadline=None)
def test_the_search_takes_logarithmic_replays(case):
    size, guilty = case
    for rule, expected in ((any, [[row] for row in sorted(guilty)]), (all, [sorted(guilty)])):
        calls = []

        def spoils(kept, rule=rule, calls=calls):
            calls.append(kept)
            return rule(row in kept for row in guilty)

        assert list(find_guilty(range(size), spoils)) == expected
        assert len(calls) <= len(guilty) * (math.log2(size) + 3)


def bad_micro_batch_with_a_finite_loss(wrapper):
    return Job(wrapper, model=lambda: Faulty(takes_root), plant={(1, 4 * ROWS + 2): TRIGGER}, accumulate=3, steps=3)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_micro_batch_is_found_by_replay(wrapper):
    culprit = assert_same_bits(2, bad_micro_batch_with_a_finite_loss, wrapper, leave_out=[1])[0].culprit
    assert (culprit.micro_batch, indices(culprit), culprit.stage) == (1, [4 * ROWS + 2], "backward")


class Squares(nn.Module):
    def forward(self, h):
        return (h * h).float().clamp(max=1).to(h.dtype) * (h * h * 0 + 1)  # CAUSE


def too_narrow(how):
    half = torch.float16
    settings = {
        "autocast": {"autocast": half},
        "weights": {"model": lambda: Net(Squares()).half(), "edit_data": lambda x, y: (x.half(), y)},
        "fsdp1": {"wrapper": "fsdp1", "wrapper_options": {"mixed_precision": MixedPrecision(half)}},
        "fsdp2": {"wrapper": "fsdp2", "wrapper_options": {"mp_policy": MixedPrecisionPolicy(half)}},
    }
    common = {"model": lambda: Net(Squares()), "optimizer": lambda p: torch.optim.SGD(p, 0.01)}
    return Job(**common | settings[how], plant={(1, BAD): 3000.0})


@pytest.mark.parametrize("how", ["autocast", "weights", "fsdp1", "fsdp2"])
def test_precision(how):
    culprit = assert_same_bits(2, too_narrow, how, leave_out=[2])[0].culprit
    assert (culprit.verdict, culprit.origin.dtype, culprit.origin.module) == ("precision", "float16", "middle")
    assert indices(culprit) == [BAD] and "fp32" in culprit.advice


def too_narrow_around_a_collective():
    model = lambda: Net(nn.Sequential(Squares(), Gathers()))  # noqa: E731
    return Job(model=model, autocast=torch.float16, plant={(0, BAD): 3000.0, (1, BAD + 1): 3000.0})


def test_ranks_that_meet_inside_the_model_try_fp32_together():
    (incident,) = assert_same_bits(3, too_narrow_around_a_collective, leave_out=[2])[0].incidents
    found = [(culprit.rank, culprit.verdict, indices(culprit)) for culprit in incident.culprits]
    assert found == [(0, "precision", [BAD]), (1, "precision", [BAD + 1])], incident.culprits


def always_bad():
    return Job(model=lambda: Faulty(lambda h, gap: takes_root(h, gap * 0)), steps=6)


def test_a_recurring_fault_is_not_diagnosed_in_full_again():
    incidents = watch(2, always_bad)[0].incidents
    assert [incident.culprits[0].verdict for incident in incidents] == ["numerics"] * 6
    assert "as found in step 2" in incidents[-1].culprits[0].reason
    assert incidents[-1].diagnosis["replays"] < incidents[0].diagnosis["replays"]
    assert "# CAUSE" in blamed_line(incidents[-1].culprits[0])


class Gathers(nn.Module):
    def forward(self, h):
        return h + collectives.all_reduce(h.mean(0))


def collective_in_forward(value, diagnose):
    def model():
        return Faulty(lambda h, gap: Gathers()(divides(h, gap)))

    return Job(model=model, plant={(1, BAD): value}, options={"diagnose": diagnose})


@pytest.mark.parametrize(("value", "diagnose"), [(NAN, "auto"), (NAN, "off"), (TRIGGER, "auto")])
def test_ranks_that_a_collective_spoiled_are_victims(value, diagnose):
    result = assert_same_bits(3, collective_in_forward, value, diagnose, leave_out=[2])[0]
    assert (result.culprit.rank, indices(result.culprit), result.incidents[0].victims) == (1, [BAD], [0, 2])


def collective_in_the_loop(how):
    def loss(model, batch):
        size = gap(batch[0]).log().square().sum()  # CAUSE
        if how == "all_reduce":
            dist.all_reduce(size, async_op=True).wait()
        else:
            sizes = [torch.empty(()) for _ in range(3)]
            dist.all_gather(sizes, size)
            size = sum(sizes)
        return F.mse_loss(model(batch[0]), batch[1]) * size

    return Job(loss=loss, plant={(1, BAD): TRIGGER})


@pytest.mark.parametrize("how", ["all_reduce", "all_gather"])
def test_a_collective_in_the_loop_is_replayed_too(how):
    result = assert_same_bits(3, collective_in_the_loop, how, leave_out=[2])[0]
    assert (result.culprit.rank, indices(result.culprit), result.incidents[0].victims) == (1, [BAD], [0, 2])
    assert result.culprit.verdict == "data" and "# CAUSE" in blamed_line(result.culprit)


def compiled(where, only_compiled):
    def backend(graph, inputs):
        def run(*args):
            run.calls = getattr(run, "calls", 0) + 1
            COMPILED_CALLS.append(1)
            broken = only_compiled and any(torch.is_tensor(arg) and (arg == TRIGGER).any() for arg in args)
            return [output * NAN if broken else output for output in graph(*args)]

        GRAPHS.append(graph)
        return run

    def compile_(model):
        return torch.compile(model, backend=backend)

    fault = (lambda h, gap: h) if only_compiled else divides
    job = Job(model=lambda: Faulty(fault), plant={(1, BAD): TRIGGER})
    if where == "inside":
        job.model = lambda: compile_(Faulty(fault))
    elif where == "step":
        job.loss = compile_(job.loss)
    else:
        job.after_wrap = compile_
    job.between_steps = lambda model, step: COMPILED_CALLS.clear()
    bare, graphs = job.run(watched=False, leave_out=[2]), len(GRAPHS)
    torch._dynamo.reset()
    watched = job.run()
    return watched.culprit, watched.bits == bare.bits, len(GRAPHS) == 2 * graphs, bool(COMPILED_CALLS)


GRAPHS, COMPILED_CALLS = [], []


@pytest.mark.parametrize("where", ["outside", "inside", "step"])
@pytest.mark.parametrize("only_compiled", [False, True])
def test_a_compiled_model_is_replayed_both_ways_and_stays_compiled(where, only_compiled):
    for culprit, *unharmed in run_ranks(2, compiled, where, only_compiled):
        assert unharmed == [True] * 3
        assert (culprit.compiled_only, indices(culprit)) == (only_compiled, [BAD]), culprit.reason
        assert only_compiled or "# CAUSE" in blamed_line(culprit)


class Changes(Net):
    def forward(self, x):
        return super().forward(x.sub_(TRIGGER).reciprocal())  # CAUSE


def writes_into_its_batch():
    return Job(model=Changes, plant={(1, BAD): TRIGGER})


def test_a_model_that_writes_into_its_batch():
    culprit = assert_same_bits(2, writes_into_its_batch, leave_out=[2])[0].culprit
    assert indices(culprit) == [BAD] and "# CAUSE" in blamed_line(culprit)


def without_a_loader():
    model = ddp_sentinel.wrap(Faulty(divides))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        x = torch.randn(8, 6)
        x[5] = TRIGGER if step == 2 else 0
        ddp_sentinel.tag("tokens.bin", offset=list(range(100, 108)))
        F.mse_loss(model(x), torch.randn(8, 3)).backward()
        optimizer.step()
    return ddp_sentinel.of(model).last_incident.culprits[0]


def test_a_hand_written_loader():
    (sample,) = run_ranks(0, without_a_loader)[0].samples
    assert (sample.row, sample.source, sample.tags) == (5, "tokens.bin", {"offset": 105})


class Chain(nn.Module):
    def __init__(self, kinds, position, fault):
        super().__init__()
        makers = (nn.Tanh, nn.GELU, lambda: nn.Linear(10, 10), lambda: nn.LayerNorm(10), lambda: nn.Dropout(0.1))
        self.layers = nn.ModuleList([nn.Linear(6, 10), *(makers[kind]() for kind in kinds), nn.Linear(10, 3)])
        self.position, self.fault = position % (len(kinds) + 1), fault

    def forward(self, x):
        h = x
        for number, layer in enumerate(self.layers):
            h = self.fault(layer(h).tanh(), gap(x)) if number == self.position else layer(h)
        return h


def random_fault(wrapper, kinds, position, fault, guilty, index):
    return Job(wrapper, model=lambda: Chain(kinds, position, fault), plant={(guilty, index): TRIGGER}, steps=3)


def misplaced_before_each_layer():
    wrong = {}
    for fault, kind in itertools.product(FAULTS, range(5)):
        culprit = random_fault("plain", [kind], 0, fault, 0, BAD).run().culprit
        if (indices(culprit), culprit.origin.op) != ([BAD], FAULTS[fault][1]) or "# CAUSE" not in blamed_line(culprit):
            wrong[fault.__name__, kind] = culprit.origin
    return wrong


def test_a_fault_is_found_though_the_next_layer_hides_it():
    assert run_ranks(0, misplaced_before_each_layer) == [{}]


@given(
    st.sampled_from(WRAPPERS),
    st.lists(st.integers(0, 4), max_size=5),
    st.integers(0, 5),
    st.sampled_from(list(FAULTS)),
    st.integers(0, 1),
    st.integers(0, 3 * ROWS - 1),
)
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
def test_a_fault_at_a_random_op_rank_and_row_is_found(wrapper, kinds, position, fault, guilty, index):
    culprit = watch(2, random_fault, wrapper, kinds, position, fault, guilty, index)[0].culprit
    assert (culprit.rank, indices(culprit), culprit.origin.op) == (guilty, [index], FAULTS[fault][1])
    assert "# CAUSE" in blamed_line(culprit)
