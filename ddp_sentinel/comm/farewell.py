"""One rank ends the job, and the others learn of it on the store, since they may be blocked in a collective."""

import time

import torch.distributed as dist

from ddp_sentinel.comm.store import SideChannel, node_name

_KEY = "farewell"


class Farewell(SideChannel):
    """For all the ranks of the job. Any method may block, or raise if the store is gone."""

    @staticmethod
    def is_needed() -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def __init__(self) -> None:
        super().__init__([dist.group.WORLD])

    def is_first_to_fail(self) -> bool:
        return bool(self._store.add(f"{self._prefix}failed", 1) == 1)

    def tell(self, reason: str) -> None:
        self.put(_KEY, reason=reason, node=node_name())

    def news(self) -> tuple[str, bool] | None:
        """The reason that a rank has given, and whether that rank is on another node."""
        news = self.get(_KEY)
        return (news["reason"], news["node"] != node_name()) if news else None

    def wait_for_all(self, seconds: float) -> None:
        """Wait for all ranks to know: the store may live in this process, and the first exit gets the others killed."""
        key, deadline = f"{self._prefix}{_KEY}/count", time.monotonic() + seconds
        informed = self._store.add(key, 1)
        while informed < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.05)
            informed = self._store.add(key, 0)
