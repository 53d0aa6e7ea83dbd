"""Finds the guilty samples by replaying with the others replaced."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ddp_sentinel.diagnosis import tokens
from ddp_sentinel.diagnosis.fields import Row
from ddp_sentinel.diagnosis.locate import Subject, Trace
from ddp_sentinel.diagnosis.samples import Donors, OtherBatch
from ddp_sentinel.diagnosis.variants import Variant
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.incident import Sample
from ddp_sentinel.replay.events import Event
from ddp_sentinel.replay.program import Program
from ddp_sentinel.replay.replayer import Replayer, Result, Symptom

MAX_SAMPLE_REPLAYS = 96
_ROWS_CHECKED_ONE_BY_ONE = 8

Item = TypeVar("Item")


class _Enough(Exception):
    """The search cannot go on."""


def find_guilty(items: Sequence[Item], spoils: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    """Yield each smallest group that spoils the step, until the rest is clean.

    Precondition: the step fails with all of `items`, and passes with none. Each guilty item takes about log2(n) calls.
    """
    remaining = list(items)
    while True:
        group: list[Item] = []
        pool = remaining
        while not group or (pool and not spoils(group)):
            low, high = 1, len(pool)  # the shortest start of the pool that spoils it ends in a guilty item
            while low < high:
                middle = (low + high) // 2
                low, high = (low, middle) if spoils(group + pool[:middle]) else (middle + 1, high)
            group.append(pool[low - 1])
            pool = pool[: low - 1]
        yield group[::-1]
        remaining = [item for item in remaining if item not in group]
        if not remaining or not spoils(remaining):
            return


class SampleSearch:
    def __init__(self, replayer: Replayer, subject: Subject, symptom: Symptom, *, compiled: bool) -> None:
        self._replayer, self._subject, self._symptom, self._compiled = replayer, subject, symptom, compiled
        self._rows = subject.rows
        self.cured = False
        """The step is clean without the samples that were found."""
        self.all_replaced = False
        """The fault repeated with every field of every sample replaced."""
        self.trouble: str | None = None
        """What kept that from being tried."""

    def in_batch(self, healthy: Program | None, birth: Event | None = None) -> list[Sample]:
        """The samples without which the step is clean. `birth` tells at which of their tokens it is not."""
        groups = self._guilty_groups(self._rows.other_batch(healthy))
        return self._rows.samples(groups, born=tokens.bad_at_birth(birth)) if groups else []

    def _guilty_groups(self, other: OtherBatch | None) -> list[list[Row]]:
        rows, failed = self._rows, list[Donors]()
        problem = rows.obstacle()
        for donors in rows.donors(other) if problem is None else ():
            result = self._keeping([], donors)
            if result.error:
                problem = result.error
            elif self._symptom.shows_in(result):
                failed.append(donors)
            else:
                return self.among(rows.all, donors)
        # A sample that is repeated may be the guilty one, so it takes two sets with none in common.
        repeats = any(rows.share_no_sample(a, b) for a in failed for b in failed)
        if not any(donors.tensors for donors in failed) and other:
            result = self._run(functools.partial(rows.exchange_for, other))
            if not result.error and self._symptom.shows_in(result):
                repeats = True
            elif not result.error and (repeats or (rows.are_one_sample() and not problem)):
                self.cured = True
                return [[row] for row in rows.all]
            problem = problem or result.error
        self.all_replaced = repeats and rows.replaces_everything()
        if not repeats:
            self.trouble = "no other samples could be tried in the place of its own" + (
                f": {problem}" if problem else ""
            )
        elif not self.all_replaced:
            self.trouble = "the step has data that could not be traced to a sample, and so was not replaced"
        return []

    def among_bad_values(self, trace: Trace, birth: Event, usual_fields: frozenset[str]) -> list[Sample]:
        """Several samples may hold bad values, and the loss may mask some of them."""
        rows = self._rows
        harmful = {birth.field for birth in trace.births}
        fields = [field for field in rows.fields if field.value in harmful]
        bad = list(rows.holding_bad_values(fields))
        may_be_masked = len(bad) <= _ROWS_CHECKED_ONE_BY_ONE or any(f.name in usual_fields for f in fields)
        groups = [[row] for row in bad]
        if rows.is_packed():  # The collate function may have made the bad values, too.
            if len(bad) != 1 and may_be_masked and any(field.is_damaged() for field in fields):
                groups = self._guilty_groups(None) or groups
        elif len(bad) > 1 and may_be_masked and len(trace.births) == len(fields):
            groups = self.among(bad, rows.healed()) or groups
        elif len(trace.births) > len(fields):
            groups = [[row] for f in fields if f.value is birth.field for row in f.bad_rows()]
        return rows.samples(groups, fields)

    def among(self, suspects: list[Row], donors: Donors) -> list[list[Row]]:
        """The groups of `suspects` that spoil the step, given that `donors` alone do not."""
        known: dict[frozenset[Row], bool] = {frozenset(suspects): True}

        def spoils(kept: list[Row]) -> bool:
            if (key := frozenset(kept)) not in known:
                if len(known) > MAX_SAMPLE_REPLAYS:
                    raise _Enough(f"{MAX_SAMPLE_REPLAYS} replays were not enough")
                if (result := self._keeping(kept, donors)).error:
                    raise _Enough(result.error)
                known[key] = self._symptom.shows_in(result)
            return known[key]

        groups: list[list[Row]] = []
        try:
            groups.extend(find_guilty(suspects, spoils))
            self.cured = True
        except _Enough as enough:
            self.trouble = f"the search for samples ended early: {enough}"
        return groups

    def _keeping(self, kept: list[Row], donors: Donors) -> Result:
        return self._run(functools.partial(self._rows.keeping, kept, donors))

    def _run(self, build: Callable[[Variant], None]) -> Result:
        variant = Variant(self._subject.program, compiled=self._compiled)
        try:
            build(variant)
        except CannotReplay as error:
            return Result(error=str(error))
        return self._replayer.run(variant.trial())
