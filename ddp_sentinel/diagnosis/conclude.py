"""One rank's conclusion on an incident: what the evidence shows, then what replays add. It never raises."""

import contextlib
import math
import time
import warnings

import torch

from ddp_sentinel import console
from ddp_sentinel.comm.collectives import Collectives
from ddp_sentinel.core import blame, policy
from ddp_sentinel.core.policy import Decision
from ddp_sentinel.core.records import Fault, GuiltyRows
from ddp_sentinel.core.verdict import Divergence, Evidence, judge
from ddp_sentinel.diagnosis.advice import advice_for
from ddp_sentinel.diagnosis.capsule_saver import CapsuleSaver
from ddp_sentinel.diagnosis.case import Case, Conclusion, StepContext
from ddp_sentinel.incident import Culprit
from ddp_sentinel.node import sender
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.recording.identity import describe_data
from ddp_sentinel.recording.micro_batches import MicroBatch
from ddp_sentinel.replay.lockstep import Aborted, Lockstep
from ddp_sentinel.replay.memory import free_bytes
from ddp_sentinel.replay.replayer import Replayer, describe_error

OTHER_THREADS = "another thread trains a model, and a replay would disturb it"
OUT_OF_STEP = "the ranks' steps run different collectives"
_MAX_NAMES = 256
_SHARE_OF_TIMEOUT = 0.4
_SHARE_OF_LARGEST_NORM = 0.01


def reason_to_decline(context: StepContext, finding: str, decision: Decision, fault: Fault | None = None) -> str | None:
    """Why this rank will not replay. If any rank has a reason, none does."""
    mode, ending, limit = context.options.diagnose, decision.action == "halted", context.history.incidents
    is_lost = finding == policy.STATE and decision.action in ("halted", "rolled_back")
    may_be_update = is_lost and not context.divergence and (not fault or fault.step is not None)
    if not policy.RULES[finding].replayed and not (may_be_update and not context.probe.runs_update):
        return "a replay would add nothing"
    if context.probe.declines_replay:
        return context.probe.declines_replay
    if context.probe.runs_update and not context.micro_batches:
        return "the library found the gradients non-finite once they were summed, and a replay sums nothing"
    if mode == "off" or (mode == "on_halt" and not ending):
        return f"diagnose is set to {mode}"
    if not context.recording.recorder.enabled:
        return "this version of torch cannot be recorded"
    if context.recording.trains_on_other_threads():
        return OTHER_THREADS
    if context.updates_in_backward:
        return "the optimizer ran inside backward, so the weights that failed are gone"
    if not ending and finding != policy.BACKOFF and not limit.has_room():
        return f"diagnosis is limited to {limit.burst} at once, then one every {limit.seconds:g} s"
    if not has_memory(context, ending=ending):
        return f"rank {context.probe.collectives.rank} lacks the memory for a replay"
    return None


def has_memory(context: StepContext, *, ending: bool) -> bool:
    """A replay needs a second set of gradients, and the step's activations. A host counts those as they come."""
    probe = context.probe
    needed = sum(other.gathered_bytes() for other in _on_the_same_ranks(context))
    if ending:  # The job is lost anyway, but a gather that fails on one rank would leave the others waiting.
        return not needed or free_bytes(probe.device) > needed
    needed += probe.gradient_bytes() * (1 if probe.device.type == "cuda" else 2)
    if probe.device.type == "cuda":
        needed += torch.cuda.max_memory_allocated(probe.device) - torch.cuda.memory_allocated(probe.device)
    return free_bytes(probe.device) > needed


def _on_the_same_ranks(context: StepContext) -> list[Probe]:
    return [probe for probe in context.probes if probe.collectives.groups == context.probe.collectives.groups]


def declined(case: Case) -> str | None:
    return next((rank.declines_replay for rank in case.reports if rank.declines_replay), None)


