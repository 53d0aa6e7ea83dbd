"""The Grafana dashboard of one job."""

from k8s.monitoring.panels import DATASOURCE, Json, graph, lay_out, stat, table
from k8s.monitoring.promql import gained, with_host

# StepStats over the whole time range still show once the job is gone.
RANGE = "$__range"
RATE = "$__rate_interval"
BY_RANK = "rank {{rank}}"


def of_job(metric: str) -> str:
    return f'ddp_sentinel_{metric}{{namespace=~"$namespace", job="$job"}}'


def of_ranks(metric: str) -> str:
    return f'ddp_sentinel_{metric}{{namespace=~"$namespace", job="$job", rank=~"$rank"}}'


def last(selector: str) -> str:
    return f"last_over_time({selector}[{RANGE}])"


def incidents() -> str:
    """Every node counts each incident, so read the node of rank 0, whichever pod that was at the time."""
    rank_zero = 'last_over_time(ddp_sentinel_rank_info{namespace=~"$namespace", job="$job", rank="0"}[$__range])'
    return f"round(sum({gained(of_job('incidents_total'), RANGE)} and on (namespace, instance) {rank_zero}))"


def rate_by_rank(counter: str) -> str:
    return f"sum by (rank) (rate({of_ranks(counter)}[{RATE}]))"


def job_count(counter: str) -> str:
    """For what every rank counts alike."""
    return f"round(max(sum by (rank) ({gained(of_job(counter), RANGE)})))"


def status_row() -> list[Json]:
    live = f"(max({of_job('halted')}) + 1)"
    gone = f"(2 * max(max_over_time({of_job('halted')}[{RANGE}])))"
    return [
        stat(
            "Status",
            "Ended means that no endpoint of the job is being scraped.",
            f"{live} or {gone}",
            colours={0: "text", 1: "green", 2: "red"},
            words=("Ended", "Running", "Halted"),
        ),
        stat(
            "Watched",
            "Whether a backward pass has reached a watched model. It is No while the job starts.",
            f"max({last(of_job('watched'))})",
            colours={0: "orange", 1: "green"},
            words=("No", "Yes"),
        ),
        stat("Step", "Steps that were due, skipped ones included.", f"max({last(of_job('steps_total'))})", "none"),
        stat("Incidents", "In this time range.", incidents(), colours={1: "orange"}),
        stat(
            "Skipped steps",
            "By the sentinel or by GradScaler, in this time range.",
            job_count("skipped_steps_total"),
            colours={1: "orange"},
        ),
        stat("Rollbacks", "In this time range.", job_count("rollbacks_total"), colours={1: "orange"}),
        stat(
            "Steps since an update",
            "Skipped steps in a row.",
            f"max({of_job('steps_since_update')})",
            colours={1: "orange", 20: "red"},
        ),
        stat(
            "Last incident",
            "By the clock of the job's hosts.",
            f"1000 * max({last(of_job('last_incident_timestamp_seconds'))}) > 0",
            unit="dateTimeFromNow",
            empty="none",
        ),
    ]


def training_row() -> list[Json]:
    return [
        graph("Loss", "Each rank's own loss. A NaN shows as a gap.", {BY_RANK: of_ranks("loss")}),
        graph(
            "Gradient norm",
            "Local, before the reduce, unscaled. A rank that stands apart is the one to look at.",
            {BY_RANK: of_ranks("gradient_norm")},
            log=10,
        ),
        graph(
            "Diverging",
            "The share of ranks that find the run to have run away, until it recovers.",
            {"ranks": f"avg({of_ranks('diverging')})"},
            unit="percentunit",
        ),
        graph(
            "Steps a second",
            "All steps, and the skipped ones among them.",
            {
                "steps": f"max({rate_by_rank('steps_total')})",
                "skipped": f"max({rate_by_rank('skipped_steps_total')})",
            },
        ),
    ]


def finite_faults_row() -> list[Json]:
    # A drift or a stall may be known to one rank alone, so the choice of ranks must not hide it.
    return [
        graph(
            "Spikes since the start",
            "Steps whose loss or gradient norm was spike_sigma, or else 6, standard deviations over its mean.",
            {"spikes": f"max({of_job('spikes_total')})"},
        ),
        graph(
            "Drift",
            "1 while any rank knows that the replicas' weights differ. The Blame table has the odd ranks.",
            {"replicas differ": f"max({of_job('drifting')})"},
        ),
        graph(
            "Stalled learning",
            "1 once any rank has found gradients that vanish in fp16, or 16-bit weights that do not move.",
            {"stalled": f"max({of_job('stalled')})"},
        ),
    ]


def recovery_row() -> list[Json]:
    steps = rate_by_rank("steps_total")
    return [
        graph(
            "Steps with a drop",
            "The share of steps whose update was made without their guilty micro-batches.",
            {"steps": f"max({rate_by_rank('dropped_steps_total')} / {steps})"},
            unit="percentunit",
        ),
        graph(
            "Dropped micro-batches a step",
            "Bad data is spread over the ranks. One that stands apart has a bad shard or a bad device.",
            {BY_RANK: f"{rate_by_rank('dropped_micro_batches_total')} / {steps}"},
        ),
        graph(
            "Rollback copy",
            "The step of the latest good copy, with rollback_every. It stands still while the run is unsettled.",
            {"step": f"min({of_ranks('rollback_copy_step')})"},
            unit="none",
        ),
        graph(
            "Memory of the rollback copies",
            "On the host, with rollback_every. 0 means that there is no copy to go back to.",
            {BY_RANK: of_ranks("rollback_copy_bytes")},
            unit="bytes",
        ),
    ]


