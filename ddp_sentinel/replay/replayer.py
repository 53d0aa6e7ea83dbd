"""One replay of a micro-batch, in a round that every rank takes part in."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ddp_sentinel.compat import rng
from ddp_sentinel.compat.autograd import graph_leaves, set_gradients_aside
from ddp_sentinel.compat.frames import Site, raising_line
from ddp_sentinel.compat.norms import exact_norm, is_finite, value_range
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.tensors import LOW_PRECISION, local
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.probes.base import IsolatedModels, Probe
from ddp_sentinel.recording.graph import Value
from ddp_sentinel.recording.session import Recording
from ddp_sentinel.replay import hooks
from ddp_sentinel.replay.isolation import OUTSIDE, Isolation
from ddp_sentinel.replay.lockstep import Lockstep, RoundFailed
from ddp_sentinel.replay.memory import HostMemoryGuard, free_bytes
from ddp_sentinel.replay.mode import ReplayMode
from ddp_sentinel.replay.precision import in_fp32
from ddp_sentinel.replay.program import Program, run_call
from ddp_sentinel.replay.static_outputs import gradients_kept
from ddp_sentinel.replay.transfer import OnOwnGpu

_EAGER, _COMPILED, _FP32, _WAYS = 1, 2, 3, 4


class Observer:
    """Hears how a replay goes. This one does nothing with it."""

    site: Site | None = None
    """The user's line that the running call was recorded at."""

    def watching(self, models: IsolatedModels) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def starts(self, outside: Mapping[Value, Tensor]) -> None: ...

    def model_returns(self) -> None: ...

    def loss_made(self, roots: list[Tensor]) -> None: ...

    def raised(self) -> None: ...

    def gradient(self, leaf: int, gradient: Tensor) -> None: ...

    def bad_gradient(self, gradient: Tensor) -> None: ...

    def bad_buffer(self, buffer: Tensor) -> None: ...

    def finished(self, models: IsolatedModels) -> None: ...


@dataclass
class Trial:
    program: Program
    replacements: Mapping[Value, Tensor] = field(default_factory=dict)
    observer: Observer = field(default_factory=Observer)
    fp32: bool = False
    compiled: bool = False
    optional: bool = False
    """If it fails, only its own answer is lost."""
    measured: bool = True
    """Take the exact norm of each gradient, which syncs with the device for each."""


@dataclass
class Result:
    loss: float | None = None
    norms: dict[str, float] = field(default_factory=dict)
    """Of the local gradients, unscaled."""
    bad_buffers: bool = False
    error: str | None = None

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms.values())


@dataclass(frozen=True)
class Symptom:
    """What makes a replay count as bad."""

    bad_loss: bool
    norm_limit: float = math.inf
    loss_limit: float = math.inf

    def shows_in(self, result: Result) -> bool:
        bad_loss = self.bad_loss and result.loss is not None and not math.isfinite(result.loss)
        is_high = result.loss is not None and result.loss >= self.loss_limit and self.loss_limit < math.inf
        return bad_loss or is_high or result.bad_buffers or not result.norm < self.norm_limit


def describe_error(error: BaseException) -> str:
    if isinstance(error, CannotReplay):
        return str(error)
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


