"""One frozen, validated set of options. Argument beats flag beats variable beats default."""

import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from ddp_sentinel import console
from ddp_sentinel.errors import OptionError

ENV_PREFIX = "DDP_SENTINEL_"
Parser = Callable[[Any], Any]


def _one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value.strip().lower()

    return parse


def _number(kind: type, low: float, high: float = math.inf) -> Parser:
    span = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
    expected = f"{'a whole number' if kind is int else 'a number'} {span}"

    def parse(value: Any) -> Any:
        try:
            number = kind(value)
            valid = not isinstance(value, bool) and number == float(value) and math.isfinite(number)
        except (TypeError, ValueError, OverflowError):
            valid = False
        if not valid or not low <= number <= high:
            raise ValueError(expected)
        return number

    return parse


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("on or off")
    return word in ("1", "true", "yes", "on")


def _text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("text that is not empty")
    return text


def _path(value: Any) -> str:
    return os.path.expanduser(_text(value))


def _callback(value: Any) -> Any:
    if callable(value):
        return value
    module, _, name = str(value).partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ValueError("a function, or its name as package.module:function")
    return value


def _optional(parse: Parser) -> Parser:
    def parse_optional(value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.strip().lower() in ("off", "none")):
            return None
        try:
            return parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or off") from None

    return parse_optional


def _option(default: Any, parse: Parser, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


@dataclasses.dataclass(frozen=True)
class Options:
    """Each field is an argument of `wrap`, a variable DDP_SENTINEL_<NAME> and a flag of `sentinel-run`."""

    policy: str = _option(
        "skip",
        _one_of("skip", "drop", "halt", "observe"),
        "what a bad step gets: skip its update, drop its bad micro-batches, halt the job, or observe",
    )
    max_skips: int = _option(10, _number(int, 0), "skip at most this many steps in a row; the next bad one halts")
    spikes: str = _option(
        "observe",
        _one_of("observe", "skip", "halt", "off"),
        "what a huge but finite gradient gets: observe, skip, halt or off",
    )
    spike_factor: float = _option(1000.0, _number(float, 2), "a spike is this many times the rolling median norm")
    min_scale: float = _option(2.0**-16, _number(float, 0), "halt when GradScaler's scale falls under this")
    check_eval: bool = _option(False, _switch, "report non-finite outputs under eval() or no_grad: on or off")
    strict: bool = _option(False, _switch, "end the job if nothing is watched or protection is lost: on or off")
    diagnose: str = _option(
        "auto", _one_of("auto", "on_halt", "off"), "when to replay a bad step to find its cause: auto, on_halt or off"
    )
    diagnose_seconds: float = _option(60.0, _number(float, 0), "the time that one diagnosis may take")
    max_held_mib: float = _option(256.0, _number(float, 0), "the most of your data that a rank keeps for diagnosis")
    capsules: str = _option(
        "auto",
        _one_of("auto", "full", "off"),
        "save the bad step: auto (with weights only under 1 GiB or on a halt), full or off",
    )
    max_capsule_gib: float = _option(20.0, _number(float, 0), "the disk space that a run's capsules may take")
    out_dir: str = _option("sentinel-runs", _path, "where incidents go")
    max_incidents: int = _option(1000, _number(int, 1), "write at most this many incidents a run, and any halt")
    on_incident: Callable[..., object] | str | None = _option(  # noqa: RUF009
        None, _optional(_callback), "called with each incident, once a job: package.module:function"
    )
    metrics_port: int | None = _option(
        None, _optional(_number(int, 0, 65535)), "the port of the node's Prometheus endpoint, or off"
    )
    metrics_host: str = _option("127.0.0.1", _text, "the address that the endpoint binds")
    metrics_linger: float | None = _option(
        None, _optional(_number(float, 0)), "seconds that the launcher waits for a halt to be scraped"
    )
    pushgateway: str | None = _option(None, _optional(_text), "also push the metrics to this Pushgateway URL")
    metrics_textfile: str | None = _option(
        None, _optional(_path), "also write the metrics to this file, for node_exporter"
    )
    spike_sigma: float | None = _option(
        None, _optional(_number(float, 1)), "a loss or norm this many standard deviations over its mean is a spike too"
    )
    rollback_every: int | None = _option(
        None, _optional(_number(int, 1)), "keep a good copy on the host every so many steps, to go back to; or off"
    )
    max_rollbacks: int = _option(
        3, _number(int, 0), "roll back at most this often with no good copy between; then halt"
    )
    drift: str = _option(
        "observe", _one_of("observe", "halt", "off"), "what replicas that differ get: observe, halt or off"
    )
    drift_every: int = _option(100, _number(int, 1), "the steps between comparisons of the replicas' weights")


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def parse_option(name: str, value: Any, spelled: str | None = None) -> Any:
    """Return the checked value. `spelled` is the option's name as the user wrote it, for the message."""
    if name not in FIELDS:
        close = difflib.get_close_matches(name, FIELDS, 1)
        hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(FIELDS)}"
        raise OptionError(f"there is no option {name!r}: {hint}")
    try:
        return FIELDS[name].metadata["parse"](value)
    except ValueError as error:
        raise OptionError(f"{spelled or name} must be {error}, not {value!r}") from None


def resolve(arguments: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Options:
    """Lay `arguments` over the variables. `sentinel-run` hands its flags to the workers as variables."""
    values = {name: parse_option(name, value) for name, value in arguments.items()}
    for name in FIELDS.keys() - values.keys():
        variable = ENV_PREFIX + name.upper()
        text = environ.get(variable, "").strip()
        if name == "metrics_port" and text.startswith("tcp://"):
            console.warn_once(variable, f"ignoring {variable}={text}, which Kubernetes sets for a Service of that name")
        elif text:
            values[name] = parse_option(name, text, variable)
    return Options(**values)


def nan_check_warning(environ: Mapping[str, str] = os.environ) -> str | None:
    """What to say if torch's own NaN check of collectives is switched on."""
    true = ("1", "y", "yes", "t", "true")  # These are what c10d's getCvarBool takes, in any case.
    on = [name for name in ("TORCH_NCCL_NAN_CHECK", "TORCH_DIST_NAN_CHECK") if environ.get(name, "").lower() in true]
    if not on:
        return None
    return f"unset {' and '.join(on)}: torch's own check kills the job at a NaN, before the step can be skipped"
