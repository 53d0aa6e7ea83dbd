"""The host time that the sentinel takes from the job."""

import functools
from collections.abc import Callable
from time import perf_counter as now
from typing import Any, TypeVar

from ddp_sentinel.compat.compiler import untraced

Function = TypeVar("Function", bound=Callable[..., Any])
seconds = 0.0
waited = 0.0
"""For the GPU to finish the job's own kernels. That is no part of `seconds`."""
_is_counting = False


def counted(function: Function) -> Function:
    """Count the time in `function`. One that is called from another counts once."""

    @functools.wraps(function)
    @untraced
    def call(*args: Any, **kwargs: Any) -> Any:
        global seconds, _is_counting
        if _is_counting:
            return function(*args, **kwargs)
        offset, _is_counting = seconds + waited - now(), True
        try:
            return function(*args, **kwargs)
        finally:
            _is_counting = False
            if (total := offset + now() - waited) > seconds:
                seconds = total

    return call  # type: ignore[return-value]
