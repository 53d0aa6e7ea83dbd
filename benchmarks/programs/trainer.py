"""A program's training step. Nothing here knows of the sentinel."""

import contextlib
import copy
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from benchmarks.programs import data, models
from benchmarks.programs.data import FEATURES, OUTPUTS, Batch
from benchmarks.programs.description import Program
from benchmarks.programs.measures import bits, follow, values

_THREAD_SECONDS = 30


class Bystander:
    """A model with data, a backward and an optimizer of its own, whose updates no skip may touch."""

    def __init__(self, device: str) -> None:
        self.model, self.x = nn.Linear(4, 2).to(device), torch.randn(8, 4).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, 0.9)

    def fit(self, steps: int) -> None:
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(self.x).square().mean().backward()
            self.optimizer.step()


class Remedy:
    """The places in a step at which a reference does the sentinel's work by hand."""

    def weigh(self, loss: Tensor, micro_batch: int) -> Tensor:
        return loss

    def after_reduction(self, trainer: "Trainer") -> None:
        pass

    def after_backwards(self, trainer: "Trainer") -> None:
        pass

    def after_step(self, trainer: "Trainer") -> None:
        pass


class Trainer:
    def __init__(self, program: Program) -> None:
        self.program, self.device_type = program, torch.device(program.device).type
        self._remedy = Remedy()
        self.net, self.model = models.build(program)
        self.weights = list(self.model.parameters())
        for weight in self.weights:
            follow("weights", weight)
        second, device = program.second_models, program.device
        self.teacher = nn.Linear(FEATURES, OUTPUTS).to(device).requires_grad_(False) if "teacher" in second else None
        self.head = nn.Linear(OUTPUTS, OUTPUTS).to(device) if "head" in second else None
        self.gain = nn.Parameter(torch.ones(1, device=device)) if "outside_parameter" in second else None
        self.critic = Bystander(device) if "critic" in second else None
        self.probe = Bystander(device) if program.side_thread else None
        self.averages: dict[Any, Tensor] = {}
        self.scores: list[float] = []
        self.optimizers = self._optimizers()
        self.trained = [p for each in self.optimizers for group in each.param_groups for p in group["params"]]
        scheduler = program.scheduler and getattr(torch.optim.lr_scheduler, program.scheduler)
        self.schedulers = [scheduler(optimizer, 2) for optimizer in self.optimizers if scheduler]
        scaler = ShardedGradScaler if program.wrapper == "fsdp1" else torch.amp.GradScaler
        # The scale is small, so that no healthy step overflows.
        self.scaler = scaler(self.device_type, 16.0, growth_interval=2) if program.scaled_steps else None

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        names, trained = self.program.optimizers, [weight for weight in self.weights if weight.requires_grad]
        groups = [[{"params": trained[number :: len(names)]}] for number in range(len(names))]
        if self.gain is not None:
            groups[0].append({"params": [self.gain]})
        kinds = [getattr(torch.optim, name) for name in names]
        optimizers = [kind(group, 0.01, weight_decay=0.01) for kind, group in zip(kinds, groups, strict=True)]
        if self.head is not None:
            optimizers.append(torch.optim.Adam(self.head.parameters(), 0.01))
        return optimizers

    def step(self, number: int, batches: list[Batch], *, left_out: bool, remedy: Remedy | None = None) -> None:
        """With `left_out`, this is the skip by hand that the sentinel's is compared with."""
        self._remedy, is_skipped = remedy or Remedy(), left_out and remedy is None
        before = [buffer.clone() for buffer in self.model.buffers()] if is_skipped else []
        with self._side_thread():
            self._update(batches, self.scaler if number < self.program.scaled_steps else None, left_out)
            self._zero_grad()
        self._remedy.after_step(self)
        self._remedy = Remedy()
        if is_skipped:
            for buffer, value in zip(self.model.buffers(), before, strict=True):
                buffer.data.copy_(value)
        for scheduler in self.schedulers:
            scheduler.step()
        if self.critic:
            self.critic.fit(1)
        self._average()

    def _update(self, batches: list[Batch], scaler: Any, left_out: bool) -> None:
        optimizers = self.optimizers
        if self.program.update == "closure" and not left_out:
            optimizers[0].step(lambda: self._backward(batches, None))
            optimizers = optimizers[1:]
        else:
            self._backward(batches, scaler)
        if self.program.update == "two_passes":
            self._second_pass(batches)
        if scaler and (left_out or self.program.clips):
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if self.program.clips:
            nn.utils.clip_grad_norm_(self.weights, 0.5)
        for optimizer in [] if left_out else optimizers:
            if scaler:
                scaler.step(optimizer)
            else:
                optimizer.step()
        if scaler:
            scaler.update()

    def _second_pass(self, batches: list[Batch]) -> None:
        """As SAM does, it takes the gradient at a point uphill, and then puts the weights back."""
        with torch.no_grad():
            before = [weight.clone() for weight in self.trained]
            for weight in self.trained:
                if weight.grad is not None:
                    weight.add_(weight.grad, alpha=0.01)
        self._zero_grad()
        self._backward(batches, None)
        with torch.no_grad():
            for weight, value in zip(self.trained, before, strict=True):
                weight.copy_(value)

    def _zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(self.program.set_to_none)

    def _backward(self, batches: list[Batch], scaler: Any) -> Tensor:
        for number, (x, y) in enumerate(batches, 1):
            target = self._target(x, y)
            syncs = not self.program.no_sync or number == len(batches)
            with contextlib.nullcontext() if syncs else self._no_sync():
                with self._autocast():
                    output = self.model(x)
                    output = output if self.head is None else self.head(output)
                    output = output if self.gain is None else output * self.gain
                    loss = self._remedy.weigh(F.mse_loss(output.float(), target) / len(batches), number - 1)
                (scaler.scale(loss) if scaler else loss).backward()
            if syncs:
                self._remedy.after_reduction(self)
        self._remedy.after_backwards(self)
        return loss

    def _target(self, x: Tensor, y: Tensor) -> Tensor:
        for _ in range(self.program.rollout):
            with torch.no_grad(), self._autocast():
                y = 0.9 * y + 0.1 * self.model(x).float()
        return y if self.teacher is None else y + self.teacher(x[:, :FEATURES])

    def _autocast(self) -> Any:
        dtype = self.program.autocast
        return torch.autocast(self.device_type, getattr(torch, dtype)) if dtype else contextlib.nullcontext()

    @contextlib.contextmanager
    def _no_sync(self) -> Iterator[None]:
        if self.program.wrapper == "fsdp2":
            self.model.set_requires_gradient_sync(False)
            yield
            self.model.set_requires_gradient_sync(True)
        else:
            with self.model.no_sync():
                yield

    @contextlib.contextmanager
    def _side_thread(self) -> Iterator[None]:
        if self.probe is None:
            yield
            return
        thread = threading.Thread(target=self.probe.fit, args=(6,), daemon=True)
        thread.start()
        yield
        thread.join(_THREAD_SECONDS)
        if thread.is_alive():
            raise TimeoutError("the side thread did not end")

    @torch.no_grad()
    def _average(self) -> None:
        latest: dict[Any, Tensor] = {}
        if "ema_of_parameters" in self.program.second_models:
            latest.update(enumerate(self.weights))
        if "ema_of_state_dict" in self.program.second_models:
            latest.update(self.model.state_dict())
        for key, value in latest.items():
            self.averages[key] = 0.9 * self.averages.get(key, value) + 0.1 * value

    def evaluate(self, rank: int) -> None:
        program = self.program
        if program.evaluation is None or (program.evaluates_on_one_rank and rank != 0):
            return
        model = self.net if program.evaluates_on_one_rank else self.model
        model.eval()
        with contextlib.nullcontext() if program.evaluation == "forgotten" else getattr(torch, program.evaluation)():
            self.scores += [F.mse_loss(model(x), y).item() for x, y in data.evaluation_batches(program)]
        model.train()

    def _saved_parts(self) -> list[Any]:
        return [part for part in (self.model, self.head, *self.optimizers, *self.schedulers, self.scaler) if part]

    def checkpoint(self) -> list[Any]:
        return copy.deepcopy([part.state_dict() for part in self._saved_parts()])

    def load(self, checkpoint: list[Any]) -> None:
        for part, state in zip(self._saved_parts(), checkpoint, strict=True):
            part.load_state_dict(state)

    def _computed(self) -> dict[str, Any]:
        return {
            "weights": [self.weights, self.trained],
            "optimizer state": [list(optimizer.state.values()) for optimizer in self.optimizers],
            "buffers": list(self.model.buffers()),
            "averages": self.averages,
            "evaluation scores": self.scores,
        }

    def values(self) -> dict[str, np.ndarray]:
        return {name: values(part) for name, part in self._computed().items()}

    def bits(self) -> dict[str, str]:
        bystanders = [list(each.model.parameters()) for each in (self.critic, self.probe) if each]
        device = [] if self.device_type == "cpu" else torch.get_device_module(self.device_type).get_rng_state()
        parts = self._computed() | {
            "module attributes": self.net.attributes(),
            "second models": bystanders,
            "torch's generators": [torch.get_rng_state(), device],
            "Python's generator": repr(random.getstate()),
            "NumPy's generator": np.random.get_state(),
            "the private generator": self.net.generator.get_state(),
            "learning rate": [group["lr"] for optimizer in self.optimizers for group in optimizer.param_groups],
            "scale": self.scaler and self.scaler.state_dict(),
        }
        return {name: bits(part) for name, part in parts.items()}
