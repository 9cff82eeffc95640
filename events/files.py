"""Defines how the log describes a workspace's files."""

import os
import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct


class FileState(Struct, frozen=True, omit_defaults=True):
    """The state of a file (`blob`, `mode`), a symbolic link (`link`) or a folder (only `mode`)."""

    blob: str | None = None
    mode: int | None = None  # Permission bits.
    link: str | None = None  # The link's target, encoded by `encode_path`.

    @property
    def is_folder(self) -> bool:
        return self.blob is None and self.link is None


class FileChange(Struct, frozen=True):
    """A change to one path. A state of None means "absent", and never "not covered"."""

    path: str  # Relative to the workspace, and encoded by `encode_path`.
    before: FileState | None
    after: FileState | None

    @property
    def is_of_a_file(self) -> bool:
        """Whether the path is a file or link before or after. A diff shows only such changes."""
        return any(state and not state.is_folder for state in (self.before, self.after))

    def reversed(self) -> "FileChange":
        return FileChange(self.path, self.after, self.before)


class Backup(Struct, frozen=True):
    """Changes to ignored and large files. The list and the contents stay out of the log."""

    id: str  # Names the list among this machine's backups.
    paths: dict[str, int]  # The outermost ignored folders and files, with the number of changes.


Reason = Literal[
    "ignored",
    "too large",
    "over the cap",
    "unreadable",
    "special file",
    "moved in",
    "not read yet",  # The manifest of a large workspace is logged in parts.
    "changed before it was read",
    "withheld",  # An export or a purge left it out.
    "hidden",  # From commands, so it is never read.
    "git's own",
    "refold's own",
]
NOT_READ: Reason = "not read yet"
CHANGED_EARLY: Reason = "changed before it was read"
NOT_THE_USERS: tuple[Reason, ...] = ("git's own", "refold's own", "hidden")


class Uncovered(Struct, frozen=True):
    """A file or folder of which refold has no copy.

    For a folder, this applies to everything inside it that the log does not name separately.
    """

    path: str  # "." is the workspace itself.
    reason: Reason


class Covered(Struct, frozen=True):
    """A path that has just become covered, with the state it was found in. This is not a change."""

    path: str
    state: FileState | None


FileRecord = FileChange | Uncovered | Covered


def encode_path(path: str | os.PathLike[str]) -> str:
    """Encode a path as valid text for the log.

    Each byte that is not UTF-8 becomes NUL and two hex digits. No real path contains a NUL.
    """
    if (path := os.fspath(path)).isascii():
        return path
    return re.sub("[\udc80-\udcff]", lambda m: f"\0{ord(m[0]) - 0xDC00:02x}", path)


def decode_path(path: str) -> str:
    if "\0" not in path:
        return path
    return re.sub("\0([89a-f][0-9a-f])", lambda m: chr(0xDC00 + int(m[1], 16)), path)


def shown_path(path: str) -> str:
    """Format a logged path for a person or a model to read."""
    return path.replace("\0", "\\x")


def some_paths(paths: Iterable[str], most: int = 30) -> str:
    names = sorted(set(map(shown_path, paths)))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def describe_loss(copy: str) -> str:
    """Describe what happened to an entry in a checkpoint's `lost`."""
    saved = f"what could be saved is in {shown_path(copy)}" if copy else "there is no copy"
    return f"deleted, wholly or in part, and not covered; {saved}"
