"""A job that asserts or exits on a NaN before backward, as DETR and MAE do. Its argument says how."""

import math
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

HOW, BAD = sys.argv[1], 9


class Net(nn.Linear):
    def forward(self, x):
        output = super().forward(x.log())  # CAUSE
        if HOW == "in forward" and output.isnan().any():
            raise FloatingPointError("NaN")  # STOPS
        return output


def main():
    dist.init_process_group("gloo")
    model, x = nn.parallel.DistributedDataParallel(Net(4, 2)), torch.rand(16, 4) + 1
    x[BAD] = -1 if dist.get_rank() == 1 or HOW == "on every rank" else 1
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DataLoader(x, 4):
        loss = model(batch).square().mean()
        if not math.isfinite(loss.item()):
            sys.exit(1)  # STOPS
        loss.backward()
        optimizer.step()


main()
