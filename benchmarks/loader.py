"""What following a DataLoader adds to a batch of 256, with no workers, so that all of it is on the training thread.

    python benchmarks/loader.py

The datasets hand over a ready list and the collate functions a ready batch, so that loading does not drown the
difference. Rounds with and without the patches alternate, and the fastest of each counts.
"""

import itertools
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.hooks import loaders
from ddp_sentinel.provenance.matching import match
from ddp_sentinel.provenance.notes import Notes
from ddp_sentinel.provenance.webdatasets import Trail

BATCH, ROUNDS = 256, 25
SAMPLES = [(torch.randn(16), index) for index in range(BATCH)]
RECORDS = [{"__url__": "a.tar", "__key__": str(index)} for index in range(BATCH)]
READY = default_collate(SAMPLES)
PACKED = READY[0].view(1, -1)


class Idle:
    def fetching(self) -> None: ...
    def fetched(self, delivery: Any) -> None: ...
    def tagged(self, delivery: Any) -> None: ...


class Table(Dataset):
    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self.samples


class Stream(IterableDataset):
    def __iter__(self) -> Any:
        return itertools.repeat({"x": READY[0], "__key__": ["clip"] * BATCH})


def in_order(samples: list[Any]) -> Any:
    return READY


def sorting(samples: list[Any]) -> Any:
    return READY if samples else sorted(samples)


def packing(samples: list[Any]) -> Any:
    return PACKED


def table(samples: list[Any], collate: Any) -> DataLoader:
    return DataLoader(Table(samples), batch_sampler=itertools.repeat(list(range(BATCH))), collate_fn=collate)


LOADERS: dict[str, tuple[Callable[[], DataLoader], int]] = {
    "default collate": (lambda: table(list(range(BATCH)), None), 300),
    "stream": (lambda: DataLoader(Stream(), batch_size=None, collate_fn=lambda item: item), 300),
    "own collate": (lambda: table(SAMPLES, in_order), 300),
    "own collate that sorts": (lambda: table(SAMPLES, sorting), 300),
    "own collate that packs": (lambda: table(SAMPLES, packing), 30),
}


def microseconds(make: Callable[[], DataLoader], batches: int, followed: bool) -> float:
    patches = Patches()
    if followed:
        loaders.install(Idle(), patches)
    iterator = iter(make())
    for _ in range(3):
        next(iterator)
    start = time.thread_time()
    for _ in range(batches):
        next(iterator)
    elapsed = time.thread_time() - start
    patches.undo()
    return elapsed / batches * 1e6


def webdataset_trail() -> None:
    trail = Trail(None)
    list(trail(RECORDS))
    trail.note(Notes(BATCH))


def main() -> None:
    torch.set_num_threads(1)
    real = min(microseconds(lambda: table(SAMPLES, None), 30, False) for _ in range(ROUNDS))
    print(f"collating {BATCH} samples of 16 floats and a label takes {real:.0f} us")
    print(f"{'':24}{'bare us':>9}{'added us':>10}{'added / collating':>19}")
    for name, (make, batches) in LOADERS.items():
        rounds = [[microseconds(make, batches, followed) for followed in (False, True)] for _ in range(ROUNDS)]
        bare, followed = map(min, zip(*rounds, strict=True))
        print(f"{name:24}{bare:9.1f}{followed - bare:10.1f}{(followed - bare) / real:19.2f}")
    matching = min(timeit.repeat(lambda: match(SAMPLES, READY), timer=time.thread_time, number=1, repeat=ROUNDS)) * 1e6
    print(f"{'matching rows, in a worker':33}{matching:10.1f}{matching / real:19.2f}")
    trail = min(timeit.repeat(webdataset_trail, timer=time.thread_time, number=1, repeat=20 * ROUNDS)) * 1e6
    print(f"{'labels past to_tuple':33}{trail:10.1f}{trail / real:19.2f}")


if __name__ == "__main__":
    main()
