"""Stories for `promtool test rules`, one sample a minute. "0x9 1" is ten zeros, then a one."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    alert: str
    story: str
    series: dict[str, str]
    fires: dict[str, dict[str, str]] = field(default_factory=dict)
    """Summary and labels of each alert that fires at `minute`. No other may fire, then or at any other time."""
    minute: int = 12


HOSTS = {0: "a", 1: "a", 2: "b", 3: "b"}


def node(host, metric, values, /, job="train", **labels):
    text = ",".join(f'{name}="{value}"' for name, value in {"job": job, "instance": f"{host}:29600", **labels}.items())
    return {f"ddp_sentinel_{metric}{{{text}}}": values}


def rank(number, metric, values, **labels):
    return node(HOSTS[number], metric, values, rank=number, **labels)


def job(values="1x60", **labels):
    """Four ranks on two hosts."""
    return {k: v for r, host in HOSTS.items() for k, v in rank(r, "rank_info", values, host=host, **labels).items()}


def blamed(number, values, kind="non_finite"):
    return rank(number, "blamed_total", values, kind=kind)


def halted(values):
    return node("a", "halted", values) | node("b", "halted", values)


def verdicts(job_name, host, verdict):
    info = {f'ddp_sentinel_rank_info{{job="{job_name}",instance="{host}:29600",rank="0",host="{host}"}}': "1x5"}
    return info | node(host, "verdicts_total", "0x4 1", job=job_name, verdict=verdict)


def heartbeats(*values):
    return {k: v for number, beats in enumerate(values) for k, v in rank(number, HEARTBEAT, beats).items()}


HEARTBEAT = "heartbeat_timestamp_seconds"
STEPPING = rank(2, "steps_total", "0+100x60")
ENDED_LONG_AGO = rank(2, "steps_total", "500x60")
LAUNCHERS_UP = node("a", "host_available_memory_bytes", "1+1x30") | node("b", "host_available_memory_bytes", "1+1x30")
JOB = {"job": "train"}
RANK_2 = {**JOB, "rank": "2", "host": "b"}
HALT_BY_2 = {"train halted: rank 2 on b is to blame": RANK_2}
BAD_STEP_BY_2 = {"train had a non-finite step: rank 2 on b is to blame": RANK_2}
UNPROTECTED = {"train is not fully protected": JOB}
NOTHING_WATCHED = {"train runs with nothing watched": JOB}
UP_FOR_LONG = node("a", "host_available_memory_bytes", "1+1x90") | node("b", "host_available_memory_bytes", "1+1x90")
UPDATED_UNWATCHED = rank(2, "unprotected_total", "0x4 1x85")
DRIFTING = {"train trains replicas that differ": JOB}


def drop(number, values):
    """Every rank counts the step and the incident, and the culprit alone its micro-batch and its blame."""
    counts = rank(0, "dropped_steps_total", values) | node("a", "incidents_total", values, kind="non_finite")
    return counts | blamed(number, values) | rank(number, "dropped_micro_batches_total", values)


def skips(values, by_scaler="0x60"):
    return rank(0, "skipped_steps_total", values) | rank(0, "scaler_backoffs_total", by_scaler)


CASES = [
    Case(
        "Halted",
        "one scrape saw the halt, and the job was gone",
        job("1x5 stale") | halted("0x4 1 stale") | rank(2, "halt_blamed", "0x4 1 stale") | rank(3, "halt_blamed", "0"),
        HALT_BY_2,
    ),
    Case("Halted", "the halt was the first scrape", job("1") | halted("1") | rank(2, "halt_blamed", "1"), HALT_BY_2),
    Case(
        "Halted",
        "the culprit's node is scraped a minute after the other",
        job() | node("a", "halted", "0x3 1 1 1") | node("b", "halted", "0x4 1") | rank(2, "halt_blamed", "0x4 1"),
        HALT_BY_2,
    ),
    Case(
        "Halted",
        "no culprit",
        job() | halted("0x4 1") | rank(2, "halt_blamed", "0x5"),
        {"train halted: no rank is named": JOB},
    ),
    Case(
        "Halted",
        "a job of the same name in another namespace has its own alert",
        job(namespace="x")
        | job(namespace="y")
        | rank(2, "halt_blamed", "0x4 1", namespace="x")
        | node("a", "halted", "0x4 1", namespace="y"),
        {
            "x/train halted: rank 2 on b is to blame": {**RANK_2, "namespace": "x"},
            "y/train halted: no rank is named": {**JOB, "namespace": "y"},
        },
    ),
    Case(
        "Halted",
        "an earlier job's textfile still holds a halt by the same rank",
        job(textfile="old")
        | job(textfile="new")
        | rank(2, "halt_blamed", "1x60", textfile="old")
        | rank(2, "halt_blamed", "0x4 1x55", textfile="new"),
        {f"train ({name}) halted: rank 2 on b is to blame": {**RANK_2, "textfile": name} for name in ("old", "new")},
    ),
    Case("Halted", "a job that finished", job("1x5") | halted("0x5 stale") | rank(2, "halt_blamed", "0x5 stale")),
    Case(
        "NonFiniteStep",
        "a skip",
        job() | blamed(2, "0x4 1x55") | node("a", "incidents_total", "0x3 1x56", kind="non_finite"),
        BAD_STEP_BY_2,
    ),
    Case("NonFiniteStep", "a skip before the first scrape", job() | blamed(2, "1x60"), BAD_STEP_BY_2),
    Case("NonFiniteStep", "a skip, then a restart", job() | blamed(2, "0x3 1 0x50"), BAD_STEP_BY_2),
    Case("NonFiniteStep", "a later overflow", job() | blamed(2, "0x29 1x30", "overflow"), BAD_STEP_BY_2, minute=35),
    Case(
        "NonFiniteStep",
        "no culprit",
        job() | node("a", "incidents_total", "0x4 1x55", kind="non_finite"),
        {"train had a non-finite step: no rank is named": JOB},
    ),
    Case("NonFiniteStep", "one drop", job() | drop(2, "0x4 1x55") | skips("0x60")),
    Case("NonFiniteStep", "a drop before the first scrape", job() | drop(2, "1x60") | skips("0x60")),
    Case(
        "NonFiniteStep",
        "drops all the time, beside GradScaler's back-offs",
        job() | drop(2, "0+9x60") | skips("0+1x60", by_scaler="0+1x60"),
    ),
    Case(
        "NonFiniteStep",
        "a job that drops has to skip a step",
        job() | drop(2, "0+9x60") | skips("0x29 1x30"),
        BAD_STEP_BY_2,
        minute=35,
    ),
    Case("NonFiniteStep", "a job that drops halts", job() | drop(2, "0+9x5") | halted("0x4 1"), BAD_STEP_BY_2),
    Case(
        "NonFiniteStep",
        "a job that drops has a NaN in evaluation",
        job() | drop(2, "0+9x60") | rank(2, "non_finite_evaluations_total", "0x4 1x55"),
        BAD_STEP_BY_2,
    ),
    Case(
        "NonFiniteStep",
        "it is another job that drops",
        job() | blamed(2, "0x4 1x55") | rank(2, "dropped_steps_total", "0+9x60", job="other"),
        BAD_STEP_BY_2,
    ),
    Case("NonFiniteStep", "only a drift", job() | blamed(2, "0x4 1x55", "drift")),
    Case("NonFiniteStep", "only a spike", job() | blamed(2, "0x60") | blamed(2, "0x4 1x55", "spike")),
    Case(
        "Unprotected",
        "every step of two ranks",
        rank(0, "unprotected_total", "0+100x60") | rank(2, "unprotected_total", "0+100x60"),
        UNPROTECTED,
    ),
    Case("Unprotected", "once, late in the job", rank(2, "unprotected_total", "0x29 1x30"), UNPROTECTED, minute=35),
    Case("Unprotected", "once, before the first scrape", rank(2, "unprotected_total", "1x60"), UNPROTECTED),
    Case(
        "Unprotected", "only a report failed", rank(2, "unprotected_total", "0x60") | rank(2, "errors_total", "0+1x60")
    ),
    Case(
        "NothingWatched",
        "an update that nothing watched",
        UP_FOR_LONG | node("a", "watched", "0x90") | node("b", "watched", "0x90") | UPDATED_UNWATCHED,
        NOTHING_WATCHED,
    ),
    Case(
        "NothingWatched",
        "it trained before the first scrape",
        UP_FOR_LONG | node("b", "watched", "0x90") | rank(2, "unprotected_total", "1x90"),
        NOTHING_WATCHED,
    ),
    Case(
        "NothingWatched",
        "no rank is heard for over an hour",
        UP_FOR_LONG | node("a", "watched", "0x90"),
        NOTHING_WATCHED,
        minute=66,
    ),
    Case(
        "NothingWatched",
        "fifty minutes to start",
        UP_FOR_LONG | node("b", "watched", "0x50 1x40") | rank(2, "unprotected_total", "0x90"),
    ),
    Case(
        "NothingWatched",
        "two short starts, an hour apart",
        UP_FOR_LONG | node("b", "watched", "0x10 stale _x45 0x20 1x10"),
    ),
    Case("NothingWatched", "a warm-up step", UP_FOR_LONG | node("b", "watched", "0x7 1x80") | UPDATED_UNWATCHED),
    Case(
        "NothingWatched",
        "another node of the job does the training",
        UP_FOR_LONG | node("a", "watched", "0 1x89") | node("b", "watched", "0x90") | UPDATED_UNWATCHED,
    ),
    Case(
        "NothingWatched",
        "an old push",
        node("b", "host_available_memory_bytes", "7x90") | node("b", "watched", "0x90") | UPDATED_UNWATCHED,
    ),
    Case(
        "SkippingOften",
        "one step in ten",
        STEPPING | rank(2, "skipped_steps_total", "0+10x60"),
        {"train skips over 5% of its steps": JOB},
        minute=20,
    ),
    Case("SkippingOften", "one step in a hundred", STEPPING | rank(2, "skipped_steps_total", "0+1x60")),
    Case(
        "SkippingOften",
        "GradScaler's warm-up in a slow job",
        rank(2, "steps_total", "0+5x60") | rank(2, "skipped_steps_total", "0 5 10x58"),
    ),
    Case(
        "DroppingOften",
        "a rank loses a micro-batch in every other step",
        STEPPING | drop(2, "0+50x60"),
        {"train drops many micro-batches": JOB},
        minute=20,
    ),
    Case(
        "DroppingOften",
        "most steps of a large job drop, and each rank loses little",
        STEPPING | rank(2, "dropped_steps_total", "0+60x60") | rank(2, "dropped_micro_batches_total", "0+10x60"),
    ),
    Case("DroppingOften", "one bad stretch of data", STEPPING | drop(2, "0x4 80+80x4 400x50")),
    Case("DroppingOften", "a few in a very slow job", rank(2, "steps_total", "0+0.5x60") | drop(2, "0+0.2x60")),
    Case(
        "RolledBack",
        "every rank counts the one rollback",
        rank(0, "rollbacks_total", "0x4 1x55") | rank(2, "rollbacks_total", "0x4 1x55"),
        {"train was rolled back": JOB},
    ),
    Case("RolledBack", "before the first scrape", rank(2, "rollbacks_total", "1x60"), {"train was rolled back": JOB}),
    Case("RolledBack", "only copies", rank(2, "rollbacks_total", "0x60") | rank(2, "rollback_copy_step", "0+100x60")),
    Case(
        "NoRollbackCopy",
        "a host lacks the memory",
        STEPPING | rank(2, "rollback_copy_bytes", "0x60"),
        {"train has no copy to roll back to": JOB},
        minute=20,
    ),
    Case("NoRollbackCopy", "the first copy comes late", STEPPING | rank(2, "rollback_copy_bytes", "0x9 4096x50")),
    Case("NoRollbackCopy", "an old push", ENDED_LONG_AGO | rank(2, "rollback_copy_bytes", "0x60")),
    Case(
        "WeightsNotUpdating",
        "every step is skipped",
        STEPPING | rank(2, "steps_since_update", "0x9 100+100x10"),
        {"train has not updated its weights for 20 steps": JOB},
    ),
    Case("WeightsNotUpdating", "GradScaler's warm-up", STEPPING | rank(2, "steps_since_update", "0 8 16 0x30")),
    Case("WeightsNotUpdating", "an old push", ENDED_LONG_AGO | rank(2, "steps_since_update", "32x60")),
    Case(
        "LossScaleCollapsing",
        "the scale falls under 1",
        STEPPING | rank(2, "loss_scale", "65536x8 64 0.25"),
        {"train has a loss scale under 1": JOB},
    ),
    Case("LossScaleCollapsing", "routine back-offs", STEPPING | rank(2, "loss_scale", "65536 64 128 64x30")),
    Case("LossScaleCollapsing", "no scaler", STEPPING | rank(2, "loss_scale", "1x30")),
    Case(
        "Diverging",
        "the run turns on every rank",
        STEPPING
        | rank(3, "steps_total", "0+100x60")
        | rank(2, "diverging", "0x9 1x30")
        | rank(3, "diverging", "0x9 1x30"),
        {"train is diverging": JOB},
    ),
    Case(
        "Diverging",
        "one rank of two reads a bad shard",
        STEPPING | rank(3, "steps_total", "0+100x60") | rank(2, "diverging", "0x9 1x30") | rank(3, "diverging", "0x40"),
    ),
    Case("Diverging", "an old push", ENDED_LONG_AGO | rank(2, "diverging", "1x60")),
    Case(
        "SpikingOften",
        "one step in fifty",
        STEPPING | rank(2, "spikes_total", "0+2x60"),
        {"train spikes in over 1% of its steps": JOB},
    ),
    Case("SpikingOften", "one in a slow job", rank(2, "steps_total", "0+1x60") | rank(2, "spikes_total", "0x4 1x55")),
    Case("SpikingOften", "many in a fast job", rank(2, "steps_total", "0+1000x60") | rank(2, "spikes_total", "0+1x60")),
    Case(
        "Drifting",
        "one rank alone knows of it",
        STEPPING | rank(3, "steps_total", "0+100x60") | rank(2, "drifting", "0x4 1x55") | rank(3, "drifting", "0x60"),
        DRIFTING,
    ),
    Case(
        "Drifting",
        "every rank knows of it",
        STEPPING | rank(0, "steps_total", "0+100x60") | rank(2, "drifting", "1x60") | rank(0, "drifting", "1x60"),
        DRIFTING,
    ),
    Case(
        "Drifting",
        "it halts the job, which pages by itself",
        rank(2, "steps_total", "0+100x5 500x50") | rank(2, "drifting", "0x4 1x55") | node("a", "halted", "0x5 1x54"),
    ),
    Case("Drifting", "the loop mends it at once", STEPPING | rank(2, "drifting", "0x4 1 0x50")),
    Case("Drifting", "an old push", ENDED_LONG_AGO | rank(2, "drifting", "1x60")),
    Case(
        "Stalled",
        "one rank holds the stuck weights",
        STEPPING | rank(3, "steps_total", "0+100x60") | rank(2, "stalled", "0x4 1x55") | rank(3, "stalled", "0x60"),
        {"train has weights that do not learn": JOB},
    ),
    Case("Stalled", "learning", STEPPING | rank(2, "stalled", "0x60")),
    Case("Stalled", "an old push", ENDED_LONG_AGO | rank(2, "stalled", "1x60")),
    Case(
        "HeadroomLow",
        "fp16 without a scaler",
        job() | STEPPING | rank(2, "overflow_headroom_bits", "9 6 2x30") | rank(2, "loss_scale", "1x30"),
        {"train: rank 2 on b is under 3 bits from overflow": RANK_2},
    ),
    Case(
        "HeadroomLow",
        "under a GradScaler",
        job() | STEPPING | rank(2, "overflow_headroom_bits", "0.5x30") | rank(2, "loss_scale", "1024x30"),
    ),
    Case(
        "HeadroomLow",
        "a brief dip",
        job() | STEPPING | rank(2, "overflow_headroom_bits", "9 2 2 9x30") | rank(2, "loss_scale", "1x30"),
    ),
    Case(
        "RankBlamedRepeatedly",
        "three blames of two kinds on one rank",
        job() | blamed(2, "0 1 1 2x30") | blamed(2, "0x5 1x30", "spike") | blamed(0, "0x8 1x30"),
        {"train: rank 2 is blamed again and again": {**JOB, "rank": "2"}},
    ),
    Case(
        "RankBlamedRepeatedly",
        "one blame in each of three attempts",
        job() | blamed(2, "0 1 0 1 0 1"),
        {"train: rank 2 is blamed again and again": {**JOB, "rank": "2"}},
    ),
    Case(
        "RankBlamedRepeatedly",
        "nearly all that a job drops is one rank's",
        job() | drop(2, "0+3x30") | blamed(0, "0x8 1x30"),
        {"train: rank 2 is blamed again and again": {**JOB, "rank": "2"}},
    ),
    Case("RankBlamedRepeatedly", "the first few drops are one rank's", job() | drop(2, "0+1x5 5x30")),
    Case("RankBlamedRepeatedly", "the same drift in three attempts", job() | blamed(2, "0+1x3 3x30", "drift")),
    Case("RankBlamedRepeatedly", "twice", job() | blamed(2, "0 1 2x30")),
    Case("RankBlamedRepeatedly", "bad data on all ranks", job() | blamed(0, "0+1x30") | blamed(2, "0+1x30")),
    Case("RankBlamedRepeatedly", "a job of one rank", rank(0, "rank_info", "1x30", host="a") | blamed(0, "0+1x30")),
    Case(
        "HostBlamedRepeatedly",
        "three blames on the two ranks of one host",
        job() | blamed(2, "0 1 2x30") | blamed(3, "0x5 1x30"),
        {"Host b is blamed again and again": {"host": "b"}},
    ),
    Case(
        "HostBlamedRepeatedly",
        "two jobs accuse one machine",
        verdicts("first", "b", "device") | verdicts("second", "b", "unreproducible"),
        {"Host b is blamed again and again": {"host": "b"}},
        minute=30,
    ),
    Case("HostBlamedRepeatedly", "the first few drops are one host's", job() | drop(2, "0+1x5 5x30")),
    Case(
        "HostBlamedRepeatedly",
        "a job that drops accuses one machine twice",
        job() | drop(2, "0 1 2x30") | node("b", "verdicts_total", "0 1 2x30", verdict="device"),
        {"Host b is blamed again and again": {"host": "b"}},
    ),
    Case(
        "HostBlamedRepeatedly",
        "a drift of a host's ranks",
        job() | blamed(2, "0 2", "drift") | blamed(3, "0 2", "drift"),
    ),
    Case("HostBlamedRepeatedly", "bad data on both hosts", job() | blamed(0, "0+1x30") | blamed(2, "0+1x30")),
    Case("HostBlamedRepeatedly", "two machines", verdicts("first", "a", "device") | verdicts("second", "b", "device")),
    Case("HostBlamedRepeatedly", "data verdicts", verdicts("first", "b", "data") | verdicts("second", "b", "data")),
    Case(
        "RankSilent",
        "one rank hangs, and the oldest heartbeat may be of one that waits for it",
        job() | LAUNCHERS_UP | heartbeats("122x30", "122x30", "121x30", "122x30"),
        {"train has ranks that have been silent for 5 minutes": JOB},
    ),
    Case(
        "RankSilent",
        "a killed job's textfile lies beside a running job's",
        job(textfile="old")
        | rank(0, HEARTBEAT, "1x30", textfile="old")
        | node("a", "host_available_memory_bytes", "1+1x30", textfile="new"),
    ),
    Case("RankSilent", "training", job() | LAUNCHERS_UP | heartbeats("1+60x30")),
    Case("RankSilent", "before the first forward", job() | LAUNCHERS_UP | heartbeats("0x30")),
    Case("RankSilent", "halted", job() | LAUNCHERS_UP | halted("1x30") | heartbeats("1x30")),
    Case("RankSilent", "an old push", job() | node("a", "host_available_memory_bytes", "7x30") | heartbeats("1x30")),
]
