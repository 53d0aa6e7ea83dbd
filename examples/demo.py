"""`make demo`: run a job with a fault under sentinel-run, and show what a scraper saw on /metrics meanwhile."""

import argparse
import contextlib
import http.client
import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from ddp_sentinel.incident import EXIT_HALTED

USUAL_PORT = 29600
PREFIX = "ddp_sentinel_"


class Demo(NamedTuple):
    story: str
    flags: tuple[str, ...]
    script: tuple[str, ...]
    series: tuple[str, ...]
    """Those to show. The demo has failed if the first never rose."""
    exit_code: int = 0


DEMOS = {
    "record": Demo(
        "One record has a NaN loss weight. Rank 3 reads it in step 20, and all ranks skip that step.",
        (),
        ("train.py",),
        ("skipped_steps_total", "incidents_total", "blamed_total", "verdicts_total"),
    ),
    "drop": Demo(
        "One record has a NaN loss weight. Rank 3 reads it in step 20, and the update is made from the other batches.",
        ("--policy", "drop"),
        ("train.py",),
        ("dropped_steps_total", "dropped_micro_batches_total", "incidents_total", "blamed_total"),
    ),
    "divergence": Demo(
        "From step 50 the learning rate grows by half in each step. A warning comes before any NaN, and then a halt.",
        ("--max-skips", "2", "--metrics-linger", "5"),
        ("faults.py", "divergence"),
        ("diverging", "incidents_total", "halted"),
        EXIT_HALTED,
    ),
    "drift": Demo(
        "In step 50 only rank 0 lowers its learning rate. The loss looks fine, but the ranks now train two models.",
        ("--drift-every", "20"),
        ("faults.py", "drift"),
        ("drifting", "incidents_total", "blamed_total"),
    ),
    "rollback": Demo(
        "In step 50 a weight on rank 3 turns NaN. No skip can cure that, so all ranks go back to a copy and go on.",
        ("--rollback-every", "20"),
        ("faults.py", "bad-weight"),
        ("rollbacks_total", "incidents_total", "blamed_total"),
    ),
}


def pick_port() -> int:
    """The port that sentinel-run would take, unless it is busy: this demo would then show another job's figures."""
    chosen = os.environ.get("DDP_SENTINEL_METRICS_PORT", "")
    try:
        listener = socket.create_server(("127.0.0.1", int(chosen) if chosen.isdecimal() else USUAL_PORT))
    except (OSError, OverflowError):
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return listener.getsockname()[1]


def scrape(port: int, names: tuple[str, ...]) -> dict[str, str]:
    """The series of these names that are above zero, with their values; none while the endpoint is down."""
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
    except (OSError, http.client.HTTPException):
        return {}
    shown = tuple(PREFIX + name for name in names)
    samples = (line.rsplit(" ", 1) for line in lines if line.startswith(shown))
    return {series: value for series, value in samples if float(value) > 0}


def main() -> int:
    about = "Other arguments go to the training script."
    parser = argparse.ArgumentParser(description=__doc__, epilog=about, allow_abbrev=False)
    parser.add_argument("--fault", default="record", help=f"one of {', '.join(DEMOS)} (default: record)")
    chosen, rest = parser.parse_known_args()
    if chosen.fault not in DEMOS:
        print(f"There is no demo of {chosen.fault!r}. Set FAULT to one of: {', '.join(DEMOS)}.", file=sys.stderr)
        return 2

    demo, port = DEMOS[chosen.fault], pick_port()
    script = os.path.relpath(Path(__file__).with_name(demo.script[0]))
    port_flag = [] if port == USUAL_PORT else ["--metrics-port", str(port)]
    arguments = ["--nproc", "4", *demo.flags, *port_flag, script, *demo.script[1:], *rest]
    print(demo.story, end="\n\n")
    print("$ sentinel-run", *arguments, flush=True)

    seen: dict[str, str] = {}  # A gauge falls to 0 as the job ends, so the last scrape alone will not do.
    launcher = Path(sysconfig.get_path("scripts"), "sentinel-run")
    with subprocess.Popen([launcher, *arguments], env={"OMP_NUM_THREADS": "1", **os.environ}) as job:
        while job.poll() is None:
            # Ctrl-C reaches the job too, which then ends by itself.
            with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                seen |= scrape(port, demo.series)
                job.wait(timeout=0.25)
    if job.returncode not in (0, demo.exit_code):
        return job.returncode
    if not any(series.startswith(PREFIX + demo.series[0]) for series in seen):
        print(f"The job ended, and /metrics never showed {PREFIX}{demo.series[0]} above 0.", file=sys.stderr)
        return 1
    if job.returncode:
        print(f"\nThe job exited with {job.returncode}, as this demo intends.")
    lines = (f"{series} {value}" for series, value in sorted(seen.items()))
    print(f"\nScraped from http://127.0.0.1:{port}/metrics while the job ran:", *lines, sep="\n  ")
    others = ", ".join(name for name in DEMOS if name != chosen.fault)
    print(f"\n`ddp-sentinel report` draws this run. For another fault, run `make demo FAULT=` with one of: {others}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
