"""Six steps of DDP with a bad fourth batch on the last rank, and several ways to start and to end."""

import argparse
import contextlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn


def train(arguments):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
    if arguments.wrap:
        import ddp_sentinel

        ddp_sentinel.wrap(model, **({"strict": True} if arguments.wrap == "strict" else {}))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(0 if arguments.end == "untrained" else 6):
        optimizer.zero_grad()
        batch = torch.full((2, 4), float("nan") if (step, rank) == (3, last) else 1.0)
        model(batch).square().mean().backward()
        if (arguments.end, step, rank) == ("unprotected", 1, last):
            fail_in_a_part_that_protects()
        optimizer.step()
        if (arguments.end, step) == ("raise on one", 4):
            assert rank != last, "the script's own fault"
            time.sleep(600)  # Its launcher kills it.
    dist.barrier()
    if arguments.end == "raise" and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        raise RuntimeError("the script's own fault")


def fail_in_a_part_that_protects():
    """On one rank, and inside a handler that swallows everything."""
    from ddp_sentinel import console

    with contextlib.suppress(BaseException), console.best_effort("a planted part", protects=True):
        raise ZeroDivisionError
    print("went on unprotected")


def child(rank, arguments):
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    train(arguments)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--wrap", choices=["plain", "strict"])
    parser.add_argument("--start", choices=["spawn", "fork", "alone"])
    parser.add_argument("--end", choices=["raise", "raise on one", "untrained", "unprotected"])
    arguments = parser.parse_args()
    if arguments.start == "alone":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        train(arguments)
    elif arguments.start:
        import ddp_sentinel

        ddp_sentinel.enable(strict=True)  # Only the children train.
        torch.multiprocessing.start_processes(child, (arguments,), nprocs=2, start_method=arguments.start)
    else:
        store = dist.FileStore(f"store{os.environ['TORCHELASTIC_RESTART_COUNT']}") if arguments.end == "raise" else None
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group("gloo", store=store, **place)
        train(arguments)


if __name__ == "__main__":
    main()
