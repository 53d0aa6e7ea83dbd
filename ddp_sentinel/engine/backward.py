"""One call of `backward`, for all the watched models that it reaches."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat import own_time
from ddp_sentinel.compat.autograd import graph_leaves
from ddp_sentinel.compat.compiler import is_capturing
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.core import policy
from ddp_sentinel.core.records import Finding
from ddp_sentinel.engine.measurement import Measurement
from ddp_sentinel.engine.sentinel import Sentinel
from ddp_sentinel.errors import TrainingHalted
from ddp_sentinel.guards import asserts
from ddp_sentinel.node import counters
from ddp_sentinel.recording import side_backward
from ddp_sentinel.recording.micro_batches import BackwardRoots
from ddp_sentinel.recording.session import Recording


class BackwardPass:
    def __init__(self, recording: Recording, roots: Any, seeds: Any, scaler: Any, unscaled: Tensor | None) -> None:
        """`unscaled` is the loss before `scaler` scaled it."""
        self._recording, self._seeds, self._scaler, self._unscaled = recording, seeds, scaler, unscaled
        self._roots = [root for root in roots if isinstance(root, Tensor)]

    def run(self, engine: Callable[[], Any], sentinels: list[Sentinel]) -> Any:
        """Runs collectives. Raises TrainingHalted, on every rank, if the job must halt."""
        watching = [] if is_capturing() else [s for s in sentinels if s._probe.model is not None and self._may_reach(s)]
        unsynced = [(s._forwards, s._forwards.pending, s._forwards.unchecked) for s in watching]
        try:
            return self._run(engine, watching)
        except RuntimeError:
            for log, pending, unchecked in unsynced:
                if asserts.has_failed(log.recording.recorder.tape.device):  # The report at exit needs the batches.
                    log.pending, log.unchecked = pending, unchecked
            raise

    def _run(self, engine: Callable[[], Any], watching: list[Sentinel]) -> Any:
        measurements, completed = self._start(watching), False
        try:
            result = engine()
            completed = True
        finally:
            self._end(measurements, completed=completed)
            counters.current.own_seconds = own_time.seconds
        return result

    @own_time.counted
    def _start(self, watching: list[Sentinel]) -> dict[Sentinel, Measurement]:
        return {s: s._backward_starts(self._roots, self._scaler, lambda: self._described) for s in watching}

    @own_time.counted
    def _end(self, measurements: dict[Sentinel, Measurement], *, completed: bool) -> None:
        for sentinel, measurement in measurements.items():
            sentinel._backward_stops(measurement, lambda: self._described, completed=completed)
        try:
            if completed and (reached := {s: each for s, each in measurements.items() if each.sync.reached}):
                self._check(reached)
            elif measurements and self._recording.on_training_thread() and self._recording.recorder.wanted:
                with console.best_effort("recording a backward"):
                    scale = None if self._scaler is None else self._scaler._scale
                    side_backward.record(self._recording.recorder.tape, self._roots, self._seeds, scale)
        finally:
            for sentinel in measurements:
                sentinel._forwards.roots = []

    def _may_reach(self, sentinel: Sentinel) -> bool:
        """A backward on another thread may run beside the model's own, and must then leave its state alone."""
        if threading.get_ident() == sentinel._forwards.thread:
            return True
        return not sentinel._probe.covered().isdisjoint(map(id, graph_leaves(self._roots)))

    @functools.cached_property
    def _described(self) -> BackwardRoots:
        scalars = [local(root).reshape(()) for root in self._roots if root.numel() == 1 and not root.is_complex()]
        # CUDA graphs write their next outputs over these.
        scalars = [scalar.clone() if scalar.is_cuda else scalar for scalar in scalars]
        backward = BackwardRoots(root=scalars[0] if scalars else None, seeds=list(self._seeds))
        if self._unscaled is not None:
            backward.loss = local(self._unscaled).reshape(()).clone()
        elif scalars:
            backward.loss = functools.reduce(torch.add, scalars)
        with console.best_effort("noting the loss"):
            tape = self._recording.recorder.tape
            backward.values = [tape.find_with_graph(root) for root in self._roots]
            backward.seed_values = [None if seed is None else tape.find(seed) for seed in self._seeds]
            tape.scalars.clear()
            for value in backward.values:
                self._recording.batches.mark_consumed(value.batches if value else ())
        return backward

    def _check(self, reached: dict[Sentinel, Measurement]) -> None:
        recording, backward = self._recording, BackwardRoots()
        with console.best_effort("noting the loss"):
            backward = self._described
        recording.recorder.only_data, recording.recorder.tape.calls = True, 0
        recording.recorder.prelude.restart()
        recording.recorder.want(recording.batches.expects_forward())
        try:
            findings = {s: finding for s in reached if (finding := s._backward_ends(reached[s], backward))}
            self._handle(findings, list(reached))
        finally:
            for sentinel, measurement in reached.items():
                if measurement.sync.reduced:
                    sentinel._forget_checked()
        if all(sentinel._updates_by_hand() and not sentinel._forwards.unchecked for sentinel in reached):
            recording.end_step()

    def _handle(self, findings: dict[Sentinel, Finding], reached: list[Sentinel]) -> None:
        """The models that share their ranks get one incident, for the gravest of their findings."""
        incidents = []
        while findings:
            lead = max(findings, key=lambda sentinel: (policy.severity(findings[sentinel].name), -sentinel.step))
            together = [s for s in reached if s._probe.collectives.groups == lead._probe.collectives.groups]
            incidents.append(lead._investigate(findings[lead], together, self._roots))
            findings = {sentinel: finding for sentinel, finding in findings.items() if sentinel not in together}
        for incident in incidents:
            if incident is not None and incident.action == "halted":
                raise TrainingHalted(incident)
