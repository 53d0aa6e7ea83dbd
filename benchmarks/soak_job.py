"""One short training run with planted faults, and its reference: no sentinel, and the bad steps left out by hand."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, StackDataset

import ddp_sentinel
from ddp_sentinel import Incident, console

WRAPPERS = ("ddp", "ddp with bucket views", "fsdp1", "fsdp2", "hybrid fsdp2")
ROWS = 4
# The field of one record that each fault sets, and to what.
_PLANTS = {
    "NaN input": ("x", math.nan),
    "inf target": ("target", math.inf),
    "exp overflows in forward": ("boost", 200.0),
    "0 / 0 in the loss": ("count", 0.0),
    "sqrt at 0 in backward": ("gate", 0.0),
    "the norm overflows": ("weight", 1e27),
}
TRANSIENT = "a gradient is spoiled once"
CAUSES = (*_PLANTS, TRANSIENT)


class Fault(NamedTuple):
    step: int
    micro_batch: int
    row: int
    ranks: tuple[int, ...]
    cause: str


class Episode(NamedTuple):
    seed: int
    wrapper: str
    steps: int
    micro_batches: int
    syncs_every_micro_batch: bool
    faults: tuple[Fault, ...]

    def index_of(self, fault: Fault) -> int:
        return (fault.step * self.micro_batches + fault.micro_batch) * ROWS + fault.row


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Tanh(), nn.Dropout(0.1))
        self.second = nn.Linear(10, 1)

    def forward(self, x: Tensor, boost: Tensor) -> Tensor:
        return (self.second(self.first(x)).squeeze(1) + boost).exp()


def _loss(output: Tensor, batch: dict[str, Tensor]) -> Tensor:
    errors = (output - batch["target"]).square() * batch["count"] / batch["count"]
    return (errors * batch["weight"] + (output * batch["gate"]).sqrt()).mean()


def _records(episode: Episode, planted: bool) -> StackDataset:
    count = episode.steps * episode.micro_batches * ROWS
    random = torch.Generator().manual_seed(episode.seed + dist.get_rank())
    fields = {name: torch.ones(count) for name in ("count", "gate", "weight")} | {"boost": torch.zeros(count)}
    fields |= {"x": torch.randn(count, 6, generator=random), "target": torch.randn(count, generator=random)}
    for fault in episode.faults:
        if planted and dist.get_rank() in fault.ranks and fault.cause != TRANSIENT:
            field, value = _PLANTS[fault.cause]
            fields[field][episode.index_of(fault)] = value
    return StackDataset(**fields)


def parallel(model: nn.Module, wrapper: str, mesh: DeviceMesh) -> nn.Module:
    if wrapper.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view="views" in wrapper)
    if wrapper == "fsdp1":
        model.first = FullyShardedDataParallel(model.first, device_id=torch.device("cpu"))
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    fully_shard(model.first, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def syncing(model: Any, syncs: bool) -> contextlib.AbstractContextManager:
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(syncs)
        return contextlib.nullcontext()
    return contextlib.nullcontext() if syncs else model.no_sync()


def _train(episode: Episode, mesh: DeviceMesh, watched: bool) -> tuple[list[Tensor], list[Incident]]:
    torch.manual_seed(episode.seed)
    model, incidents = parallel(Model(), episode.wrapper, mesh), []
    sentinel = ddp_sentinel.of(ddp_sentinel.wrap(model)) if watched else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    batches, faults = iter(DataLoader(_records(episode, watched), ROWS)), {f.step: f for f in episode.faults}
    for step in range(episode.steps):
        fault, buffers = faults.get(step), [buffer.clone() for buffer in model.buffers()]
        spoils = watched and fault and fault.cause == TRANSIENT and dist.get_rank() in fault.ranks
        for micro_batch in range(episode.micro_batches):
            batch = next(batches)
            with syncing(model, episode.syncs_every_micro_batch or micro_batch == episode.micro_batches - 1):
                output = model(batch["x"], batch["boost"])
                if spoils and micro_batch == fault.micro_batch:
                    output.register_hook(lambda gradient: gradient * math.nan)
                _loss(output, batch).backward()
        if watched or not fault:
            optimizer.step()
        else:
            for buffer, before in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(before)
        optimizer.zero_grad()
        if sentinel and sentinel.last_incident and not (incidents and incidents[-1] is sentinel.last_incident):
            incidents.append(sentinel.last_incident)
    if sentinel:
        sentinel.close()
    state = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
    return [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach() for tensor in state], incidents


class Outcome(NamedTuple):
    incidents: list[Incident]
    equals_reference: bool
    own_failures: int


class Rank:
    def __init__(self) -> None:
        ranks = dist.get_world_size()
        self._meshes = {"fsdp2": init_device_mesh("cpu", (ranks,))}
        if ranks == 4:
            self._meshes["hybrid fsdp2"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

    def run(self, episode: Episode) -> Outcome:
        mesh, failures = self._meshes.get(episode.wrapper), console.error_count
        reference, _ = _train(episode, mesh, watched=False)
        state, incidents = _train(episode, mesh, watched=True)
        equal = all(torch.equal(ours, theirs) for ours, theirs in zip(state, reference, strict=True))
        return Outcome(incidents, equal, console.error_count - failures)
