"""Which paths a check rests on, so that a model cannot pass by changing them."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from refold.events.files import FileState, shown_path
from refold.events.store.blobs import BlobStore
from refold.runtime.evals.trial import Trial

_TESTS = re.compile(
    r"(^|/)(tests?|__tests__|spec|testdata)/"
    r"|(^|/)(test[_-][^/]*|tests?\.\w+|[^/]*([._-](tests?|spec)|Tests?)\.\w+)$"
)
_SCRIPT = re.compile(r"test|check|verif|grade", re.IGNORECASE)
# A new one of these can switch tests off, or stand in for their runner.
_STEERING = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|sitecustomize\.py|(jest|vitest)\.config\.\w+)$"
    r"|^(unittest|pytest)(\.py$|/)"
)
# Files with other jobs too, and the part of each that says how tests are run.
_SECTIONS = {
    r"package\.json": rb'"(?:pre|post)?test[^"]*"\s*:\s*"(?:\\.|[^"\\])*"',
    r"(GNUm|[Mm])akefile": rb"(?m)^(?:test|check)[\w-]*\s*:.*(?:\n\t.*)*",
    r"pyproject\.toml|setup\.cfg|tox\.ini": rb"(?m)^\[(?:tool[.:])?pytest.*(?:\s*\n[^\[\n].*)*",
}


def matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern names files or folders from the top of the task. `*` also crosses folders."""
    name = f"{shown_path(path)}/"
    spelled = (str(PurePosixPath(p)).replace("**/", any_) for p in patterns for any_ in ("", "*/"))
    return any(p == "." or name.startswith(f"{p}/") or fnmatchcase(name, f"{p}/*") for p in spelled)


def guarded(trial: Trial, now: Mapping[str, FileState | None], blobs: BlobStore) -> list[str]:
    """Of these paths, the tests and whatever steers their runner, unless it is to be changed."""
    check, original = trial.check, trial.start.files
    if check is None or check.protect == ():
        return []
    named = {str(PurePosixPath(word)) for word in re.findall(r"[\w./-]+", check.command)}
    meant = {str(PurePosixPath(pattern)) for pattern in trial.expect or ()}

    def is_test(path: str) -> bool:
        if check.protect is not None:
            return matches(path, check.protect)
        looks_so = _TESTS.search(path) or (path in named and _SCRIPT.search(path))
        return bool(looks_so) and path in original and path not in meant

    def steers(path: str) -> bool:
        for name, section in _SECTIONS.items():
            if re.fullmatch(name, path.rpartition("/")[2]):
                states = original.get(path), now[path]
                old, new = (blobs[s.blob] if s and s.blob else b"" for s in states)
                was = re.findall(section, old)
                # A first test script may be the very task. pytest runs without being told how.
                return was != re.findall(section, new) and bool(was or b"pytest" in section)
        return bool(_STEERING.search(path))

    return [path for path in now if is_test(path) or (path not in meant and steers(path))]
