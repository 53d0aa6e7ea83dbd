"""Makes the call of a module that is not watched, such as a teacher, one entry of the recording.

The global hook exists only while the recorder is on, so the modules inside that call run at full speed.
"""

import dataclasses
import enum
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ddp_sentinel import console
from ddp_sentinel.compat import own_time
from ddp_sentinel.compat.compiler import untraced, unwrap_compiled
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.choice import is_parallel
from ddp_sentinel.recording.graph import HeldModule, ModuleCall, is_training
from ddp_sentinel.recording.loop import LoopRecorder
from ddp_sentinel.recording.redirects import holds_the_whole_step


class _Kind(enum.Enum):
    OPEN = "its ops are recorded one by one"
    ENTRY = "a replay calls it again"
    PART = "it is an entry, and a part of a watched model"
    CONSTANT = "a parallel wrapper that no probe can isolate: a replay takes its result as given"


@dataclasses.dataclass
class _Known:
    kind: _Kind
    forgets: weakref.ref[nn.Module]
    """Its callback removes this record before another module can get the same id."""
    is_weighed: bool = False
    draws: dict[bool, bool] = dataclasses.field(default_factory=dict)
    """Whether it draws from Python's or NumPy's generator, in each mode. Their state is slow to copy."""


class ModuleHooks:
    def __init__(
        self, recorder: LoopRecorder, probes: Callable[[], list[Probe]], on_part: Callable[[Any], None]
    ) -> None:
        """`on_part` gets each part of a watched model that is called from outside that model."""
        self._recorder, self._probes, self._on_part = recorder, probes, on_part
        self.known: dict[int, _Known] = {}
        """By id, since a weak dictionary costs 12 calls to read. Clear it when the watched models change."""
        self._weighed: Any = WeakIdKeyDictionary()

    @untraced
    def before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._recorder.thread:
            return
        if not self._recorder.is_recording():
            self._recorder.want(self._recorder.wanted)  # A recorder that stopped inside an op can leave only now.
            return
        with console.best_effort("recording a module's call"):
            if (known := self.known.get(key := id(module))) is None:
                forgets = weakref.ref(module, lambda _: self.known.pop(key, None))
                known = self.known[key] = _Known(self._classify(module), forgets)
            if known.kind is not _Kind.OPEN:
                self._enter(module, known, args, id(sys._getframe(1)))

    def _classify(self, module: nn.Module) -> _Kind:
        parts, probes = {id(part) for part in module.modules()}, self._probes()
        # A hook on an encoder layer would turn off its fused kernel, which is a single op anyway.
        stays_open = isinstance(module, nn.TransformerEncoderLayer) or unwrap_compiled(module) is not module
        if stays_open or any(id(probe.model) in parts for probe in probes):
            return _Kind.OPEN
        for probe in probes:
            if any(part is module for part in probe.model.modules()):
                return _Kind.OPEN if holds_the_whole_step(probe.inner) else _Kind.PART
        if is_parallel(module):
            return _Kind.CONSTANT
        # A few ops cost less than an entry, and their replay sees a loss's own state as it was.
        return _Kind.ENTRY if len(parts) > 1 or isinstance(module, torch.jit.ScriptModule) else _Kind.OPEN

    @own_time.counted
    def _enter(self, module: nn.Module, known: _Known, args: Any, frame: int) -> None:
        recorder, call, kind, draws = self._recorder, None, known.kind, known.draws
        held = HeldModule(module)
        function = ModuleCall(held, is_training(module))

        @untraced
        def after(_: nn.Module, args: Any, *rest: Any) -> None:
            if torch.compiler.is_compiling() or threading.get_ident() != recorder.thread:
                return
            has_raised = len(rest) == 1  # torch then passes no kwargs.
            if has_raised or id(sys._getframe(1)) == frame:  # Otherwise the module has called itself.
                handle.remove()
                recorder.leave(call, rest[-1], None if has_raised else rest[0])
                if function.training not in draws and call is not None and call.random is not None:
                    draws[function.training] = call.random.others_have_moved()

        # A global hook is not given the keyword arguments, and one that stayed would slow the modules inside.
        handle = nn.Module.register_forward_hook(module, after, with_kwargs=True, always_call=True)
        torch_only = not draws.get(function.training, True)
        call = recorder.enter(None if kind is _Kind.CONSTANT else function, args, None, torch_only=torch_only)
        if kind is _Kind.PART:
            self._on_part(module)
        elif not known.is_weighed and call is not None:
            held.kept_for, known.is_weighed = call.batches, True
            self._weigh(held, module)

    def _weigh(self, held: HeldModule, module: nn.Module) -> None:
        """The loop may drop a new module after one call. A new slice of old layers keeps nothing alive."""
        parts = [part for part in module.modules() if part not in self._weighed]
        self._weighed.update(dict.fromkeys(parts))
        tensors = (t for part in parts for t in (*part.parameters(recurse=False), *part.buffers(recurse=False)))
        if weighed := [tensor for tensor in tensors if not is_lazy(tensor)]:
            self._recorder.tape.budget.hold(held, weighed)
