"""Time every subcommand, slash command, editor request and API call, on a small and a large case.

The cases are built in FOLDER at the first run, and kept. docs/performance.md has the figures.
"""

import argparse
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from timing import api, editor, terminals
from timing.cases import SIZES, Case, Model

INTERFACES = {
    "refold": terminals.subcommands,
    "terminal": terminals.slash_commands,
    "acp": editor.requests,
    "api": api.calls,
}


def time_all(case, model, only, runs):
    """Print each row as it is measured. Returns how many could not be."""
    failures = 0
    print(f"\n{case.name:<52}  wall s   CPU s  peak MB  silent s")
    for interface, jobs in INTERFACES.items():
        for label, measure in jobs(case, model):
            if not re.search(only, name := f"{interface} {label}"):
                continue
            costs = []
            try:
                for _ in range(runs):
                    case.reset()
                    model.steps.clear()
                    costs.append(measure())
            except AssertionError as error:
                failures += 1
                print(f"{name} failed: {error}", flush=True)
            else:
                median = sorted(costs)[runs // 2]
                print("{:<52.52}{:8.2f}{:8.2f}{:9.0f}{:10.2f}".format(name, *median), flush=True)
    case.reset()
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--case", choices=SIZES, help="default: both")
    parser.add_argument("--only", default="", metavar="REGEX", help="such as 'undo|^api'")
    parser.add_argument("--runs", type=int, default=1, help="the median of this many")
    given = parser.parse_args()
    failures = 0
    for name in [given.case] if given.case else SIZES:
        case = Case(given.folder.resolve(), name)
        case.build()
        with Model(case.port) as model:
            failures += time_all(case, model, given.only, given.runs)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
