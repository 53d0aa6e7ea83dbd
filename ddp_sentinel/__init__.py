"""A NaN sentinel for PyTorch DDP and FSDP. Importing it changes nothing, and does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from ddp_sentinel.errors import OptionError, SentinelError, TrainingHalted
from ddp_sentinel.incident import Incident
from ddp_sentinel.version import VERSION

if TYPE_CHECKING:
    from ddp_sentinel.api import of, wrap
    from ddp_sentinel.cli.enabling import enable
    from ddp_sentinel.engine.sentinel import Sentinel
    from ddp_sentinel.metrics.collector import MetricsCollector
    from ddp_sentinel.provenance.sampler import QuarantineSampler
    from ddp_sentinel.provenance.tags import tag

__version__ = VERSION
__all__ = [
    "Incident",
    "MetricsCollector",
    "OptionError",
    "QuarantineSampler",
    "Sentinel",
    "SentinelError",
    "TrainingHalted",
    "enable",
    "of",
    "tag",
    "wrap",
]

# Loaded on first use: a script may set variables that torch reads at import.
_LAZY = {
    "wrap": "api",
    "of": "api",
    "enable": "cli.enabling",
    "Sentinel": "engine.sentinel",
    "tag": "provenance.tags",
    "QuarantineSampler": "provenance.sampler",
    "MetricsCollector": "metrics.collector",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value
