"""What a healthy step may cost, counted rather than timed, so that it holds on a GPU too."""

import collections
import gc
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ddp_sentinel
from benchmarks import host_work
from ddp_sentinel.replay.mode import ReplayMode
from tests.support.jobs import WRAPPERS, Job, Net, parallel
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks

SYNCS = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero")
SCANS = ("dot", "linalg_vector_norm", "_foreach_norm", "aminmax")


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        name = func._schema.name.partition("::")[2]
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args[:1]) if torch.is_tensor(leaf)]
        if func.namespace == "c10d":
            self.counts.update(collectives=1, bytes=sum(tensor.nbytes for tensor in tensors))
        self.counts.update(syncs=name in SYNCS, scanned=sum(t.numel() for t in tensors) * (name in SCANS))
        return func(*args, **(kwargs or {}))


def added_by_a_step(wrapper, wrapper_options):
    totals, read = [], torch.Tensor.tolist
    for watched in (False, True):
        model = parallel(Net(nn.BatchNorm1d(10)), wrapper, **wrapper_options)
        if watched:
            ddp_sentinel.wrap(model)
        job = Job(wrapper, accumulate=3)
        optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), iter(job.loader())
        for _ in range(job.steps):
            counter = Counter()
            torch.Tensor.tolist = lambda tensor, counter=counter: counter.counts.update(syncs=1) or read(tensor)
            with counter:
                job._step(model, optimizer, job.scaler(), batches, False)
        totals.append(counter.counts.copy())
    return dict(totals[1] - totals[0])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_one_scan_one_small_collective_and_one_sync(wrapper):
    options = {"bucket_cap_mb": 1e-5} if wrapper == "ddp" else {}
    elements = sum(parameter.numel() for parameter in Net(nn.BatchNorm1d(10)).parameters())
    for world in (2, 4):
        for added in run_ranks(world, added_by_a_step, wrapper, options):
            assert elements <= added.pop("scanned") <= elements + 3 * world  # FSDP1 pads
            assert added == {"collectives": 1, "bytes": 152, "syncs": 1}


@pytest.mark.parametrize("job", host_work.JOBS)
def test_python_calls_and_ops_do_not_grow(job):
    most_calls = {"transformer": 1200, "convnet": 1350}[host_work.JOBS[job][0]]
    _, is_sharded, rollouts, _, most_ops = host_work.JOBS[job]
    ((calls, ops),) = run_ranks(1, host_work.added, job)
    assert 0 < calls <= most_calls + 700 * is_sharded + 150 * rollouts
    assert 0 < ops <= most_ops


def ops_of_a_diagnosis(depth):
    """How many ops the mode under every replay sees, and whether the collector's settings are as before."""
    seen, original, thresholds = [], ReplayMode.__torch_dispatch__, gc.get_threshold()
    ReplayMode.__torch_dispatch__ = lambda *args: seen.append(args[1]) or original(*args)
    try:
        layers = lambda: nn.Sequential(*(nn.Linear(10, 10) for _ in range(depth)))  # noqa: E731
        result = Job(model=lambda: Net(layers()), plant={(0, 9): math.nan}).run()
    finally:
        ReplayMode.__torch_dispatch__ = original
    assert result.incidents[0].culprits[0].capsule
    assert gc.get_threshold() == thresholds
    return len(seen) / result.incidents[0].diagnosis["replays"]


def test_a_replays_own_checks_do_not_pass_its_modes():
    (few,), (many,) = (run_ranks(1, ops_of_a_diagnosis, depth) for depth in (1, 21))
    assert 4 <= (many - few) / 20 <= 5  # A layer's forward and backward are 4 ops and some views.
