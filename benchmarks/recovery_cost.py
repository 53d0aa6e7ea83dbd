"""What a drift check, a dropped step and a rollback's copy cost. Each is a ratio within one job."""

import collections
import contextlib
import itertools
import math
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import ddp_sentinel
from benchmarks import figures
from benchmarks.job import Job, Setup, keep_freed_memory
from benchmarks.worker_pool import WorkerPool
from benchmarks.workloads import WORKLOADS
from ddp_sentinel import console
from ddp_sentinel.actions import drop
from ddp_sentinel.actions.rollback import HostCopy
from ddp_sentinel.config import Options
from ddp_sentinel.engine.drift import DriftCheck
from ddp_sentinel.engine.rollback import Rollbacks
from ddp_sentinel.guards.replicas import ReplicatedWeights
from ddp_sentinel.node import counters

Sample = dict[str, float]
"""The seconds of one step and of its parts."""
_WARM_STEPS, _FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 5, 60, 4.0
_DRIFT_TARGET, _DROP_TARGET, _COPY_TARGET = 0.2, 3, 1.5
_CLOCK = "Times are the training thread's CPU time, which other jobs disturb least; on a GPU they are wall time."


class TimedJob(Job):
    def __init__(self, setup: Setup, options: dict[str, Any]) -> None:
        keep_freed_memory()
        super().__init__(setup)
        self._sentinel = ddp_sentinel.of(ddp_sentinel.wrap(self.model, **options))
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._is_bad = False
        self.time(_WARM_STEPS)

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor, *, is_last: bool) -> torch.Tensor:
        weight = torch.tensor(math.nan if self._is_bad and is_last else 1.0, device=self.device)
        return super().loss(inputs, targets, is_last=is_last) * weight

    def _clock(self) -> float:
        self._drain()
        return time.thread_time() if self.device.type == "cpu" else time.perf_counter()

    def _timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = self._clock()
            result = function(*args, **kwargs)
            self._seconds[part] += self._clock() - started
            return result

        return timed

    @contextlib.contextmanager
    def _timing(self, *parts: tuple[str, Any, str]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part, owner, name in parts:
                stack.enter_context(mock.patch.object(owner, name, self._timed(part, getattr(owner, name))))
            yield
        if console.error_count:
            raise RuntimeError("the sentinel has failed, so it was timed doing something else")

    def _sample(self, action: Callable[[], None]) -> Sample:
        self._seconds.clear()
        dist.barrier()
        started = time.perf_counter()
        self._timed("all", action)()
        return {**self._seconds, "wall": time.perf_counter() - started}

    def _rounds(self, seconds: float) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        for number in range(_MOST_ROUNDS):
            is_over = torch.tensor(int(number >= _FEWEST_ROUNDS and time.monotonic() > deadline), device=self.device)
            dist.broadcast(is_over, 0)
            if is_over:
                return
            yield

    def drift(self, seconds: float) -> list[Sample]:
        """With `drift_every=3`, a step takes a checksum, compares one, or does neither."""
        parts = [("drift", DriftCheck, name) for name in ("step_starts", "before_update", "signals", "compare")]
        with self._timing(*parts, ("checksum", ReplicatedWeights, "checksum")):
            samples = [self._sample(self.step) for _ in self._rounds(seconds) for _ in range(3)]
        self.check_healthy()
        return samples

    def drops(self, seconds: float) -> list[tuple[Sample, Sample]]:
        """A round has a healthy step, a dropped one, and the one after, which scans the weights."""
        rounds = []
        with self._timing(("replays", drop, "drop")):
            for _ in self._rounds(seconds):
                healthy = self._sample(self.step)
                self._is_bad = dist.get_rank() == dist.get_world_size() - 1
                rounds.append((healthy, self._sample(self.step)))
                self._is_bad = False
                self.step()
        if counters.current.dropped_steps != len(rounds):
            raise RuntimeError(f"not every bad step was dropped: {self._sentinel.last_incident}")
        return rounds

    def copies(self, seconds: float) -> tuple[int, list[Sample]]:
        """The plain copy also writes to memory that it has used before, and also follows a step."""
        state = tree_leaves([list(self.model.parameters()), list(self.model.buffers()), *self.optimizer.state.values()])
        sources = [getattr(tensor, "_local_tensor", tensor).detach() for tensor in state]
        rooms = itertools.cycle([[source.to("cpu", copy=True) for source in sources] for _ in range(2)])

        def copy_plainly() -> None:
            for room, source in zip(next(rooms), sources, strict=True):
                room.copy_(source)

        with self._timing(("copy", Rollbacks, "copy"), ("scan", Rollbacks, "_is_clean"), ("save", HostCopy, "save")):
            samples = [
                self._sample(self.step) | {"plain": self._sample(copy_plainly)["all"]} for _ in self._rounds(seconds)
            ]
        self.check_healthy()
        return sum(source.nbytes for source in sources), [sample for sample in samples if "save" in sample]


def _measure(args: Namespace, setup: Setup, method: str, **options: Any) -> list[Any]:
    with WorkerPool(args.ranks, args.device) as pool:
        pool.call(TimedJob, setup, options, keep=True)
        return pool.call(method, args.seconds or _SECONDS * (0.25 if args.quick else 1))


def _setups(args: Namespace, micro_batches: tuple[int, ...] = (1,)) -> Iterator[Setup]:
    for name, wrapper, count in itertools.product(args.models, args.wrappers, micro_batches):
        yield Setup(WORKLOADS[name], wrapper, args.dtypes[0], args.device, count)


def _median(samples: list[Sample], part: str) -> float:
    return statistics.median(sample[part] for sample in samples)


def _ms(*seconds: float) -> list[str]:
    return [f"{value * 1e3:.2f}" if value < 0.01 else f"{value * 1e3:.1f}" for value in seconds]


def drift(args: Namespace) -> None:
    every = Options().drift_every
    note = f"The check's own calls over {every} steps, as a share of those steps, on rank 0. {_CLOCK}"
    columns = "Model", "Wrapper", "Step ms", "A check ms", "Any other step µs", "Added %", "Target"
    figures.heading("The check for drift", note, *columns)
    for setup in _setups(args):
        samples = _measure(args, setup, "drift", drift_every=3)[0]
        first = next(at for at, sample in enumerate(samples) if "checksum" in sample)
        takes, compares, idle = (samples[(first + offset) % 3 :: 3] for offset in range(3))
        step, between = _median(idle, "all"), _median(idle, "drift")
        check = _median(takes, "drift") + _median(compares, "drift") - 2 * between
        added = 100 * (check / every + between) / step
        cells = *_ms(step, check), f"{between * 1e6:.0f}", f"{added:.3f}", figures.against(_DRIFT_TARGET, added)
        figures.row(setup.workload.title, setup.wrapper, *cells)


def drops(args: Namespace) -> None:
    note = (
        'A whole dropped step over the healthy one before it, with `diagnose="off"`, on the slowest rank. The last '
        f"micro-batch of the last rank has a NaN loss. The target is judged by wall time. {_CLOCK}"
    )
    columns = "Model", "Wrapper", "Micro-batches", "Step ms", "Rounds", "In steps", "Of that, replays", "By wall time"
    figures.heading("A dropped step", note, *columns, "Target")
    for setup in _setups(args, (1,) if args.quick else (1, 4)):
        if args.ranks * setup.micro_batches == 1:  # Nothing innocent would be left.
            continue
        ranks = _measure(args, setup, "drops", policy="drop", diagnose="off", capsules="off")
        healthy, dropped = (
            [_slowest([pair[kind] for pair in pairs]) for pairs in zip(*ranks, strict=True)] for kind in range(2)
        )
        whole, replays, wall = (
            figures.ratios([sample[part] for sample in dropped], [sample[base] for sample in healthy])
            for part, base in (("all", "all"), ("replays", "all"), ("wall", "wall"))
        )
        cells = *_ms(_median(healthy, "all")), whole.count, whole.text(2), f"{replays.median:.2f}", wall.text(2)
        target = figures.against_interval(_DROP_TARGET, wall)
        figures.row(setup.workload.title, setup.wrapper, setup.micro_batches, *cells, target)


def _slowest(samples: list[Sample]) -> Sample:
    return {part: max(sample[part] for sample in samples) for part in samples[0]}


def copies(args: Namespace) -> None:
    note = f"All that a copy takes, over a bare `copy_` of the same tensors to the host, on rank 0. {_CLOCK}"
    columns = "Model", "Wrapper", "State MB", "Plain ms", "Scan ms", "Save ms", "All ms", "Over plain", "Target"
    figures.heading("A copy for a rollback", note, *columns)
    for setup in _setups(args):
        size, samples = _measure(args, setup, "copies", rollback_every=1)[0]
        ratio = figures.estimate(sample["copy"] / sample["plain"] for sample in samples)
        times = _ms(*(_median(samples, part) for part in ("plain", "scan", "save", "copy")))
        target = figures.against_interval(_COPY_TARGET, ratio)
        figures.row(setup.workload.title, setup.wrapper, f"{size / 2**20:.1f}", *times, ratio.text(2), target)
