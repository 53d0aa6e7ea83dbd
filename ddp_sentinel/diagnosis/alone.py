"""Replays a forward that no backward follows, on one rank: an evaluation, or the last one of a rank that dies."""

import copy
import dataclasses
import math
import weakref
from typing import Any

from ddp_sentinel.compat.frames import Site
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.core.policy import Decision, Inspection
from ddp_sentinel.core.records import Finding, RankReport
from ddp_sentinel.core.stats import ReducedStats, StepStats
from ddp_sentinel.diagnosis.advice import advice_for
from ddp_sentinel.diagnosis.case import Case, Conclusion, StepContext
from ddp_sentinel.diagnosis.conclude import experiment, reason_to_decline
from ddp_sentinel.incident import Culprit, Incident
from ddp_sentinel.probes.buffers import BufferSnapshot
from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.budget import Budget
from ddp_sentinel.recording.graph import ModuleCall, Value, is_training
from ddp_sentinel.recording.micro_batches import BackwardRoots, MicroBatch
from ddp_sentinel.recording.tape import Tape

_FINDING = Finding("non_finite", Inspection(), ReducedStats(StepStats(), StepStats()))


def can_replay(context: StepContext, action: str) -> bool:
    """A sharded model needs the other ranks for its weights."""
    is_whole = context.probe.model is not None and not context.probe.sharded
    return is_whole and reason_to_decline(context, _FINDING.name, Decision(action)) is None


def diagnose_death(
    context: StepContext, value: Value, data: ForwardData, line: Site | None, incident: Incident
) -> None:
    """`value` is the last bad result, and `line` is where the user's code raised or exited."""
    culprit = incident.culprits[0]
    micro = MicroBatch(culprit.micro_batch or 0, BackwardRoots(values=[value]), [data])
    raised = culprit.chain
    if found := _diagnose(context, incident, micro, line):
        found.chain += raised
        incident.culprits[0] = found


def diagnose_evaluation(context: StepContext, inputs: Any, bad: int, incident: Incident) -> None:
    """No evaluation is recorded, so this makes a recording of the one call. `bad` is the number of its bad output."""
    tape, model = Tape(Budget(math.inf)), context.probe.model
    tape.device = context.probe.device
    call = tape.start(ModuleCall(weakref.ref(model), is_training(model)), *inputs)
    call.from_model = True
    micro = MicroBatch(0, BackwardRoots(values=[Value(call, bad, (), True)]), [])
    with Patches() as patches:
        for probe in context.probes:  # The buffers as they are now, and not as the last step found them.
            patches.replace(probe, "buffers", BufferSnapshot())
            probe.buffers.save(probe.module)
        found = _diagnose(context, incident, micro, None)
    if found:
        found.stage, found.micro_batch = "evaluation", None
        incident.culprits[0] = found


def _diagnose(context: StepContext, incident: Incident, micro: MicroBatch, line: Site | None) -> Culprit | None:
    """Return None if the fault does not repeat, or if the replay needs another rank."""
    culprit = copy.copy(incident.culprits[0])
    context = dataclasses.replace(context, micro_batches=[micro])
    reports = [RankReport(culprit.rank, loss=math.nan)]
    case = Case(context, _FINDING, reports, incident, {}, [culprit.rank], 0, alone=True, raised_at=line)
    conclusion = Conclusion(culprit, guilty=True)
    culprit.chain = []
    if not experiment(case, conclusion) or not conclusion.reproduced:
        return None
    incident.diagnosis = {"seconds": round(conclusion.seconds, 4), "replays": conclusion.replays}
    advice = advice_for(culprit, conclusion.mend, context.divergence, scaled=False, kind=incident.kind)
    culprit.advice = advice or culprit.advice
    return culprit
