"""CUDA graphs: a capture is left alone, and the outputs of reduce-overhead mode are not read after their time."""

import pytest
import torch

import ddp_sentinel
from tests.support import gpu_jobs as jobs
from tests.support.gpu_jobs import BAD_INDEX, BAD_STEP, STEPS
from tests.support.gpus import has_real_gpu, needs_simulator, run_on_gpus
from tests.support.hazards import STATIC_OUTPUTS

WARM_STEPS = 3


def train_by_replaying_a_graph(model):
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.01), list(jobs.batches())
    static = [tensor.clone() for tensor in batches[0]]

    def step():
        jobs.loss_of(model, *static).backward()
        optimizer.step()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_STEPS):
            step()
            optimizer.zero_grad()
    torch.cuda.current_stream().wait_stream(stream)
    for _ in range(2):  # the second capture must not warn again
        optimizer.zero_grad()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    for batch in batches:
        for place, tensor in zip(static, batch, strict=True):
            place.copy_(tensor)
        graph.replay()
    return jobs.state_of(model)


def capture():
    reference = train_by_replaying_a_graph(jobs.build("plain"))
    model = ddp_sentinel.wrap(jobs.build("plain"))
    state = train_by_replaying_a_graph(model)
    jobs.train(model, fault="input")
    return reference, state, ddp_sentinel.of(model).last_incident


def test_a_captured_step_is_left_alone_with_one_warning_and_later_eager_steps_are_watched():
    ranks = run_on_gpus(1, capture)
    ((reference, state, incident),) = ranks
    assert state == reference
    assert ranks.log.count("captured in a CUDA graph are not watched") == 1
    assert [sample.index for sample in incident.culprits[0].samples] == [BAD_INDEX]


def step_by_a_graph(wraps_first):
    """Forward and backward are eager. Return the incident that halted the job, and whether the weights are finite."""
    model, graph = jobs.build("ddp"), torch.cuda.CUDAGraph()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if wraps_first:
        ddp_sentinel.wrap(model)
    try:
        for step, batch in enumerate(jobs.batches("input")):
            jobs.loss_of(model, *batch).backward()
            if step == WARM_STEPS:
                with torch.cuda.graph(graph):
                    optimizer.step()
            optimizer.step() if step < WARM_STEPS else graph.replay()
            optimizer.zero_grad(set_to_none=False)
            if step == WARM_STEPS and not wraps_first:
                ddp_sentinel.wrap(model)
    except ddp_sentinel.TrainingHalted as halt:
        return halt.incident, all(parameter.isfinite().all() for parameter in model.parameters())
    return ddp_sentinel.of(model).last_incident, False


@pytest.mark.parametrize("wraps_first", [True, False])
def test_an_update_inside_a_graph_is_never_reported_as_skipped(wraps_first):
    ((incident, is_finite),) = run_on_gpus(1, step_by_a_graph, wraps_first)
    assert (incident.action, is_finite) == ("halted", True)
    assert "CUDA graph" in incident.halt_reason
    assert [sample.index for sample in incident.culprits[0].samples] == [BAD_INDEX]


def skip_beside_a_graph():
    graph, model = torch.cuda.CUDAGraph(), jobs.build("ddp")
    return jobs.watched_run(model, fault="input")[1], graph is not None


def test_a_graph_of_something_else_costs_no_skip():
    ((incident, _),) = run_on_gpus(1, skip_beside_a_graph)
    assert (incident.step, incident.action) == (BAD_STEP, "skipped")


def fail_while_inductor_holds_graphs():
    """An empty manager stands for the graphs, which the simulator cannot build. Return the compiled runs too."""
    from torch._inductor import cudagraph_trees

    runs = []

    def backend(graph, example_inputs):
        return lambda *inputs: runs.append(None) or graph(*inputs)

    cudagraph_trees.get_container(torch.cuda.current_device()).tree_manager = object()
    return jobs.watched_run(torch.compile(jobs.build("plain"), backend=backend), fault="loss")[1], len(runs)


@needs_simulator("on a GPU the next test has real graphs")
def test_a_diagnosis_never_runs_inductors_graphs_again():
    ((incident, runs),) = run_on_gpus(1, fail_while_inductor_holds_graphs)
    (culprit,) = incident.culprits
    assert (runs, culprit.verdict, [sample.index for sample in culprit.samples]) == (STEPS, "data", [BAD_INDEX])


def compiled(wrapper, fault):
    """The simulator cannot run Inductor, so there a backend that reuses its outputs stands in."""

    def build():
        torch.compiler.reset()
        options = {"mode": "reduce-overhead"} if has_real_gpu() else {"backend": STATIC_OUTPUTS}
        return torch.compile(jobs.build(wrapper), **options)

    reference = jobs.train(build(), leave_out=BAD_STEP if fault else None)
    watched = jobs.watched_run(model := build(), fault=fault)
    if has_real_gpu():
        from torch._inductor import cudagraph_trees

        manager = cudagraph_trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        assert manager is not None and any(manager.get_roots()), f"Inductor recorded no CUDA graph of {model}"
    return reference, *watched


@pytest.mark.timeout(900)
@pytest.mark.parametrize("fault", [None, "input"])
@pytest.mark.parametrize("wrapper", ["plain", "ddp"])
def test_reduce_overhead_mode(wrapper, fault):
    ranks = run_on_gpus(1, compiled, wrapper, fault, timeout=850)
    ((reference, state, incident, steps),) = ranks
    assert (incident and incident.step, steps) == (BAD_STEP if fault else None, STEPS)
    torch.testing.assert_close(state, reference, rtol=1e-4, atol=1e-5)
    assert "overwritten by a subsequent run" not in ranks.log
