"""A device-side assert. The host learns of it some calls later, and from then on nothing on the GPU can be read."""

import collections
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.norms import value_range
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.compat.trees import tensors_of
from ddp_sentinel.core.records import Fault
from ddp_sentinel.incident import Sample
from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.forwards import ForwardLog
from ddp_sentinel.recording.identity import identify

HALT_REASON = "a device-side assert failed on a non-finite value, and the GPU is lost to this process"
_ADVICE = "use a loss that lets a NaN reach backward, such as BCEWithLogitsLoss: the sentinel can then skip the step"
_FIND_IT = "CUDA_LAUNCH_BLOCKING=1 shows the line"


def has_failed(device: torch.device) -> bool:
    """Launches a kernel, and does not sync. The job's own error may name cuBLAS or cuDNN instead of the assert."""
    try:
        if device.type == "cuda":
            torch.zeros((), device=device)
    except RuntimeError as error:
        return console.is_device_assert(error)
    return False


def bad_batch(forwards: ForwardLog) -> Fault | None:
    """The first batch since the last sync whose copy on the host holds a bad value."""
    for index, data in _since_last_sync(forwards):
        tensors = [*data.inputs, *(tensor for batch in data.batches for tensor in batch.tensors)]
        if any(_is_damaged(local(tensor)) for tensor in tensors if tensor.is_cpu and not tensor.is_nested):
            reason = "a device-side assert failed while this batch was on the GPU, so nothing was replayed"
            return Fault("input", "unknown", reason, _ADVICE, samples=_bad_samples(data), micro_batch=index, data=data)
    return None


def unexplained(forwards: ForwardLog) -> str | None:
    """What is known if no batch explains the assert. A bad index fails one too, so no NaN is claimed."""
    batches = [identify(data.batches, data) for _, data in _since_last_sync(forwards) if data.batches]
    indices = [sample.index for batch in batches for sample in batch.whole_batch() if sample.index is not None]
    if not indices:
        return None
    samples = console.some(list(dict.fromkeys(indices)), 32)
    return f"a device-side assert failed on samples {samples}, in which the host sees no NaN; {_FIND_IT}"


def _since_last_sync(forwards: ForwardLog) -> Iterator[tuple[int | None, ForwardData]]:
    """Each with the number of its micro-batch, if that has had its backward."""
    yield from ((micro.index, data) for micro in forwards.unchecked for data in micro.data)
    yield from ((None, forward.data) for forward in forwards.pending)
    yield None, ForwardData(forwards.recording.batches.last_evaluated)


def _bad_samples(data: ForwardData) -> list[Sample]:
    """Those with the rarest of the bad fields: a mask holds inf in every row."""
    identity = identify(data.batches, ForwardData(inputs=[t for t in data.inputs if t.is_cpu], tags=data.tags))
    for part in identity.parts:
        if part.batch is not None and not all(tensor.is_cpu for tensor in tensors_of(part.tree)):
            part.tree = [tensor for tensor in part.batch.tensors if tensor.is_cpu]  # The loop moved it in place.
    rows = collections.Counter(name for sample in identity.bad_samples() for name in sample.fields)
    return identity.bad_samples(frozenset(name for name, count in rows.items() if count > 2 * min(rows.values())))


def _is_damaged(tensor: Tensor) -> bool:
    """An inf in most rows is a convention, as in a mask."""
    low, high = value_range(tensor)
    if math.isnan(low) or not (math.isinf(low) or math.isinf(high)):
        return math.isnan(low)
    rows = torch.atleast_1d(tensor).isinf().unsqueeze(-1).flatten(1).any(1)
    return 2 * int(rows.sum()) <= max(len(rows), 2)
