"""Do no harm: a healthy job has the same bits, graphs and copies with the sentinel as without."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.join import Join

import ddp_sentinel
from tests.support.jobs import WRAPPERS, Job, Net, assert_same_bits, digest, parallel, rank, regress
from tests.support.ranks import run_ranks
from tests.support.variants import VARIANTS, Branching, sgd

pytestmark = pytest.mark.ranks


def variants_that_differ(wrapper):
    differing = []
    for name, settings in VARIANTS[wrapper].items():
        job = Job(wrapper, **settings)
        bare, watched = job.run(watched=False), job.run()
        same = (bare.bits, bare.buffers, bare.scale) == (watched.bits, watched.buffers, watched.scale)
        if not same or watched.incidents or watched.steps != job.steps:
            differing.append(name)
    return differing


@pytest.mark.parametrize(
    ("wrapper", "world"), [(w, n) for w in WRAPPERS for n in (2, 3, 4)] + [("hybrid1", 4), ("hybrid2", 4)]
)
def test_bits_are_unchanged(wrapper, world):
    assert run_ranks(world, variants_that_differ, wrapper) == [[]] * world


def test_a_plain_module_needs_no_group():
    assert_same_bits(0, Job, "plain")


def uneven(watched, initial_divisor, unused):
    torch.manual_seed(0)
    model = parallel(Branching() if unused else Net(), "ddp", find_unused_parameters=unused)
    if watched:
        ddp_sentinel.wrap(model)
    optimizer = sgd(model.parameters())
    for _ in range(2):
        with Join([model], divide_by_initial_world_size=initial_divisor):
            for batch in Job(steps=2 + 2 * rank()).loader():
                regress(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert not watched or ddp_sentinel.of(model).last_incident is None
    return digest(list(model.parameters()))


def join_differences():
    settings = [(divisor, unused) for divisor in (True, False) for unused in (True, False)]
    return [setting for setting in settings if uneven(False, *setting) != uneven(True, *setting)]


@pytest.mark.parametrize("world", [2, 3, 4])
def test_join_with_uneven_inputs(world):
    assert run_ranks(world, join_differences) == [[]] * world


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


doubles = Doubles.apply


class WithFunctions(nn.Module):
    def forward(self, x):
        return doubles(Doubles.apply(x).tanh()).tanh()


def compiled_twice(wrapper, where):
    outcomes = []
    for watched in (False, True):
        torch._dynamo.reset()
        graphs = []

        def backend(graph, inputs, graphs=graphs):
            graphs.append(len(graph.graph.nodes))
            return graph.forward

        def compile_(thing, backend=backend):
            return torch.compile(thing, backend=backend)

        def in_place(model, backend=backend):
            model.compile(backend=backend)
            return model

        compiled_loss = compile_(lambda output, target: F.mse_loss(output, target))
        settings = {
            "outside": {"after_wrap": compile_},
            "before": {"before_wrap": compile_},
            "inside": {"model": lambda: compile_(Net())},
            "functions": {"model": lambda: compile_(Net(WithFunctions()))},
            "in_place": {"model": lambda: in_place(Net())},
            "sequential": {"model": lambda: nn.Sequential(Net()), "after_wrap": compile_},
            "loss": {"loss": lambda model, batch, loss=compiled_loss: loss(model(batch[0]), batch[1])},
            "step": {"loss": compile_(regress)},
        }
        result = Job(wrapper, **settings[where]).run(watched)
        outcomes.append((result.bits, graphs, result.incidents))
    return outcomes


@pytest.mark.parametrize(
    ("wrapper", "where"),
    [("ddp", where) for where in ("outside", "before", "inside", "functions", "loss", "step")]
    + [("plain", where) for where in ("outside", "sequential", "step")]
    + [("fsdp1", "outside"), ("fsdp2", "outside"), ("fsdp2", "in_place")],
)
def test_compiled_jobs_keep_their_bits_and_graphs(wrapper, where):
    for bare, watched in run_ranks(0 if wrapper == "plain" else 2, compiled_twice, wrapper, where):
        assert bare[1], "nothing was compiled"
        assert watched == bare


def copies(wrapper):
    model = parallel(Net(), wrapper)
    keys, attributes = list(model.state_dict()), set(vars(model))
    ddp_sentinel.wrap(model)
    optimizer = sgd(model.parameters())
    for batch in Job(steps=2).loader():
        regress(model, batch).backward()
        optimizer.step()
    assert list(model.state_dict()) == keys
    if wrapper in ("plain", "ddp"):
        saved = io.BytesIO()
        torch.save((model, getattr(model, "module", None)), saved)
        assert b"ddp_sentinel" not in saved.getvalue()
        for clone in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)[0]):
            assert set(vars(clone)) - {"_has_rebuilt_buckets"} <= attributes | {"broadcast_buffers"}
            assert not clone._forward_pre_hooks and not clone._forward_hooks
            clone(torch.full((1, 6), torch.nan)).sum().backward()
        assert ddp_sentinel.of(model).last_incident is None
    if wrapper == "plain":
        assert torch.jit.script(model)(torch.ones(1, 6)).shape == (1, 3)


@pytest.mark.parametrize("wrapper", ["plain", *WRAPPERS])
def test_state_dict_deepcopy_and_save_are_unaffected(wrapper):
    run_ranks(0 if wrapper == "plain" else 2, copies, wrapper)


def with_teacher():
    torch.manual_seed(5)
    teacher = nn.TransformerEncoderLayer(6, 2, 32, batch_first=True).eval()

    def loss(model, batch):
        with torch.no_grad():
            target = teacher(batch[0].expand(5, -1, -1).contiguous())[0, :, :3]
        with torch.device("cpu"):
            return F.mse_loss(model(batch[0]), target) + torch.zeros(())

    return Job(loss=loss)


def test_a_frozen_teacher_keeps_its_fast_path():
    assert_same_bits(2, with_teacher)


def devices_after_contexts():
    model = ddp_sentinel.wrap(Net())
    batch = next(iter(Job().loader()))
    with torch.device("meta"):
        model(batch[0])
    after_context = torch.zeros(1).device.type
    torch.set_default_device("meta")
    model(batch[0])
    default = torch.zeros(1).device.type
    torch.set_default_device(None)
    return after_context, default, torch.zeros(1).device.type


def test_default_devices_come_and_go_as_usual():
    assert run_ranks(0, devices_after_contexts) == [("cpu", "meta", "cpu")]


def nothing_is_kept(wrapper):
    gc.disable()
    model = ddp_sentinel.wrap(parallel(Net(), wrapper))
    optimizer, kept = sgd(model.parameters()), []
    for batch in Job().loader():
        is_first, output = not kept, model(batch[0] * 2)
        F.mse_loss(output, batch[1]).backward()
        optimizer.step()
        kept += [weakref.ref(tensor) for tensor in (*batch, output)]
        del batch, output
        # The first batch stays for one step, until the loop shows that it does not train on it again.
        assert all(reference() is None for reference in kept[2 * is_first :])
    weight = weakref.ref(next(model.parameters()))
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("wrapper", ["plain", "ddp"])
def test_no_batch_outlives_its_step_and_a_deleted_model_is_freed(wrapper):
    run_ranks(0 if wrapper == "plain" else 2, nothing_is_kept, wrapper)
