"""A diagnosis by experiment. Every rank runs `Experiments.run`, and its votes keep them in step."""

import contextlib
import dataclasses
import math
from typing import Any

from ddp_sentinel.compat.modules import plain_name
from ddp_sentinel.core import blame, policy
from ddp_sentinel.core.stats import HALF_MAX, NORM_LIMIT
from ddp_sentinel.core.verdict import Evidence, Verdict, judge
from ddp_sentinel.diagnosis import advice, kernels, origin, weights
from ddp_sentinel.diagnosis.capsule_saver import CapsuleSaver
from ddp_sentinel.diagnosis.case import Case, Conclusion, FullDiagnosis
from ddp_sentinel.diagnosis.locate import Locator, Subject, Trace
from ddp_sentinel.diagnosis.machine import MachineTrials
from ddp_sentinel.diagnosis.search import SampleSearch
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.recording.micro_batches import MicroBatch
from ddp_sentinel.replay import hooks
from ddp_sentinel.replay.events import Event
from ddp_sentinel.replay.lockstep import Lockstep
from ddp_sentinel.replay.program import PARTLY_RECORDED, Program
from ddp_sentinel.replay.replayer import Observer, Replayer, Symptom, Trial

FULL_DIAGNOSES_OF_ONE_ORIGIN = 3
_FAR = 2
"""Just over a limit, any few samples would do to bring a step under it."""
_ROUNDING = 0.98
"""The scan and the replay round differently."""


