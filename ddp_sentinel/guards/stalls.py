"""Learning that has stalled in 16 bits: gradients that vanish, and updates that rounding takes away.

Each check leaves one scalar for the step's host sync, and reads more only if that is set.
"""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from ddp_sentinel import console
from ddp_sentinel.compat.tensors import LOW_PRECISION, in_memory_order, thinned
from ddp_sentinel.probes.base import Probe, Shard

EVERY = 50
_VALUES, _FEWEST_VALUES = 64, 4
_STUCK_SHARE, _VANISHED_SHARE = 0.9, 0.25
_VANISHED = 2.0**-20
"""Under this fp16 has four bits left."""
_KEEPS_REMAINDER = re.compile("kahan|compens|master|fp32|residual|remainder", re.IGNORECASE)


class _Weights(NamedTuple):
    names: list[str]
    values: Tensor
    are_pushed: Tensor
    """Whether each had a gradient."""
    owners: Tensor
    """The index of each one's name."""
    rate: float


class StallMonitor:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.updates = 0
        self._next = 1  # No optimizer is known before the first update.
        self._earlier: _Weights | None = None
        self._highest_rate = 0.0
        self._had_vanished = False
        self._peaks: tuple[list[str], Tensor] | None = None
        self._stuck: tuple[list[str], Tensor] | None = None
        self._dtype = torch.bfloat16
        self._has_warned: set[str] = set()

    def sample(self, *, in_half: bool) -> list[Tensor]:
        """After a backward. Scalars on the device, whose values `read` wants back. Most steps have none."""
        self._peaks = self._stuck = None
        if self.updates < self._next:
            return []
        self._next = self.updates + EVERY
        if not in_half and {parameter.dtype for parameter in self._probe.parameters()}.isdisjoint(LOW_PRECISION):
            return []
        shards = [shard for shard in self._probe.shards() if _is_readable(shard)]
        flags = [torch.zeros((), device=self._probe.device)] * 2
        if in_half and shards and "gradients" not in self._has_warned:
            peaks = torch.stack([_peak(shard.gradient).to(self._probe.device) for shard in shards])  # type: ignore[arg-type]
            self._peaks, flags[0] = ([shard.name for shard in shards], peaks), _have_vanished(peaks)
        if "weights" not in self._has_warned:
            self._stuck = self._compare_weights(shards)
            flags[1] = flags[1] if self._stuck is None else self._stuck[1].any()
        return flags if self._peaks or self._stuck else []

    def _compare_weights(self, shards: list[Shard]) -> tuple[list[str], Tensor] | None:
        shards = [shard for shard in shards if shard.weight.dtype in LOW_PRECISION]
        if not shards or self._probe.runs_update:  # Master weights lose no update.
            return None
        rates, earlier = self._rates(), self._earlier
        shards = [shard for shard in shards if rates.get(id(shard.parameter))]
        now = self._earlier = self._weights_of(shards, max(rates.values(), default=0.0)) if shards else None
        if now is None:
            return None
        self._highest_rate, self._dtype = max(self._highest_rate, now.rate), shards[0].weight.dtype
        if earlier is None or earlier.names != now.names or earlier.values.shape != now.values.shape:
            return None
        # A warm-up and the end of a decay are meant to move little.
        if not self._highest_rate / 2 <= now.rate <= earlier.rate or not now.rate:
            return None
        pushed = now.are_pushed & earlier.are_pushed
        counts = now.values.new_zeros(2, len(now.names))
        total, stuck = counts.index_add_(
            1, now.owners, torch.stack([pushed, pushed & (now.values == earlier.values)]).float()
        )
        return now.names, (total >= _FEWEST_VALUES) & (stuck >= _STUCK_SHARE * total)

    def _rates(self) -> dict[int, float]:
        """By the id of each parameter whose optimizer writes its update straight into it."""
        return {
            id(parameter): float(group.get("lr") or 0)
            for optimizer in self._probe.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if not any(_KEEPS_REMAINDER.search(str(key)) for key in optimizer.state.get(parameter, ()))
        }

    def _weights_of(self, shards: list[Shard], rate: float) -> _Weights:
        device = self._probe.device
        weights = [thinned(shard.weight, _VALUES).to(device) for shard in shards]
        gradients = [thinned(shard.gradient, _VALUES).to(device) for shard in shards]  # type: ignore[arg-type]
        owners = torch.tensor([at for at, part in enumerate(weights) for _ in range(len(part))], device="cpu")
        values, are_pushed = torch.cat(weights).float(), torch.cat(gradients) != 0
        return _Weights(
            [shard.name for shard in shards], values, are_pushed, owners.to(device, non_blocking=True), rate
        )

    def read(self, flags: list[float], loss: float, scale: float) -> str | None:
        """Something to warn of. Syncs with the device only then."""
        if not flags:
            return None
        had_vanished, self._had_vanished = self._had_vanished, bool(flags[0]) and loss != 0
        if self._peaks and had_vanished and self._had_vanished:  # Layers behind a zero init start with none.
            self._has_warned.add("gradients")
            cure = "train in bf16, or run these layers in fp32" if scale else "use a GradScaler, or train in bf16"
            names = _those(self._peaks[0], self._peaks[1] < _VANISHED)
            return f"the gradients of {names} underflow in fp16, so they learn little or nothing. Next: {cure}"
        if self._stuck and flags[1]:
            self._has_warned.add("weights")
            dtype = "bf16" if self._dtype is torch.bfloat16 else "fp16"
            return (
                f"{_those(*self._stuck)} did not move in {EVERY} steps with gradients: {dtype} rounds the updates "
                "away. Next: keep these weights in fp32 and use autocast, or use an optimizer with master weights, "
                "Kahan summation or stochastic rounding"
            )
        return None


def _is_readable(shard: Shard) -> bool:
    weight, gradient = shard.weight, shard.gradient
    is_dense = gradient is not None and gradient.shape == weight.shape and gradient.is_floating_point()
    return is_dense and weight.numel() > 0 and weight.element_size() > 1 and weight.untyped_storage().nbytes() > 0


def _peak(gradient: Tensor) -> Tensor:
    return torch.stack(torch.aminmax(in_memory_order(gradient))).abs().max().float()


def _have_vanished(peaks: Tensor) -> Tensor:
    """A branch that is not used has a gradient of 0 too, but then the others are far from the limit."""
    is_tiny = (peaks > 0) & (peaks < torch.finfo(torch.float16).smallest_normal)
    return ((peaks < _VANISHED).float().mean() >= _VANISHED_SHARE) & (is_tiny.any() | (peaks == 0).all())


def _those(names: list[str], chosen: Tensor) -> str:
    return console.some([name for name, is_chosen in zip(names, chosen.tolist(), strict=True) if is_chosen], 3)