class Replayer:
    def __init__(self, probe: Probe, probes: list[Probe], recording: Recording, lockstep: Lockstep) -> None:
        """`probe` is the model whose ranks take part. All of `probes` are isolated, since the step may call them."""
        self._probe, self._probes, self._recording, self._lockstep = probe, probes, recording, lockstep
        self._device = probe.device
        self.filler: Program | None = None
        """What this rank runs while only others have a question, if the model needs every rank."""
        self.one_rank_at_a_time = False
        """Bad values pass between the ranks, so one's trial would spoil another's."""
        self.with_hooks = False
        """Run the user's gradient hooks too. They may count or log, so this is off until the fault needs them."""
        self.poisoned = False
        """Fill uninitialised memory with NaN."""
        self.raised_at: Site | None = None
        """The user's line at which the step raised. A replay that raises there too has repeated the fault."""
        self.rounds = 0
        self._isolation, self._memory = Isolation(probes), HostMemoryGuard()
        self._activation_bytes = 0

    def changed(self) -> list[str]:
        """The job's tensors that differ from before the first replay. Syncs with the device."""
        return self._isolation.checksums.changed()

    @property
    def saw_generator(self) -> bool:
        return self._isolation.barrier.saw_generator

    def run(self, trial: Trial) -> Result:
        """Runs collectives: the other ranks must be in `run` or `serve`."""
        own = _FP32 if trial.fp32 else _COMPILED if trial.compiled else _EAGER
        if self.one_rank_at_a_time:
            own += _WAYS * (self._lockstep.collectives.rank + 1)
        # Ranks that meet inside the model must run it the same way, so other ways take their turns first.
        while (agreed := self._lockstep.vote("round", own)[0]) != own and self._lockstep.saw_collectives:
            self._fill_in(agreed)
        return self._round(trial)

    def run_function(
        self,
        prepare: Callable[[Patches], None],
        function: Callable[[], Any],
        look: Callable[[], None],
        observer: Observer,
    ) -> None:
        """Run code that is no micro-batch, on every rank, and undo its writes. Only `function` is observed."""
        self.rounds += 1
        barrier, models = self._isolation.barrier, IsolatedModels()
        self._isolation.watch_models()
        with self._replaying(observer), Patches() as patches, torch.no_grad():
            rng.keep_all(patches)
            patches.on_undo(barrier.restore)
            with torch.compiler.set_stance("force_eager"), ReplayMode(self._lockstep, barrier, self._memory):
                prepare(patches)
                with observer.watching(models):
                    function()
            look()
        self._lockstep.end_round(failed=False)

    def serve(self) -> None:
        """Take part in the others' rounds until no rank has a question left."""
        while agreed := self._lockstep.vote("round", 0)[0]:
            self._fill_in(agreed)

    def _fill_in(self, agreed: float) -> None:
        way = agreed % _WAYS
        if self._lockstep.saw_collectives and self.filler is not None:
            self._round(Trial(self.filler, compiled=way == _COMPILED, fp32=way == _FP32, optional=True))
        else:
            self._round(None)

    def _round(self, trial: Trial | None) -> Result:
        self.rounds += 1
        result = Result()
        if trial is not None:
            self._lockstep.check_time()
            try:
                self._replay(trial, result)
            except RoundFailed:
                result.error = "it failed on another rank"
            except Exception as error:
                if not trial.optional or self._lockstep.ended:
                    raise
                result.error = describe_error(error)
            if result.error and not trial.optional:
                raise CannotReplay(result.error)
        self._lockstep.end_round(failed=result.error is not None)
        return result

    def _check_room_for_fp32(self) -> None:
        """Low-precision activations double, and so do the weights' copies and their gradients."""
        weights = [shard.weight for probe in self._probes for shard in probe.shards()]
        widened = sum(weight.numel() * 4 for weight in weights if weight.dtype in LOW_PRECISION)
        if free_bytes(self._device) < 2 * self._activation_bytes + widened + sum(w.numel() * 4 for w in weights):
            raise CannotReplay("there is not enough memory for it")

    def _replay(self, trial: Trial, result: Result) -> None:
        program, observer = trial.program, trial.observer
        if trial.fp32:
            self._check_room_for_fp32()
        kept = gradients_kept(self._probes) if trial.compiled else contextlib.nullcontext()
        with kept, self._replaying(observer), self._isolation(program, fp32=trial.fp32) as models:
            models.poisoned = self.poisoned
            if self.with_hooks:
                hooks.carry_over(self._probes, models)
            read = _gradients_read(models, observer, result) if trial.measured else contextlib.nullcontext()
            with self._modes(trial, models), read:
                roots, seeds = self._forward(trial, models, result)
                if seeds:
                    self._backward(roots, seeds, models)
            for slot, before in models.buffers:
                if self._probe.buffers.went_bad(slot, before):
                    result.bad_buffers = True
                    observer.bad_buffer(slot.owner[slot.key])
            observer.finished(models)

    def _forward(self, trial: Trial, models: IsolatedModels, result: Result) -> tuple[list[Tensor], list[Any]]:
        program, observer = trial.program, trial.observer
        in_loop = hooks.in_loop(self._recording.recorder.tape) if self.with_hooks else {}
        try:
            roots, seeds = program.run(
                self._device, models.stand_ins, trial.replacements, observer, compiled=trial.compiled, hooks=in_loop
            )
        except BaseException as error:
            if self.raised_at is None or raising_line(error) != self.raised_at:
                raise
            result.loss = math.nan
            observer.raised()
            return [], []
        with unobserved():
            result.loss = next((local(root).item() for root in roots if root.numel() == 1), None)
            observer.loss_made(roots)
            # Masked logits are -inf, so only NaN and +inf make an output bad.
            for root in () if seeds else (root for root in roots if not value_range(root)[1] < math.inf):
                result.loss = math.nan
                observer.bad_gradient(local(root))
            self._activation_bytes = self._activation_bytes or self._isolation.barrier.live_bytes()
        return roots, seeds

    def _backward(self, roots: list[Tensor], seeds: list[Any], models: IsolatedModels) -> None:
        with unobserved():
            known = {id(leaf) for name, leaf in models.leaves if name != OUTSIDE}
            strangers = [leaf for leaf in graph_leaves(roots) if id(leaf) not in known]
        with Patches() as patches, torch.autocast(self._device.type, enabled=False):
            set_gradients_aside(strangers, patches)
            engine = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
            flags = {"allow_unreachable": True, "accumulate_grad": True}
            run_call(engine, (tuple(roots), tuple(seeds), False, False, ()), flags)

    @contextlib.contextmanager
    def _replaying(self, observer: Observer) -> Iterator[None]:
        self._recording.replay, thresholds = observer, gc.get_threshold()
        try:
            # Its records would set off several full collections, each of which walks all of the job's objects.
            gc.set_threshold(*thresholds[:2], 1 << 30)
            with torch.enable_grad():
                yield
        finally:
            self._recording.replay = None
            gc.set_threshold(*thresholds)

    @contextlib.contextmanager
    def _modes(self, trial: Trial, models: IsolatedModels) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Tracing would leave a compiled model eager for good, and a replay must not compile anything new.
            stack.enter_context(torch.compiler.set_stance("fail_on_recompile" if trial.compiled else "force_eager"))
            if not trial.compiled or self._lockstep.saw_collectives:
                # Other samples can be out of bounds, and so can a position that the failed forward has moved on.
                may_stray = not trial.compiled and (bool(trial.replacements) or self._device.type != "cpu")
                guards = self._lockstep, self._isolation.barrier, self._memory
                stack.enter_context(ReplayMode(*guards, poisoned=self.poisoned, checks_bounds=may_stray))
            stack.enter_context(trial.observer.watching(models))
            if trial.program.sent_from not in (None, self._device):
                stack.enter_context(OnOwnGpu(trial.program.sent_from, self._device))
            if trial.fp32:
                stack.enter_context(in_fp32({name for probe in self._probes for name in probe.input_casts}))
            yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def _gradients_read(models: IsolatedModels, observer: Observer, result: Result) -> Iterator[None]:
    def reader(number: int, name: str) -> Any:
        def read(gradient: Tensor | None) -> None:
            if gradient is not None:
                with unobserved():
                    norm = exact_norm(gradient)
                    observer.gradient(number, local(gradient))
                    result.norms[name] = math.hypot(result.norms.get(name, 0.0), norm)
                    if not math.isfinite(norm) and not is_finite(gradient):
                        observer.bad_gradient(local(gradient))

        return read

    leaves = enumerate(models.leaves)
    handles = [leaf.register_hook(reader(number, name)) for number, (name, leaf) in leaves if leaf.requires_grad]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
