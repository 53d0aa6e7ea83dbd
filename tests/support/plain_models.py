"""A plain module and its loop, for the tests of `enable`. A negative input makes a NaN."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.jobs import rank


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.norm(self.first(x.sqrt())))


def data(bad=None):
    x = torch.rand(12, 4, generator=torch.Generator().manual_seed(rank())) + 0.1
    if bad is not None:
        x[bad, 0] = -1.0
    return x


def loader(bad=None, **options):
    return DataLoader(TensorDataset(data(bad)), 4, **options)


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-2)


def train(loss_of, *optimizers, batches=None, bad=None):
    for batch in batches or loader(bad):
        loss_of(batch[0]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def is_finite(*modules):
    return all(bool(t.isfinite().all()) for module in modules for t in (*module.parameters(), *module.buffers()))
