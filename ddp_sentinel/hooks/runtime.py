"""What the sentinels of a process share: the patches of torch, the recording, and the list of themselves."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ddp_sentinel import console
from ddp_sentinel.compat import attachments, own_time, private
from ddp_sentinel.compat.compiler import is_capturing, untraced
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.config import Options
from ddp_sentinel.engine.backward import BackwardPass
from ddp_sentinel.engine.sentinel import Sentinel
from ddp_sentinel.engine.update import UpdateGate
from ddp_sentinel.hooks import backward, clipping, compiled, loaders
from ddp_sentinel.hooks import recording as recording_hooks
from ddp_sentinel.hooks.exits import ExitHooks
from ddp_sentinel.hooks.model import ModelHooks
from ddp_sentinel.hooks.modules import ModuleHooks
from ddp_sentinel.hooks.optimizer import OptimizerHooks
from ddp_sentinel.hooks.scaler import ScalerHooks
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.provenance.batch_info import BatchInfo
from ddp_sentinel.recording.session import MIB, Recording


class Runtime:
    exits: ExitHooks

    def __init__(self) -> None:
        self.patches, self.recording = Patches(), Recording()
        self._sentinels: list[weakref.ref[Sentinel]] = []
        self.installing = threading.RLock()
        """Several threads may each bring a first model, and the patches must go in once."""
        self.closed: Any = WeakIdKeyDictionary()
        """The modules whose sentinel the script has closed, or whose wrapper was refused. Only `wrap` watches them."""
        self.before_next_backward: Callable[[], None] | None = None
        self._follows_loaders = self._follows_training = False
        self._modules = ModuleHooks(self.recording.recorder, self.probes, self._part_is_called)

    def sentinels(self) -> list[Sentinel]:
        return [sentinel for reference in self._sentinels if (sentinel := reference()) is not None]

    def probes(self) -> list[Probe]:
        return [sentinel._probe for sentinel in self.sentinels() if sentinel._probe.model is not None]

    def watch(self, probe: Probe, options: Options) -> Sentinel:
        self.follow_loaders()
        if not self._follows_training:
            self._follows_training, gate = True, UpdateGate(self.recording, self.sentinels)
            backward.install(self._backward, self.recording, self.patches)
            self._gate, self._optimizers = gate, OptimizerHooks(gate, self.recording, self.patches)
            clipping.let_skipped_steps_pass(self.patches, gate.is_skipping)
            self._scalers = ScalerHooks(gate, self.patches)
            self.exits = ExitHooks(self.recording, self.sentinels, self.patches)
        sentinel = Sentinel(probe, options, self.recording, self.probes, self._close)
        try:
            ModelHooks(sentinel, self.recording, self.exits)
        except BaseException:
            probe.close()  # Half of the hooks would go on running for a sentinel that nothing knows.
            raise
        self._sentinels = [weakref.ref(other) for other in (*self.sentinels(), sentinel)]
        self.recording.recorder.thread = threading.get_ident()
        return sentinel

    def link_shared_buffers(self, model: Any) -> None:
        """Models that share a layer, as an actor and a critic may, must both copy its buffers before either runs."""
        buffers = set(map(id, model.buffers()))
        alive = (sentinel for sentinel in self.sentinels() if sentinel._probe.model is not None)
        sharing = [sentinel for sentinel in alive if not buffers.isdisjoint(map(id, sentinel._probe.module.buffers()))]
        references = list(map(weakref.ref, sharing))

        @untraced
        def start_steps(*_: Any) -> None:
            if torch.compiler.is_compiling() or self.recording.replay is not None or not torch.is_grad_enabled():
                return
            for sentinel in (reference() for reference in references):
                if sentinel in self.sentinels() and sentinel._probe.model is not None:
                    with console.best_effort("noting the buffers"):
                        self.recording.recorder.unrecorded(sentinel._start_step)

        for probe in (sentinel._probe for sentinel in sharing if len(sharing) > 1):
            attachments.hook(probe.model, probe.model.register_forward_pre_hook(start_steps), probe.patches)

    def _close(self, sentinel: Sentinel) -> None:
        if (model := sentinel._probe.model) is not None:
            self.closed.update(dict.fromkeys([model, sentinel._probe.inner]))
        self.remove(sentinel)

    def remove(self, sentinel: Sentinel) -> None:
        self._sentinels = [weakref.ref(other) for other in self.sentinels() if other is not sentinel]
        if not self._sentinels:
            self.patches.undo()
            self.recording.forget_batches()
            self._follows_loaders = self._follows_training = False
        self.configure()

    def configure(self) -> None:
        """Record only if some sentinel may replay."""
        recorder = self.recording.recorder
        probes = [s._probe for s in self.sentinels() if s.options.diagnose != "off" or s.options.policy == "drop"]
        self._modules.known.clear()
        self.recording.budget.limit = (
            min((s.options.max_held_mib for s in self.sentinels()), default=Options.max_held_mib) * MIB
        )
        purposes = private.REPLAY, *(f"{probe.library} replay" for probe in probes)
        if absent := probes and private.missing(*purposes) + compiled.missing():
            console.warn_once("replay", f"torch {torch.__version__} lacks {absent[0]}: bad steps are not diagnosed")
        recorder.enabled = bool(probes) and not absent
        if recorder.enabled:
            recording_hooks.install(recorder, self._modules, self.patches, self._may_run_unseen)
        else:
            recorder.want(False)

    def _backward(self, engine: Callable[[], Any], roots: Any, seeds: Any) -> Any:
        if pending := self.before_next_backward:
            self.before_next_backward = None
            with console.best_effort("finding the optimizer's model", protects=True):
                pending()
        scaled = self._scalers.take(roots[0] if roots else None)
        scaler, loss = (scaled.scaler, scaled.loss) if scaled else (None, None)
        result = BackwardPass(self.recording, roots, seeds, scaler, loss).run(engine, self.sentinels())
        if self._optimizers.has_seen_none() and self._gate.is_skipping():
            with console.best_effort("following an optimizer's wrapper"):
                self._optimizers.find_wrappers()
        return result

    def _part_is_called(self, module: Any) -> None:
        for sentinel in () if torch.is_grad_enabled() and module.training else self.sentinels():
            if module is sentinel._probe.inner:
                sentinel._evaluation_starts(module, ())

    def _may_run_unseen(self) -> None:
        for sentinel in () if is_capturing() else self.sentinels():
            sentinel._may_run_unseen()

    # The runtime is the loaders' listener.

    def follow_loaders(self) -> None:
        if not self._follows_loaders:
            self._follows_loaders = True
            loaders.install(self, self.patches)

    @own_time.counted
    def fetching(self) -> None:
        if self.recording.on_training_thread():
            self.recording.recorder.pause()

    @own_time.counted
    def fetched(self, info: BatchInfo | None) -> None:
        recording = self.recording
        if not recording.on_training_thread():
            if info is not None and self.sentinels():
                recording.deliver(info)
            return
        try:
            if info is not None and recording.replay is None:
                # A loop may fetch its first batch before it wraps its model, so one is kept.
                if not (is_watching := bool(self.sentinels())):
                    recording.forget_batches()
                recording.deliver(info)
                recording.recorder.want(is_watching)
                self._may_run_unseen()
            elif recording.replay is None:  # A loader has started or ended.
                recording.end_evaluation(None)
                if not recording.batches.expects_forward() and not recording.awaits_backward():
                    recording.recorder.want(False)
        finally:
            recording.recorder.resume()

    def tagged(self, info: BatchInfo) -> None:
        self.recording.batches.add_tag(info)


current = Runtime()
