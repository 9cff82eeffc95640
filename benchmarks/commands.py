"""Time every subcommand, slash command, editor request and API call, on a small and a large case.

The cases are built in FOLDER at the first run, and kept. docs/performance.md has the figures.

With --against, the subcommands are timed by turns with another release. That release must be able
to read the cases, so build them with its own copy of this script, and the option --only '^$'.
"""

import argparse
import re
import sys
from pathlib import Path
from statistics import median_low
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from timing import api, editor, terminals
from timing.cases import SIZES, Case, Model

from support.user import PROGRAM

INTERFACES = {
    "refold": terminals.subcommands,
    "terminal": terminals.slash_commands,
    "acp": editor.requests,
    "api": api.calls,
}


def time_once(case, model, measure, program=PROGRAM):
    case.reset()
    model.steps.clear()
    with patch("support.user.PROGRAM", program):
        return measure()


def time_all(case, model, only, runs):
    """Print each row as it is measured. Returns how many could not be."""
    failures = 0
    print(f"\n{case.name:<52}  wall s   CPU s  peak MB  silent s")
    for interface, jobs in INTERFACES.items():
        for label, measure in jobs(case, model):
            if not re.search(only, name := f"{interface} {label}"):
                continue
            try:
                costs = [time_once(case, model, measure) for _ in range(runs)]
            except AssertionError as error:
                failures += 1
                print(f"{name} failed: {error}", flush=True)
            else:
                median = sorted(costs)[runs // 2]
                print("{:<52.52}{:8.2f}{:8.2f}{:9.0f}{:10.2f}".format(name, *median), flush=True)
    case.reset()
    return failures


def compare(case, model, only, runs, programs):
    """Time each subcommand with the other program and with this one, by turns."""
    print(
        f"\n{case.name:<28}{'wall s':>24}{'CPU s':>24}\n{'':<28}" + "   other    this   ratio" * 2
    )
    for label, measure in terminals.subcommands(case, model):
        if not re.search(only, name := f"refold {label}"):
            continue
        turns = [[time_once(case, model, measure, each) for each in programs] for _ in range(runs)]
        row = f"{name:<28.28}"
        for field in ("wall_s", "cpu_s"):
            other, this = (
                median_low(getattr(cost, field) for cost in costs)
                for costs in zip(*turns, strict=True)
            )
            row += f"{other:8.2f}{this:8.2f}{this / other:8.2f}"
        print(row, flush=True)
    case.reset()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--case", choices=SIZES, help="default: both")
    parser.add_argument("--only", default="", metavar="REGEX", help="such as 'undo|^api'")
    parser.add_argument("--runs", type=int, default=1, help="the median of this many")
    parser.add_argument("--against", type=Path, metavar="PROGRAM", help="another `refold` program")
    parser.add_argument(
        "--program", type=Path, help="with --against; default: this Python's refold"
    )
    given = parser.parse_args()
    if given.program and not given.against:
        parser.error("--program needs --against")
    failures = 0
    for name in [given.case] if given.case else SIZES:
        case = Case(given.folder.resolve(), name)
        case.build()
        with Model(case.port) as model:
            if given.against:
                this = [given.program.absolute()] if given.program else PROGRAM
                compare(case, model, given.only, given.runs, ([given.against.absolute()], this))
            else:
                failures += time_all(case, model, given.only, given.runs)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
