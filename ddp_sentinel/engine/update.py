"""An optimizer's step: whose update it is, and whether it may run."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.actions import skip
from ddp_sentinel.compat import own_time
from ddp_sentinel.compat.autograd import inside_backward
from ddp_sentinel.compat.compiler import is_capturing
from ddp_sentinel.core.step import Phase, StepState
from ddp_sentinel.engine.backward import BackwardPass
from ddp_sentinel.engine.sentinel import Sentinel
from ddp_sentinel.errors import TrainingHalted
from ddp_sentinel.node import counters
from ddp_sentinel.probes.choice import unwatched_wrapper
from ddp_sentinel.probes.optimizers import parameters_of
from ddp_sentinel.recording.session import Recording

_MAX_SEARCHES = 8
_SIDE_BACKWARD = (
    "a backward that missed the watched model gave other parameters of its optimizer non-finite gradients. They are "
    "left out of the update on this rank, with no incident"
)
_REDUCED_BY_HAND = (
    "a plain module is watched, and collectives ran before its update. If they reduce its gradients, a NaN is "
    "still kept from the weights, but each rank decides alone and may blame itself: wrap the model in DDP"
)


class UpdateGate:
    def __init__(self, recording: Recording, sentinels: Callable[[], list[Sentinel]]) -> None:
        self._recording, self._sentinels = recording, sentinels
        self._in_scaler_step: set[int] = set()
        """The threads that are inside `GradScaler.step`."""
        self._skipped: weakref.WeakKeyDictionary[Any, list[StepState]] = weakref.WeakKeyDictionary()
        """The steps that each optimizer has last left out. A step takes one update from it, never a later one."""
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searches = 0

    @own_time.counted
    def _owners(self, optimizer: Any) -> list[Sentinel]:
        owners = self._sentinels()  # If the match fails, a skip that the other ranks make must happen here too.
        with console.best_effort("matching an optimizer to its model"):
            owners = [sentinel for sentinel in owners if sentinel._updates.is_owner(optimizer)]
        return owners

    def is_skipping(self) -> bool:
        return any(sentinel._current.skip for sentinel in self._sentinels())

    def step_starts(self, optimizer: Any) -> bool:
        """Return whether this step can be left out."""
        if self._recording.replay is not None:
            return False
        if not (in_backward := inside_backward()) and not is_capturing():
            return True
        for sentinel in self._recording.recorder.unrecorded(self._owners, optimizer):
            if in_backward:
                sentinel._updates.note_in_backward()
            else:
                sentinel._updates.captured.add(optimizer)
        return False

    def has_had_backward(self, optimizer: Any) -> bool:
        return any(sentinel._current.backwards for sentinel in self._owners(optimizer))

    def is_decided(self, optimizer: Any) -> bool:
        """Whether a skip is in force before the closure has run."""
        return any(sentinel._current.skip for sentinel in self._owners(optimizer))

    def is_scalers_to_skip(self, optimizer: Any) -> bool:
        """A wrapper around an optimizer may run GradScaler's step and update inside its own."""
        outside_scaler = threading.get_ident() not in self._in_scaler_step
        return outside_scaler and any(sentinel._current.scale for sentinel in self._owners(optimizer))

    def must_skip(self, optimizer: Any) -> bool:
        """The gradients are final: the closure, if there is one, has run."""
        self._recording.recorder.want(False)
        owners, before = self._owners(optimizer), self._skipped.get(optimizer, ())
        for sentinel in owners:
            _check_before_update(sentinel, under_scaler=threading.get_ident() in self._in_scaler_step)
        if not owners:
            self._check_stranger(optimizer)
        bad = [
            step
            for sentinel in self._sentinels()
            if skip.applies_to(
                optimizer, step := sentinel._step_to_update(), owns_model=sentinel in owners, owns_any=bool(owners)
            )
            and not (step.phase is Phase.CLOSED and any(step is done for done in before))
        ]
        if bad:
            self._skipped[optimizer] = bad
            with console.best_effort("clearing the bad gradients", protects=True):
                skip.zero_gradients(optimizer)
        return bool(bad)

    def _check_stranger(self, optimizer: Any) -> None:
        """An optimizer of no watched model is the user's own affair, unless its model has a parallel wrapper."""
        if optimizer in self._strangers or self._searches >= _MAX_SEARCHES or not self._sentinels():
            return
        self._strangers.add(optimizer)
        self._searches += 1
        with console.best_effort("looking for unwatched models"):
            if name := unwatched_wrapper(list(parameters_of(optimizer))):
                cure = "call ddp_sentinel.wrap on it, as on any copy of a watched model"
                console.lose_protection("unwatched", f"an optimizer trains a {name} that is not watched: {cure}")

    @own_time.counted
    def step_ends(self, optimizer: Any) -> None:
        if inside_backward() or is_capturing() or self._recording.replay is not None:
            return
        recording = self._recording
        recording.recorder.want(False)
        closed = [s._close_step() for s in self._owners(optimizer) if s._current.backwards and not s._probe.runs_update]
        if counted := [step for step in closed if not step.is_counted]:
            counters.current.count_step(skipped=any(step.is_skipped for step in counted))
        if closed:
            recording.end_step()
        _record_if_needed(recording)

    def around_scaler_step(self, scaler: Any, optimizer: Any, step: Callable[[], Any]) -> Any:
        """A step that GradScaler skips never reaches the optimizer's hooks."""
        self._recording.recorder.want(False)
        for sentinel in self._owners(optimizer):
            sentinel._scaler_steps(scaler)
        self._in_scaler_step.add(threading.get_ident())
        try:
            result = step()
        finally:
            self._in_scaler_step.discard(threading.get_ident())
        self.step_ends(optimizer)
        return result

    def overflowed_elsewhere(self, optimizer: Any) -> bool:
        """Whether a scaler that sees only this rank's shard must skip with the other ranks."""
        protected = (sentinel for sentinel in self._owners(optimizer) if sentinel.options.policy != "observe")
        return any(s._probe.scaler_sees_one_shard and s._step_to_update().bad_gradients for s in protected)


