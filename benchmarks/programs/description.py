"""What a program is made of, and how a seed chooses it."""

import dataclasses
import random
from typing import Any, NamedTuple

RANKS, STEPS, ROWS = 2, 5, 4
EVALUATED_STEPS = 1, STEPS - 1
_STEPS_WITH_SIGMA = 38
"""`spike_sigma` judges no step before it has seen 32."""


class Fault(NamedTuple):
    cause: str
    """`input` is a NaN in the batch. `forward` and `backward` are finite inputs that make a NaN there.

    `spike` is a target that lies far out, though not so far that `spike_factor` would see it.
    """

    step: int
    rank: int
    micro_batch: int


class Upset(NamedTuple):
    """A write to one weight, just before a step."""

    kind: str
    """`poison` writes a NaN, and `drift` a slightly different value."""
    step: int
    rank: int


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int = 0
    device: str = "cpu"
    wrapper: str = "ddp"
    wrapper_options: tuple[tuple[str, bool], ...] = ()
    loader: str | None = "tensors"
    workers: int = 0
    prefetch: int = 0
    two_loaders: bool = False
    skipped_batches: int = 0
    micro_batches: int = 1
    no_sync: bool = False
    evaluation: str | None = None
    evaluates_on_one_rank: bool = False
    rollout: int = 0
    second_models: tuple[str, ...] = ()
    hooks: tuple[str, ...] = ()
    side_thread: bool = False
    optimizers: tuple[str, ...] = ("SGD",)
    update: str = "step"
    set_to_none: bool = True
    clips: bool = False
    scheduler: str | None = None
    scaled_steps: int = 0
    """The loop uses a GradScaler for this many steps, and then goes on without it."""
    autocast: str | None = None
    state: tuple[str, ...] = ()
    resume: str | None = None
    resume_step: int = 0
    fault: Fault | None = None
    steps: int = STEPS
    options: tuple[tuple[str, Any], ...] = ()
    """The sentinel's."""
    upset: Upset | None = None

    def __repr__(self) -> str:
        """Only what differs from the defaults."""
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return f"Program({', '.join(f'{field.name}={value!r}' for field, value in values if value != field.default)})"

    def bad_step(self, rank: int) -> int | None:
        """The update that this rank must leave out. Plain models do not share their faults."""
        if self.fault is None or (self.wrapper == "plain" and rank != self.fault.rank):
            return None
        return self.fault.step

    def may_drop(self) -> bool:
        return dict(self.options).get("policy") == "drop" and self.fault is not None and self.fault.cause != "spike"

    def undone_steps(self, rank: int) -> range:
        """From the step of the last copy to the one that meets the poison. A resume is followed by a new copy."""
        upset = self.upset
        if upset is None or upset.kind != "poison" or (self.wrapper == "plain" and rank != upset.rank):
            return range(0)
        last = upset.step - 1
        copied = last - last % dict(self.options)["rollback_every"]
        return range(max(copied, self.resume_step if self.resume_step <= last else 0), upset.step + 1)


_WRAPPER_OPTIONS = {
    "plain": {},
    "ddp": {
        "find_unused_parameters": True,
        "gradient_as_bucket_view": True,
        "static_graph": True,
        "broadcast_buffers": False,
    },
    "fsdp1": {"use_orig_params": True},
    "fsdp2": {"reshard_after_forward": False},
}


def generate(seed: int, device: str = "cpu") -> Program:
    return _with_options(_loop(seed, device))


def _with_options(program: Program) -> Program:
    """These are drawn apart, so that a seed's loop does not depend on them."""
    chance, fault, upset, steps = random.Random(f"options {program.seed}"), program.fault, None, STEPS
    shares = {
        ("policy", "drop"): 0.55,
        ("rollback_every", chance.choice((1, 2, 3))): 0.5,
        ("drift_every", 1): 0.5,
        # BatchNorm over so few rows has true spikes of 14 sigma, which no reference would leave out.
        ("spike_sigma", 30): 0.12 * (program.rollout <= 2),
    }
    options = {name: value for (name, value), share in shares.items() if chance.random() < share}
    rank, step = chance.randrange(RANKS), chance.randrange(1, STEPS)
    if "spike_sigma" in options:
        steps, options["spikes"] = _STEPS_WITH_SIGMA, "skip"
        if fault and chance.random() < 0.6:
            fault = fault._replace(cause="spike", step=steps - step)
    if fault and options.get("policy") == "drop" and "codebook" in program.state and program.no_sync:
        # The guilty micro-batch would spoil the codes that the later ones read.
        fault = fault._replace(micro_batch=program.micro_batches - 1)
    if fault is None and chance.random() < 0.7:
        # A resume would lose the checksum that is on its way.
        can_drift = "drift_every" in options and program.wrapper == "ddp" and program.resume_step < step
        upsets = [Upset("drift", step - 1, rank)] * can_drift
        upsets += [Upset("poison", step, rank)] * ("rollback_every" in options and _can_go_back(program, step))
        upset = chance.choice(upsets) if upsets else None
    return dataclasses.replace(program, fault=fault, steps=steps, options=tuple(options.items()), upset=upset)


def _can_go_back(program: Program, step: int) -> bool:
    return (
        step != program.resume_step  # A load ends the old copies.
        and "head" not in program.second_models  # Its optimizer holds none of the model, and is not rolled back.
        and program.autocast != "float16"  # The scale goes back too, and the rounding depends on it.
        # After a forward with no backward, DDP reduces even under no_sync, and the copy is made there.
        and not (program.evaluation == "forgotten" and program.no_sync)
        # After an evaluation FSDP may still hold gathered weights, and meet the poison a step later.
        and not (program.evaluation and program.wrapper.startswith("fsdp") and step - 1 in EVALUATED_STEPS)
    )


def _loop(seed: int, device: str) -> Program:
    """Each condition here keeps out a mixture that bare torch refuses, or that has no reference."""
    chance = random.Random(seed)

    def sometimes(share: float, *choices: Any, otherwise: Any = None) -> Any:
        return chance.choice(choices) if chance.random() < share else otherwise

    def some(share: float, *choices: Any) -> tuple[Any, ...]:
        return tuple(choice for choice in choices if chance.random() < share)

    def happens(share: float) -> bool:
        return chance.random() < share

    wrapper = chance.choice(("plain", "ddp", "ddp", "ddp", "fsdp1", "fsdp2"))
    options = some(0.5 if wrapper == "fsdp1" else 0.2, *_WRAPPER_OPTIONS[wrapper].items())
    whole, static = wrapper in ("plain", "ddp"), "static_graph" in dict(options)
    loader = sometimes(0.85, "tensors", "dicts", "numpy", "collate", "iterable")
    micro_batches = sometimes(0.35, 2, 3, otherwise=1)
    evaluation = sometimes(0.45, "no_grad", *["inference_mode"] * whole, *["forgotten"] * (whole and not static))
    update = sometimes(0.25, "closure", "two_passes", otherwise="step")
    scaled_steps = sometimes(0.3 * (update == "step"), STEPS, STEPS, 1, 2, otherwise=0)
    # GradScaler cannot unscale DTensors together with plain tensors.
    outside = ["outside_parameter"] * (wrapper != "fsdp2" or not scaled_steps)
    # A bad first pass would spoil the key encoder for good, with or without the sentinel.
    momentum = ["momentum_encoder"] * (whole and update != "two_passes")
    resume = sometimes(0.2, "in_place", "rebuilt")
    fault = None
    if happens(0.5):
        step = chance.randrange(STEPS)
        # Under a scaler, a NaN that only backward makes is an ordinary overflow.
        cause = chance.choice(("input", "forward", *["backward"] * (step >= scaled_steps)))
        fault = Fault(cause, step, chance.randrange(RANKS), chance.randrange(micro_batches))
    return Program(
        seed=seed,
        device=device,
        wrapper=wrapper,
        wrapper_options=options,
        loader=loader,
        workers=int(loader is not None and happens(0.03)),
        prefetch=sometimes(0.2, 1, 2, otherwise=0),
        two_loaders=loader is not None and happens(0.15),
        skipped_batches=sometimes(0.15, 3, 60, otherwise=0),
        micro_batches=micro_batches,
        no_sync=micro_batches > 1 and wrapper != "plain" and not static and happens(0.6),
        evaluation=evaluation,
        evaluates_on_one_rank=evaluation is not None and whole and happens(0.3),
        rollout=sometimes(0.2, 1, 2, 40 if whole else 6, otherwise=0),
        second_models=some(0.12, "teacher", "ema_of_state_dict", "ema_of_parameters", "head", "critic", *outside),
        hooks=some(0.15, "forward", "activation_gradient", *["parameter_gradient"] * whole),
        side_thread=happens(0.1),
        optimizers=tuple(chance.sample(("SGD", "AdamW", "RMSprop", "Adagrad"), sometimes(0.2, 2, otherwise=1))),
        update=update,
        set_to_none=happens(0.75),
        clips=whole and update == "step" and happens(0.2),
        scheduler=sometimes(0.4, "StepLR", "CosineAnnealingLR"),
        scaled_steps=scaled_steps,
        autocast=sometimes(0.5 if scaled_steps else 0.15, "bfloat16", *["float16"] * bool(scaled_steps)),
        state=some(0.15, "batch_norm", "codebook", "counter", "list", "python", "numpy", "generator", *momentum),
        resume=resume,
        resume_step=chance.randrange(1, STEPS) if resume else 0,
        fault=fault,
    )
