"""FSDP2: a unit's unsharded gradients are read in one batch, just before its reduce-scatter.

That also covers a shard group of one rank, where the reduce-scatter hook is never called, and leaves that hook free.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ddp_sentinel.compat import private
from ddp_sentinel.compat.autograd import set_gradients_aside
from ddp_sentinel.compat.compiler import outside_graphs, untraced
from ddp_sentinel.compat.modules import plain_name
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.probes.base import IsolatedModels, Probe, Shard, SyncState, shard_of

_ACCUMULATED = "unsharded_accumulated_grad"
_FSDP = "torch.distributed.fsdp._fully_shard"
private.declare(
    "FSDP2",
    {
        f"{_FSDP}._fully_shard": "_get_fsdp_state",
        f"{_FSDP}._fsdp_state": "_device _fsdp_param_group",
        f"{_FSDP}._fsdp_param_group": "post_backward fsdp_params reduce_grads all_reduce_grads mesh_info mp_policy",
        f"{_FSDP}._fsdp_param": "_unsharded_param _spmd_mesh sharded_param unsharded_accumulated_grad",
    },
)
private.declare(
    "FSDP2 replay",
    {
        f"{_FSDP}._fsdp_state": "_is_root _training_state _comm_ctx _state_ctx _modules_to_run_forward",
        f"{_FSDP}._fsdp_param_group": "_partial_reduce_output _to_sharded",
    },
)


def _states_in(model: nn.Module) -> list[Any]:
    """The FSDP2 state of each sharded module, outermost first."""
    sharded = private.find(f"{_FSDP}._fully_shard:FSDPModule")
    states = (module._get_fsdp_state() for module in model.modules() if isinstance(module, sharded))
    return list({id(state): state for state in states}.values())


def _units_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


class Fsdp2Probe(Probe):
    library = "FSDP2"
    sharded = True
    input_casts = ("_cast_fp_tensor",)

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, nn.Module) and bool(_states_in(model))

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.states = _states_in(model)
        self.units = [unit for state in self.states for unit in _units_of(state)]
        policies = [unit.mp_policy for unit in self.units]
        self._fp16 = any(torch.float16 in (policy.param_dtype, policy.reduce_dtype) for policy in policies)
        self._unread: set[int] = set()
        for unit in self.units:
            self._watch(unit)

    def start_backward(self, sync: SyncState) -> None:
        super().start_backward(sync)
        self._unread = set(map(id, self.units))

    def _watch(self, unit: Any) -> None:
        reduce = unit.post_backward

        def post_backward(*args: Any) -> None:
            if (sync := self.sync) is not None:
                self._read(unit, sync)
                self._unread.discard(id(unit))
                if not self._unread:
                    self.all_read(sync)
            reduce(*args)

        self.patches.replace(unit, "post_backward", outside_graphs(untraced(post_backward)))

    def _read(self, unit: Any, sync: SyncState) -> None:
        gradients = [
            gradient
            for parameter in unit.fsdp_params
            if "_unsharded_param" in parameter.__dict__
            for gradient in (parameter._unsharded_param.grad, parameter.unsharded_accumulated_grad)
            if gradient is not None
        ]
        if gradients:
            sync.note(reduces=unit.reduce_grads and unit.all_reduce_grads)
            if unit.reduce_grads:
                self.scan(self.readings.add_all, gradients)

    def _find_device(self) -> torch.device:
        return self.states[0]._device

    def groups(self) -> list[Any]:
        # With tensor parallelism a parameter's mesh is wider than FSDP's own.
        meshes = [parameter._spmd_mesh for unit in self.units for parameter in unit.fsdp_params]
        widest = max(meshes, key=lambda mesh: mesh.size(), default=None)
        return [] if widest is None else widest.get_all_groups()

    def replicas(self) -> int:
        return getattr(self.units[0].mesh_info, "replicate_mesh_size", 1) if self.units else 1

    def replicated(self) -> Iterator[tuple[Shard, Any]]:
        groups = {
            id(parameter.sharded_param): unit.mesh_info.replicate_process_group
            for unit in self.units
            if getattr(unit.mesh_info, "replicate_mesh_size", 1) > 1
            for parameter in unit.fsdp_params
        }
        shards = self.shards() if groups else ()
        return ((shard, groups[id(shard.parameter)]) for shard in shards if id(shard.parameter) in groups)

    def shards(self) -> Iterator[Shard]:
        # Between forward and backward the modules hold the unsharded parameters, which no optimizer knows.
        sharded = {
            id(parameter._unsharded_param): parameter.sharded_param
            for unit in self.units
            for parameter in unit.fsdp_params
            if hasattr(parameter, "_unsharded_param")
        }
        for name, parameter in self.model.named_parameters():
            yield shard_of(plain_name(name), sharded.get(id(parameter), parameter))

    def _unsharded(self) -> dict[int, torch.Tensor]:
        managed = (parameter for unit in self.units for parameter in unit.fsdp_params)
        return {id(p.sharded_param): p._unsharded_param for p in managed if hasattr(p, "_unsharded_param")}

    def leaves(self) -> list[tuple[str, torch.Tensor]]:
        unsharded = self._unsharded()
        return [(name, unsharded.get(id(parameter), parameter)) for name, parameter in super().leaves()]

    def covered(self) -> set[int]:
        managed = [parameter for unit in self.units for parameter in unit.fsdp_params]
        return {id(t) for p in managed for t in (p.sharded_param, getattr(p, "_unsharded_param", p.sharded_param))}

    def forward_syncs(self) -> bool:
        return all(unit.reduce_grads and unit.all_reduce_grads for unit in self.units[:1])

    def reduces_in_fp16(self) -> bool:
        return self._fp16

    @contextlib.contextmanager
    def isolated(self, models: IsolatedModels, *, fp32: bool) -> Iterator[None]:
        managed = [parameter for unit in self.units for parameter in unit.fsdp_params]
        holders = [shard.parameter for shard in self.shards()] + list(self._unsharded().values())
        models.leaves += self.leaves()
        models.stand_ins |= {id(tensor): tensor for tensor in holders}
        with Patches() as patches:
            for parameter in managed:
                patches.on_undo(functools.partial(setattr, parameter, _ACCUMULATED, getattr(parameter, _ACCUMULATED)))
                setattr(parameter, _ACCUMULATED, None)
            set_gradients_aside(holders, patches)
            try:
                yield
            except BaseException:
                for state in self.states:
                    if state._is_root:
                        _reset(state)
                raise


def _reset(root: Any) -> None:
    """End an iteration that an exception has cut short."""
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
        return
    idle = type(root._training_state).IDLE
    root._comm_ctx.all_gather_state = root._comm_ctx.reduce_scatter_state = None
    root._comm_ctx.post_forward_order.clear()
    for state in root._state_ctx.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        if unit := state._fsdp_param_group:
            unit._training_state, unit._partial_reduce_output = idle, None
            unit.finalize_backward()
            unit._to_sharded()
    root._state_ctx.iter_forward_root, root._state_ctx.post_backward_final_callback_queued = None, False
