"""A replay that fails or runs into a limit costs only the diagnosis."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from ddp_sentinel.replay import memory
from tests.support.faults import BAD, TRIGGER, Faulty, divides, takes_root
from tests.support.jobs import NAN, ROWS, WRAPPERS, Job, assert_same_bits, indices, rank, watch
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


class FailsAt(torch.utils._python_dispatch.TorchDispatchMode):
    """Out of memory at the n-th op that a replay runs."""

    def __init__(self, op_number):
        super().__init__()
        self.left, self.fired = op_number, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        self.left -= 1
        if self.left == 0:
            self.fired = True
            raise torch.OutOfMemoryError("injected")
        return func(*args, **(kwargs or {}))


def survives_failures(wrapper):
    from ddp_sentinel.replay.replayer import Replayer

    job = Job(wrapper, model=lambda: Faulty(takes_root), plant={(1, BAD): TRIGGER}, steps=4, accumulate=1)
    bare, modes, outcomes = job.run(watched=False, leave_out=[2]), Replayer._modes, []
    every_op = range(20, 50) if wrapper == "fsdp1" else ()  # Here it swaps a unit's parameters, one at a time.
    for number, op_number in enumerate([*range(1, 260, 7), *every_op, 400, 700]):
        failure = FailsAt(op_number if rank() == number % 2 else -1)

        @contextlib.contextmanager
        def failing(self, trial, stage, failure=failure):
            with modes(self, trial, stage), failure:
                yield

        Replayer._modes = failing
        result = job.run()
        fired = torch.tensor(int(failure.fired))
        dist.all_reduce(fired)
        outcomes.append(
            (op_number, bool(fired), result.bits == bare.bits, result.culprit.verdict, result.culprit.reason)
        )
    return outcomes


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_failure_at_any_point_of_a_replay_costs_only_the_diagnosis(wrapper):
    results = run_ranks(2, survives_failures, wrapper, timeout=280, check=False)
    assert results.codes == [0, 0], results.log[-3000:]
    for outcomes in results:
        assert all(same_bits for _, _, same_bits, _, _ in outcomes), outcomes
        early = [(verdict, reason) for number, fired, _, verdict, reason in outcomes if fired and number < 50]
        assert early and all(verdict == "unknown" and "injected" in reason for verdict, reason in early), early
        assert {verdict for *_, verdict, _ in outcomes} <= {"unknown", "data"}


def limited(options):
    return Job("fsdp2", model=lambda: Faulty(divides), plant={(1, BAD): TRIGGER}, options=options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"diagnose": "off"}, "set to off"), ({"diagnose": "on_halt"}, "on_halt"), ({"diagnose_seconds": 0}, "ran out")],
)
def test_diagnosis_can_be_limited(options, reason):
    culprit = assert_same_bits(2, limited, options, leave_out=[2])[0].culprit
    assert (culprit.rank, culprit.verdict, culprit.origin) == (1, "unknown", None) and reason in culprit.reason


def many_faults():
    return Job(plant={(1, step * ROWS): NAN for step in range(0, 30, 2)}, steps=30)


def test_diagnosis_is_rate_limited_and_bad_rows_are_still_named():
    culprits = [incident.culprits[0] for incident in watch(2, many_faults)[0].incidents]
    assert [indices(culprit) for culprit in culprits] == [[step * ROWS] for step in range(0, 30, 2)]
    assert culprits[9].verdict == "data" and "limited to" in culprits[-1].reason


def in_a_container(free_mib, version):
    """The cgroup's usage is this process's real growth."""
    folder, start = Path("cgroup", "memory" if version == 1 else "", "pod"), psutil.Process().memory_info().rss
    (folder / "worker").mkdir(parents=True)
    limit, usage = (
        ("memory.limit_in_bytes", "memory.usage_in_bytes") if version == 1 else ("memory.max", "memory.current")
    )
    (folder / limit).write_text(str(free_mib << 20))
    (folder / "memory.stat").write_text("anon 1\n")
    (folder / "worker" / limit).write_text("max")
    Path("own").write_text(f"{'4:memory' if version == 1 else '0:'}:/pod/worker\n")
    memory.CGROUPS, memory.OWN_CGROUPS, read = Path("cgroup"), Path("own"), memory._free_in_cgroups

    def read_after_updating():
        (folder / usage).write_text(str(max(psutil.Process().memory_info().rss - start, 0)))
        return read()

    def large_activations(h, gap):
        return divides(h, gap) + 0 * sum((h[:1, :1] * torch.ones(1 << 23)).tanh().mean() for _ in range(8))

    memory._free_in_cgroups = read_after_updating
    return Job("plain", model=lambda: Faulty(large_activations), plant={(0, BAD): TRIGGER}, steps=3).run()


@pytest.mark.parametrize(
    ("free_mib", "version", "verdict"), [(4000, 2, "data"), (400, 2, "unknown"), (400, 1, "unknown")]
)
def test_activations_count_against_a_containers_limit(free_mib, version, verdict):
    (result,) = run_ranks(0, in_a_container, free_mib, version)
    assert result.finite and result.culprit.verdict == verdict
    assert verdict == "data" or "lacks the memory" in result.culprit.reason


def crashes_in_the_replay():
    def crash(h, gap):
        return os._exit(9) if torch._C._len_torch_dispatch_stack() and rank() == 1 else divides(h, gap)

    return Job(model=lambda: Faulty(crash), plant={(1, BAD): TRIGGER}).run()


def test_the_plain_incident_is_told_before_the_first_replay():
    results = run_ranks(2, crashes_in_the_replay, check=False)
    (incident,) = results.incidents()
    (culprit,) = incident.culprits
    assert (results.codes[1], incident.step, culprit.rank, culprit.verdict) == (9, 2, 1, "unknown")
    assert [sample.index for sample in culprit.batch] == [8, 9, 10, 11]
    assert "diagnosing step 2: non-finite on rank 1, in the batch of samples 8, 9, 10, 11" in results.log


def refuses_fp32(wrapper):
    def only_bf16(h, gap):
        if h.dtype is not torch.bfloat16 and rank() == 1:
            raise RuntimeError("this kernel takes only bf16")
        return divides(h, gap)

    return Job(wrapper, model=lambda: Faulty(only_bf16), plant={(1, BAD): TRIGGER}, autocast=torch.bfloat16)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trial_that_fails_loses_only_its_own_answer(wrapper):
    culprit = assert_same_bits(2, refuses_fp32, wrapper, leave_out=[2])[0].culprit
    assert (culprit.verdict, indices(culprit)) == ("data", [BAD]) and culprit.capsule, culprit.reason
