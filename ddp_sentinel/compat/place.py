"""Where this process stands in its job, by torchrun's variables or, where those are absent, Slurm's or Open MPI's."""

import hashlib
import os
import sys
import time
from typing import NamedTuple

RUN_ID_VARIABLE = "DDP_SENTINEL_RUN_ID"
PROPOSAL_VARIABLE = "DDP_SENTINEL_RUN_PROPOSAL"
"""A name for the run's folder, which holds unless the job's ranks agree on another node's."""


class _Variables(NamedTuple):
    rank: str
    size: str
    job: tuple[str, ...]
    """Together they tell the job from the others on this machine."""


_LAUNCHERS = (
    _Variables("RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    _Variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    _Variables("SLURM_PROCID", "SLURM_NTASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
)


def _number(*variables: str) -> int | None:
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()), None)


def group_rank() -> int | None:
    """This process's rank in the default process group, if it has one."""
    distributed = sys.modules.get("torch.distributed")
    is_grouped = getattr(distributed, "is_initialized", None)
    return distributed.get_rank() if distributed and is_grouped and is_grouped() else None


def task() -> int:
    """The number that its launcher gave this process, or the process that started it."""
    return _number(*(launcher.rank for launcher in _LAUNCHERS)) or 0


def local_rank() -> int | None:
    return _number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def node() -> str:
    return os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID", "")


def job() -> list[str] | None:
    """What the tasks of one launch have in common. None if this process is not one of several."""
    for launcher in _LAUNCHERS:
        names = [os.environ.get(name, "") for name in launcher.job]
        if launcher.rank in os.environ and (_number(launcher.size) or 1) > 1 and any(names):
            return names
    return None


def channel_name(*job: object) -> str:
    """A name that is the same for all who give this `job` on this node, and differs between users."""
    return hashlib.sha256(ascii([job, node(), os.path.expanduser("~")]).encode()).hexdigest()[:20]


def new_run_name() -> str:
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + os.urandom(2).hex()  # `random` is the job's.
