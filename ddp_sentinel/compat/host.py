"""Reading tensors while their GPU is stuck in a collective. A kernel could then wait for good, and a copy does not."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ddp_sentinel.compat.tensors import is_wrapper


@contextlib.contextmanager
def without_kernels(device: torch.device) -> Iterator[None]:
    """For a thread that only reads: its ops run on the host, on copies that are made on a stream of their own."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # A new thread starts on the first GPU, where this rank has no context.
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
            stack.enter_context(_OnHost())
        yield


class _OnHost(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented
        if func.is_view:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, _copied, (args, kwargs or {}))
        return func(*args, **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs))


def _copied(tensor: Tensor) -> Tensor:
    """A strided copy would be a kernel, so all the memory that the tensor spans is copied."""
    if not tensor.is_cuda or not tensor.numel():
        return tensor.cpu()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).cpu().as_strided(tensor.shape, tensor.stride())
