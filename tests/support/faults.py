"""Layers that turn one finite input into a NaN. `# CAUSE` marks the line that must be named."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.jobs import INF, ROWS, Net

BAD = 2 * ROWS + 1
TRIGGER = 77.0
"""A finite input that the layers below cannot take."""


def gap(x):
    """0 for the trigger, and ordinary for every other row."""
    return (x[:, :1] - TRIGGER).abs() / TRIGGER


class Faulty(Net):
    def __init__(self, fault, checkpointed=None):
        super().__init__()
        self.fault, self.checkpointed = fault, checkpointed

    def forward(self, x):
        h = self.first(x).tanh()
        if self.checkpointed is None:
            return self.last(F.dropout(self.fault(h, gap(x)), 0.1))
        return self.last(checkpoint(self.fault, h, gap(x), use_reentrant=self.checkpointed))


def divides(h, gap):
    return h / gap  # CAUSE


def takes_log(h, gap):
    logarithm = gap.log()  # CAUSE
    return h * logarithm - logarithm


def takes_root(h, gap):
    size = (h * gap).square().sum(1, keepdim=True)
    root = size.sqrt()  # CAUSE
    return h + root


def overflows_behind_where(h, gap):
    steep = (h.abs() + 200 * (gap == 0)).exp()  # CAUSE
    return torch.where(gap > 0, steep, h)


def masks_a_whole_row(h, gap):
    scores = h.masked_fill((gap == 0) | (torch.arange(10) == 3), -INF)
    return scores.softmax(-1)  # CAUSE


def has_a_masked_nan_too(h, gap):
    harmless = (-gap - 1).sqrt()
    quotient = h / gap  # CAUSE
    return torch.where(torch.arange(10) > 4, quotient + 0 * harmless.nan_to_num(), harmless).where(
        torch.arange(10) > 4, h
    )


def writes_in_place(h, gap):
    h = h.clone()
    h[:, :2].div_(gap)  # CAUSE
    return h


class Reciprocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, gap):
        ctx.save_for_backward(gap)
        return h * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0], None  # CAUSE


def has_its_own_backward(h, gap):
    return Reciprocal.apply(h, gap)


FAULTS = {
    divides: ("forward", "aten.div.Tensor", "/ 0"),
    takes_log: ("forward", "aten.log.default", "log got 0"),
    takes_root: ("backward", "aten.sqrt.default", "sqrt got 0"),
    overflows_behind_where: ("forward", "aten.exp.default", "exp got 20"),
    masks_a_whole_row: ("forward", "aten._softmax.default", "all -inf"),
    has_a_masked_nan_too: ("forward", "aten.div.Tensor", "/ 0"),
    writes_in_place: ("forward", "aten.div_.Tensor", "in place"),
    has_its_own_backward: ("backward", "aten.div.Tensor", "/ 0"),
}
