"""Which of a step's tensors make up its batch, and where each keeps its samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.norms import is_finite
from ddp_sentinel.compat.trees import children, fields_of, leaves_of
from ddp_sentinel.diagnosis import loop_tensors
from ddp_sentinel.provenance.rows import is_per_sample, records_in, row_axis
from ddp_sentinel.recording.graph import Value
from ddp_sentinel.recording.identity import Identity, Part
from ddp_sentinel.replay.program import Program

Row = tuple[int, int]
"""The number of a part of the micro-batch, and a sample's place in it."""


@dataclass
class Field:
    """A tensor of the batch. Its rows lie along `axis`, or all of it belongs to `row`; or neither is known."""

    value: Value
    tensor: Tensor
    name: str
    part: int
    axis: int | None
    row: int | None
    convention: float | None = None
    """The inf that it holds on purpose."""
    order: list[int] | None = None
    """Whose each row is, if the loop has shuffled them."""

    def damage(self) -> Tensor:
        bad = ~self.tensor.isfinite()
        return bad if self.convention is None else bad & (self.tensor != self.convention)

    def is_damaged(self) -> bool:
        return not is_finite(self.tensor) and (self.convention is None or bool(self.damage().any()))

    def bad_rows(self) -> list[Row]:
        if not self.is_damaged():
            return []
        return self.rows_with(self.damage()) if self.axis is not None else self._own_row()

    def _own_row(self) -> list[Row]:
        return [] if self.row is None else [(self.part, self.row)]

    def rows_with(self, marks: Tensor) -> list[Row]:
        if self.axis is None:
            return self._own_row() if marks.any() else []
        rows = marks.movedim(self.axis, 0).reshape(marks.size(self.axis), -1).any(1).nonzero().flatten().tolist()
        return [(self.part, self.order[row] if self.order else row) for row in rows]

    def is_mask(self) -> bool:
        """Whether every inf in it is how the data is made."""
        return self.convention is not None and not self.is_damaged()

    def has_rows(self) -> bool:
        return self.axis is not None or self.row is not None


class FieldFinder:
    def __init__(self, program: Program, identity: Identity) -> None:
        self._program, self._identity, self._parts = program, identity, identity.parts
        self.misses_some = False
        """A tensor with a row for each sample may stem from the batch, and is no field."""
        self.order: Sequence[int | None] | None = None
        """Which of the first part's records each row is, if the loop made all of the tensors."""

    def delivered(self) -> Iterator[Field]:
        """The loaders' own tensors."""
        for number, part in enumerate(self._parts):
            size = part.size or 0
            owners = {} if part.records else _owners(part.tree, size)
            names = {id(tensor): name for name, tensor in fields_of(part.tree)}
            for value in self._program.outside:
                if next((p for p in self._parts if p.batch in value.batches), None) is part:
                    yield self.field(value, number, names.get(id(value.held), "batch"), owners.get(id(value.held)))

    def field(self, value: Value, number: int, name: str = "batch", row: int | None = None) -> Field:
        tensor, part = value.held, self._parts[number]
        assert tensor is not None
        row = 0 if part.size == 1 else row
        has_axis = row is None and part.size and tensor.layout is torch.strided and part.has_rows_in_order
        axis = row_axis(tensor, part.size) if has_axis and part.size else None
        return Field(value, tensor.detach(), name, number, axis, row, part.convention_of(name, tensor))

    def made_by_the_loop(self, delivered: list[Field]) -> list[Field]:
        """A model's inputs that no loader's tensor leads to, and what has a row for each of their rows."""
        part, size = self._parts[0], self._parts[0].size or 0
        inputs = {id(tensor) for tensor in self._identity.inputs}
        is_loaders = part.batch is not None and part.tree is not None and not part.records and size > 1
        if delivered and not (is_loaders and _has_unused(part, delivered)):
            return [self.field(value, 0) for value in self._strangers() if id(value.held) in inputs]
        shuffles = loop_tensors.shuffles(self._program, size) if is_loaders else {}
        if is_loaders:
            loop_tensors.lift_literals(self._program, size)
        others = loop_tensors.tables(self._program) if part.is_picked else shuffles
        names = {id(tensor): name for name, tensor in fields_of(part.tree)}
        made = [
            self.field(value, 0, names.get(id(tensor), "batch"))
            for value in self._strangers()
            if (tensor := value.held) is not None and value not in others
            if id(tensor) in inputs or (tensor.shape[:1] == (size,) and not tensor.requires_grad)
        ]
        if not is_loaders:
            return made
        records = records_in(part.tree, size)
        if delivered:
            return [
                field for field in made if id(field.value.held) in inputs or self._is_from(records, field, delivered)
            ]
        self._place_rows(records, made, inputs, list(shuffles.values()))
        return made

    def _strangers(self) -> list[Value]:
        return [v for v in self._program.outside if not any(part.batch in v.batches for part in self._parts)]

    def _is_from(self, records: Sequence[Any], field: Field, delivered: list[Field]) -> bool:
        """The loop makes tensors of its own too, such as noise. Data has the records' values, or is tokens."""
        if field.value.batches:
            return False
        found = loop_tensors.matched(records, field.tensor) if all(f.row is None for f in delivered) else None
        in_order = found is not None and all(row in places for row, places in enumerate(found.candidates))
        is_tokens = field.tensor.dim() == 2 and not field.tensor.is_floating_point()
        has_text = any(isinstance(leaf, str) for _, leaf in leaves_of(records[0]))
        is_data = in_order or (found is None and is_tokens and has_text)
        self.misses_some |= not is_data
        return is_data

    def _place_rows(self, records: Sequence[Any], made: list[Field], inputs: set[int], orders: list[list[int]]) -> None:
        """The recording begins at the model's inputs. They line up with the targets, so they were shuffled alike."""
        evidence = []
        for field in made:
            if orders and id(field.value.held) in inputs:
                field.order = orders[-1]
            if field.axis == 0 and (found := loop_tensors.matched(records, field.tensor)):
                rows = sorted(range(len(records)), key=(field.order or range(len(records))).__getitem__)
                evidence.append((not found.strong, [found.candidates[row] for row in rows]))
        evidence.sort(key=lambda item: item[0])
        self.order = loop_tensors.order_of_rows([candidates for _, candidates in evidence], len(records))


def _has_unused(part: Part, delivered: list[Field]) -> bool:
    """Whether the batch holds more than the tensors that were followed."""
    used = {field.name for field in delivered}
    return any((path or "batch") not in used for path, _ in leaves_of(part.tree))


def _owners(node: Any, size: int, depth: int = 0) -> dict[int, int]:
    """In a batch that is a list of samples: the row of each tensor, by its id."""
    if depth > 3 or isinstance(node, Tensor) or node is None:
        return {}
    if is_per_sample(node, size, top=not depth):
        return {id(tensor): row for row, item in enumerate(node) for _, tensor in fields_of(item)}
    return {key: row for _, child in children(node) for key, row in _owners(child, size, depth + 1).items()}
