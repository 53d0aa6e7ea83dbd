"""The patches with which a module, a custom autograd Function or a compiled call is one entry of the recording."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ddp_sentinel.compat import private
from ddp_sentinel.compat.compiler import untraced
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.hooks import compiled
from ddp_sentinel.hooks.modules import ModuleHooks
from ddp_sentinel.recording.loop import LoopRecorder

private.declare(private.REPLAY, {"torch.autograd.function": "_SingleLevelFunction"})
_has_torch_function: Any = torch.overrides.has_torch_function


def install(recorder: LoopRecorder, modules: ModuleHooks, patches: Patches, on_compiled: Callable[[], None]) -> None:
    if recorder.installed:
        return

    def has_torch_function(tensors: Any) -> bool:
        """nn.Transformer's fused kernels are off under any mode, which would change a frozen teacher's bits."""
        return recorder.unrecorded(_has_torch_function, tensors)

    handles: list[RemovableHandle] = []

    def switch_hooks(live: bool) -> None:
        """This runs around every recorded entry, where `Patches` would double its cost."""
        while handles:
            handles.pop().remove()
        if live:
            handles.append(register_module_forward_pre_hook(modules.before))
        old, new = (_has_torch_function, has_torch_function) if live else (has_torch_function, _has_torch_function)
        if torch.overrides.has_torch_function is old:
            torch.overrides.has_torch_function = new  # type: ignore[assignment]

    if register := private.find("torch.jit._builtins:_register_builtin"):
        register(has_torch_function, "aten::has_torch_function")
    recorder.install(patches, switch_hooks)
    _hide_global_hook(recorder, patches)
    _stay_out_of_exports(recorder, patches)
    _see_custom_functions(recorder, patches)
    compiled.install(recorder, patches, on_compiled)
    os.register_at_fork(after_in_child=recorder.stop_in_forked_child)


def _hide_global_hook(recorder: LoopRecorder, patches: Patches) -> None:
    """A compiled module warns if there is any global hook. Ours is gone before the compiled code runs."""
    if (has_any := private.find("torch.nn.modules.module:_has_any_global_hook")) is None:
        return

    @untraced
    def has_any_global_hook() -> Any:
        return has_any() if torch.compiler.is_compiling() else recorder.unrecorded(has_any)

    patches.replace(torch.nn.modules.module, "_has_any_global_hook", has_any_global_hook)


def _stay_out_of_exports(recorder: LoopRecorder, patches: Patches) -> None:
    """A strict `torch.export` has no hook, and fails under any global hook on modules."""

    def stopping(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            recorder.want(False)
            return original(*args, **kwargs)

        return call

    # torch 2.9 goes through the first, and 2.13 through the second.
    for module, name in (("torch._dynamo", "export"), ("torch._dynamo.convert_frame", "_get_frame")):
        if (original := private.find(f"{module}:{name}")) is not None:
            patches.replace(private.find(module), name, stopping(original))


def _see_custom_functions(recorder: LoopRecorder, patches: Patches) -> None:
    # One class below Function, so that `Function.apply` stays what torch.compile knows, and aliases are seen too.
    base = private.find("torch.autograd.function:_SingleLevelFunction")
    # From torch 2.14 `Function.apply` is in C and passes that class by. So does an alias made before this.
    owner = base if isinstance(vars(torch.autograd.Function).get("apply"), classmethod) else torch.autograd.Function

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        inherited: Any = super(base, cls)
        if not recorder.is_recording():
            return inherited.apply(*args, **kwargs)
        call, result = recorder.enter(cls.apply, args, kwargs), None
        try:
            result = inherited.apply(*args, **kwargs)
            return result
        finally:
            recorder.leave(call, result)

    patches.replace(owner, "apply", classmethod(untraced(apply, callees_too=False)))
