"""The state of every generator that a forward pass may draw from."""

import functools
import pickle
import random
import sys
from typing import Any, NamedTuple

import torch

from ddp_sentinel.compat.patches import Patches


def state_of(device: torch.device) -> torch.Tensor:
    """Reads host memory only: a GPU's generator is a seed and an offset."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class RandomState(NamedTuple):
    cpu: torch.Tensor
    gpu: torch.Tensor | None
    python: Any
    numpy: Any

    @classmethod
    def capture(cls, device: torch.device, *, torch_only: bool = False) -> "RandomState":
        gpu = None if device.type == "cpu" else state_of(device)
        if torch_only:
            return cls(torch.get_rng_state(), gpu, None, None)
        numpy = sys.modules.get("numpy.random")
        return cls(torch.get_rng_state(), gpu, random.getstate(), numpy and numpy.get_state(legacy=False))

    def others_have_moved(self) -> bool:
        """Whether Python's or NumPy's generator has been drawn from since."""
        now = RandomState.capture(torch.device("cpu"))
        return pickle.dumps((self.python, self.numpy)) != pickle.dumps((now.python, now.numpy))

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.gpu is not None:
            set_state(device, self.gpu)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


def keep_all(patches: Patches) -> None:
    """Restore every global generator when `patches` is undone. A model may span several GPUs."""
    cpu = torch.device("cpu")
    patches.on_undo(functools.partial(RandomState.capture(cpu).restore, cpu))
    if torch.cuda.is_initialized():
        patches.on_undo(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
