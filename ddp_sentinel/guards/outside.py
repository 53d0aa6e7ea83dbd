"""Parameters that are trained with the model, but that its wrapper does not reduce: a loss's own, or an ignored one."""

import math
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.autograd import graph_leaves
from ddp_sentinel.compat.norms import is_finite, norm_of
from ddp_sentinel.core import policy
from ddp_sentinel.core.records import Fault
from ddp_sentinel.core.stats import ReducedStats
from ddp_sentinel.guards.base import Guard
from ddp_sentinel.probes.optimizers import parameters_of

_FIRST_SEARCHES, _SEARCH_EVERY = 2, 100


class OutsideGuard(Guard):
    """Its signal is 0 only if there are none. Their gradients are final only when backward has ended."""

    finding = policy.OUTSIDE

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._signals = 0
        self._groups: list[int] = []
        self._frozen: list[Tensor] = []
        """Those that would lie outside if they were unfrozen."""

    def signal(self) -> Tensor | None:
        groups = [len(group["params"]) for optimizer in self.probe.optimizers for group in optimizer.param_groups]
        has_changed = groups != self._groups or (self._frozen and [p for p in self._frozen if p.requires_grad])
        if self._signals < _FIRST_SEARCHES or self._signals % _SEARCH_EVERY == 0 or has_changed:
            self._search()
        self._signals, self._groups = self._signals + 1, groups
        if not self.probe.outside:
            return None
        norm = norm_of([p.grad for p in self.probe.outside if p.grad is not None], self.probe.device)
        return torch.ones((), device=self.probe.device) if norm is None else norm + 1

    def _search(self) -> None:
        """A leaf that no optimizer holds, such as an input or an unfrozen teacher, cannot harm the job."""
        covered = set().union(*(probe.covered() for probe in self.all_probes()))
        reached = {id(leaf) for leaf in graph_leaves(self.forwards.roots)} - covered
        if reached:
            self.updates.find_optimizers()
        own = [p for optimizer in self.probe.optimizers for p in parameters_of(optimizer) if id(p) not in covered]
        known = reached | set(map(id, self.probe.outside))
        others = [
            p for optimizer in self.updates.other_optimizers() for p in parameters_of(optimizer) if id(p) in known
        ]
        self._frozen = [parameter for parameter in own if not parameter.requires_grad]
        self.probe.outside = list({id(p): p for p in own + others if p.requires_grad}.values())

    def inspect(self, stats: ReducedStats) -> Fault | None:
        if stats.agreed.scale or math.isfinite(
            stats.own.signals[self.finding]
        ):  # An overflow is the scaler's to handle.
            return None
        bad = [
            parameter
            for parameter in self.probe.outside
            if parameter.grad is not None and not is_finite(parameter.grad)
        ]
        names = {id(shard.parameter): shard.name for shard in self.probe.shards()}
        described = [names.get(id(p)) or f"a parameter of shape {list(p.shape)} outside the model" for p in bad]
        return Fault(parameters=described) if bad else None
