"""Sets the job's state aside for a replay and puts it back, so that training goes on bit for bit."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from ddp_sentinel.compat import rng
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.tensors import LOW_PRECISION
from ddp_sentinel.probes.base import IsolatedModels, Probe, stand_in_for
from ddp_sentinel.probes.choice import is_parallel
from ddp_sentinel.replay import attributes
from ddp_sentinel.replay.checksums import Checksums, state_of
from ddp_sentinel.replay.program import Program
from ddp_sentinel.replay.writes import WriteBarrier

OUTSIDE = "a parameter outside the model"


class Isolation:
    """For the replays of one diagnosis."""

    def __init__(self, probes: list[Probe]) -> None:
        self._probes = probes
        self.barrier, self.checksums = WriteBarrier(), Checksums()
        self._watched = {id(module) for probe in probes for module in probe.model.modules()}

    @contextlib.contextmanager
    def __call__(self, program: Program, *, fp32: bool) -> Iterator[IsolatedModels]:
        others = [item for item in program.shared_objects() if id(item) not in self._watched]
        modules = [item for item in others if isinstance(item, nn.Module) and not is_parallel(item)]
        unwatched, models = [Probe(module) for module in modules], IsolatedModels()
        self.watch_models(*unwatched)
        self.checksums.watch(program, functools.partial(_outside_tensors, program))
        with contextlib.ExitStack() as stack:
            patches = stack.enter_context(Patches())
            patches.on_undo(self.barrier.restore)
            self._keep_python_state([*self._probes, *unwatched], others, patches)
            for probe in self._probes:
                self._swap_buffers(probe, models, patches, fp32)
                stack.enter_context(probe.isolated(models, fp32=fp32))
            for parameter in (parameter for probe in self._probes for parameter in probe.outside):
                if id(parameter) not in models.stand_ins:
                    models.stand_ins[id(parameter)] = stand_in = stand_in_for(parameter, fp32, patches)
                    # A model's own code can reach the parameter itself, as a global.
                    models.leaves += [(OUTSIDE, leaf) for leaf in {id(t): t for t in (stand_in, parameter)}.values()]
            for probe in unwatched:  # Their gradients are no part of the symptom, so their leaves are dropped.
                stack.enter_context(probe.isolated(IsolatedModels(models.stand_ins), fp32=fp32))
            yield models

    def watch_models(self, *unwatched: Probe) -> None:
        for probe in (*self._probes, *unwatched):
            self.checksums.watch(probe.model, functools.partial(state_of, probe))

    def _keep_python_state(self, probes: list[Probe], others: list[Any], patches: Patches) -> None:
        rng.keep_all(patches)
        owners = [module for probe in probes for module in probe.users_modules()]
        attributes.keep(owners + [item for item in others if not isinstance(item, nn.Module)], patches)

    def _swap_buffers(self, probe: Probe, models: IsolatedModels, patches: Patches, fp32: bool) -> None:
        for slot, original, before in probe.buffers.saved():
            if id(original) not in models.stand_ins:
                widen = fp32 and before.dtype in LOW_PRECISION
                models.stand_ins[id(original)] = before.float() if widen else before.clone()
                self.barrier.note_own(models.stand_ins[id(original)])
            patches.put(slot.owner, slot.key, models.stand_ins[id(original)])
            models.buffers.append((slot, before))


def _outside_tensors(program: Program) -> list[tuple[str, Any]]:
    """Batches are copied for a replay, and parameters are checked with their modules."""
    tensors = [value.held for value in program.outside if not value.batches]
    return [(f"tensor {at} of the loop", t) for at, t in enumerate(tensors) if not isinstance(t, nn.Parameter)]
