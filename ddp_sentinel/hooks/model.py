"""The hooks on a watched model: around its forward, and on saving and loading."""

import weakref
from typing import Any

import torch
from torch import nn

from ddp_sentinel import console
from ddp_sentinel.compat import attachments
from ddp_sentinel.compat.compiler import untraced
from ddp_sentinel.engine.sentinel import Sentinel
from ddp_sentinel.engine.update import LibrarySteps
from ddp_sentinel.errors import TrainingHalted
from ddp_sentinel.guards.outputs import first_bad_output
from ddp_sentinel.hooks.exits import ExitHooks
from ddp_sentinel.recording.forwards import Forward
from ddp_sentinel.recording.session import Recording


class ModelHooks:
    """The model owns its sentinel through these hooks; nothing else keeps either alive."""

    def __init__(self, sentinel: Sentinel, recording: Recording, exits: ExitHooks) -> None:
        self._sentinel, self._recording, self._exits = sentinel, recording, exits
        model, module, patches = sentinel._probe.model, sentinel._probe.module, sentinel._probe.patches
        # The module may outlive its DDP wrapper, and must not keep that wrapper's sentinel.
        weak_sentinel = weakref.ref(sentinel)

        def before_save(*_: Any) -> None:
            alive = None if torch.compiler.is_compiling() else weak_sentinel()
            if (
                alive
                and alive._probe.model is not None
                and (incident := recording.recorder.unrecorded(alive._before_saving))
            ):
                exits.lone_halt = incident
                raise TrainingHalted(incident)

        def after_load(*_: Any) -> None:
            if alive := weak_sentinel():
                alive._weights_loaded()

        attachments.hook(model, model.register_forward_pre_hook(self.before, prepend=True, with_kwargs=True), patches)
        attachments.hook(model, model.register_forward_hook(self.after, with_kwargs=True, always_call=True), patches)
        # A scripted module refuses these two methods, though its `state_dict` runs the hooks.
        attachments.hook(module, nn.Module.register_state_dict_pre_hook(module, before_save), patches)
        attachments.hook(module, nn.Module.register_load_state_dict_post_hook(module, after_load), patches)
        sentinel._probe.call_when_joined(sentinel._mirror_step)
        sentinel._probe.follow(LibrarySteps(sentinel, recording))

    def __del__(self) -> None:
        # `sys.exit` unwinds the stack, and with it the model, before any exit handler runs.
        try:
            if self._sentinel._probe.model is None and not self._exits.keep_if_dying(self._sentinel):
                self._sentinel._model_freed()
        except Exception:
            return

    @untraced
    def before(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._recording.replay is None:
            self._sentinel._forward_starts(model, args, kwargs)

    @untraced
    def after(self, model: nn.Module, args: Any, *rest: Any) -> None:
        """`rest` is the keyword arguments and the output. If the forward has raised, torch passes only the output."""
        if torch.compiler.is_compiling():
            return
        sentinel, output = self._sentinel, rest[-1]
        if self._recording.replay is not None:
            self._recording.replay.model_returns()
        elif sentinel.options.check_eval and sentinel._forwards.running and sentinel._forwards.is_recorded_here():
            forward = sentinel._forward_ends(output)
            self._recording.recorder.unrecorded(self._check_evaluation, model, (args, rest[0]), output, forward)
        else:
            sentinel._forward_ends(output)

    def _check_evaluation(self, model: nn.Module, inputs: Any, output: Any, forward: Forward | None) -> None:
        sentinel = self._sentinel
        with console.best_effort("checking an evaluation"):
            bad = first_bad_output(output) if forward is None or not model.training else None
            if bad is not None:
                sentinel._local_faults.report_evaluation(sentinel._context(), forward, inputs, bad)
