"""Watches the plain modules that a script's optimizers train, and names each optimizer whose updates nothing watches.

Such a module is only a guess at the model. It gives way to a parallel wrapper, and to what the script gives `wrap`.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ddp_sentinel import config, console
from ddp_sentinel.actions.skip import with_bad_gradients
from ddp_sentinel.compat import private
from ddp_sentinel.compat.compiler import is_capturing, untraced, unwrap_compiled
from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.compat.patches import PERMANENT
from ddp_sentinel.hooks.owners import LiveModules, is_trainable, models_in, parameter_ids
from ddp_sentinel.hooks.runtime import Runtime
from ddp_sentinel.probes.choice import is_being_wrapped, is_parallel
from ddp_sentinel.probes.optimizers import parameters_of
from ddp_sentinel.probes.plain import PlainProbe


class Adoption:
    def __init__(self, runtime: Runtime, watch: Callable[[nn.Module], object]) -> None:
        self._runtime, self._watch = runtime, watch
        self._lock = threading.RLock()
        self._adopted: Any = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._beside: weakref.WeakSet[Any] = weakref.WeakSet()
        """Optimizers of plain modules beside a parallel model. Only their gradients are checked, at each update."""
        existing = find_instances(lambda kind: issubclass(kind, nn.Module))
        self._modules = LiveModules(existing, self._child_added, PERMANENT)
        PERMANENT.on_undo(register_optimizer_step_pre_hook(self._before_update).remove)

    def notice(self, optimizer: Any, groups: list[dict[str, Any]]) -> None:
        """The optimizer has been given these groups of parameters."""
        with self._lock:
            self._optimizers.add(optimizer)
        if self._runtime.recording.replay is None:
            for probe in self._runtime.probes():
                if type(probe) is PlainProbe:  # It may have been given a new head.
                    probe.refresh()
            parameters = [parameter for group in groups for parameter in group["params"]]
            self._runtime.recording.recorder.unrecorded(self._adopt_owners, parameters)

    def give_way(self, model: Any) -> None:
        """The script or its library has had `model` watched."""
        self._adopted.pop(model, None)
        if self._has_wrapper():  # The ranks decide together on what lies outside it, and a plain module would not.
            self._release(lambda _: True)
        elif self.release(model):
            self._adopt_again()

    def _adopt_again(self) -> None:
        with self._lock:
            self._adopt_owners([held for optimizer in self._optimizers for held in parameters_of(optimizer)])

    def _model_freed(self) -> None:
        """Its layers may live on in another module. The collector calls this at any moment, so the search waits."""
        self._has_stepped, self._runtime.before_next_backward = weakref.WeakSet(), self._adopt_again

    def release(self, model: nn.Module) -> bool:
        """Stop watching the adopted modules that lie inside or around this one. Return whether there were any."""
        return self._release(lambda adopted: _overlap(adopted, model))

    def relatives_of(self, module: nn.Module) -> list[nn.Module]:
        """The adopted modules that lie inside or around this one."""
        return [adopted for adopted in list(self._adopted) if _overlap(adopted, module)]

    def _has_wrapper(self) -> bool:
        return any(type(probe) is not PlainProbe for probe in self._runtime.probes())

    def _adopt_owners(self, parameters: Iterable[Any]) -> None:
        with self._lock:
            if self._has_wrapper():
                return
            wanted = set(map(id, parameters)).difference(*(probe.covered() for probe in self._runtime.probes()))
            roots = self._modules.outermost(wanted) if wanted else []
            wanted = wanted.difference(*(parameter_ids(root) for root in roots if _obstacle_in(root)))
            for model in (model for root in roots for model in self._models_in(root)):
                if held := wanted & parameter_ids(model):
                    wanted -= held
                    self._watch(model)
                    self._adopted[model] = None
                    weakref.finalize(model, self._model_freed).atexit = False
                    self._runtime.link_shared_buffers(model)

    def _models_in(self, root: nn.Module) -> Iterator[nn.Module]:
        """Leaves alone what the script itself has wrapped or closed."""
        watched = [probe.model for probe in self._runtime.probes() if probe.model not in self._adopted]
        taken = set(map(id, [*watched, *self._runtime.closed]))
        pending = [root]
        while pending:
            for model in map(unwrap_compiled, models_in(pending.pop())):
                if taken.isdisjoint(map(id, model.modules())):
                    yield model
                elif id(model) not in taken:
                    pending += model.children()

    def _release(self, must_go: Callable[[nn.Module], bool]) -> bool:
        with self._lock:
            models = {sentinel: sentinel._probe.model for sentinel in self._runtime.sentinels()}
            leaving = [
                s for s, model in models.items() if model is not None and model in self._adopted and must_go(model)
            ]
            for sentinel in leaving:
                del self._adopted[models[sentinel]]
                sentinel._probe.close()
                self._runtime.remove(sentinel)
                self._has_stepped.clear()
            return bool(leaving)

    def _child_added(self, parent: nn.Module, child: nn.Module) -> None:
        if self._adopted and "DataParallel" in _class_names(parent):
            with console.best_effort("leaving a model to its wrapper"):
                if not is_parallel(parent):  # One that the sentinel knows takes over when it is built.
                    self.release(child)

    @untraced
    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or torch.utils.data.get_worker_info():
            return
        if optimizer not in self._has_stepped:
            self._before_first_update(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))
        if optimizer in self._beside and self._runtime.recording.replay is None and not is_capturing():
            with console.best_effort("checking a side model's gradients", protects=True):
                self._runtime.recording.recorder.unrecorded(self._check_beside, optimizer)

    def _check_beside(self, optimizer: Any) -> None:
        """Not all ranks need train such a model, so each decides alone. GradScaler skips a fused step itself."""
        if getattr(optimizer, "found_inf", None) is not None or self._is_watched(optimizer):
            return
        if with_bad_gradients(parameters_of(optimizer)):
            protects = config.resolve({}).policy != "observe"
            outcome = "are left out on this rank" if protects else "are applied"
            what = f"{type(optimizer).__name__} has non-finite gradients, which {outcome}, with no incident"
            console.lose_protection("beside", f"{what}: {self._why_unwatched(set(map(id, parameters_of(optimizer))))}")
            if protects:
                optimizer.zero_grad()

    def _before_first_update(self, optimizer: Any, *, has_closure: bool) -> None:
        if self._runtime.before_next_backward:  # A model has been freed since it checked this step.
            if with_bad_gradients(parameters_of(optimizer)) and config.resolve({}).policy != "observe":
                optimizer.zero_grad()
            return
        if is_being_wrapped():  # DeepSpeed steps the optimizer once, to have it make its state.
            return
        self._has_stepped.add(optimizer)
        with console.best_effort("matching an optimizer to its model"):
            if self._runtime.recording.replay is None and not self._is_watched(optimizer):
                parameters = set(map(id, parameters_of(optimizer)))
                roots = self._modules.outermost(parameters)
                if roots and self._has_wrapper() and not has_closure and not any(map(_obstacle_in, roots)):
                    self._beside.add(optimizer)
                    return
                reason = self._why_unwatched(parameters)
                console.lose_protection(
                    "unwatched", f"nothing watches the updates of {type(optimizer).__name__}: {reason}"
                )

    def _is_watched(self, optimizer: Any) -> bool:
        outside = {id(parameter) for probe in self._runtime.probes() for parameter in probe.outside}
        is_owned = any(sentinel._updates.is_owner(optimizer) for sentinel in self._runtime.sentinels())
        return is_owned or not outside.isdisjoint(map(id, parameters_of(optimizer)))

    def _why_unwatched(self, parameters: set[int]) -> str:
        if not (roots := self._modules.outermost(parameters)):
            return "its parameters are in no torch.nn.Module"
        if obstacle := next(filter(None, map(_obstacle_in, roots)), None):
            return obstacle
        beside = ", which is outside the parallel wrapper" if self._has_wrapper() else ""
        return f"it trains a {type(unwrap_compiled(roots[0])).__name__}{beside}. Call ddp_sentinel.wrap on that"


def _overlap(one: nn.Module, other: nn.Module) -> bool:
    return not parameter_ids(one).isdisjoint(parameter_ids(other))


def _class_names(module: nn.Module) -> str:
    return " ".join(kind.__name__ for kind in type(module).__mro__)


def _obstacle_in(root: nn.Module) -> str | None:
    """Why no part of this model may be taken for a plain module."""
    if is_parallel(root):
        return "it trains a parallel model that the sentinel did not see being built. Call ddp_sentinel.wrap on that"
    for part in root.modules():
        if "DataParallel" in _class_names(part) and is_trainable(part):
            return f"its model is inside {type(part).__module__}.{type(part).__name__}, which is not supported"
    if any(isinstance(model, torch.jit.ScriptModule) for model in models_in(root)):
        return "its model is a TorchScript module, which takes no hooks"
    if any(isinstance(p, private.loaded_class("torch.distributed.tensor:DTensor")) for p in root.parameters()):
        return "its model is split over the ranks, but not by FSDP"
    return None
