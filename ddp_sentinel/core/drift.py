"""From the replicas' checksums to the ranks that are odd, and the cause where it shows."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Cause(NamedTuple):
    reason: str
    advice: str


WENT_ROUND = Cause(
    "forward went round the wrapper, or a second backward followed one forward, so the wrapper reduced nothing",
    "call the wrapper itself, as model(x) and not model.module(x), once for each backward",
)
UNSYNCED = Cause(
    "an update followed a backward under no_sync, so its gradients were never reduced",
    "run the last micro-batch before each update outside no_sync, also at the end of an epoch",
)
UNWRAPPED = Cause(
    "they were unfrozen or added after the model was wrapped, so their gradients are never reduced",
    "build the wrapper again after you unfreeze or add parameters",
)
JOINED = Cause(
    "a rank ran out of inputs under Join, which brings its weights up to date but not its optimizer's state",
    "give every rank the same number of batches, or broadcast the optimizer's state after the join",
)
UNSEEN = Cause(
    "no cause shows in how the gradients are reduced, or in the optimizers' settings",
    "look for code that on some ranks only writes or loads weights, changes the gradients, leaves out an update or "
    "draws other random numbers for it; if there is none, test this rank's device and memory",
)


class Replica(NamedTuple):
    """What a rank tells the others when checksums differ."""

    rank: int
    part: tuple[int, ...]
    """The same on the ranks that hold the same shard."""
    checksum: float
    settings: Mapping[str, Sequence[float]] = {}
    """Of its optimizers, each with a value for every parameter group."""
    seen: Cause | None = None
    gradients: int | None = None
    """Their checksum, if a hook of the user's has reduced them."""


class Disagreement(NamedTuple):
    """Replicas of one shard that disagree."""

    odd: list[Replica]
    usual: list[Replica]
    """Empty if there is no majority."""

    @property
    def witnesses(self) -> list[Replica]:
        """Every odd replica differs from one of these."""
        first = (self.usual or self.odd)[0]
        return [first] if self.usual else [first, next(r for r in self.odd if r.checksum != first.checksum)]

    def is_on_purpose(self) -> bool:
        """A communication hook that gives the replicas different gradients, as local SGD does, means to."""
        return len({replica.gradients for replica in self.odd + self.usual} - {None}) > 1


def splits(replicas: Sequence[Replica]) -> list[Disagreement]:
    parts: dict[tuple[int, ...], list[Replica]] = collections.defaultdict(list)
    for replica in sorted(replicas, key=lambda replica: replica.rank):
        parts[replica.part].append(replica)
    found = []
    for holders in parts.values():
        ((commonest, count),) = collections.Counter(replica.checksum for replica in holders).most_common(1)
        agreed = commonest if 2 * count > len(holders) else None
        if odd := [replica for replica in holders if replica.checksum != agreed]:
            found.append(Disagreement(odd, [replica for replica in holders if replica.checksum == agreed]))
    return found


def cause(split: Disagreement, own: Replica, differing: Collection[str], unwrapped: Collection[str]) -> Cause:
    everyone = split.usual + split.odd
    if differing and set(differing) <= set(unwrapped):
        return UNWRAPPED
    for other in everyone:
        for name, values in own.settings.items():
            if (theirs := other.settings.get(name, values)) != values:
                pair = next((pair for pair in zip(values, theirs, strict=False) if pair[0] != pair[1]), None)
                how = f": {pair[0]:.6g} here, {pair[1]:.6g} on rank {other.rank}" if pair else ""
                advice = "give every rank's optimizer the same settings, and step its scheduler with the same numbers"
                return Cause(f"{name} differ{how}", advice)
    seen = next((replica.seen for replica in everyone if replica.seen), None)
    return seen or (UNWRAPPED if not set(differing).isdisjoint(unwrapped) else UNSEEN)
