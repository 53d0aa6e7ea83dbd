"""`ddp-sentinel replay`: rerun a capsule in this process."""

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddp_sentinel import console
from ddp_sentinel.cli import selection
from ddp_sentinel.errors import OptionError
from ddp_sentinel.incident import Culprit
from ddp_sentinel.report import catalog

if TYPE_CHECKING:
    from ddp_sentinel.capsule.reader import Capsule
    from ddp_sentinel.capsule.replay import Rerun

EXIT_REPRODUCED, EXIT_NOT_REPRODUCED, EXIT_CANNOT_RUN = 0, 1, 3
_CAPSULE_FILES = ("capsule.json", "program.jsonl", "tensors.bin")
_MAX_TRACED = 30


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "replay",
        help="rerun an incident's capsule",
        description="Rerun the failed micro-batch from its capsule, in one process and without the job's code.",
        epilog="Exits 0 if the fault came back, 1 if it did not, 2 if the capsule cannot be read "
        "or the command crashed, and 3 if it cannot be run here. With --script, 0 means that the script was written, "
        "and 2 also that the incident has no origin op.",
    )
    selection.add_target(
        parser, "INCIDENT", "a capsule's folder, or an incident as for show (default: the newest that has one)"
    )
    parser.add_argument(
        "--rank", type=int, help="whose capsule to run, if several ranks saved one (default: the first)"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the recorded device, or the CPU without it)")
    parser.add_argument("--fp32", action="store_true", help="compute in fp32 what ran in fp16, bf16 or TF32")
    parser.add_argument("--trace", action="store_true", help="list the ops whose results are non-finite")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers custom ops; may be repeated",
    )
    parser.add_argument(
        "--script",
        nargs="?",
        const="",
        metavar="FILE.py",
        help="instead, write a program that needs only torch and runs the origin op on its operands, "
        "for a bug report (default: a new file in this folder)",
    )
    selection.add_out_dir(parser)
    parser.set_defaults(run=replay_capsule)


def replay_capsule(arguments: argparse.Namespace) -> int:
    if arguments.script is not None and (arguments.fp32 or arguments.trace):
        raise OptionError(
            "--script cannot be combined with --fp32 or --trace: the script tries higher precision itself"
        )
    if arguments.script and not arguments.script.endswith(".py"):
        if arguments.target is not None:
            raise OptionError(f"--script takes a name that ends in .py, not {arguments.script}")
        # In `replay --script 37`, argparse gives the incident to the flag.
        arguments.target, arguments.script = os.path.expanduser(arguments.script), ""
    folder = _find_capsule(arguments)
    # Imported late, so that the other commands, --help and a mistyped name do not wait for torch.
    from ddp_sentinel.capsule.allowed_ops import CannotRun
    from ddp_sentinel.capsule.reader import Capsule
    from ddp_sentinel.capsule.replay import replay

    capsule = Capsule(folder)
    if arguments.imports:
        sys.path.append(os.getcwd())
    try:
        if arguments.script is not None:
            return _write_script(capsule, arguments)
        outcome = replay(capsule, arguments.device, arguments.fp32, arguments.imports, arguments.trace)
    except CannotRun as error:
        console.say(f"cannot replay {folder}: {error}")
        return EXIT_CANNOT_RUN
    _describe(capsule, outcome, arguments)
    return EXIT_REPRODUCED if outcome.reproduced else EXIT_NOT_REPRODUCED


def _write_script(capsule: "Capsule", arguments: argparse.Namespace) -> int:
    from ddp_sentinel.capsule import origin_op, script

    path = script.free_path(capsule, os.path.expanduser(arguments.script))
    origin = origin_op.extract(capsule, _culprit_of(capsule), arguments.device, arguments.imports)
    files = script.write(origin, path)
    rows = [
        _capsule_row(capsule),
        ("op", origin.call.op + (f", in the backward of {origin.backward_of}" if origin.backward_of else "")),
        ("data", f"the operands are in {' and '.join(map(str, files))}; they may derive from training data"),
        *(("note", note) for note in origin.notes),
    ]
    _print(f"wrote {path}", [*rows, ("run", f"python {shlex.quote(str(path))}")])
    return 0


def _culprit_of(capsule: "Capsule") -> Culprit | None:
    """From the incident beside the capsule. A capsule may have been copied without it."""
    folder = capsule.folder.resolve()
    stored = catalog.scan(folder.parent / "incident.json") if (folder.parent / "incident.json").is_file() else []
    culprits = (
        culprit for entry in stored if entry.incident.step == capsule.step for culprit in entry.incident.culprits
    )
    return next((culprit for culprit in culprits if culprit.capsule == folder.name), None)


def _find_capsule(arguments: argparse.Namespace) -> Path:
    if arguments.target is not None:
        path = Path(arguments.target)
        folder = path.parent if path.name in _CAPSULE_FILES else path
        if any((folder / name).exists() for name in _CAPSULE_FILES):
            return folder
    saved = [
        (entry.folder / str(culprit.capsule), culprit)
        for entry in reversed(selection.at_least_one(arguments))
        for culprit in entry.incident.culprits
        if culprit.capsule and arguments.rank in (None, culprit.rank)
    ]
    if not saved:
        whose = "" if arguments.rank is None else f" of rank {arguments.rank}"
        raise OptionError(
            f"{arguments.target or selection.out_dir(arguments)} has no capsule{whose}: one is saved only for a "
            "culprit whose batch is known, as the options capsules and max_capsule_gib allow"
        )
    newest, culprit = saved[0]
    for folder, _ in saved:
        if folder.parent == newest.parent and folder.is_dir():
            return folder
    raise OptionError(f"{newest} is not on this disk: rank {culprit.rank} saved it on {culprit.host or 'its own host'}")


def _describe(capsule: "Capsule", outcome: "Rerun", arguments: argparse.Namespace) -> None:
    precision = "in fp32" if arguments.fp32 else "in the recorded precision"
    what = "the whole micro-batch" if capsule.holds == "step" else "the origin op alone, as the capsule has no weights"
    rows = [
        _capsule_row(capsule),
        ("ran", f"{what}, on {outcome.device}, {precision}"),
    ]
    if outcome.same_bits:
        rows.append(("match", "yes: the loss and every gradient's norm equal the job's"))
    elif outcome.same_bits is not None:
        job = "" if capsule.loss is None else f"; the job's loss was {capsule.loss:.6g}"
        varied = arguments.fp32 or outcome.device.type != capsule.device.type
        expected = ", as expected in another precision or on another device"
        why = expected if varied else ": the loss or a gradient differs"
        rows.append(("match", f"no{why}{job}"))
    rows += [("note", note) for note in outcome.notes]
    if arguments.trace:
        calls = outcome.seen.non_finite_calls
        rows.append(("trace", f"{console.count(len(calls), 'op')} gave NaN or inf; intended masks are among them"))
        rows += [("", f"{call.op}  {call.at or ''}".rstrip()) for call in calls[:_MAX_TRACED]]
        rows += [("", f"and {len(calls) - _MAX_TRACED:,} more")] * (len(calls) > _MAX_TRACED)
    _print(f"{'reproduced' if outcome.reproduced else 'not reproduced'}: {outcome.finding}", rows)


def _capsule_row(capsule: "Capsule") -> tuple[str, str]:
    return "capsule", f"{capsule.folder} (step {capsule.step}, rank {capsule.rank}, {capsule.kind})"


def _print(headline: str, rows: list[tuple[str, str]]) -> None:
    print("\n".join(map(console.printable, [headline, *(f"  {label:<9}{text}" for label, text in rows)])))
