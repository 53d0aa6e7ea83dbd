"""One model's forward passes and micro-batches. They are remembered by reference, and no check is launched."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ddp_sentinel import console
from ddp_sentinel.compat.autograd import inside_backward, next_node_number
from ddp_sentinel.compat.compiler import is_capturing
from ddp_sentinel.compat.frames import Site
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.compat.trees import tensors_of
from ddp_sentinel.recording import redirects
from ddp_sentinel.recording.batches import ForwardData
from ddp_sentinel.recording.graph import Batch, Call, ModuleCall, is_training
from ddp_sentinel.recording.micro_batches import BackwardRoots, MicroBatch
from ddp_sentinel.recording.session import Recording
from ddp_sentinel.recording.tape import outputs_of

MAX_MICRO_BATCHES = 256
_MAX_PENDING = 16
_MAX_OUTPUTS = 8


@dataclass(eq=False)
class Forward:
    """A forward pass with gradients on, which no backward has followed yet."""

    data: ForwardData
    syncs: bool
    deliveries: int
    host_reads: int
    """The process's counts when the forward started. A change shows that the loop has read its loss, or moved on."""
    first_node: int
    """The number that autograd gives its first node."""
    training: bool
    site: Site | None
    call: Call | None
    """The entry of the recording that runs it."""
    outputs: list["weakref.ref[Tensor]"] = field(default_factory=list)
    scalars: list[Tensor] = field(default_factory=list)

    def live_outputs(self) -> list[Tensor]:
        return [output for reference in self.outputs if (output := reference()) is not None]


class ForwardLog:
    def __init__(self, model: nn.Module, recording: Recording) -> None:
        self.recording = recording
        recording.add_forwards(self)
        self._model = weakref.ref(model)
        self.thread = threading.get_ident()
        """The thread that trains the model."""
        self.has_claimed_thread = False
        self.running: list[tuple[Call | None, Forward | None]] = []
        self.pending: list[Forward] = []
        self.unchecked: list[MicroBatch] = []
        """The micro-batches since the ranks last reduced their stats."""
        self.has_seen_training = False
        self.roots: list[Tensor] = []
        """Those of the backward that is running or being checked."""
        self.trained_sites: set[Site | None] = set()
        """The lines whose forwards have had a backward."""

    def is_recorded_here(self) -> bool:
        return self.recording.on_training_thread() and not inside_backward()

    def trains_unrecorded(self) -> bool:
        """On its own thread, while the recorder follows another model's."""
        return self.thread == threading.get_ident() != self.recording.recorder.thread and not inside_backward()

    def begin(self, model: nn.Module, inner: nn.Module, args: Any, kwargs: Any) -> bool:
        """Return whether the forward is recorded. The caller must then `add_pending`, if it has gradients on."""
        recorder, with_gradients = self.recording.recorder, torch.is_grad_enabled()
        if with_gradients and model.training and not inside_backward():
            self._claim_thread()
        if not self.is_recorded_here() or (with_gradients and redirects.holds_the_whole_step(inner)):
            return False
        if is_capturing():
            recorder.want(False)
            return False
        function = ModuleCall(self._model, is_training(model))
        with console.best_effort("noting a forward pass"):
            self.recording.take_from_other_threads()
            if with_gradients:
                function = redirects.as_called(function, inner)
        self.running.append((recorder.enter(function, args, kwargs, is_model=with_gradients), None))
        self.has_seen_training |= with_gradients
        return True

    def _claim_thread(self) -> None:
        """The recorder follows the training to its thread, unless another model trains on the recorder's."""
        recorder, self.thread, self.has_claimed_thread = self.recording.recorder, threading.get_ident(), True
        if recorder.thread != self.thread and not recorder.is_paused():
            taken = {log.thread for log in self.recording.forwards if log.has_seen_training}
            if recorder.thread not in taken & {thread.ident for thread in threading.enumerate()}:
                recorder.thread = self.thread

    def note_evaluation(self, inputs: Any) -> None:
        batches = self.recording.batches
        if batches.waiting and batches.waiting[-1].evaluated and batches.last_evaluated == (batches.waiting[-1],):
            return  # A rollout calls the model again and again.
        lineage: dict[Batch, None] = {}
        for value in map(self.recording.recorder.tape.find, tensors := tensors_of(inputs)):
            lineage.update(dict.fromkeys(value.batches if value else ()))
        batches.evaluate(tuple(lineage), tensors)

    def add_pending(self, inputs: Any, syncs: bool, training: bool) -> None:
        recorder, batches = self.recording.recorder, self.recording.batches
        recorder.tape.scalars.clear()
        recorder.only_data = False
        recorder.prelude.end()
        recorder.want(True)
        if (outer := recorder.open_call) is not None:
            outer.from_model = True
        data = batches.consume(outer.batches if outer else (), inputs, training=training)
        counts = batches.deliveries, recorder.host_reads, next_node_number()
        self.pending.append(Forward(data, syncs, *counts, training, outer.site if outer else None, outer))
        self.running[-1] = self.running[-1][0], self.pending[-1]
        if len(self.pending) > _MAX_PENDING:  # This happens in an evaluation without no_grad.
            dropped, kept = self.pending.pop(0).data, self.pending[0].data
            for batch in set(dropped.batches) - set(kept.batches):
                self.recording.budget.release(batch)
            self.recording.budget.release(dropped)

    def note_outputs(self, output: Any) -> Forward | None:
        """Return the forward that is ending, if it has gradients on."""
        if (forward := self.running[-1][1]) is not None:
            outputs = [tensor for tensor in outputs_of(output) if tensor.requires_grad][:_MAX_OUTPUTS]
            forward.outputs = [weakref.ref(tensor) for tensor in outputs]
            forward.scalars = [tensor.detach() for tensor in outputs if not tensor.dim()]
            if output is not None and not outputs and self.pending and self.pending[-1] is forward:
                self.pending.pop()  # The model is frozen, so no backward will come.
        return forward

    def end(self, output: Any) -> None:
        self.recording.recorder.leave(self.running.pop()[0], output)

    def scalars_of(self, forward: Forward) -> list[Tensor]:
        """The scalars with a gradient that the model returned, and those that the loop computed since."""
        return [local(scalar) for scalar in (*forward.scalars, *self.recording.recorder.tape.scalars)]

    def add_micro_batch(self, index: int, backward: BackwardRoots) -> None:
        self.unchecked.append(MicroBatch(index, backward, [forward.data for forward in self.pending]))
        self.trained_sites.update([forward.site for forward in self.pending])
        self.pending = []
        if len(self.unchecked) > MAX_MICRO_BATCHES:
            oldest = self.unchecked[-MAX_MICRO_BATCHES - 1]
            oldest.backward, oldest.data = BackwardRoots(oldest.backward.loss), []
