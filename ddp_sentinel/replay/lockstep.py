"""Keeps the ranks of a diagnosis together. A rank's next collective is always a vote, so any rank can end it."""

import contextlib
import time
import zlib
from typing import Any

import torch
import torch.distributed as dist

from ddp_sentinel.comm.collectives import Collectives
from ddp_sentinel.compat.trees import instances_in
from ddp_sentinel.errors import CannotReplay

_NUMBERS = 6
_ROUND_FAILED, _GAVE_UP = 1, 2
_UNEVEN = ("alltoall", "all_to_all", "shard_dim_alltoall", "gather_", "scatter_", "allgather_.", "reduce_scatter_.")


class Aborted(BaseException):
    """The ranks have agreed to stop. Not an Exception, so that the user's forward cannot swallow it."""


class RoundFailed(BaseException):
    """Another rank's replay has failed, so this one cannot go on. The diagnosis can."""


def _signature(op: Any, args: Any) -> str:
    """What must be the same on every rank. A backend may abort the process over a difference."""
    tensors = list(instances_in(args))
    sizes = [] if op.__name__.startswith(_UNEVEN) else [tensor.numel() for tensor in tensors]
    return f"{op.__name__} {sorted({str(tensor.dtype) for tensor in tensors})} {sizes}"


class Lockstep:
    def __init__(self, collectives: Collectives, seconds: float) -> None:
        self.collectives = collectives
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds
        self.ended = self.round_failed = False
        self.out_of_step = False
        self.saw_collectives = self.saw_users_collective = False

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise CannotReplay(f"it ran out of its {self.seconds:g} s")

    def vote(self, topic: str, *numbers: float) -> list[float]:
        """The greatest of each number. Raises Aborted, on every rank, if one has given up or is somewhere else."""
        code = zlib.crc32(topic.encode()) >> 10
        highest, lowest, *agreed = self._all_reduce(0, code, -code, *numbers)
        if highest != -lowest:
            self.ended = self.out_of_step = True
            raise Aborted
        return agreed[: len(numbers)]

    def _all_reduce(self, trouble: int, *numbers: float) -> list[float]:
        if not self.ended and not self.round_failed:
            worst, *agreed = self.collectives.all_reduce_max(trouble, *numbers, *[0] * (_NUMBERS - len(numbers)))
            self.ended, self.round_failed = worst == _GAVE_UP, worst == _ROUND_FAILED
        if self.ended or self.round_failed:
            raise Aborted if self.ended else RoundFailed
        return agreed

    def end_round(self, *, failed: bool) -> None:
        """If this rank's replay failed, the ranks that wait for it inside the model abandon theirs."""
        with contextlib.suppress(RoundFailed):
            self._all_reduce(_ROUND_FAILED) if failed else self.vote("end of round")
        self.round_failed = False

    def give_up(self) -> None:
        self.round_failed = False
        with contextlib.suppress(Aborted):
            self._all_reduce(_GAVE_UP)

    def before_collective(self, op: Any, args: Any) -> None:
        """A replay may run a collective only when every rank has come to the same one."""
        self._check_reach(op, args)
        self.vote(_signature(op, args))
        self.saw_collectives = True

    def _check_reach(self, op: Any, args: Any) -> None:
        if op.__name__.startswith(("send", "recv", "isend", "irecv", "batch_p2p")):
            raise CannotReplay("the step sends tensors between ranks, which a replay cannot keep in step")
        collectives = self.collectives
        if collectives.size == dist.get_world_size():
            return
        boxed = [arg for arg in args if isinstance(arg, torch.ScriptObject) and "ProcessGroup" in str(arg._type())]  # type: ignore[attr-defined]
        names: list[str] = [dist.ProcessGroup.unbox(arg).group_name for arg in boxed] or [
            arg for arg in args if isinstance(arg, str)
        ]
        if not names or names[-1] not in [group.group_name for group in collectives.groups]:
            raise CannotReplay("the step runs a collective with ranks that do not train this model")

    def broadcast_bytes(self, topic: str, data: bytes) -> bytes:
        return self.collectives.broadcast_bytes(data, int(self.vote(topic, len(data))[0]))
