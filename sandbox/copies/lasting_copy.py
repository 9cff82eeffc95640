"""Copies of a project that outlive their process: worktrees, and the folders of `fork --into`.

Each has a record in $REFOLD_HOME/copies, which commands cannot reach. Only the record says that a
folder is a copy and what it is a copy of, because a log may come from someone else.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from refold.events.errors import RefoldError, UsageError
from refold.events.files import FileChange, decode_path
from refold.events.store.atomic_write import replace_file
from refold.events.store.disk import make_private_folder
from refold.events.store.home import Home
from refold.sandbox.checkpoints.stat_cache import cache_path
from refold.sandbox.copies.dependency_links import DependencyLinker, Links
from refold.sandbox.files.remove import remove


class MergeRecord(Struct, frozen=True):
    """A merge's changes, as the worktree has them. The log of `session` says which still hold."""

    session: str
    call_id: str
    changes: tuple[FileChange, ...]


class LastingCopy(Struct, frozen=True, kw_only=True):
    """The record of one copy. Paths are encoded as in the log."""

    source: str
    root: str  # Holds helper files. It also holds the copy itself, if that is a worktree.
    folder: str
    links: Links | None = None  # None until the copy is complete.
    inode: int = 0  # Tells the folder of a fork from a later folder with the same path.
    # Only a worktree has the rest.
    session: str = ""  # The session that it was made for.
    hidden: tuple[str, ...] = ()  # The names that this session hid in the project.
    linked: tuple[str, ...] = ()
    manifest: str = ""  # Its files when it was made.
    commits: tuple[str, ...] = ()  # The HEADs and branches of its repositories then.
    merges: tuple[MergeRecord, ...] = ()

    @property
    def path(self) -> Path:
        return Path(decode_path(self.folder))

    @property
    def project(self) -> Path:
        return Path(decode_path(self.source))

    @property
    def is_worktree(self) -> bool:
        return bool(self.session)

    @property
    def exists(self) -> bool:
        with suppress(OSError):
            return self.path.stat().st_ino == self.inode or self.is_worktree
        return False

    def environment(self, given: Mapping[str, str]) -> Mapping[str, str]:
        """Return the variables `given`, changed so that commands run the copy's code."""
        root = Path(decode_path(self.root))
        if not (self.links and self.exists and root.is_dir()):
            return given
        try:
            return DependencyLinker.restored(self.links, root).environment(given)
        except OSError as error:
            raise RefoldError(f"cannot prepare the copy in {self.path}: {error}") from error

    def save(self, home: Home) -> None:
        replace_file(home.copy_record(self.path), msgspec.json.encode(self))

    def remove(self, home: Home) -> None:
        """Delete the root, which includes a worktree's files, and then the record."""
        try:
            if os.path.lexists(root := Path(decode_path(self.root))):
                remove(root)
            cache_path(home.folder, os.fspath(self.path)).unlink(missing_ok=True)
            home.copy_record(self.path).unlink(missing_ok=True)
        except OSError as error:
            raise RefoldError(f"cannot remove {root}: {error}") from error


def copy_at(home: Home, folder: Path) -> LastingCopy | None:
    return _read(home.copy_record(folder))


def all_copies(home: Home) -> Iterator[LastingCopy]:
    """Yield the copies whose records can be read. A damaged one is left alone."""
    for record in sorted(home.copies.glob("*.json")):
        with suppress(RefoldError):
            if copy := _read(record):
                yield copy


def new_root(home: Home, source: Path, name: str, environment: Mapping[str, str]) -> Path:
    """Choose the root of a new copy. Commands cannot work in $REFOLD_HOME, so it is beside that."""
    user_home = environment.get("HOME") or os.path.expanduser("~")
    data = Path(environment.get("XDG_DATA_HOME") or f"{user_home}/.local/share")
    for area in (Path(f"{home.folder}-copies"), (data / "refold-copies").resolve()):
        if not area.is_relative_to(source):
            with suppress(OSError):
                make_private_folder(area)
                return area.resolve() / name
    raise UsageError(
        f"there is no folder for copies outside {source}",
        "Set XDG_DATA_HOME to a folder that is outside it and that you can write",
    )


def _read(record: Path) -> LastingCopy | None:
    try:
        return msgspec.json.decode(record.read_bytes(), type=LastingCopy)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        fix = "Delete that file to use the copy as an ordinary folder"
        raise RefoldError(f"cannot read the record of a copy, {record}: {error}", fix) from error
