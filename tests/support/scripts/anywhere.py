"""One job with one bad record, under each launcher: `anywhere.py HOW`. Only `enabled` ways import the sentinel."""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

BAD_INDEX = 1  # It is in step 0, and on two ranks in rank 1's batch.


class Records(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            print(f"a loader's worker has loaded the sentinel: {'ddp_sentinel.api' in sys.modules}\n", end="")
        return {"x": torch.full((4,), -1.0 if index == BAD_INDEX else 1 + index / 12)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return {"loss": self.layer(x.log()).square().mean()}


def loader(**options):
    sampler = DistributedSampler(Records(), shuffle=False) if dist.is_initialized() else None
    return DataLoader(Records(), 2, sampler=sampler, **options)


def loop(model, optimizer, batches, backward=lambda loss: loss.backward()):
    for batch in batches:
        optimizer.zero_grad()
        backward(model(**batch)["loss"])
        optimizer.step()
    finish(model)


def finish(model):
    print(f"weights are finite: {all(bool(p.isfinite().all()) for p in model.parameters())}\n", end="", flush=True)
    deadline = time.monotonic() + 120
    while not os.path.exists(os.environ.get("GATE", "/")) and time.monotonic() < deadline:
        time.sleep(0.02)
    if dist.is_initialized():
        dist.barrier()


def build():
    model = Net()
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def alone():
    batches = iter(loader(num_workers=1, multiprocessing_context="spawn"))  # It starts before there is a model.
    loop(*build(), batches)


def ddp(rank):
    model, optimizer = build()
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    loop(nn.parallel.DistributedDataParallel(model), optimizer, loader())
    dist.destroy_process_group()


def spawn():
    torch.multiprocessing.spawn(ddp, nprocs=2)


def enabled_spawn():
    import ddp_sentinel

    ddp_sentinel.enable(max_skips=3)
    spawn()


def slurm():
    ddp(int(os.environ["SLURM_PROCID"]))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*build())
    loop(model, optimizer, loader(), accelerator.backward)
    accelerator.end_training()


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", 2, 1, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True)
    Trainer(model := Net(), arguments, train_dataset=Records()).train()
    finish(model)


def lightning(devices):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        def train_dataloader(self):
            return loader()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", devices=int(devices), max_epochs=1, **quiet).fit(model := Module())
    finish(model)


def deepspeed(*_):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile C++ for minutes.
    model, optimizer = build()
    zero = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 4} | zero)
    for batch in loader():
        engine.backward(engine(**batch)["loss"])
        engine.step()
    finish(model)


def pipeline():
    from torch.distributed import pipelining
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    model = fully_shard(nn.Linear(4, 4), mesh=mesh["dp"])
    optimizer, is_last = torch.optim.SGD(model.parameters(), lr=0.01), dist.get_rank() == 1
    stage = pipelining.PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = pipelining.ScheduleGPipe(stage, 2, lambda output, x: (output - x.log()).square().mean())
    for batch in DataLoader(Records(), 2):
        optimizer.zero_grad()
        schedule.step(target=batch["x"]) if is_last else schedule.step(batch["x"])
        optimizer.step()
    finish(model)


@contextlib.contextmanager
def ray_cluster(**options):
    import ray

    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, **options)
    try:
        yield ray
    finally:
        ray.shutdown()


def ray_train():
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer, prepare_model

    def on_worker():
        model, optimizer = build()
        loop(prepare_model(model), optimizer, loader())

    with ray_cluster():
        run = RunConfig(storage_path=os.path.abspath("ray"))
        TorchTrainer(on_worker, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()


def enabled_ray_task():
    with ray_cluster(runtime_env={"worker_process_setup_hook": "ddp_sentinel.enable"}) as ray:
        print("the idle worker has torch:", ray.get(ray.remote(lambda: "torch" in sys.modules).remote(), timeout=200))
        ray.get(ray.remote(lambda: loop(*build(), loader())).remote(), timeout=200)


if __name__ == "__main__":
    how, *rest = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
    globals()[how](*rest)
