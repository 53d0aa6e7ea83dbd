"""Which delivered batches are waiting, and which of them a forward pass consumed."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ddp_sentinel.compat.trees import tensors_of
from ddp_sentinel.provenance.batch_info import BatchInfo
from ddp_sentinel.provenance.picked import PickedRows
from ddp_sentinel.recording.budget import Budget
from ddp_sentinel.recording.graph import Batch

MAX_WAITING = 256
_MAX_STEPS_WAITED = 16
_MAX_PREFETCHED = 16
_PASSED_OVER = 2 * MAX_WAITING
_KEPT_FOR_REUSE, _MAX_BYTES_KEPT = 2, 1 << 20
_STEPS_TO_RULE_OUT_REUSE = 2


@dataclasses.dataclass(eq=False)
class ForwardData:
    """What is known of the data of one forward pass."""

    batches: tuple[Batch, ...] = ()
    candidates: tuple[Batch, ...] = ()
    inputs: list[Tensor] = dataclasses.field(default_factory=list)
    """The model's inputs, kept only where they could not be followed back to a batch."""
    tags: tuple[BatchInfo, ...] = ()
    earlier: tuple[Batch, ...] = ()
    """The batches of earlier steps that were kept, since the loop may have made the inputs from them."""
    others: tuple[Batch, ...] = ()
    """A few batches that were delivered before and after its own."""
    picked: tuple[PickedRows | None, ...] = ()
    """After an incident: the one result of matching the inputs to samples."""
    kept_for = ()

    def release(self) -> None:
        self.inputs = []


def _memory_of(tensor: Tensor) -> int:
    return id(tensor if tensor._base is None else tensor._base)


