"""A run's files, put in the store: a folder as it is now, or as a commit has it."""

import os
import stat
from pathlib import Path

from refold.events.errors import UsageError
from refold.events.files import FileState, encode_path
from refold.events.store.home import Home
from refold.sandbox.copies.workspace_copy import scan_folder
from refold.sandbox.files.transaction import split_path
from refold.sandbox.git.dulwich_adapter import find_commit, read_tree
from refold.sandbox.git.repository import Repository

_FOLDER = FileState(mode=0o755)


def folder_files(folder: Path, home: Home) -> dict[str, FileState]:
    inventory = scan_folder(folder, home)
    if "over the cap" in inventory.uncovered.values():
        raise UsageError(f"folder: {folder} is larger than checkpoints cover")
    return inventory.files


def places_of(folder: Path) -> tuple[Path, ...]:
    """The folder and its repository, which may be elsewhere."""
    history = Repository.containing(folder).common_dir.resolve()
    return (folder, history) if history.exists() else (folder,)


def if_known(folder: Path, commit: str | None) -> str:
    """A session may come from another repository, and git forgets a commit that was amended."""
    return (commit and find_commit(folder, commit)) or ""


def commit_files(folder: Path, name: str, home: Home) -> tuple[dict[str, FileState], str]:
    """Store a folder's files as a commit has them. Return their states and the commit's full id."""
    if not Repository.containing(folder).git_dir.exists():
        raise UsageError(f"commit: {folder} is not in a git repository")
    if not (commit := find_commit(folder, name)):
        top = Repository.containing(folder).top
        raise UsageError(f"commit: {name[:60]!r} names no commit in {top}")
    files: dict[str, FileState] = {}
    with home.blobs.batch() as put:
        try:
            for path, mode, content in read_tree(folder, commit):
                split_path(path)
                if stat.S_ISLNK(mode):
                    files[path] = FileState(link=encode_path(os.fsdecode(content)))
                elif stat.S_ISREG(mode):
                    files[path] = FileState(put(content), 0o755 if mode & 0o100 else 0o644)
                else:  # A submodule stays empty, as in a new clone.
                    files[path] = _FOLDER
        except KeyError:
            raise UsageError(f"commit: {name[:60]!r} lacks {folder}, or some of it") from None
    return files, commit
