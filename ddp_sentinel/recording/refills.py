"""Loaders that write each batch into the same memory. torch counts no version when their own kernels do it."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from ddp_sentinel.compat.tensors import holds_data, local
from ddp_sentinel.recording.graph import Batch, Value
from ddp_sentinel.recording.micro_batches import MicroBatch

REFILLED = "a later batch lies in the memory of this one, so its loader may have overwritten it"


def may_be_refilled(
    fields: Iterable[Value], micro: MicroBatch, step: Iterable[MicroBatch], waiting: Iterable[Batch]
) -> bool:
    """Whether a later batch of the step, or one that is `waiting`, starts where one of the `fields` of `micro` does.

    Both are alive, so the allocator cannot have given out that memory twice.
    """
    later = [other for other in step if other.index > micro.index]
    batches = {*waiting, *(batch for other in later for batch in other.batches())} - set(micro.batches())
    tensors = [tensor for batch in batches for tensor in batch.tensors]
    tensors += [tensor for other in later for data in other.data for tensor in data.inputs]
    return not set(_places(tensors)).isdisjoint(_places(field.held for field in fields))


def _places(tensors: Iterable[Tensor | None]) -> Iterator[int]:
    for tensor in tensors:
        if tensor is not None and holds_data(tensor := local(tensor)) and tensor.numel():
            yield tensor.data_ptr()
