"""Which parameters count as one layer, so that a model of any depth has a readable number of them."""

from collections import defaultdict
from collections.abc import Iterable

MAX_LAYERS = 40


def group_by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """The parameters of each module, in the model's order, at the deepest level that gives few enough modules."""
    paths = {name: name.split(".")[:-1] or [name] for name in names}
    groups: dict[str, list[str]] = {}
    for depth in range(max(map(len, paths.values()), default=0), 0, -1):
        coarser = defaultdict(list)
        for name, path in paths.items():
            coarser[".".join(path[:depth])].append(name)
        if groups and len(coarser) < MAX_LAYERS // 4:  # A long list says more than one entry for "blocks".
            break
        groups = coarser
        if len(groups) <= MAX_LAYERS:
            break
    return groups
