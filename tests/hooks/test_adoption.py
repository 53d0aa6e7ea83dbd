"""Under `enable`, the module whose parameters an optimizer holds is watched, unless something better takes over."""

import copy
import gc
import io
import os
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import ddp_sentinel
from ddp_sentinel import console
from ddp_sentinel.compat import objects
from ddp_sentinel.hooks import runtime
from ddp_sentinel.node import counters
from tests.support.jobs import blamed_line, digest, indices, parallel, rank
from tests.support.plain_models import Root, adam, data, is_finite, loader, train
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks

UNWATCHED = "not protected: nothing watches the updates of"


class Agent(nn.Module):
    """As in CleanRL, it has no `forward`."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.log_std = Root(), nn.Linear(4, 1), nn.Parameter(torch.zeros(4))

    def loss(self, x):
        return (self.actor(x) * self.log_std.exp()).square().mean() + self.critic(x).square().mean()


def watched():
    return sorted(f"{type(probe.inner).__name__} ({probe.library})" for probe in runtime.current.probes())


# Each returns what the loop calls, the module that is trained, and its optimizers.


def one_optimizer():
    return (model := Root()), model, [adam(model.parameters())]


def one_for_each_parameter():
    return (model := Root()), model, [adam([parameter]) for parameter in model.parameters()]


def several_groups():
    return (model := Root()), model, [adam([{"params": child.parameters()} for child in model.children()])]


def only_the_head():
    (model := Root()).requires_grad_(False).last.requires_grad_(True)
    return model, model, [adam(model.last.parameters())]


def a_copy():
    return (model := copy.deepcopy(Root())), model, [adam(model.parameters())]


def unpickled():
    torch.save(one_optimizer(), stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def compiled_first():
    return (model := torch.compile(Root(), backend="eager", fullgraph=True)), model, [adam(model.parameters())]


def compiled_later():
    model, _, optimizers = one_optimizer()
    return torch.compile(model, backend="eager", fullgraph=True), model, optimizers


def a_frozen_teacher():
    model, _, optimizers = one_optimizer()
    teacher = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)
    return lambda x: model(x) - teacher(x), model, optimizers


def in_a_list():
    modules = nn.ModuleList([model := Root(), nn.Linear(4, 4).requires_grad_(False)])
    return lambda x: modules[0](x), model, [adam(modules.parameters())]


def fault_in_the_first_step(build):
    ddp_sentinel.enable()
    call, model, optimizers = build()
    train(call, *optimizers, bad=2)
    sentinel = ddp_sentinel.of(model)
    return watched(), sentinel.last_incident, sentinel.step, is_finite(model)


SHAPES = [one_optimizer, one_for_each_parameter, several_groups, only_the_head, a_copy, unpickled]
SHAPES += [compiled_first, compiled_later, a_frozen_teacher, in_a_list]


@pytest.mark.parametrize("build", SHAPES)
def test_a_fault_in_the_very_first_step_gets_its_sample_and_line(build):
    results = run_ranks(0, fault_in_the_first_step, build)
    ((models, incident, steps, finite),) = results
    assert (models, incident.step, incident.action, steps, finite) == (["Root (a plain module)"], 0, "skipped", 3, True)
    assert indices(incident.culprits[0]) == [2] and "x.sqrt()" in blamed_line(incident.culprits[0])
    assert "warning" not in results.log


def bits_without_and_with(build):
    def run():
        torch.manual_seed(0)
        call, model, optimizers = build()
        train(call, *optimizers)
        return digest(model.state_dict(), torch.get_rng_state()), len(watched())

    bare = run()
    ddp_sentinel.enable()
    return bare, run()


@pytest.mark.parametrize("build", [one_optimizer, compiled_later, a_frozen_teacher])
def test_a_healthy_job_keeps_its_bits(build):
    ((bare, enabled),) = run_ranks(0, bits_without_and_with, build)
    assert bare == (enabled[0], 0) and enabled[1] >= 1


def actor_and_critic():
    ddp_sentinel.enable()
    agent = Agent()
    train(agent.loss, adam(agent.parameters()), batches=[[rows] for rows in data(bad=1).split(4)])
    return watched(), ddp_sentinel.of(agent).last_incident, is_finite(agent), counters.current.steps


def test_the_parts_of_a_module_without_forward_are_watched_and_need_no_loader():
    results = run_ranks(0, actor_and_critic)
    ((models, incident, finite, steps),) = results
    assert (models, finite, steps) == (["Linear (a plain module)", "Root (a plain module)"], True, 3)
    assert "x.sqrt()" in blamed_line(incident.culprits[0]) and [s.row for s in incident.culprits[0].samples] == [1]
    assert "warning" not in results.log


def gan():
    ddp_sentinel.enable()
    generator, critic = nn.Sequential(nn.Linear(4, 4)), Root()
    for_generator, for_critic = adam(generator.parameters()), adam(critic.parameters())
    for (real,) in loader(bad=3):
        fake = generator(torch.rand(4, 4)).sigmoid()
        for_critic.zero_grad()
        (critic(fake.detach()).square().mean() - critic(real).square().mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        critic(fake).square().mean().backward()
        for_generator.step()
    return watched(), ddp_sentinel.of(critic).last_incident, is_finite(generator, critic)


def test_both_models_of_a_gan_are_watched():
    results = run_ranks(0, gan)
    ((models, incident, finite),) = results
    assert (len(models), incident.step, indices(incident.culprits[0]), finite) == (2, 0, [3], True)
    assert len(results.incidents()) == 1 and "warning" not in results.log


def shared_encoder():
    ddp_sentinel.enable()
    encoder = Root()
    actor, critic = nn.Sequential(encoder, nn.Linear(4, 4)), nn.Sequential(encoder, nn.Linear(4, 1))
    optimizers = adam(actor.parameters()), adam(critic[1].parameters())
    train(lambda x: actor(x) + critic(x), *optimizers, bad=5)
    return len(watched()), is_finite(actor, critic)


def test_models_may_share_a_part():
    results = run_ranks(0, shared_encoder)
    (incident,) = results.incidents()
    assert results == [(2, True)] and indices(incident.culprits[0]) == [5]


def lora():
    import peft

    ddp_sentinel.enable()
    model = peft.get_peft_model(Root(), peft.LoraConfig(target_modules=["first"], r=2))
    train(model, adam([parameter for parameter in model.parameters() if parameter.requires_grad]), bad=2)
    return watched(), ddp_sentinel.of(model).last_incident.culprits[0], is_finite(model)


@pytest.mark.frameworks
def test_a_peft_model_is_watched_as_a_whole():
    ((models, culprit, finite),) = run_ranks(0, lora)
    assert (models, indices(culprit), finite) == (["PeftModel (a plain module)"], [2], True)


def optimizer_before_the_wrapper(wrapper):
    ddp_sentinel.enable()
    module, margin = Root(), nn.Linear(4, 4)
    early, for_margin = adam(module.parameters()), adam(margin.parameters())
    before = watched()
    model = parallel(module, wrapper)
    optimizer = adam(model.parameters()) if wrapper == "fsdp2" else early  # FSDP2 replaces the parameters.
    train(lambda x: margin(model(x)), optimizer, for_margin, bad=2 if rank() else None)
    return len(before), watched(), ddp_sentinel.of(model).last_incident, is_finite(margin)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_a_wrapper_takes_over_and_leaves_no_plain_sentinel(wrapper):
    results = run_ranks(2, optimizer_before_the_wrapper, wrapper)
    for before, (model,), incident, finite in results:
        assert before == 2 and wrapper.upper() in model and finite
        assert [(culprit.rank, indices(culprit)) for culprit in incident.culprits] == [(1, [2])]
    assert "warning" not in results.log


def enabled_last(wrapper):
    model = parallel(Root(), wrapper)
    optimizer, heard = adam(model.parameters()), []
    ddp_sentinel.enable(max_skips=4, policy="halt")
    ddp_sentinel.enable(policy="skip", on_incident=heard.append)
    with pytest.raises(ddp_sentinel.OptionError, match="did you mean policy"):
        ddp_sentinel.enable(max_skips=9, polcy="halt")
    train(model, optimizer, bad=2)
    (sentinel,) = runtime.current.sentinels()
    sentinel._publisher.flush()
    return sentinel is ddp_sentinel.of(model), sentinel.options.max_skips, [incident.action for incident in heard]


@pytest.mark.parametrize("wrapper", ["plain", "ddp", "fsdp1", "fsdp2"])
def test_enable_finds_what_exists_and_a_second_call_only_applies_its_options(wrapper):
    assert run_ranks(1, enabled_last, wrapper) == [(True, 4, ["skipped"])]


def imported_first():
    ddp_sentinel.enable()
    return ddp_sentinel.of(fully_shard(Root(), mesh=init_device_mesh("cpu", (1,))))._probe.library


def test_a_function_that_was_imported_before_enable_is_hooked_too():
    assert run_ranks(1, imported_first) == ["FSDP2"]


def chosen_by_the_script():
    os.environ["DDP_SENTINEL_SPIKES"] = "off"
    ddp_sentinel.enable(max_skips=4, spikes="skip")
    outer = nn.Sequential(inner := Root(), nn.Linear(4, 4))
    optimizer = adam(outer.parameters())
    adopted = watched()
    options = ddp_sentinel.of(ddp_sentinel.wrap(inner, max_skips=2)).options
    wrapped = watched()
    ddp_sentinel.of(inner).close()
    optimizer.load_state_dict(optimizer.state_dict())
    return adopted, wrapped, watched(), (options.max_skips, options.spikes)


def test_wrap_and_close_beat_the_guess():
    ((adopted, wrapped, closed, options),) = run_ranks(0, chosen_by_the_script)
    names = [[model.split()[0] for model in models] for models in (adopted, wrapped, closed)]
    assert names == [["Sequential"], ["Linear", "Root"], ["Linear"]] and options == (2, "skip")


class MegatronLike(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def in_no_module():
    weight = nn.Parameter(torch.ones(4))
    return lambda x: x * weight, adam([weight])


def data_parallel_last():
    model, _, (optimizer,) = one_optimizer()
    return nn.DataParallel(model), optimizer


def data_parallel_inside():
    model = nn.Sequential(nn.DataParallel(Root()), nn.Linear(4, 4))
    return model, adam([{"params": model[1].parameters()}, {"params": model[0].parameters()}])


def foreign_reducer():
    model, _, (optimizer,) = one_optimizer()
    return type("DistributedDataParallel", (MegatronLike,), {"__module__": "megatron.core"})(model), optimizer


def scripted():
    return (model := torch.jit.script(nn.Linear(4, 4))), adam(model.parameters())


def tensor_parallel():
    model = parallelize_module(nn.Linear(4, 4), init_device_mesh("cpu", (1,)), ColwiseParallel())
    return model, adam(model.parameters())


def left_alone(build):
    ddp_sentinel.enable()
    call, optimizer = build()
    before = console.unprotected_count
    train(call, optimizer)
    return watched(), before, console.unprotected_count


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (in_no_module, "its parameters are in no torch.nn.Module"),
        (data_parallel_last, "data_parallel.DataParallel, which is not supported"),
        (data_parallel_inside, "data_parallel.DataParallel, which is not supported"),
        (foreign_reducer, "megatron.core.DistributedDataParallel, which is not supported"),
        (scripted, "TorchScript"),
        (tensor_parallel, "split over the ranks"),
    ],
)
def test_what_cannot_be_watched_is_left_whole_and_named_at_its_first_update(build, reason):
    results = run_ranks(1, left_alone, build)
    assert results == [([], 0, 1)]
    assert results.log.count(UNWATCHED) == 1 and reason in results.log


def beside_a_wrapper(bad):
    ddp_sentinel.enable()
    model, other = parallel(Root(), "ddp"), Root()
    train(model, adam(model.parameters()))
    train(other, adam(other.parameters()), bad=bad)
    return watched(), all(weight.isfinite().all() for weight in other.parameters())


@pytest.mark.parametrize("bad", [None, 1, 5])
def test_a_plain_module_beside_a_wrapper_is_quiet_until_its_gradients_are_bad(bad):
    results = run_ranks(1, beside_a_wrapper, bad)
    assert results == [(["Root (DDP)"], True)]
    assert ("warning" in results.log) == ("Root, which is outside the parallel wrapper" in results.log) == bool(bad)


def with_sgd_beside_shards():
    ddp_sentinel.enable()
    model, other = parallel(Root(), "fsdp2"), Root()
    train(model, adam(model.parameters()))
    train(other, torch.optim.SGD(other.parameters(), 0.1, momentum=0.9), bad=5 if rank() else None)
    return all(weight.isfinite().all() for weight in other.parameters())


def test_each_rank_guards_its_own_plain_module_beside_a_sharded_model():
    results = run_ranks(2, with_sgd_beside_shards)
    assert results == [True, True] and results.log.count("SGD has non-finite gradients") == 1


def beside_a_wrapper_with_a_closure():
    ddp_sentinel.enable()
    model, other = parallel(Root(), "ddp"), nn.Linear(4, 4)
    train(model, adam(model.parameters()))
    adam(other.parameters()).step(lambda: other(torch.ones(4)).sum().backward())


def test_with_a_closure_it_cannot_be_checked_and_is_named():
    assert UNWATCHED in run_ranks(1, beside_a_wrapper_with_a_closure).log


def strict_and_unwatched():
    ddp_sentinel.enable(strict=True)
    call, optimizer = in_no_module()
    optimizer.register_step_post_hook(lambda *_: print("updated", flush=True))
    train(call, optimizer)


def test_strict_ends_the_job_before_that_update():
    results = run_ranks(0, strict_and_unwatched, check=False)
    assert results.codes == [78] and "updated" not in results.log.split()


def many_clients():
    ddp_sentinel.enable()
    server, searches, clients = Root(), [], []
    train(server, adam(server.parameters()))
    get_objects = gc.get_objects
    objects.gc.get_objects = lambda: searches.append(None) or get_objects()
    for _ in range(20):
        client = copy.deepcopy(server)
        train(client, adam(client.parameters()))
        clients.append(weakref.ref(client.first.weight))
    del client
    gc.collect()
    return len(searches), sum(client() is not None for client in clients), counters.current.steps


def test_a_loop_that_builds_many_models_pays_no_search_and_keeps_none():
    assert run_ranks(0, many_clients) == [(0, 0, 63)]


def slices_while_compiling():
    ddp_sentinel.enable()
    layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    optimizer = adam(layers.parameters())
    train(torch.compile(lambda x: nn.Sequential(layers[0], layers[1])(x), backend="eager", fullgraph=True), optimizer)
    return ddp_sentinel.of(layers).step


def test_compiled_code_that_builds_a_module_stays_one_graph():
    assert run_ranks(0, slices_while_compiling) == [3]


class Fitted:
    """Each sample takes a step of its own, as a dataset that optimises an augmentation does."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        model = nn.Linear(1, 1)
        optimizer = adam(model.parameters())
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        return len(watched()) + console.unprotected_count


