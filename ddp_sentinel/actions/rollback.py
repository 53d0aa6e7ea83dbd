"""A copy of this rank's part of the training state in host memory, and the way back to it."""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ddp_sentinel.compat.tensors import local
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.buffers import slots_of
from ddp_sentinel.probes.optimizers import parameters_of

_SCHEDULED = frozenset(("params", "param_names", "lr", "initial_lr", "momentum", "betas", "weight_decay"))
"""What schedulers write into a parameter group. Some optimizers keep their own counts there too."""


def weights_of(probe: Probe) -> dict[Any, Tensor]:
    """The local memory of the parameters, with those that only the optimizer holds, such as master weights."""
    shards = list(probe.shards())
    known = {id(shard.parameter) for shard in shards} | probe.covered()
    held = (parameter for optimizer in probe.optimizers for parameter in parameters_of(optimizer))
    others = [p for p in (*held, *probe.outside) if id(p) not in known or probe.runs_update]
    own = {id(shard.parameter) for shard in shards}
    return {shard.name: shard.weight for shard in shards} | {id(p): local(p) for p in others if id(p) not in own}


def state_tensors(probe: Probe) -> Iterator[Tensor]:
    states = tree_leaves([list(optimizer.state.values()) for optimizer in probe.optimizers])
    return (local(leaf) for leaf in states if isinstance(leaf, Tensor))


def bytes_of(probe: Probe) -> int:
    """Of one copy. An optimizer that has not stepped yet is taken to keep two moments, and SGD one."""
    buffers = [tensor for slot in slots_of(probe.module) if (tensor := slot.get()) is not None]
    size = sum(local(tensor).nbytes for tensor in (*weights_of(probe).values(), *buffers, *state_tensors(probe)))
    for optimizer in probe.optimizers:
        moments = 0 if optimizer.state else 1 if isinstance(optimizer, torch.optim.SGD) else 2
        size += moments * sum(local(p).nbytes for p in parameters_of(optimizer) if p.requires_grad)
    return size


@dataclass
class _Saved:
    values: Tensor
    device: torch.device
    original: "weakref.ref[Tensor]"


class HostCopy:
    def __init__(self) -> None:
        self.step = -1
        self.bytes = 0
        self._memory: list[Tensor] = []
        self._weights: dict[Any, _Saved] = {}
        self._buffers: dict[str, _Saved] = {}
        self._optimizers: weakref.WeakKeyDictionary[Any, tuple[dict[Any, Any], list[dict[str, Any]]]]
        self._optimizers = weakref.WeakKeyDictionary()
        self._scale: tuple[weakref.ref[Any], float] | None = None

    def save(self, probe: Probe, step: int, scaler: Any, scale: float) -> None:
        """Write over the last copy, in the same memory. Syncs with the device."""
        spare, self._memory, self.step = self._memory[::-1], [], -1
        self._weights, self._buffers, self._optimizers = {}, {}, weakref.WeakKeyDictionary()

        def save(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return copy.deepcopy(item)
            source, room = local(item), spare.pop() if spare else None
            if room is None or (room.shape, room.dtype) != (source.shape, source.dtype):
                room = torch.empty_like(source, device="cpu")
            self._memory.append(room.copy_(source))
            return _Saved(room, source.device, weakref.ref(item))

        with torch.no_grad():
            self._weights = {name: save(weight) for name, weight in weights_of(probe).items()}
            self._buffers = {s.name: save(tensor) for s in slots_of(probe.module) if (tensor := s.get()) is not None}
            for optimizer in sorted(probe.optimizers, key=id):
                state = {key: tree_map(save, values) for key, values in optimizer.state.items()}
                groups = [{k: v for k, v in group.items() if k not in _SCHEDULED} for group in optimizer.param_groups]
                self._optimizers[optimizer] = (
                    state,
                    [{k: tree_map(save, v) for k, v in g.items() if _is_data(v)} for g in groups],
                )
        self._scale = (weakref.ref(scaler), scale) if scaler is not None and scale else None
        self.step, self.bytes = step, sum(room.nbytes for room in self._memory)

    def fits(self, probe: Probe) -> bool:
        """Whether the model still has the same parameters."""
        saved = {name: (saved.values.shape, saved.values.dtype) for name, saved in self._weights.items()}
        return saved == {name: (weight.shape, weight.dtype) for name, weight in weights_of(probe).items()}

    def restore(self, probe: Probe) -> None:
        with torch.no_grad():
            for name, weight in weights_of(probe).items():
                weight.data.copy_(self._weights[name].values)
            for slot in slots_of(probe.module):
                if slot.name in self._buffers:
                    slot.owner[slot.key] = _restored(self._buffers[slot.name], slot.get())
            for optimizer in probe.optimizers:
                state, groups = self._optimizers.get(optimizer, ({}, []))
                for key in [key for key in optimizer.state if key not in state]:
                    del optimizer.state[key]
                for key, values in state.items():
                    optimizer.state[key] = _restored(values, optimizer.state.get(key))
                for group, saved in zip(optimizer.param_groups, groups, strict=False):
                    group.update({name: _restored(value, group.get(name)) for name, value in saved.items()})
            if self._scale and (scaler := self._scale[0]()) is not None:
                scaler._scale.fill_(self._scale[1])


def _is_data(value: Any) -> bool:
    return all(isinstance(leaf, (Tensor, int, float)) for leaf in tree_leaves(value))


def _restored(saved: Any, present: Any) -> Any:
    """A tensor is written in place where it can be, since a CUDA graph or a DTensor may point to its memory."""
    if isinstance(saved, dict):
        now = present if isinstance(present, dict) else {}
        return {key: _restored(value, now.get(key)) for key, value in saved.items()}
    if not isinstance(saved, _Saved):
        return tree_map(lambda leaf: _restored(leaf, None) if isinstance(leaf, _Saved) else copy.deepcopy(leaf), saved)
    for tensor in (present, saved.original()):
        if isinstance(tensor, Tensor) and (local(tensor).shape, tensor.dtype) == (
            saved.values.shape,
            saved.values.dtype,
        ):
            local(tensor).data.copy_(saved.values)
            return tensor
    return saved.values.to(saved.device, copy=True)