class LibrarySteps:
    """For a library that runs the step itself. A check and an update run collectives, and may raise TrainingHalted."""

    def __init__(self, sentinel: Sentinel, recording: Recording) -> None:
        self._sentinel, self._recording = sentinel, recording

    def backward_will_start(self) -> None:
        self._recording.recorder.unrecorded(self._sentinel._note_kept_gradients)

    def forget_backwards(self) -> None:
        self._sentinel._forget_backwards()

    def check_backward(self, loss: Tensor | None) -> None:
        self._check([] if loss is None else [loss], is_micro_batch=True)

    def update(self, run: Callable[[bool], bool]) -> None:
        sentinel, recording = self._sentinel, self._recording
        recording.recorder.want(False)
        if sentinel._probe.runs_update:
            self._check([], is_micro_batch=False)
            recording.recorder.unrecorded(sentinel._drift.before_update, sentinel.step, sentinel.options)
        step = sentinel._current
        if not recording.recorder.unrecorded(run, step.skip is not None) and not step.is_skipped:
            incident = recording.recorder.unrecorded(sentinel._update_was_refused)
            if incident is not None and incident.action == "halted":
                raise TrainingHalted(incident)
        counters.current.count_step(skipped=recording.recorder.unrecorded(sentinel._close_step).is_skipped)
        recording.end_step()
        _record_if_needed(recording)

    def _check(self, roots: list[Tensor], *, is_micro_batch: bool) -> None:
        """To the rest of the engine this is a backward that reduces, and whose gradients have been read."""
        sentinel = self._sentinel

        def reduce() -> None:
            assert sentinel._probe.sync is not None
            sentinel._probe.sync.note(reduces=True)
            sentinel._probe.sync.is_micro_batch, sentinel._desync.waiting = is_micro_batch, True

        sentinel._forwards.thread = threading.get_ident()
        backward = BackwardPass(self._recording, roots, [None] * len(roots), None, None)
        self._recording.recorder.unrecorded(backward.run, reduce, [sentinel])


def _check_before_update(sentinel: Sentinel, *, under_scaler: bool) -> None:
    """The last chance to stop gradients that the checks of their backward did not settle."""
    if sentinel._current.awaits_repeat:
        sentinel._end_sound_pass()
    step, probe, protects = sentinel._current, sentinel._probe, sentinel.options.policy != "observe"
    if not probe.runs_update and (step.backwards or step.went_round):  # Not for a step's later optimizers.
        sentinel._drift.before_update(sentinel.step, sentinel.options)
    if probe.outside and probe.outside is not sentinel._unreduced.known_outside and sentinel.options.drift != "off":
        sentinel._unreduced.warn_of_unwrapped()
    if sentinel._recovery.dropping.dropped and sentinel._recovery.dropping.has_nothing_left() and not step.skip:
        step.skip_at_update()
    if sentinel._forwards.unchecked or (step.went_round and probe.gradients()):
        _check_unreduced(sentinel, protects=protects and not under_scaler)
    elif sentinel._forwards.pending and not step.backwards and probe.gradients():
        sentinel._updates_without_backward += 1
        if sentinel._updates_without_backward >= len(probe.optimizers):  # Several may share one backward.
            console.lose_protection("no backward", "an update uses gradients that no `backward()` of the model made")
    if by_hand := bool(step.backwards) and probe.may_be_reduced_by_hand():
        console.lose_protection("by hand", _REDUCED_BY_HAND)
    if not under_scaler:
        sentinel._scaler = None
    if protects and not step.skip and not under_scaler:
        # The other ranks know nothing of such a backward, so only these parameters can be left out.
        for parameter in skip.with_bad_gradients(probe.outside) if step.has_side_backward else ():
            parameter.grad = None
            console.lose_protection("side backward", _SIDE_BACKWARD)
        unsettled = step.backwards and (
            by_hand or step.after_cleared_skip or step.has_unread_gradients or step.scaler_skips
        )
        if unsettled and (step.scaler_skips or sentinel._updates.has_bad_gradients(step.limit_at_update())):
            step.skip_at_update()
            if not step.is_counted:
                console.warn_once("late", f"step {sentinel.step} is left out: its optimizer got non-finite gradients")
    with console.best_effort("sampling the update"):
        sentinel._vitals.ranges.before_update(sentinel.step)


def _check_unreduced(sentinel: Sentinel, *, protects: bool) -> None:
    """It may raise TrainingHalted, on this rank alone."""
    step, unreduced, incident = sentinel._current, sentinel._unreduced, None
    step.backwards = max(step.backwards, 1)
    if not sentinel._is_announced:
        sentinel._announce()
    unreduced.warn(step)
    if protects:
        incident = unreduced.skip_if_bad(
            step, sentinel._forwards.unchecked, sentinel._context, sentinel._skips_in_a_row
        )
    if not incident and step.went_round and not step.checks and sentinel._local.channel:
        incident = unreduced.find_drift(sentinel.step, sentinel._local.channel, sentinel._context)
    if incident:
        sentinel._local.publish(incident, sentinel.options, merge=False)
        if incident.action == "halted":
            sentinel._local.announce_end(incident)
            raise TrainingHalted(incident)


def _record_if_needed(recording: Recording) -> None:
    recording.recorder.want(recording.batches.expects_forward() or recording.awaits_backward())