def blame_row() -> list[Json]:
    blames = with_host(gained(of_ranks("blamed_total"), RANGE), RANGE)
    return [
        table(
            "Blame",
            "Incidents that began on each rank, in this time range.",
            f"round(sum by (rank, host) ({blames})) > 0",
            "incidents",
        ),
        table(
            "Verdicts",
            "One for each culprit, in this time range. unreproducible and device accuse a machine.",
            f"round(sum by (verdict) ({gained(of_job('verdicts_total'), RANGE)})) > 0",
            "culprits",
        ),
        graph(
            "Incidents since the start",
            "By kind, and non-finite outputs in evaluation (with check_eval).",
            {
                "{{kind}}": f"max by (kind) ({of_job('incidents_total')})",
                "in evaluation": f"sum({of_ranks('non_finite_evaluations_total')})",
            },
        ),
    ]


def precision_row() -> list[Json]:
    return [
        graph("Loss scale", "1 without a GradScaler.", {"scale": f"min({of_ranks('loss_scale')})"}, log=2),
        graph(
            "GradScaler events a second",
            "Overflows are counted on the rank whose own gradients overflowed.",
            {
                "back-offs": f"max({rate_by_rank('scaler_backoffs_total')})",
                "growths": f"max({rate_by_rank('scaler_growths_total')})",
                f"overflows, {BY_RANK}": rate_by_rank("scaler_overflows_total"),
            },
        ),
        graph(
            "Overflow headroom",
            "Doublings left before overflow. Near 0 is normal while the loss scale is above 1.",
            {BY_RANK: of_ranks("overflow_headroom_bits")},
            unit="suffix: bits",
        ),
        graph(
            "Lost to rounding",
            "The share of gradients that underflow, and of updates too small to change their weight.",
            {
                "gradients": f"max({of_ranks('gradient_underflow_ratio')})",
                "updates": f"max({of_ranks('update_rounded_away_ratio')})",
            },
            unit="percentunit",
        ),
    ]


def hosts_row() -> list[Json]:
    hosts = f"group by (namespace, instance, host) ({of_ranks('rank_info')})"
    free = f"max by (namespace, instance) ({of_job('host_available_memory_bytes')})"
    return [
        graph(
            "Free memory by host",
            "Memory available to new processes.",
            {"{{host}}": f"{free} * on (namespace, instance) group_right () {hosts}"},
            unit="bytes",
        ),
        graph("Memory by rank", "Host memory, not the GPU's.", {BY_RANK: of_ranks("rank_memory_bytes")}, unit="bytes"),
        graph("CPU by rank", "In cores.", {BY_RANK: rate_by_rank("rank_cpu_seconds_total")}),
        graph(
            "Time since a heartbeat",
            "A rank beats when it finishes a forward pass or a step.",
            {BY_RANK: f"time() - ({of_ranks('heartbeat_timestamp_seconds')} > 0)"},
            unit="s",
        ),
    ]


def sentinel_row() -> list[Json]:
    return [
        graph(
            "Time in the sentinel",
            "Share of wall time. It includes waiting for slower ranks, and diagnosis.",
            {BY_RANK: rate_by_rank("own_seconds_total")},
            unit="percentunit",
        ),
        graph(
            "Sentinel errors",
            "Failures of its own reporting or diagnosis. Each costs a report, not the job.",
            {BY_RANK: of_ranks("errors_total")},
        ),
        graph(
            "Lost protection",
            "Times that a NaN could have reached the weights unseen. The job's output says why.",
            {BY_RANK: of_ranks("unprotected_total")},
        ),
    ]


def label_variable(label: str, within: str, any_number: bool) -> Json:
    variable = {
        "name": label,
        "type": "query",
        "datasource": DATASOURCE,
        "query": f"label_values(ddp_sentinel_steps_total{{{within}}}, {label})",
        "refresh": 2,  # when the time range changes
        "sort": 3 if label == "rank" else 1,  # by number, by name
    }
    if any_number:
        # .* also matches a missing label, and outside Kubernetes there is no namespace.
        variable |= {"multi": True, "includeAll": True, "allValue": ".*", "current": {"text": "All", "value": "$__all"}}
    return variable


def incident_marks() -> Json:
    return {
        "name": "Incidents",
        "datasource": DATASOURCE,
        "enable": True,
        "iconColor": "red",
        # The value is the incident's own time in milliseconds, so the mark does not depend on when it was scraped.
        "expr": f"1000 * max by (job) (max_over_time({of_job('last_incident_timestamp_seconds')}[{RATE}])) > 0",
        "useValueForTime": True,
        "step": "15s",
        "titleFormat": "Incident in {{job}}",
    }


def dashboard() -> Json:
    rows = {
        "Status": status_row(),
        "Training": training_row(),
        "Faults that stay finite": finite_faults_row(),
        "Blame": blame_row(),
        "Recovery": recovery_row(),
        "Precision": precision_row(),
        "Hosts": hosts_row(),
        "The sentinel itself": sentinel_row(),
    }
    variables = [
        {"name": "datasource", "type": "datasource", "query": "prometheus"},
        label_variable("namespace", "", any_number=True),
        label_variable("job", 'namespace=~"$namespace"', any_number=False),
        label_variable("rank", 'namespace=~"$namespace", job="$job"', any_number=True),
    ]
    return {
        "uid": "ddp-sentinel",
        "title": "ddp-sentinel",
        "tags": ["ddp-sentinel", "pytorch"],
        "schemaVersion": 39,
        "graphTooltip": 1,  # one crosshair for all panels
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "templating": {"list": variables},
        "annotations": {"list": [incident_marks()]},
        "panels": lay_out(rows),
    }
