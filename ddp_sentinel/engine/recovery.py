"""What one rank would do about a finding, and the two ways to go on that cost less: a drop and a rollback."""

from ddp_sentinel import console
from ddp_sentinel.config import Options
from ddp_sentinel.core import policy
from ddp_sentinel.core.policy import Decision
from ddp_sentinel.core.records import Fault, RankReport
from ddp_sentinel.core.recovery import is_cured_by_rollback
from ddp_sentinel.core.step import StepState
from ddp_sentinel.diagnosis.case import StepContext
from ddp_sentinel.engine.drift import DriftCheck
from ddp_sentinel.engine.dropping import Dropping
from ddp_sentinel.engine.rollback import Rollbacks
from ddp_sentinel.engine.vitals import Vitals
from ddp_sentinel.guards.weights import WeightGuard
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.optimizers import UpdateTracker


class Recovery:
    def __init__(
        self, probe: Probe, updates: UpdateTracker, weights: WeightGuard, vitals: Vitals, drift: DriftCheck
    ) -> None:
        self._drift = drift
        self._probe, self._updates, self._weights, self._vitals = probe, updates, weights, vitals
        self.dropping, self.rollbacks = Dropping(probe), Rollbacks(probe, updates, weights)

    def plan(self, finding: str, context: StepContext, step: StepState, skips_in_a_row: int) -> RankReport:
        options, obstacle = context.options, None
        if step.backwards and not policy.RULES[finding].incurable:
            with console.best_effort("finding the optimizer"):
                obstacle = self._updates.obstacle()
        decision = policy.decide(finding, options, skips_in_a_row, step.scaler_skips, obstacle)
        may_drop = self.dropping.is_wanted(finding, options, step)
        if may_drop and (excess := self.dropping.excess(context.step)):
            decision, may_drop = Decision("halted", excess), False
        copies, why_none = self.rollbacks.offer(options)
        agreed_at = None if finding == policy.STATE else self._drift.last_agreement()
        would_roll_back = is_cured_by_rollback(
            finding, diverges=context.divergence is not None or agreed_at is not None
        )
        if why_none and decision.action == "halted" and would_roll_back:
            decision = Decision("halted", f"{decision.halt_reason}; {why_none}")
        last_good = min({self._vitals.run_up.last_good(), agreed_at} - {None}, default=None)  # type: ignore[type-var]
        report = RankReport(self._probe.collectives.rank, decision=decision, may_drop=may_drop, copies=copies)
        return report._replace(last_good=last_good, drifts=agreed_at is not None)

    def roll_back(self, to: int, now: int, options: Options) -> None:
        with console.best_effort("the rollback", protects=True):
            self.rollbacks.restore(to)
            self._probe.buffers.save(self._probe.module)  # The skip of this step puts these back.
            self._vitals.go_back(to)
        self.rollbacks.note_rollback(now, options)
        self.dropping = Dropping(self._probe)
        self._drift.look_again()

    def mend_for_saving(self, fault: Fault, options: Options) -> bool:
        """Go back on this rank alone, and have all follow in the next step. One rank's shard would not fit the rest."""
        if options.policy != "observe" and not self._probe.sharded and (copies := self.rollbacks.offer(options)[0]):
            with console.best_effort("the rollback"):
                self.rollbacks.restore(copies[-1])
                self._weights.found = fault
                console.say(f"warning: state_dict() gives the state of step {copies[-1]}: {fault.reason}")
                return True
        return False
