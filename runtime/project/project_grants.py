"""Stores the allow rules that the user has saved for one project.

They are kept in the home folder and not in the project, where a command could add to them.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from refold.events.files import encode_path
from refold.events.store.blobs import digest_of
from refold.events.store.disk import read_at_most
from refold.runtime.permissions.rules import parse_rule


class _Record(Struct, frozen=True):
    workspace: str  # For a person who reads the file.
    allow: tuple[str, ...]


def path_of(home: Path, root: Path) -> Path:
    return home / "grants" / f"{digest_of(bytes(root))[:32]}.json"


def read(home: Path, root: Path) -> tuple[str, ...]:
    """Return the rules. A damaged file allows nothing, so refold asks again."""
    with suppress(OSError, ValueError):
        record = msgspec.json.decode(read_at_most(path_of(home, root), 1), type=_Record)
        return tuple(parse_rule(text).text for text in record.allow)
    return ()


def update(home: Path, root: Path, change: Callable[[tuple[str, ...]], Iterable[str]]) -> None:
    """Change the rules under a lock, because several sessions may share the project."""
    from refold.events.store.atomic_write import lock_for, replace_file

    path = path_of(home, root)
    with lock_for(path):
        rules = tuple(dict.fromkeys(change(read(home, root))))
        replace_file(path, msgspec.json.encode(_Record(encode_path(root), rules)))
