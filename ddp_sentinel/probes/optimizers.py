"""How a model gets its updates: which optimizers hold it, and whether the loop has cleared or used its gradients."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.norms import is_finite, norm_of
from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.core.step import Skip
from ddp_sentinel.probes.base import Probe


def parameters_of(optimizer: Any) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class UpdateTracker:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._strangers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._searched = False
        self._never_stepped: set[int] = set()
        self._weights_version: int | None = None
        self.in_backward = False
        self.captured: weakref.WeakSet[Any] = weakref.WeakSet()
        """The optimizers whose step a CUDA graph holds. Its replays run no hook."""

    def is_owner(self, optimizer: Any) -> bool:
        if optimizer in self._probe.optimizers:
            self._never_stepped.discard(id(optimizer))
            return True
        if self._strangers.get(optimizer) == len(optimizer.param_groups):
            return False
        ours = {id(shard.parameter) for shard in self._probe.shards()}
        if any(id(parameter) in ours for parameter in parameters_of(optimizer)):
            self._probe.optimizers.add(optimizer)
            self._probe.forget_parameters()  # A new optimizer may come with new ones.
            return True
        self._strangers[optimizer] = len(optimizer.param_groups)
        return False

    def find_optimizers(self) -> None:
        """Learn of the optimizers that have not stepped yet. Only the first call searches."""
        if not self._searched:
            for optimizer in find_instances(lambda kind: issubclass(kind, torch.optim.Optimizer)):
                is_new = getattr(optimizer, "param_groups", None) and optimizer not in self._probe.optimizers
                if is_new and self.is_owner(optimizer):
                    self._never_stepped.add(id(optimizer))
            self._searched = True

    def other_optimizers(self) -> list[Any]:
        return list(self._strangers)

    def note_in_backward(self) -> None:
        self.in_backward = True
        if self._probe.sync is not None:  # The optimizer may clear the gradients before the probe sees them.
            self._probe.sync.note(reduces=False)

    def run_in_backward(self) -> bool:
        self.in_backward |= self._probe.updates_in_backward()
        return self.in_backward

    def are_by_hand(self) -> bool:
        """For gradients that were cleared before any optimizer has stepped. They may be the first of two passes."""
        if not self._probe.optimizers:
            self.find_optimizers()
        return self.in_backward or not self._probe.optimizers

    def obstacle(self) -> str | None:
        """Why this model's update cannot be left out, if it cannot."""
        if not self._probe.optimizers:
            self.find_optimizers()
        if self.run_in_backward():
            return "the optimizer runs inside backward, so the weights have already changed"
        if any(map(self._may_step_unseen, self._probe.optimizers)):
            return "the optimizer's step may run inside a CUDA graph, which nothing can stop"
        if not self._probe.optimizers and any(parameter.requires_grad for parameter in self._probe.parameters()):
            return "no torch.optim optimizer holds the model's parameters"
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._probe.optimizers):
            return "LBFGS changes the weights and its history between the evaluations of one step"
        return None

    def _may_step_unseen(self, optimizer: Any) -> bool:
        """One that has never stepped in sight may have been captured before the model was wrapped."""
        if optimizer in self.captured:
            return True
        can_be_captured = all(group.get("capturable", True) for group in optimizer.param_groups)
        if id(optimizer) not in self._never_stepped or not can_be_captured or self._probe.device.type != "cuda":
            return False
        return bool(find_instances(lambda kind: issubclass(kind, torch.cuda.CUDAGraph)))

    def gradients_were_kept(self, skip: Skip | None) -> bool:
        """For a backward that follows a checked one with no update between: is it accumulation, or a new step?"""
        if self.in_backward or (not self._probe.optimizers and self._weights_version != self._version()):
            return False
        return self.has_nonzero_gradients() if skip and not skip.gradients_were_zero else bool(self._probe.gradients())

    def has_bad_gradients(self, limit: float = math.inf) -> bool:
        """Syncs with the device. For a sharded model it runs a collective, since a NaN may be in one shard only."""
        probe, is_bad = self._probe, False
        with console.best_effort("checking the gradients at the update", protects=True):
            gradients = probe.gradients() + [p.grad for p in probe.outside if p.grad is not None]
            norm = norm_of(gradients, probe.device)
            is_bad = norm is not None and not is_finite(norm) and not all(map(is_finite, gradients))
            is_bad |= norm is not None and limit < math.inf and float(norm) >= limit
        return bool(probe.collectives.all_reduce_max(is_bad)[0]) if probe.sharded else is_bad

    def has_nonzero_gradients(self) -> bool:
        """Syncs with the device."""
        gradients = self._probe.gradients() + [p.grad for p in self._probe.outside if p.grad is not None]
        return any(bool(local(gradient).any()) for gradient in gradients)

    def note_weights(self) -> None:
        """Without an optimizer, only the weights' versions show an update."""
        if not self._probe.optimizers:
            self._weights_version = self._version()

    def _version(self) -> int | None:
        return None if self._probe.sharded else sum(p._version for p in self._probe.parameters() if p.requires_grad)
