"""Finds the line of an optimizer's `step` that spoiled the weights.

The gradients of that update are gone. So `step` runs again on mended weights and stand-in gradients, and its line is
named only if it spoils the same values as the real update did.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.autograd import set_gradient, set_gradients_aside
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.compat.trees import instances_in
from ddp_sentinel.diagnosis import advice, origin
from ddp_sentinel.diagnosis.case import Case, Conclusion
from ddp_sentinel.probes.optimizers import parameters_of
from ddp_sentinel.replay import attributes
from ddp_sentinel.replay.events import Event
from ddp_sentinel.replay.lockstep import Lockstep
from ddp_sentinel.replay.program import run_call
from ddp_sentinel.replay.replayer import Replayer
from ddp_sentinel.replay.tracer import Tracer

_ORDINARY = 0.01


def find_origin(case: Case, conclusion: Conclusion, replayer: Replayer, lockstep: Lockstep) -> None:
    """Every rank calls this, since a `step` may run collectives."""
    optimizers = sorted(case.context.probe.optimizers, key=lambda o: (type(o).__name__, len(list(parameters_of(o)))))
    for optimizer in optimizers:
        rerun = _StandInStep(optimizer, replayer)
        rerun.count_back()
        for gradients, zeroed in (("ordinary gradients", False), ("gradients of zero", True)):
            tracer = Tracer({}, [], [], frozenset(), loss_counts=False)
            births = rerun.births(tracer, zeroed=zeroed)
            own = next((birth for birth in births if birth.source in ("op", "hidden")), None)
            if not lockstep.vote("the update repeats", own is not None)[0]:
                continue
            conclusion.reproduced = own is not None
            conclusion.guilty &= own is not None or not births  # The others got their result from that rank.
            if own is not None and conclusion.guilty:
                _describe(conclusion, own, tracer, f"{type(optimizer).__name__}.step() does it again on {gradients}")
            return


def _describe(conclusion: Conclusion, birth: Event, tracer: Tracer, evidence: str) -> None:
    culprit = conclusion.culprit
    found = origin.as_origin(birth, tracer)
    assert found is not None
    found.stage, culprit.origin, culprit.chain = "optimizer", found, [found]
    was_explained = culprit.stage == "optimizer"
    culprit.stage, culprit.verdict = "optimizer", "numerics"
    culprit.reason = f"{culprit.reason if was_explained else 'the weights are non-finite after an update'}; {evidence}"
    if found.file and (mend := advice.mend_for(birth)):
        culprit.advice = f"{mend}, and resume from the last checkpoint"


class _StandInStep:
    def __init__(self, optimizer: Any, replayer: Replayer) -> None:
        self._optimizer, self._replayer = optimizer, replayer
        self._parameters = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        self._rewound: list[tuple[Any, Any, Any]] = []

    def count_back(self) -> None:
        """Learn from one more step how its counters stood before the last."""
        before = [(owner, key, _number(owner[key])) for owner, key in self._counters()]
        after: list[Any] = []
        self._run(
            Tracer({}, [], [], frozenset(), False), False, lambda: after.extend(_number(o[k]) for o, k, _ in before)
        )
        steps = zip(before, after, strict=False)
        self._rewound = [(owner, key, max(0, 2 * then - now)) for (owner, key, then), now in steps if now > then]

    def births(self, tracer: Tracer, *, zeroed: bool) -> list[Event]:
        """Those of a parameter that the step leaves bad just where it is bad now."""
        masks = [(local(p), mask) for p in self._parameters if (mask := ~local(p).isfinite()).any()]

        def compare() -> None:
            for weight, mask in masks:
                if torch.equal(~weight.isfinite(), mask):
                    tracer.bad_gradient(weight)
                    chains = origin.births(tracer.spoiled).values() if tracer.spoiled else ()
                    # All state was mended, so a bad value from outside is a constant that the step has written.
                    found.extend(chain[chain[0].source == "outside" and len(chain) > 1] for chain in chains)
                    tracer.spoiled = None

        found: list[Event] = []
        self._run(tracer, zeroed, compare)
        return found

    def _counters(self) -> Iterator[tuple[Any, Any]]:
        optimizer = self._optimizer
        for owner in (vars(optimizer), *optimizer.param_groups, *optimizer.state.values()):
            for key, value in owner.items() if isinstance(owner, dict) else ():
                if type(value) is int or (key == "step" and isinstance(value, Tensor) and value.numel() == 1):
                    yield owner, key

    def _run(self, tracer: Tracer, zeroed: bool, inspect_result: Any) -> None:
        optimizer = self._optimizer
        step = inspect.unwrap(type(optimizer).step)  # No hook and no scheduler is to hear of it.

        def prepare(patches: Patches) -> None:
            attributes.keep([optimizer], patches)
            set_gradients_aside(self._parameters, patches)
            for parameter in self._parameters:
                patches.on_undo(functools.partial(setattr, parameter, "data", parameter.data))
                set_gradient(parameter, _gradient_for(parameter, zeroed))
                local(parameter).nan_to_num_(_ORDINARY, _ORDINARY, -_ORDINARY)
            for tensor in instances_in(list(optimizer.state.values())):
                if tensor.is_floating_point():
                    local(tensor).nan_to_num_(0.0, 0.0, 0.0)
            for owner, key, count in self._rewound:
                owner[key] = torch.full_like(owner[key], count) if isinstance(owner[key], Tensor) else count

        self._replayer.run_function(prepare, lambda: run_call(step, (optimizer,), {}), inspect_result, tracer)


def _gradient_for(parameter: Tensor, zeroed: bool) -> Tensor:
    """With `zeroed`, it is 0 where the weight is bad. It is the same on every rank, as a reduced one is."""
    gradient = torch.zeros_like(parameter)
    values = torch.randn(local(gradient).shape, generator=torch.Generator().manual_seed(0)) * _ORDINARY
    local(gradient).copy_(values).masked_fill_(~local(parameter).isfinite() & zeroed, 0)
    return gradient


def _number(counter: Any) -> Any:
    return counter.item() if isinstance(counter, Tensor) else counter
