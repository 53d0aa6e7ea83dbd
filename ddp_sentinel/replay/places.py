"""Where an op of a replay ran: the user's line, the module, and for an op of backward its forward op."""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from ddp_sentinel.compat import frames, ops
from ddp_sentinel.compat.autograd import next_node_number
from ddp_sentinel.compat.frames import is_users
from ddp_sentinel.replay import operands
from ddp_sentinel.replay.events import Place
from ddp_sentinel.replay.program import ENTRY_POINT
from ddp_sentinel.replay.replayer import Observer

_SMALL = 1 << 12
_CHECKPOINT_FILE = checkpoint.__file__


class Places:
    def __init__(self, modules: Mapping[int, str], observer: Observer) -> None:
        self._modules, self._observer = modules, observer
        self._forward_ops: dict[tuple[bool, int], Place] = {}
        self._writes: dict[tuple[bool, int], Place] = {}
        """By the number of the node that autograd makes next, which stands for the op if it wrote into a view."""
        self.order = 0

    def note_forward_op(self, func: Any, name: str, args: Any) -> Place | None:
        """Autograd has numbered this op's node already; backward will know it by that number."""
        if _in_backward() and not torch.is_grad_enabled() and not _is_recomputing():
            return None
        thread, number = key = _key(next_node_number() - 1)
        writes = name.endswith("_") and torch.is_grad_enabled()
        if key in self._forward_ops and not writes:
            return None
        place = self.of(func, in_function_too=False)
        self._forward_ops.setdefault(key, place)
        if writes:
            self._writes[thread, number + 1] = place
        if name in operands.POLES:
            # Weakly: autograd keeps those that the derivative needs, and checkpointed ones must be freed.
            place.arguments = [
                weakref.ref(arg) if isinstance(arg, Tensor) and arg.numel() > _SMALL else arg for arg in args
            ]
        return place if place.op == ops.traits(func).name else None

    def forget_arguments(self) -> None:
        for place in self._forward_ops.values():
            place.arguments = None

    def of_kernel(self, func: Any) -> Place:
        """`func` allocates what a hidden kernel may fill. That is the call of the Function or function around it."""
        place = self.of(func, in_function_too=False)
        callers = [frame for frame in _frames() if is_users(frame.f_code.co_filename)]
        if place.forward is not None:
            place.op, place.site = place.forward.op, None
        elif place.op == str(func):
            place.op = "a kernel"
            if callers and callers[0].f_code.co_name != "forward":
                place.op, place.site = callers[0].f_code.co_name, self._observer.site
                place.site = next(((f.f_code.co_filename, f.f_lineno) for f in callers[1:]), place.site)
        return place

    def of_function(self, function: Any) -> Place:
        """For a hidden kernel that wrote in place. Only the autograd Function that returned the tensor may be known."""
        if (code := getattr(getattr(function, "forward", None), "__code__", None)) is None:
            return Place("a kernel", None, None, self.order, _in_backward())
        return Place(function.__name__, (code.co_filename, code.co_firstlineno + 1), None, self.order)

    def of(self, func: Any, *, in_function_too: bool = True) -> Place:
        """Without `in_function_too`, an op inside a custom autograd Function stands for that Function."""
        site = module = None
        op = ops.traits(func).name
        for frame in _frames():
            code = frame.f_code
            if not in_function_too and "cls" in code.co_varnames and _is_function_apply(frame):
                op, site = getattr(frame.f_locals["cls"], "__name__", op), None
            if site is None and is_users(code.co_filename):
                site = code.co_filename, frame.f_lineno
            if module is None and code.co_name == "forward":
                module = self._modules.get(id(frame.f_locals.get("self")))
            if site is not None and module is not None:
                break
        node = torch._C._current_autograd_node()
        in_a_forward = site is not None and module is not None and (torch.is_grad_enabled() or not in_function_too)
        if node is None or in_a_forward or _is_recomputing():
            return Place(op, site or self._observer.site, module, -1 if node is not None else self.order)
        known = self._writes if node.name().endswith("CopySlices") else self._forward_ops
        forward = known.get(_key(node._sequence_nr()))
        return Place(op, site, module, self.order, in_backward=True, forward=forward)


def _key(number: int) -> tuple[bool, int]:
    """Each thread numbers its own nodes, and on a GPU a reentrant checkpoint builds its graph in another one."""
    return _in_backward() and any(_is_checkpoints(frame, "backward") for frame in _frames()), number


def _in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def _is_checkpoints(frame: FrameType, *functions: str) -> bool:
    return frame.f_code.co_name in functions and frame.f_code.co_filename == _CHECKPOINT_FILE


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward again."""
    for frame in _frames():
        if frames.starts_backward(frame):
            return False
        if _is_checkpoints(frame, "recompute_fn", "backward"):
            return True
    return False


def _is_function_apply(frame: FrameType) -> bool:
    owner = frame.f_locals.get("cls") if not is_users(frame.f_code.co_filename) else None
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


def _frames() -> Iterator[FrameType]:
    """The stack, up to where the replay called into it."""
    return itertools.takewhile(lambda frame: frame.f_code is not ENTRY_POINT, frames.stack())
