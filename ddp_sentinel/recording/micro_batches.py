"""What is remembered of each backward until the ranks have checked it."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.graph import Batch, Value
from ddp_sentinel.recording.identity import Identity, identify


@dataclass
class BackwardRoots:
    """One call of `backward`, as every model in it sees it."""

    loss: Tensor | None = None
    """Unscaled and detached. None if backward started from tensors that are no scalars."""
    root: Tensor | None = None
    """The first scalar that was given to `backward`, detached; a faithful replay computes it again."""
    scale: Tensor | None = None
    values: list[Value | None] = field(default_factory=list)
    """The roots in the recording."""
    seeds: list[Tensor | None] = field(default_factory=list)
    """The gradients that backward started from."""
    seed_values: list[Value | None] = field(default_factory=list)

    def is_from_model(self) -> bool:
        return any(value is not None and value.from_model for value in self.values)


@dataclass
class MicroBatch:
    index: int
    backward: BackwardRoots
    data: list[ForwardData]
    weight_versions: tuple[list[Tensor], list[int]] | None = None
    """From a backward that does not reduce until the next forward."""
    written_after: frozenset[int] = frozenset()
    """The ids of the weights that the loop wrote to in that time."""

    def batches(self) -> tuple[Batch, ...]:
        """The batches that its loss was computed from, where that is established."""
        lineage = [batch for value in self.backward.values if value is not None for batch in value.batches]
        return tuple(dict.fromkeys(lineage or [batch for data in self.data[-1:] for batch in data.batches]))

    def identity(self) -> Identity:
        return identify(self.batches(), self.data[-1] if self.data else ForwardData())

    def has_bad_loss(self) -> bool:
        """Syncs with the device."""
        return self.backward.loss is not None and not math.isfinite(self.backward.loss.item())
