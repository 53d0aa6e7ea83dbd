"""`sentinel-run`: torchrun, with the sentinel turned on in every worker and one metrics endpoint for the node."""

import argparse
import functools
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ddp_sentinel import console
from ddp_sentinel.cli import bootstrap, run_arguments
from ddp_sentinel.cli.supervise import JobExit, supervise
from ddp_sentinel.errors import OptionError
from ddp_sentinel.node.monitor import NodeMonitor

EXIT_USAGE = 2
# A victim of another rank's failure exits with one of these: an exception from a broken collective, the backend's
# abort, or torchrun's SIGTERM, caught or not. The later a code stands here, the less likely its rank is the cause.
_VICTIM_CODES = (1, -signal.SIGABRT, 128 + signal.SIGTERM, -signal.SIGTERM)


@dataclass(frozen=True)
class Failure:
    rank: int
    code: int
    """Negative for a signal."""
    time: float
    """In whole seconds, which is all that torchrun keeps."""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = run_arguments.parse(sys.argv[1:] if argv is None else argv)
        variables = run_arguments.worker_variables(arguments, os.environ)
        run_arguments.check_target(arguments)
        os.environ.update(variables)
        # Imported late: the workers of --run-path import this module again, and must not load torch by that.
        from torch.distributed.elastic.multiprocessing.api import SignalException

        return supervise(functools.partial(_launch, arguments), arguments.termination_log, (SignalException,))
    except OptionError as error:
        console.say(f"error: {error}")
        return EXIT_USAGE


def _launch(arguments: argparse.Namespace, monitor: NodeMonitor) -> tuple[JobExit, bool]:
    """Run the job. Returns how it ended, and whether that was by a signal to the launcher."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from ddp_sentinel.cli import run_agent, run_roster

    bootstrap.add_to_path(os.environ, workers_only=True)
    if arguments.run_path and arguments.start_method == "fork":  # No new Python starts, so none reads PYTHONPATH.
        os.register_at_fork(after_in_child=bootstrap.install)
    try:
        run_agent.launch(arguments, monitor)
    except Exception as error:
        if halt := monitor.halt:  # A halt explains any failure, even a rendezvous that other nodes have left.
            return JobExit(halt.exit_code, halt.summary), isinstance(error, SignalException)
        if isinstance(error, SignalException):
            return JobExit(1, f"stopped by {signal_name(error.sigval)}"), True  # torchrun exits 1 too.
        if isinstance(error, run_roster.StaleRendezvous):
            return JobExit(1, str(error)), False
        if not isinstance(error, ChildFailedError):
            raise
        console.write(str(error))  # This is torchrun's table of failures.
        failures = [Failure(rank, failure.exitcode, failure.timestamp) for rank, failure in error.failures.items()]
        return after_failures(failures), False
    halt = monitor.halt
    return JobExit(halt.exit_code, halt.summary) if halt and halt.at_exit else JobExit(0), False


def after_failures(failures: Iterable[Failure]) -> JobExit:
    """The code of the worker that caused the failure. A death by signal is 128 + its number, as in a shell."""
    ordered = sorted(failures, key=lambda failure: failure.time)
    if not ordered:
        return JobExit(1, "the workers failed")
    earliest = [failure for failure in ordered if failure.time <= ordered[0].time + 1]
    cause = min(earliest, key=lambda f: _VICTIM_CODES.index(f.code) if f.code in _VICTIM_CODES else -1)
    if cause.code < 0:
        return JobExit(128 - cause.code, f"rank {cause.rank} was killed by {signal_name(-cause.code)}")
    return JobExit(cause.code or 1, f"rank {cause.rank} exited with code {cause.code}")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


if __name__ == "__main__":
    sys.exit(main())
