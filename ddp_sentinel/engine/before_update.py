"""What is checked when an optimizer is about to step."""

from ddp_sentinel import console
from ddp_sentinel.actions.skip import with_bad_gradients
from ddp_sentinel.engine.sentinel import Sentinel
from ddp_sentinel.errors import TrainingHalted

_SIDE_BACKWARD = (
    "a backward that missed the watched model gave other parameters of its optimizer non-finite gradients. They are "
    "left out of the update on this rank, with no incident"
)
_REDUCED_BY_HAND = (
    "a plain module is watched, and collectives ran before its update. If they reduce its gradients, a NaN is "
    "still kept from the weights, but each rank decides alone and may blame itself: wrap the model in DDP"
)


def check(sentinel: Sentinel, *, under_scaler: bool) -> None:
    """The last chance to stop gradients that the checks of their backward did not settle."""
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
        for parameter in with_bad_gradients(probe.outside) if step.has_side_backward else ():
            parameter.grad = None
            console.lose_protection("side backward", _SIDE_BACKWARD)
        unsettled = step.backwards and (
            by_hand or step.after_cleared_skip or step.has_unread_gradients or step.scaler_skips
        )
        if unsettled and (step.scaler_skips or sentinel._updates.has_non_finite_gradients()):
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
        sentinel._report_locally(incident, merge=False)
        if incident.action == "halted":
            sentinel._local.announce_end(incident)
            raise TrainingHalted(incident)
