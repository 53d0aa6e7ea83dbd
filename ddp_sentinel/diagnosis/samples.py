"""The samples of a micro-batch, and consistent batches in which some of them are replaced."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddp_sentinel.diagnosis import loop_tensors, tokens
from ddp_sentinel.diagnosis.fields import Field, FieldFinder, Row
from ddp_sentinel.diagnosis.recollation import Recollation
from ddp_sentinel.diagnosis.variants import Variant
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.incident import Sample
from ddp_sentinel.provenance.rows import bad_rows
from ddp_sentinel.recording.identity import Identity
from ddp_sentinel.replay.program import Program

_NO_ROWS = "its batch has no row for each sample"
_MAX_RECORDS_SOUGHT = 4


class Donors(NamedTuple):
    """What takes the place of the samples that a trial leaves out."""

    places: tuple[int, ...] = ()
    """Those of the batch's own samples that are repeated."""
    tensors: Sequence[Tensor] = ()
    """Or else one for each field, of the field's shape."""


class OtherBatch(NamedTuple):
    tensors: list[Tensor]
    """One for each field."""
    numbers: dict[str, Any]
    """What goes with them by name, such as the length of the longest document."""


class Rows:
    def __init__(self, program: Program, identity: Identity) -> None:
        self._program, self._parts, self._others = program, identity.parts, identity.others
        self._recollations: dict[int, Recollation | str] = {}
        finder = FieldFinder(program, identity)
        self.fields = list(finder.delivered())
        self.fields += finder.made_by_the_loop(self.fields)
        if self._parts[0].records and not any(field.value.batches for field in self.fields):
            self._add_hidden_fields(finder)
        self.fields.sort(key=lambda field: program.outside.index(field.value))
        self._order, self._misses_some = finder.order, finder.misses_some
        self._readers = loop_tensors.made_beforehand(program) if self._parts[0].is_picked else {}
        self._misses_some |= bool(self._readers)
        program.fields = [field.value for field in self.fields]
        used = sorted({field.part for field in self.fields})
        self.all: list[Row] = [(part, row) for part in used for row in range(self._parts[part].size or 0)]

    def _add_hidden_fields(self, finder: FieldFinder) -> None:
        """A batch of the user's own class hides its tensors, so they are known by what collating gives again."""
        with contextlib.suppress(CannotReplay):
            sources = self._collate_again(0).sources
            known = {field.value for field in self.fields}
            self.fields += [finder.field(value, 0) for value in sources if value not in known]

    def _collate_again(self, number: int) -> Recollation:
        values = [value for value in self._program.outside if not isinstance(value.held, nn.Parameter)]
        others = {field.value for field in self.fields if field.part != number}
        part = self._parts[number]
        return Recollation(part.info, part.size or 0, [value for value in values if value not in others])

    def _recollation(self, number: int) -> Recollation | str:
        """Or why this part's samples cannot be collated again."""
        if number not in self._recollations:
            found: Recollation | str = "its samples were not kept"
            if self._parts[number].records:
                try:
                    found = self._collate_again(number)
                    if any(field.value not in found.sources for field in self.fields if field.part == number):
                        found = "collating its samples again gives another batch"
                except CannotReplay as error:
                    found = str(error)
            self._recollations[number] = found
        return self._recollations[number]

    def _swapped(self) -> list[Field]:
        """The fields whose rows a trial exchanges."""
        return [field for field in self.fields if isinstance(self._recollation(field.part), str)]

    def obstacle(self) -> str | None:
        """Why no consistent batch can be built with only some of the samples."""
        swapped = self._swapped()
        lengths = {1} | {length for field in swapped if field.has_rows() for length in field.tensor.shape}
        packed = {at for at, part in enumerate(self._parts) if part.size == 1 and len(part.samples()) > 1}
        for field in swapped:
            # What all rows share, such as positions or a causal mask, has only lengths that they have too.
            is_shared = len(lengths) > 1 and set(field.tensor.shape) <= lengths
            if field.part in packed or not (field.has_rows() or is_shared):
                return f"{_NO_ROWS}, and {self._recollation(field.part)}"
        return None if self.all else "no batch is known to feed the step"

    def replaces_everything(self) -> bool:
        """Whether a trial that keeps no sample is left with nothing of them."""
        swapped, known = self._swapped(), {field.part for field in self.fields}
        if self._misses_some or len(known) < len(self._parts):
            return False
        return all(field.has_rows() or field.tensor.numel() > 1 for field in swapped)

    def is_packed(self) -> bool:
        return any(self._parts[field.part].records for field in self.fields)

    def keeping(self, kept: Sequence[Row], donors: Donors, variant: Variant) -> None:
        """Put into `variant` the batch in which every other sample is a donor."""
        for number in sorted({field.part for field in self.fields}):
            own = {row for part, row in kept if part == number}
            recollation, good = self._recollation(number), donors.places
            if not isinstance(recollation, str):
                recollation.add(self._filled(number, own, good), variant)
                continue
            for at, field in enumerate(self.fields):
                if field.part == number and field.has_rows():
                    donor = donors.tensors[at] if donors.tensors else self._repeated(field, good)
                    variant.put(field.value, _mixed(field, own, donor))
            if self._readers and good:
                variant.repeat_rows(self._readers, self._filled(number, own, good))

    def _filled(self, number: int, kept: set[int], good: tuple[int, ...]) -> list[int]:
        """For each place of a part, the sample that a trial puts there."""
        return [at if at in kept or at in good else good[at % len(good)] for at in range(self._parts[number].size or 0)]

    def healed(self) -> Donors:
        """Donors that differ from the batch only where it holds NaN or inf."""
        return Donors(tensors=[heal(field.tensor) for field in self.fields])

    def donors(self, other: OtherBatch | None) -> Iterator[Donors]:
        """Sets of samples that may be good: the other batch's, then parts of this batch repeated."""
        theirs = other.tensors if other else []
        same_shapes = theirs and all(t.shape == f.tensor.shape for t, f in zip(theirs, self.fields, strict=True))
        if same_shapes and len(self._swapped()) == len(self.fields):
            yield Donors(tensors=theirs)
        pool = self._ordinary_places()
        half = len(pool) // 2
        choices = [pool[:half], pool[half:], *(pool[at:][:1] for at in (0, -1, half, 1))]
        yield from (Donors(good) for good in dict.fromkeys(choices) if good and len(self.all) > 1)

    def _ordinary_places(self) -> tuple[int, ...]:
        """Where a field holds inf on purpose, donors hold it too. Else every padded sample would look guilty."""
        places = set(range(min((self._parts[part].size or 0 for part, _ in self.all), default=0)))
        for field in self.fields:
            part = self._parts[field.part]
            if field.convention is None:
                continue
            if part.records:
                holders = {place for place, record in enumerate(part.records) if bad_rows(record, 1)}
            else:
                alike = [other for other in self.fields if other.convention == field.convention]
                holders = {row for other in alike for _, row in other.rows_with(other.tensor.eq(field.convention))}
            places = places & holders or places
        return tuple(sorted(places, key=lambda place: (self._groups.get(place, place), place)))

    @functools.cached_property
    def _groups(self) -> dict[int, int]:
        """For each row of a known sample, the first row of that sample: a prompt has several completions."""
        part, firsts = self._parts[0], dict[int, int]()
        indices = (
            [sample.index for sample in part.samples(range(part.size or 0))]
            if len(self._parts) == 1 and not part.records
            else []
        )
        return {row: firsts.setdefault(index, row) for row, index in enumerate(indices) if index is not None}

    def are_one_sample(self) -> bool:
        return len({(part, self._groups.get(row, row)) for part, row in self.all}) == 1

    def share_no_sample(self, first: Donors, second: Donors) -> bool:
        ours, theirs = ({self._groups.get(place, place) for place in donors.places} for donors in (first, second))
        return bool(first.tensors) or ours.isdisjoint(theirs)

    def other_batch(self, healthy: Program | None) -> OtherBatch | None:
        """A healthy rank's. Without one, a batch of one sample is held against another of its loader."""
        if healthy is not None:
            tensors = [tensor for value in healthy.fields if (tensor := value.held) is not None]
            return self._if_alike(tensors, _numbers_given(healthy))
        own = self._parts[0].batch
        if own is None or len(self._parts) > 1 or not self.are_one_sample():
            return None
        places = {id(tensor): at for at, tensor in enumerate(own.tensors)}
        if any(id(field.value.held) not in places for field in self.fields):
            return None
        for other in self._others:
            if other is not own and other.info.loader == own.info.loader and len(other.tensors) == len(own.tensors):
                tensors = [other.tensors[places[id(field.value.held)]] for field in self.fields]
                if not all(map(torch.equal, tensors, (field.tensor for field in self.fields))):
                    return self._if_alike(tensors, other.info.batch if isinstance(other.info.batch, dict) else {})
        return None

    def _if_alike(self, theirs: list[Tensor], numbers: dict[str, Any]) -> OtherBatch | None:
        """It must be of the same kind, and keep the same conventions."""
        if self._readers or [(t.dim(), t.dtype) for t in theirs] != [
            (f.tensor.dim(), f.tensor.dtype) for f in self.fields
        ]:
            return None
        pairs = list(zip(theirs, self.fields, strict=True))
        if any(f.convention is not None and f.tensor.isinf().any() and not t.isinf().any() for t, f in pairs):
            return None
        return (
            OtherBatch([tensor.detach().to(field.tensor.device) for tensor, field in pairs], numbers) if pairs else None
        )

    def exchange_for(self, other: OtherBatch, variant: Variant) -> None:
        """Put a whole batch of other shapes into `variant`."""
        names = {name for part in self._parts if isinstance(part.tree, dict) for name in part.tree}
        for name, number in _numbers_given(self._program).items():
            if name in names:
                if not type(number) is type(other.numbers.get(name)) is int:
                    raise CannotReplay("the model is given numbers that belong to this batch")
                variant.note_number(name, number, other.numbers[name])
        for field, tensor in zip(self.fields, other.tensors, strict=True):
            variant.replace(field.value, tensor)

    def _repeated(self, field: Field, good: tuple[int, ...]) -> Tensor:
        if field.axis is not None:
            order = field.order or range(field.tensor.size(field.axis))
            index = [order.index(place if place in good else good[place % len(good)]) for place in order]
            return field.tensor.index_select(field.axis, torch.tensor(index, device=field.tensor.device))
        if field.row is None or field.row in good:
            return field.tensor
        # A ragged batch: the same field of another sample, cut or repeated to this one's shape.
        own = [other for other in self.fields if (other.part, other.row) == (field.part, field.row)]
        theirs = [
            other for other in self.fields if (other.part, other.row) == (field.part, good[field.row % len(good)])
        ]
        donor = (
            theirs[[other is field for other in own].index(True)].tensor if len(own) == len(theirs) else field.tensor
        )
        if donor.dim() != field.tensor.dim() or donor.dtype != field.tensor.dtype or not donor.numel():
            self._misses_some |= bool(field.tensor.numel())
            return field.tensor
        self._misses_some |= donor is field.tensor
        for axis, length in enumerate(field.tensor.shape):
            donor = donor.index_select(axis, torch.arange(length, device=donor.device) % donor.size(axis))
        return donor

    def holding_bad_values(self, fields: Sequence[Field]) -> dict[Row, list[str]]:
        """The samples that are damaged in one of these fields, with the names of what is."""
        found: dict[Row, list[str]] = {}
        for field in fields:
            if self._parts[field.part].records:
                damage = self._parts[field.part].damaged_records() if field.is_damaged() else {}
                found |= {(field.part, place): names for place, names in damage.items()}
            else:
                for row in field.bad_rows():
                    found[row] = list(dict.fromkeys([*found.get(row, ()), field.name]))
        return dict(sorted(found.items()))

    def samples(
        self, groups: Sequence[Sequence[Row]], fields: Sequence[Field] = (), born: Tensor | None = None
    ) -> list[Sample]:
        """Name the samples. `fields` are those whose bad values count; `born` marks those of the origin op."""
        together = {row for group in groups if len(group) > 1 for row in group}
        bad, found = self.holding_bad_values(fields), list[Sample]()
        dense = [field for field in fields if field.tensor.layout is torch.strided and not field.tensor.is_nested]
        marks = [field.damage() for field in dense if field.is_damaged()] if born is None else [born]
        for number, part in enumerate(self._parts):
            rows = sorted(row for group in groups for at, row in group if at == number)
            own = [field for field in self.fields if field.part == number]
            for row, sample in zip(rows, self._named(number, rows), strict=False):
                sample.together, sample.fields = (number, row) in together, bad.get((number, row), [])
                if marks and len(self._parts) == 1 and not any(field.order for field in own):
                    tensors = [field.tensor for field in own]
                    span = tokens.in_pack(row, tensors, part.records) if part.records else None
                    span = span or tokens.in_rows(sample.row, part.info.size() or part.size or 0, tensors)
                    sample.token_positions = tokens.positions(span, marks) if span else []
                if len(found) < _MAX_RECORDS_SOUGHT:
                    part.info.find_record(sample)
                found.append(sample)
        return found

    def _named(self, number: int, rows: list[int]) -> list[Sample]:
        part = self._parts[number]
        if number or self._order is None:
            return part.samples(rows) if rows else []
        return [Sample(row=row) if (at := self._order[row]) is None else part.samples([at])[0] for row in rows]


def _numbers_given(program: Program) -> dict[str, Any]:
    given = (item for call in program.calls for item in (call.kwargs or {}).items())
    return {name: argument for name, argument in given if type(argument) in (int, list)}


def _mixed(field: Field, kept: set[int], donor: Tensor) -> Tensor:
    if field.axis is None:
        return field.tensor if field.row in kept else donor
    order = field.order or range(field.tensor.size(field.axis))
    rows = [row for row, place in enumerate(order) if place in kept]
    index = torch.tensor(rows, dtype=torch.long, device=field.tensor.device)
    return (
        field.tensor.clone().copy_(donor).index_copy_(field.axis, index, field.tensor.index_select(field.axis, index))
    )


def heal(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 1.0, -1.0) if tensor.is_floating_point() else tensor
