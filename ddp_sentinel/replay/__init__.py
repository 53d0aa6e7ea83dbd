"""Running a recorded micro-batch again inside the job, on all ranks in lockstep."""

from ddp_sentinel.compat import private

private.declare(
    private.REPLAY,
    {
        "torch._C": "_current_autograd_node DisableTorchFunction",
        "torch._C:_autograd": "_unsafe_set_version_counter",
        "torch:Tensor": "_backward_hooks _post_accumulate_grad_hooks",
        "torch:ScriptObject": "_type",
        "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
        "torch.multiprocessing.reductions": "StorageWeakRef",
    },
)
