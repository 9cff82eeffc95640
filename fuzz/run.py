"""Fuzz our parsers with atheris. docs/contributing.md says how."""

import argparse
import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from random import Random

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # For `support`.

from mutation import mutated

# Each is a check and its seeds in targets/, as `NAME(data)` and `NAME_seeds()`. Those whose input
# is lines of JSON are mostly mutated by line and by field.
TARGETS = {
    "stream": ("providers", "json"),
    "error_body": ("providers", "json"),
    "patch": ("patches", "bytes"),
    "edit": ("patches", "bytes"),
    "unified_diff": ("patches", "bytes"),
    "diff_round_trip": ("patches", "bytes"),
    "call_repair": ("calls", "json"),
    "leaked_call": ("calls", "bytes"),
    "pending_writes": ("recording", "bytes"),
    "backup_index": ("recording", "json"),
    "log_bytes": ("logs", "bytes"),
    "log_events": ("logs", "json"),
    "log_reports": ("logs", "json"),
    "bundle": ("logs", "bytes"),
    "importer": ("importers", "json"),
    "script": ("texts", "bytes"),
    "rule": ("texts", "bytes"),
    "front_matter": ("texts", "bytes"),
    "hook_answer": ("texts", "json"),
    "hook_settings": ("texts", "json"),
    "settings": ("texts", "bytes"),
    "merge": ("texts", "bytes"),
    "ignore": ("texts", "bytes"),
    "memories": ("texts", "json"),
    "eval_tasks": ("texts", "bytes"),
    "delegation": ("texts", "json"),
    "git_note": ("texts", "bytes"),
}
INPUT_BYTES = 2**16
INPUT_CPU_S = 10  # Instrumented code is several times slower.
MEMORY_MB = 1024


class TooSlow(BaseException):
    pass


def load(name):
    module = import_module(f"targets.{TARGETS[name][0]}")
    return getattr(module, name), list(getattr(module, f"{name}_seeds")())


@contextlib.contextmanager
def scratch():
    """An empty current folder, which also holds the home."""
    with tempfile.TemporaryDirectory(prefix="refold-fuzz-") as folder, contextlib.chdir(folder):
        os.environ.update(HOME=folder, REFOLD_HOME=f"{folder}/home")
        yield


def attempt(check, data):
    def give_up(*_):
        raise TooSlow(f"one input took over {INPUT_CPU_S} s of processor time")

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, INPUT_CPU_S)
    try:
        with scratch():
            check(data)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def fuzz(name, seconds, folder):
    """Goes on past a finding, and keeps the first input for each place that fails."""
    import atheris

    def test(data):
        try:
            attempt(check, data)
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)[-2:]
            place = repr([type(error), *((frame.filename, frame.lineno) for frame in frames)])
            finding = folder / f"finding-{name}-{hashlib.sha256(place.encode()).hexdigest()[:8]}"
            if not finding.exists():
                finding.write_bytes(data)
                print(f"{finding}:\n{traceback.format_exc(-4)[-3000:]}", flush=True)

    def mutate(data, most, seed):
        random = Random(seed)
        by_field = TARGETS[name][1] == "json" and random.random() < 0.9
        changed = by_field and mutated(data, seeds, random)
        return changed if changed and len(changed) <= most else atheris.Mutate(data, most)

    with atheris.instrument_imports(include=["refold"]):  # Left open for the imports on first use.
        check, seeds = load(name)
        with scratch():
            check(seeds[0])
        corpus = folder / name
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        flags = {
            "max_total_time": seconds,
            "max_len": INPUT_BYTES,
            "rss_limit_mb": MEMORY_MB,
            "timeout": 10 * INPUT_CPU_S,  # For a loop in C, which no signal handler interrupts.
            "artifact_prefix": f"{folder}/finding-{name}-",
            "verbosity": 0,
            "print_final_stats": 1,
        }
        arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
        atheris.Setup(arguments, test, custom_mutator=mutate)
        atheris.Fuzz()  # Never returns.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--folder", type=Path, default="build/fuzz", help="corpus and findings")
    parser.add_argument("--input", type=Path, help="only check this file, such as a finding")
    parser.add_argument("--seeds", type=int, metavar="N", help="only check the first N seeds")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    names, folder = given.targets or list(TARGETS), given.folder.resolve()
    if given.here:
        fuzz(names[0], given.seconds, folder)
    for name in names:
        print(name, flush=True)
        if given.input or given.seeds:
            check, seeds = load(name)
            for data in [given.input.read_bytes()] if given.input else seeds[: given.seeds]:
                attempt(check, data)
        else:
            own = [name, "--here", f"--seconds={given.seconds}", f"--folder={folder}"]
            if subprocess.run([sys.executable, __file__, *own]).returncode:
                sys.exit(f"{name} stopped early")
    if not (given.input or given.seeds) and (found := list(folder.glob("finding-*"))):
        sys.exit(f"{len(found)} findings are in {folder}")


if __name__ == "__main__":
    main()
