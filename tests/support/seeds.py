"""Run a test with many seeds, and print how to repeat a failure."""

import sys
import traceback


def run_seeds(trial, first, count, command, *, keep_going=False):
    """`command` is what follows `python -m`. Exits with an error if any seed fails."""
    failures = []
    for seed in range(first, first + count):
        try:
            trial(seed)
        except Exception:
            failures.append(f"seed {seed} failed: cd tests && python -m {command} {seed} 1")
            print(traceback.format_exc(), failures[-1], sep="", file=sys.stderr, flush=True)
            if not keep_going:
                break
    if failures:
        sys.exit(f"{len(failures)} failed")
    print(f"{count} seeds from {first} passed")
