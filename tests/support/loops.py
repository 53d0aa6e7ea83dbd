"""Parts for tests that write a training loop of their own."""

import gc

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from tests.support.jobs import ROWS, digest, rank
from tests.support.proof import without_proof

BAD = 2 * ROWS + 1
"""In step 2."""


def points(bad=None, steps=5, guilty=1):
    """A loader whose sample BAD is filled with `bad` on the guilty rank."""
    generator = torch.Generator().manual_seed(rank())
    x, y = torch.randn(steps * ROWS, 6, generator=generator), torch.randn(steps * ROWS, 3, generator=generator)
    if bad is not None and rank() == guilty:
        x[BAD] = bad
    return DataLoader(TensorDataset(x, y), ROWS)


def fit(model, batches, loss=None, optimizer=None, leave_out=()):
    optimizer = optimizer or torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.9)
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        (loss(x, y) if loss else F.mse_loss(model(x), y)).backward()
        if step not in leave_out:
            optimizer.step()


def twice(loop, *args, leave_out=(2,), **options):
    """Run `loop(wrap, leave_out, *args)` bare and then watched. Return whether what they return is the same."""
    models, results = [], []

    def wrap(model):
        models.append(ddp_sentinel.wrap(model, **options))
        return model

    for arguments in ((lambda model: model, leave_out), (wrap, ())):
        torch.manual_seed(0)
        result = loop(*arguments, *args)
        results.append((digest(result), repr([item for item in result if type(item) in (int, float, str)])))
    return results[0] == results[1]


def live_tensors():
    """Those with the garbage that still waits for the collector."""
    return [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]


def only_culprit(results, step=2, action="skipped"):
    (incident,) = results.incidents()
    assert (incident.step, incident.action) == (step, action), results.log
    (culprit,) = incident.culprits
    return culprit


def assert_quiet(results):
    assert results.incidents() == [] and "ddp-sentinel" not in without_proof(results.log), results.log
