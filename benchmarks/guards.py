"""The checks that are compared. Each function switches one on, until `undo` is closed."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from benchmarks.job import Job


def _sentinel(job: "Job", undo: ExitStack) -> None:
    import ddp_sentinel
    from ddp_sentinel.comm.collectives import Collectives

    if job.device.type == "cuda":  # A single GPU stands for a cluster, so its steps pay for the all-reduce too.
        Collectives.smallest_group = 1
    ddp_sentinel.wrap(job.model)


def _check_on_host(gradients: Tensor) -> None:
    if not math.isfinite(torch.linalg.vector_norm(gradients).item()):
        raise FloatingPointError("a bucket is not finite")


def _check_then_reduce(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    buffer = bucket.buffer()
    _check_on_host(buffer)
    buffer.mul_(1 / group.size())
    return dist.all_reduce(buffer, group=group, async_op=True).get_future().then(lambda done: done.value()[0])


class _CheckThenReduceScatter:
    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        _check_on_host(input_tensor)
        return dist.reduce_scatter_tensor(output_tensor, input_tensor, op, group, async_op)


def _bucket_norm(job: "Job", undo: ExitStack) -> None:
    """Megatron-LM's method. Its hooks cannot be removed, so it is timed last."""
    if isinstance(job.model, torch.nn.parallel.DistributedDataParallel):
        job.model.register_comm_hook(job.model.process_group, _check_then_reduce)
    for module in job.model.modules():
        if hasattr(module, "set_custom_reduce_scatter"):
            module.set_custom_reduce_scatter(_CheckThenReduceScatter())


def _isfinite(job: "Job", undo: ExitStack) -> None:
    parameters = list(job.model.parameters())

    def check(*_: object) -> None:
        for parameter in parameters:
            gradient = parameter.grad.to_local() if hasattr(parameter.grad, "to_local") else parameter.grad
            if not torch.isfinite(gradient).all():
                raise FloatingPointError("a gradient is not finite")

    undo.callback(job.optimizer.register_step_pre_hook(check).remove)


def _detect_anomaly(job: "Job", undo: ExitStack) -> None:
    undo.enter_context(torch.autograd.set_detect_anomaly(True))


def _debug_overflow(job: "Job", undo: ExitStack) -> None:
    from transformers.debug_utils import DebugUnderflowOverflow

    earlier = {module: set(module._forward_hooks) for module in job.model.modules()}
    DebugUnderflowOverflow(job.model)
    for module, hooks in earlier.items():  # it keeps no handles
        for key in set(module._forward_hooks) - hooks:
            # FSDP2's own hook frees the weights that this one reads.
            module._forward_hooks.move_to_end(key, last=False)
            undo.callback(module._forward_hooks.pop, key)


GUARDS: dict[str, Callable[["Job", ExitStack], None]] = {
    "none": lambda job, undo: None,
    "sentinel": _sentinel,
    "isfinite": _isfinite,
    "detect_anomaly": _detect_anomaly,
    "debug_overflow": _debug_overflow,
    "bucket_norm": _bucket_norm,
}
TITLES = {
    "none": "bare again (noise)",
    "sentinel": "sentinel",
    "isfinite": "`isfinite`",
    "detect_anomaly": "`detect_anomaly`",
    "debug_overflow": "`DebugUnderflowOverflow`",
    "bucket_norm": "norm per bucket",
}
