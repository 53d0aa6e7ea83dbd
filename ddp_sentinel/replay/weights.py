"""Follows the parameters and the batch through a traced replay, to tell what an origin's operands stem from."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ddp_sentinel.compat.tensors import holds_data, memory_of
from ddp_sentinel.compat.trees import instances_in

ORDINARY = "ordinary"
"""With a parameter's label, it asks for a replay in which that parameter holds harmless values."""
_MAX_LINEAGE = 8


class WeightLineage:
    def __init__(self) -> None:
        self.names: Mapping[int, str] = {}
        """Of the watched models' tensors, by id."""
        self.parameters: dict[StorageWeakRef, Tensor] = {}
        self._shared: set[StorageWeakRef] = set()
        self._made_from: dict[StorageWeakRef, frozenset[Any]] = {}
        """For each tensor that no data went into: the labels of the parameters that did."""

    def label(self, tensor: Tensor) -> Any:
        """The same in every replay."""
        whole = self.whole(tensor)
        return self.names.get(id(whole)) or whole.untyped_storage().data_ptr()

    def whole(self, tensor: Tensor) -> Tensor:
        return self.parameters.get(memory_of(tensor), tensor if tensor._base is None else tensor._base)

    def see(self, operands: list[Tensor]) -> None:
        for tensor in (tensor for tensor in operands if isinstance(tensor, nn.Parameter)):
            memory = memory_of(tensor)
            if tensor.storage_offset():  # Parameters that lie in one flat buffer cannot be told apart by it.
                self._shared.add(memory)
                self.parameters.pop(memory, None)
                self._made_from.pop(memory, None)
            elif memory not in self.parameters and memory not in self._shared:
                self.parameters[memory] = tensor
                self._made_from[memory] = frozenset([self.label(tensor)])

    def follow(self, func: Any, operands: list[Tensor], results: list[Tensor]) -> frozenset[Any]:
        """Return the parameters that this op took as they are, unmixed with data."""
        known = [self._made_from.get(memory_of(tensor)) for tensor in operands]
        labels = frozenset().union(*filter(None, known))
        is_pure = None not in known and len(labels) <= _MAX_LINEAGE
        for tensor in results:
            if is_pure:
                self._made_from[memory_of(tensor)] = labels
            else:
                self._made_from.pop(memory_of(tensor), None)
        return labels if is_pure or torch.Tag.pointwise in func.tags else frozenset()


class DataLineage:
    """The tensors that were computed from the batch alone. Anything else may stem from a weight."""

    def __init__(self) -> None:
        self._known: set[StorageWeakRef] = set()

    def add(self, tensors: Any) -> None:
        self._known.update(filter(None, _memories(tensors)))

    def follow(self, operands: Any, results: Any) -> bool:
        given = _memories(operands)
        if is_pure := bool(given) and self._known.issuperset(given):
            self.add(results)
        else:
            self._known.difference_update(_memories(results))
        return is_pure


def _memories(item: Any) -> list[StorageWeakRef | None]:
    return [
        memory_of(tensor) if holds_data(tensor) and tensor.layout is torch.strided and not tensor.is_nested else None
        for tensor in instances_in(item)
    ]


def ordinary_like(tensor: Tensor) -> Tensor:
    """Values that every root, logarithm, power and division can take."""
    values = torch.linspace(0.25, 0.75, tensor.numel(), device=tensor.device).view(tensor.shape)
    return torch.empty_like(tensor).copy_(values)
