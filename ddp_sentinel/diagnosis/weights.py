"""Names a weight or buffer that a replay has found at fault, whichever module holds it."""

from typing import Any

from torch import Tensor, nn

from ddp_sentinel.compat.modules import plain_name
from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.compat.tensors import holds_data, local


def name_of(label: Any) -> str | None:
    """A label is a name in a watched model, or the address of some memory. That takes a search of the process."""
    if isinstance(label, str):
        return label
    modules = [m for m in find_instances(lambda kind: issubclass(kind, nn.Module)) if "_modules" in vars(m)]
    parts = {id(part) for module in modules for part in module._modules.values()}
    for root in (module for module in modules if id(module) not in parts):
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            if _address(tensor) == label:
                return f"{type(root).__name__}.{plain_name(name)}"
    return None


def _address(tensor: Tensor) -> int | None:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or not holds_data(tensor := local(tensor)):
        return None
    return tensor.untyped_storage().data_ptr()
