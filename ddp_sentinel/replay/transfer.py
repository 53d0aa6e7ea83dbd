"""Turns one rank's step into bytes that another rank of the same job can run."""

import io
import pickle
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_sentinel.compat.tensors import is_wrapper
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.recording.graph import Batch, Call
from ddp_sentinel.replay.program import Program

MAX_SENT_BYTES = 256 << 20


def own_objects(probes: list[Probe]) -> dict[Any, Any]:
    """What each rank has its own of, by names that all ranks share."""
    objects: dict[Any, Any] = {}
    for number, probe in enumerate(probes):
        model = probe.model
        named = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
        objects |= {(number, name): item for name, item in (*named, *enumerate(probe.groups()))}
    return objects


def pack(program: Program, objects: Mapping[Any, Any]) -> bytes:
    """Empty if it cannot be sent."""
    stream, names = io.BytesIO(), {id(item): name for name, item in objects.items()}
    gpus = (item.device for item in objects.values() if isinstance(item, Tensor) and item.is_cuda)
    try:
        # The calls come first, to keep recursion flat.
        _Packer(stream, program, names).dump((program.calls, program, str(next(gpus, "")) or None))
    except Exception:
        return b""
    return stream.getvalue()


def unpack(data: bytes, objects: Mapping[Any, Any], device: torch.device) -> Program:
    """Only for bytes from a rank of the same job, which runs the same code."""
    calls, program, gpu = _Unpacker(io.BytesIO(data), objects, device).load()
    if gpu is not None:
        program.sent_from = theirs = torch.device(gpu)
        for call in calls:  # `torch.tensor` places its result before any dispatch mode is asked.
            named = (call.kwargs or {}).get("device")
            if type(named) in (int, str) and named in (theirs.index, gpu):
                call.kwargs["device"] = device.index if type(named) is int else str(device)
    for value in (value.root for call in calls for value in call.inputs):
        if value.written_by is not None:  # Only the fact is needed now, and the real call would close a cycle.
            value.written_by = Call(None, None, None)
    return program


class OnOwnGpu(TorchDispatchMode):
    """A sent step may name its rank's GPU by a number or a string, which only an op shows to be a device."""

    supports_higher_order_operators = True

    def __init__(self, theirs: torch.device, own: torch.device) -> None:
        super().__init__()
        self._theirs, self._own = theirs, own

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": self._own} if kwargs.get("device") == self._theirs else kwargs))


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, program: Program, local_names: Mapping[int, Any]) -> None:
        super().__init__(stream)
        self._local_names = local_names
        self._calls = set(program.calls)
        self._compilers = {id(call.compiled) for call in program.calls if call.compiled is not None}
        self._size = 0

    def persistent_id(self, item: Any) -> Any:
        if id(item) in self._local_names:
            return "own", self._local_names[id(item)]
        if isinstance(item, weakref.ref):
            return "weak", self.persistent_id(item())
        if isinstance(item, Batch) or id(item) in self._compilers:
            return ("nothing",)
        if isinstance(item, Call) and item not in self._calls:
            return ("nothing",)
        if isinstance(item, torch.device) and item.type != "cpu":
            return ("device",)
        if isinstance(item, Tensor):
            self._size += item.numel() * item.element_size()
            if self._size > MAX_SENT_BYTES:
                raise OverflowError("too large to send")
            data = io.BytesIO()
            torch.save(item.detach().to("cpu", copy=True), data)  # a view would take its whole storage along
            return "tensor", data.getvalue(), item.is_cpu, item.requires_grad
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, named: Mapping[Any, Any], device: torch.device) -> None:
        super().__init__(stream)
        self._named, self._device = named, device

    def persistent_load(self, key: Any) -> Any:
        if key[0] == "tensor":
            tensor = torch.load(io.BytesIO(key[1]), weights_only=True)
            return (tensor if key[2] else tensor.to(self._device)).requires_grad_(key[3])
        if key[0] == "own":
            return self._named[key[1]]
        if key[0] == "weak":  # Nothing else on this rank keeps a tensor that was sent.
            return weakref.ref(self._named[key[1][1]]) if key[1][0] == "own" else self.persistent_load(key[1])
        return self._device if key[0] == "device" else None
