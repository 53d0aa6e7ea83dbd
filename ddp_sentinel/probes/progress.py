"""What a model's optimizers tell of the run: the learning rate, a load of their state, and the job's count of steps."""

import math
import weakref
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.probes.base import Probe


class OptimizerProgress:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._states: dict[int, int] = {}
        """The id of each optimizer's state, which `load_state_dict` replaces, by the id of the optimizer."""
        self._schedulers: weakref.WeakSet[Any] | None = None
        self._scheduler_lead = 0

    def read(self, *, is_first: bool) -> tuple[float, bool]:
        """After an update: the greatest learning rate, and whether a state was loaded for it. It never syncs."""
        highest, was_loaded = 0.0, False
        for optimizer in self._probe.optimizers:
            state = id(vars(optimizer).get("state"))
            was_loaded |= self._states.get(id(optimizer), state) != state
            self._states[id(optimizer)] = state
            for group in optimizer.param_groups:
                highest = max(highest, _number(group.get("lr"), may_sync=False))
        return highest, was_loaded or (is_first and self._updates(may_sync=False) > 1)

    def steps_before(self, step: int, skips: int) -> int:
        """How many steps the job took before our step 0, or 0 if nothing shows that it was resumed."""
        if updates := self._updates(may_sync=True):
            return updates + skips - step if updates > step + 1 else 0
        if not any("initial_lr" in group for o in self._probe.optimizers for group in o.param_groups):
            return 0
        if self._schedulers is None:
            self._schedulers = weakref.WeakSet(find_instances(lambda kind: issubclass(kind, LRScheduler)))
        ours = (s for s in self._schedulers if getattr(s, "optimizer", None) in self._probe.optimizers)
        count = max((getattr(scheduler, "last_epoch", 0) for scheduler in ours), default=0)
        # Accelerate steps a scheduler once for each rank, and some loops do so for each micro-batch.
        is_faster = any(steps > 0 and count % steps == 0 for steps in (step, step - skips))
        if count - step != self._scheduler_lead:  # A lead that stays is no faster count, also if it divides by chance.
            self._scheduler_lead = int(count) - step if count > step + 1 and not is_faster else 0
        return self._scheduler_lead

    def _updates(self, *, may_sync: bool) -> int:
        states = (next(iter(getattr(o, "state", {}).values()), None) for o in self._probe.optimizers)
        counts = [state.get("step") for state in states if isinstance(state, dict)]
        return int(max((_number(count, may_sync=may_sync) for count in counts), default=0))


def _number(value: Any, *, may_sync: bool) -> float:
    """0 for whatever is no finite number, or cannot be read."""
    if isinstance(value, Tensor) and value.numel() == 1 and (may_sync or value.is_cpu):
        value = local(value).item()
    return float(value) if isinstance(value, (float, int)) and math.isfinite(value) else 0.0
