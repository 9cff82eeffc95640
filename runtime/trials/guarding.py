"""Which paths a check rests on, so that a model cannot pass by changing them."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from refold.events.blobs import BlobStore
from refold.events.errors import RefoldError
from refold.events.files import FileChange, FileState, shown_path, some_paths
from refold.runtime.trials.trial import Check
from refold.sandbox.checkpoints.restore import plan_restore
from refold.sandbox.files import write_changes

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


def matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern names files or folders from the top of the task. `*` also crosses folders."""
    name = shown_path(path)
    spelled = (str(PurePosixPath(p)).replace("**/", any_) for p in patterns for any_ in ("", "*/"))
    return any(p in (".", name) or fnmatchcase(f"{name}/", f"{p}/*") for p in spelled)


def guarded(
    paths: Iterable[str], original: Collection[str], check: Check, expect: Iterable[str] | None
) -> list[str]:
    """Without `protect`, the tests that were there at the start, unless they are to be changed."""
    if check.protect is not None:
        return [path for path in paths if matches(path, check.protect)]
    named = {str(PurePosixPath(word)) for word in re.findall(r"[\w./-]+", check.command)}
    meant = {str(PurePosixPath(pattern)) for pattern in expect or ()}

    def is_test(path: str) -> bool:
        return bool(_TESTS.search(path) or (path in named and _SCRIPT.search(path)))

    return [
        path
        for path in paths
        if path not in meant and (_STEERING.search(path) or (path in original and is_test(path)))
    ]


def put_back(
    folder: Path, paths: Iterable[str], original: Mapping[str, FileState], blobs: BlobStore
) -> tuple[str, ...]:
    """Make these paths as they were, whatever is there. Returns those that were not."""
    something = FileState(link="")  # Unlike anything, so that each step is forced.
    steps = [FileChange(path, something, original.get(path)) for path in paths]
    planned = plan_restore(folder, steps, blobs, force=True)
    if planned.conflicts:
        raise RefoldError(some_paths(f"{each.path} ({each.reason})" for each in planned.conflicts))
    write_changes(folder, planned.changes, blobs, through_links=False)
    return tuple(change.path for change in planned.changes)
