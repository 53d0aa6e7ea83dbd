"""The first half of a diagnosis on a suspected rank: repeat the fault, and find where it was born."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ddp_sentinel.diagnosis import origin
from ddp_sentinel.diagnosis.samples import Rows, heal
from ddp_sentinel.recording.micro_batches import MicroBatch
from ddp_sentinel.replay.events import Event
from ddp_sentinel.replay.program import Program
from ddp_sentinel.replay.replayer import Replayer, Result, Symptom, Trial
from ddp_sentinel.replay.tracer import Tracer
from ddp_sentinel.replay.weights import ORDINARY

_MAX_HEALING_TRIALS = 8


@dataclass
class Subject:
    """A micro-batch that can be replayed."""

    micro: MicroBatch
    program: Program = field(init=False)
    rows: Rows = field(init=False)

    def __post_init__(self) -> None:
        self.program = Program(self.micro.backward)
        self.rows = Rows(self.program, self.micro.identity())


@dataclass
class Trace:
    tracer: Tracer
    result: Result
    births: dict[Event, list[Event]]
    """Each with its chain."""


class Locator:
    def __init__(self, replayer: Replayer, modules: Mapping[int, str], usual_fields: frozenset[str]) -> None:
        self._replayer, self._modules, self._usual_fields = replayer, modules, usual_fields

    def trace(
        self, subject: Subject, symptom: Symptom, healed: frozenset[Any] = frozenset(), *, optional: bool = False
    ) -> Trace:
        fields = subject.rows.fields
        masks = [field.value for field in fields if field.name in self._usual_fields or field.is_mask()]
        tracer = Tracer(self._modules, subject.program.fields, masks, healed, symptom.bad_loss)
        replacements = {field.value: heal(field.tensor) for field in fields if field.value in healed}
        result = self._replayer.run(Trial(subject.program, replacements, tracer, optional=optional or bool(healed)))
        return Trace(tracer, result, origin.births(tracer.spoiled) if tracer.spoiled else {})

    def is_victim(self, subject: Subject, trace: Trace) -> bool:
        """Its bad values came from another rank, apart from those that every batch has."""
        usual = {field.value for field in subject.rows.fields if field.name in self._usual_fields}
        own = [birth for birth in trace.births if birth.source != "received" and birth.field not in usual]
        return not own and any(birth.source == "received" for birth in trace.births)

    def culprit_among(self, subject: Subject, symptom: Symptom, trace: Trace) -> tuple[Event, Trace] | None:
        """The birth that spoils the step by itself. Others may be masked further on, and are innocent."""
        suspects = [birth for birth in trace.births if birth.source != "received"]
        if suspects and any(link.source == "hidden" and link.parents for c in trace.births.values() for link in c):
            # Nothing shows what a hidden kernel read. If the step stays bad without these births, it made its own.
            without = self.trace(subject, symptom, frozenset(birth.key for birth in suspects))
            if own := [birth for birth in without.births if birth.source == "hidden"]:
                return own[0], without
        if len(suspects) <= 1:
            return (suspects[0], trace) if suspects else None
        keys, trials = {birth.key for birth in suspects}, 0
        for birth in suspects:
            while trials < _MAX_HEALING_TRIALS:
                trials += 1
                alone = self.trace(subject, symptom, frozenset(keys - {birth.key}))
                if alone.result.error:
                    return None
                found = {other.key: other for other in alone.births}
                if birth.key not in found:
                    break
                if found.keys() <= keys:
                    return found[birth.key], alone
                keys |= found.keys()  # healing has uncovered more
        return None if trials >= _MAX_HEALING_TRIALS else (suspects[0], trace)

    def bad_operand(self, subject: Subject, symptom: Symptom, birth: Event) -> Any:
        """The label of the one parameter that the origin took as it is, and with other values in which all is well."""
        labels = (birth.place.forward or birth.place).weights if birth.place else frozenset()
        cures = []
        for label in sorted(labels, key=str):
            result = self.trace(subject, symptom, frozenset([(ORDINARY, label)])).result
            cures += [] if result.error or symptom.shows_in(result) else [label]
        return cures[0] if len(cures) == 1 else None