def before_replays(case: Case) -> Conclusion:
    """What the reports and the batch show. Runs no collective."""
    conclusion = _read(case, "the job ended before the diagnosis did")
    with console.best_effort("concluding the diagnosis"):
        _narrow_without_replay(case, conclusion)
        for micro in case.context.micro_batches if conclusion.guilty else ():
            if micro.index == conclusion.culprit.micro_batch:
                micro.identity().describe_batch(conclusion.culprit)
    return conclusion


def conclude(case: Case) -> Conclusion:
    """Runs collectives if, and only if, every rank is willing to replay."""
    conclusion = _read(case, declined(case))
    with contextlib.ExitStack() as models:
        for probe in _on_the_same_ranks(case.context) if declined(case) is None else ():
            models.enter_context(probe.gathered())
        traced = declined(case) is None and experiment(case, conclusion)
    with console.best_effort("concluding the diagnosis"):
        if not traced:
            _narrow_without_replay(case, conclusion)
        if conclusion.guilty:
            _add_advice_and_batch(case, conclusion, replayed=declined(case) is None)
    return conclusion


def _read(case: Case, reason: str | None) -> Conclusion:
    rank = case.context.probe.collectives.rank
    conclusion = Conclusion(Culprit(rank), guilty=rank in case.suspects)
    if conclusion.guilty:
        conclusion.culprit.reason = reason
        with console.best_effort("reading the evidence"):
            _read_evidence(case, conclusion.culprit)
            if case.finding.name not in (policy.DESYNC, policy.DRIFT):
                heed_run_up(conclusion.culprit, case.context.divergence, case.finding.faults.get(case.finding.name))
    return conclusion


def heed_run_up(culprit: Culprit, divergence: Divergence | None, fault: Fault | None) -> None:
    """The verdict that needs no replay. Weights that no update can have spoiled are still bad state."""
    is_state = culprit.verdict == "state" and (fault is None or fault.step is None)
    evidence = Evidence(culprit.reason if is_state else None, divergence, bad_input=bool(culprit.samples))
    if divergence and (verdict := judge(evidence)).name == "divergence":
        culprit.verdict, culprit.reason, culprit.advice = *verdict, divergence.advice


def _narrow_without_replay(case: Case, conclusion: Conclusion) -> None:
    if case.finding.name == "non_finite":
        conclusion.guilty &= conclusion.culprit.rank in blame.without_replay(case.reports, case.suspects)


def _read_evidence(case: Case, culprit: Culprit) -> None:
    finding, context = case.finding, case.context
    if not policy.RULES[finding.name].replayed:
        fault = finding.faults[finding.name]
        fault.describe(culprit)
        if fault.data is not None:
            describe_data(culprit, fault.data)
        return
    if (located := finding.faults.get(finding.name)) and located.rows:
        return _read_located(case, culprit, located, located.rows)
    own = next(rank for rank in case.reports if rank.rank == culprit.rank)
    culprit.buffers = list(finding.faults.get(policy.BUFFERS, Fault()).buffers[:_MAX_NAMES])
    if blame.born_in_reduction(finding.name, case.reports):
        culprit.stage = "reduce"
    outside = finding.faults.get(policy.OUTSIDE, Fault()).parameters
    names = [*_parameters(case, own.bad_gradients or culprit.stage == "reduce"), *outside]
    culprit.parameters = list(dict.fromkeys(names))[:_MAX_NAMES]
    micros, usual = context.micro_batches, blame.usual_bad_fields(case.reports, case.suspects)
    bad_losses = [micro for micro in micros if micro.has_bad_loss()]
    known = bad_losses or (micros if len(micros) == 1 else [])
    culprit.micro_batch = known[0].index if known else context.probe.first_bad_backward()
    if blame.is_locally_bad(own):
        for micro in bad_losses or micros:
            if samples := micro.identity().bad_samples(usual):
                culprit.micro_batch = micro.index if not culprit.samples and not bad_losses else culprit.micro_batch
                # A second pass over a batch finds its samples again.
                culprit.samples += [one for one in samples if one.index is None or one not in culprit.samples]
                culprit.stage = "input"


