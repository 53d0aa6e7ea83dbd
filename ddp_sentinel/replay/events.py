"""What a traced replay finds: the tensors that hold NaN or inf, and where their ops ran."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ddp_sentinel.compat.frames import Site
from ddp_sentinel.recording.graph import Value


@dataclass(eq=False)
class Place:
    op: str
    site: Site | None
    module: str | None
    order: int
    in_backward: bool = False
    forward: "Place | None" = None
    """For an op of backward: the forward op that it differentiates."""
    event: "Event | None" = None
    arguments: Any = None
    """Kept for a forward op whose derivative has a pole."""
    weights: frozenset[Any] = frozenset()
    """The labels of the parameters that its operands were computed from, with no data."""


@dataclass(eq=False)
class Event:
    """A tensor that holds NaN or inf."""

    source: str
    """`op`, or a `hidden` kernel; from before the replay, `input` or `outside`; `received` from another rank;
    `unset` memory; or the `padding` of a kernel's side result, which nothing reads."""
    place: Place | None = None
    parents: "list[Event]" = field(default_factory=list)
    on_purpose: bool = False
    """An inf that the user wrote, such as a mask."""
    field: Value | None = None
    dtype: torch.dtype | None = None
    all_bad: bool = False
    of_data: bool = False
    """Its op's operands were computed from the batch alone."""
    operands: str | None = None
    hazard: str | None = None
    """What was wrong with the operands: one of the words in `operands.py`."""
    label: Any = None
    """For `outside`: the tensor's name, or the address of its memory."""
    call: tuple[Any, Any, Any] | None = None
    """At a birth: the op and its arguments."""

    @property
    def key(self) -> Any:
        """The same for the same birth in another replay."""
        if (place := self.place) is None:
            return self.field or (self.source, self.label)
        return place.op, place.site or (place.forward and place.forward.site), place.module, place.in_backward
