"""Find the ignored files among changed paths. Checkpoints store them, and they may hold secrets."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path

from refold.events.files import FileState, decode_path, encode_path
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory
from refold.events.views.timeline import known_files
from refold.sandbox.checkpoints.tree import is_plain, join
from refold.sandbox.git.ignores import Ignores, RecordedIgnores

# These count as ignored even without a rule, for example outside a repository.
_DOTENV = re.compile(r"(^|/)\.env(\.(?!example$|sample$|template$)[^/]*)?$")


def ignored_among(
    paths: Collection[str], workspace: Path, state: State, seq: int, blobs: BlobStore
) -> set[str]:
    """Return the paths that git ignores now or ignored at event `seq`."""
    if not paths:
        return set()
    known = known_files(state, seq)
    files = read_inventory(*known, blobs).files if known else {}
    return ever_ignored_among(paths, workspace, [recorded_rules(files, blobs)])


def ever_ignored_among(
    paths: Collection[str], workspace: Path, earlier: Iterable[Mapping[str, bytes]]
) -> set[str]:
    """Return the paths that git ignores now, or ignored under any of the `earlier` rules."""
    by_folder: dict[str, dict[str, str]] = {}  # Maps each name, as the OS spells it, to its path.
    for path in paths:
        if is_plain(decoded := decode_path(path)):  # Logs may hold any path.
            folder, _, name = decoded.rpartition("/")
            by_folder.setdefault(folder, {})[name] = path
    today = Ignores(os.fspath(workspace))
    ignored = set(_matched(today, by_folder))
    ignored.update(p for names in by_folder.values() for p in names.values() if _is_dotenv(p))
    for rules in {frozenset(rules.items()) for rules in earlier if rules}:
        ignored.update(_matched(RecordedIgnores(dict(rules)), by_folder))
    return {path for path in ignored if not today.is_tracked(decode_path(path))}


def repository_prefix(workspace: Path) -> str:
    """Return the workspace's path in its repository. `git apply` needs paths from the top."""
    repository = Ignores(os.fspath(workspace)).repository
    below = os.path.relpath(workspace, repository.top or "/") if repository else "."
    return "" if below == "." else f"{encode_path(below)}/"


def is_gitignore(path: str) -> bool:
    return path == ".gitignore" or path.endswith("/.gitignore")


def recorded_rules(files: Mapping[str, FileState], blobs: BlobStore) -> dict[str, bytes]:
    """Return the content of each .gitignore among `files`, by its path."""
    return {
        decode_path(path): blobs[file.blob]
        for path, file in files.items()
        if is_gitignore(path) and file.blob and file.blob in blobs
    }


def _is_dotenv(path: str) -> bool:
    return ".env" in path and bool(_DOTENV.search(path))


def _matched(rules: Ignores, by_folder: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    is_ignored: dict[str, bool] = {}
    for folder, paths in by_folder.items():
        chain = list(accumulate(folder.split("/"), "{}/{}".format)) if folder else []
        for above in chain:
            if above not in is_ignored:
                is_ignored[above] = rules.ignores(above, is_folder=True)
                rules.load(above)
        if any(map(is_ignored.get, chain)):
            yield from paths.values()
        elif rules.may_ignore_files(folder, paths):
            for name, path in paths.items():
                if rules.ignores(join(folder, name), is_folder=False):
                    yield path
