"""What the sentinel needs to know about a model, whichever wrapper it has."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ddp_sentinel import console
from ddp_sentinel.comm.collectives import Collectives
from ddp_sentinel.compat import own_time
from ddp_sentinel.compat.autograd import set_gradients_aside
from ddp_sentinel.compat.modules import plain_name
from ddp_sentinel.compat.norms import Readings, exact_norms
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.tensors import LOW_PRECISION, all_local, local
from ddp_sentinel.core.records import Fault
from ddp_sentinel.probes.buffers import BufferSlot, BufferSnapshot


class Shard(NamedTuple):
    """This rank's part of one parameter."""

    name: str
    weight: Tensor
    read_gradient: Callable[[], Tensor | None]
    parameter: Tensor
    """What the optimizer holds."""
    span: slice | None = None
    """Where the weight lies in `parameter`, if that is a flat one."""

    @property
    def gradient(self) -> Tensor | None:
        """Read on demand. Other threads list shards too, and torch crashes if one reads a `.grad` as it is freed."""
        return self.read_gradient()


class SyncState:
    """What the wrapper did in one call of `backward`. This alone decides whether the rank enters the all-reduce."""

    def __init__(self, on_all_read: Callable[[], object] | None, on_reduces_again: Callable[[], object]) -> None:
        self.reached = False
        """The backward has reached this model."""
        self.reduced = False
        """It has also reduced the gradients."""
        self.on_all_read = on_all_read
        """What may run inside backward, once the last gradient is read."""
        self.on_reduces_again: Callable[[], object] | None = on_reduces_again
        """What must run before the same backward reads gradients that hold the result of its earlier reduction."""
        self.is_complete = False
        """The last bucket of a reduction has been read."""
        self.went_round = False
        """It has given the model gradients, and the wrapper does not know."""
        self.is_micro_batch = True
        """False for a check that only follows the real backwards."""
        self.loss: Tensor | None = None
        """Before the library scaled it."""

    def note(self, *, reduces: bool) -> None:
        self.reached = True
        self.reduced |= reduces


class Steps(Protocol):
    """What a probe calls if its library runs the backward passes or the update itself."""

    def check_backward(self, loss: Tensor | None) -> None:
        """A forward and its backward passes have run, and `readings` holds their gradients. Runs collectives."""

    def backward_will_start(self) -> None:
        """Call this before the passes that `check_backward` will follow. It runs no collective."""

    def forget_backwards(self) -> None:
        """The loop has cleared the gradients since the last update. It runs no collective."""

    def update(self, run: Callable[[bool], bool]) -> None:
        """`run(skip)` makes the update or leaves it out, and returns whether it was made. Runs collectives."""


@dataclass
class IsolatedModels:
    """The models as a replay sees them."""

    stand_ins: dict[int, Tensor] = field(default_factory=dict)
    """By the id of the job's own tensor."""
    leaves: list[tuple[str, Tensor]] = field(default_factory=list)
    """The tensors whose hooks see this rank's local gradients. A flat parameter has no name."""
    labels: dict[int, str] = field(default_factory=dict)
    """What to call the leaves that have no name, by id."""
    buffers: list[tuple[BufferSlot, Tensor]] = field(default_factory=list)
    """Each place, and what it held before the step."""
    poisoned: bool = False
    """Uninitialised memory holds NaN in this replay. In any other it holds zeros."""


