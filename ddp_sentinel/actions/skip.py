"""What a skipped update needs, beside not running the optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.norms import is_finite, norm_of
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.core.step import StepState
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.probes.optimizers import parameters_of


def applies_to(optimizer: Any, step: StepState, *, owns_model: bool, owns_any: bool) -> bool:
    if step.skip is None or owns_model:
        return step.skip is not None
    # Parameters outside the model, such as a loss's own, may have shared the bad backward or its activations.
    shared = [parameter for parameter in parameters_of(optimizer) if id(parameter) in step.skip.related]
    return bool(shared and step.skip_is_fresh) or bool(
        with_bad_gradients(shared if owns_any else parameters_of(optimizer))
    )


def with_bad_gradients(parameters: Iterable[Tensor]) -> list[Any]:
    """Syncs with the device, and for each tensor only if their norm is not finite."""
    gradients = {parameter: gradient for parameter in parameters if (gradient := parameter.grad) is not None}
    norm = norm_of(gradients.values(), next(iter(gradients.values())).device) if gradients else None
    return [] if norm is None or is_finite(norm) else [p for p, grad in gradients.items() if not is_finite(grad)]


def zero_gradients(optimizer: Any) -> None:
    """Zeros and not None, since the loop may still read them. A NaN left there could reach a later step."""
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None:
            parameter.grad.detach().zero_()


class WeightBackup:
    """A loop such as SAM's adds the bad gradients to the weights itself, before the optimizer's step."""

    def __init__(self, probe: Probe, max_bytes: float) -> None:
        trained = [parameter for parameter in (*probe.parameters(), *probe.outside) if parameter.requires_grad]
        self._parameters = trained if sum(local(parameter).nbytes for parameter in trained) <= max_bytes else []
        self._copies = [local(parameter).to("cpu", copy=True) for parameter in self._parameters]

    def restore_if_non_finite(self) -> None:
        """Syncs with the device."""
        if not all(map(is_finite, self._parameters)):
            with torch.no_grad():
                for parameter, copy in zip(self._parameters, self._copies, strict=True):
                    local(parameter).copy_(copy)
