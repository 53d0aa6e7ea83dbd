"""FSDP1: each unit's flat gradient is read just before its reduce-scatter.

The hook sits on the flat parameter. It sees the same bucket as a communication hook would, but FSDP1 refuses
those under hybrid sharding, and this leaves the hook free for the user.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat import private
from ddp_sentinel.compat.autograd import set_gradients_aside
from ddp_sentinel.compat.modules import plain_name
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.probes.base import IsolatedModels, Probe, Shard, SyncState, shard_of

_FSDP = "torch.distributed.fsdp"
private.declare(
    "FSDP1",
    {
        f"{_FSDP}._runtime_utils": "_handle _sync_gradients _comm_hook _inter_node_pg",
        f"{_FSDP}._flat_param": "_fqns _numels _params _shard_param_infos _local_shard",
    },
)
private.declare(
    "FSDP1 replay",
    {
        f"{_FSDP}._runtime_utils": "_is_root _all_fsdp_states _post_backward_called _post_backward_final_callback",
        f"{_FSDP}._flat_param": """_is_grad_none_mask _cpu_grad _saved_grad_shard _training_state
            _free_unsharded_flat_param _use_sharded_flat_param""",
    },
)


def _units_in(model: torch.nn.Module) -> list[tuple[str, Any]]:
    unit_class = private.find(f"{_FSDP}:FullyShardedDataParallel")
    return [(name, unit) for name, unit in model.named_modules() if isinstance(unit, unit_class)]


class Fsdp1Probe(Probe):
    library = "FSDP1"
    sharded = flattens = scaler_sees_one_shard = True
    input_casts = ("cast_fn",)

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, torch.nn.Module) and bool(_units_in(model))

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.units = _units_in(model)
        self._unhooked = [unit for _, unit in self.units if unit._handle]

    @property
    def inner(self) -> torch.nn.Module:
        return self.model.module if self.units[0][1] is self.model else self.model

    def start_backward(self, sync: SyncState) -> None:
        super().start_backward(sync)
        if self._unhooked:  # A frozen unit can take a hook only once it is unfrozen.
            self._unhooked = [unit for unit in self._unhooked if not self._hook(unit)]

    def _hook(self, unit: Any) -> bool:
        flat = unit._handle.flat_param
        if flat.requires_grad:
            self.patches.on_undo(flat.register_post_accumulate_grad_hook(functools.partial(self._read, unit)).remove)
        return flat.requires_grad

    def _read(self, unit: Any, flat: Tensor) -> None:
        if (sync := self.sync) is not None:
            reduces = unit._sync_gradients and flat.grad is not None
            sync.note(reduces=reduces)
            if reduces:
                self.scan(self.readings.add, flat.grad)

    def _find_device(self) -> torch.device:
        return self.units[0][1].compute_device

    def groups(self) -> list[Any]:
        root = self.units[0][1]
        return [group for group in (root.process_group, getattr(root, "_inter_node_pg", None)) if group is not None]

    def replicas(self) -> int:
        first, *others = self.groups()
        unsharded = self.units[0][1].sharding_strategy.name == "NO_SHARD"
        return first.size() if unsharded else others[0].size() if others else 1

    def replicated(self) -> Iterator[tuple[Shard, Any]]:
        managed, group = self.covered(), self.groups()[-1]
        shards = self.shards() if self.replicas() > 1 else ()
        return ((shard, group) for shard in shards if id(shard.parameter) in managed)

    def has_users_reduction(self) -> bool:
        return self.units[0][1]._comm_hook is not None

    def gradient_holders(self) -> list[Any]:
        return [unit._handle.flat_param for _, unit in self.units if unit._handle]

    def shards(self) -> Iterator[Shard]:
        for prefix, unit in self.units:
            if not unit._handle:
                continue
            flat = unit._handle.flat_param
            originals = flat._params or [None] * len(flat._fqns)
            weights = getattr(flat, "_local_shard", flat).detach()
            for name, place, original in zip(flat._fqns, flat._shard_param_infos, originals, strict=True):
                start = place.offset_in_shard or 0
                span = slice(start, start + (place.numel_in_shard or 0))
                gradient = functools.partial(_gradient_in, flat, weights.shape, span)
                holder, within = (flat, span) if original is None else (original, None)
                yield Shard(plain_name(prefix, name), weights[span], gradient, holder, within)
        yield from (shard_of(name, parameter) for name, parameter in self._ignored())

    def _ignored(self) -> Iterator[tuple[str, Tensor]]:
        managed = {id(tensor) for flat in self.gradient_holders() for tensor in (flat, *(flat._params or ()))}
        for name, parameter in torch.nn.Module.named_parameters(self.model):
            # Between forward and backward the modules may hold views of the gathered weights, as plain tensors.
            if id(parameter) not in managed and isinstance(parameter, torch.nn.Parameter):
                yield plain_name(name), parameter

    def parameter_count(self) -> int:
        flats = self.gradient_holders()
        managed = self.covered()
        ignored = [parameter for parameter in torch.nn.Module.parameters(self.model) if id(parameter) not in managed]
        return sum(sum(flat._numels) for flat in flats) + sum(parameter.numel() for parameter in ignored)

    def users_modules(self) -> list[torch.nn.Module]:
        units = {id(unit) for _, unit in self.units}
        return [module for module in self.model.modules() if id(module) not in units]

    def covered(self) -> set[int]:
        flats = self.gradient_holders()
        return {id(tensor) for flat in flats for tensor in (flat, *(flat._params or ()))}

    def gradients(self) -> list[Tensor]:
        return [flat.grad for flat in self.gradient_holders() if flat.grad is not None]

    def forward_syncs(self) -> bool:
        return self.units[0][1]._sync_gradients

    def holds_fp16(self) -> bool:
        policies = [unit.mixed_precision for _, unit in self.units]
        return any(torch.float16 in (policy.param_dtype, policy.reduce_dtype) for policy in policies)

    def reduces_in_fp16(self) -> bool:
        return self.holds_fp16() or self.units[0][1]._comm_hook is not None

    @contextlib.contextmanager
    def isolated(self, models: IsolatedModels, *, fp32: bool) -> Iterator[None]:
        flats = self.gradient_holders()
        holders = {id(tensor): tensor for tensor in (*flats, *self.parameters())}
        models.leaves += [*(("", flat) for flat in flats), *self._ignored()]
        models.labels |= {id(flat): f"FSDP's flat parameter that starts with {flat._fqns[0]}" for flat in flats}
        models.stand_ins |= holders
        with Patches() as patches:
            for flat in flats:
                if (mask := flat._is_grad_none_mask) is not None:
                    patches.on_undo(functools.partial(mask.__setitem__, slice(None), list(mask)))
                if hasattr(flat, "_cpu_grad"):
                    patches.on_undo(functools.partial(flat._cpu_grad.copy_, flat._cpu_grad.clone()))
            set_gradients_aside(list(holders.values()), patches)
            try:
                yield
            except BaseException:
                for _, unit in self.units:
                    if unit._is_root:
                        _reset(unit)
                raise


def _reset(root: Any) -> None:
    """End an iteration that an exception has cut short."""
    handles = [state._handle for state in root._all_fsdp_states if state._handle]
    for handle in handles:
        flat = handle.flat_param
        flat.grad, flat._post_backward_called = None, False
        vars(flat).pop("_saved_grad_shard", None)
        handle._training_state = type(handle._training_state).IDLE
    private.find(f"{_FSDP}._runtime_utils:_post_backward_final_callback")(root, root)
    for handle in handles:
        # A reshard that failed half-way counts as done, and leaves some of the modules with views of freed memory.
        handle._use_sharded_flat_param()
        if handle.uses_sharded_strategy:  # It may have been allocated for an all-gather that never ran.
            handle._free_unsharded_flat_param()


def _gradient_in(flat: Tensor, shape: torch.Size, span: slice) -> Tensor | None:
    """None unless the gradient has the `shape` of this rank's shard."""
    return gradient[span] if (gradient := flat.grad) is not None and gradient.shape == shape else None
