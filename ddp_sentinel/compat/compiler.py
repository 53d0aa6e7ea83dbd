"""Staying out of the way of torch.compile and CUDA graphs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ddp_sentinel import console
from ddp_sentinel.compat import private

Function = TypeVar("Function", bound=Callable[..., Any])
_EVAL_FRAME = "torch._C:_dynamo.eval_frame"
_NAMES = "set_code_exec_strategy _FrameExecStrategy _FrameAction"
private.declare(private.PROTECTION, {_EVAL_FRAME: _NAMES, "torch._dynamo.eval_frame": "OptimizedModule _orig_mod"})
_FOUND = [private.find(f"{_EVAL_FRAME}.{name}") for name in _NAMES.split()]


def untraced(function: Function, *, callees_too: bool = True) -> Function:
    """Keep torch.compile from compiling this function or its callees, at no cost per call.

    Compiled code that calls it still inlines it, so a hook must also return early when `is_compiling()`.
    """
    set_strategy, strategy, action = _FOUND
    if set_strategy and strategy and action:
        set_strategy(function.__code__, strategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT))
    return function


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` run as plain Python, also when compiled code calls it. That costs such code a graph break."""
    disabled = torch.compiler.disable(function)

    @untraced
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def is_capturing() -> bool:
    """While a CUDA graph is being captured the sentinel does nothing at all."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        console.lose_protection("capture", "steps that are captured in a CUDA graph are not watched")
        return True
    return False


def unwrap_compiled(model: torch.nn.Module) -> torch.nn.Module:
    while isinstance(model, private.loaded_class("torch._dynamo.eval_frame:OptimizedModule")):
        model = model._modules["_orig_mod"]  # type: ignore[assignment]
    return model
