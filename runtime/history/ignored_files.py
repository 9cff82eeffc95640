"""Find the ignored files among changed paths. Checkpoints store them, and they may hold secrets."""

import os
import re
from collections.abc import Collection, Iterator
from itertools import accumulate
from pathlib import Path

from refold.events.files import decode_path, encode_path
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory
from refold.events.views.timeline import known_files
from refold.sandbox.checkpoints.tree import is_plain
from refold.sandbox.git.ignores import Ignores, RecordedIgnores

# These count as ignored even without a rule, for example outside a repository.
_DOTENV = re.compile(r"(^|/)\.env(\.(?!example$|sample$|template$)[^/]*)?$")


def ignored_among(
    paths: Collection[str], workspace: Path, state: State, seq: int, blobs: BlobStore
) -> set[str]:
    """Return the paths that git ignores now or ignored at event `seq`."""
    paths = [path for path in paths if is_plain(decode_path(path))]  # Logs may hold any path.
    if not paths:
        return set()
    today = Ignores(os.fspath(workspace))
    ignored = {*_matched(today, paths), *filter(_DOTENV.search, paths)}
    if rules := _recorded_rules(state, seq, blobs):
        ignored.update(_matched(RecordedIgnores(rules), paths))
    return {path for path in ignored if not today.is_tracked(decode_path(path))}


def repository_prefix(workspace: Path) -> str:
    """Return the workspace's path in its repository. `git apply` needs paths from the top."""
    repository = Ignores(os.fspath(workspace)).repository
    below = os.path.relpath(workspace, repository.top or "/") if repository else "."
    return "" if below == "." else f"{encode_path(below)}/"


def is_gitignore(path: str) -> bool:
    return f"/{path}".endswith("/.gitignore")


def _recorded_rules(state: State, seq: int, blobs: BlobStore) -> dict[str, bytes]:
    known = known_files(state, seq)
    files = read_inventory(*known, blobs).files if known else {}
    return {
        decode_path(path): blobs[file.blob]
        for path, file in files.items()
        if is_gitignore(path) and file.blob and file.blob in blobs
    }


def _matched(rules: Ignores, paths: Collection[str]) -> Iterator[str]:
    is_ignored: dict[str, bool] = {}
    for path in paths:
        *folders, file = accumulate(decode_path(path).split("/"), "{}/{}".format)
        for folder in folders:
            if folder not in is_ignored:
                is_ignored[folder] = rules.ignores(folder, is_folder=True)
                rules.load(folder)
        if any(map(is_ignored.get, folders)) or rules.ignores(file, is_folder=False):
            yield path
