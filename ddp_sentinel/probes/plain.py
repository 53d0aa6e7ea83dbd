"""A module with no parallel wrapper: nothing is reduced, so its gradients are read after backward."""

from ddp_sentinel import console
from ddp_sentinel.comm.collectives import collectives_so_far
from ddp_sentinel.probes.base import Probe, SyncState


class PlainProbe(Probe):
    _before: list[tuple[int, int]] | None = None
    _collectives_before: int | None = None

    _expects_backward = False

    def forward_starts(self) -> bool:
        self._expects_backward = True
        return True

    def _marks(self) -> list[tuple[int, int]] | None:
        with console.best_effort("finding the gradients"):  # No other rank depends on the answer.
            return [(id(gradient), gradient._version) for gradient in self.gradients()]
        return None

    def start_backward(self, sync: SyncState) -> None:
        super().start_backward(sync)
        self._before, self._collectives_before = self._marks(), collectives_so_far()

    def may_be_reduced_by_hand(self) -> bool:
        return self._collectives_before != collectives_so_far()

    def end_backward(self, sync: SyncState) -> None:
        is_reached = sync.reached or self._marks() != self._before
        if not is_reached and self._expects_backward and not any(p.requires_grad for p in self.parameters()):
            self.refresh()  # A frozen model may have been given a new head.
            is_reached = self._marks() != self._before
        self._expects_backward = False
        if is_reached:
            sync.note(reduces=True)
            self.scan(lambda: self.readings.add_all(self.gradients()))
