"""What a launcher does around its job: the node's monitor and endpoint, the last words, and the exit code."""

import contextlib
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from ddp_sentinel import config, console
from ddp_sentinel.incident import EXIT_HALTED
from ddp_sentinel.metrics.loading import start_exporter
from ddp_sentinel.node import channel, settings
from ddp_sentinel.node.closing import NOTHING_WATCHED
from ddp_sentinel.node.monitor import EXPORTING, NodeMonitor
from ddp_sentinel.node.snapshot import EXIT_UNPROTECTED, Halt, strict_summary

_NO_MODEL = (
    "warning: nothing was watched: unless a warning above says otherwise, the job trained no model that the sentinel "
    "could reach. If it did train one, call ddp_sentinel.wrap(model)"
)
_KUBERNETES_LOG = "/dev/termination-log"
_KUBERNETES_LOG_BYTES = 4096


@dataclass(frozen=True)
class JobExit:
    code: int
    reason: str = ""


def supervise(
    launch: Callable[[NodeMonitor], tuple[JobExit, bool]],
    termination_log: str | None,
    signals: tuple[type[BaseException], ...] = (),
) -> int:
    """Run a job, and return the launcher's exit code.

    Args:
        launch: Runs the job. Returns how it ended, and whether that was by a signal to the launcher.
        termination_log: Where to leave the reason for a halt.
        signals: The exceptions that the launcher's signal handlers raise.
    """
    monitor, options = NodeMonitor(in_launcher=True), config.resolve({})
    exporter = start_exporter(monitor, settings.of(options))
    name = os.environ[channel.LAUNCHER_VARIABLE] = secrets.token_hex(10)
    try:
        monitor.listen(name)
    except OSError as error:
        console.say(f"warning: the workers cannot reach the launcher: {error}. They are protected, but have no metrics")
    # torchrun's signal handlers outlast the job. A signal then cuts a wait short and leaves the exit code as it is.
    until_signal = contextlib.suppress(KeyboardInterrupt, *signals)
    try:
        outcome, interrupted = launch(monitor)
        if not interrupted:
            _halt_if_unwatched(outcome, monitor, options.strict if monitor.strict is None else monitor.strict)
        if monitor.halt and monitor.halt.strict:
            outcome = JobExit(EXIT_UNPROTECTED, monitor.halt.summary)
        with until_signal:
            _report(outcome, monitor, termination_log)
            if exporter and not interrupted:
                with console.best_effort(EXPORTING), until_signal:
                    exporter.linger()
    finally:
        with console.best_effort(EXPORTING), until_signal:
            monitor.close()
            if exporter:
                exporter.close()
    return outcome.code


def _halt_if_unwatched(outcome: JobExit, monitor: NodeMonitor, strict: bool) -> None:
    """A job that failed keeps its own code, which says more."""
    if strict and outcome.code == 0 and monitor.nothing_watched:
        monitor.record_remote_halt(Halt(strict_summary(NOTHING_WATCHED), EXIT_HALTED, strict=True))


def _report(outcome: JobExit, monitor: NodeMonitor, termination_log: str | None) -> None:
    with console.best_effort("the closing summary"):
        if summary := monitor.summary():
            console.write(summary)
    if monitor.nothing_watched and outcome.code == 0:
        # A job that wraps a model only to evaluate it has nothing to mend.
        console.say(_NO_MODEL if monitor.strict is None else NOTHING_WATCHED)
    if outcome.code:
        unwatched = "; nothing was watched" if monitor.nothing_watched else ""
        console.say(f"exit {outcome.code}: {outcome.reason}{unwatched}")
    if monitor.halt:  # For other failures an empty log lets Kubernetes show the last lines of output, which say more.
        write_termination_log(termination_log, monitor.halt.summary)


def write_termination_log(path: str | None, reason: str) -> None:
    """Leave the reason where `kubectl describe pod` finds it."""
    if not path and not os.path.isfile(_KUBERNETES_LOG):
        return
    path = path or _KUBERNETES_LOG
    line = console.printable(reason).encode()[: _KUBERNETES_LOG_BYTES - 1].decode(errors="ignore")
    try:
        with open(path, "w", encoding="utf-8") as log:
            log.write(line + "\n")
    except OSError as error:
        console.say(f"warning: cannot write the termination log {path}: {error.strerror}")
