"""What a training script is told about its run, and the independent record of what happened in it."""

import hashlib
import itertools

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

HEALTHY, FAULTY, ROLLED_BACK = "healthy", "faulty", "rolled-back"
BAD_INDEX = 17
MARK = "# spoiled by the bad sample"


def _local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _state_of(module):
    return [*module.parameters(), *module.buffers()]


def _is_finite(tensor):
    return bool(_local(tensor).isfinite().all())


def digest(tensors):
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(_local(tensor).contiguous().flatten().view(torch.uint8).numpy())
    return hashed.hexdigest()


class Scenario:
    """`ROLLED_BACK` is the reference for a skip: it lets the bad update happen, then puts back the state before it."""

    def __init__(self, mode):
        self.mode = mode
        self.steps = 0
        self.bad_position = None
        """How many samples this rank had read before the bad one, if it has read that."""
        self.armed = mode != HEALTHY
        self.rolled_back = []
        self.notes = {}
        self._before = None
        self._losses = []

    def is_bad(self, index, position):
        """Only at the first reading, so that a run of several epochs has one fault."""
        if not self.armed or index != BAD_INDEX:
            return False
        self.armed, self.bad_position = False, position
        return True

    def note_loss(self, loss):
        """For a loss that can be NaN while every gradient is finite."""
        if self.mode == ROLLED_BACK:
            self._losses.append(loss.detach())

    def training_starts(self, model):
        """For a run whose first step may be the bad one."""
        self._before = [_local(tensor).clone() for tensor in _state_of(model)] if self.mode == ROLLED_BACK else None

    def step_ended(self, model, optimizer, group=None):
        if self.mode == ROLLED_BACK:
            moments = [value for state in optimizer.state.values() for value in state.values()]
            self._roll_back_if_bad(_state_of(model) + [m for m in moments if torch.is_tensor(m)], group)
            if self.rolled_back == [0] == [self.steps]:
                optimizer.state.clear()
        self.steps += 1

    def _roll_back_if_bad(self, tensors, group):
        bad = torch.tensor(int(not all(map(_is_finite, tensors + self._losses))))
        self._losses.clear()
        if dist.is_initialized():
            dist.all_reduce(bad, group=group)
        if not bad:
            self._before = [_local(tensor).clone() for tensor in tensors]
            return
        self.rolled_back.append(self.steps)
        for tensor, before in zip(tensors, self._before, strict=self.steps > 0):
            _local(tensor).copy_(before)

    def result(self, modules):
        tensors = [tensor for module in modules for tensor in _state_of(module)]
        return {
            "weights": digest(tensors),
            "finite": all(map(_is_finite, tensors)),
            "random": digest([torch.get_rng_state()]),
            "keys": [key for module in modules for key in module.state_dict()],
            "steps": self.steps,
            "notes": self.notes,
            "bad_position": self.bad_position,
            "rolled_back": self.rolled_back,
        }


class Samples(torch.utils.data.Dataset):
    """`make(generator, is_bad)` builds one sample, from a generator that its index seeds."""

    def __init__(self, scenario, make, length=40):
        self._scenario, self._make, self._length = scenario, make, length
        self._reads = itertools.count()

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return self._make(torch.Generator().manual_seed(index), self._scenario.is_bad(index, next(self._reads)))


def loader_of(samples, batch_size=4, **sharding):
    sampler = torch.utils.data.DistributedSampler(samples, shuffle=False, **sharding)
    return torch.utils.data.DataLoader(samples, batch_size, sampler=sampler)