class BatchTracker:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.waiting: list[Batch] = []
        self.deliveries = 0
        self.from_other_threads: collections.deque[Batch] = collections.deque(maxlen=16)
        self.last_evaluated: tuple[Batch, ...] = ()
        self.trained_loaders: collections.deque[int] = collections.deque(maxlen=64)
        self._in_use: list[Batch] = []
        self._just_used: list[Batch] = []
        self._tags: collections.deque[BatchInfo] = collections.deque(maxlen=16)
        self._last = ForwardData()
        self._has_guessed = False
        self.kept: list[Batch] = []
        """Small batches of earlier steps, in a loop that hides what it does with them or that uses them again."""
        self.expects_reuse = False
        self._has_reused = self._lost_the_trail = False
        self._steps_since_reuse = 0

    def add(self, batch: Batch) -> None:
        self.deliveries += 1
        if len(self.waiting) >= MAX_WAITING:  # The loop only reads its loader.
            self._budget.release(self.waiting.pop(0))
        self.waiting.append(batch)

    def add_tag(self, tag: BatchInfo) -> None:
        self.deliveries += 1
        self._tags.append(tag)

    def expects_forward(self) -> bool:
        """Whether the loop has fetched ahead, or may train on its last batch again."""
        return self.expects_reuse or any(not batch.evaluated and batch.steps_waited < 2 for batch in self.waiting)

    def consume(self, lineage: tuple[Batch, ...], inputs: Any, *, training: bool) -> ForwardData:
        """A forward with gradients starts. `lineage` is what the recorder followed its inputs back to."""
        tags, used_before = tuple(self._tags), len(self._in_use)
        self._tags.clear()
        tensors = [] if lineage else [tensor for tensor in tensors_of(inputs) if not tensor.requires_grad]
        if batches := lineage or self._holding(tensors):
            self.mark_consumed(batches)
            self._last = ForwardData(batches, tags=tags)
        elif tags:
            self._last = ForwardData(inputs=tensors, tags=tags)
        else:
            self._last = self._by_elimination(tensors)
        for batch in (*batches, *self._in_use[used_before:]):
            batch.evaluated = not training
        self._last.others = (*self.waiting[:2], *self._in_use[-2:])
        if self._last.inputs:
            self._last.earlier, self._lost_the_trail = (*self.kept, *self._in_use[-_KEPT_FOR_REUSE:]), True
            self._budget.hold(self._last, tensors)
        return self._last

    def _holding(self, tensors: list[Tensor]) -> tuple[Batch, ...]:
        if not tensors:
            return ()
        memory = set(map(_memory_of, tensors))
        known = (*self._in_use, *self.waiting)
        found = tuple(batch for batch in known if any(_memory_of(tensor) in memory for tensor in batch.tensors))
        # Two batches of one loader that share memory are slices of the dataset, and say nothing.
        return found if len({batch.info.loader for batch in found}) == len(found) else ()

    def _by_elimination(self, tensors: list[Tensor]) -> ForwardData:
        self._await_training([batch for batch in self.waiting if not batch.evaluated])
        fresh = [batch for batch in self.waiting if not batch.evaluated] or self.waiting[-1:]
        last = self._last
        if not fresh:  # a second pass over the same data
            several_tags = last.tags if len(last.tags) > 1 else ()
            return ForwardData((), (*last.batches, *last.candidates), tensors, several_tags)
        if len(fresh) == 1 and not self._has_guessed:
            self.mark_consumed((fresh[0],))
            return ForwardData((fresh[0],), inputs=tensors)
        # Taking the oldest as used keeps the list short; from now on a lone waiting batch proves nothing.
        self._has_guessed = True
        candidates = (*(self._in_use or self._just_used), *fresh)
        self.mark_consumed(tuple({batch.info.loader: batch for batch in reversed(fresh)}.values()))
        return ForwardData((), candidates, tensors)

    def _await_training(self, trained: Sequence[Batch]) -> None:
        """A rollout or a reference pass shows no batch, so one that was fetched ahead counts as evaluated."""
        for batch in self.waiting:
            if batch.evaluated and any(other.info.loader == batch.info.loader for other in trained):
                batch.evaluated = False

    def mark_consumed(self, batches: tuple[Batch, ...]) -> None:
        self._await_training(batches)
        for batch in batches:
            if batch in self.waiting:
                for older in self.waiting[: self.waiting.index(batch)]:
                    if older.info.loader == batch.info.loader:  # The loop has passed it over, as in a resume.
                        older.steps_waited = _PASSED_OVER
                self.waiting.remove(batch)
                self._in_use.append(batch)
                if batch.info.loader not in self.trained_loaders:
                    self.trained_loaders.append(batch.info.loader)
        if len(self._in_use) > 4 * MAX_WAITING:  # A micro-batch may draw on several loaders.
            self._budget.release(self._in_use.pop(0))

    def evaluate(self, lineage: tuple[Batch, ...], inputs: list[Tensor]) -> None:
        """A forward without gradients starts. Unless training takes its batch, that goes with the next one."""
        self.last_evaluated = ()
        if self.waiting:
            self.last_evaluated = lineage or self._holding(inputs)
            for batch in self.last_evaluated or self.waiting[-1:]:
                batch.evaluated = True
        elif self._tags:
            self._tags.pop()

    def end_step(self) -> None:
        followed = set() if self._has_guessed else {batch.info.loader for batch in self._in_use}
        self._prepare_for_reuse()
        self._just_used, self._in_use = self._in_use[-1:], []
        self._last = ForwardData(self._last.batches, self._last.candidates)
        for batch in self.waiting:
            batch.steps_waited += 1
            batch.info.release_dataset()
            # Nothing shows which of these the loop has passed over, and no loop fetches so far ahead.
            if batch.info.loader not in followed and len(self.waiting) > _MAX_PREFETCHED:
                self._budget.release(batch)
        self._drop(lambda batch: batch.evaluated or batch.steps_waited > _MAX_STEPS_WAITED + len(self.waiting))

    def _prepare_for_reuse(self) -> None:
        """A step that took no new batch has used an old one, as a second epoch of PPO does."""
        self._steps_since_reuse = self._steps_since_reuse + 1 if self._in_use else 0
        self._has_reused |= bool(self._just_used) and not self._in_use
        self.expects_reuse = self._steps_since_reuse < _STEPS_TO_RULE_OUT_REUSE and bool(
            self._in_use or self._has_reused
        )
        # An evaluation with gradients on uses batches too, and a model may also be trained in that mode.
        trained = [batch for batch in self._in_use if not batch.evaluated] or self._in_use
        recent = [*self.kept, *trained][-_KEPT_FOR_REUSE:]
        is_needed = self._lost_the_trail or self.expects_reuse
        self.kept = [batch for batch in recent if is_needed and self._budget.bytes_of(batch) <= _MAX_BYTES_KEPT]
        self._lost_the_trail = False
        for batch in self.kept:
            batch.info.release_dataset()

    def forget_habits(self) -> None:
        """The next model may have another loop, and must not be taken to train on what this one left."""
        self._drop(lambda batch: batch.steps_waited > 0)
        self.kept, self._just_used, self._steps_since_reuse = [], [], 0
        self.expects_reuse = self._has_reused = self._lost_the_trail = False

    def drop_evaluated(self, loader: int | None) -> bool:
        """Let go of the batches that only an evaluation has used: those of one loader, or all. Return if any were."""
        count = len(self.waiting)
        self._drop(lambda batch: batch.evaluated and loader in (None, batch.info.loader))
        return len(self.waiting) < count

    def _drop(self, is_done: Callable[[Batch], bool]) -> None:
        for batch in [batch for batch in self.waiting if is_done(batch)]:
            self.waiting.remove(batch)
            self._budget.release(batch)
