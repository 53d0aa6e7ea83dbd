"""From a finding to an incident, on every rank together.

Whatever fails on one rank, it must still reach each collective here. So local work is best effort, and only
reduced values choose the path.
"""

import copy
import dataclasses
import pickle
import time

from ddp_sentinel import console
from ddp_sentinel.comm.store import node_name
from ddp_sentinel.core import blame, policy
from ddp_sentinel.core.records import Fault, Finding, RankReport, RankSummary
from ddp_sentinel.core.recovery import is_cured_by_rollback, step_to_restore
from ddp_sentinel.diagnosis.case import Case, Conclusion, StepContext
from ddp_sentinel.diagnosis.conclude import before_replays, conclude, declined
from ddp_sentinel.engine import assemble
from ddp_sentinel.engine.repeats import Repeats
from ddp_sentinel.engine.run_up import RunUpTracker
from ddp_sentinel.incident import Culprit, Incident, culprit_from_dict, plain
from ddp_sentinel.report import terminal
from ddp_sentinel.report.publisher import Publisher


class Investigation:
    def __init__(self, context: StepContext, finding: Finding, own: RankReport, publisher: Publisher) -> None:
        """Runs collectives: the ranks exchange their reports, and so come to one decision."""
        self._collectives, self._publisher = context.probe.collectives, publisher
        reports: list[RankReport] = sorted(self._collectives.all_gather(own), key=lambda report: report.rank)
        context = dataclasses.replace(context, divergence=blame.divergence(reports))
        if any(r.may_be_alone for r in reports) and not all(finding.name in r.findings for r in reports):
            finding, reports = _on_some_replicas(finding, reports)
        decision = policy.gravest([report.decision for report in reports])
        has_gone_wrong = bool(context.divergence) or any(report.drifts for report in reports)
        is_cured = decision.action == "halted" and is_cured_by_rollback(finding.name, diverges=has_gone_wrong)
        restored = step_to_restore(reports) if is_cured else None
        self.may_drop = restored is None and all(report.may_drop for report in reports)
        incident = assemble.outline(finding, reports, decision if restored is None else policy.Decision("rolled_back"))
        incident.restored_step = restored
        suspects = []
        with console.best_effort("blaming a rank"):
            suspects = blame.suspects(finding.name, reports, finding.stats.agreed)
        if context.probe.locates_faults and not blame.born_in_reduction(finding.name, reports):
            suspects = [report.rank for report in reports if finding.name in report.findings]
        room = publisher.capsule_room(incident, context.options)
        self._case = Case(context, finding, reports, incident, _reduced_norms(context, finding), suspects, room)

    def diagnose(self, run_up: RunUpTracker, repeats: Repeats) -> Incident | None:
        """Runs collectives. Returns None if the replays show that nothing is wrong."""
        case, name = self._case, self._case.finding.name
        if declined(case) is None and name not in (policy.BACKOFF, policy.BUFFERS):
            self._publish_first(run_up)
        self._conclusion = conclude(case)
        summaries = self._gather(self._conclusion)
        self._capsule_bytes = sum(summary.capsule_bytes for summary in summaries.values())
        reproduced = {rank for rank, summary in summaries.items() if summary.reproduced}
        if name == policy.BACKOFF and not reproduced:
            return None
        if name == policy.BUFFERS and case.suspects and not any(summary.guilty for summary in summaries.values()):
            case.context.probe.buffers.accept_inf(case.finding.faults.get(name, Fault()).buffers)
            return None
        if name == policy.BUFFERS and reproduced:  # The others got the buffer by DDP's broadcast.
            summaries = {rank: summary._replace(guilty=rank in reproduced) for rank, summary in summaries.items()}
        self._complete(case.incident, self._conclusion, summaries, run_up)
        with console.best_effort("comparing with earlier incidents"):
            (repeats.explain if declined(case) else repeats.note)(case)
        return case.incident

    def _publish_first(self, run_up: RunUpTracker) -> None:
        """A replay runs the user's code, and may end the job. What is known by now must survive that."""
        conclusion, incident = before_replays(self._case), copy.deepcopy(self._case.incident)
        self._complete(incident, conclusion, self._gather(conclusion), run_up)
        with console.best_effort("telling of the incident"):
            if self._writes():
                self._publisher.publish_before_diagnosis(incident, self._case.context.options)

    def _gather(self, conclusion: Conclusion) -> dict[int, RankSummary]:
        return {summary.rank: summary for summary in self._collectives.all_gather(conclusion.summary())}

    def _complete(
        self, incident: Incident, conclusion: Conclusion, summaries: dict[int, RankSummary], run_up: RunUpTracker
    ) -> None:
        guilty = sorted(rank for rank, summary in summaries.items() if summary.guilty)
        details = [self._culprit_of(rank, conclusion) for rank in guilty[: assemble.DETAILED_CULPRITS]]
        with console.best_effort("describing the incident"):
            scales = [step.scale for step in run_up.past]
            assemble.complete(incident, self._case, summaries, [culprit for culprit in details if culprit], scales)
        run_up.annotate(incident)
        incident.time = time.time()

    def _writes(self) -> bool:
        return self._collectives.rank == next(
            report.rank for report in self._case.reports if report.node == node_name()
        )

    def publish(self) -> None:
        """Runs a collective if the job halts."""
        case, rank = self._case, self._collectives.rank
        with console.best_effort("telling of the incident"):
            case.incident.summary = terminal.summary(case.incident)
            self._publisher.publish(
                case.incident,
                case.context.options,
                rank=rank,
                writes=self._writes(),
                calls_back=case.reports[0].rank == rank,
                capsule=self._conclusion.capsule,
                capsule_bytes=self._capsule_bytes,
            )
        if case.incident.action == "halted":
            self._collectives.all_reduce_max(0)  # The first rank to exit gets the others killed, so all write first.

    def _culprit_of(self, rank: int, conclusion: Conclusion) -> Culprit | None:
        data = b""
        if rank == self._collectives.rank:
            with console.best_effort("describing the culprit"):
                data = pickle.dumps(plain(conclusion.culprit))
        data = self._collectives.broadcast_bytes(data)
        with console.best_effort("describing the culprit"):
            return culprit_from_dict(pickle.loads(data)) if data else None
        return None


def _on_some_replicas(finding: Finding, reports: list[RankReport]) -> tuple[Finding, list[RankReport]]:
    """The update is cleared, so the incident belongs to the step that found the fault."""
    faults, step = (
        {name: fault.if_alone or fault for name, fault in finding.faults.items()},
        max(r.step for r in reports),
    )
    declined = "a replay would add nothing"
    return dataclasses.replace(finding, faults=faults), [
        r._replace(step=step, declines_replay=declined) for r in reports
    ]


def _reduced_norms(context: StepContext, finding: Finding) -> dict[str, float]:
    norms = context.probe.whole_norms(dict(finding.norms))
    return {name: finding.stats.agreed.unscaled(norm) for name, norm in norms.items()}
