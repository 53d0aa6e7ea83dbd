"""What the models of a process share of the recording: the loop's calls, and the batches that were delivered."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.config import Options
from ddp_sentinel.provenance.batch_info import BatchInfo
from ddp_sentinel.recording.batches import BatchTracker
from ddp_sentinel.recording.budget import Budget
from ddp_sentinel.recording.graph import Batch
from ddp_sentinel.recording.loop import LoopRecorder
from ddp_sentinel.recording.tape import Tape

MIB = 1 << 20


class Recording:
    def __init__(self) -> None:
        self.budget = Budget(Options.max_held_mib * MIB)
        self.recorder = LoopRecorder(Tape(self.budget))
        self.batches = BatchTracker(self.budget)
        self._forwards: list[weakref.ref[Any]] = []
        self.replay: Any = None
        """The observer of a running replay. The hooks then tell it of model calls, and do nothing else."""
        self._release_deferred = False

    @property
    def forwards(self) -> list[Any]:
        """The `ForwardLog` of each watched model."""
        return [log for reference in self._forwards if (log := reference()) is not None]

    def add_forwards(self, log: Any) -> None:
        self._forwards = list(map(weakref.ref, (*self.forwards, log)))

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self.recorder.thread

    def trains_on_other_threads(self) -> bool:
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        return any(log.has_claimed_thread and log.thread in others for log in self.forwards)

    def awaits_backward(self) -> bool:
        return any(log.pending for log in self.forwards)

    def is_between_steps(self) -> bool:
        return not any(log.pending or log.unchecked for log in self.forwards)

    def deliver(self, info: BatchInfo) -> None:
        """On any thread. The training thread takes in another thread's batch at its next forward."""
        batch = Batch(info)
        tensors, here = batch.tensors, self.on_training_thread()
        if here:
            self.end_evaluation(info.loader)
        self.budget.hold(batch, info.held())
        if here:
            batch.evaluated = not torch.is_grad_enabled()
            self.recorder.prelude.may_be_evaluation |= info.loader not in self.batches.trained_loaders
            self._add_batch(batch, tensors)
        else:
            self.batches.from_other_threads.append(batch)

    def take_from_other_threads(self) -> None:
        while self.batches.from_other_threads:
            batch = self.batches.from_other_threads.popleft()
            self._add_batch(batch, batch.tensors)

    def _add_batch(self, batch: Batch, tensors: list[Tensor]) -> None:
        self.batches.add(batch)
        if self.recorder.enabled:
            self.recorder.only_data = False
            self.recorder.tape.forget_dead()
            self.recorder.tape.add_batch(batch, tensors)

    def end_evaluation(self, loader: int | None) -> None:
        """Keep nothing of the batches that only an evaluation used. With None, a loader has started or ended."""
        self.batches.expects_reuse &= loader is not None
        self.recorder.prelude.may_be_evaluation |= loader is None
        if self.batches.waiting and self.batches.drop_evaluated(loader) and self.is_between_steps():
            self._keep_only_waiting()
            self.recorder.prelude.restart()

    def _keep_only_waiting(self) -> None:
        waiting = [*self.batches.waiting, *list(self.batches.from_other_threads)]
        self.budget.release_all(but_for=waiting, nor=self.batches.kept)
        self.recorder.tape.end_step(waiting)

    def forget_batches(self) -> None:
        self.batches = BatchTracker(self.budget)
        self._keep_only_waiting()

    def end_step(self) -> None:
        """Let go of the step's batches. A generator's forward outlives the discriminator's step, so wait once."""
        self._release_deferred = self.awaits_backward() and not self._release_deferred
        if not self._release_deferred:
            with console.best_effort("releasing the step's batches"):
                self.recorder.reset()
                self.batches.end_step()
                self._keep_only_waiting()
