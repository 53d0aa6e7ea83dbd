"""Going back to a good copy in place of a halt."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from ddp_sentinel.engine import rollback
from ddp_sentinel.node import counters
from tests.support.jobs import NAN, ROWS, Job, Net, assert_same_bits, digest, parallel, rank
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 1e-2),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 1e-2, 0.9),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, 1e-2),
    "ZeRO": lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=1e-2),
}


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor).data


def spoil_weight(model, optimizer):
    next(local(p) for p in model.parameters() if local(p).numel()).view(-1)[0] = NAN


def spoil_moment(model, optimizer):
    next(local(s["exp_avg_sq"]) for s in optimizer.state.values()).view(-1)[0] = NAN


@dataclasses.dataclass
class Loop:
    wrapper: str = "ddp"
    optimizer: str = "AdamW"
    spoil: object = spoil_weight
    after: tuple = (7,)
    """The steps after whose update the last rank spoils its state."""
    options: dict = dataclasses.field(default_factory=dict)
    steps: int = 14
    saves: bool = False

    def run(self, left_out=None):
        """With `left_out` it is the reference, which never trains on those batches."""
        torch.manual_seed(0)
        model = parallel(Net(nn.BatchNorm1d(10)), self.wrapper)
        if left_out is None:
            sentinel = ddp_sentinel.of(ddp_sentinel.wrap(model, **{"rollback_every": 5} | self.options))
        optimizer, incidents, saved = OPTIMIZERS[self.optimizer](list(model.parameters())), [], []
        generator, size = torch.Generator().manual_seed(rank()), self.steps * ROWS
        data = TensorDataset(torch.randn(size, 6, generator=generator), torch.randn(size, 3, generator=generator))
        is_last = not torch.distributed.is_initialized() or rank() == torch.distributed.get_world_size() - 1
        try:
            for step, (x, y) in enumerate(DataLoader(data, ROWS)):
                torch.manual_seed(step)
                if step in (left_out or ()):
                    continue
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
                if left_out is None and step in self.after and is_last:
                    self.spoil(model, optimizer)
                if self.saves and step in self.after and is_last:
                    saved.append(copy.deepcopy(model.state_dict()))
                if left_out is None and sentinel.last_incident not in (None, *incidents):
                    incidents.append(sentinel.last_incident)
        except ddp_sentinel.TrainingHalted as halt:
            incidents.append(halt.incident)
        state = list(model.parameters()), list(getattr(optimizer, "optim", optimizer).state.values())
        tensors = [local(t) for t in tree_leaves((list(model.buffers()), saved))]
        return digest(state), all(t.isfinite().all() for t in tensors), incidents


def both(loop, left_out):
    return loop.run(left_out)[0], *loop.run(), counters.current


def assert_went_back(world, loop, to, seen_at):
    ranks = run_ranks(world, both, loop, range(to, seen_at + 1))
    for reference, bits, is_finite, (incident,), metrics in ranks:
        assert (incident.action, incident.restored_step, incident.halt_reason) == ("rolled_back", to, None)
        assert bits == reference and is_finite and (metrics.rollbacks, metrics.steps) == (1, loop.steps)
        assert not any(culprit.samples or "resume" in (culprit.advice or "") for culprit in incident.culprits)
    return ranks


@pytest.mark.parametrize(("wrapper", "world"), [("plain", 0), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2), ("hybrid2", 4)])
def test_the_job_goes_on_as_if_the_steps_since_the_copy_had_not_been(wrapper, world):
    ranks = assert_went_back(world, Loop(wrapper), 5, 8)
    assert "rolled back to step 5" in ranks.log and "warning" not in ranks.log
    (stored,) = ranks.incidents()
    assert stored.restored_step == 5 and len(stored.culprits[0].parameters) == 1


def test_a_copy_is_sharded_as_the_model_is():
    whole, shard = (run_ranks(2, both, Loop(w, after=(), steps=3), ())[0][-1] for w in ("ddp", "fsdp2"))
    assert shard.rollback_copy_bytes < 0.65 * whole.rollback_copy_bytes and shard.rollback_copy_step == 0


@pytest.mark.parametrize("optimizer", ["SGD", "Adafactor", "ZeRO"])
def test_other_optimizers(optimizer):
    assert_went_back(2, Loop(optimizer=optimizer), 5, 8)


def test_the_first_copy_has_an_optimizer_with_no_state():
    assert_went_back(2, Loop(after=(2,)), 0, 3)


def test_a_bad_moment_is_not_copied():
    assert_went_back(2, Loop(spoil=spoil_moment, after=(9,)), 5, 11)


def test_a_checkpoint_gets_the_good_copy_and_then_all_ranks_go_back():
    assert "state_dict() gives the state of step 5" in assert_went_back(2, Loop(saves=True), 5, 8).log


def run(loop):
    return loop.run()[2]


def test_rollbacks_in_a_row_halt():
    for incidents in run_ranks(2, run, Loop(after=(6, 8, 10), options={"max_rollbacks": 2})):
        assert [incident.action for incident in incidents] == ["rolled_back", "rolled_back", "halted"]
        assert "max_rollbacks is 2" in incidents[-1].halt_reason


def test_a_good_copy_between_starts_the_count_again():
    for incidents in run_ranks(2, run, Loop(after=(6, 14), steps=18, options={"max_rollbacks": 1})):
        assert [incident.restored_step for incident in incidents] == [5, 12]


def test_observe_changes_nothing():
    assert [i.action for i in run_ranks(2, run, Loop(options={"policy": "observe"}))[0]] == ["observed"]


def short_of_memory():
    if rank() == 1:
        rollback.free_bytes = lambda device: 100
    return run(Loop())


def test_a_host_without_the_memory_says_so_at_the_start():
    ranks = run_ranks(2, short_of_memory)
    assert "there will be no rollback: a copy takes" in ranks.log and "this rank has 100 bytes" in ranks.log
    assert [[incident.action for incident in incidents] for incidents in ranks] == [["halted"]] * 2


def healthy(wrapper):
    return Job(wrapper, model=lambda: Net(nn.BatchNorm1d(10)), options={"rollback_every": 2}, accumulate=2)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_a_healthy_job_keeps_its_bits(wrapper):
    assert {result.metrics.rollback_copy_step for result in assert_same_bits(2, healthy, wrapper)} == {4}


def endless_bad_data():
    plant = {(1, step * ROWS): NAN for step in range(2, 6)}
    return Job(plant=plant, options={"rollback_every": 1, "max_skips": 2}).run().halted


def test_bad_data_still_halts():
    assert "max_skips is 2" in run_ranks(2, endless_bad_data)[0].halt_reason


def diverging(scaled):
    """The rate is far too high for some steps, as after a fault in a schedule."""
    torch.manual_seed(0)
    model = parallel(nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1)), "ddp")
    sentinel = ddp_sentinel.of(ddp_sentinel.wrap(model, rollback_every=10, max_skips=2))
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(1920, 6, generator=torch.manual_seed(rank()))
    scaler, incidents = torch.amp.GradScaler("cpu", 256, enabled=scaled), []
    for step, (batch,) in enumerate(DataLoader(TensorDataset(x), 16)):
        optimizer.param_groups[0]["lr"] = 2.0 if 38 <= step < 46 else 0.02
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaled):
            loss = F.mse_loss(model(batch).float(), batch.sum(1, keepdim=True))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if sentinel.last_incident not in (None, *incidents):
            incidents.append(sentinel.last_incident)
    return loss.item(), incidents, counters.current.diverging, scaler.get_scale()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_divergence_goes_back_to_before_the_turn(scaled):
    for loss, incidents, is_diverging, scale in run_ranks(2, diverging, scaled):
        (incident,) = [incident for incident in incidents if incident.action == "rolled_back"]
        assert incident.restored_step == 30 and {culprit.verdict for culprit in incident.culprits} == {"divergence"}
        assert incident is incidents[-1] and loss < 0.5 and not is_diverging and scale >= 1
