"""The model and the text of train.py, with no bad record and one fault in the loop. This too is plain PyTorch.

sentinel-run --nproc 4 examples/faults.py divergence                      # a warning, skips, and then a halt
sentinel-run --nproc 4 --drift-every 20 examples/faults.py drift          # the odd rank and the cause are named
sentinel-run --nproc 4 --rollback-every 20 examples/faults.py bad-weight  # all ranks go back, and training goes on
"""

import argparse
import collections
import itertools
import math
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from train import ShardedText, Transformer, endless_batches, pick_device, weighted_loss, write_shards

FAULT_STEP = 50


def inject(fault: str, step: int, model: Transformer, optimizer: torch.optim.Optimizer) -> None:
    """Called before each step."""
    (group,) = optimizer.param_groups
    if fault == "divergence" and step >= FAULT_STEP:
        group["lr"] *= 1.5  # The schedule grows the rate where it should decay it.
    elif fault == "drift" and step == FAULT_STEP and dist.get_rank() == 0:
        group["lr"] /= 2  # The scheduler's step has slipped under `if rank == 0`, beside the logging.
    elif fault == "bad-weight" and step == FAULT_STEP and dist.get_rank() == dist.get_world_size() - 1:
        model.head.weight.data[0, 0] = math.nan  # Faulty memory could do this, and no skip can cure it.


def train(args: argparse.Namespace, device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as folder:
        dataset = ShardedText(write_shards(Path(folder), bad_index=None))
    torch.manual_seed(0)
    module = Transformer().to(device)
    model = DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    recent: collections.deque[Tensor] = collections.deque(maxlen=10)
    for step, batch in enumerate(itertools.islice(endless_batches(dataset, batch_size=8), args.steps)):
        inject(args.fault, step, module, optimizer)
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        loss = weighted_loss(model(batch["tokens"]), batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        recent.append(loss.detach())
        if dist.get_rank() == 0 and (step % 10 == 0 or step == args.steps - 1):
            print(f"step {step:4}  loss {torch.stack(list(recent)).nanmean():.4g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fault", choices=("divergence", "drift", "bad-weight"), help=f"it begins in step {FAULT_STEP}")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    args = parser.parse_args()
    if args.steps <= FAULT_STEP:
        parser.error(f"--steps must be over {FAULT_STEP}, where the fault begins")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start this script with sentinel-run or torchrun")

    device = pick_device(args.device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
