"""The command line of `sentinel-run`: torchrun's own parser, with a flag for each option, which `exec` shares."""

import argparse
import difflib
import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NoReturn

from ddp_sentinel import __version__, config, console
from ddp_sentinel.config import ENV_PREFIX, FIELDS
from ddp_sentinel.errors import OptionError

DEFAULT_PORT = 29600
TERMINATION_LOG_VARIABLE = ENV_PREFIX + "TERMINATION_LOG"
_NO_SCRIPT = "\0"
_USAGE = "sentinel-run [options] [torchrun flags] script.py [script args]"
_DESCRIPTION = (
    "Run a training script as torchrun does, with a NaN sentinel on every model that it trains. "
    "Exits 0 when the job does, 65 after a halt, 75 after a halt that a restart elsewhere may cure, "
    "and with the worker's own code on any other failure."
)
_SHOWN_DEFAULTS = {"metrics_port": DEFAULT_PORT, "metrics_linger": "only if it was scraped before"}

_METAVARS = {
    "out_dir": "DIR",
    "on_incident": "FUNCTION",
    "metrics_port": "PORT",
    "metrics_host": "ADDRESS",
    "metrics_linger": "SECONDS",
    "pushgateway": "URL",
    "metrics_textfile": "FILE",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_flags() -> argparse.ArgumentParser:
    own = argparse.ArgumentParser(add_help=False)
    group = own.add_argument_group("sentinel options", f"Each is also a variable, such as {ENV_PREFIX}MAX_SKIPS.")
    for name, field in FIELDS.items():
        default = _SHOWN_DEFAULTS.get(name, field.default)
        shown = "off" if default is None or default is False else f"{default:g}" if type(default) is float else default
        kind = {int: "N", float: "N", bool: "on|off"}.get(type(field.default), "MODE")
        meaning = f"{field.metadata['help']} (default: {shown})".replace("%", "%%")
        group.add_argument(flag(name), dest=name, metavar=_METAVARS.get(name, kind), help=meaning)
        if "_" in name:  # torchrun takes both spellings.
            group.add_argument(f"--{name}", dest=name, help=argparse.SUPPRESS)
    group.add_argument(
        "--termination-log",
        "--termination_log",
        metavar="FILE",
        type=os.path.expanduser,
        default=os.environ.get(TERMINATION_LOG_VARIABLE),
        help="where to write a halt's summary (default: /dev/termination-log, if it exists)",
    )
    return own


def build_parser() -> argparse.ArgumentParser:
    from torch.distributed.run import get_args_parser

    own = option_flags()
    group = own._action_groups[-1]
    # No default, so that PET_NPROC_PER_NODE still applies.
    group.add_argument(
        "--nproc", dest="nproc_per_node", metavar="N", default=argparse.SUPPRESS, help="short for --nproc-per-node"
    )
    group.add_argument("--version", action="version", version=f"ddp-sentinel {__version__}")
    try:
        torchrun = get_args_parser()
    except ValueError as error:
        raise OptionError(f"a PET_ variable for a switch must be 0 or 1: {error}") from None
    parser = Parser("sentinel-run", _USAGE, _DESCRIPTION, parents=[own, torchrun], add_help=False)
    # The help lists groups in this order, and torchrun's forty flags would bury ours.
    parser._action_groups.sort(key=lambda section: section.title != group.title)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse up to the script. What follows is the script's, even if it looks like a prefix of one of our flags."""
    parser, words = build_parser(), list(argv)
    if (end := find_script(parser, words)) is None:
        raise OptionError(f"there is no script to run. Usage: {_USAGE}")
    # Whether a "--" right after the script reaches it depends on the Python, as it does under torchrun.
    end += words[end : end + 1] == ["--"]
    arguments = parse_words(parser, words[:end])
    arguments.training_script_args += words[end:]
    return arguments


def find_script(parser: argparse.ArgumentParser, words: list[str]) -> int | None:
    """Return the count of words up to and with the script. A bare switch before it gets its value in `words`."""
    for end, word in enumerate(words, 1):
        if _is_bare_switch(word, words[end : end + 1]):
            words[end - 1] = f"{word}=on"
        if not word.startswith("-") and parse_words(parser, [*words[:end], _NO_SCRIPT]).training_script != _NO_SCRIPT:
            return end
    parse_words(parser, [*words, _NO_SCRIPT, _NO_SCRIPT])  # This prints --help, or raises a more exact error.
    return None


def _is_bare_switch(word: str, following: list[str]) -> bool:
    name = word.removeprefix("--").replace("-", "_")
    if not word.startswith("--") or name not in FIELDS or not isinstance(FIELDS[name].default, bool):
        return False
    try:
        config.parse_option(name, "".join(following))
    except OptionError:
        return True
    return False


def parse_words(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    try:
        arguments, unknown = parser.parse_known_args(words)
    except OptionError as error:
        if repr(_NO_SCRIPT) in str(error):
            raise OptionError(f"{words[words.index(_NO_SCRIPT) - 1]} needs a value") from None
        raise
    if unknown:
        name = unknown[0].partition("=")[0]
        close = difflib.get_close_matches(name, parser._option_string_actions, 1, 0.7)
        raise OptionError(f"there is no flag {name}: {f'did you mean {close[0]}?' if close else 'see --help'}")
    return arguments


def worker_variables(arguments: argparse.Namespace, environ: Mapping[str, str]) -> dict[str, str]:
    """Check the flags and the variables, and return the variables that hand the result to the workers."""
    flags = {name: value for name in FIELDS if (value := getattr(arguments, name)) is not None}
    chosen: dict[str, Any] = {name: config.parse_option(name, value, flag(name)) for name, value in flags.items()}
    options = config.resolve(chosen, environ)
    port = environ.get(ENV_PREFIX + "METRICS_PORT", "").strip()
    if "metrics_port" not in flags and (not port or port.startswith("tcp://")):
        flags["metrics_port"] = str(DEFAULT_PORT)
    _warn_of_misspelt_variables(environ)
    return {ENV_PREFIX + name.upper(): value for name, value in flags.items()} | absolute_paths(options)


def absolute_paths(options: config.Options) -> dict[str, str]:
    """The variables of the options that are paths. A script may change its directory."""
    paths = {name: getattr(options, name) for name in ("out_dir", "metrics_textfile")}
    return {ENV_PREFIX + name.upper(): os.path.abspath(path) for name, path in paths.items() if path}


def _warn_of_misspelt_variables(environ: Mapping[str, str]) -> None:
    names = [name.upper() for name in FIELDS]
    for variable in environ:
        name = variable.removeprefix(ENV_PREFIX)
        # Only near misses: Kubernetes sets a dozen variables with this prefix for a Service called ddp-sentinel.
        close = difflib.get_close_matches(name.upper(), names, 1, 0.85) if name != variable else []
        if close and name not in names:
            console.warn_once(variable, f"{variable} is no option: did you mean {ENV_PREFIX}{close[0]}?")


def check_target(arguments: argparse.Namespace) -> None:
    """Refuse a job that cannot start with one message, before each worker prints its own.

    It raises OptionError only for what is certain to fail, and runs no code of the user's.
    """
    count, target = arguments.nproc_per_node, arguments.training_script
    if count.lstrip("-").isdecimal() and int(count) < 1:
        raise OptionError(f"--nproc must be at least 1, not {count}")
    if "${" in target:  # torchrun fills in ${local_rank}.
        return
    if arguments.no_python and not arguments.run_path:
        if not arguments.module and not shutil.which(target):
            raise OptionError(f"cannot run {target}: it is not an executable file, nor on PATH")
    elif arguments.module and not arguments.run_path:
        # Another Python has other modules.
        if os.environ.get("PYTHON_EXEC", sys.executable) == sys.executable and not _may_be_module(target):
            hint = ": to run a file, leave out -m" if os.path.isfile(target) else ""
            raise OptionError(f"there is no module {target}{hint}")
    elif not os.path.exists(target):
        raise OptionError(f"there is no script {target}")
    elif os.path.isdir(target) and not PathFinder.find_spec("__main__", [target]):
        raise OptionError(f"{target} is a folder with no __main__.py, not a script")


def _may_be_module(name: str) -> bool:
    top, *rest = name.split(".")
    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    try:
        spec = importlib.util.find_spec(top) if top else None
    except ValueError:
        return True
    else:
        for part in rest:
            if spec is None or _makes_own_submodules(spec):
                break
            # find_spec("a.b") would run a's __init__.py in the launcher.
            folders = list(spec.submodule_search_locations or [])
            if any(os.path.isdir(os.path.join(folder, part)) for folder in folders):
                return True
            spec = PathFinder.find_spec(part, folders)
        return spec is not None
    finally:
        sys.path.pop(0)


def _makes_own_submodules(spec: ModuleSpec) -> bool:
    if spec.origin is None:  # A namespace package, whose parts other finders may serve.
        return True
    try:
        source = Path(spec.origin).read_bytes()
    except OSError:
        return True
    return any(word in source for word in (b"__path__", b"sys.modules", b"meta_path"))
