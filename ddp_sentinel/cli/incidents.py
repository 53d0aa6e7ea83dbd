"""`ddp-sentinel list`, `show` and `report`. None of them imports torch."""

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from ddp_sentinel import console
from ddp_sentinel.cli import selection
from ddp_sentinel.errors import OptionError
from ddp_sentinel.incident import Incident
from ddp_sentinel.report import page, recurrence, terminal, wording
from ddp_sentinel.report.catalog import StoredIncident

_HEADINGS = ("STEP", "COUNT", "TIME (UTC)", "ACTION", "KIND", "RANKS", "VERDICT", "CAUSE")


def add_commands(commands: Any) -> None:
    about = "List incidents run by run, oldest first. A fault that recurs has one line, with its count."
    listing = commands.add_parser("list", help="list incidents", description=about)
    selection.add_target(listing, "RUN", "a run's name, or any folder of runs or incidents")
    listing.add_argument("--json", action="store_true", help="print an array of the incidents, without their histories")
    listing.add_argument("--all", action="store_true", help="give each incident of a recurring fault its own line")

    about = "Print one incident with its chain of ops and its batch. Of several that match, the newest."
    show = commands.add_parser("show", help="print one incident in full", description=about)
    selection.add_target(show, "INCIDENT", "a step, an id, a run or a path (default: the newest)")
    show.add_argument("--json", action="store_true", help="print it as in incident.json")

    about = "Write one self-contained HTML page for a run, and print its path."
    report = commands.add_parser("report", help="write a run's HTML report", description=about)
    selection.add_target(report, "RUN", "a run's name or folder (default: the newest run)")
    where = "where to write it (default: report.html in the run's folder)"
    report.add_argument("-o", "--output", metavar="FILE", type=os.path.expanduser, help=where)

    for parser, run in ((listing, list_incidents), (show, show_incident), (report, write_report)):
        selection.add_out_dir(parser)
        parser.set_defaults(run=run)


def list_incidents(arguments: argparse.Namespace) -> int:
    entries = selection.matching(arguments)
    if arguments.json:
        print(json.dumps([_without_histories(entry) for entry in entries], indent=1))
    elif not entries:
        print(console.printable(f"no incidents in {arguments.target or selection.out_dir(arguments)}"))
    else:
        print("\n\n".join(_run_table(folder, run, arguments.all) for folder, run in _by_run(entries).items()))
    return 0


def show_incident(arguments: argparse.Namespace) -> int:
    folder, incident = selection.at_least_one(arguments)[-1]
    print(incident.to_json().rstrip() if arguments.json else terminal.block(incident, folder, full=True))
    return 0


def write_report(arguments: argparse.Namespace) -> int:
    entries = selection.at_least_one(arguments)
    folder = entries[-1].run_folder
    text = page.render(_by_run(entries)[folder])
    output = Path(arguments.output or folder / "report.html")
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write {output}: {error.strerror}. Name another file with --output") from None
    print(console.printable(output))
    return 0


def _by_run(entries: list[StoredIncident]) -> dict[Path, list[StoredIncident]]:
    runs = defaultdict(list)
    for entry in entries:
        runs[entry.run_folder].append(entry)
    return runs


def _without_histories(entry: StoredIncident) -> dict[str, Any]:
    data = entry.incident.to_dict()
    del data["history"], data["parameter_norms"]
    return {**data, "folder": str(entry.folder)}


def _run_table(folder: Path, entries: list[StoredIncident], each: bool) -> str:
    incidents = [entry.incident for entry in entries]
    groups = [[index] for index in range(len(entries))] if each else recurrence.group(incidents)
    rows = [_HEADINGS, *(_row([incidents[index] for index in indices]) for indices in groups)]
    if len(groups) == len(entries):
        rows = [row[:1] + row[2:] for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n  ".join([f"{console.printable(folder)}: {console.count(len(entries), 'incident')}", *lines])


def _action(incident: Incident) -> str:
    return incident.action + ("" if incident.restored_step is None else f" to {incident.restored_step}")


def _row(repeats: list[Incident]) -> tuple[str, ...]:
    incident = repeats[0]
    blamed = (culprit.rank for repeat in repeats for culprit in repeat.culprits)
    ranks = wording.ranks(blamed, 3).removeprefix("ranks ").removeprefix("rank ")
    actions = ", ".join(dict.fromkeys(map(_action, repeats)))
    kinds = ", ".join(dict.fromkeys(repeat.kind for repeat in repeats))
    verdicts = ", ".join(wording.verdicts(incident))
    cells = (
        wording.steps(incident, repeats[-1]),
        len(repeats),
        wording.moment(incident.time),
        actions,
        kinds,
        ranks,
        verdicts,
    )
    return tuple(console.printable(console.clip(cell, 120)) or "-" for cell in (*cells, wording.cause(incident)))