def in_a_loaders_worker():
    ddp_sentinel.enable()
    return list(DataLoader(Fitted(), None, num_workers=1, multiprocessing_context="fork"))


def test_a_loaders_worker_is_left_alone_even_if_it_optimises():
    assert run_ranks(0, in_a_loaders_worker) == [[0, 0]]


def regrouped():
    ddp_sentinel.enable()
    old = Root()
    train(old, adam(old.parameters()))
    model = torch.fx.symbolic_trace(old)
    train(model, optimizer := adam(model.parameters()))
    del old
    gc.collect()
    train(model, optimizer, bad=5)
    return is_finite(model), ddp_sentinel.of(model).last_incident.action


def with_a_new_head(launched):
    model = Root()
    ddp_sentinel.enable() if launched else ddp_sentinel.wrap(model)
    for _ in range(2):
        train(model, adam(model.parameters()))
    model.requires_grad_(False).last = nn.Linear(4, 2)
    train(model, adam(model.last.parameters()), bad=1)
    return is_finite(model), ddp_sentinel.of(model).last_incident.action


@pytest.mark.parametrize("how", [(regrouped,), (with_a_new_head, True), (with_a_new_head, False)])
def test_a_model_that_is_rebuilt_from_its_parts_stays_protected(how):
    ranks = run_ranks(0, *how)
    assert ranks == [(True, "skipped")] and "warning" not in ranks.log
