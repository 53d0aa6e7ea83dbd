"""Simulated CUDA devices and a simulated NCCL, for a CPU-only build of torch.

An extension registers itself as torch's CUDA backend. Its tensors live in host memory and the CPU's kernels compute
them, but torch, DDP, FSDP and the sentinel all take their CUDA paths. `tests.support.gpus.run_on_gpus` runs a function
on it, and `environment` gives the variables that start any Python command on it.

What it shows:

- Up to eight devices, each with its own generator and memory account. An op refuses tensors of two devices.
- Backward runs on autograd's thread for the device.
- Syncs and kernel launches are counted for each thread, and `torch.cuda.set_sync_debug_mode` works.
- Memory is counted to the byte, and an allocation over the limit raises `OutOfMemoryError`.
- A bad index, or a NaN in binary cross-entropy, is a device-side assert, after which every launch and sync fails.
  The one in binary cross-entropy surfaces late, and that of a bad index surfaces at once.
- NCCL takes only CUDA tensors. Neither a collective nor its `wait()` blocks the host, but a sync of a stream that
  waits for the collective does, and that stream's `query()` is false.
- A CUDA graph that is captured by hand replays its ops into the same memory, and runs no Python of the job's.

What it cannot show:

- Timing, and races between streams: a kernel runs as it is launched, and events and Works always report completion.
- The exact place where a host blocks: a kernel that reads a collective's output waits for it, where CUDA would queue.
- CUDA's own arithmetic, cuDNN, fused attention, Triton, Inductor's GPU code, and ops that have no CPU kernel.
- Graph pools, the caching allocator and its fragmentation, and the memory that a kernel uses as workspace.
- NCCL itself, with its watchdog, and its `reduce`, `gather` and `scatter`.

`native/` holds the extension, `build` compiles and caches it, and `startup/` fits it into torch as torch is imported.
"""

import os
from pathlib import Path

from tests.support.servers import skip_or_fail
from tests.support.simulated_cuda import build
from tests.support.simulated_cuda.controls import (
    delay_asserts,
    devices_used,
    host_view,
    is_active,
    kernel_launches,
    limit_memory,
    set_device_count,
    syncs,
)

__all__ = [
    "delay_asserts",
    "devices_used",
    "environment",
    "host_view",
    "is_active",
    "kernel_launches",
    "limit_memory",
    "require",
    "set_device_count",
    "syncs",
]


def require():
    """Build the simulator. Where it cannot be built, skip the test, or fail it under SENTINEL_REQUIRE_SERVERS=1."""
    __tracebackhide__ = True
    if reason := build.why_unavailable():
        skip_or_fail(reason)
    return build.library_folder()


def environment(gpus):
    """The variables that give a Python command, and each Python process that it starts, `gpus` simulated GPUs."""
    __tracebackhide__ = True
    if not 0 <= gpus <= 8:
        raise ValueError(f"the simulator has from 0 to 8 GPUs, not {gpus}")
    path = Path(__file__).resolve().parent / "startup", require(), os.environ.get("PYTHONPATH")
    return {
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        "SIMULATED_CUDA_DEVICES": str(gpus),
        "GLOO_SOCKET_IFNAME": "lo",
    }
