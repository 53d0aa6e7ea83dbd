"""From the results of the experiments and the run-up to a verdict. Each needs its own evidence."""

from dataclasses import dataclass
from typing import NamedTuple

OTHER_STATE = "that rank's weights or buffers differ from this one's"


class Divergence(NamedTuple):
    """The run-up shows that the model has run away."""

    reason: str
    advice: str


class Verdict(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True)
class Evidence:
    """The defaults stand for an experiment that did not run."""

    bad_state: str | None = None
    """How it was shown that a weight, a buffer or a teacher was bad before the step."""
    divergence: Divergence | None = None
    unrest: str | None = None
    """What is not ordinary about a run-up that shows no divergence."""
    bad_input: bool = False
    """A sample holds NaN or inf, in a field where most rows do not."""
    born_of_data: bool = False
    """No weight went into the origin, so no weight can be its cause."""
    not_replayed: str | None = None
    """Why there was no replay."""
    repeats: bool = False
    """In a replay on the same rank, traced or not."""
    unfaithful: str | None = "nothing shows that replays are faithful"
    """Why a replay may differ from the step. None if they were shown to agree."""
    clean_on: int | None = None
    """A healthy rank that ran this rank's step without the fault."""
    unlike_there: str | None = None
    """Why that rank may have computed on other values."""
    clean_kernel: str | None = None
    """The layout, backend or device with which the origin op is finite, on the same values and dtype."""
    clean_in_fp32: bool = False
    fp32_failure: str | None = None
    cured_without: int = 0
    """How many samples had to be replaced to make the step clean."""
    repeats_with_other_data: bool = False
    """With every field of every sample replaced."""
    search_failure: str | None = None
    origin_unseen: str | None = None
    """Why the origin may lie outside the recorded step."""

    @property
    def samples_may_be_ordinary(self) -> bool:
        """The step is clean without them, but they may only have tipped over a model on the edge, or an odd replica."""
        is_suspect = self.unrest or (self.clean_on is not None and self.unlike_there == OTHER_STATE)
        return bool(self.cured_without and is_suspect and not self.born_of_data)


def judge(evidence: Evidence) -> Verdict:
    """The first verdict that applies, or `unknown` with what is missing."""
    e = evidence
    if e.bad_state:
        return Verdict("state", e.bad_state)
    if e.divergence and not (e.bad_input or e.born_of_data):
        return Verdict("divergence", e.divergence.reason)
    if e.not_replayed:
        return Verdict("unknown", e.not_replayed)
    if not e.repeats:
        if e.unfaithful:
            return Verdict("unknown", f"the replay was clean, but {e.unfaithful}")
        return Verdict("unreproducible", "the same step is clean when repeated on this rank, traced or not")
    if e.bad_input:
        return Verdict("data", "the bad values came in with the batch")
    if e.clean_on is not None:
        found = f"it repeats on this rank, and the same batch is clean on rank {e.clean_on}"
        if not (doubt := e.unfaithful or e.unlike_there):
            return Verdict("device", found)
    if e.clean_kernel:
        return Verdict("kernel", f"on the same values and dtype, the op's result is finite {e.clean_kernel}")
    if e.clean_in_fp32:
        hint = f", but the run may be diverging: {e.unrest}" if e.unrest and not e.born_of_data else ""
        return Verdict("precision", f"the same step is clean in fp32{hint}")
    if e.samples_may_be_ordinary and not e.unrest:
        return Verdict("unknown", f"{found}, but {e.unlike_there}")
    if e.samples_may_be_ordinary:
        return Verdict("unknown", f"it is clean without part of the batch, but the run may be diverging: {e.unrest}")
    if e.cured_without:
        these = "this sample" if e.cured_without == 1 else "these samples"
        return Verdict("data", f"the same step is clean without {these}")
    if e.clean_on is not None:
        return Verdict("unknown", f"{found}, but {doubt}")
    if e.search_failure or not e.repeats_with_other_data:
        return Verdict("unknown", f"it repeats, but {e.search_failure or 'not all of its data could be replaced'}")
    if e.fp32_failure:
        return Verdict("unknown", f"it repeats, also with other samples, but does not run in fp32: {e.fp32_failure}")
    if e.origin_unseen:
        return Verdict("unknown", f"it repeats, also with other samples, but {e.origin_unseen}")
    return Verdict("numerics", "it repeats, also with other samples")
