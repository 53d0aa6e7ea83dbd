"""How near the numbers are to the ends of their dtypes. Its samples share the step's one host sync."""

import collections
import math

import torch
from torch import Tensor

from ddp_sentinel.compat.tensors import local, thinned
from ddp_sentinel.core.stats import NORM_LIMIT
from ddp_sentinel.node.counters import RankMetrics
from ddp_sentinel.probes.base import Probe

SAMPLE_EVERY = 50
_HALF = torch.finfo(torch.float16)
_SINGLE_MAX = torch.finfo(torch.float32).max
_SAMPLED_TENSORS = 32
_WARN_UNDER_BITS = {True: 4.0, False: 24.0}


def _some(tensors: list[Tensor]) -> list[Tensor]:
    return tensors[:: math.ceil(len(tensors) / _SAMPLED_TENSORS) or 1]


class RangeMonitor:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.autocast: torch.dtype | None = None
        self.in_half = False
        self._peak_share: float | None = None
        """The greatest gradient element over the norm, when last sampled."""
        self._next_sample = self._next_update_sample = 0
        self._before_update: list[tuple[Tensor, Tensor, Tensor]] = []
        self._samples: dict[str, Tensor] = {}
        self._recent: collections.deque[float] = collections.deque(maxlen=3)
        self._warned_at = math.inf

    def note_autocast(self) -> None:
        if torch.is_autocast_enabled(self._probe.device.type):
            self.autocast = torch.get_autocast_dtype(self._probe.device.type)

    def sample(self, step: int, scaled: bool) -> list[Tensor]:
        """Scalars on the device, whose values `read` wants back."""
        if step >= self._next_sample:
            self._next_sample = step + SAMPLE_EVERY
            gradients = [g for g in map(local, self._probe.gradients()) if g.numel() and g.is_floating_point()]
            in_half = any(gradient.dtype is torch.float16 for gradient in gradients) or self._probe.holds_fp16()
            self.in_half = in_half or self.autocast is torch.float16 or (scaled and self.autocast is None)
            if self.in_half and gradients:
                device = gradients[0].device
                ends = [end.float().to(device) for gradient in gradients for end in torch.aminmax(gradient)]
                values = torch.cat([thinned(gradient).float().to(device) for gradient in _some(gradients)])
                self._samples["peak"] = torch.stack(ends).abs().max()
                self._samples["underflow"] = (values.abs() < _HALF.smallest_normal).float().mean()
        return list(self._samples.values())

    def read(self, values: list[float], norm: float, scale: float, metrics: RankMetrics) -> None:
        """`norm` is this rank's, as scaled."""
        samples, self._samples = dict(zip(self._samples, values, strict=False)), {}
        if math.isfinite(samples.get("rounded", math.nan)):
            metrics.update_rounded_away_ratio = samples["rounded"]
        if not 0 < norm < math.inf or not math.isfinite(samples.get("peak", 0)):
            self._next_sample = 0 if "peak" in samples else self._next_sample
            return
        if "peak" in samples:
            self._peak_share = min(samples["peak"] / norm, 1.0) or None
            metrics.gradient_underflow_ratio = samples["underflow"]
        metrics.overflow_headroom_bits = self._headroom(norm, scale)

    def _headroom(self, norm: float, scale: float) -> float:
        if self.in_half and self._peak_share:
            return math.log2(_HALF.max / (norm * self._peak_share))
        return math.log2(min(NORM_LIMIT * (scale or 1) / norm, _SINGLE_MAX / norm))

    def warning(self, agreed_norm: float, scale: float) -> str | None:
        """Something to say when the worst rank's headroom is low and has shrunk again. A scaler keeps it low."""
        if scale or not 0 < agreed_norm < math.inf:
            return None
        self._recent.append(self._headroom(agreed_norm, scale))
        bits = max(self._recent)
        if bits >= _WARN_UNDER_BITS[self.in_half] or bits > self._warned_at - (1 if self.in_half else 4):
            return None
        self._warned_at = bits
        limit = "fp16's largest value" if self.in_half else "the point where their norm overflows fp32"
        return f"the gradients are {bits:.1f} bits from {limit}; lower the learning rate or the loss's weight"

    def before_update(self, step: int) -> None:
        if step < self._next_update_sample or self._probe.runs_update:  # Master weights lose no update.
            return
        self._next_update_sample = step + SAMPLE_EVERY
        in_bf16 = [p for p in self._probe.parameters() if p.dtype is torch.bfloat16 and p.grad is not None]
        self._before_update = [
            (parameter, thinned(parameter).clone(), thinned(parameter.grad) != 0)  # type: ignore[arg-type]
            for parameter in _some([p for p in in_bf16 if p.grad.layout is torch.strided])  # type: ignore[union-attr]
        ]

    def after_update(self) -> None:
        sampled, self._before_update = self._before_update, []
        if sampled:
            device = self._probe.device
            stuck = [((thinned(weight) == before) & pushed).sum().to(device) for weight, before, pushed in sampled]
            total = [pushed.sum().to(device) for *_, pushed in sampled]
            self._samples["rounded"] = torch.stack(stuck).sum() / torch.stack(total).sum()
