"""Whether a kernel is at fault: the same values, in the same dtype, give a finite result in another way."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ddp_sentinel.compat.norms import is_finite, value_range
from ddp_sentinel.compat.tensors import is_freed
from ddp_sentinel.compat.trees import instances_in, map_arguments
from ddp_sentinel.probes.base import IsolatedModels
from ddp_sentinel.replay import operands
from ddp_sentinel.replay.events import Event
from ddp_sentinel.replay.replayer import Observer

_MAX_ELEMENTS = 1 << 26
_FAST_PATH = ("native_multi_head_attention", "transformer_encoder_layer_fwd")
_FUSED_ATTENTION = {
    "scaled_dot_product_flash_attention": SDPBackend.FLASH_ATTENTION,
    "scaled_dot_product_flash_attention_for_cpu": SDPBackend.FLASH_ATTENTION,
    "scaled_dot_product_efficient_attention": SDPBackend.EFFICIENT_ATTENTION,
    "scaled_dot_product_cudnn_attention": SDPBackend.CUDNN_ATTENTION,
}
_BACKENDS = (*dict.fromkeys(_FUSED_ATTENTION.values()), SDPBackend.MATH)


def clean_way(birth: Event, is_clean_under: Callable[[Observer], bool]) -> tuple[str, str] | None:
    """How the op is finite, and the cure. `is_clean_under` replays the whole step."""
    if birth.place is None or birth.source != "op":
        return None
    name = operands.short_name((birth.place.forward or birth.place).op)
    if name in _FAST_PATH and is_clean_under(_Setting(_without_fast_path)):
        return "with the fused attention path off", "call torch.backends.mha.set_fastpath_enabled(False)"
    others = [backend for backend in _BACKENDS if name in _FUSED_ATTENTION and backend != _FUSED_ATTENTION[name]]
    if clean := [b.name for b in others if is_clean_under(_Setting(functools.partial(sdpa_kernel, b)))]:
        found = f"with the {' and '.join(clean)} backend{'s' * (len(clean) > 1)}"
        return (
            f"{found}, and not with {_FUSED_ATTENTION[name].name}",
            f"run it under sdpa_kernel(SDPBackend.{clean[0]})",
        )
    return _clean_alone(birth.call) if birth.call and not others else None


class _Setting(Observer):
    def __init__(self, context: Callable[[], Any]) -> None:
        self._context = context

    def watching(self, models: IsolatedModels) -> contextlib.AbstractContextManager[Any]:
        return self._context()


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _clean_alone(call: tuple[Any, Any, Any]) -> tuple[str, str] | None:
    op, tensors = call[0], list(instances_in(call[1:]))
    if torch.Tag.nondeterministic_seeded in op.tags or any(is_freed(t) or t.numel() > _MAX_ELEMENTS for t in tensors):
        return None
    # Another order of summing may happen to fit, and that is no fault of this one.
    if any(operands.is_large(bound, t) for t in tensors for bound in value_range(t) if abs(bound) != torch.inf):
        return None
    if _is_finite_with(call, _copied) is not False:
        return None
    if not all(t.is_contiguous() for t in tensors) and _is_finite_with(call, _contiguous):
        return "on contiguous operands", "call .contiguous() on its operands"
    if not all(t.is_cpu for t in tensors) and _is_finite_with(call, _on_cpu):
        return "on the CPU", "try another backend or torch version for this op"
    return None


def _is_finite_with(call: tuple[Any, Any, Any], convert: Callable[[Any], Any]) -> bool | None:
    """None if it does not run that way."""
    op, args, kwargs = call
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            result = op(*map_arguments(convert, args), **{key: map_arguments(convert, v) for key, v in kwargs.items()})
        results = list(instances_in(result))
        return all(map(is_finite, results)) if results else None
    except Exception:  # There is no such kernel, or no room.
        return None


def _copied(item: Any) -> Any:
    """With its own strides and offset. The op may write into an operand that the job owns."""
    if not isinstance(item, Tensor):
        return item
    memory = item.untyped_storage().clone()
    return item.new_empty(0).set_(memory, item.storage_offset(), item.shape, item.stride())


def _contiguous(item: Any) -> Any:
    return item.detach().clone(memory_format=torch.contiguous_format) if isinstance(item, Tensor) else item


def _on_cpu(item: Any) -> Any:
    if isinstance(item, torch.device):
        return torch.device("cpu")
    return _contiguous(item).cpu() if isinstance(item, Tensor) else item