def _read_located(case: Case, culprit: Culprit, fault: Fault, rows: GuiltyRows) -> None:
    """Every stage of a pipeline may load the same batch, so that another rank holds a bad value does not excuse it."""
    fault.describe(culprit)
    identity = case.context.micro_batches[-1].identity()
    identity.describe_batch(culprit)
    samples = identity.bad_samples() if rows.hold_bad_values else []
    if rows.numbers and all(part.size == rows.of for part in identity.parts):
        in_rows = [sample for sample in samples if sample.row in rows.numbers]
        if in_rows or not samples:  # Otherwise the loop has shuffled the rows.
            samples, culprit.batch = in_rows, [sample for sample in culprit.batch if sample.row in rows.numbers]
    culprit.samples, culprit.stage = samples, "input" if samples else culprit.stage


def _parameters(case: Case, has_bad_gradients: bool) -> list[str]:
    norms = case.reduced_norms
    if case.finding.name in ("spike", "overflow"):
        floor = max(norms.values(), default=0) * _SHARE_OF_LARGEST_NORM
        return [name for name, norm in norms.items() if norm > floor]
    return [name for name, norm in norms.items() if has_bad_gradients and not math.isfinite(norm)]


def experiment(case: Case, conclusion: Conclusion) -> bool:
    """Return whether the replays ran to their end."""
    context, started = case.context, time.perf_counter()
    seconds = min(context.options.diagnose_seconds, context.probe.collectives.timeout() * _SHARE_OF_TIMEOUT)
    lockstep = Lockstep(Collectives([], context.probe.device) if case.alone else context.probe.collectives, seconds)
    replayer = Replayer(context.probe, context.probes, context.recording, lockstep)
    replayer.raised_at = case.raised_at
    (context.history.backoffs if case.finding.name == policy.BACKOFF else context.history.incidents).spend()
    try:
        # They import names that this torch may lack.
        from ddp_sentinel.diagnosis import experiments, update

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The step has given them already.
            if case.finding.name == policy.STATE:
                update.find_origin(case, conclusion, replayer, lockstep)
            else:
                experiments.Experiments(case, conclusion, replayer, lockstep).run()
        lockstep.vote("done")
    except Aborted:
        if lockstep.out_of_step:  # A rank with nothing to replay cannot join the collectives of the others.
            conclusion.failure = (replayer.filler is None and conclusion.culprit.reason) or OUT_OF_STEP
    except Exception as error:
        conclusion.failure = None if lockstep.ended else describe_error(error)
        lockstep.give_up()
        console.debug(error)
    with console.best_effort("checking that the replays left the job alone", protects=True):
        if changed := replayer.changed():
            message = f"a replay of step {context.step} changed {console.some(changed, 3)}, behind torch's dispatcher"
            console.lose_protection("replay wrote", f'{message}. Set diagnose="on_halt" for this job')
    conclusion.seconds = time.perf_counter() - started
    conclusion.replays = replayer.rounds
    return not lockstep.ended and (conclusion.reproduced or not conclusion.guilty)


def _add_advice_and_batch(case: Case, conclusion: Conclusion, *, replayed: bool) -> None:
    finding, culprit = case.finding, conclusion.culprit
    culprit.resources = sender.resources()
    micros: list[MicroBatch] = [m for m in case.context.micro_batches if m.index == culprit.micro_batch]
    if not policy.RULES[finding.name].replayed:
        return
    micros = [] if case.context.probe.locates_faults else micros  # A pipeline's micro-batches are parts of one batch.
    culprit.advice = advice_for(
        culprit,
        conclusion.mend,
        case.context.divergence,
        scaled=finding.stats.agreed.scale > 0,
        kind=case.incident.kind,
    )
    for micro in micros:
        identity = micro.identity()
        identity.describe_batch(culprit)
        if finding.name != policy.BACKOFF and (replayed or case.context.options.diagnose != "auto"):
            CapsuleSaver(case, conclusion).save_batch(identity)
