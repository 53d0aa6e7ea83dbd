"""Watches the user's own tensor code from a batch's delivery to `backward`, with a module's call as one entry.

It is a TorchFunctionMode that is off torch's stack inside modules, loaders, compiled code, backward and optimizers.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddp_sentinel import console
from ddp_sentinel.compat import own_time, private
from ddp_sentinel.compat.functions import ALIAS, ESCAPE, HOST_READ, IGNORED, RANDOM, WRITE, traits_of
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.recording.graph import Call
from ddp_sentinel.recording.prelude import MODULE_COST, Prelude
from ddp_sentinel.recording.tape import MAX_CALLS, Tape, outputs_of

_DeviceContext = private.find("torch.utils._device:DeviceContext")
private.declare(
    private.REPLAY,
    {
        "torch._C": "_len_torch_function_stack _push_on_torch_function_stack _pop_torch_function_stack",
        "torch.utils._device": "DeviceContext",
    },
)


class LoopRecorder(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.prelude = tape, Prelude()
        self.enabled = False
        self.thread = threading.get_ident()
        self.only_data = False
        """Between a backward and the next forward, only what is done to a batch matters."""
        self.host_reads = 0
        self.open_call: Call | None = None
        """The model or compiled function that is running."""
        self.wanted = self._live = self._is_patched = False
        self._depth = 0
        self.installed = False
        self._inputs_get_changed = False
        """A model has been seen to write into its batch, so from now on a replay needs a copy."""

    def install(self, patches: Patches, switch_hooks: Callable[[bool], None]) -> None:
        """`switch_hooks` puts in, or takes out, the hooks that must exist only while calls are recorded."""
        self.installed, self._switch_hooks = True, switch_hooks
        patches.on_undo(self._uninstall)

    def is_recording(self) -> bool:
        """Whether a torch call that this thread made now would be recorded."""
        return self._live and threading.get_ident() == self.thread

    def is_paused(self) -> bool:
        return bool(self._depth)

    def _uninstall(self) -> None:
        self.want(False)
        self._switch_hooks(False)
        self.tape.clear()
        self.enabled = self.installed = False

    def stop_in_forked_child(self) -> None:
        if self._live:
            self.want(False)

    def want(self, wanted: bool) -> None:
        """Start or stop recording. What other threads do is no part of the step."""
        if threading.get_ident() == self.thread:
            self.wanted = wanted and self.enabled and self.prelude.allows_recording
            self._place()

    def pause(self) -> None:
        self._depth += 1
        self._place()

    def resume(self) -> None:
        self._depth -= self._depth > 0
        self._place()

    def unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return function(*args, **kwargs)
        self._depth += 1
        self._place()
        try:
            return function(*args, **kwargs)
        finally:
            self.resume()

    def reset(self) -> None:
        """Recover from a call that never returned, such as one cut short by Ctrl-C."""
        if self.open_call is not None and self.open_call.compiled is None:
            self.open_call, self._depth = None, 0

    def _place(self) -> None:
        if (self.wanted and not self._depth) or self._is_patched or torch._C._len_torch_function_stack():
            self._move()

    @own_time.counted
    def _move(self) -> None:
        if not self.installed or threading.get_ident() != self.thread:
            return
        self._is_patched = self._live = live = self.wanted and not self._depth
        modes = []
        for _ in range(torch._C._len_torch_function_stack()):
            if (mode := torch._C._pop_torch_function_stack()) is not self:
                modes.append(mode)
        if live:
            # Below the user's modes, which pop from the top. Only `set_default_device` insists on the bottom.
            above_default = bool(modes) and isinstance(modes[-1], _DeviceContext) and hasattr(modes[-1], "old_device")
            modes.insert(len(modes) - above_default, self)
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
        self._switch_hooks(live)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if torch.compiler.is_compiling() or not self._live or threading.get_ident() != self.thread:
            return func(*args, **kwargs)
        call, traits, started = None, IGNORED, own_time.now()
        try:
            traits = traits_of(func)
            if kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None):
                traits |= WRITE
            if traits & (WRITE | RANDOM):
                call = self._before(func, args, kwargs, traits)
            elif traits & ESCAPE:
                self.tape.note_escape(func, args)
        except Exception as error:
            self._give_up(error)
        self._depth += 1
        self._live = False
        own_time.seconds += own_time.now() - started
        try:
            result = func(*args, **kwargs)
        finally:
            started = own_time.now()
            self._depth -= self._depth > 0
            self._live = self.wanted and not self._depth
        if traits & HOST_READ:
            self.host_reads += 1
        elif traits != IGNORED and (isinstance(result, Tensor) or _holds_tensors(result)):
            try:
                if not traits & (WRITE | RANDOM) and self._is_worth_recording(args, kwargs):
                    call = self.tape.start(func, args, kwargs)
                if call is not None:
                    self.tape.finish(call, result, aliases=traits == ALIAS)
            except Exception as error:
                self._give_up(error)
        own_time.seconds += own_time.now() - started
        return result

    def _is_worth_recording(self, args: Any, kwargs: Any) -> bool:
        return (not self.only_data or self.tape.touches_data(args, kwargs)) and self._affords(1)

    def _affords(self, cost: int) -> bool:
        if self.tape.calls <= MAX_CALLS and (torch.is_grad_enabled() or self.prelude.spend(cost)):
            return True
        self.tape.forget_calls()
        self.wanted = self._live = False
        return False

    def _before(self, func: Any, args: Any, kwargs: Any, traits: int) -> Call | None:
        tape = self.tape
        target = kwargs["out"] if kwargs.get("out") is not None else args[:1] or tuple(kwargs.values())[:1]
        # Upkeep of weights, such as an average or a clamp, is no part of the step.
        if traits & WRITE and tape.writes_outside(target) and not tape.touches_data(args, kwargs):
            return None
        if not self._is_worth_recording(args, kwargs):
            return None
        call = tape.start(func, args, kwargs)
        if traits & RANDOM:
            tape.note_random(call, torch_only=True)
        if traits & WRITE:
            tape.note_write(call, target)
        return call

    def _give_up(self, error: Exception) -> None:
        console.note_failure("recording the step", error)
        self.tape.clear()
        self.wanted = self._live = False

    @own_time.counted
    def enter(
        self, function: Any, args: Any, kwargs: Any, *, is_model: bool = False, torch_only: bool = False
    ) -> Call | None:
        """Something starts that is recorded as one entry. Always pair it with `leave`."""
        outermost = self.enabled and not self._depth and (is_model or (self.wanted and self._affords(MODULE_COST)))
        self.pause()
        if not outermost or function is None:
            return None
        try:
            if is_model:
                self.tape.restart_from((args, kwargs))
            elif self.only_data and self._evaluates_other_data(args, kwargs):
                return None
            call = self.open_call = self.tape.start(function, args, kwargs)
            call.from_model |= is_model
            self.tape.note_random(call, torch_only=torch_only)
            if self._inputs_get_changed:
                self.tape.note_write(
                    call, [tensor for tensor in outputs_of((args, kwargs)) if self.tape.is_batch(tensor)]
                )
        except Exception as error:
            self._give_up(error)
            return None
        return call

    def _evaluates_other_data(self, args: Any, kwargs: Any) -> bool:
        """An entry would only keep such inputs alive. If `kwargs` are not known yet, a batch may be among them."""
        return kwargs is not None and not torch.is_grad_enabled() and not self.tape.touches_data(args, kwargs)

    @own_time.counted
    def leave(self, call: Call | None, result: Any, late_kwargs: Any = None) -> None:
        """`late_kwargs` are keyword arguments that were not known at `enter`."""
        if call is not None:
            self.open_call = None
            try:
                if late_kwargs:
                    call.kwargs = self.tape.add_inputs(call, late_kwargs)
                for value in call.inputs:
                    if (root := value.root).batches and root.is_stale():
                        self._inputs_get_changed = True
                self.tape.finish(call, result)
            except Exception as error:
                self._give_up(error)
        self.resume()


def _holds_tensors(result: Any) -> bool:
    return isinstance(result, (tuple, list)) and any(isinstance(part, Tensor) for part in result[:4])
