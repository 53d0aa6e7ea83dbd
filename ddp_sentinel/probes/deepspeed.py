"""DeepSpeed, ZeRO 0 to 3: parameter hooks read the local gradients, and the ranks check them as the update starts.

Only there has every stage finished reducing, so that a replay and a skip meet no work in flight.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddp_sentinel.compat import attachments, frames, private
from ddp_sentinel.compat.modules import plain_name
from ddp_sentinel.compat.norms import is_finite
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.tensors import LOW_PRECISION, local
from ddp_sentinel.core.stats import NORM_LIMIT
from ddp_sentinel.errors import CannotReplay, UnsupportedModel
from ddp_sentinel.probes.base import IsolatedModels, Probe, Shard, Steps, SyncState
from ddp_sentinel.probes.gradient_log import GradientLog, NamedNorms
from ddp_sentinel.probes.optimizers import parameters_of

_REDUCING = (
    "accumulate_hp_grads_and_remove_lp",
    "process_gradients",
    "reduce_ready_partitions_and_remove_grads",
    "reenter_backward_if_needed",
    "update_hook_state_and_maybe_run_epilogue",
)
"""What the optimizers call from their hooks on the parameters."""
private.declare("DeepSpeed replay", {"torch.nn.modules.module": "_forward_hooks _forward_pre_hooks"})


def _do_nothing(*args: Any, **kwargs: Any) -> None: ...


class DeepSpeedProbe(Probe):
    library = "DeepSpeed"
    runs_update = flattens = True

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, private.loaded_class("deepspeed.runtime.engine:DeepSpeedEngine"))

    @staticmethod
    def wrappers_in(model: Any) -> list[nn.Module]:
        is_shell = isinstance(model, nn.Module) and not DeepSpeedProbe.accepts(model)
        return list(filter(DeepSpeedProbe.accepts, model.modules())) if is_shell else []

    def __init__(self, engine: Any) -> None:
        if not hasattr(type(engine), "_take_model_step"):
            raise UnsupportedModel("this release of DeepSpeed updates the weights in a way that cannot be stopped")
        super().__init__(engine)
        frames.add_library(sys.modules["deepspeed.runtime"].__path__[0])
        self.library = f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}"
        self.sharded = engine.zero_optimization_partition_weights()
        self._log = GradientLog(self)
        self._step: list[NamedNorms] = []
        """Of each backward since the last update."""
        self._counted = -1
        """The engine's count of micro-batches at the last backward."""
        self._loss: Tensor | None = None
        """The one that the engine was given for the next backward, before any scaling."""
        self._flag = Patches()
        """The overflow flag of a skip. Loops read it until the next update, and not every optimizer resets it."""
        self.patches.on_undo(self._flag.undo)
        self._whole: dict[int, Tensor] = {}
        """During a diagnosis: a copy of each parameter that ZeRO-3 has partitioned, by its id."""
        if self.sharded and getattr(engine.zero_offload_param(), "device", None) == "nvme":
            self.declines_replay = "the weights are on NVMe, and a replay needs them all in memory"
        if self.sharded:
            self.declines_rollback = "ZeRO-3 keeps gathered copies of some weights, which would stay as they are"
        optimizers = getattr(engine, "basic_optimizer", None), getattr(engine.optimizer, "backup_optimizer", None)
        self.optimizers.update(optimizer for optimizer in optimizers if isinstance(optimizer, torch.optim.Optimizer))
        self.refresh()

    def follow(self, steps: Steps) -> None:
        self._steps = steps

        def update(take_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            def run(skip: bool) -> bool:
                self._flag.undo()
                with Patches() as patches:
                    if skip:
                        self._leave_out(patches)
                    take_step(*args, **kwargs)
                return self.model.was_step_applied()

            try:
                steps.update(run)
            finally:
                self._step = []

        def note_loss(method: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
            self._loss = loss
            return method(loss, *args, **kwargs)

        attachments.around(self.model, "_take_model_step", update, self.patches)
        for name in {"backward", "scale"} & set(dir(type(self.model))):
            attachments.around(self.model, name, note_loss, self.patches)

    def _leave_out(self, patches: Patches) -> None:
        """Have the step end as after an overflow. The scale falls only if DeepSpeed has found one itself."""
        optimizer = self.model.optimizer
        if hasattr(scaler := getattr(optimizer, "loss_scaler", None), "raise_error_at_min_scale"):
            patches.replace(scaler, "raise_error_at_min_scale", False)  # `max_skips` ends the job, with a report.
        # ZeRO looks at the flag next. Another optimizer steps only to lower its scale, with the inner step left out.
        name = "_update_scale" if scaler is not None and hasattr(optimizer, "_update_scale") else "step"
        original = getattr(optimizer, name) if name != "step" or self.holds_fp16() else _do_nothing

        def then_overflow(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._flag.replace(optimizer, "overflow", True)

        patches.replace(optimizer, name, then_overflow)

    # What the model is.

    @property
    def module(self) -> nn.Module:
        return self.model.module

    def _find_device(self) -> torch.device:
        device = torch.device(self.model.device)
        return torch.device("cpu") if device.type == "cpu" else device

    def groups(self) -> list[Any]:
        engine = self.model
        group: Any = getattr(engine, "seq_data_parallel_group", None) or engine.data_parallel_group or dist.group.WORLD
        return [dist.group.WORLD if group.size() * engine.mp_world_size >= dist.get_world_size() else group]

    def refresh(self) -> None:
        super().refresh()
        self._log.attach(self.leaves())

    def parameter_count(self) -> int:
        return sum(map(_whole_size, self.parameters()))

    def shards(self) -> Iterator[Shard]:
        parameter: Any
        for name, parameter in self.module.named_parameters():
            weight = parameter
            if (part := getattr(parameter, "ds_tensor", None)) is not None:  # The last parts end in padding.
                weight = part[: max(0, parameter.ds_numel - part.ds_numel * dist.get_rank(parameter.ds_process_group))]
            yield Shard(plain_name(name), local(weight), lambda: None, parameter)

    def replicated(self) -> Iterator[tuple[Shard, Any]]:
        engine = self.model
        # The optimizers that take local steps switch the engine's reduction off.
        shards = () if self.sharded or not engine.enable_backward_allreduce else self.shards()
        return ((shard, engine.data_parallel_group or dist.group.WORLD) for shard in shards)

    def covered(self) -> set[int]:
        return super().covered() | {id(flat) for optimizer in self.optimizers for flat in parameters_of(optimizer)}

    def holds_fp16(self) -> bool:
        return self.model.fp16_enabled()

    def forward_syncs(self) -> bool:
        return self.model.zero_optimization_partition_gradients()

    # Its gradients.

    def start_backward(self, sync: SyncState) -> None:
        super().start_backward(sync)
        if self._step and self._counted == self.model.micro_steps and self._were_gradients_cleared():
            self._step = []
            self._steps.forget_backwards()
        self._counted = self.model.micro_steps
        self._log.start()

    def _were_gradients_cleared(self) -> bool:
        """For a backward that follows another with no `engine.step()`, as after a loop's own check for NaN."""
        stage = self.model.zero_optimization_stage()
        if stage in (1, 2) or (stage and self.model.gradient_accumulation_steps() > 1):
            return False  # ZeRO keeps sums of its own, which no `zero_grad` clears.
        return not any(bool(gradient.any()) for gradient in self.gradients())

    def end_backward(self, sync: SyncState) -> None:
        read, loss, self._loss = self._log.stop(), self._loss, None
        if read is None:
            return
        sync.note(reduces=False)
        scale, can_fall = self._scale()
        if isinstance(loss, Tensor) and loss.numel() == 1:
            sync.loss = local(loss).reshape(()).clone()
        if scale != 1 and not can_fall:
            read.norms.div_(scale)
        self._step.append(read)
        self.scan(self.readings.add, read.norms)

    def _scale(self) -> tuple[float, bool]:
        """The loss scale, and whether an overflow would lower it."""
        engine = self.model
        optimizer = engine.optimizer
        # Since the engine has had a `scale` of its own, it scales for ZeRO's optimizers alone.
        if not engine.fp16_enabled() or (hasattr(type(engine), "scale") and not hasattr(optimizer, "scale_if_loss")):
            return 1.0, False
        scale = float(getattr(optimizer, "loss_scale", 1))
        floor = getattr(getattr(optimizer, "loss_scaler", None), "min_scale", 1)
        return scale, bool(getattr(optimizer, "dynamic_loss_scale", False)) and scale > floor

    def loss_scale(self) -> Tensor | None:
        scale, can_fall = self._scale()
        return torch.full((), scale, device=self.device) if can_fall else None

    def gradient_norms(self) -> dict[str, float]:
        norms = dict.fromkeys((shard.name for shard in self.shards()), 0.0)
        is_exact = self.device.type == "cpu" or self.holds_fp16()
        for names, values in self._step:
            for name, norm in zip(names, values.tolist(), strict=True):
                # The gradient is gone, so where the norm alone may have overflowed, no more than that is claimed.
                norms[name] = math.hypot(
                    norms.get(name, 0.0), NORM_LIMIT if math.isinf(norm) and not is_exact else norm
                )
        return norms

    def first_bad_backward(self) -> int | None:
        return next((number for number, read in enumerate(self._step) if not is_finite(read.norms)), None)

    def whole_norms(self, norms: dict[str, float]) -> dict[str, float]:
        return self._summed(norms, self.collectives.size)

    # Replays.

    def gradient_bytes(self) -> int:
        return sum(_whole_size(p) * p.element_size() for p in self.parameters() if p.requires_grad)

    def gathered_bytes(self) -> int:
        return sum(_whole_size(p) * p.element_size() for p in self.parameters()) if self.sharded else 0

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """ZeRO-3's prefetching would not survive a replay that is cut short, so replays get a whole copy."""
        parted = [parameter for parameter in self.parameters() if hasattr(parameter, "ds_tensor")]
        self._whole = {} if self.declines_replay else {id(p): _gather(p, self.device) for p in parted}
        try:
            yield
        finally:
            self._whole = {}

    @contextlib.contextmanager
    def isolated(self, models: IsolatedModels, *, fp32: bool) -> Iterator[None]:
        engine, module = self.model, self.module
        autocast = private.find("deepspeed.runtime.torch_autocast:autocast_if_enabled") or contextlib.nullcontext
        casts_inputs = engine.fp16_auto_cast() and not fp32

        def forward(*args: Any, **kwargs: Any) -> Any:
            with autocast(engine):
                return module(*(engine._cast_inputs_half(args) if casts_inputs else args), **kwargs)

        def refuse(*args: Any) -> None:
            raise CannotReplay("the step calls a ZeRO-3 model whose weights could not be gathered")

        for name, parameter in self.leaves():
            if (whole := self._whole.get(id(parameter))) is not None:
                whole = whole.float() if fp32 and whole.dtype in LOW_PRECISION else whole
                models.stand_ins[id(parameter)] = stand_in = nn.Parameter(whole, parameter.requires_grad)
                models.leaves.append((name, stand_in))
        with super().isolated(models, fp32=fp32), Patches() as patches:
            patches.replace(engine, "forward", torch.compiler.disable(forward, recursive=False))
            for part in module.modules():
                _mute_hooks(part, refuse if self.sharded and not self._whole else _do_nothing, patches)
            for name in _REDUCING:  # The model may reach a parameter in a way that no stand-in covers.
                if hasattr(engine.optimizer, name):
                    patches.replace(engine.optimizer, name, _do_nothing)
            yield


def _gather(parameter: Any, device: torch.device) -> Tensor:
    """Runs a collective, and leaves DeepSpeed's own books alone."""
    part, group = local(parameter.ds_tensor).to(device), parameter.ds_process_group
    whole = part.new_empty(dist.get_world_size(group), len(part))
    dist.all_gather(list(whole), part, group)
    return whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)


def _whole_size(parameter: Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def _mute_hooks(module: nn.Module, stand_in: Callable[..., None], patches: Patches) -> None:
    """DeepSpeed's hooks gather, release, reduce and keep time."""
    for table in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
        for key, hook in list(table.items()):
            if (getattr(hook, "__module__", None) or "").startswith(("deepspeed.runtime.", "deepspeed.utils.")):
                patches.put(table, key, stand_in)
