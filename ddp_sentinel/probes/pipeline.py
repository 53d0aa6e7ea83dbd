"""torch.distributed.pipelining: all stages check the step together, once the schedule has run it.

One NaN spoils every stage. So each pass of each micro-batch leaves a scalar, and the first bad one is the origin.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddp_sentinel import console
from ddp_sentinel.comm.collectives import Collectives, collectives_so_far
from ddp_sentinel.compat import attachments, private
from ddp_sentinel.compat.compiler import unwrap_compiled
from ddp_sentinel.compat.norms import is_finite, stack
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.compat.tensors import local
from ddp_sentinel.compat.trees import tensors_of
from ddp_sentinel.core.records import Fault, GuiltyRows
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.probes.base import IsolatedModels, Probe, Shard, Steps
from ddp_sentinel.probes.choice import probe_for
from ddp_sentinel.probes.gradient_log import GradientLog

_SCHEDULES = "torch.distributed.pipelining.schedules"
_DATA = ("arg_mbs", "kwarg_mbs", "target_mbs")
_NO_REPLAY = "a pipeline is not replayed, so the line and the cause are not known"
private.declare(
    "a pipeline",
    {
        _SCHEDULES: """_PipelineSchedule _stage _stages _step_microbatches _has_backward _internal_losses
            _maybe_compute_loss""",
        "torch.distributed.pipelining.stage:_PipelineStageBase": """forward_one_chunk backward_one_chunk
            backward_weight_one_chunk bwd_cache""",
    },
)


class Pipeline(nn.Module):
    """This rank's stages as one model, whose forward is the schedule's step. The schedule owns it."""

    def __init__(self, schedule: Any) -> None:
        super().__init__()
        self.schedule: Callable[[], Any] = weakref.ref(schedule)
        self.stages = list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]
        self.run: Callable[[], Any] | None = None
        for stage in self.stages:
            self.add_module(f"stage{stage.stage_index}", stage.submod)

    def forward(self, *data: Any) -> None:
        """The data is passed only to be traced to its batch."""
        run, self.run = self.run, None
        if run is None:
            raise CannotReplay(_NO_REPLAY)
        run()


class _Pass(NamedTuple):
    """One micro-batch's way through one stage, in one direction."""

    micro_batch: int
    order: int
    """Its place on that micro-batch's way through the whole pipeline."""
    stage: int
    direction: str


