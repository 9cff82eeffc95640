"""cd tests && python -m support.stress kills|disk|crowd|authors FIRST_SEED COUNT"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from support.seeds import run_seeds
from support.stress import authors, crowd, disk, kills, orphans

STRESS_TESTS = {
    "kills": kills.stress_test,
    "disk": disk.stress_test,
    "crowd": crowd.stress_test,
    "authors": authors.stress_test,
}
BACKENDS = ("bubblewrap", "landlock")


def main():
    parser = argparse.ArgumentParser(prog="python -m support.stress")
    parser.add_argument("stress_test", choices=STRESS_TESTS)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--runs", type=int, default=20, help="of each session, in each seed")
    parser.add_argument("--backend", choices=BACKENDS, help="default: alternate")
    parser.add_argument("--keep-going", action="store_true", help="after a seed has failed")
    options, tally = parser.parse_args(), Counter()
    if options.stress_test == "disk":
        disk.enter_own_mount_namespace()
    orphans.become_subreaper()

    def trial(seed):
        folder = Path(tempfile.mkdtemp(prefix=f"stress-{options.stress_test}-{seed}-")).resolve()
        backend = options.backend or BACKENDS[seed % 2]
        try:
            STRESS_TESTS[options.stress_test](
                folder, backend, random.Random(seed), options.runs, tally
            )
        except Exception as error:
            error.add_note(f"Its files are kept in {folder}")
            raise
        shutil.rmtree(folder)

    command = f"support.stress {options.stress_test} --runs {options.runs}"
    command += f" --backend {options.backend}" * bool(options.backend)
    try:
        run_seeds(trial, options.first, options.count, command, keep_going=options.keep_going)
    finally:
        for name, count in sorted(tally.items()):
            print(f"{count:6} {name}")


if __name__ == "__main__":
    main()
