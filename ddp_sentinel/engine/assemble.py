"""Puts an incident together from the ranks' reports and conclusions."""

import math
import re
from typing import Any

from ddp_sentinel.core import policy
from ddp_sentinel.core.records import Finding, RankReport, RankSummary
from ddp_sentinel.diagnosis.case import Case
from ddp_sentinel.diagnosis.conclude import OUT_OF_STEP
from ddp_sentinel.incident import Culprit, Incident
from ddp_sentinel.report import terminal

DETAILED_CULPRITS = 8
_MAX_PARAMETER_NORMS = 4096
_RESUMING = re.compile(r"^resume from the last checkpoint(; |, and )|, and (resume from .*|start again)$")
"""The part of an advice that a rollback has carried out."""


def incident_id(step: int, token: str) -> str:
    """The token keeps a restarted job, or a second model, from overwriting an incident of the same step."""
    return f"step-{step:07}-{token}"


def outline(finding: Finding, reports: list[RankReport], decision: policy.Decision) -> Incident:
    """An incident with only what the action needs."""
    first = reports[0]
    step = min((rank.step for rank in reports if finding.name in rank.findings), default=first.step)
    # A step has one incident: a graver finding takes the place of the earlier one.
    name = first.earlier[1] if first.earlier and first.earlier[0] == step else incident_id(step, first.token)
    kind = policy.RULES[finding.name].kind
    incident = Incident(step, kind, decision.action, f"step {step} {decision.action}: {kind}", id=name, run=first.run)
    incident.world_size, incident.halt_reason = len(reports), decision.halt_reason
    incident.loss_scale = finding.stats.agreed.scale or None
    return incident


def complete(
    incident: Incident, case: Case, summaries: dict[int, RankSummary], details: list[Culprit], scales: list[float]
) -> None:
    detailed = {culprit.rank: culprit for culprit in details}
    failed = [summary for summary in summaries.values() if summary.failure]
    cause = min(failed, key=lambda summary: summary.failure == OUT_OF_STEP, default=None)
    spread = case.finding.inspection.bad_gradients and case.finding.name != policy.STATE
    for rank in case.reports:
        summary = summaries[rank.rank]
        if summary.guilty:
            bare = Culprit(rank.rank, stage=summary.stage, micro_batch=summary.micro_batch, verdict=summary.verdict)
            culprit = detailed.get(rank.rank, bare)
            culprit.host, culprit.device = rank.host, rank.device
            culprit.loss, culprit.gradient_norm = rank.loss, rank.norm
            if cause and culprit.verdict == "unknown" and culprit is not bare:
                culprit.reason = f"the replay was given up: on rank {cause.rank}, {cause.failure}"
            if incident.action == "rolled_back" and culprit.advice:
                culprit.advice = _RESUMING.sub("", culprit.advice)
            incident.culprits.append(culprit)
        elif spread or rank.bad_loss:
            incident.victims.append(rank.rank)
    incident.model = type(case.context.probe.module).__name__
    incident.history = _history(case.reports, case.context.step, scales, incident.loss_scale)
    if case.finding.name == "spike" and policy.is_spike_in_loss_alone(case.finding.stats.agreed):
        incident.history["spike_in"] = "loss"
    incident.summary = terminal.summary(incident)
    incident.parameter_norms = _largest(case.reduced_norms)
    if replays := max(summary.replays for summary in summaries.values()):
        incident.diagnosis = {"seconds": max(summary.seconds for summary in summaries.values()), "replays": replays}


def _history(reports: list[RankReport], step: int, scales: list[float], scale: float | None) -> dict[str, Any]:
    length = max(len(rank.norms) for rank in reports)
    complete = [rank.losses for rank in reports if len(rank.losses) == length]
    complete = list(filter(any, complete)) or complete  # Only the last stage of a pipeline has a loss.

    def ending_now(values: Any) -> list[float | None]:
        return [None] * (length - len(values)) + [float(f"{value:.5g}") for value in values[-length:]]

    return {
        "steps": list(range(step + 1 - length, step + 1)),
        "loss": ending_now([sum(column) / len(column) for column in zip(*complete, strict=True)]),
        "scale": ending_now([*scales, scale or 1.0]) if length else [],
        "norms": {str(rank.rank): ending_now(rank.norms) for rank in reports},
    }


def _largest(norms: dict[str, float]) -> dict[str, float]:
    ranked = sorted(norms, key=lambda name: -math.inf if math.isnan(norms[name]) else -norms[name])
    kept = set(ranked[:_MAX_PARAMETER_NORMS])
    return {name: norm for name, norm in norms.items() if name in kept}
