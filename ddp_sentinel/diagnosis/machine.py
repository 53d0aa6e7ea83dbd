"""The evidence that accuses a machine: faithful replays, and the guilty step on a healthy rank.

Every rank calls the methods that vote, in the same order.
"""

import contextlib
import math
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from ddp_sentinel.compat.norms import exact_norm
from ddp_sentinel.compat.tensors import checksum, holds_data
from ddp_sentinel.core.verdict import OTHER_STATE
from ddp_sentinel.diagnosis.case import Case
from ddp_sentinel.diagnosis.locate import Subject
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.probes.base import IsolatedModels
from ddp_sentinel.recording.refills import REFILLED, may_be_refilled
from ddp_sentinel.replay import attributes, hooks, transfer
from ddp_sentinel.replay.isolation import OUTSIDE
from ddp_sentinel.replay.lockstep import Lockstep
from ddp_sentinel.replay.memory import free_bytes
from ddp_sentinel.replay.program import Program
from ddp_sentinel.replay.replayer import Observer, Replayer, Result, Symptom, Trial

_DEVICE_TRIALS = 2
_NOBODY = -(2.0**23)
_HOST = torch.device("cpu")


class MachineTrials:
    def __init__(self, case: Case, replayer: Replayer, lockstep: Lockstep) -> None:
        self._case, self._context, self._replayer, self._lockstep = case, case.context, replayer, lockstep
        self._rank = lockstep.collectives.rank
        self._loss_repeats: bool | None = None
        self._result = Result()
        self.failure: str | None = None
        """Why this rank's step could not be replayed as it ran."""
        self.healthy_rank: int | None = None
        self.healthy: Program | None = None
        """The step of that rank."""

    def compare_loss(self, subject: Subject, result: Result) -> None:
        root, self._result = subject.micro.backward.root, result
        if root is not None and result.loss is not None and math.isfinite(recorded := root.item()):
            tolerance = 2e-3 if _is_low_precision(subject) else 1e-5
            self._loss_repeats = math.isclose(recorded, result.loss, rel_tol=tolerance, abs_tol=1e-12)

    def unfaithful_reason(self, subjects: list[Subject], *, guilty: bool) -> str | None:
        """Why a replay of these may differ from its step, as far as the losses and the recording show. It votes."""
        repeats, differs = self._lockstep.vote(
            "faithful", not guilty and self._loss_repeats is True, self._loss_repeats is False
        )
        if self.failure:
            return self.failure
        if differs:
            return "a replay gave another loss than its step, so forward depends on state that is not recorded"
        if not repeats:
            return "no healthy step was there to show that replays are faithful"
        return next(filter(None, map(self._unrecorded_part, subjects)), None) if guilty else None

    def _unrecorded_part(self, subject: Subject) -> str | None:
        context, program = self._context, subject.program
        if may_be_refilled(program.fields, subject.micro, context.micro_batches, context.recording.batches.waiting):
            return REFILLED
        if hooks.are_present(context.probes, context.recording.recorder.tape):
            return "a gradient hook lies on the path, and its state is not recorded"
        shared = program.shared_objects()
        owners = [*shared, *(part for item in shared if isinstance(item, nn.Module) for part in item.modules())]
        if self._replayer.saw_generator or any(map(attributes.holds_generator, owners)):
            return "the step draws from a random generator of its own, whose state is not recorded"
        state = {id(t) for probe in context.probes for t in (*probe.module.parameters(), *probe.module.buffers())}
        return program.unfaithful_reason(lambda tensor: id(tensor) in state)

    def fetch_healthy_step(self, subject: Subject | None, *, guilty: bool, wanted: bool, spreads: bool) -> None:
        """It votes. `spreads` says that this rank's step sends bad values to the others."""
        is_healthy = not guilty and subject is not None
        is_wanted, lowest, coupled = self._lockstep.vote(
            "donor", wanted, -self._rank if is_healthy else _NOBODY, spreads
        )
        self.healthy_rank = None if lowest == _NOBODY else int(-lowest)
        if is_wanted and self.healthy_rank is not None:
            self.healthy = self._send("healthy step", self.healthy_rank, subject)
        if self.healthy is not None:
            self._replayer.one_rank_at_a_time = bool(coupled)
            self._replayer.filler = self._replayer.filler if is_healthy else self.healthy

    def donor(self, subject: Subject | None, *, wanted: bool) -> Program | None:
        """Another rank's step, for the search. Where every rank is guilty, a batch of one has no other. It votes."""
        if self.healthy_rank is not None:
            return self.healthy
        is_needed = wanted and subject is not None and len(subject.rows.all) == 1
        is_wanted, lowest, highest = self._lockstep.vote("any donor", is_needed, -self._rank, self._rank)
        if not is_wanted or highest == -lowest:
            return None
        first, last = self._send("first step", -lowest, subject), self._send("last step", highest, subject)
        return last if self._rank == -lowest else first

    def _send(self, topic: str, rank: float, subject: Subject | None) -> Program | None:
        """The step of `rank`, on every rank."""
        objects, data = transfer.own_objects(self._context.probes), b""
        if rank == self._rank and subject:
            data = transfer.pack(subject.program, objects)
        data = self._lockstep.broadcast_bytes(topic, data)
        return transfer.unpack(data, objects, self._context.probe.device) if data else None

    def is_clean_elsewhere(self, subject: Subject | None, symptom: Symptom, *, wanted: bool) -> bool:
        """A healthy rank runs the guilty rank's step, with its tensors and RNG. It votes."""
        vote, answer = self._lockstep.vote, False
        wanted &= self.healthy is not None
        for _ in range(_DEVICE_TRIALS):
            (lowest,) = vote("next to try elsewhere", -self._rank if wanted else _NOBODY)
            if lowest == _NOBODY:
                break
            is_accused = self._rank == -lowest
            bad_loss, limit = vote(
                "symptom", *((symptom.bad_loss, min(symptom.norm_limit, 1e38)) if is_accused else (0, 0))
            )
            program, clean = self._send("guilty step", -lowest, subject), False
            if program is not None and self._rank == self.healthy_rank:
                result = self._replayer.run(Trial(program, optional=True))
                clean = not result.error and not Symptom(bool(bad_loss), limit).shows_in(result)
            self._replayer.serve()
            clean = bool(vote("clean elsewhere", clean)[0])
            if is_accused:
                answer, wanted = clean, False
        return answer

    def doubts(self, subject: Subject | None, *, accuses: bool) -> tuple[str | None, str | None]:
        """Why replays may be unfaithful in their gradients, and why the healthy rank may have had other values.

        It votes. The checks run only if some rank `accuses` its machine.
        """
        if not self._lockstep.vote("accusation", accuses)[0]:
            return None, None
        is_witness = self._rank == self.healthy_rank and subject is not None
        repeats = is_witness and self._gradients_repeat(subject)  # type: ignore[arg-type]
        self._replayer.serve()
        state = self._state_checksum()
        shown, theirs = self._lockstep.vote("gradients", repeats, state if is_witness else 0)
        unlike = OTHER_STATE if theirs != state else None
        if self._lockstep.saw_users_collective:
            unlike = "the step runs a collective, so that rank computed on other values"
        return None if shown else "a replay of a healthy step did not give its gradients again", unlike

    def _gradients_repeat(self, subject: Subject) -> bool:
        recorded = next(report.norm for report in self._case.reports if report.rank == self._rank)
        tolerance, micros = 0.05 if _is_low_precision(subject) else 1e-3, self._context.micro_batches
        norm = math.hypot(*(norm for name, norm in self._result.norms.items() if name != OUTSIDE))
        if len(micros) > 1:
            total = _GradientSum()
            try:
                programs = [Subject(micro).program for micro in micros]
            except CannotReplay:
                return False
            trials = (Trial(program, observer=total, compiled=program.compiled, optional=True) for program in programs)
            norm = math.nan if any(self._replayer.run(trial).error for trial in trials) else total.norm()
        return math.isclose(recorded, norm, rel_tol=tolerance)

    def _state_checksum(self) -> int:
        """Of what all ranks should share. In training mode a normalisation layer does not read its statistics."""
        tensors = []
        for probe in self._context.probes:
            unread = {id(part._buffers) for part in probe.module.modules() if part.training and _keeps_statistics(part)}
            tensors += [before for slot, _, before in probe.buffers.saved() if id(slot.owner) not in unread]
            tensors += [] if probe.sharded else [shard.weight for shard in probe.shards()]
        sums = [int(checksum(tensor)) for tensor in tensors if holds_data(tensor)]
        return zlib.crc32(repr(sums).encode()) >> 9


class _GradientSum(Observer):
    """Adds up the gradients of several replays on the host, as accumulation does."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}
        self._outside: set[int] = set()

    def watching(self, models: IsolatedModels) -> contextlib.AbstractContextManager[Any]:
        if not self._sums and 8 * sum(leaf.numel() for _, leaf in models.leaves) > free_bytes(_HOST):
            raise CannotReplay("the host lacks the memory for the gradients")
        self._outside = {number for number, (name, _) in enumerate(models.leaves) if name == OUTSIDE}
        return contextlib.nullcontext()

    def gradient(self, leaf: int, gradient: Tensor) -> None:
        if leaf not in self._outside:
            self._sums[leaf] = gradient.to(_HOST, torch.promote_types(gradient.dtype, torch.float32)) + self._sums.get(
                leaf, 0
            )

    def norm(self) -> float:
        return math.hypot(*map(exact_norm, self._sums.values()))


def _keeps_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False)


def _is_low_precision(subject: Subject) -> bool:
    root = subject.micro.backward.root
    return any(call.autocast for call in subject.program.calls) or (root is not None and root.element_size() < 4)
