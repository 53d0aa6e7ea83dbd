"""Faults that no backward checks: in a checkpoint, in an evaluation, in a rank that dies or blocks.

Each is an incident of this rank alone, and no method runs a collective.
"""

import contextlib
import dataclasses
import functools
import time
from typing import Any

from ddp_sentinel import console
from ddp_sentinel.actions import halt
from ddp_sentinel.core import policy
from ddp_sentinel.core.policy import Decision
from ddp_sentinel.core.records import Fault
from ddp_sentinel.diagnosis import alone
from ddp_sentinel.diagnosis.case import StepContext
from ddp_sentinel.diagnosis.conclude import heed_run_up
from ddp_sentinel.engine.assemble import DETAILED_CULPRITS
from ddp_sentinel.engine.local import LocalIncidents
from ddp_sentinel.guards.outputs import Death
from ddp_sentinel.guards.weights import WeightGuard
from ddp_sentinel.incident import Culprit, Incident
from ddp_sentinel.node import counters
from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.forwards import Forward
from ddp_sentinel.report import wording

_FAREWELL_SECONDS = 3.0


class LocalFaults:
    def __init__(self, weights: WeightGuard, incidents: LocalIncidents) -> None:
        self._weights, self._incidents = weights, incidents
        self._evaluation_reported_at = -1

    def find_before_saving(self) -> Fault | None:
        fault = None
        with console.best_effort("checking the weights"):
            fault = self._weights.before_saving()
        self._weights.due |= fault is not None
        return fault

    def in_checkpoint(self, context: StepContext, fault: Fault, *, is_known: bool) -> Incident | None:
        # A rank that raised alone would leave the others waiting for its shard. The next step halts them all.
        if context.probe.sharded or is_known:
            names = ", ".join([*fault.parameters, *fault.buffers][:3])
            console.warn_once(
                "checkpoint", f"state_dict() holds non-finite values ({names}): keep your last checkpoint"
            )
            return None
        decision = policy.decide(policy.STATE, context.options)
        if decision.action == "halted":
            decision = Decision("halted", "state_dict() was called, and these values must not be saved over good ones")
        step = context.step if fault.step is None else fault.step
        return self._build(dataclasses.replace(context, step=step), decision, fault)

    def report_evaluation(self, context: StepContext, forward: Forward | None, inputs: Any, bad_output: int) -> None:
        counters.current.non_finite_evaluations += 1
        if self._evaluation_reported_at == context.step:
            return
        self._evaluation_reported_at = context.step
        data = forward.data if forward else ForwardData(context.recording.batches.last_evaluated)
        fault = Fault("evaluation", reason="this rank could not repeat it alone", data=data)
        state = self._weights.find(step_is_bad=True)
        incident = self._build(context, Decision("observed"), fault, state)
        culprit, diagnose = incident.culprits[0], None
        if state or culprit.samples:
            culprit.reason = state.reason if state else "the bad values came in with the batch"
        else:
            if culprit.verdict == "unknown":
                culprit.advice = "compare with training mode: BatchNorm's statistics and fused kernels differ"
            if alone.can_replay(context, incident.action):
                diagnose = functools.partial(alone.diagnose_evaluation, context, inputs, bad_output)
        self._incidents.publish(incident, context.options, merge=False, diagnose=diagnose)

    def report_death(self, context: StepContext, death: Death, micro_batch: int, *, halts: bool) -> None:
        state = diagnose = None
        with contextlib.suppress(RuntimeError):  # The GPU may be lost.
            state = self._weights.find(step_is_bad=True) if context.probe.model is not None else None
        reason = f"{death.how} on a non-finite value, before backward"
        for link in death.fault.chain:
            reason += f", at {wording.place(link)}  {link.source}"
        decision = Decision("halted", reason) if halts else Decision("observed")
        incident = self._build(context, decision, death.fault._replace(micro_batch=micro_batch), state)
        if not state and death.value is not None and alone.can_replay(context, incident.action):
            diagnose = functools.partial(alone.diagnose_death, context, death.value, death.fault.data, death.line)
        self._incidents.publish(incident, context.options, diagnose=diagnose)
        if halts:
            self._incidents.announce_end(incident)

    def _build(self, context: StepContext, decision: Decision, fault: Fault, state: Fault | None = None) -> Incident:
        incident = self._incidents.build(context.step, "non_finite", decision, fault, state)
        heed_run_up(incident.culprits[0], context.divergence, state or fault)
        return incident

    def in_unreduced_update(self, context: StepContext, data: ForwardData | None, skips_in_a_row: int) -> Incident:
        decision = policy.decide("non_finite", context.options, skips_in_a_row)
        fault = Fault(reason="its gradients were never reduced, so this rank has decided alone", data=data)
        return self._build(context, decision, fault)

    def in_drift(self, context: StepContext, faults: dict[int, Fault]) -> Incident:
        """One rank speaks for all."""
        decision, (own, *_) = policy.decide(policy.DRIFT, context.options), faults.values()
        incident = self._incidents.build(context.step, "drift", decision, own)
        (speaker,), incident.culprits = incident.culprits, [Culprit(rank) for rank in faults]
        for culprit in incident.culprits[:DETAILED_CULPRITS]:
            faults[culprit.rank].describe(culprit)
        incident.culprits = [speaker if culprit.rank == speaker.rank else culprit for culprit in incident.culprits]
        return incident

    def report_desync(self, context: StepContext, fault: Fault) -> None:
        """On the watchdog's thread. A halt ends the process."""
        halted = Decision("halted", "a rank left out a backward pass, so the ranks wait for each other for good")
        decision = Decision("observed") if context.options.policy == "observe" else halted
        incident = self._incidents.build(context.step, "desync", decision, fault)
        self._incidents.publish(incident, context.options)
        if incident.action == "halted":
            self._incidents.announce_end(incident)
            time.sleep(_FAREWELL_SECONDS)  # The store may live in this process.
            halt.exit_now(incident)
