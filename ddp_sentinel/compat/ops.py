"""What an op of the dispatcher reads, writes and communicates."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ddp_sentinel.compat import private

private.declare(private.REPLAY, {"torch._ops": "_schema"})
COLLECTIVE_NAMESPACES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_NOT_COLLECTIVES = ("wait_tensor", "check_for_nan", "_wrap_tensor_autograd")
_ALIASING = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream")
_BLANK = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_READS_SHAPE_ONLY = re.compile(r"(zeros|ones|full|rand|randn|randint)_like|new_(zeros|ones|full)")
_OVERWRITES_SELF = re.compile(r"(_foreach_)?(copy|fill|zero|bernoulli|normal|uniform|random|exponential)_")
_FUSED_RANDOM = ("attention", "dropout", "rnn", "lstm", "gru", "rrelu")
_aten = torch.ops.aten
_COMMON_VIEWS = frozenset((_aten.detach.default, _aten.t.default, _aten.view.default, _aten.transpose.int))


@dataclass(frozen=True)
class OpTraits:
    name: str
    base: str
    """Its name without the namespace and the overload."""
    collective: bool
    computes: bool
    """False for views and for ops that only return Python values: a program of storages needs neither."""
    allocates: bool
    """Its results are new tensors."""
    blank: bool
    """It returns uninitialised memory."""
    random: bool
    draws: bool
    """It only draws random numbers, and computes nothing from its operands' precision."""
    arguments: tuple[str, ...]
    written: frozenset[str]
    overwritten: frozenset[str]
    """Arguments that are written without being read."""
    shape_only: frozenset[str]

    def named(self, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        yield from zip(self.arguments, args, strict=False)
        yield from kwargs.items()

    def targets(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The arguments that it writes. BatchNorm's schemas do not declare their statistics."""
        hidden = not self.written and "backward" not in self.base
        named = self.named(args, kwargs)
        return [value for name, value in named if name in self.written or (hidden and name.startswith("running_"))]


def only_views(op: Any, args: Any) -> bool:
    """Whether it takes a view of a tensor that is no parameter, as half of a step's ops do."""
    return op in _COMMON_VIEWS and type(args[0]) is torch.Tensor


@functools.cache
def traits(op: Any) -> OpTraits:
    schema = op._schema
    namespace, _, base = schema.name.partition("::")
    aten = namespace == "aten"
    arguments = tuple(argument.name for argument in schema.arguments)
    writes = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    written = {argument.name for argument in writes}
    overwritten = {a.name for a in writes if aten and (a.is_out or _OVERWRITES_SELF.fullmatch(base))}
    if namespace == "c10d":  # These schemas do not say what they write.
        fills_first = any(word in base for word in ("allgather", "reduce_scatter", "alltoall"))
        written = set(arguments[:1] if fills_first else arguments)
    aliasing = (aten and (op.is_view or base in _ALIASING)) or torch.Tag.inplace_view in op.tags
    random = torch.Tag.nondeterministic_seeded in op.tags
    return OpTraits(
        name=str(op),
        base=base,
        collective=namespace in COLLECTIVE_NAMESPACES and not base.startswith(_NOT_COLLECTIVES),
        computes=not aliasing and (bool(written) or any("Tensor" in str(result.type) for result in schema.returns)),
        allocates=not aliasing and not written and not any(result.alias_info for result in schema.returns),
        blank=aten and base in _BLANK,
        random=random or not aten,  # Few custom ops declare it.
        draws=aten and random and not any(word in base for word in _FUSED_RANDOM),
        arguments=arguments,
        written=frozenset(written),
        overwritten=frozenset(overwritten),
        shape_only=frozenset(["self"] if aten and _READS_SHAPE_ONLY.fullmatch(base) else []),
    )
