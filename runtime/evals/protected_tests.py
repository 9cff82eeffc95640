"""Find the files that a check depends on, so that a model cannot pass by changing them."""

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
# Adding one of these files can disable tests or replace their runner.
_RUNNER_CONFIG = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|sitecustomize\.py|(jest|vitest)\.config\.\w+)$"
    r"|^(unittest|pytest)(\.py$|/)"
)
# For general configuration files, the part that says how tests are run.
_SECTIONS = {
    r"package\.json": rb'"(?:pre|post)?test[^"]*"\s*:\s*"(?:\\.|[^"\\])*"',
    r"(GNUm|[Mm])akefile": rb"(?m)^(?:test|check)[\w-]*\s*:.*(?:\n\t.*)*",
    r"pyproject\.toml|setup\.cfg|tox\.ini": rb"(?m)^\[(?:tool[.:])?pytest.*(?:\s*\n[^\[\n].*)*",
}


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Return whether `path` is at or below a pattern. `*` also matches across folders."""
    name = f"{shown_path(path)}/"
    spelled = (str(PurePosixPath(p)).replace("**/", any_) for p in patterns for any_ in ("", "*/"))
    return any(p == "." or name.startswith(f"{p}/") or fnmatchcase(name, f"{p}/*") for p in spelled)


def protected_paths(
    trial: Trial, now: Mapping[str, FileState | None], blobs: BlobStore
) -> list[str]:
    """Return the tests and test settings among `now`, except those that the task expects."""
    check, original = trial.check, trial.start.files
    if check is None or check.protect == ():
        return []
    named = {str(PurePosixPath(word)) for word in re.findall(r"[\w./-]+", check.command)}
    expected = {str(PurePosixPath(pattern)) for pattern in trial.expect or ()}

    def is_test(path: str) -> bool:
        if check.protect is not None:
            return matches(path, check.protect)
        looks_like_test = _TESTS.search(path) or (path in named and _SCRIPT.search(path))
        return bool(looks_like_test) and path in original and path not in expected

    def configures_tests(path: str) -> bool:
        for name, section in _SECTIONS.items():
            if re.fullmatch(name, path.rpartition("/")[2]):
                states = original.get(path), now[path]
                old, new = (blobs[s.blob] if s and s.blob else b"" for s in states)
                was = re.findall(section, old)
                # Adding a first test script may be the task itself. But pytest needs no section to
                # run.
                return was != re.findall(section, new) and bool(was or b"pytest" in section)
        return bool(_RUNNER_CONFIG.search(path))

    return [
        path for path in now if is_test(path) or (path not in expected and configures_tests(path))
    ]
