"""Which ops a capsule may call."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch

from ddp_sentinel.compat.ops import COLLECTIVE_NAMESPACES
from ddp_sentinel.errors import FormatError, SentinelError

# torch's namespaces other than aten. Some talk to other processes or read files, and none is needed for eager math.
_FOREIGN_NAMESPACES = re.compile(
    "fsdp|symm_mem|profiler|prims?|debugprims|debug_mode_ops|rngprims|inductor|inductor_prims|export|static_runtime"
    "|streams|cuda|_test|" + "|".join(COLLECTIVE_NAMESPACES)
)
_ENUMS = re.compile("ScalarType|Layout|MemoryFormat")
_REFUSED = ("from_file", "save", "_print", "set", "set_", "resize_", "resize_as_", "_resize_output_", "_backward")


class CannotRun(SentinelError):
    """The capsule is sound, but this process cannot run it."""


@functools.lru_cache(maxsize=4096)
def is_allowed(name: str) -> bool:
    namespace, base, _ = name.split(".")
    return not _FOREIGN_NAMESPACES.fullmatch(namespace) and not (namespace == "aten" and base in _REFUSED)


def resolve(name: str, custom_allowed: bool) -> Any:
    """The registered op of this name, if a capsule may call it."""
    words = name.split(".")
    well_formed = len(words) == 3 and all(word.isidentifier() for word in words) and not words[2].startswith("__")
    if not (well_formed and is_allowed(name)):
        raise FormatError(f"it calls {name}, which no capsule may call")
    namespace, base, overload = words
    packet = f"{namespace}::{base}"
    # torch.ops also serves TorchScript's builtins and Python attributes. Only the dispatcher's ops pass this check.
    registered = torch._C._dispatch_has_kernel(packet if overload == "default" else f"{packet}.{overload}")
    if namespace != "aten" and not (registered and custom_allowed):
        raise CannotRun(f"it calls the custom op {packet}: name the module that registers it with --import MODULE")
    if not registered:
        raise CannotRun(f"it calls {name}, which torch {torch.__version__} does not have")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload)


def check_enums(op: Any, arguments: Iterable[tuple[str, Any]]) -> None:
    """The dispatcher checks an argument's type, but takes any integer for an enum, and may then crash."""
    numbers = {name for name, value in arguments if isinstance(value, int)}
    for argument in op._schema.arguments:
        if argument.name in numbers and _ENUMS.search(str(argument.real_type)):
            raise FormatError(f"it passes a number as the {argument.name} of {op}")
