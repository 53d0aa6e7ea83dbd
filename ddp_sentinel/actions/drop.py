"""Makes a step's gradients again from its innocent micro-batches.

The reduction has mixed the guilty gradient into every rank's, and a healthy step keeps no copy. So each rank replays.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.norms import Readings, norm_of
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.core.recovery import Dropped
from ddp_sentinel.core.stats import NORM_LIMIT, StepStats
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.probes.base import IsolatedModels, Probe
from ddp_sentinel.recording.micro_batches import MicroBatch
from ddp_sentinel.recording.refills import REFILLED, may_be_refilled
from ddp_sentinel.recording.session import Recording
from ddp_sentinel.replay import hooks
from ddp_sentinel.replay.lockstep import Aborted, Lockstep
from ddp_sentinel.replay.program import PARTLY_RECORDED, Program
from ddp_sentinel.replay.replayer import Observer, Replayer, Result, Trial, describe_error, unobserved

_SHARE_OF_TIMEOUT = 0.4
_OUT_OF_STEP = "the step runs a collective that not every rank can repeat"
_TOLERANCE, _TOLERANCE_IN_HALF = 1e-5, 2e-3
_UNFAITHFUL = "a replay gave {} than its step, so the step depends on state that is not recorded"


@dataclass(frozen=True)
class BadStep:
    """What this rank knows of it."""

    checked: list[MicroBatch]
    """Its micro-batches up to the check before this one. Only those in `known_guilty` are."""
    unchecked: list[MicroBatch]
    known_guilty: frozenset[int]
    own: StepStats
    is_bad_here: bool
    may_be_overflow: bool
    """Under a GradScaler: what is bad on this rank may only be the scaler's routine."""
    expects_more: bool
    """The last step went on with more micro-batches from here."""


def scale_gradients(probe: Probe, factor: float) -> None:
    if factor != 1 and (gradients := _gradients_of(probe)):
        torch._foreach_mul_(gradients, factor)


def spoil_gradients(probe: Probe) -> None:
    """After a drop that was given up. GradScaler and the loop's own checks must still see a bad step."""
    for gradient in _gradients_of(probe):
        gradient.fill_(math.nan)


def _gradients_of(probe: Probe) -> list[Tensor]:
    return [local(holder.grad) for holder in _holders(probe) if holder.grad is not None]


def _holders(probe: Probe) -> list[Tensor]:
    return _inside(probe) + probe.outside


def _inside(probe: Probe) -> list[Tensor]:
    if not probe.outside:
        return probe.gradient_holders()
    outside = set(map(id, probe.outside))
    return [holder for holder in probe.gradient_holders() if id(holder) not in outside]


def drop(probe: Probe, probes: list[Probe], recording: Recording, step: BadStep, refusal: str | None) -> Dropped | str:
    """Runs collectives. On every rank it returns what was dropped, or else why not; the gradients are then lost."""
    collectives = probe.collectives
    lockstep = Lockstep(collectives, collectives.timeout() * _SHARE_OF_TIMEOUT)
    replays = _Replays(probe, Replayer(probe, probes, recording, lockstep), lockstep, step)
    try:
        if refusal := refusal or replays.obstacle(probes, recording):
            raise CannotReplay(refusal)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The step has given them already.
            replays.run(recording)
        reduced = probe.to_reduce()
        lockstep.vote(f"gradients {len(reduced)} {sum(map(Tensor.numel, reduced))}")
    except Aborted:
        refusal = _OUT_OF_STEP if lockstep.out_of_step else None
    except Exception as error:
        refusal = None if lockstep.ended else describe_error(error)
        lockstep.give_up()
        if not isinstance(error, CannotReplay):
            console.debug(error)
    if lockstep.ended:
        return next(filter(None, collectives.all_gather(refusal)), "a replay failed")
    lost, total = map(int, collectives.all_reduce_sum([len(replays.guilty), len(step.checked + step.unchecked)]))
    if not lost:
        return "no micro-batch is bad by itself"
    if lost == total and not collectives.all_reduce_max(step.expects_more)[0]:
        return "no micro-batch of the step is innocent"
    collectives.all_reduce_mean_(reduced)
    dropped, is_finite = Dropped(lost, total, frozenset(replays.guilty)), False
    with console.best_effort("dropping micro-batches"):
        scale_gradients(probe, dropped.factor)
        is_finite = _norm(_gradients_of(probe), probe.device) < math.inf
    return "the rest overflows when it is summed" if collectives.all_reduce_max(not is_finite)[0] else dropped


