"""The exact checks that follow a suspicious stat, and the report that a rank then sends to the others."""

import array
import math
import socket
from collections.abc import Sequence

from ddp_sentinel import console
from ddp_sentinel.comm.store import node_name
from ddp_sentinel.core import policy
from ddp_sentinel.core.history import PastStep
from ddp_sentinel.core.policy import Decision, Inspection
from ddp_sentinel.core.records import Finding, RankReport
from ddp_sentinel.core.recovery import is_cured_by_rollback
from ddp_sentinel.core.stats import ReducedStats
from ddp_sentinel.core.step import StepState
from ddp_sentinel.diagnosis.case import StepContext
from ddp_sentinel.diagnosis.conclude import reason_to_decline
from ddp_sentinel.guards.base import Guard
from ddp_sentinel.guards.weights import WeightGuard
from ddp_sentinel.incident import Incident
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.report.publisher import new_token, run_name

_HISTORY_NUMBERS = 1 << 16


def with_spoiled_weights(known: Inspection, weights: WeightGuard, step: StepState, stats: ReducedStats) -> Inspection:
    """Complete `known` with whether the loop's own write to the weights explains this rank's loss."""
    known = known._replace(bad_loss_of_its_own=not math.isfinite(stats.own.loss))
    with console.best_effort("checking the weights"):
        before = [] if step.spoiled_weights else None if step.skip else weights.spoiled_in_step(stats)
        if before is not None:
            has_bad_loss = any(micro.has_bad_loss() for micro in before)
            return known._replace(spoiled_weights=True, bad_loss_of_its_own=has_bad_loss, backoff_needs_no_replay=True)
    return known


def inspect(probe: Probe, guards: Sequence[Guard], stats: ReducedStats, known: Inspection, min_scale: float) -> Finding:
    """Runs small collectives. `known` holds this rank's earlier findings. The name is empty if all is well."""
    norms, faults = {}, {}
    with console.best_effort("inspecting the gradients"):
        norms = probe.gradient_norms()
    for guard in guards:
        with console.best_effort(f"checking for {guard.finding}"):
            if fault := guard.inspect(stats):
                faults[guard.finding] = fault
    reduced = math.hypot(*norms.values())
    own = known._replace(
        bad_gradients=known.bad_gradients or math.isnan(stats.own.norm) or not math.isfinite(reduced),
        reduced_norm=reduced,
        gravest_fault=max(map(policy.severity, faults), default=0),
    )
    highest = probe.collectives.all_reduce_max(*own)
    inspection = Inspection._make(type(mine)(top) for mine, top in zip(own, highest, strict=True))
    name = policy.classify(stats.agreed, inspection, min_scale, probe.collectives.size)
    if name in ("non_finite", "scale_collapse") and (fault := probe.first_fault()):
        faults[name] = fault
    return Finding(name or "", inspection, stats, norms, faults)


def rank_report(
    context: StepContext, finding: Finding, plan: RankReport, past: list[PastStep], earlier: Incident | None
) -> RankReport:
    """Complete `plan`, which says what this rank would do. It never raises, and the most important parts come first."""
    probe, own, inspection = context.probe, finding.stats.own, finding.inspection
    fault = finding.faults.get(finding.name)
    report = plan._replace(
        step=context.step if fault is None or fault.step is None else fault.step,
        norm=policy.true_norm(own.norm, finding.stats.agreed, inspection, probe.collectives.size),
        loss=own.loss,
        bad_gradients=inspection.bad_gradients and not math.isfinite(own.norm) and not inspection.bad_before,
        findings=tuple(finding.faults),
        may_be_alone=bool(fault and fault.if_alone),
        declines_replay="a rank failed to collect its evidence",
        run=run_name(),
        token=new_token(),
        earlier=(earlier.step, earlier.id)
        if earlier and earlier.action != "dropped" and policy.DRIFT not in (earlier.kind, finding.name)
        else None,
        divergence=context.divergence,
    )
    with console.best_effort("collecting evidence"):
        past = past[1 - max(8, min(128, _HISTORY_NUMBERS // probe.collectives.size)) :]
        norms = array.array("f", [step.norm for step in past] + [report.norm])
        losses = array.array("f", [step.loss for step in past] + [own.loss])
        report = report._replace(host=socket.gethostname(), node=node_name(), device=str(probe.device))
        report = report._replace(norms=norms, losses=losses)
        fields, conventions = set[str](), set[str]()
        for identity in (micro.identity() for micro in context.micro_batches):
            fields, conventions = fields | identity.bad_fields(), conventions | identity.conventions()
        report = report._replace(conventions=tuple(sorted(name for name in conventions if len(name) <= 80)[:8]))
        report = report._replace(bad_fields=tuple(sorted(name[:80] for name in fields)[:8]))
        reason = reason_to_decline(context, finding.name, _likely(report, finding), fault)
        report = report._replace(
            declines_replay=reason or (policy.SPOILED_WEIGHTS if inspection.spoiled_weights else None)
        )
    return report


def _likely(report: RankReport, finding: Finding) -> Decision:
    """A diagnosis may take more liberties in a job that is about to end."""
    if report.decision.action != "halted":
        return report.decision
    if report.copies and is_cured_by_rollback(finding.name, diverges=report.divergence is not None or report.drifts):
        return Decision("rolled_back")
    return Decision("skipped") if report.may_drop else report.decision