class Experiments:
    def __init__(self, case: Case, conclusion: Conclusion, replayer: Replayer, lockstep: Lockstep) -> None:
        self._case, self._conclusion, self._replayer, self._lockstep = case, conclusion, replayer, lockstep
        self._culprit, self._context, self._finding = conclusion.culprit, case.context, case.finding.name
        self._machine = MachineTrials(case, replayer, lockstep)
        self._usual_fields = blame.usual_bad_fields(case.reports, case.suspects)
        self._in_reduction = blame.born_in_reduction(case.finding.name, case.reports)
        modules = {id(m): plain_name(name) for p in self._context.probes for name, m in p.module.named_modules()}
        self._locator = Locator(replayer, modules, self._usual_fields)
        self._subject: Subject | None = None
        self._subjects: list[Subject] = []
        self._symptom = Symptom(bad_loss=False)
        self._trace: Trace | None = None
        self._birth: Event | None = None
        self._unreplayed: str | None = None
        self._evidence = Evidence(divergence=case.context.divergence, unrest=case.context.unrest)

    def run(self) -> None:
        vote, serve, machine, conclusion = self._lockstep.vote, self._replayer.serve, self._machine, self._conclusion
        vote("start")
        self._repeat()
        serve()
        if vote("compiled", bool(self._subject and self._subject.program.compiled))[0]:
            self._repeat_as_compiled()
            serve()
        if conclusion.guilty and not conclusion.reproduced:
            self._repeat_in_other_ways()
        serve()
        self._note(unfaithful=machine.unfaithful_reason(self._subjects, guilty=conclusion.guilty))
        is_open = conclusion.guilty and self._subject is not None and not self._is_settled_by_trace()
        serve()
        spreads = self._trace is not None and self._trace.tracer.sent_bad_values
        machine.fetch_healthy_step(self._subject, guilty=conclusion.guilty, wanted=is_open, spreads=spreads)
        donor = machine.donor(self._subject, wanted=is_open)
        self._test_the_machine(is_open=is_open)
        if is_open:
            self._test_the_step(donor)
        has_symptom = (
            conclusion.reproduced or self._finding != policy.BACKOFF
        ) and self._symptom.loss_limit == math.inf
        if conclusion.guilty and self._subject and has_symptom:
            saver = CapsuleSaver(self._case, conclusion)
            saver.save_step(self._replayer, self._subject, self._symptom, self._birth, self._lockstep.deadline)
        serve()

    def _note(self, **found: Any) -> None:
        self._evidence = dataclasses.replace(self._evidence, **found)

    def _judge(self) -> Verdict:
        self._culprit.verdict, self._culprit.reason = verdict = judge(self._evidence)
        if verdict.name in ("state", "divergence", "unreproducible", "device"):
            self._culprit.samples = []
        return verdict

    # Does it happen again, and where?

    def _repeat(self) -> None:
        micros, guilty = self._context.micro_batches, self._conclusion.guilty
        bad_losses = [micro for micro in micros if micro.has_bad_loss()]
        self._symptom = Symptom(bool(bad_losses) or self._case.alone, self._norm_limit(len(micros)))
        if guilty and self._finding == "spike" and self._context.options.spike_sigma:
            micros = self._set_up_for_small_spike()
            if not micros:
                return self._keep_company()
        for micro in (bad_losses[:1] or micros) if guilty else micros[-1:]:
            try:
                self._subject = Subject(micro)
            except CannotReplay as error:  # The oldest micro-batches of a long step are no longer held.
                self._unreplayed = str(error)
                if self._culprit.verdict == "unknown":
                    self._culprit.reason = self._unreplayed
                continue
            self._subjects.append(self._subject)
            self._replayer.filler = self._subject.program
            if not guilty:
                self._machine.compare_loss(self._subject, self._replayer.run(Trial(self._subject.program)))
                return
            if self._locate(self._subject):
                return

    def _keep_company(self) -> None:
        """This rank has no question, but the others may need it for the collectives inside their replays."""
        for micro in self._context.micro_batches[-1:]:
            with contextlib.suppress(CannotReplay):
                self._replayer.filler = Program(micro.backward)
        if self._replayer.filler is not None:
            self._replayer.run(Trial(self._replayer.filler, optional=True))

    def _set_up_for_small_spike(self) -> list[MicroBatch]:
        """Ordinary micro-batches come near its limit, so only one that passes it alone counts. Return those to try."""
        (own, agreed), micros = self._case.finding.stats, self._context.micro_batches
        if len(self._case.suspects) == len(self._case.reports) > 1:
            self._unreplayed = self._culprit.reason = (
                "every rank's step has spiked, so the data or the model has changed"
            )
            return []
        if 0 < agreed.spike_limit * max(len(micros), _FAR) <= agreed.unscaled(own.norm):
            self._symptom = Symptom(False, agreed.spike_limit * _ROUNDING)
            return micros
        scalars = [m for m in micros if m.backward.loss is not None and m.backward.root is not None]
        if 0 < agreed.loss_limit * _FAR <= own.loss and scalars:
            worst = max(scalars, key=lambda micro: float(micro.backward.loss))  # type: ignore[arg-type]
            scale = float(worst.backward.root) / float(worst.backward.loss)  # type: ignore[arg-type]
            self._symptom = Symptom(False, loss_limit=agreed.loss_limit * scale * (1 - 1e-6))
            return [worst]
        self._unreplayed = self._culprit.reason = "the spike is too near its limit to tell bad samples from hard ones"
        return []

    def _norm_limit(self, micro_batches: int) -> float:
        limit = {"spike": self._case.finding.stats.agreed.spike_limit, "overflow": NORM_LIMIT}.get(
            self._finding, math.inf
        )
        if self._in_reduction and self._finding != policy.BACKOFF:
            limit = HALF_MAX
        return limit / max(micro_batches, 1) * _ROUNDING

    def _locate(self, subject: Subject, *, optional: bool = False) -> bool:
        """Return whether the search over the micro-batches is over."""
        culprit, self._subject = self._culprit, subject
        trace = self._trace = self._locator.trace(subject, self._symptom, optional=optional)
        if not optional:
            self._machine.compare_loss(subject, trace.result)
        if trace.result.error:
            return False
        if not self._symptom.shows_in(trace.result):
            if not (self._context.probe.reduces_in_fp16() and trace.result.norm >= NORM_LIMIT):
                return False
            self._in_reduction, culprit.stage = True, "reduce"  # Only the scan had overflowed.
            self._symptom = Symptom(False, HALF_MAX)
        spoiled = trace.tracer.spoiled
        if (self._finding == policy.BUFFERS and spoiled and spoiled.on_purpose) or self._locator.is_victim(
            subject, trace
        ):
            self._conclusion.guilty = False
            return True
        self._conclusion.reproduced, culprit.micro_batch = True, subject.micro.index
        bad = [name for name, norm in trace.result.norms.items() if name and not math.isfinite(norm)]
        if len(self._case.suspects) > 1 and set(bad) & set(culprit.parameters):
            culprit.parameters = [name for name in culprit.parameters if name in bad]
        if found := self._locator.culprit_among(subject, self._symptom, trace):
            self._birth, alone = found
            culprit.stage = origin.stage_of(self._birth, alone.tracer)
            culprit.origin = origin.as_origin(self._birth, alone.tracer)
            culprit.chain = origin.as_chain(alone.births[self._birth], alone.tracer)
            self._conclusion.mend = advice.mend_for(self._birth)
        elif culprit.stage == "input":
            culprit.stage = None
        if culprit.stage != "input":
            culprit.samples = []
        return True

    def _repeat_as_compiled(self) -> None:
        conclusion = self._conclusion
        if self._subject is None or not self._subject.program.compiled:
            return
        unplaced = conclusion.guilty and not conclusion.reproduced and not self._symptom.bad_loss
        for subject in self._subjects if unplaced else [self._subject]:
            result = self._replayer.run(Trial(subject.program, compiled=True, optional=True))
            if result.error:
                self._machine.failure = f"the step could not be replayed as it was compiled: {result.error}"
                return
            self._machine.compare_loss(subject, result)
            if conclusion.guilty and not conclusion.reproduced and self._symptom.shows_in(result):
                self._found_untraced(subject)
                self._culprit.compiled_only = True
                return

    def _repeat_in_other_ways(self) -> None:
        """The first replay leaves out gradient hooks, zeroes blank memory, and syncs after every op."""
        if self._finding in (policy.BACKOFF, policy.BUFFERS) or self._in_reduction or self._context.divergence:
            return
        replayer, subjects = self._replayer, self._subjects
        replayer.with_hooks = self._has_hooks()
        if replayer.with_hooks and any(self._locate(subject, optional=True) for subject in subjects):
            return
        replayer.poisoned = not any(subject.program.fills_memory_unseen() for subject in subjects)
        if replayer.poisoned and any(self._locate(subject, optional=True) for subject in subjects):
            return
        replayer.poisoned = False
        for subject in subjects:
            result = replayer.run(Trial(subject.program, optional=True))
            if result.error:
                self._machine.failure = f"an untraced replay failed: {result.error}"
            elif self._symptom.shows_in(result):
                self._note(origin_unseen="only when it is not traced")
                return self._found_untraced(subject)

    def _has_hooks(self) -> bool:
        return hooks.are_present(self._context.probes, self._context.recording.recorder.tape)

    def _found_untraced(self, subject: Subject) -> None:
        self._subject, self._conclusion.reproduced = subject, True
        self._culprit.micro_batch, self._culprit.stage, self._culprit.samples = subject.micro.index, None, []

    # Why?

    def _is_settled_by_trace(self) -> bool:
        """Whether the verdict needs no further experiment on this step."""
        assert self._subject
        birth, conclusion = self._birth, self._conclusion
        fields = [field for field in self._subject.rows.fields if birth and field.value is birth.field]
        self._note(repeats=conclusion.reproduced, bad_input=any(field.is_damaged() for field in fields))
        if not conclusion.reproduced:
            conclusion.guilty = not self._is_only_a_written_inf()
            self._note(unfaithful=self._why_a_clean_replay_proves_nothing() or self._evidence.unfaithful)
            if self._evidence.unfaithful or self._evidence.divergence:
                self._judge()
            return True
        if birth is not None and birth.source == "outside":
            self._name_bad_state(birth)
        self._note(born_of_data=birth is not None and birth.of_data)
        if self._evidence.bad_input or judge(self._evidence).name in ("state", "divergence"):
            if self._judge().name == "data":
                self._check_bad_rows()
            return True
        earlier = self._earlier_diagnoses()[-FULL_DIAGNOSES_OF_ONE_ORIGIN:]
        # Each time other samples may be at fault, so those are always searched for.
        names = {diagnosis.verdict.name for diagnosis in earlier}
        if len(earlier) < FULL_DIAGNOSES_OF_ONE_ORIGIN or len(names) > 1 or names <= {"data", "device"}:
            return False
        if self._case.incident.action == "halted":
            return False
        step, (self._culprit.verdict, reason), conclusion.mend = earlier[-1]
        self._culprit.reason = f"{reason} (as found in step {step}, at the same origin)"
        return True

    def _earlier_diagnoses(self) -> list[FullDiagnosis]:
        return self._context.history.origins.setdefault((self._finding, self._birth and self._birth.key), [])

    def _why_a_clean_replay_proves_nothing(self) -> str | None:
        if self._finding == policy.BUFFERS:
            return "a forward that the loss does not depend on, or the loop itself, may have written the buffer"
        if self._unreplayed:
            return f"not every micro-batch could be replayed: {self._unreplayed}"
        if self._in_reduction:
            return "it does not run the reduction"
        if len(self._context.micro_batches) > 1 and self._context.in_half:
            return "the gradients may have overflowed only in their sum"
        return "it ran at a loss scale of 1" if self._finding == policy.BACKOFF else None

    def _is_only_a_written_inf(self) -> bool:
        """No op of the step makes it, so the user's code wrote it. Nobody writes one into BatchNorm's statistics."""
        slots = [slot for slot, _, _ in self._context.probe.buffers.saved() if slot.name in self._culprit.buffers]
        is_computed = any(slot.key.startswith("running_") or slot.owner[slot.key].isnan().any() for slot in slots)
        return self._finding == policy.BUFFERS and not is_computed

    def _name_bad_state(self, birth: Event) -> None:
        """A replay cannot write to the job, and none of its ops made this value. So the step found it there."""
        culprit = self._culprit
        if (name := weights.name_of(birth.label)) is None:
            self._note(origin_unseen="unrecorded code made the bad value, or the step left it in an attribute")
            return
        culprit.stage, culprit.parameters, culprit.origin = "state", [name], next(iter(culprit.chain), None)
        where = f", in {birth.operands}," if birth.operands else ""
        self._note(bad_state=f"{name} held non-finite values{where} before this step read it")

    def _check_bad_rows(self) -> None:
        assert self._subject and self._trace and self._birth
        found = self._search().among_bad_values(self._trace, self._birth, self._usual_fields)
        self._culprit.samples = found or self._culprit.samples
        for micro in self._context.micro_batches:
            if micro.index > self._subject.micro.index and micro.has_bad_loss():
                self._culprit.samples += micro.identity().bad_samples(self._usual_fields)

    def _test_the_machine(self, *, is_open: bool) -> None:
        machine, conclusion = self._machine, self._conclusion
        may_accuse = conclusion.guilty and bool(self._subject) and not self._evidence.unfaithful
        wanted = (
            may_accuse
            and self._symptom.loss_limit == math.inf
            and is_open
            and not (self._in_reduction or self._culprit.compiled_only or self._replayer.poisoned)
        )
        if elsewhere := machine.is_clean_elsewhere(self._subject, self._symptom, wanted=wanted):
            self._note(clean_on=machine.healthy_rank)
        vanished = may_accuse and not conclusion.reproduced and not self._evidence.divergence
        unfaithful, unlike = machine.doubts(self._subject, accuses=elsewhere or vanished)
        if elsewhere or vanished:
            self._note(unfaithful=unfaithful, unlike_there=unlike)
        if vanished and self._judge().name == "unreproducible":
            self._culprit.stage = None

    def _test_the_step(self, donor: Program | None) -> None:
        assert self._subject and self._trace
        culprit, birth, conclusion = self._culprit, self._birth, self._conclusion
        if self._subject.micro.data or self._subject.micro.batches():  # An evaluation's samples are not searched.
            self._search_the_batch(donor)
        else:
            self._note(search_failure="the samples of an evaluation are not searched")
        if self._subject.program.is_partial:
            self._note(origin_unseen=PARTLY_RECORDED)
        elif self._subject.program.fills_memory_unseen():
            self._note(origin_unseen="the loop runs a kernel that a replay leaves out")
        if birth is not None and (way := kernels.clean_way(birth, self._is_clean_under)):
            self._note(clean_kernel=way[0])
            conclusion.mend = way[1]
        elif self._trace.tracer.saw_low_precision and not self._in_reduction and not culprit.compiled_only:
            result = self._replayer.run(Trial(self._subject.program, fp32=True, optional=True))
            self._note(fp32_failure=result.error, clean_in_fp32=not result.error and not self._symptom.shows_in(result))
        verdict = self._judge()
        if self._evidence.samples_may_be_ordinary:  # The doubt is about this stretch of the run, so it is not kept.
            culprit.samples = []
            return
        if birth is not None and verdict.name in ("numerics", "unknown"):
            verdict = self._name_bad_operand(birth, verdict)
        earlier = self._earlier_diagnoses()
        earlier[:] = [
            *earlier[-FULL_DIAGNOSES_OF_ONE_ORIGIN:],
            FullDiagnosis(self._case.incident.step, verdict, conclusion.mend),
        ]

    def _search_the_batch(self, donor: Program | None) -> None:
        culprit, search = self._culprit, self._search()
        found = search.in_batch(donor, self._birth)
        if search.all_replaced and not self._replayer.with_hooks and self._has_hooks():
            # Other samples may fail only in a gradient that the user's hook cleans in every step.
            self._replayer.with_hooks, search = True, self._search()
            found = search.in_batch(donor, self._birth)
        if self._is_widespread(len(found)):
            culprit.samples = []
            return self._note(search_failure="many samples set it off, and so do other ranks': suspect the weights")
        if search.all_replaced and self._symptom.loss_limit < math.inf:  # The other samples may be as hard.
            return self._note(search_failure="its loss is over the limit with other samples too")
        culprit.samples = found or culprit.samples
        cured_without = len(culprit.samples) if search.cured else 0
        self._note(
            cured_without=cured_without, repeats_with_other_data=search.all_replaced, search_failure=search.trouble
        )

    def _is_widespread(self, samples: int) -> bool:
        """A model that one update has wrecked has a huge gradient on ordinary samples, before the run-up shows it."""
        assert self._subject
        is_everywhere = self._finding == "spike" and len(self._case.suspects) == len(self._case.reports) > 1
        return is_everywhere and samples >= max(2, len(self._subject.rows.all) / 4)

    def _name_bad_operand(self, birth: Event, verdict: Verdict) -> Verdict:
        assert self._subject
        label = self._locator.bad_operand(self._subject, self._symptom, birth)
        if name := label and weights.name_of(label):
            self._culprit.parameters = [name]
            self._culprit.reason = f"{verdict.reason}; it is clean with other values in the parameter {name}"
            self._conclusion.mend = "; or ".join(
                filter(None, (self._conclusion.mend, f"initialise and constrain {name}"))
            )
        return verdict._replace(reason=self._culprit.reason or "")

    def _is_clean_under(self, setting: Observer) -> bool:
        assert self._subject
        result = self._replayer.run(Trial(self._subject.program, observer=setting, optional=True))
        return not result.error and not self._symptom.shows_in(result)

    def _search(self) -> SampleSearch:
        assert self._subject
        return SampleSearch(self._replayer, self._subject, self._symptom, compiled=self._culprit.compiled_only)
