"""A small job under torch.distributed.pipelining, on two ranks of stages, each of which may have replicas."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from tests.support.jobs import NAN, digest

ROWS, MICRO_BATCHES, WIDTH, STEPS = 8, 4, 6, 4
BAD_STEP, BAD_ROW, BAD_MICRO_BATCH = 2, 5, 2
BAD_INDEX = BAD_STEP * ROWS + BAD_ROW
ONE_STAGE_A_RANK = ("GPipe", "1F1B")
needs_pipelines_on_gloo = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="torch 2.9's first message between stages aborts gloo, with no sentinel too"
)


class Block(nn.Module):
    """Its `fault` strikes at one call."""

    def __init__(self):
        super().__init__()
        self.layer, self.fault, self.calls = nn.Linear(WIDTH, WIDTH), None, 0

    def forward(self, x):
        hidden = self.layer(x).tanh()
        self.calls += 1
        if self.calls != BAD_MICRO_BATCH + 1 or not self.fault:
            return hidden
        return (hidden * 0).log() if self.fault == "forward" else hidden + (hidden * 0).sqrt()


@dataclasses.dataclass
class PipelineJob:
    schedule: str = "1F1B"
    wrapper: str = "plain"
    fault: str | None = None
    """`input`, `target`, `forward` or `backward`. It strikes in the last pipeline only."""
    stage: int = 0
    endless: bool = False
    frozen_first: bool = False
    evaluates: bool = False
    passes: int = 1
    """Steps of the schedule for each update."""
    scaled: bool = False
    clears_bad_step: bool = False
    wraps_stages: bool = False
    options: dict = dataclasses.field(default_factory=dict)

    def build(self, mesh, scaler):
        here, count = mesh["pp"].get_local_rank(), 2 if self.schedule in ONE_STAGE_A_RANK else 4
        indices = [here, 3 - here] if self.schedule == "ZBVZeroBubble" else range(here, count, 2)
        blocks, stages = {}, []
        for index in indices:
            torch.manual_seed(index)
            module = blocks[index] = Block().requires_grad_(index > 0 or not self.frozen_first)
            if self.wrapper == "ddp" and module.layer.weight.requires_grad:
                module = DistributedDataParallel(module, process_group=mesh["dp"].get_group())
            elif self.wrapper == "fsdp2":
                fully_shard(module, mesh=mesh["dp"])
            # Inferring shapes would run a forward whose backward DDP never sees.
            shapes = [
                torch.empty(ROWS // MICRO_BATCHES, WIDTH, requires_grad=at > self.frozen_first)
                for at in (index, index + 1)
            ]
            given = shapes if self.wrapper == "ddp" else ()
            stages.append(
                pipelining.PipelineStage(
                    module, index, count, torch.device("cpu"), *given, group=mesh["pp"].get_group()
                )
            )
        kind = getattr(pipelining, f"Schedule{self.schedule}")
        return (
            blocks,
            kind(stages[0] if count == 2 else stages, MICRO_BATCHES, lambda *pair: scaler.scale(F.mse_loss(*pair))),
            count,
        )

    def loader(self, mesh, is_faulty):
        generator = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
        x, y = (torch.randn(STEPS * ROWS, WIDTH, generator=generator) for _ in range(2))
        if is_faulty and self.fault in ("input", "target"):
            (x if self.fault == "input" else y)[BAD_INDEX : None if self.endless else BAD_INDEX + 1] = NAN
        return DataLoader(TensorDataset(x, y), ROWS)

    def run(self, watched=True, leave_out=None):
        mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
        scaler = torch.amp.GradScaler("cpu", enabled=self.scaled)
        scaler.scale(torch.ones(()))  # A stage with no loss would never set it up.
        blocks, schedule, count = self.build(mesh, scaler)
        if watched:
            ddp_sentinel.wrap(blocks[min(blocks)] if self.wraps_stages else schedule, **self.options)
            sentinel = ddp_sentinel.of(blocks[min(blocks)])
        parameters = [parameter for block in blocks.values() for parameter in block.parameters()]
        optimizer = torch.optim.AdamW(parameters, 1e-2) if parameters[-1].requires_grad else None
        is_faulty, incidents, halted = mesh["dp"].get_local_rank() == mesh["dp"].size() - 1, [], None
        try:
            for step, (x, y) in enumerate(self.loader(mesh, is_faulty)):
                if step // self.passes == leave_out:
                    continue
                for index, block in blocks.items():
                    strikes = (
                        is_faulty and (step, index) == (BAD_STEP, self.stage) and self.fault in ("forward", "backward")
                    )
                    block.calls, block.fault = 0, self.fault if strikes else None
                inputs, target = [x] * (0 in blocks), y if count - 1 in blocks else None
                schedule.step(*inputs, target=target, losses=[])
                if self.clears_bad_step and step == BAD_STEP:
                    optimizer.zero_grad()
                elif optimizer and (step + 1) % self.passes == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                if self.evaluates:
                    with torch.no_grad():
                        schedule.eval(*[x * NAN for x in inputs], target=target)
                if watched and sentinel.last_incident not in (None, *incidents):
                    incidents.append(sentinel.last_incident)
        except ddp_sentinel.TrainingHalted as halt:
            halted = halt.incident
        moments = [list(state.values()) for state in optimizer.state.values()] if optimizer else []
        result = {"bits": digest(parameters, moments), "incidents": incidents, "halted": halted, "stages": list(blocks)}
        if watched:
            result["step"] = sentinel.step
            sentinel.close()
        return result
