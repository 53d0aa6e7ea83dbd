"""The node's halt, with no exporter."""

import contextlib
import secrets
from dataclasses import asdict

import pytest

from ddp_sentinel import console
from ddp_sentinel.node import channel
from ddp_sentinel.node.monitor import NodeMonitor
from ddp_sentinel.node.snapshot import Halt, Snapshot

PEER_LEFT, RANK_0, RANK_1 = Halt("a peer left", 65), Halt("rank 0", 75, [0]), Halt("rank 1", 65, [1])
STRICT = Halt("strict", 65, strict=True)


def snapshot_of(rank, halt=None):
    return Snapshot(rank, rank, {}, {}, halt=halt)


@pytest.mark.parametrize(
    ("announced", "halt", "culprits"),
    [
        pytest.param([(0, PEER_LEFT), (1, RANK_1), (0, PEER_LEFT)], RANK_1, {1}, id="a culprit beats none"),
        pytest.param([(0, RANK_0), (1, RANK_1)], RANK_0, {0, 1}, id="the first stands"),
        pytest.param([(0, RANK_0), (1, STRICT), (0, RANK_0)], STRICT, {0}, id="strict beats all"),
        pytest.param([(1, RANK_1), (0, None)], RANK_1, {1}, id="a healthy rank takes nothing back"),
        pytest.param([(0, RANK_1), (1, RANK_1), (0, None)], RANK_1, {1}, id="one rank of two trains on"),
        pytest.param([(0, RANK_0), (0, None), (1, RANK_1)], RANK_1, {1}, id="a second halt starts afresh"),
    ],
)
def test_which_halt_stands(announced, halt, culprits):
    monitor = NodeMonitor()
    for rank, announcement in announced:
        monitor.record(snapshot_of(rank, announcement))
    assert (monitor.halt, monitor.culprits) == (halt, culprits)
    monitor.begin_attempt([0, 1])
    assert monitor.halt is None


def test_warnings_are_relayed_once_and_only_a_watched_model_counts_as_watching(monkeypatch, capfd):
    monkeypatch.setattr(console, "_said", set())
    name = secrets.token_hex(8)
    with contextlib.closing(NodeMonitor()) as monitor:
        assert not monitor.nothing_watched  # No rank could have been heard yet.
        monitor.listen(name)
        for _ in range(2):
            channel.send(name, {"warning": "not supported"}, 30)
        assert monitor.nothing_watched and capfd.readouterr().err.count("not supported") == 1
        for models in (0, 1):
            taken = Snapshot(0, 0, {}, {}, models=models)
            channel.send(name, {"snapshot": asdict(taken), "settings": {}, "urgent": False}, 30)
            assert monitor.nothing_watched == (monitor.summary() is None) == (not models)
