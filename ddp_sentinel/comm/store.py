"""The job's rendezvous store, for ranks that cannot run a collective."""

import json
import os
import socket
import time
from typing import Any

import psutil
import torch.distributed as dist

from ddp_sentinel.compat import place, private

private.declare(
    private.PROTECTION,
    {"torch.distributed.distributed_c10d": "_get_default_store _world"} if dist.is_available() else {},
)
MERGE_SECONDS = 0.5
_MAX_REPORTERS = 64


def node_name() -> str:
    """Nodes that are containers of one machine may share a host name, and not a disk."""
    return f"{socket.gethostname()}/{place.node()}"


def first_to_set(key: str, value: str) -> str:
    """The value of whichever rank of the job came first. It waits for no other rank, but may for the store."""
    return dist.distributed_c10d._get_default_store().compare_set(f"ddp_sentinel/first/{key}", "", value).decode()


class SideChannel:
    """Keys on the store, for the ranks of one model. A restarted job may find the last attempt's, and ignores them."""

    def __init__(self, groups: list[Any]) -> None:
        self._store: Any = dist.distributed_c10d._get_default_store()
        lowest = min(dist.get_process_group_ranks(groups[0])) if len(groups) == 1 else 0
        self._prefix = f"ddp_sentinel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/"
        self.scope = f"{lowest}-{groups[0].size()}"
        self._born = psutil.Process().create_time()

    def put(self, key: str, **data: Any) -> None:
        self._store.set(self._prefix + key, json.dumps({**data, "time": time.time()}))

    def get(self, key: str) -> dict[str, Any] | None:
        entries = self._read(key)
        return entries[0] if entries else None

    def exchange(self, key: str, **data: Any) -> list[dict[str, Any]]:
        """Add an entry, wait a moment for other ranks with the same news, and return all entries."""
        if self._store.add(f"{self._prefix}{key}/count", 1) <= _MAX_REPORTERS:
            self._store.append(self._prefix + key, json.dumps({**data, "time": time.time()}) + "\n")
        time.sleep(MERGE_SECONDS)
        return self._read(key)

    def collect(self, key: str, ranks: int, **data: Any) -> list[dict[str, Any]]:
        """Add an entry without waiting. Only the last of so many ranks gets them all."""
        self._store.append(self._prefix + key, json.dumps({**data, "time": time.time()}) + "\n")
        is_last = self._store.add(f"{self._prefix}{key}/count", 1) == ranks
        return list(map(json.loads, self._store.get(self._prefix + key).splitlines())) if is_last else []

    def _read(self, key: str) -> list[dict[str, Any]]:
        if not self._store.check([self._prefix + key]):
            return []
        entries = map(json.loads, self._store.get(self._prefix + key).splitlines())
        return [entry for entry in entries if entry["time"] > self._born]
