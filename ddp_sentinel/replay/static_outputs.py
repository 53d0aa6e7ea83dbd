"""Compiled code may write each run's results into the same memory, where the job's gradients still lie."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from ddp_sentinel.compat.tensors import local
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.probes.base import Probe
from ddp_sentinel.replay.memory import free_bytes

_HOST = torch.device("cpu")


@contextlib.contextmanager
def gradients_kept(probes: list[Probe]) -> Iterator[None]:
    """Around a compiled replay. No dispatch mode sees its writes, so the gradients are put back from the host."""
    if any(_has_cuda_graphs(probe.device) for probe in probes):
        raise CannotReplay("running its CUDA graphs again would invalidate the outputs that the loop still holds")
    parameters = [parameter for probe in probes for parameter in (*probe.parameters(), *probe.outside)]
    gradients = [local(parameter.grad).data for parameter in parameters if parameter.grad is not None]
    if sum(gradient.nbytes for gradient in gradients) > free_bytes(_HOST):
        raise CannotReplay("the host lacks the memory for a copy of the gradients")
    copies = [gradient.to(_HOST, copy=True) for gradient in gradients]
    try:
        yield
    finally:
        for gradient, copy in zip(gradients, copies, strict=True):
            gradient.copy_(copy)


def _has_cuda_graphs(device: torch.device) -> bool:
    """Those of `reduce-overhead` mode. After another run, any use of their earlier outputs raises."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    return trees.get_manager(device.index, create_if_none_exists=False) is not None
