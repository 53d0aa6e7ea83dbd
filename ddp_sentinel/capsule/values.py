"""Ops' arguments as JSON. A tensor is a view of a numbered storage, so aliases and memory formats survive."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ddp_sentinel.compat.tensors import holds_data, past_modes
from ddp_sentinel.compat.trees import instances_in
from ddp_sentinel.incident import typed

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {str(value): value for value in vars(torch).values() if type(value) in _CONSTANT_TYPES}
_MEASURE_CHUNK = 1 << 22
_ENCODED_VIEW = tuple[int | None, str, str, int, list[int], list[int]]
_ENCODED_SPARSE = tuple[str, list[int], bool, list[Any]]
MAX_TENSOR_BYTES = 1 << 40


class Unrecordable(Exception):
    """The value has no form in a capsule."""


class View(NamedTuple):
    storage: int | None
    """None where the values do not matter: an empty tensor, or the argument of `zeros_like`."""
    dtype: torch.dtype
    device: torch.device
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, storage: int | None) -> "View":
        layout = (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        return cls(storage, tensor.dtype, tensor.device, *layout, tensor.is_conj(), tensor.is_neg())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        return 0 if 0 in self.shape else sum(map(operator.mul, self.shape, self.stride)) - sum(self.stride) + 1

    @property
    def byte_range(self) -> tuple[int, int]:
        return self.offset * self.dtype.itemsize, (self.offset + self.span) * self.dtype.itemsize

    def flat(self) -> "View":
        """Its whole span, as it lies in memory."""
        return View(self.storage, self.dtype, self.device, self.offset, (self.span,), (1,))

    def unexpanded(self) -> "View":
        """Each element once, as it lies in memory."""
        shape = tuple(size if step else min(size, 1) for size, step in zip(self.shape, self.stride, strict=True))
        return View(self.storage, self.dtype, self.device, self.offset, shape, self.stride)


class Sparse(NamedTuple):
    layout: torch.layout
    shape: tuple[int, ...]
    coalesced: bool
    parts: tuple[View, ...]


def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's data."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor()
    if not special and tensor.layout is torch.strided:
        return [tensor]
    if special or tensor.layout not in _SPARSE_PARTS:
        raise Unrecordable(f"a tensor of layout {tensor.layout} and dtype {tensor.dtype}")
    return [getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout]]


def parts_in(value: Any) -> Iterator[torch.Tensor]:
    """The dense parts of every tensor among an op's arguments or results."""
    return (part for tensor in instances_in(value) for part in parts(tensor))


def magnitude(tensor: torch.Tensor) -> float:
    """The 2-norm, summed in fp64 so that it is finite exactly if the values are. Syncs with the device."""
    with past_modes() if holds_data(tensor) else contextlib.nullcontext():
        return _magnitude(parts(tensor.detach().coalesce() if tensor.is_sparse else tensor.detach())[-1])


def _magnitude(dense: torch.Tensor) -> float:
    if dense.is_complex():
        dense = torch.view_as_real(dense.resolve_conj())
    norms = []
    flat = dense.reshape(-1)
    for chunk in flat.split(_MEASURE_CHUNK) if len(flat) > _MEASURE_CHUNK else (flat,):
        wide = (chunk.cpu() if chunk.is_mps else chunk).double()
        peak = float(wide.abs().max()) if wide.numel() else 0.0
        norms.append(peak * float((wide / peak).norm()) if 0 < peak < math.inf else peak)
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def shown_value(loss: torch.Tensor) -> float:
    """A loss as one number."""
    return float(loss.detach()) if loss.numel() == 1 and not loss.is_complex() else magnitude(loss)


def encode(value: Any, view_of: Callable[[torch.Tensor], View]) -> Any:
    if isinstance(value, torch.Tensor):
        views = [encode_view(view_of(part)) for part in parts(value)]
        if value.layout == torch.strided:
            return views[0]
        return {"sparse": [str(value.layout), list(value.shape), value.is_sparse and value.is_coalesced(), views]}
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, complex):
        return {"complex": [str(value.real), str(value.imag)]}
    if isinstance(value, (list, tuple)):
        return [encode(item, view_of) for item in value]
    if isinstance(value, _CONSTANT_TYPES):
        return {"constant": str(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.Generator):  # Its state is saved with the op, and replayed on the default generator.
        return None
    raise Unrecordable(type(value).__name__)


def check_recordable(value: Any) -> None:
    """Raise Unrecordable unless `encode` takes it and all its tensors can be read."""
    if isinstance(value, (list, tuple)):
        for item in value:
            check_recordable(item)
    elif not isinstance(value, torch.Tensor):
        encode(value, lambda tensor: View.of(tensor, None))
    elif not all(map(_has_memory, parts(value))):
        raise Unrecordable("a tensor with no memory behind it")


def _has_memory(tensor: torch.Tensor) -> bool:
    if not (count := tensor.numel()):
        return True
    memory, span = tensor.untyped_storage(), count if tensor.is_contiguous() else View.of(tensor, None).span
    try:
        return bool(memory.data_ptr()) and (tensor.storage_offset() + span) * tensor.itemsize <= memory.nbytes()
    except RuntimeError:
        return False


def encode_view(view: View) -> dict[str, Any]:
    flags = [view.conj, view.neg] if view.conj or view.neg else []
    return {"view": [view.storage, str(view.dtype), str(view.device), view.offset, view.shape, view.stride, *flags]}


def decode(data: Any) -> Any:
    """The inverse of `encode`, with a View or a Sparse for each tensor. Raises on anything malformed."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, body),) = data.items()
    if kind == "view":
        storage, dtype, device, offset, shape, stride = typed(_ENCODED_VIEW, body[:6], "view")
        flags = typed(list[bool], body[6:], "view")
        if len(shape) != len(stride):
            raise ValueError("a view's shape and stride differ in length")
        number = None if storage is None else whole(storage)
        layout = (whole(offset), tuple(map(whole, shape)), tuple(map(whole, stride)))
        return View(number, constant(dtype, torch.dtype), torch.device(device), *layout, *flags)
    if kind == "sparse":
        name, shape, coalesced, views = typed(_ENCODED_SPARSE, body, "sparse")
        dense = tuple(expect(decode(view), View) for view in views)
        return Sparse(constant(name, torch.layout), tuple(map(whole, shape)), coalesced, dense)
    if kind == "complex":
        return complex(*map(float, typed(tuple[str, str], body, "complex")))
    decoders: dict[str, Callable[[str], Any]] = {"float": float, "device": torch.device, "constant": constant}
    return decoders[kind](expect(body, str))


def constant(name: str, kind: Any = _CONSTANT_TYPES) -> Any:
    if name not in _CONSTANTS:
        raise ValueError(f"torch {torch.__version__} has no {name}")
    return expect(_CONSTANTS[name], kind)


def whole(number: Any) -> int:
    if type(number) is not int or not 0 <= number < 2**62:
        raise ValueError(f"{number!r} is no size or index")
    return number


def check_tensor_size(size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise ValueError(f"it claims a tensor that is larger than the limit of {MAX_TENSOR_BYTES >> 40} TiB")


def expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"a {type(value).__name__} is out of place")
    return value
