"""Recognise the incident's origin op while the step is being replayed."""

import dataclasses
import itertools
import math
import os
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_sentinel.capsule.values import View
from ddp_sentinel.compat import frames, ops
from ddp_sentinel.compat.frames import Site
from ddp_sentinel.compat.norms import is_finite, value_range
from ddp_sentinel.compat.tensors import holds_data, is_freed, is_wrapper
from ddp_sentinel.compat.trees import instances_in, map_arguments

Fit = tuple[int, bool, bool, int]


@dataclass
class OriginMark:
    """What the diagnosis knows of the origin. Other calls of the same op may give NaN too, and be masked later."""

    op: str
    site: Site | None = None
    order: int = 0
    """How many ops the traced replay had run. Its own checks count too, so the recording's number is only close."""
    call: tuple[Any, Any, Any] | None = None
    """The op and its arguments. An op that writes in place has none, and a later op may have changed them."""
    _best: Fit | None = field(default=None, init=False)

    def fit(self, op: Any, args: Any, kwargs: dict[str, Any], order: int) -> Fit | None:
        """How well a call that is about to run fits, the strongest evidence first. Syncs with the device."""
        if str(op) != self.op:
            return None
        operands = list(instances_in([args, kwargs]))
        if not all(map(holds_data, operands)) or any(map(is_freed, operands)):
            return None
        known = list(instances_in(self.call[1:])) if self.call else []
        same_line = self.site is not None and users_line() == _label(*self.site)
        evidence = sum(map(_equal, known, operands)), same_line, not any(map(_is_spoiled, operands))
        return (*evidence, -abs(order - self.order)) if any(evidence) else None

    def accepts(self, fit: Fit, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Whether this call, which has now run, is the best so far. Syncs with the device."""
        outputs = instances_in([result, ops.traits(op).targets(args, kwargs)])
        if (self._best is not None and fit <= self._best) or all(map(is_finite, outputs)):
            return False
        self._best = fit
        return True

    @property
    def lacks_operands(self) -> bool:
        return self.call is None or any(map(is_freed, instances_in(self.call[1:])))


class OperandCatcher(TorchDispatchMode):
    """Copies the origin's operands in a replay, for an op that overwrites them or reads a gathered weight."""

    supports_higher_order_operators = True

    def __init__(self, mark: OriginMark) -> None:
        super().__init__()
        self._mark, self._order = dataclasses.replace(mark), 0
        self.call: tuple[Any, Any, Any] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented
        self._order += 1
        if (fit := self._mark.fit(func, args, kwargs, self._order)) is None:
            return func(*args, **kwargs)
        copies = map_arguments(_copy, args), {name: map_arguments(_copy, value) for name, value in kwargs.items()}
        result = func(*args, **kwargs)
        if self._mark.accepts(fit, func, args, kwargs, result):
            self.call = func, *copies
        return result


def users_line() -> str | None:
    """An op of backward has none."""
    for frame in itertools.takewhile(lambda frame: not frames.starts_backward(frame), frames.stack()):
        if frames.is_users(frame.f_code.co_filename):
            return _label(frame.f_code.co_filename, frame.f_lineno)
    return None


def _label(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"


def _copy(item: Any) -> Any:
    """`clone` would change the strides of a slice or of an expanded tensor."""
    if not isinstance(item, torch.Tensor):
        return item
    if item.layout != torch.strided:
        return item.detach().clone()
    span = item.detach().as_strided((View.of(item, None).span,), (1,))
    return span.clone().as_strided(item.shape, item.stride())


def _is_spoiled(tensor: torch.Tensor) -> bool:
    """Whether it holds NaN or +inf. A -inf may be a mask."""
    return not value_range(tensor)[1] < math.inf


def _equal(kept: torch.Tensor, tensor: torch.Tensor) -> bool:
    if any(one.layout != torch.strided or one.is_nested for one in (kept, tensor)):
        return False
    alike = (kept.shape, kept.dtype, kept.device) == (tensor.shape, tensor.dtype, tensor.device)
    return alike and not is_freed(kept) and torch.equal(kept, tensor)
