"""A part of the sentinel fails on one rank only. That may cost a report, but the bad steps are still left out."""

import pytest
import torch.distributed as dist

from tests.support.ranks import run_ranks
from tests.support.two_faults import BAD_STEPS, CULPRIT, run_first, train

pytestmark = pytest.mark.ranks

PARTS = {
    "loaders": [
        "recording.batches:BatchTracker.add",
        "recording.tape:Tape.add_batch",
        "recording.batches:BatchTracker.end_step",
    ],
    "recording": ["recording.tape:Tape.start", "recording.tape:Tape.finish", "recording.tape:Tape.find"],
    "forward": ["recording.batches:BatchTracker.consume", "recording.tape:Tape.note_random"],
    "scan": ["compat.norms:Readings.add", "compat.norms:Readings.take"],
    "all-reduce": ["comm.step_all_reduce:stack"],
    "buffers": [f"probes.buffers:BufferSnapshot.{name}" for name in ("save", "has_new_non_finite", "restore")],
    "weights": [f"guards.weights:WeightGuard.{name}" for name in ("signal", "inspect", "after_update")],
    "ranges": [f"guards.ranges:RangeMonitor.{name}" for name in ("sample", "read", "before_update")],
    "desync": ["guards.watchdog:Watchdog.__init__"]
    + [f"guards.desync:DesyncGuard.{name}" for name in ("forward_starts", "backward_starts", "inspect")],
    "updates": [f"probes.optimizers:UpdateTracker.{name}" for name in ("obstacle", "has_nonzero_gradients")],
    "optimizer": ["probes.optimizers:UpdateTracker.is_owner"],
    "parameters": ["probes.base:Probe.gradients", "probes.base:Probe.shards"],
    "spikes": ["core.history:Baseline.add", "core.history:Baseline.limit"],
    "samples": ["recording.micro_batches:identify", "provenance.quarantine:record"],
    "evidence": ["probes.base:exact_norms", "engine.inspection:node_name", "core.blame:suspects"],
    "replay": ["replay.replayer:Replayer.run", "replay.replayer:Replayer.serve", "diagnosis.locate:Locator.trace"],
    "verdict": ["replay.transfer:pack", "diagnosis.search:find_guilty", "diagnosis.conclude:advice_for"],
    "capsule": ["diagnosis.capsule_saver:CapsuleSaver.save_step", "report.storage:move_capsule"],
    "report": ["engine.assemble:complete", "report.terminal:block", "report.storage:write_incident"],
    "metrics": ["node.sender:resources", "node.sender:flush"],
}


def fail_each(functions, wrapper):
    """For each function and each rank that it fails on: whether it was called there, and how the job went."""
    reference, results = train(wrapper, watched=False), {}
    for function in functions:
        for failing in range(dist.get_world_size()):
            calls = []

            def fail(calls=calls):
                calls.append(1)
                raise RuntimeError("injected")

            print(f"{function} fails on rank {failing}", flush=True)
            undo = run_first(function, fail) if dist.get_rank() == failing else lambda: None
            trained = train(wrapper)
            undo()
            dist.barrier()
            results[function, failing] = len(calls), trained, reference
    return results


def check(functions, wrapper):
    ranks = run_ranks(2, fail_each, functions, wrapper, check=False, timeout=240, group_timeout=30)
    assert ranks.codes == [0, 0], ranks.log[-3000:]
    for function in functions:
        assert any(ranks[failing][function, failing][0] for failing in (0, 1)), f"{function} was never called"
    for results in ranks:
        for case, (_, trained, reference) in results.items():
            assert trained.state == reference.state, case
            assert [incident[:2] for incident in trained.incidents] == [(step, "skipped") for step in BAD_STEPS], case
            assert all(guilty in ([CULPRIT], []) for *_, guilty in trained.incidents), case


@pytest.mark.parametrize("part", PARTS)
def test_under_ddp(part):
    check(PARTS[part], "ddp")


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_where_the_model_itself_runs_collectives(wrapper):
    check(["compat.norms:Readings.take", "probes.base:exact_norms", "replay.replayer:Replayer.run"], wrapper)
