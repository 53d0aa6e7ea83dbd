"""The recording: calls, and the values that flow between them. It holds no intermediate tensor."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ddp_sentinel.compat.frames import Site
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.rng import RandomState
from ddp_sentinel.compat.tensors import version_of
from ddp_sentinel.compat.trees import tensors_of
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.provenance.batch_info import BatchInfo

_serials = itertools.count()


class Batch:
    __slots__ = ("evaluated", "fields", "info", "released", "steps_waited", "tensors")

    def __init__(self, info: BatchInfo) -> None:
        self.info = info
        self.tensors: list[Tensor] = tensors_of(info.batch)
        self.fields: list[weakref.ref[Value]] = []
        self.evaluated = self.released = False
        self.steps_waited = 0

    @property
    def kept_for(self) -> "tuple[Batch, ...]":
        return (self,)

    def release(self) -> None:
        """Let go of its memory. It can still name its samples."""
        for field in self.fields:
            if (value := field()) is not None:
                value.release()
        self.tensors, self.fields, self.released = [], [], True
        self.info.release()


class Value:
    """A tensor: either output number `position` of `call`, or one from outside, which is `held`."""

    base: "Value | None" = None
    """The value whose memory it shares."""
    written_by: "Call | None" = None
    """The last call that changed its memory."""
    kept_for: tuple[Batch, ...] = ()
    is_exposed = False
    """It was allocated blank, and the loop has taken the address of its memory."""
    version = 0
    _held: "Tensor | weakref.ref[Tensor] | None" = None

    def __init__(self, call: "Call | None", position: int, batches: tuple[Batch, ...], from_model: bool) -> None:
        self.call = call
        self.position = position
        self.batches = batches
        """The delivered batches that it was computed from."""
        self.from_model = from_model

    @property
    def held(self) -> Tensor | None:
        return self._held() if isinstance(self._held, weakref.ref) else self._held

    @property
    def is_released(self) -> bool:
        return not isinstance(self._held, Tensor)

    def hold(self, tensor: Tensor | None) -> "Value":
        self._held, self.version = tensor, 0 if tensor is None else version_of(tensor)
        return self

    def release(self) -> None:
        """From now on a replay has the tensor only if the loop itself keeps it."""
        if isinstance(self._held, Tensor):
            self._held = None if self.written_by else weakref.ref(self._held)
        self.written_by = None

    def is_stale(self) -> bool:
        """Whether unrecorded code has written into the held tensor."""
        return self._held is not None and (held := self.held) is not None and version_of(held) != self.version

    @property
    def root(self) -> "Value":
        return self.base or self


class Call:
    __slots__ = (
        "after",
        "args",
        "autocast",
        "batches",
        "compiled",
        "from_model",
        "function",
        "grad_enabled",
        "inputs",
        "kwargs",
        "random",
        "runs_compiled_code",
        "serial",
        "site",
    )

    def __init__(self, function: Any, site: Site | None, autocast: torch.dtype | None) -> None:
        self.function = function
        self.site = site
        self.autocast = autocast
        self.serial = next(_serials)
        self.grad_enabled = torch.is_grad_enabled()
        self.args: Any = ()
        self.kwargs: Any = None
        self.inputs: list[Value] = []
        self.after: list[Call] = []
        """Earlier calls that wrote into its inputs."""
        self.batches: tuple[Batch, ...] = ()
        self.from_model = False
        self.random: RandomState | None = None
        self.compiled: Any = None
        """The compiled form of `function`, if that is what ran."""
        self.runs_compiled_code = False


class HeldModule:
    """A module that is not watched. Once it is released, a replay has it only if the loop keeps it."""

    kept_for: tuple[Batch, ...] = ()

    def __init__(self, module: nn.Module) -> None:
        self._reference = weakref.ref(module)
        self._module: nn.Module | None = module

    def release(self) -> None:
        self._module = None

    def __reduce__(self) -> Any:
        return HeldModule, (self(),)

    def __call__(self) -> nn.Module:
        if (module := self._reference()) is None:
            raise CannotReplay("a module that the step called is gone: it did not fit max_held_mib")
        return module


@dataclasses.dataclass
class ModuleCall:
    """Calls a module in the mode that it had. `module` returns it: a watched model must not be kept alive."""

    module: Callable[[], Any]
    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        with Patches() as patches:
            for part in module.modules() if is_training(module) != self.training else ():
                patches.put(vars(part), "training", self.training)
            return module(*args, **kwargs)


def is_training(module: nn.Module) -> bool:
    """Loops call `eval()` on a parallel wrapper or on the module inside it."""
    # A TorchScript module's `_modules` has no `get`, and a frozen one has no mode.
    inner = module._modules["module"] if "module" in module._modules else None  # noqa: SIM401
    return getattr(module, "training", False) and getattr(inner, "training", True)
