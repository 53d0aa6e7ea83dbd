"""The state of one watched model, and the events that change it: forward, backward, check, update.

The methods with an underscore are for `engine/` and `hooks/`. Nothing below them ever gets a Sentinel.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ddp_sentinel import console
from ddp_sentinel.actions import halt
from ddp_sentinel.actions.skip import WeightBackup, with_bad_gradients
from ddp_sentinel.comm.step_all_reduce import LocalStats, StepAllReduce
from ddp_sentinel.comm.store import SideChannel
from ddp_sentinel.compat import own_time
from ddp_sentinel.compat.autograd import graph_leaves
from ddp_sentinel.config import Options
from ddp_sentinel.core import policy
from ddp_sentinel.core.drift import JOINED
from ddp_sentinel.core.policy import Inspection
from ddp_sentinel.core.records import Fault, Finding
from ddp_sentinel.core.run_up import WEIGHTS_LOADED
from ddp_sentinel.core.stats import MENDED, UNSOUND, ReducedStats, StepStats
from ddp_sentinel.core.step import Phase, Skip, StepState
from ddp_sentinel.core.verdict import Divergence
from ddp_sentinel.diagnosis.case import DiagnosisHistory, StepContext
from ddp_sentinel.engine import inspection, saved_state
from ddp_sentinel.engine.drift import HIGHEST, SIGNALS, DriftCheck
from ddp_sentinel.engine.incidents import Investigation
from ddp_sentinel.engine.local import LocalIncidents
from ddp_sentinel.engine.local_faults import LocalFaults
from ddp_sentinel.engine.measurement import Measurement
from ddp_sentinel.engine.passes import Passes
from ddp_sentinel.engine.recovery import Recovery
from ddp_sentinel.engine.repeats import Repeats
from ddp_sentinel.engine.unreduced import UnreducedUpdates
from ddp_sentinel.engine.vitals import Vitals
from ddp_sentinel.errors import TrainingHalted
from ddp_sentinel.guards import GUARDS
from ddp_sentinel.guards.desync import DesyncGuard
from ddp_sentinel.guards.watchdog import Watchdog
from ddp_sentinel.guards.weights import WeightGuard
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import counters
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.optimizers import UpdateTracker
from ddp_sentinel.recording.forwards import Forward, ForwardLog
from ddp_sentinel.recording.graph import Batch, is_training
from ddp_sentinel.recording.micro_batches import BackwardRoots
from ddp_sentinel.recording.session import Recording
from ddp_sentinel.report import proof
from ddp_sentinel.report.publisher import Publisher


class Sentinel:
    """Watches one model. Get it with `ddp_sentinel.of(model)`.

    Attributes:
        step: The number of the step in progress, from 0. Skipped steps count.
        options: The options in force.
    """

    def __init__(
        self,
        probe: Probe,
        options: Options,
        recording: Recording,
        all_probes: Callable[[], list[Probe]],
        on_close: Callable[["Sentinel"], None],
    ) -> None:
        self.step = 0
        self.options = options
        self._arguments: dict[str, Any] = {}
        self._probe, self._all_probes, self._on_close = probe, all_probes, on_close
        self._current = StepState()
        self._previous: StepState | None = None
        """The last step, until the next backward: a second optimizer may still come for it."""
        self._is_announced = self._buffers_saved = False
        self._saved_for: tuple[Batch, ...] = ()
        """The batches of the forward without gradients before which the buffers were saved."""
        self._all_reduces_early = False
        self._backup: WeightBackup | None = None
        self._takes_one_pass = False
        self._skips_in_a_row = 0
        self._lasting: str | None = None
        """Under `observe`: a finding that persists, and has been reported."""
        self._step_scaler: Any = None
        """The GradScaler whose `scale` this step has called."""
        self._scaler: Any = None
        """One that steps the optimizer of a loop which scales its loss by hand."""
        self._updates_without_backward = 0
        self._vitals, self._repeats, self._diagnoses = Vitals(probe), Repeats(), DiagnosisHistory()
        self._updates, self._forwards = UpdateTracker(probe), ForwardLog(probe.model, recording)
        self._passes = Passes(probe, self._forwards)
        guards: dict[type, Any] = {kind: kind(probe, self._updates, self._forwards, all_probes) for kind in GUARDS}
        self._guards = list(guards.values())
        self._weights: WeightGuard = guards[WeightGuard]
        self._desync: DesyncGuard = guards[DesyncGuard]
        self._drift, self._publisher = DriftCheck(probe), Publisher()
        self._recovery = Recovery(probe, self._updates, self._weights, self._vitals, self._drift)
        self._no_signals: dict[str, Tensor | None] = dict.fromkeys([*(g.finding for g in self._guards), *SIGNALS])
        self._local = LocalIncidents(probe, self._publisher, self._vitals.run_up)
        self._local_faults = LocalFaults(self._weights, self._local)
        self._unreduced = UnreducedUpdates(probe, self._updates, self._drift, self._local_faults)

    @property
    def last_incident(self) -> Incident | None:
        """The latest `Incident`, or None."""
        return self._local.latest

    @last_incident.setter
    def last_incident(self, incident: Incident | None) -> None:
        self._local.latest = incident

    def state_dict(self) -> dict[str, Any]:
        """What a resumed job needs to go on counting steps and judging the run. Plain data; no collective."""
        return saved_state.save(self.step, self._skips_in_a_row, self._vitals.baseline, self._vitals.run_up)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            FormatError: It is damaged, or from a newer release. The sentinel is then unchanged.
        """
        self.step, self._skips_in_a_row, self._vitals.baseline = saved_state.load(state, self._vitals.run_up)

    def close(self) -> None:
        """Stop watching. Closing the last sentinel undoes the patches to torch. Call it on every rank."""
        self._probe.close()
        self._current, self._forwards.pending, self._forwards.unchecked = StepState(), [], []
        self._publisher.flush()
        self._on_close(self)

    def _model_freed(self) -> None:
        self._probe.close()
        self._forwards.pending, self._forwards.unchecked, self._backup = [], [], None
        recording = self._forwards.recording  # Its tape may hold the model's parameters.
        if recording.on_training_thread() and recording.is_between_steps() and not recording.recorder.is_paused():
            recording.end_step()
        if not self._all_probes():  # No step will end again, so nothing else would let go of prefetched batches.
            recording.budget.release_all(but_for=[])
            recording.batches.forget_habits()

    # Forward.

    def _start_step(self) -> None:
        if self._buffers_saved and not any(batch.released for batch in self._saved_for):
            return
        self._buffers_saved, self._saved_for, probe = True, (), self._probe
        if self._weights.due:
            probe.refresh()
            counters.current.rank = probe.collectives.rank
        self._forwards.recording.recorder.tape.device = probe.device
        probe.buffers.save(probe.module)
        self._drift.step_starts(self.options)
        if self._local.channel is None and (groups := probe.collectives.groups):
            self._local.channel = SideChannel(groups)
            # The models of a job are told apart by their order among those on the same ranks.
            number = [other for other in self._all_probes() if other.collectives.groups == groups].index(probe)
            watchdog = Watchdog(self._desync, self._local.channel, number, self._exit_if_ended, self._report_desync)
            probe.patches.on_undo(watchdog.stop)

    @own_time.counted
    def _forward_starts(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        is_recorded = self._forwards.begin(model, self._probe.inner, args, kwargs)
        if not torch.is_grad_enabled():
            if is_recorded:
                self._evaluation_starts(model, (args, kwargs))
        elif is_recorded:
            with console.best_effort("noting a forward pass"):
                self._start_step()
                self._saved_for = ()
                if model.training:
                    self._desync.forward_starts()
                self._forwards.add_pending((args, kwargs), self._probe.forward_starts(), is_training(model))
                self._vitals.ranges.note_autocast()
                if self._forwards.unchecked:
                    self._weights.before_later_forward()
        elif self._forwards.trains_unrecorded():
            with console.best_effort("noting the buffers", protects=True):
                self._start_step()

    def _evaluation_starts(self, module: nn.Module, inputs: Any) -> None:
        """In training mode it moves the buffers, so a step starts here. It starts again if the batch is dropped."""
        with console.best_effort("noting a forward pass"):
            self._forwards.note_evaluation(inputs)
            if module.training and not self._forwards.pending and not self._current.backwards:
                self._start_step()
                self._saved_for = self._saved_for or self._forwards.recording.batches.last_evaluated

    @own_time.counted
    def _forward_ends(self, output: Any) -> Forward | None:
        """Return the forward, if it had gradients on."""
        if not self._forwards.running or not self._forwards.is_recorded_here():
            return None
        forward = None
        with console.best_effort("noting a forward pass"):
            counters.current.heartbeat_time = time.time()
            self._desync.progress += 1
            forward = self._forwards.note_outputs(output)
        self._forwards.end(output)
        return forward

    def _may_run_unseen(self) -> None:
        """Compiled code and direct calls of `forward` bypass the hooks, so such a step starts with its batch."""
        if not self._forwards.has_seen_training:
            with console.best_effort("noting the buffers"):
                self._start_step()

    # Backward.

    def _backward_starts(self, roots: list[Tensor], scaler: Any, describe: Callable[[], BackwardRoots]) -> Measurement:
        self._step_scaler, self._updates_without_backward = scaler or self._step_scaler, 0
        step, forwards, scaler, limits = self._current, self._forwards, self._step_scaler or self._scaler, (0.0, 0.0)
        if self._previous is not None and self._previous.skip:  # An optimizer that steps less often still has them.
            with console.best_effort("clearing the bad gradients", protects=True):
                for parameter in with_bad_gradients([*self._probe.parameters(), *self._probe.outside]):
                    parameter.grad.detach().zero_()
        self._previous, forwards.roots = None, roots
        step.start_backward()
        if self.options.policy == "drop":
            self._recovery.dropping.backward_starts(step, describe)
        with console.best_effort("preparing for backward"):
            if step.phase is not Phase.OPEN and not self._probe.locates_faults:
                self._note_kept_gradients()
            elif not step.backwards:
                self._passes.first_backward_starts()
            if scaler is not None:
                self._probe.readings.expect_scale(self._vitals.scales.scale or scaler._init_scale)
            limits = self._vitals.baseline.limits(self.options, self._vitals.run_up.first_norm)
            self._desync.backward_starts()

        def losses() -> list[Tensor]:
            backwards = (*(micro.backward for micro in earlier), describe())
            return [backward.loss for backward in backwards if backward.loss is not None]

        earlier, count = tuple(forwards.unchecked), self._desync.count
        on_host = StepStats(
            step=self.step,
            so_far=UNSOUND if step.finding or step.skip else MENDED if self._recovery.dropping.dropped else 0,
            spike_limit=limits[0],
            loss_limit=limits[1],
            copy_is_due=self._recovery.rollbacks.is_due(self.step, self.options),
            forwards=count,
            negated_forwards=-count,
            gradients_kept=step.gradients_kept,
        )
        scale = self._probe.loss_scale() if scaler is None else scaler._scale
        signals = self._no_signals | self._drift.signals()
        return Measurement(self._probe, self._guards, on_host, scale, losses, self._all_reduces_early, signals)

    def _note_kept_gradients(self) -> None:
        """Before a backward adds its own."""
        step, forwards = self._current, self._forwards
        if step.phase is not Phase.OPEN and not forwards.unchecked:
            with console.best_effort("preparing for backward"):
                step.gradients_kept = self._updates.gradients_were_kept(step.skip)
                if not step.gradients_kept:  # If this fails, a new step has begun.
                    step.gradients_kept = self._passes.evidence()

    def _forget_backwards(self) -> None:
        self._forwards.unchecked, self._current.backwards = [], 0
        self._probe.readings.clear()

    def _backward_stops(
        self, measurement: Measurement, describe: Callable[[], BackwardRoots], *, completed: bool
    ) -> None:
        measurement.stop(completed=completed)
        if measurement.sync.went_round:
            self._unreduced.note_backward(self._current, describe)
        if self.options.policy == "drop":
            is_summing = measurement.sync.reached or bool(self._forwards.unchecked)
            self._recovery.dropping.backward_stops(
                self._current, reached=measurement.sync.reached, is_summing=is_summing
            )
        self._desync.waiting &= completed and measurement.sync.reduced
        self._current.has_side_backward |= not measurement.sync.reached
        if not completed:
            self._forwards.pending = []

    def _backward_ends(self, measurement: Measurement, backward: BackwardRoots) -> Finding | None:
        """After a backward that syncs, this runs the step's one collective and its one host sync."""
        backward.scale = measurement.scale
        if not self._is_announced:
            self._announce()
        if (sync := measurement.sync).is_micro_batch:
            backward.loss = backward.loss if sync.loss is None else sync.loss
            self._forwards.add_micro_batch(self._current.end_backward(), backward)
            if not sync.reduced:
                with console.best_effort("noting the weights"):
                    self._weights.after_unchecked_backward()
        if not sync.reduced:
            return None
        all_reduce = measurement.all_reduce or measurement.start_all_reduce()
        finding = self._check(*all_reduce.finish(self._vitals.sample(self.step, scaled=backward.scale is not None)))
        if self._current.skip and finding is None and not self._current.awaits_repeat:
            with console.best_effort("undoing the step", protects=True):  # The loop may never come to an update.
                self._probe.buffers.restore()
        return finding

    def _announce(self) -> None:
        self._is_announced = True
        with console.best_effort("announcing the model"):
            proof.announce(self._probe, self.options)

    def _check(self, stats: ReducedStats, samples: list[float]) -> Finding | None:
        """Runs a collective if a stat is suspicious."""
        agreed, finding = stats.agreed, None
        self._all_reduces_early = not agreed.signals[policy.OUTSIDE]
        if self._current.is_abandoned(agreed):
            self._start_afresh(same_data=bool(agreed.gradients_kept))
        else:
            self.step = int(agreed.step)
        self._current.check(stats)
        self._vitals.read(self.step, self._current, stats, samples)
        if not self._probe.optimizers:
            with console.best_effort("noting the weights"):
                self._updates.note_weights()
        alarmed = not all(agreed.signals[guard.finding] < guard.limit for guard in self._guards)
        if alarmed or policy.needs_inspection(agreed, self.options.min_scale):
            finding = self._inspect(stats)
        if warning := self._desync.warning(agreed):
            console.warn_once("desync", warning)
        is_sound = finding is None and self._current.finding is None and agreed.so_far < UNSOUND
        if is_sound and agreed.so_far == MENDED:
            self._recovery.dropping.more_have_come(self._forwards.unchecked)
        if agreed.signals[HIGHEST] and (drift := self._drift.compare(stats, self._current.finding)):
            self._report_drift(drift)
        if agreed.copy_is_due and is_sound:
            scaler = self._step_scaler or self._scaler
            is_ordinary = functools.partial(self._vitals.is_ordinary, self.step, self._current)
            self._recovery.rollbacks.copy(self.step, self.options, is_ordinary, scaler, agreed.scale)
        return finding

    def _report_drift(self, finding: Finding) -> None:
        """It says nothing of this step, which may have an incident of its own."""
        if (incident := self._investigate(finding, [], [])) is not None:
            self.last_incident = incident
            if incident.action == "halted":
                raise TrainingHalted(incident)

    def _inspect(self, stats: ReducedStats) -> Finding | None:
        step, may_replay = self._current, self.options.diagnose == "auto" and self._diagnoses.backoffs.has_room()
        known = Inspection(
            bad_gradients=step.was_refused,
            severity_so_far=policy.severity(step.finding),
            reported_as_lasting=policy.severity(self._lasting),
            bad_before=step.bad_gradients,
            backoff_needs_no_replay=self._vitals.scales.explains_overflow() or not may_replay,
        )
        known = inspection.with_spoiled_weights(known, self._weights, step, stats)
        # Inside a bad step the loop may have moved the weights itself, and may yet move them back.
        may_go_back = step.skip or known.spoiled_weights
        guards = [guard for guard in self._guards if not (may_go_back and guard is self._weights)]
        finding = inspection.inspect(self._probe, guards, stats, known, self.options.min_scale)
        is_news = step.inspect(stats, finding.inspection, finding.name or None)
        is_routine = finding.name == policy.BACKOFF and finding.inspection.backoff_needs_no_replay
        return finding if is_news and not is_routine else None

    def _investigate(self, finding: Finding, together: "list[Sentinel]", roots: list[Tensor]) -> Incident | None:
        """Decide, diagnose, act and publish, for all the models of a backward on these ranks. Runs collectives."""
        context = self._context()
        plan = self._recovery.plan(finding.name, context, self._current, self._skips_in_a_row)
        report = inspection.rank_report(context, finding, plan, list(self._vitals.run_up.past), self.last_incident)
        investigation = Investigation(context, finding, report, self._publisher)
        if incident := investigation.diagnose(self._vitals.run_up, self._repeats):
            if investigation.may_drop:
                self._recovery.dropping.attempt(incident, context, finding, self._current, roots, len(together))
            elif incident.restored_step is not None:
                self._recovery.roll_back(incident.restored_step, self.step, self.options)
                self._skips_in_a_row, self._backup = 0, None
            for sentinel in together:
                sentinel._act(incident, finding, roots, leads=sentinel is self)
            investigation.publish()
        return incident

    def _context(self) -> StepContext:
        held = {probe: model for probe in self._all_probes() if (model := probe.model) is not None}
        return StepContext(
            self.step,
            self.options,
            self._probe,
            list(held),
            self._forwards.recording,
            self._forwards.unchecked,
            self._diagnoses,
            self._vitals.ranges.in_half,
            self._updates.in_backward,
            *self._what_the_run_up_says(),
            models=list(held.values()),
        )

    def _what_the_run_up_says(self) -> tuple[Divergence | None, str | None]:
        """Of an incident in this step. An `Investigation` makes one answer of the ranks' divergences."""
        if self._forwards.recording.on_training_thread():  # The watchdog must not wait for the device.
            return self._vitals.run_up.divergence(self.step, self._current), self._vitals.run_up.unrest(self.step)
        return None, None

    def _act(self, incident: Incident, finding: Finding, roots: list[Tensor], *, leads: bool) -> None:
        self.last_incident, step = incident, self._current
        self._drift.is_urgent |= any(culprit.stage != "input" for culprit in incident.culprits)
        if incident.action == "dropped":
            return step.mend()
        if incident.action != "observed" or (finding.name == "spike" and self._probe.optimizers):
            with console.best_effort("noting the weights"):
                self._passes.note_incident(may_move_weights=not self._takes_one_pass and not self._probe.runs_update)
        if incident.action == "observed":
            step.decide(finding.name, None)
            # A fault that is only observed goes on spoiling later steps. Those are not new incidents.
            spoils_state = finding.inspection.gravest_fault >= policy.severity(policy.BUFFERS)
            if policy.RULES[finding.name].incurable:
                self._lasting = finding.name
            elif spoils_state or (finding.inspection.bad_gradients and not step.scaler_skips):
                self._lasting = policy.STATE
            return
        step.decide(finding.name, Skip(leads))
        with console.best_effort("undoing the step", protects=True):
            if not self._takes_one_pass and self._backup is None and not self._probe.sharded:
                self._backup = WeightBackup(self._probe, self._forwards.recording.budget.limit)
            self._undo_side_effects(step)
            watched = {id(parameter) for probe in self._all_probes() for parameter in probe.parameters()}
            related = frozenset(map(id, graph_leaves(roots))) - watched
            step.decide(finding.name, Skip(leads, not self._updates.has_nonzero_gradients(), related))

    def _forget_checked(self) -> None:
        if self.options.policy == "drop":
            self._recovery.dropping.remember(self._forwards.unchecked)
        self._forwards.unchecked = []
        self._desync.start_over()

    def _mirror_step(self) -> None:
        """Under `Join` this rank has no inputs left, and still takes part in the others' collectives."""
        self._desync.waiting, self._drift.seen = True, JOINED
        local = LocalStats(StepStats(step=self.step), dict(self._no_signals))
        try:
            finding = self._check(*StepAllReduce(self._probe.collectives, local).finish([]))
            if finding and (incident := self._investigate(finding, [self], [])) and incident.action == "halted":
                raise TrainingHalted(incident)
        finally:
            self._current = StepState()
            self._forget_checked()
            self._recovery.dropping.end_step(self.step, None)

    # The update.

    def _step_to_update(self) -> StepState:
        return self._current if self._current.backwards or self._previous is None else self._previous

    def _updates_by_hand(self) -> bool:
        return self._updates.in_backward or (self.step > 0 and not self._probe.optimizers)

    def _scaler_steps(self, scaler: Any) -> None:
        if self._current.backwards:
            self._scaler = None if self._step_scaler else scaler

    def _update_was_refused(self) -> Incident | None:
        """Runs collectives. Each rank's gradients had passed the check, so it is their sum that overflowed."""
        step = self._current
        step.was_refused = True
        is_news = not step.has_incident and step.stats is not None and (finding := self._inspect(step.stats))
        return self._investigate(finding, [self], []) if is_news and finding else None

    def _start_afresh(self, *, same_data: bool = False) -> None:
        """The loop cleared the gradients with no optimizer step: it updates by hand, or dropped them itself."""
        old, fresh = self._current, self._forwards.unchecked
        was_skipped = old.skip is not None and old.skip.leads
        if was_skipped or self._updates.are_by_hand():
            counters.current.count_step(skipped=self._close_step(restore=False).is_skipped)
            self._previous = None
        if self.options.policy == "drop":
            self._recovery.dropping.end_step(self.step, None)
        self._current, self._forwards.unchecked = old.successor(len(fresh), same_data=same_data), fresh
        for index, micro in enumerate(fresh):
            micro.index = index

    def _end_sound_pass(self) -> None:
        """At the update: what looked like a bad step's second pass has not repeated the fault."""
        stats, self._current.awaits_repeat = self._current.stats, False
        if stats is None or self._passes.has_moved_back():
            return
        self._start_afresh()
        self._current.end_backward()
        self._current.check(stats)

    def _close_step(self, *, restore: bool = True) -> StepState:
        """The update has run or has been left out."""
        step, backup, self._backup = self._current, self._backup, None
        self._previous, self._current, self._forwards.unchecked = step, StepState(), []
        skipped, self._buffers_saved, self._step_scaler = step.close(), False, None
        self._passes.forget()
        with console.best_effort("undoing the step", protects=True):
            if backup is not None:
                backup.restore_if_non_finite()
            if skipped and restore:
                self._undo_side_effects(step)
        if self.options.policy == "drop":
            self._recovery.dropping.end_step(self.step, step)
        if not step.is_counted:
            self._count(step)
        return step

    def _count(self, step: StepState) -> None:
        if not step.is_skipped:
            self._skips_in_a_row, self._takes_one_pass = 0, step.checks <= 1
        elif not step.scaler_skips:
            self._skips_in_a_row += 1
        with console.best_effort("closing the step"):
            counters.current.heartbeat_time = time.time()
            self._probe.buffers.end_step()
            self._weights.step_closes()
            for guard in () if step.is_skipped else self._guards:
                guard.after_update(self.step, step)
            self._vitals.close_step(self.step, step, self.options.spike_sigma)
        self.step += 1

    def _undo_side_effects(self, step: StepState) -> None:
        """Put back what the step changed besides the weights."""
        if step.skip or self.options.policy != "observe":
            self._probe.buffers.restore(only_non_finite=not step.skip, after_incident=bool(step.skip))
            self._probe.forget_bad_step()

    # Checkpoints.

    def _weights_loaded(self) -> None:
        self._weights.note_load()
        self._recovery.rollbacks.forget()
        self._passes.note_load()
        self._vitals.run_up.note_event(self.step, WEIGHTS_LOADED)
        self._buffers_saved, self._lasting = False, None

    def _before_saving(self) -> Incident | None:
        """Return the incident if the job must halt. Often only one rank saves, so this runs no collective."""
        fault = self._local_faults.find_before_saving()
        if fault is None or self._recovery.mend_for_saving(fault, self.options):
            return None
        is_known = self._lasting == policy.STATE or bool(self.last_incident and self.last_incident.action == "halted")
        if incident := self._local_faults.in_checkpoint(self._context(), fault, is_known=is_known):
            self._local.publish(incident, self.options)
            self._lasting = self._lasting if incident.action == "halted" else policy.STATE
        return incident if incident and incident.action == "halted" else None

    # The watchdog's thread.

    def _report_desync(self, fault: Fault) -> None:
        self._local_faults.report_desync(self._context(), fault)

    def _exit_if_ended(self) -> None:
        if incident := self._local.follow_end(self.options):
            halt.exit_now(incident)
