"""The hooks around every optimizer's step, and the way that its body is left out.

No public hook can cancel a step. Taking the gradients away does not do: some optimizers count the step, and some raise.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ddp_sentinel import console
from ddp_sentinel.compat import frames, own_time
from ddp_sentinel.compat.compiler import outside_graphs, untraced
from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.compat.patches import Patches, closure_cell
from ddp_sentinel.compat.tensors import local, version_of
from ddp_sentinel.engine.update import UpdateGate
from ddp_sentinel.probes.optimizers import parameters_of
from ddp_sentinel.recording.session import Recording

# Their steps run collectives, scalers or a framework's own hooks around a real optimizer, which is skipped instead.
_SHELLS = ("torch.distributed.", "accelerate.", "lightning", "pytorch_lightning.", "megatron.")
_CALLERS_SEARCHED = 13
Step = Callable[..., Any]


class _Skipped(BaseException):
    """Leaves the body of a step whose closure has just run a bad backward."""


class OptimizerHooks:
    def __init__(self, gate: UpdateGate, recording: Recording, patches: Patches) -> None:
        self._gate, self._patches = gate, patches
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._budget = recording.budget
        self._moves_first: Any = WeakIdKeyDictionary()
        """Whether each optimizer changes the weights before it calls its closure."""
        self._wrappers: set[type] = set()
        self._steps_ended = 0
        self._replacements: dict[int, Step] = {}
        """By the id of the optimizer whose pre-hook has just run."""
        self._gated_cells: set[int] = set()
        zero_grad = torch.optim.Optimizer.zero_grad

        @functools.wraps(zero_grad)
        @untraced
        def zero_grad_unrecorded(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return zero_grad(*args, **kwargs)
            return recording.recorder.unrecorded(zero_grad, *args, **kwargs)

        patches.replace(torch.optim.Optimizer, "zero_grad", zero_grad_unrecorded)
        patches.on_undo(torch_optimizer.register_optimizer_step_pre_hook(outside_graphs(self._before)).remove)
        patches.on_undo(torch_optimizer.register_optimizer_step_post_hook(outside_graphs(self._after)).remove)

    @own_time.counted
    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._replacements.pop(id(optimizer), None)
        if not self._gate.step_starts(optimizer) or type(optimizer).__module__.startswith(_SHELLS):
            return
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            callers = itertools.islice(frames.stack(), _CALLERS_SEARCHED)
            self._follow([frame.f_locals.get("self") for frame in callers if frame.f_code.co_name == "step"])
        if _closure_in(args[1:], kwargs):
            self._replace_body_once(optimizer, functools.partial(self._step_with_closure, optimizer))
        elif self._gate.must_skip(optimizer) and not self._replace_body_once(optimizer, _do_nothing):
            for parameter in parameters_of(optimizer):  # torch's own optimizers then change nothing.
                parameter.grad = None

    @own_time.counted
    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._steps_ended += 1
        self._gate.step_ends(optimizer)

    def _replace_body_once(self, optimizer: Any, replacement: Step) -> bool:
        """From a pre-hook: have `replacement(body, *args, **kwargs)` run in the place of this one call's body."""
        cells = _bodies_of(type(optimizer))
        for cell in cells:
            if id(cell) not in self._gated_cells:
                self._gated_cells.add(id(cell))
                self._patches.set_cell(cell, self._replaceable(cell.cell_contents))
        if cells:
            self._replacements[id(optimizer)] = replacement
        return bool(cells)

    def _replaceable(self, body: Step) -> Step:
        @functools.partial(untraced, callees_too=False)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (replacement := self._replacements.pop(id(optimizer), None)) is None:
                return body(optimizer, *args, **kwargs)
            return replacement(functools.partial(body, optimizer), *args, **kwargs)

        return step

    @functools.partial(untraced, callees_too=False)
    def _step_with_closure(self, optimizer: Any, body: Step, *args: Any, **kwargs: Any) -> Any:
        """Most bodies start by calling the closure. If its backward is bad, the body is left right there."""
        gate, closure, token = self._gate, _closure_in(args, kwargs), object()
        if gate.is_decided(optimizer):
            loss = closure()
            return loss if gate.must_skip(optimizer) else _with_closure(body, args, kwargs, lambda: loss)
        takes_two_passes, moves_first = gate.has_had_backward(optimizer), self._moves_first.get(optimizer)
        versions = _versions(optimizer) if takes_two_passes or moves_first is not False else None
        weights = [local(parameter) for parameter in parameters_of(optimizer)] if moves_first else []
        fits = not takes_two_passes and sum(weight.nbytes for weight in weights) <= self._budget.limit
        backup = [(weight, weight.clone()) for weight in weights if fits]

        @outside_graphs
        def check(loss: Any) -> None:
            has_moved = versions is not None and versions != _versions(optimizer)
            self._moves_first.setdefault(optimizer, has_moved)
            if not gate.must_skip(optimizer):
                return
            for weight, values in backup:
                weight.copy_(values)
            if backup or not has_moved:
                raise _Skipped(token, loss)
            # The body goes on with zero gradients. SAM then moves the weights back, and its inner step is skipped.
            if not takes_two_passes:
                name = type(optimizer).__name__
                console.lose_protection(
                    "closure", f"{name} moves the weights before its closure, so a skip moves them too"
                )

        @functools.wraps(closure)
        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            check(loss := closure(*args, **kwargs))
            return loss

        try:
            return _with_closure(body, args, kwargs, checked_closure)
        except _Skipped as skipped:
            if skipped.args[0] is not token:
                raise
            return skipped.args[1]

    # Wrappers such as Lookahead have a `step` that torch's hooks never see.

    def has_seen_none(self) -> bool:
        return not self._seen

    def find_wrappers(self) -> None:
        """For a skip before the first update, when no wrapper has shown itself yet."""
        self._follow(find_instances(_may_wrap_an_optimizer))

    def _follow(self, candidates: list[Any]) -> None:
        for wrapper in candidates:
            kind = type(wrapper)
            with console.best_effort("following an optimizer's wrapper"):
                if _may_wrap_an_optimizer(kind) and not _bodies_of(kind) and hasattr(wrapper, "param_groups"):
                    self._patch_wrapper(wrapper)

    def _patch_wrapper(self, wrapper: Any) -> None:
        kind = type(wrapper)
        scheduled = vars(wrapper).get("step")  # A scheduler's own `step` calls the function that it found.
        if (cell := closure_cell(scheduled, "func")) is not None:
            if id(cell) not in self._gated_cells:
                self._gated_cells.add(id(cell))
                self._patches.set_cell(cell, self._gated(cell.cell_contents))
        elif kind not in self._wrappers:
            self._wrappers.add(kind)
            self._patches.replace(kind, "step", self._gated(kind.step))

    def _gated(self, original: Step) -> Step:
        accumulates = False

        @functools.wraps(original)
        @functools.partial(untraced, callees_too=False)
        def step(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal accumulates
            body, ended, gate = functools.partial(original, wrapper), self._steps_ended, self._gate
            if torch.compiler.is_compiling() or accumulates or not gate.step_starts(wrapper):
                return body(*args, **kwargs)
            if gate.is_scalers_to_skip(wrapper):
                return body(*args, **kwargs)
            if _closure_in(args, kwargs):
                result = self._step_with_closure(wrapper, body, *args, **kwargs)
            else:
                result = None if gate.is_decided(wrapper) and gate.must_skip(wrapper) else body(*args, **kwargs)
            if gate.is_decided(wrapper):
                gate.step_ends(wrapper)
            else:  # A wrapper that does not always update counts micro-batches, and must be left to do so.
                accumulates = self._steps_ended == ended
            return result

        return step


def _may_wrap_an_optimizer(kind: type) -> bool:
    has_the_methods = all(
        inspect.isfunction(inspect.getattr_static(kind, name, None)) for name in ("step", "zero_grad")
    )
    is_shell = str(kind.__module__).startswith((*_SHELLS, "deepspeed."))  # DeepSpeed's FusedAdam is a real optimizer.
    return has_the_methods and not issubclass(kind, torch.nn.Module) and not is_shell


def _closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args and callable(args[0]) else kwargs.get("closure")


def _with_closure(body: Step, args: tuple[Any, ...], kwargs: dict[str, Any], closure: Step) -> Any:
    return (
        body(closure, *args[1:], **kwargs)
        if args and callable(args[0])
        else body(*args, **kwargs | {"closure": closure})
    )


def _versions(optimizer: Any) -> int:
    return sum(map(version_of, parameters_of(optimizer)))


@untraced
def _do_nothing(*args: Any, **kwargs: Any) -> None: ...


def _bodies_of(kind: type) -> list[Any]:
    """The cells through which torch's wrapper of `step`, which runs the hooks, calls the body."""
    cells = []
    for step in filter(None, (vars(base).get("step") for base in kind.__mro__)):
        while inspect.isfunction(step):
            if step.__code__.co_filename == torch_optimizer.__file__ and "pre_hook" in step.__code__.co_varnames:
                cells += [cell for cell in [closure_cell(step, "func")] if cell is not None]
            step = getattr(step, "__wrapped__", None)
    return cells
