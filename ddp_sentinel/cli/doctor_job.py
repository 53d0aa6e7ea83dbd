"""The job that `ddp-sentinel doctor` runs: plain PyTorch, in which one sample divides 0 by 0.

It is copied out of the package first, since the sentinel blames no line of its own.
"""

import datetime
import http.client
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ddp_sentinel.comm.collectives import Collectives

BATCH, STEPS, BAD_STEP, BAD_ROW = 4, 6, 3, 2


def parallelize(model: nn.Module, wrapper: str, device: torch.device) -> nn.Module:
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed import device_mesh, fsdp

    if wrapper == "fsdp1":
        return fsdp.FullyShardedDataParallel(model, device_id=device, use_orig_params=True)
    fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh(device.type, (dist.get_world_size(),)))
    return model


def masked_loss(output: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    errors = (output.square() * mask).sum(1)
    per_sample = errors / mask.sum(1)  # The planted fault.
    return per_sample.mean()


def local_weights(model: nn.Module) -> torch.Tensor:
    shards = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    return torch.cat([shard.detach().flatten() for shard in shards])


def train(wrapper: str, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    world = dist.get_world_size()
    inputs, masks = torch.randn(world * BATCH * STEPS, 8), torch.ones(world * BATCH * STEPS, 4)
    bad_index = (BAD_STEP * BATCH + BAD_ROW) * world + world - 1  # The sampler deals it to the last rank.
    masks[bad_index] = 0
    data = TensorDataset(inputs, masks)
    model = parallelize(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).to(device), wrapper, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    unchanged = []
    for step, (x, mask) in enumerate(DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))):
        before = local_weights(model)
        masked_loss(model(x.to(device)), mask.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if torch.equal(before, local_weights(model)):
            unchanged.append(step)
    finite = bool(local_weights(model).isfinite().all())
    return {"bad_step": BAD_STEP, "bad_index": bad_index, "unchanged": unchanged, "finite": finite}


def skip_reaches_metrics(port: int) -> bool:
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
        try:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        except (OSError, http.client.HTTPException):
            lines = []
        finally:
            connection.close()
        if any(line.startswith("ddp_sentinel_skipped_steps_total{") and float(line.split()[-1]) == 1 for line in lines):
            return True
        time.sleep(0.1)
    return False


def main(wrapper: str, device_type: str, metrics_port: str) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo", timeout=datetime.timedelta(seconds=60))
    Collectives.smallest_group = 1  # A machine's only GPU then runs the sentinel's collectives too.
    result = train(wrapper, device)
    result["metrics"] = dist.get_rank() == 0 and skip_reaches_metrics(int(metrics_port))
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
