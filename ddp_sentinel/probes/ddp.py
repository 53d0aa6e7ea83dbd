"""DDP: a communication hook reads each bucket before its all-reduce; parameter hooks stand in where it cannot."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddp_sentinel.compat import attachments, private
from ddp_sentinel.compat.patches import PERMANENT, Patches
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.probes.base import IsolatedModels, Probe, Shard, SyncState
from ddp_sentinel.probes.parameters import ParameterHooks

private.declare(
    "DDP",
    {
        "torch.distributed": "_register_comm_hook",
        "torch.distributed:Logger": "_get_ddp_logging_data _set_comm_hook_name",
        "torch.nn.parallel.distributed": """_check_comm_hook _comm_hooks _delay_all_reduce_params _post_forward
            _divide_by_initial_world_size _match_all_reduce_for_bwd_pass _match_unused_params_allreduce
            _register_builtin_comm_hook _distributed_broadcast_coalesced _join_config""",
    },
)
private.declare("DDP replay", {"torch.nn.parallel.distributed": "_pre_forward _to_kwargs"})
_HOOKS_THAT_AVERAGE = tuple(
    f"ddp_comm_hooks.{name}" for name in ("default_hooks", "powerSGD_hook", "quantization_hooks")
)


def _only_tensor(future: Any) -> Tensor:
    return future.value()[0]


class _CommHook:
    """DDP's one communication hook. It cannot be removed, so without a probe it only reduces."""

    def __init__(self, model: Any) -> None:
        self.group = model.process_group
        self.probe: DdpProbe | None = None
        self.users_hook: tuple[Callable[..., Any], object] | None = None
        self.active_ranks: Any = None
        """Under `Join` with a shrinking divisor: the all-reduce that counts the ranks."""

    def run(self, state: object, bucket: Any) -> Any:
        buffer, probe = bucket.buffer(), self.probe
        if probe is not None and (sync := probe.sync) is not None:
            if sync.is_complete and sync.on_reduces_again:
                sync.on_reduces_again()
            sync.is_complete = bucket.is_last()
            sync.note(reduces=True)
            probe.scan(probe.readings.add, buffer)
        if self.users_hook is not None:
            hook, users_state = self.users_hook
            return hook(users_state, bucket)
        ranks = self.group.size()
        if self.active_ranks is not None:
            self.active_ranks.wait()
            ranks = int(self.active_ranks.result()[0].item())
        # Exactly what DDP does without a hook: at 3 ranks a division gives other bits than this product.
        if buffer.is_sparse:
            buffer.div_(ranks)
        elif ranks > 1:
            buffer.mul_(1 / ranks)
        reduced = self.group.allreduce([buffer]).get_future().then(_only_tensor)
        # With unused parameters a joined rank expects their all-reduce first.
        if probe is not None and sync is not None and sync.is_complete and not probe.model.find_unused_parameters:
            probe.all_read(sync)
        return reduced


def _hook_is_usable(model: Any) -> bool:
    ranks = model.process_group.size()
    # With bucket views DDP divides some gradients and multiplies others, which a hook cannot imitate.
    bits_could_change = model.gradient_as_bucket_view and ranks & (ranks - 1)
    reduces_elsewhere = getattr(model, "_use_python_reducer", False) or model._delay_all_reduce_params
    return not (bits_could_change or reduces_elsewhere or _has_foreign_hook(model))


def _has_foreign_hook(model: Any) -> bool:
    # Built-in hooks show only in the logger.
    logger = getattr(model, "logger", None)
    return bool(model._comm_hooks or (logger and logger._get_ddp_logging_data().strs_map.get("comm_hook")))


