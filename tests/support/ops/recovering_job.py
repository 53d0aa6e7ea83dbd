"""A job that drops one micro-batch. Once the file $GO_ON exists it has a rollback, a spike, a drift and a stall."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(nn.Linear(8, 16), nn.RMSNorm(16)).bfloat16()
model = DistributedDataParallel(layers)
# At a rate of 0 the norm's weights are meant to rest. At any small one, bf16 rounds their updates away.
groups = [{"params": layers[0].parameters()}, {"params": layers[1].parameters(), "lr": 0.0}]
optimizer = torch.optim.SGD(groups, lr=0.01)
is_guilty, since = dist.get_rank() == 1, torch.zeros(())
for step in range(10_000):
    since += os.path.exists(os.environ["GO_ON"])
    dist.broadcast(since, 0)
    inputs, targets = torch.randn(32, 8).bfloat16(), torch.randn(32, 16)
    if is_guilty and step == 100:
        inputs[0, 0] = float("nan")
    if is_guilty and since == 1:
        layers[0].weight.data[0, 0] = float("nan")
    if is_guilty and since == 20:
        targets *= 3
    if is_guilty and since == 30:
        layers[0].weight.data[0, 0] += 0.5
    optimizer.param_groups[1]["lr"] = 1e-4 if since else 0.0
    (model(inputs).float() - targets).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.03)
