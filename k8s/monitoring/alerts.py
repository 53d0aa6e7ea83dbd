"""The alerts. Each query returns 1 for whatever should fire and nothing otherwise; docs/alerts.md is the runbook."""

from dataclasses import dataclass

from k8s.monitoring.promql import JOB, NODE, RANK, gained, with_host


@dataclass(frozen=True)
class Alert:
    name: str
    severity: str
    query: str
    summary: str
    description: str
    pending: str = "0s"
    """How long the query must hold before the alert fires."""


# .Labels means the same to Prometheus and to Grafana, whose provisioning may read $labels as a variable.
THE_JOB = "{{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.job }}{{ with .Labels.textfile }} ({{ . }}){{ end }}"
THE_RANK = "rank {{ .Labels.rank }} on {{ .Labels.host }}"
THE_CULPRIT = "{{ if .Labels.rank }}" + THE_RANK + " is to blame{{ else }}no rank is named{{ end }}"


def ranks(query: str, window: str) -> str:
    return f"group by ({JOB}, rank, host, pod) (\n{with_host(query, window)}\n)"


def jobs(query: str) -> str:
    return f"group by ({JOB}) (\n{query}\n)"


def ranks_or_else_job(culprits: str, job: str) -> str:
    return f"{culprits}\nor on ({JOB})\n{job}"


def while_stepping(per_rank: str) -> str:
    """A Pushgateway or a textfile keeps a finished job's last figures for ever."""
    return f"({per_rank})\nand on ({RANK}) changes(ddp_sentinel_steps_total[15m]) > 0"


def most_of_the_blame(blames: str, unit: str) -> str:
    """Bad data is spread over the ranks, so a long job blames each in time. Only a lopsided share is news."""
    several = f"count by ({JOB}) (group by ({JOB}, {unit}) (last_over_time(ddp_sentinel_rank_info[6h]))) > 1"
    total = f"sum by ({JOB}) ({BLAMES})"
    # A job that drops expects bad data, and the first few of its many blames may be lopsided by chance.
    drops = gained("ddp_sentinel_dropped_steps_total", "6h")
    enough = f"(({blames}) >= 20\nor ({blames}) >= 3\nunless on ({JOB}) {drops} > 0)"
    return f"{enough}\n/ on ({JOB}) group_left () {total} >= 0.75\nand on ({JOB}) {several}"


def only_drops(window: str) -> str:
    """The jobs that dropped micro-batches, and had no bad step that ended in another way."""
    dropped, skipped, backoffs, evaluations = (
        gained(f"ddp_sentinel_{name}_total", window)
        for name in ("dropped_steps", "skipped_steps", "scaler_backoffs", "non_finite_evaluations")
    )
    halted = f"max_over_time(ddp_sentinel_halted[{window}]) == 1"
    # increase() gives no whole numbers, so half a skip stands for one.
    others = (f"{skipped} - {backoffs} > 0.5", f"{evaluations} > 0", halted)
    return f"\nunless on ({JOB}) ".join([f"{dropped} > 0", *others])


BAD_STEP = '{kind=~"non_finite|overflow"}'
# A drift has its own alert, and a bug in the script would blame the same rank after every restart.
BLAMES = gained('ddp_sentinel_blamed_total{kind!="drift"}', "6h")
MACHINE_VERDICTS = gained('ddp_sentinel_verdicts_total{verdict=~"unreproducible|device"}', "24h")
HOSTS = f"group by ({NODE}, host) (last_over_time(ddp_sentinel_rank_info[24h]))"
# Free memory that never moves is the last push of a job that has ended.
LAUNCHER_IS_UP = "changes(ddp_sentinel_host_available_memory_bytes[3m]) > 0"

HALTED = Alert(
    "DdpSentinelHalted",
    "critical",
    ranks_or_else_job(
        ranks("max_over_time(ddp_sentinel_halt_blamed[15m]) == 1", "15m"),
        # A minute late and sooner over: the culprit's node may be scraped last, and one halt is one page.
        jobs("max_over_time(ddp_sentinel_halted[10m] offset 1m) == 1"),
    ),
    f"{THE_JOB} halted: {THE_CULPRIT}",
    "The sentinel stopped this job. Its newest incident gives the step, the samples, the line and the verdict. "
    "After exit 78 there is no incident, and the job's output gives the reason.",
)

NON_FINITE_STEP = Alert(
    "DdpSentinelNonFiniteStep",
    "warning",
    "("
    + ranks_or_else_job(
        ranks(gained(f"ddp_sentinel_blamed_total{BAD_STEP}", "15m") + " > 0", "15m"),
        jobs(gained(f"ddp_sentinel_incidents_total{BAD_STEP}", "10m") + " > 0"),
    )
    + f")\nunless on ({JOB}) (\n{only_drops('15m')}\n)",
    f"{THE_JOB} had a non-finite step: {THE_CULPRIT}",
    "A loss, gradient or weight was NaN or infinite, or a gradient norm overflowed, in the last 15 minutes.",
    # Time for the culprit's node to be scraped too, or the job would be reported first without it.
    pending="1m",
)

