"""Which probe watches a model, and which models cannot be watched."""

import os
import pkgutil
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ddp_sentinel.compat import frames, private
from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.errors import UnsupportedModel
from ddp_sentinel.probes import LIBRARIES, Library
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.plain import PlainProbe

_DEFINING_MODULES = {library.module for library in LIBRARIES}


def probe_class(library: Library) -> type[Probe]:
    return pkgutil.resolve_name(f"{__package__}.{library.probe}")


def probe_classes() -> list[type[Probe]]:
    """Those of the libraries that the process has imported."""
    return [probe_class(library) for library in LIBRARIES if library.module in sys.modules]


def _kind_of(model: Any) -> type[Probe]:
    return next((kind for kind in probe_classes() if kind.accepts(model)), PlainProbe)


def is_watchable(model: object) -> bool:
    """A module, or what else a library trains with, such as a pipeline's schedule."""
    return isinstance(model, nn.Module) or bool(wrappers_in(model))


def parts_of(model: Any) -> list[nn.Module]:
    """All the modules in something watchable."""
    return list((model if isinstance(model, nn.Module) else wrappers_in(model)[0]).modules())


def probe_for(model: Any) -> Probe:
    kind = _kind_of(model)
    private.require(kind.library)
    try:
        return kind(model)
    except AttributeError as error:
        raise UnsupportedModel(f"this torch's {type(model).__name__} is not built as expected: {error}") from error


def is_parallel(model: nn.Module) -> bool:
    return any(kind.accepts(model) or kind.wrappers_in(model) for kind in probe_classes())


def unwatched_wrapper(parameters: list[Tensor]) -> str | None:
    """The class of a parallel model that holds some of these parameters. It searches the whole process."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    wanted = set(map(id, parameters))
    for model in find_instances(lambda kind: any(base.__module__ in _DEFINING_MODULES for base in kind.__mro__)):
        if "_modules" in getattr(model, "__dict__", ()) and not wanted.isdisjoint(map(id, model.parameters())):
            return type(model).__name__
    return None


def is_being_wrapped() -> bool:
    """Whether the caller runs inside the constructor of a parallel wrapper."""
    return any(
        f.f_code.co_name == "__init__" and f.f_globals.get("__name__") in _DEFINING_MODULES for f in frames.stack()
    )


def unwatched_driver(probe: Probe) -> str | None:
    """What runs the current backward, if that is a library of which this probe sees only a part."""
    callers = {str(frame.f_globals.get("__name__")) for frame in frames.stack()}
    drivers = (row for row in LIBRARIES if row.driver and row.module in callers)
    return next((row.driver for row in drivers if not isinstance(probe, probe_class(row))), None)


def wrappers_in(model: Any) -> list[nn.Module]:
    """The parallel models inside a framework's shell, each of which needs a probe of its own."""
    return [wrapper for kind in probe_classes() for wrapper in kind.wrappers_in(model)]


def target_in(model: Any) -> nn.Module:
    """Refuse what cannot be watched, and look through a framework's shell around one parallel model."""
    origins = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    names = {kind.__name__ for kind in type(model).__mro__}
    if isinstance(model, nn.DataParallel):
        raise UnsupportedModel("nn.DataParallel is not supported: use DistributedDataParallel")
    own_reducer = "megatron" in origins and any("DataParallel" in name for name in names)
    if own_reducer and not isinstance(model, nn.parallel.DistributedDataParallel):
        raise UnsupportedModel(f"{type(model).__name__} reduces gradients in its own way, which cannot be watched")
    if "deepspeed" in origins and "PipelineEngine" in names:
        raise UnsupportedModel("DeepSpeed's own pipeline engine is not supported")
    if "ScriptModule" in names:
        raise UnsupportedModel("a TorchScript module takes no hooks: wrap the DDP around it, or the Python module")
    inside = [] if _kind_of(model).locates_faults else wrappers_in(model)
    if len(inside) > 1:
        raise UnsupportedModel(f"this {type(model).__name__} holds {len(inside)} DDP models: wrap each of them")
    return inside[0] if inside else model


_WRAPPER_CODE = tuple(os.path.normpath(frames.TORCH_FOLDER + path) for row in LIBRARIES for path in row.source)
_MODEL_CODE = tuple(
    os.path.normpath(frames.TORCH_FOLDER + p) for p in ("nn/modules", "autograd", "utils/checkpoint.py")
)


def is_called_by_wrapper() -> bool:
    """Whether DDP or FSDP runs the current op for its own ends."""
    for frame in frames.stack():
        file = frame.f_code.co_filename
        if file.startswith(_WRAPPER_CODE + _MODEL_CODE) or frames.is_users(file):
            return file.startswith(_WRAPPER_CODE)
    return False
