"""A small job under real DeepSpeed on gloo ranks. Importing DeepSpeed is slow, so one set of ranks runs many jobs."""

import dataclasses
import os
import sys
import traceback

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from tests.support.jobs import NAN, ROWS, digest, rank
from tests.support.ranks import run_ranks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BAD_RANK, BAD_STEP, BAD_MICRO_BATCH, BAD_ROW = 1, 2, 1, 3


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Its shared-memory collectives would be compiled for minutes.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # Its CPU accelerator offers fp16 only on some processors, though torch computes it on all.
    type(deepspeed.accelerator.get_accelerator()).is_fp16_supported = lambda self: True
    return deepspeed


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.gain = nn.Linear(6, 11), nn.Linear(11, 3), nn.Parameter(torch.ones(1))

    def forward(self, x, level):
        hidden = F.dropout(self.first(x).tanh(), 0.2, self.training)  # reads the input
        return self.last(hidden) + (self.gain * level).sqrt()  # has no slope at 0


@dataclasses.dataclass
class DeepSpeedJob:
    stage: int
    dtype: str = "fp32"
    fault: str | None = None
    """`input`, `slope`, `loss` (whose gradients are finite), `spike` or `endless`."""
    accumulate: int = 2
    steps: int = 5
    config: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    calls_backward_itself: bool = False
    between_steps: object = None
    bad_step: int = BAD_STEP
    first_step: int = 0
    """The batches before it are passed over, while the schedule goes on as under a rollback from the step before."""
    clears_bad_step: bool = False
    """The loop has a check of its own."""
    enabled: bool = False
    """By `enable`, which then stays on, in place of `wrap`."""
    has_teacher: bool = False
    """A second engine with no optimizer, as a reference model has."""

    @property
    def bad_index(self):
        return (self.bad_step * self.accumulate + min(BAD_MICRO_BATCH, self.accumulate - 1)) * ROWS + BAD_ROW

    def loader(self):
        generator, size = torch.Generator().manual_seed(rank()), self.steps * self.accumulate * ROWS
        x, y = torch.randn(size, 6, generator=generator), torch.randn(size, 3, generator=generator)
        level, extra = torch.ones(size, 1), torch.zeros(size)
        if rank() == BAD_RANK and self.fault:
            where = slice(self.bad_index, None if self.fault == "endless" else self.bad_index + 1)
            field, value = {"slope": (level, 0), "loss": (extra, NAN), "spike": (y, 1e9)}.get(self.fault, (x, NAN))
            field[where] = value
        return DataLoader(TensorDataset(x.to(DTYPES[self.dtype]), level.to(DTYPES[self.dtype]), y, extra), ROWS)

    def engine(self, trains=True):
        torch.manual_seed(int(not trains))
        model = Net()
        groups = [{"params": [*model.first.parameters()]}, {"params": [*model.last.parameters(), model.gain]}]
        optimizer = torch.optim.AdamW(groups, 1e-2)
        config = {
            "train_micro_batch_size_per_gpu": ROWS,
            "gradient_accumulation_steps": self.accumulate,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": self.dtype == "bf16"},
            "fp16": {"enabled": self.dtype == "fp16", "initial_scale_power": 8},
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 64, "allgather_bucket_size": 64}
            | {"stage3_param_persistence_threshold": 4, "stage3_prefetch_bucket_size": 32},
        }
        for key, value in self.config.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        if not trains:
            return import_deepspeed().initialize(model=model.eval(), config=config)[0]
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return import_deepspeed().initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]

    def run(self, watched, leave_out=None):
        """Without `leave_out` a bad step is left to DeepSpeed."""
        if self.enabled:
            ddp_sentinel.enable()
        engine, incidents, halted = self.engine(), [], None
        teacher = self.engine(trains=False) if self.has_teacher else None
        if watched:
            others = [ddp_sentinel.of(ddp_sentinel.wrap(teacher))] if teacher else []
            sentinel = ddp_sentinel.of(engine if self.enabled else ddp_sentinel.wrap(engine, **self.options))
        try:
            for number, (x, level, y, extra) in enumerate(self.loader()):
                torch.manual_seed(number * 10 + rank())
                if number == 0 and self.first_step:
                    for _ in range(self.first_step - 1):
                        engine.lr_scheduler.step()
                if number // self.accumulate == leave_out or number // self.accumulate < self.first_step:
                    continue
                if self.between_steps and number % self.accumulate == 0:
                    self.between_steps(engine, number // self.accumulate)
                if teacher:
                    with torch.no_grad():
                        y = y + teacher(x, level)
                loss = F.mse_loss(engine(x, level).float(), y) + extra.sum()
                engine.scale(loss).backward() if self.calls_backward_itself else engine.backward(loss)
                if self.clears_bad_step and number == self.bad_step:
                    engine.zero_grad()
                    engine.optimizer.zero_grad()
                    continue
                engine.step()
                if watched and sentinel.last_incident not in (None, *incidents):
                    incidents.append(sentinel.last_incident)
        except ddp_sentinel.TrainingHalted as halt:
            halted = halt.incident
        with import_deepspeed().zero.GatheredParameters(list(engine.parameters()), enabled=self.stage == 3):
            weights = [parameter.detach().clone() for parameter in engine.parameters()]
        moments = [list(state.values()) for state in engine.basic_optimizer.state.values()]
        result = {
            "bits": digest(weights, moments, torch.get_rng_state()),
            "finite": all(bool(weight.isfinite().all()) for weight in weights),
            "rate": engine.get_lr(),
            "scale": getattr(engine.optimizer, "loss_scale", None),
            "skipped": engine.skipped_steps,
        }
        if watched:
            result |= {"incidents": incidents, "halted": halted, "step": sentinel.step}
            for each in (sentinel, *others):
                each.close()
        return result


def _run_all(runs):
    results = {}
    for key, (job, *how) in runs.items():
        try:
            results[key] = job.run(*how)
        except Exception:
            results[key] = traceback.format_exc()
        dist.barrier()
    return results


class Runs:
    """`runs` maps a key to a job and the arguments of its `run`. Indexing gives each rank's result."""

    def __init__(self, runs, world=2):
        self._ranks = run_ranks(world, _run_all, runs, timeout=800)
        self.log = self._ranks.log

    def __getitem__(self, key):
        results = [results[key] for results in self._ranks]
        assert not any(isinstance(result, str) for result in results), next(r for r in results if isinstance(r, str))
        return results
