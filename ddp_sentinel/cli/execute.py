"""`ddp-sentinel exec`: any command, with the sentinel turned on in each Python that it starts. No torch here."""

import argparse
import contextlib
import functools
import math
import os
import shutil
import signal
from collections.abc import Sequence
from typing import Any

from ddp_sentinel.cli import bootstrap, child, run_arguments
from ddp_sentinel.cli.exec_relay import Relay
from ddp_sentinel.cli.run import signal_name
from ddp_sentinel.cli.supervise import JobExit, supervise
from ddp_sentinel.compat import place
from ddp_sentinel.errors import OptionError
from ddp_sentinel.node import channel
from ddp_sentinel.node.monitor import NodeMonitor
from ddp_sentinel.node.snapshot import EXIT_UNPROTECTED, Halt

NAME = "exec"
_USAGE = "ddp-sentinel exec [options] -- COMMAND [ARGUMENT ...]"
_DESCRIPTION = (
    "Run a command with a NaN sentinel in every Python process that it starts: python train.py, accelerate launch, "
    "deepspeed, torchrun, srun. Exits 65 after a halt, 75 after a halt that a restart elsewhere may cure, "
    f"{EXIT_UNPROTECTED} if --strict ends the job, and otherwise with the command's own code."
)
_ANSWER_SECONDS = 10.0
_OTHER_TASKS_SECONDS = 10.0


def add_commands(commands: Any) -> None:
    """This only lists it. `main` parses its line, so that no word of the command is taken for a flag."""
    commands.add_parser(NAME, help="run any command with the sentinel turned on")


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the flags and the command."""
    parser = run_arguments.Parser(
        f"ddp-sentinel {NAME}", _USAGE, _DESCRIPTION, parents=[run_arguments.option_flags()], allow_abbrev=False
    )
    parser.add_argument("training_script", help=argparse.SUPPRESS)
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    if (end := run_arguments.find_script(parser, words := list(argv))) is None:
        raise OptionError(f"there is no command to run. Usage: {_USAGE}")
    command = words[end - 1 :]
    if not shutil.which(command[0]):
        hint = (
            f": to run a script, use python {command[0]}"
            if command[0].endswith(".py") and " " not in command[0]
            else ""
        )
        raise OptionError(f"cannot run {command[0]}: it is not an executable file, nor on PATH{hint}")
    return run_arguments.parse_words(parser, words[:end]), command


def main(argv: Sequence[str]) -> int:
    """Raises OptionError before anything starts."""
    arguments, command = parse(argv)
    if os.name != "posix":
        raise OptionError("exec needs POSIX signals: call ddp_sentinel.enable() in the script")
    os.environ.update(run_arguments.worker_variables(arguments, os.environ))
    bootstrap.add_to_path(os.environ)
    relay = Relay()
    if job := place.job():  # The first of a node's tasks to come serves the endpoint, and speaks for them all.
        leader = place.channel_name(NAME, job)
        try:
            channel.ChannelServer(leader, relay.hear_task)
        except OSError:
            if variables := _ask(leader, task=place.task(), process=os.getpid()).get("variables"):
                return _follow(command, leader, variables)
    return supervise(functools.partial(_lead, command, relay), arguments.termination_log)


def _lead(command: list[str], relay: Relay, monitor: NodeMonitor) -> tuple[JobExit, bool]:
    relay.open(monitor)
    os.environ.update(relay.variables)
    code, was_stopped = child.run(command)
    with contextlib.suppress(KeyboardInterrupt):
        # After a failure the other tasks may hang until their launcher sees this one exit.
        relay.await_other_tasks(_OTHER_TASKS_SECONDS if code or was_stopped else math.inf)
        relay.read_mailbox()
    return _outcome(command, code, relay.halt_behind(code)), was_stopped


def _follow(command: list[str], leader: str, variables: dict[str, str]) -> int:
    os.environ.update(variables)
    code, _ = child.run(command)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The launcher sends it when the first task fails.
    halt = _ask(leader, code=code).get("halt")
    return _outcome(command, code, Halt(**halt) if halt else None).code


def _ask(leader: str, **question: int) -> channel.Message:
    try:
        return channel.send(leader, question, _ANSWER_SECONDS)
    except OSError:
        return {}


def _outcome(command: list[str], code: int, halt: Halt | None) -> JobExit:
    if halt:
        return JobExit(EXIT_UNPROTECTED if halt.strict else halt.exit_code, halt.summary)
    if code < 0:  # A shell reports it so.
        return JobExit(128 - code, f"{command[0]} was killed by {signal_name(-code)}")
    return JobExit(code, f"{command[0]} exited with code {code}")
