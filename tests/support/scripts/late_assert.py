"""A job for the CUDA simulator. The last rank's sample 18 fails a device-side assert.

The argument is the number of kernel launches that succeed before the host learns of it.
"""

import contextlib
import datetime
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(delay, habits=(), wrap=lambda model: model):
    # The script runs outside the repository, so it asks the extension that `import torch` has loaded.
    sys.modules["_simulated_cuda"].set_assert_delay(delay)
    torch.manual_seed(0)
    inputs, labels, masks = torch.randn(24, 8), torch.ones(24, 1), torch.full((24, 2), -torch.inf)
    if dist.get_rank() == dist.get_world_size() - 1:
        (labels if "bad label" in habits else inputs)[18] = 2.0 if "bad label" in habits else torch.nan
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()).cuda())
    model = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for number, batch in enumerate(DataLoader(TensorDataset(inputs, labels, masks), 4)):
        batch[:] = [tensor.cuda() for tensor in batch] if "moves in place" in habits else batch
        syncs = number % 2 or "accumulates" not in habits
        with contextlib.nullcontext() if syncs else model.no_sync():
            x, y = batch[0].cuda(non_blocking=True), batch[1].cuda(non_blocking=True)
            loss = (F.mse_loss if "asserts after backward" in habits else F.binary_cross_entropy)(model(x), y)
            loss.backward()
        if "asserts after backward" in habits:
            torch._assert_async(loss.isfinite())
        if syncs:
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=60))
    train(int(sys.argv[1]))
    dist.destroy_process_group()