class PipelineProbe(Probe):
    library = "a pipeline"
    sharded = flattens = scaler_sees_one_shard = locates_faults = True
    declines_replay = _NO_REPLAY

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, Pipeline)

    @staticmethod
    def wrappers_in(model: Any) -> list[nn.Module]:
        if not isinstance(model, private.loaded_class(f"{_SCHEDULES}:_PipelineSchedule")):
            return []
        if "_ddp_sentinel" not in vars(model):
            vars(model)["_ddp_sentinel"] = Pipeline(model)
        return [vars(model)["_ddp_sentinel"]]

    def __init__(self, model: Pipeline) -> None:
        super().__init__(model)
        self._stages = {stage.stage_index: probe_for(unwrap_compiled(stage.submod)) for stage in model.stages}
        self._logs = {index: GradientLog(self) for index in self._stages}
        self._hooked: set[int] = set()
        self._across: Any = model.stages[0].group or dist.group.WORLD
        self._groups: list[Any] | None = None
        self._passes: list[tuple[_Pass, Tensor]] = []
        """Of the running step, each with a scalar that is not finite if its results were not."""
        self._losses: list[Tensor] = []
        self._inputs: dict[tuple[int, int], list[Any]] = {}
        """What the loop itself gave to each stage for each micro-batch."""
        self._count = 0
        self._collectives_before: int | None = None
        for probe in self._stages.values():
            self.patches.on_undo(probe.close)
            probe.patches.undo()  # They only describe their stages.

    def follow(self, steps: Steps) -> None:
        attachments.around(
            self.model.schedule(), "_step_microbatches", functools.partial(self._step, steps), self.patches
        )

    def _step(self, steps: Steps, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Runs collectives."""
        pipeline, with_gradients = self.model, torch.is_grad_enabled()
        trains = with_gradients and pipeline.schedule()._has_backward
        if trains and self._groups is None:
            self._find_groups()

        def run() -> None:
            with torch.set_grad_enabled(with_gradients), Patches() as patches:
                if trains:
                    self._follow_passes(patches)
                step(*args, **kwargs)

        pipeline.run = run
        if trains:
            steps.backward_will_start()
        try:
            with torch.set_grad_enabled(trains):
                pipeline(*args[:3], *(kwargs.get(name) for name in _DATA))
            if trains:
                steps.check_backward(stack(self._losses, self.device).mean() if self._losses else None)
                if not any(parameter.requires_grad for parameter in self.parameters()):  # No optimizer will come.
                    steps.update(lambda skip: not skip)
                self._collectives_before = collectives_so_far()
        finally:
            self.readings.clear()
            self._passes, self._losses, self._inputs = [], [], {}

    def _follow_passes(self, patches: Patches) -> None:
        """Only for one step, since another schedule may run the same stages."""
        wrappers: list[tuple[Any, str, Any]] = [(self.model.schedule(), "_maybe_compute_loss", self._loss)]
        for stage in self.model.stages:
            wrappers.append((stage, "forward_one_chunk", self._forward))
            wrappers += [(stage, name, self._backward) for name in ("backward_one_chunk", "backward_weight_one_chunk")]
        for owner, name, wrapper in wrappers:
            patches.replace(owner, name, functools.partial(wrapper, owner, getattr(owner, name)))

    def _find_groups(self) -> None:
        """Runs collectives. A frozen stage may have no wrapper, and so not know of the other pipelines."""
        within = max((probe.groups() for probe in self._stages.values()), key=_size)
        most, least = self._along_pipeline().all_reduce_max(_size(within), -_size(within))
        self._collectives = None
        self._count = int(self._along_pipeline().all_reduce_sum([super().parameter_count()])[0])
        if most * self._across.size() == dist.get_world_size():
            self._groups = [dist.group.WORLD]
        else:
            self._groups = [*within, self._across] if most == -least else [self._across]

    # The passes.

    def _forward(
        self, stage: Any, run: Any, /, chunk: int, args: Any, kwargs: Any = None, *more: Any, **named: Any
    ) -> Any:
        output = run(chunk, args, kwargs, *more, **named)
        self._inputs[stage.stage_index, chunk] = [args if stage.is_first else (), kwargs]
        self.scan(self._note_outputs, _Pass(chunk, stage.stage_index, stage.stage_index, "forward"), stage, output)
        return output

    def _note_outputs(self, done: _Pass, stage: Any, output: Any) -> None:
        """A mask that is passed on needs no gradient, and masked logits are -inf on purpose."""
        floats = [tensor for tensor in tensors_of(output) if tensor.is_floating_point()]
        for tensor in map(local, [tensor for tensor in floats if tensor.requires_grad] or floats):
            if tensor.numel():
                ends = [tensor.amax().clamp(min=0)] if stage.is_last else torch.aminmax(tensor)
                self._passes += [(done, end) for end in ends]

    def _loss(
        self, schedule: Any, run: Any, /, stage: Any, output: Any, targets: Any, chunk: int, *more: Any, **named: Any
    ) -> None:
        count = len(schedule._internal_losses)
        run(stage, output, targets, chunk, *more, **named)
        for loss in tensors_of(schedule._internal_losses[count:])[:1]:
            self._inputs.setdefault((stage.stage_index, chunk), []).append(targets[chunk])
            self._losses.append(local(loss).mean())
            self._passes.append((_Pass(chunk, stage.num_stages, stage.stage_index, "loss"), self._losses[-1]))

    def _backward(self, stage: Any, run: Any, /, chunk: int, *more: Any, **named: Any) -> Any:
        index, log = stage.stage_index, self._logs[stage.stage_index]
        if index not in self._hooked:  # FSDP2 makes its unsharded parameters in the first forward.
            self._hooked.add(index)
            log.attach(self._stages[index].leaves())
        log.start()
        try:
            return run(chunk, *more, **named)
        finally:
            self.scan(self._note_gradients, _Pass(chunk, 2 * stage.num_stages - index, index, "backward"), stage, log)

    def _note_gradients(self, done: _Pass, stage: Any, log: GradientLog) -> None:
        if (read := log.stop()) is not None:
            self.readings.add(read.norms)
            self._passes.append((done, read.norms.sum()))
        for gradient in () if stage.is_first else map(local, tensors_of(stage.bwd_cache.get(done.micro_batch))):
            self._passes += [(done, end) for end in (torch.aminmax(gradient) if gradient.numel() else ())]

    def first_fault(self) -> Fault | None:
        bad: set[_Pass] = set()
        with console.best_effort("finding the first bad stage"):
            values = stack([value for _, value in self._passes], self.device).tolist() if self._passes else []
            bad = {done for (done, _), value in zip(self._passes, values, strict=True) if not math.isfinite(value)}
        everywhere = set[_Pass]().union(*self._along_pipeline().all_gather(bad))
        # An inf that one stage passes on, and the next one masks, has done no harm.
        harmed = {done.micro_batch for done in everywhere if done.direction != "forward"}
        firsts = (min(done for done in everywhere if done.micro_batch == chunk) for chunk in sorted(harmed))
        with console.best_effort("finding the first bad stage"):
            return self._describe(born) if (born := [done for done in firsts if done in bad]) else None
        return None

    def _describe(self, born: list[_Pass]) -> Fault:
        first = born[0]
        place = "loss" if first.direction == "loss" else f"{first.direction} pass"
        reason = f"the first bad value is in the {place} of stage {first.stage}, micro-batch {first.micro_batch}"
        reason += f", and {len(born) - 1} more went bad on this rank" if born[1:] else ""
        sizes = {chunk: len(t) for (_, chunk), data in self._inputs.items() for t in tensors_of(data)[:1] if t.dim()}
        chunk_of_row = [chunk for chunk in sorted(sizes) for _ in range(sizes[chunk])]
        guilty = {done.micro_batch for done in born}
        inputs = tensors_of([self._inputs.get((done.stage, done.micro_batch)) for done in born])
        numbers = [row for row, chunk in enumerate(chunk_of_row) if chunk in guilty]
        return Fault(
            first.direction,
            reason=f"{reason}; {_NO_REPLAY}",
            micro_batch=first.micro_batch,
            pipeline_stage=first.stage,
            rows=GuiltyRows(numbers, len(chunk_of_row), hold_bad_values=not all(map(is_finite, inputs))),
        )

    def _along_pipeline(self) -> Collectives:
        return Collectives([self._across], self.device)

    # What the model is.

    def _find_device(self) -> torch.device:
        return torch.device(self.model.stages[0].device)

    @property
    def title(self) -> str:
        return type(self.model.schedule()).__name__

    def parts(self) -> list[nn.Module]:
        stages = [probe for probe in self._stages.values() if probe.model is not None]
        return [part for probe in stages for part in (probe.model, unwrap_compiled(probe.inner))]

    def groups(self) -> list[Any]:
        return self._groups or []

    def parameter_count(self) -> int:
        return self._count

    def refresh(self) -> None:
        super().refresh()
        self._hooked.clear()
        for probe in self._stages.values():
            probe.forget_parameters()

    def shards(self) -> Iterator[Shard]:
        for index, probe in self._stages.items():
            yield from (shard._replace(name=f"stage{index}.{shard.name}") for shard in probe.shards())

    def replicated(self) -> Iterator[tuple[Shard, Any]]:
        for index, probe in self._stages.items():
            for shard, group in probe.replicated():
                yield shard._replace(name=f"stage{index}.{shard.name}"), group

    def covered(self) -> set[int]:
        return super().covered().union(*(probe.covered() for probe in self._stages.values()))

    def may_be_reduced_by_hand(self) -> bool:
        return self.collectives.size < dist.get_world_size() and self._collectives_before != collectives_so_far()

    def reduces_in_fp16(self) -> bool:
        return any(probe.reduces_in_fp16() for probe in self._stages.values())

    def forget_bad_step(self) -> None:
        for probe in self._stages.values():
            probe.forget_bad_step()

    def whole_norms(self, norms: dict[str, float]) -> dict[str, float]:
        whole: dict[str, float] = {}
        for index, probe in self._stages.items():
            whole |= probe.whole_norms(
                {name: norm for name, norm in norms.items() if name.startswith(f"stage{index}.")}
            )
        return {name: norm for part in self._along_pipeline().all_gather(whole) for name, norm in part.items()}

    @contextlib.contextmanager
    def isolated(self, models: IsolatedModels, *, fp32: bool) -> Iterator[None]:
        """Another model's step may call a stage."""
        with contextlib.ExitStack() as stack:
            for probe in self._stages.values():
                stack.enter_context(probe.isolated(models, fp32=fp32))
            yield


def _size(groups: list[Any]) -> int:
    return math.prod(group.size() for group in groups)
