"""Keeps one model's run-up, warns when the run turns, and says what the run-up makes of an incident."""

import collections
import functools
import math
from typing import Any

from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.norms import stack
from ddp_sentinel.core.divergence import Turn, alarm_level, find_turn, has_huge_updates, has_recovered
from ddp_sentinel.core.divergence_words import describe
from ddp_sentinel.core.history import WINDOW, PastStep
from ddp_sentinel.core.run_up import OPTIMIZER_LOADED, SPIKE, LayerSample, Point, RunUp, finite_numbers
from ddp_sentinel.core.step import StepState
from ddp_sentinel.core.unrest import find_unrest
from ddp_sentinel.core.verdict import Divergence
from ddp_sentinel.guards.layers import LayerSampler
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import counters
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.progress import OptimizerProgress
from ddp_sentinel.report.publisher import is_local_rank_zero

_FIRST_SAMPLES, _LONGEST_GAP = 3, 500
_LEVELS_EVERY = 32


def warn_of_range(step: int, low_headroom: str | None, scale: float) -> None:
    if low_headroom and is_local_rank_zero():
        console.say(f"warning: at step {step} {low_headroom}")
    if 0 < scale < 1 and is_local_rank_zero():
        advice = "gradients that overflow at this scale have a cause that scaling cannot cure"
        console.warn_once("scale", f"at step {step} the loss scale is down to {scale:g}: {advice}")


