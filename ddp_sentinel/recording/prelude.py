"""Decides how much of the code without gradients, between a batch and the watched forward, is worth recording."""

MAX_COST = 256
"""In recorded calls. Generation and rollouts pass it at once; preprocessing and a few teachers do not."""
MODULE_COST = 8
_MAX_SKIPPED = 127


class Prelude:
    """A loop whose preludes keep running long is tried less and less often, so that it pays almost nothing."""

    def __init__(self) -> None:
        self.is_over = False
        """The watched forward has started. All is recorded from there to backward."""
        self.may_be_evaluation = False
        """A loader has started, or training never drew on it. Only a recording shows that its batches can go."""
        self._cost = self._to_skip = self._backoff = 0

    @property
    def allows_recording(self) -> bool:
        return self.is_over or ((self.may_be_evaluation or not self._to_skip) and self._cost <= MAX_COST)

    def spend(self, cost: int) -> bool:
        """Return whether the recording may go on."""
        self._cost += cost
        return self.allows_recording

    def end(self) -> None:
        if self.is_over:
            return
        if self._to_skip:
            self._to_skip -= 1
        elif self._cost > MAX_COST:
            self._to_skip, self._backoff = self._backoff, min(2 * self._backoff + 1, _MAX_SKIPPED)
        else:
            self._backoff = 0
        self.is_over, self.may_be_evaluation = True, False

    def restart(self) -> None:
        self.is_over, self._cost = False, 0
