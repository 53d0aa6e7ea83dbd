"""A tensor's own values, whatever its class and layout."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parameter import is_lazy

from ddp_sentinel.compat import private

LOW_PRECISION = (torch.float16, torch.bfloat16)
_USUAL_FLOATS = frozenset((torch.float32, *LOW_PRECISION))
private.declare(
    private.PROTECTION,
    {
        "torch:Tensor": "_base _values _version",
        "torch:UntypedStorage": "_cdata",
        "torch._utils": "_flatten_dense_tensors",
        "torch": "_foreach_copy_ _foreach_mul_ _foreach_norm _foreach_zero_",
        "torch._C": "DisableTorchFunctionSubclass _DisableTorchDispatch",
    },
)


def local(tensor: Tensor) -> Tensor:
    """This rank's dense values, free of autograd: a DTensor's shard, a sparse tensor's entries."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        return tensor._values() if tensor.is_sparse else tensor.values()
    return tensor


def all_local(tensors: list[Any]) -> list[Any]:
    """Each DTensor's shard in its place, with no call for each. Other items stay as they are."""
    dtensor = private.loaded_class("torch.distributed.tensor:DTensor")
    return [tensor._local_tensor if type(tensor) is dtensor else tensor for tensor in tensors]


def thinned(tensor: Tensor, count: int = 2048) -> Tensor:
    """Evenly spaced local values, about `count` of them, or all of a small tensor. It may be a view."""
    flat = local(tensor).reshape(-1)
    return flat[:: (flat.numel() // count) | 1]


def in_memory_order(tensor: Tensor) -> Tensor:
    """Flattening a transposed or channels-last tensor would copy all of it."""
    return tensor if tensor.is_contiguous() else tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1])


def flatten(tensors: list[Tensor]) -> Tensor:
    """A copy of all the values in one flat tensor, in a single call."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def memory_of(tensor: Tensor) -> StorageWeakRef:
    """A key for its storage. While the key lives, no other storage gets an equal one."""
    return StorageWeakRef(tensor.untyped_storage())


def version_of(tensor: Tensor) -> int:
    return 0 if (type(tensor) is not Tensor and is_lazy(tensor)) or tensor.is_inference() else tensor._version


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this class, such as DTensor, only wrap others."""
    return hasattr(kind, "__tensor_flatten__")


def holds_data(tensor: Any) -> bool:
    """False for wrappers, and for the meta and fake tensors with which DTensor works out its shardings."""
    return not tensor.is_meta and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def past_modes() -> Any:
    """Ops in this context pass no dispatch mode, each of which costs far more than a small op. For plain tensors."""
    return torch._C._DisableTorchDispatch()


def is_freed(tensor: Tensor) -> bool:
    """FSDP frees the memory behind gathered weights, and reading one then crashes the process."""
    dense = tensor.layout is torch.strided and holds_data(tensor)
    return dense and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def float_values(tensor: Tensor) -> list[Tensor] | None:
    """The plain tensors that hold its floating-point values or scales. None if its class hides them."""
    if type(tensor) is Tensor and tensor.dtype in _USUAL_FLOATS and not tensor.is_meta:
        return [tensor]
    if is_wrapper(type(tensor)):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
        parts = [float_values(item) for item in inner if isinstance(item, Tensor)]
        return None if None in parts else [values for part in parts for values in part or ()]
    is_float = (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_meta
    if type(tensor) in (Tensor, torch.nn.Parameter) or is_lazy(tensor):
        return None if "float4" in str(tensor.dtype) else [tensor] * (is_float and not is_lazy(tensor))
    if not is_float or not holds_data(tensor):  # Quantised values, whose scales are the subclass's own affair.
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return [tensor.detach().as_subclass(Tensor)]


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bits as integers, on its device. That is exact, takes no memory, and counts a NaN as any value."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.view(integer).sum(dtype=integer)
