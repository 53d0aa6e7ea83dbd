"""What a bare run does by hand, in place of the sentinel's drop and rollback."""

import torch
from torch import Tensor

from benchmarks.programs.description import RANKS, Program
from benchmarks.programs.measures import local
from benchmarks.programs.trainer import Remedy, Trainer


def _copies(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


def _put_back(copies: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, values in copies:
        tensor.data.copy_(values)


class Drop(Remedy):
    """The data has no fault. The guilty micro-batch counts for nothing, and the rest are made a mean again."""

    def __init__(self, program: Program, rank: int, trainer: Trainer) -> None:
        total = program.micro_batches * (1 if program.wrapper == "plain" else RANKS)
        self._factor = total / (total - 1)
        self._guilty = program.fault.micro_batch if rank == program.fault.rank else None
        self._buffers, self._is_spoiled = _copies(list(trainer.model.buffers())), False

    def weigh(self, loss: Tensor, micro_batch: int) -> Tensor:
        self._is_spoiled |= micro_batch == self._guilty
        return loss * 0 if micro_batch == self._guilty else loss

    def after_reduction(self, trainer: Trainer) -> None:
        if self._is_spoiled:
            _put_back(self._buffers)
        self._is_spoiled = False

    def after_backwards(self, trainer: Trainer) -> None:
        for weight in trainer.trained:
            if weight.grad is not None:
                local(weight.grad).mul_(self._factor)


class Rollback(Remedy):
    """For the steps that a rollback undoes. Their updates are left out, so only what forward writes is put back."""

    def __init__(self) -> None:
        self.is_last_step = self._has_gone_back = False
        self._buffers: list[tuple[Tensor, Tensor]] | None = None
        self._frozen: list[tuple[Tensor, Tensor]] = []

    def after_reduction(self, trainer: Trainer) -> None:
        if self._buffers is None:
            self._buffers = _copies(list(trainer.model.buffers()))
            self._frozen = _copies([weight for weight in trainer.weights if not weight.requires_grad])
        elif self.is_last_step and not self._has_gone_back:
            self._has_gone_back = True
            _put_back(self._frozen)

    def after_step(self, trainer: Trainer) -> None:
        if self.is_last_step:
            _put_back(self._buffers or [])
            self._buffers, self._frozen = None, []


def upset(trainer: Trainer, kind: str) -> None:
    weight = next(local(weight).data for weight in trainer.trained if local(weight).numel())
    weight.view(-1)[0] += torch.nan if kind == "poison" else 1e-6
