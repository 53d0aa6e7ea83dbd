"""Importing this needs Triton."""

import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def _log(source, target, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    tl.store(target + places, tl.log(tl.load(source + places, mask=inside, other=1.0)), mask=inside)


def log(source, target):
    _log[(triton.cdiv(source.numel(), BLOCK),)](source, target, source.numel(), BLOCK=BLOCK)
