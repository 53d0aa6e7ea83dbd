"""A replay refuses the operands that would trip a device-side assert."""

import math

import pytest
import torch
import torch.nn.functional as F

from ddp_sentinel.comm.collectives import Collectives
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.replay.lockstep import Lockstep
from ddp_sentinel.replay.memory import HostMemoryGuard
from ddp_sentinel.replay.mode import ReplayMode
from ddp_sentinel.replay.writes import WriteBarrier

TABLE = torch.ones(3, 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda index: TABLE[index],
        lambda index: TABLE.T[:, index],
        lambda index: TABLE.clone().index_put_((index,), torch.zeros(())),
        lambda index: TABLE.index_add(0, index, TABLE[:2]),
        lambda index: TABLE.gather(0, index[None]),
        lambda index: F.embedding(index, TABLE),
        lambda index: F.embedding_bag(index, TABLE, torch.tensor([0])),
        lambda index: F.cross_entropy(TABLE.T, index),
        lambda index: TABLE.masked_scatter(torch.arange(3)[:, None] < index[1], torch.ones(4)),
        lambda index: torch.repeat_interleave(index, output_size=2),
        lambda index: F.binary_cross_entropy(index / 2, torch.ones(2)),
    ],
)
def test_what_a_gpu_would_assert_is_refused_before_the_launch(use):
    lockstep = Lockstep(Collectives([], torch.device("cpu")), 60)
    with ReplayMode(lockstep, WriteBarrier(), HostMemoryGuard(), checks_bounds=True):
        assert math.isfinite(use(torch.tensor([0, 2])).sum())
        with pytest.raises(CannotReplay, match="out of bounds"):
            use(torch.tensor([0, 3]))
