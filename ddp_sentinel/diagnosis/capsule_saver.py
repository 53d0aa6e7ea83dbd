"""Decides what goes into an incident's capsule, and has it recorded in a staging folder."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ddp_sentinel import capsule, console
from ddp_sentinel.compat.trees import fields_of
from ddp_sentinel.diagnosis.case import Case, Conclusion
from ddp_sentinel.diagnosis.locate import Subject
from ddp_sentinel.probes.base import IsolatedModels
from ddp_sentinel.recording.identity import Identity
from ddp_sentinel.replay.events import Event
from ddp_sentinel.replay.replayer import Observer, Replayer, Symptom, Trial

GIB = 1 << 30
RANKS_THAT_SAVE = 2


class _CapsuleObserver(Observer):
    def __init__(
        self, folder: Path, contents: capsule.Contents, max_bytes: float, deadline: float, birth: Event | None
    ) -> None:
        self._arguments = folder, contents, max_bytes, deadline
        self._birth = birth
        self._loss: Tensor | None = None
        self.saved = False

    @contextlib.contextmanager
    def watching(self, models: IsolatedModels) -> Iterator[None]:
        folder, contents, max_bytes, deadline = self._arguments
        names = {id(leaf): name for name, leaf in models.leaves if name} | models.labels
        names |= {id(slot.get()): slot.name for slot, _ in models.buffers}
        recorder = capsule.CapsuleRecorder(folder, contents, names, max_bytes, deadline, _mark_for(self._birth))
        try:
            with recorder:
                yield
            self.saved = recorder.finish(self._loss)
        finally:
            recorder.abandon()

    def loss_made(self, roots: list[Tensor]) -> None:
        self._loss = next((root for root in roots if root.numel() == 1), None)


class _OperandObserver(Observer):
    def __init__(self, mark: capsule.OriginMark) -> None:
        self.catcher = capsule.OperandCatcher(mark)

    def watching(self, models: IsolatedModels) -> contextlib.AbstractContextManager[Any]:
        return self.catcher


def _origin_call(replayer: Replayer, subject: Subject, birth: Event | None, deadline: float) -> Any:
    """The op and its operands. Those that the trace could not keep take one more replay."""
    mark = _mark_for(birth)
    if mark is None or not mark.lacks_operands or time.monotonic() > deadline:
        return birth.call if birth else None
    observer = _OperandObserver(mark)
    replayer.run(Trial(subject.program, observer=observer, optional=True))
    return observer.catcher.call


def _mark_for(birth: Event | None) -> capsule.OriginMark | None:
    if birth is None or birth.place is None or birth.source != "op":
        return None
    return capsule.OriginMark(birth.place.op, birth.place.site, birth.place.order, birth.call)


class CapsuleSaver:
    def __init__(self, case: Case, conclusion: Conclusion) -> None:
        self._case, self._conclusion = case, conclusion
        self._context, self._room = case.context, case.capsule_room / RANKS_THAT_SAVE

    def _is_wanted(self) -> bool:
        culprit = self._conclusion.culprit
        among_first = culprit.rank in self._case.suspects[:RANKS_THAT_SAVE]
        if not among_first and culprit.stage == "input":
            # A collective has made every rank a suspect, and the one with the bad input is seldom among the first.
            among_first = sum(bool(other.bad_fields) for other in self._case.reports) <= RANKS_THAT_SAVE
        wanted = self._context.options.capsules != "off" and self._conclusion.capsule is None
        return wanted and among_first and self._room > 0

    def _weight_bytes(self) -> float:
        probe = self._context.probe
        own = sum(shard.weight.numel() * shard.weight.element_size() for shard in probe.shards())
        return own * (self._context.probe.collectives.size / probe.replicas() if probe.sharded else 1)

    def save_step(
        self, replayer: Replayer, subject: Subject, symptom: Symptom, birth: Event | None, deadline: float
    ) -> None:
        """With weights this takes one more replay."""
        if not self._is_wanted():
            return
        calls, size = subject.program.calls, self._weight_bytes()
        random = next((call.random for call in calls if call.random is not None), None)
        autocast = next((call.autocast for call in calls if call.autocast is not None), None)
        device = self._context.probe.device
        contents = self._contents(
            {
                field.name if field.name != "batch" else f"field {at}": field.tensor
                for at, field in enumerate(subject.rows.fields)
            },
            rng={}
            if random is None
            else {"cpu": random.cpu} | ({} if random.gpu is None else {str(device): random.gpu}),
            autocast={} if autocast is None else {device.type: str(autocast)},
            norm_limit=symptom.norm_limit if symptom.norm_limit < float("inf") else None,
        )
        any_size = self._context.options.capsules == "full" or self._case.incident.action == "halted"
        with self._staging(large=size >= GIB and any_size) as folder:
            if folder is None:
                return
            recording = _CapsuleObserver(folder, contents, self._room, deadline - 1, birth)
            if (any_size or size < GIB) and size < self._room:
                replayer.run(Trial(subject.program, observer=recording, optional=True, measured=False))
            if not recording.saved:
                call = _origin_call(replayer, subject, birth, deadline - 1)
                capsule.save_without_weights(folder, contents, call, self._room)

    def save_batch(self, identity: Identity) -> None:
        """All that can be saved with no replay."""
        batch = {name: t for part in identity.parts for name, t in fields_of(part.tree) if isinstance(t, Tensor)}
        if batch and self._is_wanted():
            with self._staging(large=False) as folder:
                if folder is not None:
                    capsule.save_without_weights(folder, self._contents(batch), None, self._room)

    def _contents(self, batch: dict[str, Tensor], **more: Any) -> capsule.Contents:
        incident = self._case.incident
        return capsule.Contents(self._conclusion.culprit.rank, incident.step, incident.kind, batch, **more)

    @contextlib.contextmanager
    def _staging(self, *, large: bool) -> Iterator[Path | None]:
        """The machine's own temporary folder, since out_dir may be slow. Only large weights go straight there."""
        conclusion, parent = self._conclusion, None
        try:
            if large:
                Path(self._context.options.out_dir).mkdir(parents=True, exist_ok=True)
            parent = Path(tempfile.mkdtemp(prefix=".capsule-", dir=self._context.options.out_dir if large else None))
        except OSError as error:
            console.warn_once("capsule", f"no capsule can be saved: {error}")
            yield None
            return
        folder = parent / f"capsule-rank{conclusion.culprit.rank}"
        try:
            yield folder
        finally:
            if folder.is_dir():
                conclusion.capsule, conclusion.culprit.capsule = folder, folder.name
                conclusion.capsule_bytes = sum(file.stat().st_size for file in folder.iterdir())
            else:
                shutil.rmtree(parent, ignore_errors=True)
