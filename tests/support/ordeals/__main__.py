"""cd tests && python -m support.ordeals kills|disk|crowd FIRST_SEED COUNT"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from support.ordeals import crowd, disk, kills, orphans
from support.seeds import run_seeds

ORDEALS = {"kills": kills.ordeal, "disk": disk.ordeal, "crowd": crowd.ordeal}
BACKENDS = ("bubblewrap", "landlock")


def main():
    parser = argparse.ArgumentParser(prog="python -m support.ordeals")
    parser.add_argument("ordeal", choices=ORDEALS)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--runs", type=int, default=20, help="of each session, in each seed")
    parser.add_argument("--backend", choices=BACKENDS, help="default: by turns")
    parser.add_argument("--keep-going", action="store_true", help="after a seed has failed")
    options, tally = parser.parse_args(), Counter()
    if options.ordeal == "disk":
        disk.enter_own_mount_namespace()
    orphans.adopt()

    def trial(seed):
        folder = Path(tempfile.mkdtemp(prefix=f"ordeal-{options.ordeal}-{seed}-")).resolve()
        backend = options.backend or BACKENDS[seed % 2]
        try:
            ORDEALS[options.ordeal](folder, backend, random.Random(seed), options.runs, tally)
        except Exception as error:
            error.add_note(f"Its files are kept in {folder}")
            raise
        shutil.rmtree(folder)

    command = f"support.ordeals {options.ordeal} --runs {options.runs}"
    command += f" --backend {options.backend}" * bool(options.backend)
    try:
        run_seeds(trial, options.first, options.count, command, keep_going=options.keep_going)
    finally:
        for name, count in sorted(tally.items()):
            print(f"{count:6} {name}")


if __name__ == "__main__":
    main()
