"""A checkpoint around the whole model, called twice, makes one backward reduce twice."""

import torch
from torch.utils.checkpoint import checkpoint

from tests.support.jobs import NAN, Job, rank


def two_reductions_in_a_backward(wrapper, bad_pass, bad_step=2, device="cpu"):
    now = {}

    def loss(model, batch):
        outputs = [checkpoint(model, batch[0].clone().requires_grad_(), use_reentrant=True) for _ in range(2)]
        if (now["step"], rank()) == (bad_step, 1):
            outputs[bad_pass].register_hook(lambda gradient: gradient * NAN)
        return torch.stack(outputs).square().mean()

    options = {"diagnose": "off"}
    return Job(wrapper, loss=loss, between_steps=lambda _, step: now.update(step=step), options=options, device=device)