def _register_hook(model: Any, weak_model: Callable[[], Any]) -> _CommHook:
    own = _CommHook(model)
    dist._register_comm_hook(model.reducer, None, own.run)  # type: ignore[attr-defined]

    def register_comm_hook(state: object, hook: Callable[..., Any]) -> None:
        weak_model()._check_comm_hook(hook)
        if own.users_hook is not None:
            raise RuntimeError("register_comm_hook or register_builtin_comm_hook can only be called once.")
        weak_model().logger._set_comm_hook_name(hook.__qualname__)
        weak_model()._comm_hooks.append((hook, state))
        own.users_hook = hook, state

    def register_builtin(comm_hook_type: Any) -> None:
        default_hooks = private.find("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
        compress = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        register_comm_hook(own.group, default_hooks.fp16_compress_hook if compress else default_hooks.allreduce_hook)

    def join_hook(**kwargs: Any) -> Any:
        if not kwargs.get("divide_by_initial_world_size", True):
            _follow_join_divisor()
        return type(weak_model()).join_hook(weak_model(), **kwargs)

    register_comm_hook.hook = own  # type: ignore[attr-defined]
    attachments.override(model, "register_comm_hook", register_comm_hook, PERMANENT)
    attachments.override(model, "_register_builtin_comm_hook", register_builtin, PERMANENT)
    attachments.override(model, "join_hook", join_hook, PERMANENT)
    return own


def _hook_of(model: Any) -> _CommHook | None:
    return getattr(vars(model).get("register_comm_hook"), "hook", None)


def _follow_join_divisor() -> None:
    """DDP gives the count of active ranks only to its reducer. Like the hook, this outlives `close`."""
    join = private.find("torch.distributed.algorithms.join:Join")
    notify = join.notify_join_context
    if hasattr(notify, "follows_divisor"):
        return

    def notify_join_context(joinable: Any) -> Any:
        work = notify(joinable)
        if (own := _hook_of(joinable)) is not None:
            own.active_ranks = None if getattr(joinable, "_divide_by_initial_world_size", True) else work
        return work

    notify_join_context.follows_divisor = True  # type: ignore[attr-defined]
    PERMANENT.replace(join, "notify_join_context", staticmethod(notify_join_context))


class DdpProbe(Probe):
    library = "DDP"
    blocking_calls: Mapping[str, str] = {"_distributed_broadcast_coalesced": "the broadcast of buffers"}

    @staticmethod
    def accepts(model: nn.Module) -> bool:
        return isinstance(model, nn.parallel.DistributedDataParallel)

    @staticmethod
    def wrappers_in(model: Any) -> list[nn.Module]:
        is_shell = isinstance(model, nn.Module) and not DdpProbe.accepts(model)
        return list(filter(DdpProbe.accepts, model.modules())) if is_shell else []

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._hooks: ParameterHooks | None = None
        self._armed = self._unsynced_forward = self._expects_backward = False
        self._marks: list[int] | None = None
        self._compressed: bool | None = None
        ignored = model.parameters_to_ignore
        if model.broadcast_buffers and model.process_group.size() > 1:
            self.buffers.is_broadcast = lambda name: name not in ignored
        # DDP reduces only what needed a gradient when it was built.
        self._reduced = {id(p) for name, p in self.module.named_parameters() if p.requires_grad and name not in ignored}
        own = _hook_of(model) or (_register_hook(model, self._model) if _hook_is_usable(model) else None)
        if own is not None:
            own.probe = self
            self.patches.on_undo(lambda: setattr(own, "probe", None))
        else:
            self._hooks = ParameterHooks(self)
            self._hooks.attach(self.parameters())
            if not self._python_reducer():
                self._after("_post_forward", self._note_forward)

    def may_be_joined(self) -> bool:
        return self.model._join_config.enable

    def call_when_joined(self, mirror: Callable[[], None]) -> None:
        # The step's all-reduce follows the last collective of the others' backward.
        finds_unused = self.model.find_unused_parameters
        self._after("_match_unused_params_allreduce" if finds_unused else "_match_all_reduce_for_bwd_pass", mirror)

    def _after(self, name: str, action: Callable[[], None]) -> None:
        weak_model = self._model

        def method(*args: Any) -> Any:
            result = getattr(type(weak_model()), name)(weak_model(), *args)
            action()
            return result

        attachments.override(self.model, name, torch.compiler.disable(method), self.patches)

    def _python_reducer(self) -> bool:
        return getattr(self.model, "_use_python_reducer", False)

    def _note_forward(self) -> None:
        # DDP decides at forward time whether the next backward reduces.
        self._armed |= torch.is_grad_enabled() and self.forward_syncs()

    @property
    def module(self) -> nn.Module:
        return self.model.module

    def groups(self) -> list[Any]:
        return [self.model.process_group]

    def refresh(self) -> None:
        super().refresh()
        self._compressed = None
        if self._hooks is not None:
            self._hooks.attach(self.parameters())

    def covered(self) -> set[int]:
        return self._reduced if self._hooks is None else super().covered()

    def forward_syncs(self) -> bool:
        return self.model.require_backward_grad_sync

    def forward_starts(self) -> bool:
        self._unsynced_forward, self._expects_backward = not self.forward_syncs(), True
        return not self._unsynced_forward

    def start_backward(self, sync: SyncState) -> None:
        super().start_backward(sync)
        self._marks = None if self._expects_backward or not self.forward_syncs() else self.gradient_versions()

    def end_backward(self, sync: SyncState) -> None:
        if self._hooks is not None and sync.reached:
            sync.note(reduces=self.forward_syncs() if self._python_reducer() else self._armed)
            self._armed = False
            self.scan(self._hooks.flush)
        if not self.forward_syncs() or self._unsynced_forward:
            sync.note(reduces=False)  # No communication hook fires under no_sync, yet the micro-batch counts.
        sync.went_round = self._marks is not None and not sync.reduced and self._marks != self.gradient_versions()
        self._unsynced_forward, self._expects_backward = False, self._expects_backward and not sync.reached

    def replicated(self) -> Iterator[tuple[Shard, Any]]:
        group, ignored = self.model.process_group, self._ignored()
        return ((shard, group) for shard in self.shards() if id(shard.parameter) not in ignored)

    def _ignored(self) -> set[int]:
        names = self.model.parameters_to_ignore
        delayed = set(map(id, self.model._delay_all_reduce_params))  # DDP lists these too, and reduces them apart.
        return {id(p) for name, p in self.module.named_parameters() if name in names} - delayed if names else set()

    def unwrapped(self) -> list[str]:
        known = self._reduced | set(map(id, self.model._delay_all_reduce_params))
        return [s.name for s, _ in self.replicated() if s.parameter.requires_grad and id(s.parameter) not in known]

    def has_users_reduction(self) -> bool:
        homes = (getattr(hook, "__module__", None) or "" for hook, _ in self.model._comm_hooks)
        return not all(home.endswith(_HOOKS_THAT_AVERAGE) for home in homes)

    def to_reduce(self) -> list[Tensor]:
        return [local(p.grad) for p in self.parameters() if p.grad is not None and id(p) in self._reduced]

    def declines_drop(self) -> str | None:
        if self.has_users_reduction() or self.model._delay_all_reduce_params:
            return "the gradients are reduced in a way of your own"
        return None

    def reduces_in_fp16(self) -> bool:
        # What a hook of the user's does is unknown, so it is treated as if it compressed.
        if self._compressed is None:
            # Not asked inside our own communication hook, where DDP's logger would wait for the reducer's lock.
            self._compressed = self._hooks is not None and _has_foreign_hook(self.model)
        return self._compressed or bool(self.model._comm_hooks)

    def holds_fp16(self) -> bool:
        logger = getattr(self.model, "logger", None)
        name = logger._get_ddp_logging_data().strs_map.get("comm_hook", "") if logger else ""
        return "fp16" in name.lower()

    def updates_in_backward(self) -> bool:
        fused = any("_hook_then_optimizer" in getattr(hook, "__qualname__", "") for hook, _ in self.model._comm_hooks)
        return fused or super().updates_in_backward()

    def forget_bad_step(self) -> None:
        for _, state in self.model._comm_hooks:
            for memory in ("error_dict", "p_memory_dict", "q_memory_dict"):  # PowerSGD's
                getattr(state, memory, {}).clear()

    @contextlib.contextmanager
    def isolated(self, models: IsolatedModels, *, fp32: bool) -> Iterator[None]:
        model = self.model
        if model.mixed_precision is not None:
            raise CannotReplay("DDP's own mixed_precision is not replayed")
        to_device = private.find("torch.nn.parallel.distributed:_to_kwargs")

        def move_inputs(*args: Any, **kwargs: Any) -> Any:
            if not model.device_ids or not (args or kwargs):
                return args, kwargs
            moved = to_device(args, kwargs, torch.device(model.device_type, model.device_ids[0]), False)
            return moved[0][0], moved[1][0]

        with super().isolated(models, fp32=fp32), Patches() as patches:
            patches.replace(model, "_pre_forward", torch.compiler.disable(move_inputs))
            patches.replace(model, "_post_forward", torch.compiler.disable(lambda output: output))
            yield