UNPROTECTED = Alert(
    "DdpSentinelUnprotected",
    "warning",
    # The cause is usually in the script, which every rank runs, so one alert serves the job.
    jobs(gained("ddp_sentinel_unprotected_total", "15m") + " > 0"),
    f"{THE_JOB} is not fully protected",
    "In the last 15 minutes a NaN could have reached the weights unseen. "
    "The job's output gives the reason, after 'warning: not protected'.",
)

NOTHING_WATCHED = Alert(
    "DdpSentinelNothingWatched",
    "critical",
    # The gauge is 0 while a job starts too, so 0 alone is no news. An update that went unwatched shows that it trains.
    jobs(
        f"(ddp_sentinel_watched == 0 and on ({NODE}) ddp_sentinel_unprotected_total > 0\n"
        # A job that the sentinel cannot reach reports no update, and only time tells it from one that is starting.
        "or count_over_time((ddp_sentinel_watched == 0)[1h:1m]) >= 60)\n"
        f"and on ({NODE}) {LAUNCHER_IS_UP}\n"
        f"unless on ({JOB}) ddp_sentinel_watched == 1"
    ),
    f"{THE_JOB} runs with nothing watched",
    "No backward pass has reached a watched model, although the job has updated weights or has been up for an hour. "
    "A NaN would go unseen.",
    # Time for a warm-up step on a throwaway model to be followed by the real one.
    pending="5m",
)

SKIPPING_OFTEN = Alert(
    "DdpSentinelSkippingOften",
    "warning",
    jobs("(increase(ddp_sentinel_skipped_steps_total[10m]) >= 3)\n/ increase(ddp_sentinel_steps_total[10m]) > 0.05"),
    f"{THE_JOB} skips over 5% of its steps",
    "The sentinel or GradScaler has been leaving out more than one update in twenty for 15 minutes.",
    # Longer than the window, so that one burst, such as GradScaler's warm-up, never fires it.
    pending="15m",
)

DROPPING_OFTEN = Alert(
    "DdpSentinelDroppingOften",
    "warning",
    # A large job may drop something in most steps and be well. What each rank loses tells how near a halt is.
    jobs(
        "(increase(ddp_sentinel_dropped_micro_batches_total[10m]) >= 3)\n"
        "/ increase(ddp_sentinel_steps_total[10m]) > 0.25"
    ),
    f"{THE_JOB} drops many micro-batches",
    "For 15 minutes a rank has been losing more than one micro-batch in four steps. "
    "The job halts if it drops 90% of one rank's micro-batches, or 45% of all.",
    # Longer than the window, so that one bad stretch of data never fires it.
    pending="15m",
)

ROLLED_BACK = Alert(
    "DdpSentinelRolledBack",
    "warning",
    jobs(gained("ddp_sentinel_rollbacks_total", "30m") + " > 0"),
    f"{THE_JOB} was rolled back",
    "In the last 30 minutes the weights and the optimizer's state went back to a good copy, and the job went on. "
    "The cause may still be there. The job's output gives it, after 'rolled back to step'.",
)

NO_ROLLBACK_COPY = Alert(
    "DdpSentinelNoRollbackCopy",
    "warning",
    # The gauge is absent unless the job asks for rollbacks.
    jobs(while_stepping("ddp_sentinel_rollback_copy_bytes == 0")),
    f"{THE_JOB} has no copy to roll back to",
    "rollback_every is set, but the job has kept no good copy for 15 minutes. Bad weights would halt it.",
    pending="15m",
)

WEIGHTS_NOT_UPDATING = Alert(
    "DdpSentinelWeightsNotUpdating",
    "critical",
    # GradScaler's warm-up can take 16 steps, from 65536 down to 1.
    jobs(while_stepping("ddp_sentinel_steps_since_update >= 20")),
    f"{THE_JOB} has not updated its weights for 20 steps",
    "The job is running, but every one of its latest steps was skipped. It learns nothing.",
)

LOSS_SCALE_COLLAPSING = Alert(
    "DdpSentinelLossScaleCollapsing",
    "warning",
    jobs(while_stepping("min_over_time(ddp_sentinel_loss_scale[5m]) < 1")),
    f"{THE_JOB} has a loss scale under 1",
    "Gradients overflow even unscaled, so GradScaler keeps backing off. The job halts when it reaches min_scale.",
)

DIVERGING = Alert(
    "DdpSentinelDiverging",
    "warning",
    # One rank's bad shard may look like it to that rank alone.
    jobs(f"avg by ({JOB}) (\n{while_stepping('ddp_sentinel_diverging')}\n) > 0.5"),
    f"{THE_JOB} is diverging",
    "The loss, the gradients or the weights have run away and have not come back. "
    "The job's output gives the last good step, after 'the run is diverging'.",
)