def _norm(tensors: list[Tensor], device: torch.device) -> float:
    return 0.0 if (norm := norm_of(tensors, device)) is None else norm.item()


class _Replays:
    def __init__(self, probe: Probe, replayer: Replayer, lockstep: Lockstep, step: BadStep) -> None:
        self._probe, self._replayer, self._lockstep, self._step = probe, replayer, lockstep, step
        self._micros = step.checked + step.unchecked
        self.guilty = set(step.known_guilty)
        self._norms: dict[int, float] = {}
        self._tolerance = _TOLERANCE

    def obstacle(self, probes: list[Probe], recording: Recording) -> str | None:
        if not self._step.unchecked:
            return "a rank has run out of inputs"
        if self._step.may_be_overflow:
            return "other gradients have overflowed under the loss scale"
        if hooks.are_present(probes, recording.recorder.tape):
            return "a gradient hook lies on the path, and would run twice"
        if any(holder.grad is not None and holder.grad.layout is not torch.strided for holder in _holders(self._probe)):
            return "some gradients are sparse"
        return None

    def run(self, recording: Recording) -> None:
        """Leave the sum of this rank's innocent gradients in `.grad`. A sharded model reduces them as it goes."""
        step, sharded, vote = self._step, self._probe.sharded, self._lockstep.vote
        self.guilty |= {micro.index for micro in step.unchecked if micro.has_bad_loss()}
        if step.is_bad_here and len(step.unchecked) == 1:
            self.guilty.add(step.unchecked[0].index)
        programs = self._programs([m for m in self._micros if sharded or m.index not in self.guilty], recording)
        vote(f"start {len(programs) if sharded else ''}")
        self._accumulate(programs)
        self._replayer.serve()
        # A fault that does not come again may have been in any of them.
        is_unplaced = step.is_bad_here and self.guilty.isdisjoint(micro.index for micro in step.unchecked)
        if vote("placed", is_unplaced)[0] and (is_unplaced or sharded):
            self.guilty |= {micro.index for micro in step.unchecked if is_unplaced}
            self._accumulate(programs)
        self._replayer.serve()
        self._check_norm()
        if changed := [name for name in self._replayer.changed() if not name.startswith("the gradient of ")]:
            message = f"a replay changed {console.some(changed, 3)}, behind torch's dispatcher"
            console.lose_protection("replay wrote", f'{message}. Set policy="skip" for this job')

    def _programs(self, micros: list[MicroBatch], recording: Recording) -> list[tuple[MicroBatch, Program]]:
        programs, forwards = [], set[Any]()
        for micro in micros:
            program = Program(micro.backward)
            program.scale = 1.0  # The gradients are wanted as scaled.
            program.fields = [value for value in program.outside if value.batches]
            if program.is_partial or program.fills_memory_unseen():
                raise CannotReplay(PARTLY_RECORDED)
            if may_be_refilled(program.fields, micro, self._micros, recording.batches.waiting):
                raise CannotReplay(REFILLED)
            if not forwards.isdisjoint(own := [call for call in program.calls if call.from_model]):
                raise CannotReplay("several backward passes follow one forward, so they are no micro-batches")
            if not own:
                raise CannotReplay("one of the step's backward passes follows no forward, so it is no micro-batch")
            forwards.update(own)
            if any(call.autocast for call in program.calls) or any(h.element_size() < 4 for h in _holders(self._probe)):
                self._tolerance = _TOLERANCE_IN_HALF
            programs.append((micro, program))
        return programs

    def _accumulate(self, programs: list[tuple[MicroBatch, Program]]) -> None:
        sharded = self._probe.sharded
        if gradients := _gradients_of(self._probe):
            torch._foreach_zero_(gradients)
        for micro, program in programs:
            if micro.index in self.guilty and not sharded:
                continue
            harvest = self._replay(micro, program)
            # A shard holds every rank's part, so one that turns out guilty must be left out of another round.
            if sharded and self._lockstep.vote("spoiled", harvest.is_spoiled)[0]:
                harvest = self._replay(micro, program)
            for holder, gradient in () if harvest.is_spoiled else harvest.gradients:
                if holder.grad is not None:
                    local(holder.grad).add_(local(gradient))
            del harvest

    def _replay(self, micro: MicroBatch, program: Program) -> "_Harvest":
        harvest = _Harvest(self._probe, self._step.own.scale, is_muted=micro.index in self.guilty)
        result = self._replayer.run(Trial(program, observer=harvest, compiled=program.compiled, measured=False))
        if self._lockstep.saw_users_collective:
            raise CannotReplay("the step runs a collective, so the ranks' micro-batches depend on each other")
        if micro.index not in self.guilty:
            self._check_loss(micro, result)
            self._norms[micro.index] = harvest.norm()
            if result.bad_buffers or not self._step.own.unscaled(self._norms[micro.index]) < NORM_LIMIT:
                if not self._step.is_bad_here or micro in self._step.checked:
                    raise CannotReplay(_UNFAITHFUL.format("other gradients"))
                self.guilty.add(micro.index)
                harvest.is_spoiled = True
        return harvest

    def _check_loss(self, micro: MicroBatch, result: Result) -> None:
        if (root := micro.backward.root) is None or result.loss is None:
            raise CannotReplay("backward starts from no scalar, so nothing shows that a replay is faithful")
        # A CPU's kernels repeat their bits in any precision, so a wider margin there would only hide a changed forward.
        tolerance = _TOLERANCE if root.is_cpu else self._tolerance
        if not math.isclose(root.item(), result.loss, rel_tol=tolerance, abs_tol=1e-12):
            raise CannotReplay(_UNFAITHFUL.format("another loss"))

    def _check_norm(self) -> None:
        """Against the scan, which has read either each micro-batch's gradients or their sum."""
        step, probe = self._step, self._probe
        if step.is_bad_here or (len(step.unchecked) > 1 if probe.sharded else step.checked):
            return
        norms = [math.hypot(*(self._norms[micro.index] for micro in step.unchecked))]
        if len(step.unchecked) > 1:
            norms.append(_norm([holder.grad for holder in _inside(probe) if holder.grad is not None], probe.device))
        if not any(math.isclose(step.own.norm, norm, rel_tol=max(1e-3, 25 * self._tolerance)) for norm in norms):
            raise CannotReplay(_UNFAITHFUL.format("other gradients"))