class RunUpTracker:
    def __init__(self, probe: Probe) -> None:
        self.past: collections.deque[PastStep] = collections.deque(maxlen=WINDOW)
        """This rank's own numbers, skipped steps included."""
        self.run_up = RunUp()
        self._probe, self._layers, self._progress = probe, LayerSampler(probe), OptimizerProgress(probe)
        self._turn: Turn | None = None
        """It holds until the run has recovered, also if the numbers stop growing."""
        self._found: Turn | None = None
        """What the last incident showed to this rank."""
        self._has_warned = False
        self._steps = self._skips = self._next_sample = self._job_offset = 0
        self._alarm_loss = self._alarm_norm = self._sampled_norm = 0.0
        self._sampled_at = -1
        self._wants_sample = self._wants_update = self._has_huge_updates = False
        probe.patches.on_undo(functools.partial(counters.current.note_state, "diverging", id(probe), holds=False))

    @property
    def first_norm(self) -> float:
        return self.run_up.points[0].norm if self.run_up.points else 0.0

    def state(self) -> dict[str, Any]:
        return {**self.run_up.state(), "turn": self._turn and list(self._turn)}

    def load(self, state: Any) -> None:
        """None is the state of a release that kept no run-up. If this raises, nothing has changed."""
        run_up, turn = RunUp() if state is None else RunUp.from_state(state), None
        if state is not None and state["turn"]:
            step, *numbers, event, layer = state["turn"]
            turn = Turn._make((int(step), *finite_numbers(numbers, 6), str(event), str(layer)))
        self.run_up, self._sampled_at = run_up, -1
        self._set_turn(turn)
        self._steps = self._skips = self._next_sample = self._job_offset = 0
        self.past.clear()
        self._layers.forget()

    def go_back(self, step: int) -> None:
        """After a rollback."""
        self.run_up.go_back(step)
        self._set_turn(None)
        self._found, self._has_warned, self._has_huge_updates = None, False, False
        self._layers.forget()

    def last_good(self) -> int | None:
        """Ask after `divergence`."""
        return turn.step if (turn := self._turn or self._found) else None

    def is_ordinary(self, number: int, step: StepState) -> bool:
        """Whether nothing, up to the backward that has just been checked, suggests that the run is turning."""
        now = Point(number, step.agreed_loss, step.agreed_norm)
        return not (self._turn or find_turn(self.run_up, now))

    def note_event(self, step: int, kind: str) -> None:
        if self.run_up.points:  # Most runs start by loading weights.
            self.run_up.add_event(step, kind)
            self._wants_sample = True

    def sample(self, step: int) -> list[Tensor]:
        """Scalars on the device, whose values `read` wants back. Most steps have none."""
        is_due = self._wants_sample or self._steps >= self._next_sample
        if not (is_due or self._wants_update) or step == self._sampled_at:
            return []
        if self._steps >= self._next_sample:
            gap = min(max(50, self._steps // 16), _LONGEST_GAP, self._steps + 2)
            self._next_sample = self._steps + (1 if self._steps < _FIRST_SAMPLES - 1 else 2 * gap)
            self._sampled_norm = 0.0
        self._sampled_at, self._wants_sample, self._wants_update = step, False, is_due
        with console.best_effort("sampling the layers"):
            return self._layers.start(keep=is_due)
        return []

    def read(self, step: int, values: list[float], scale: float) -> None:
        if values:
            self.run_up.add_sample(LayerSample(step, self._layers.read(values, scale)))
            self._has_huge_updates = has_huge_updates(self.run_up.samples)

    def close_step(self, number: int, step: StepState) -> None:
        self.past.append(PastStep(step.loss, step.scale or 1.0, step.norm))
        self._skips += step.is_skipped
        if step.is_skipped or not math.isfinite(step.agreed_norm + step.agreed_loss):
            return
        run_up, events = self.run_up, self.run_up.events
        rate, was_loaded = self._progress.read(is_first=not self._steps)
        if was_loaded:
            run_up.add_event(number, OPTIMIZER_LOADED)
        if step.has_incident and step.finding and not self._turn:
            run_up.add_event(number, SPIKE)
        run_up.add(point := Point(number, step.agreed_loss, step.agreed_norm, rate, step.scale or 1.0))
        self._wants_sample |= run_up.events is not events
        if self._steps < _LEVELS_EVERY or not self._steps % _LEVELS_EVERY:
            _, losses, norms, *_ = zip(*run_up.points, strict=True)
            self._alarm_loss, self._alarm_norm = alarm_level(losses), alarm_level(norms)
        self._steps += 1
        if point.norm > 3 * max(1, self._alarm_norm, self._sampled_norm):  # To see which layer grows first.
            self._wants_sample, self._sampled_norm = True, point.norm
        if self._turn:
            if has_recovered(self._turn, run_up) and not (self._has_huge_updates and find_turn(run_up)):
                self._set_turn(None)
        elif self._has_huge_updates or point.loss > max(3, self._alarm_loss) or point.norm > max(30, self._alarm_norm):
            self._look_for_turn(point, step)

    def _set_turn(self, turn: Turn | None) -> None:
        self._turn = turn
        counters.current.note_state("diverging", id(self._probe), holds=turn is not None)

    def _look_for_turn(self, point: Point, step: StepState) -> None:
        turn = find_turn(self.run_up)
        # If this rank's step is ordinary, it is another rank's data, unless the weights themselves show it.
        if turn is None or (turn.is_ordinary(step.loss, step.norm) and not self._has_huge_updates):
            return
        self._set_turn(turn)
        if not self._has_warned and is_local_rank_zero():
            reason, advice = describe(
                turn, self.run_up, point, self._progress.steps_before(point.step + 1, self._skips)
            )
            console.say(f"warning: at step {point.step} the run is diverging: {reason}. Next: {advice}")
        self._has_warned = True

    def divergence(self, number: int, step: StepState) -> Divergence | None:
        """What this rank makes of an incident in this step. It syncs, runs no collective and never raises."""
        with console.best_effort("reading the job's count of steps"):
            self._job_offset = self._progress.steps_before(number, self._skips)
        with console.best_effort("reading the run-up"):
            self._sample_now(number, step.scale)
            now = Point(number, *(v if math.isfinite(v) else math.inf for v in (step.agreed_loss, step.agreed_norm)))
            turn = self._found = self._turn or find_turn(self.run_up, now, witnessed=self._probe.collectives.size > 1)
            if turn and (self._turn or not turn.is_ordinary(step.loss, step.norm)):
                return describe(turn, self.run_up, now, self._job_offset)
        return None

    def unrest(self, number: int) -> str | None:
        """Ask after `divergence`, which samples the layers."""
        return find_unrest(self.run_up, number)

    def _sample_now(self, number: int, scale: float) -> None:
        """Steps that are skipped in a row leave the weights as they were."""
        samples, points = self.run_up.samples, self.run_up.points
        is_known = number == self._sampled_at or (samples and samples[-1].step > (points[-1].step if points else -1))
        if not is_known and self._probe.model is not None and (norms := self._layers.start(keep=False)):
            self._sampled_at = number
            self.read(number, stack(norms, self._probe.device).tolist(), scale)

    def annotate(self, incident: Incident) -> None:
        """Add the run-up and the job's step number. It touches no device, and never raises."""
        diverges = any(culprit.verdict == "divergence" for culprit in incident.culprits)
        if diverges and self._found and not self._turn:  # Steps that are skipped would never show it again.
            self._set_turn(self._found)
        with console.best_effort("describing the run-up"):
            incident.job_step = incident.step + self._job_offset if self._job_offset else None
            turn = self._turn
            last_good = {"last_good": turn.step if turn else None}
            incident.history["run_up"] = self.run_up.for_report(turn.layer if turn else "") | last_good