SPIKING_OFTEN = Alert(
    "DdpSentinelSpikingOften",
    "warning",
    # Healthy runs spike now and then, and a fast job has many steps in an hour.
    jobs("(increase(ddp_sentinel_spikes_total[1h]) >= 5)\n/ increase(ddp_sentinel_steps_total[1h]) > 0.01"),
    f"{THE_JOB} spikes in over 1% of its steps",
    "In the last hour the loss or the gradient norm stood far over its mean at least 5 times, "
    "and in more than one step in a hundred.",
    pending="5m",
)

DRIFTING = Alert(
    "DdpSentinelDrifting",
    "critical",
    # One rank may be alone in knowing of it, and every rank may be odd, so one alert serves the job.
    jobs(
        while_stepping("ddp_sentinel_drifting == 1")
        + f"\nunless on ({JOB}) max_over_time(ddp_sentinel_halted[15m]) == 1"
    ),
    f"{THE_JOB} trains replicas that differ",
    "The ranks no longer hold the same weights, and the job is going on. "
    "Its drift incident names the odd ranks, the parameters and the cause.",
    # Time for a halt to be scraped, which pages by itself.
    pending="2m",
)

STALLED = Alert(
    "DdpSentinelStalled",
    "warning",
    # Only the ranks that hold the stuck weights may know of it.
    jobs(while_stepping("ddp_sentinel_stalled == 1")),
    f"{THE_JOB} has weights that do not learn",
    "Gradients vanish in fp16, or 16-bit weights round their updates away. "
    "The job's output names the parameters and the cure: search it for 'underflow in fp16' or 'did not move'.",
)

HEADROOM_LOW = Alert(
    "DdpSentinelHeadroomLow",
    "warning",
    # GradScaler raises the scale until it overflows, so headroom near 0 is its normal state.
    ranks(while_stepping("ddp_sentinel_overflow_headroom_bits < 3 unless ddp_sentinel_loss_scale > 1"), "5m"),
    f"{THE_JOB}: {THE_RANK} is under 3 bits from overflow",
    "Values 8 times larger than this rank's largest would be infinite, and no loss scale is left to back off.",
    pending="5m",
)

RANK_BLAMED_REPEATEDLY = Alert(
    "DdpSentinelRankBlamedRepeatedly",
    "warning",
    # A restarted rank keeps its number and may change its host, so this alert has no host.
    f"group by ({JOB}, rank) (\n{most_of_the_blame(f'sum by ({JOB}, rank) ({BLAMES})', 'rank')}\n)",
    f"{THE_JOB}: rank {{{{ .Labels.rank }}}} is blamed again and again",
    "In 6 hours this rank was blamed at least 3 times, and got at least three quarters of the job's blame.",
)

HOST_BLAMED_REPEATEDLY = Alert(
    "DdpSentinelHostBlamedRepeatedly",
    "warning",
    "group by (cluster, host) (\n"
    + most_of_the_blame(f"sum by ({JOB}, host) (\n{with_host(BLAMES, '6h')}\n)", "host")
    + f"\nor\nsum by (cluster, host) (\nsum by ({NODE}) ({MACHINE_VERDICTS})\n* on ({NODE}) group_right () {HOSTS}\n)"
    + " >= 2\n)",
    "Host {{ .Labels.host }} is blamed again and again",
    "It got at least 3 blames and three quarters of one job's blame in 6 hours, "
    "or 2 verdicts of unreproducible or device in a day, in any jobs.",
)

RANK_SILENT = Alert(
    "DdpSentinelRankSilent",
    "warning",
    # One stuck rank stalls all the others within a step, so the heartbeats cannot tell which one it is.
    jobs(
        "(ddp_sentinel_heartbeat_timestamp_seconds > 0) < time() - 300\n"
        f"unless on ({NODE}) ddp_sentinel_halted == 1\n"
        f"and on ({NODE}) {LAUNCHER_IS_UP}"
    ),
    f"{THE_JOB} has ranks that have been silent for 5 minutes",
    "Their launcher is up, but they have finished no forward pass and no step. "
    "A rank that waits for a hung one is silent too, so compare the stacks of all ranks.",
)

ALERTS = (
    HALTED,
    NON_FINITE_STEP,
    UNPROTECTED,
    NOTHING_WATCHED,
    SKIPPING_OFTEN,
    DROPPING_OFTEN,
    ROLLED_BACK,
    NO_ROLLBACK_COPY,
    WEIGHTS_NOT_UPDATING,
    LOSS_SCALE_COLLAPSING,
    DIVERGING,
    SPIKING_OFTEN,
    DRIFTING,
    STALLED,
    HEADROOM_LOW,
    RANK_BLAMED_REPEATEDLY,
    HOST_BLAMED_REPEATEDLY,
    RANK_SILENT,
)
