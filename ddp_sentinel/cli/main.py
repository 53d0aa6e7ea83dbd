"""`ddp-sentinel`: run a command, read what a job left behind, rerun its capsules, and check this machine."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence

from ddp_sentinel import console
from ddp_sentinel.cli import doctor, execute, incidents, replay
from ddp_sentinel.errors import SentinelError
from ddp_sentinel.version import VERSION

EXIT_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddp-sentinel",
        description="Run a job with a NaN sentinel, and read the incidents that it leaves.",
        epilog="Each command has its own --help. All exit with 2 for a wrong argument, an unreadable file or a crash.",
    )
    parser.add_argument("--version", action="version", version=f"ddp-sentinel {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (execute, incidents, replay, doctor):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = build_parser(), list(sys.argv[1:] if argv is None else argv)
    if words[:1] == [execute.NAME]:
        arguments = argparse.Namespace(run=lambda _: execute.main(words[1:]))
    else:
        arguments = parser.parse_args(words)
    if "run" not in arguments:
        parser.print_help(sys.stderr)
        return EXIT_ERROR
    if isinstance(sys.stdout, io.TextIOWrapper):  # A shard's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = arguments.run(arguments)
        if sys.stdout:  # A daemon has none.
            sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (SentinelError, OSError) as error:
        console.say(f"error: {error}")
        return EXIT_ERROR
    except Exception as error:  # Python would exit with 1, which for `replay` means "not reproduced".
        console.debug(error)
        console.say(f"error: unexpected {type(error).__name__}: {error}. DDP_SENTINEL_DEBUG=1 prints the traceback")
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return code


if __name__ == "__main__":
    sys.exit(main())
