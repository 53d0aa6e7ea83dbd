"""This rank's side of the check for drift: checksums of the weights that other ranks hold too. No collective."""

import numbers
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_sentinel.compat.fingerprint import fingerprint
from ddp_sentinel.compat.norms import wide_dtype
from ddp_sentinel.probes.base import Probe, Shard

_EXPERT_MARKS = {"allreduce": False, "expert": True, "skip_allreduce": True}
"""How Megatron and DeepSpeed, fairseq, and Tutel mark a parameter that each rank has its own of."""
_SETTINGS = {"lr": "learning rates", "weight_decay": "weight decays", "momentum": "momenta"}


def is_expert(parameter: Tensor) -> bool:
    marks = vars(parameter)
    return bool(marks) and any(marks.get(name) is value for name, value in _EXPERT_MARKS.items())


class ReplicatedWeights:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._frozen: dict[str, int] | None = None
        """The checksums of the frozen parameters before the first step, until they have been looked at again."""
        self._own: set[str] = set()
        """Parameters that the rank's own data writes to, with no gradient."""
        self.part: tuple[int, ...] = ()

    @property
    def ceiling(self) -> int:
        """A checksum is less than this, so that it is exact as a float."""
        return 1 << (48 if wide_dtype(self._probe.device) is torch.float64 else 23)

    def _shards(self) -> Iterator[Shard]:
        groups = {}
        for shard, group in self._probe.replicated():
            groups[id(group)] = group
            if shard.name not in self._own and not is_expert(shard.parameter):
                yield shard
        self.part = tuple(min(dist.get_process_group_ranks(group)) for group in groups.values())

    def before_training(self) -> None:
        """Syncs with the device if some parameters are frozen."""
        self._frozen = self._table([shard for shard in self._shards() if not shard.parameter.requires_grad])
        renormed = [m.weight for m in self._probe.module.modules() if vars(m).get("max_norm") and hasattr(m, "weight")]
        self._own = {shard.name for shard in self._shards() if any(shard.parameter is weight for weight in renormed)}

    def checksum(self) -> Tensor | None:
        """A float from 1 to the ceiling, on the device. None if this rank has no replica."""
        if frozen := self._frozen:
            now = self._table([s for s in self._shards() if s.name in frozen and not s.parameter.requires_grad])
            self._own, self._frozen = self._own | {name for name in now if now[name] != frozen[name]}, None
        if not (weights := [shard.weight for shard in self._shards()]):
            return None
        device = self._probe.device
        return ((fingerprint(weights, device) >> 15) % (self.ceiling - 1) + 1).to(wide_dtype(device))

    def table(self) -> dict[str, int]:
        """A checksum for each parameter. Syncs with the device."""
        return self._table(list(self._shards()))

    def _table(self, shards: list[Shard]) -> dict[str, int]:
        sums = [fingerprint([shard.weight], self._probe.device) for shard in shards]
        return dict(zip((shard.name for shard in shards), torch.stack(sums).tolist() if sums else [], strict=True))

    def gradients(self) -> int:
        """Of those that the wrapper has reduced. Syncs with the device."""
        covered = self._probe.covered()
        reduced = [s.gradient for s in self._shards() if s.gradient is not None and id(s.parameter) in covered]
        return int(fingerprint(reduced, self._probe.device))

    def settings(self) -> dict[str, list[float]]:
        groups = [group for optimizer in self._probe.optimizers for group in optimizer.param_groups]
        found = {title: [group.get(key) for group in groups] for key, title in _SETTINGS.items()}
        return {
            title: sorted(float(value) for value in values if isinstance(value, (numbers.Real, Tensor)))
            for title, values in found.items()
        }
