"""Capsules: a failed micro-batch as a program of ATen ops, which a fresh process reruns without the user's code.

Writing: `recorder` sees the ops, `transcript` turns them into instructions, `writer` puts those on disk.
Reading: `reader` checks the files, `machine` runs the program, `replay` checks the result.
`values` and `allowed_ops` serve both sides.
The origin op: `origin_mark` notes it in a recording, `origin_op` takes it out, `script` makes a program of it.
"""

from ddp_sentinel.capsule.origin_mark import OperandCatcher, OriginMark
from ddp_sentinel.capsule.reader import Capsule
from ddp_sentinel.capsule.recorder import CapsuleRecorder, save_without_weights
from ddp_sentinel.capsule.writer import Contents
from ddp_sentinel.compat import private

__all__ = ["Capsule", "CapsuleRecorder", "Contents", "OperandCatcher", "OriginMark", "save_without_weights"]

private.declare(
    private.REPLAY, {"torch._C": "_dispatch_has_kernel", "torch:Tensor": "_is_zerotensor _indices _neg_view"}
)
