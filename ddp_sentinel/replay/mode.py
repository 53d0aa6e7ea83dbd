"""The dispatch mode under which every replay runs."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_sentinel.compat import ops
from ddp_sentinel.compat.tensors import holds_data, is_wrapper
from ddp_sentinel.probes.choice import is_called_by_wrapper
from ddp_sentinel.replay.bounds import check_bounds
from ddp_sentinel.replay.lockstep import Lockstep
from ddp_sentinel.replay.memory import HostMemoryGuard
from ddp_sentinel.replay.writes import WriteBarrier


class ReplayMode(TorchDispatchMode):
    """Sees each op of a replay, to keep it in step with the other ranks, out of the job's memory, and within limits."""

    supports_higher_order_operators = True

    def __init__(
        self,
        lockstep: Lockstep,
        barrier: WriteBarrier,
        memory: HostMemoryGuard,
        *,
        poisoned: bool = False,
        checks_bounds: bool = False,
    ) -> None:
        super().__init__()
        self._fill, self._checks_bounds = math.nan if poisoned else 0.0, checks_bounds
        self._lockstep, self._barrier, self._memory = lockstep, barrier, memory

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # A DTensor unwraps itself, and its ops on plain tensors come back here.
        kwargs = kwargs or {}
        self._lockstep.check_time()
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        op = ops.traits(func)
        if self._checks_bounds:
            check_bounds(op, args, kwargs)
        if not (op.computes or op.allocates or op.collective or op.random):
            return func(*args, **kwargs)
        self._memory.note_allocated(self._barrier.before(op, args, kwargs))
        if op.collective:
            self._lockstep.before_collective(func, args)
            self._lockstep.saw_users_collective |= not is_called_by_wrapper()
        result = func(*args, **kwargs)
        # Freed memory still holds the NaNs of the step, which would pass for a kernel's own.
        if op.blank and _can_be_filled(result) and not is_called_by_wrapper():
            result.fill_(self._fill)
        if op.allocates and not op.collective:
            self._memory.note_allocated(self._barrier.note_own(result))
        return result


def _can_be_filled(tensor: Tensor) -> bool:
    return holds_data(tensor) and tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested
