"""The numbers that a step leaves for the exporters: plain Python values, so a scrape never touches a device."""

from dataclasses import dataclass, field

from ddp_sentinel.incident import KINDS, VERDICTS

# These are the series with a rank label. Each is a field of RankMetrics, or is measured by `snapshot.take`.
COUNTERS = {
    "steps": "Optimizer steps that were due, skipped ones included.",
    "skipped_steps": "Steps whose update was left out, by the sentinel or by GradScaler.",
    "scaler_overflows": "Steps in which this rank's own gradients overflowed under a GradScaler.",
    "scaler_backoffs": "Times that GradScaler lowered its scale.",
    "scaler_growths": "Times that GradScaler raised its scale.",
    "dropped_steps": "Steps whose update was made without their guilty micro-batches.",
    "dropped_micro_batches": "This rank's micro-batches that were left out of an update.",
    "rollbacks": "Times that the weights and the optimizer's state went back to an earlier step.",
    "spikes": "Steps whose loss or gradient norm was spike_sigma, or else 6, standard deviations over its mean.",
    "non_finite_evaluations": "Forward passes under eval() or no_grad with a non-finite output.",
    "own_seconds": "Host time in the sentinel, waiting for slower ranks and diagnosis included.",
    "errors": "Failures inside the sentinel, which training survived.",
    "unprotected": "Times that a NaN could have reached the weights unseen. A lost report counts as an error instead.",
    "rank_cpu_seconds": "User and system CPU time of the rank's process.",
}
GAUGES = {
    "gradient_norm": "The unscaled local gradient norm before the reduce; +Inf if it is not finite.",
    "loss": "The rank's latest loss.",
    "loss_scale": "GradScaler's scale; 1 without a scaler.",
    "steps_since_update": "Steps in a row that changed no weights.",
    "overflow_headroom_bits": "Doublings left before the largest scaled gradient overflows.",
    "gradient_underflow_ratio": "The share of gradient values that are too small for their dtype.",
    "update_rounded_away_ratio": "The share of weight updates that are lost to rounding.",
    "diverging": "1 from the step at which the run is found to diverge until it has recovered, else 0.",
    "drifting": "1 from the step at which the replicas' weights are found to differ until they agree, else 0.",
    "stalled": "1 once gradients were found to vanish in fp16, or weights not to move in 16 bits, else 0.",
    "rollback_copy_step": "The step of the latest good copy for a rollback.",
    "rollback_copy_bytes": "The host memory that the rank's copies for a rollback take.",
    "heartbeat_timestamp_seconds": "When the rank last finished a forward pass or a step.",
    "rank_memory_bytes": "Resident memory of the rank's process.",
}


@dataclass
class RankMetrics:
    """One process's metrics. The training thread writes them; any thread may read them. None is "not measured"."""

    rank: int = 0
    models: int = 0
    """The watched models that a backward has reached."""
    steps: int = 0
    skipped_steps: int = 0
    steps_since_update: int = 0
    loss: float | None = None
    gradient_norm: float | None = None
    loss_scale: float = 1.0
    scaler_overflows: int = 0
    scaler_backoffs: int = 0
    scaler_growths: int = 0
    overflow_headroom_bits: float | None = None
    gradient_underflow_ratio: float | None = None
    update_rounded_away_ratio: float | None = None
    diverging: int = 0
    drifting: int = 0
    stalled: int = 0
    states: set[tuple[str, int]] = field(default_factory=set)
    """Which model makes which of these three gauges 1."""
    dropped_steps: int = 0
    dropped_micro_batches: int = 0
    rollbacks: int = 0
    rollback_copy_step: int | None = None
    rollback_copy_bytes: int | None = None
    spikes: int = 0
    non_finite_evaluations: int = 0
    incidents: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    """The whole job's incidents, by kind: every rank that took part counts the same one."""
    verdicts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(VERDICTS, 0))
    """Verdicts on this rank as a culprit."""
    blamed: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    causes: dict[str, int] = field(default_factory=dict)
    """The whole job's incidents, by the words that the closing summary has for them."""
    last_incident_time: float = 0.0
    heartbeat_time: float = 0.0
    """When the training thread last finished a forward or a step, in seconds since the epoch."""
    own_seconds: float = 0.0
    """As of the end of the last backward."""

    def count_step(self, *, skipped: bool) -> None:
        self.steps += 1
        self.skipped_steps += skipped
        self.steps_since_update = self.steps_since_update + 1 if skipped else 0

    def note_state(self, gauge: str, model: int, *, holds: bool) -> None:
        (self.states.add if holds else self.states.discard)((gauge, model))
        setattr(self, gauge, int(any(name == gauge for name, _ in self.states)))


current = RankMetrics()