class _Harvest(Observer):
    """Takes the gradients of one replay. A muted one gives zeros to the reduction."""

    def __init__(self, probe: Probe, scale: float, *, is_muted: bool) -> None:
        self._probe, self._is_muted = probe, is_muted
        self._holders = _inside(probe)
        self._reduced, self._others = Readings(), Readings()
        self._reduced.expect_scale(scale)
        self.gradients: list[tuple[Tensor, Tensor]] = []
        self.is_spoiled = False

    @contextlib.contextmanager
    def watching(self, models: IsolatedModels) -> Iterator[None]:
        outside = {id(leaf): p for p in self._probe.outside for leaf in (p, models.stand_ins.get(id(p), p))}
        leaves = {id(leaf): leaf for _, leaf in models.leaves if leaf.requires_grad}
        handles = [leaf.register_hook(self._reader(outside.get(at))) for at, leaf in leaves.items()]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _reader(self, outside: Tensor | None) -> Any:
        def read(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            with unobserved():
                if self._is_muted:
                    return torch.zeros_like(gradient)
                (self._reduced if outside is None else self._others).add(gradient)
            if outside is not None:  # The replay puts its `.grad` back before it ends.
                self.gradients.append((outside, gradient))
            return None

        return read

    def finished(self, models: IsolatedModels) -> None:
        made = ((holder, models.stand_ins.get(id(holder), holder).grad) for holder in self._holders)
        self.gradients += [(holder, gradient) for holder, gradient in made if gradient is not None]

    def norm(self) -> float:
        """Of what the wrapper reduces, or NaN if another gradient is bad. Syncs with the device."""
        reduced, others = (readings.take(self._probe.device) for readings in (self._reduced, self._others))
        return (0.0 if reduced is None else reduced.item()) + (0.0 if others is None else others.item() * 0)