class Probe:
    """One model, whichever library wraps it. During a backward it adds the local gradients to `readings`."""

    library = "a plain module"
    """Also the purpose under which the probe declares its private names."""
    sharded = False
    flattens = False
    """A shard's weight is not simply the local values of its parameter, and the library may free it."""
    scaler_sees_one_shard = False
    """A plain GradScaler would find an overflow on some ranks only."""
    runs_update = False
    """The library steps the optimizer, perhaps on its own copies of the weights. The check waits until then."""
    locates_faults = False
    """Bad values pass between the ranks, so only `first_fault` can name a culprit."""
    declines_replay: str | None = None
    declines_rollback: str | None = None
    input_casts: tuple[str, ...] = ()
    """The library's functions that cast a forward's inputs, which an fp32 replay must override."""
    blocking_calls: Mapping[str, str] = {}
    """The library's functions that wait for other ranks, and how a message calls them."""

    def __init__(self, model: nn.Module) -> None:
        # Weak, so that deleting a model frees its memory at once.
        self._model: Callable[[], Any] = weakref.ref(model)
        self.patches = Patches()
        self.readings = Readings()
        self.scan_failed = False
        self.sync: SyncState | None = None
        """None outside a watched backward."""
        self.buffers = BufferSnapshot()
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that are known to hold the model's parameters."""
        self.outside: list[Tensor] = []
        """The parameters that are trained with the model, and whose gradients the wrapper does not see."""
        self._parameters: list[Tensor] | None = None
        self._device: torch.device | None = None
        self._collectives: Collectives | None = None

    @staticmethod
    def accepts(model: Any) -> bool:
        return True

    @staticmethod
    def wrappers_in(model: Any) -> list[nn.Module]:
        """This library's wrappers below `model`, if a probe of `model` itself would miss them."""
        return []

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def module(self) -> nn.Module:
        """The module by which parameters and buffers are named."""
        return self.model

    @property
    def inner(self) -> nn.Module:
        """The module that the user handed to the wrapper."""
        return self.module

    @property
    def title(self) -> str:
        return type(self.inner).__name__

    def parts(self) -> list[nn.Module]:
        """The modules below `inner` that the script takes for its models."""
        return []

    @property
    def collectives(self) -> Collectives:
        if self._collectives is None or self._collectives.device != self.device:
            self._collectives = Collectives(self.groups(), self.device)
        return self._collectives

    @property
    def device(self) -> torch.device:
        if (known := self._device) is None:
            known = self._device = self._find_device()
        return known

    def _find_device(self) -> torch.device:
        devices = [parameter.device for parameter in self.module.parameters()]
        return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

    def groups(self) -> list[Any]:
        """Process groups that, one after the other, reach every rank that trains this model."""
        return []

    def forward_starts(self) -> bool:
        """A training forward starts. Return whether its backward will reduce."""
        return self.forward_syncs()

    def replicas(self) -> int:
        """How many ranks hold each shard of a sharded model."""
        return 1

    def replicated(self) -> Iterator[tuple[Shard, Any]]:
        """Each shard that should be the same on several ranks, with the group of those."""
        return iter(())

    def unwrapped(self) -> list[str]:
        """The parameters that need a gradient, and that the wrapper would reduce if it had known of them."""
        return []

    def has_users_reduction(self) -> bool:
        """Whether a hook of the user's reduces the gradients, which may not be to their mean."""
        return False

    def parameters(self) -> list[Tensor]:
        """The tensors that an optimizer would hold, as of the last `refresh`."""
        if (known := self._parameters) is None:  # Another thread may refresh at any moment.
            known = self._parameters = list({id(shard.parameter): shard.parameter for shard in self.shards()}.values())
        return known

    def parameter_count(self) -> int:
        """Of the whole model, as far as this rank knows it without a collective."""
        return sum(parameter.numel() for parameter in self.parameters())

    def forget_parameters(self) -> None:
        self._parameters = None

    def refresh(self) -> None:
        """Look again for parameters, which may have been replaced, moved or unfrozen."""
        self._parameters = self._device = None

    def close(self) -> None:
        """Undo the patches, and let go of the model's tensors without waiting for the garbage collector."""
        self.patches.undo()
        self._parameters = None
        self.buffers, self.outside = BufferSnapshot(), []

    def shards(self) -> Iterator[Shard]:
        for name, parameter in self.module.named_parameters():
            if not nn.parameter.is_lazy(parameter):
                yield shard_of(plain_name(name), parameter)

    def local_tensors(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The weight and the gradient of each shard, as of the last `refresh`. It is far quicker than `shards`."""
        if self.flattens:
            shards = list(self.shards())
            return [shard.weight for shard in shards], [shard.gradient for shard in shards]
        parameters = self.parameters()
        return all_local(parameters), all_local([parameter.grad for parameter in parameters])

    def users_modules(self) -> list[nn.Module]:
        """Its modules, less those that hold the library's own state."""
        return list(self.module.modules())

    def covered(self) -> set[int]:
        """The ids of the parameters whose gradients it reads, in every form that the library gives them."""
        return set(map(id, self.parameters()))

    def may_be_reduced_by_hand(self) -> bool:
        """Whether the loop may have mixed other ranks' gradients into these since backward started."""
        return False

    def gradients(self) -> list[Tensor]:
        return [gradient for parameter in self.parameters() if (gradient := parameter.grad) is not None]

    def gradient_holders(self) -> list[Tensor]:
        """The tensors whose `.grad` the wrapper leaves reduced."""
        return self.parameters()

    def gradient_versions(self) -> list[int]:
        """-1 where there is none. It reads no value."""
        return [-1 if (gradient := holder.grad) is None else gradient._version for holder in self.gradient_holders()]

    def to_reduce(self) -> list[Tensor]:
        """The gradients that the wrapper reduces in a step, and does not in a replay."""
        return []

    def declines_drop(self) -> str | None:
        return f"it is not built for {self.library}" if self.runs_update or self.declines_replay else None

    def forward_syncs(self) -> bool:
        """Whether the backward of a forward that starts now would reduce."""
        return True

    def may_be_joined(self) -> bool:
        """The answer is the same on every rank."""
        return False

    def call_when_joined(self, mirror: Callable[[], None]) -> None:
        """Under `Join`, once this rank has run out of inputs, call `mirror` whenever the other ranks reduce."""

    def follow(self, steps: Steps) -> None:
        """Called once. A library that only wraps the model needs nothing of `steps`."""

    def leaves(self) -> list[tuple[str, Tensor]]:
        """The tensors whose hooks see this rank's local gradients."""
        return [(shard.name, shard.parameter) for shard in self.shards()]

    def loss_scale(self) -> Tensor | None:
        """The library's own, while an overflow would lower it."""
        return None

    def gradient_norms(self) -> dict[str, float]:
        """Of this rank's part of each gradient, exactly. Syncs with the device."""
        gradients = {shard.name: shard.gradient for shard in self.shards()}
        present = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        return dict.fromkeys(gradients, 0.0) | dict(zip(present, exact_norms(list(present.values())), strict=True))

    def whole_norms(self, norms: dict[str, float]) -> dict[str, float]:
        """From every rank's `gradient_norms`. It may run collectives."""
        return self._summed(norms, self.replicas()) if self.sharded else norms

    def _summed(self, norms: dict[str, float], copies: int) -> dict[str, float]:
        totals = self.collectives.all_reduce_sum([norm * norm for norm in norms.values()])
        return {name: math.sqrt(total / copies) for name, total in zip(norms, totals, strict=False)}

    def first_bad_backward(self) -> int | None:
        """The first micro-batch whose own gradients were not finite, if the probe has read each apart."""
        return None

    def first_fault(self) -> Fault | None:
        """Where a bad step's first non-finite value was, if that is on this rank. It may run collectives."""
        return None

    def start_backward(self, sync: SyncState) -> None:
        self.sync = sync

    @own_time.counted
    def scan(self, read: Callable[..., object], *gradients: Any) -> None:
        """Call `read`, which adds to `readings`. If it fails, the ranks inspect this step exactly."""
        try:
            read(*gradients)
        except Exception as error:
            self.scan_failed = True
            console.note_failure("the gradient scan", error)

    def all_read(self, sync: SyncState) -> None:
        """Call this at the same point on every rank.

        On CPUs the step's all-reduce then overlaps with that of the last bucket. On CUDA it is asynchronous anyway,
        so starting it early gains nothing.
        """
        if sync.on_all_read and sync.reduced and self.device.type == "cpu" and not self.reduces_in_fp16():
            sync.on_all_read()

    def end_backward(self, sync: SyncState) -> None:
        """Complete `sync`, for a backward that has returned."""

    def reduces_in_fp16(self) -> bool:
        """Whether finite local gradients may overflow on their way, so that the result needs a scan too."""
        return False

    def holds_fp16(self) -> bool:
        return self.reduces_in_fp16()

    def updates_in_backward(self) -> bool:
        return any(hasattr(parameter, "_in_backward_optimizers") for parameter in self.parameters())

    def forget_bad_step(self) -> None:
        """Clear whatever the reduction carries from one step to the next."""

    def gradient_bytes(self) -> int:
        """Of the gradients that a replay makes."""
        return sum(shard.gradient.nbytes for shard in self.shards() if shard.gradient is not None)

    def gathered_bytes(self) -> int:
        return 0

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Around all the replays of a diagnosis, on every rank. It may run collectives."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def isolated(self, models: IsolatedModels, *, fp32: bool) -> Iterator[None]:
        """Keep a replay from the reduction and from `.grad`. The default gives it new leaves on the same memory."""
        with Patches() as patches:
            for prefix, child in self.module.named_modules():
                for key, parameter in list(child._parameters.items()):
                    if parameter is None:
                        continue
                    if id(parameter) not in models.stand_ins:
                        models.stand_ins[id(parameter)] = stand_in = stand_in_for(parameter, fp32, patches)
                        models.leaves.append((plain_name(prefix, key), stand_in))
                    patches.put(child._parameters, key, models.stand_ins[id(parameter)])
            yield


def stand_in_for(parameter: Tensor, fp32: bool, patches: Patches) -> Tensor:
    if type(parameter) is Tensor:
        return parameter.data.requires_grad_(parameter.requires_grad)
    if type(parameter) is not nn.Parameter:  # A subclass may carry more than its values.
        set_gradients_aside([parameter], patches)
        return parameter
    # Through `.data` the stand-in gets a version of its own, so a write does not spoil a live graph.
    data = parameter.data.float() if fp32 and parameter.dtype in LOW_PRECISION else parameter.data
    stand_in = nn.Parameter(data, parameter.requires_grad)
    vars(stand_in).update(vars(parameter))
    return stand_in


def shard_of(name: str, parameter: Tensor) -> Shard:
    return Shard(name, local(parameter), lambda: None if (grad := parameter.grad) is None else local(grad), parameter)
