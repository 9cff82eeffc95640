"""Finds how a name is really spelled on a disk that ignores case or Unicode form.

Only a folder's listing can be trusted. FUSE disks may still find a name that has just gone.
"""

import os
import unicodedata
from contextlib import suppress
from functools import lru_cache

from refold.sandbox.files.safe_read import is_stable, stamp_of


def listed_name(folder: str, name: str) -> str | None:
    """Return the spelling of `name` that `folder` lists, or None if it lists none."""
    with suppress(OSError):
        status = os.stat(folder)
        read = _listing if is_stable(status) else _listing.__wrapped__
        names, by_folded_name = read(folder, stamp_of(status))
        return name if name in names else by_folded_name.get(_folded(name))
    return None


def ignores_spelling(folder: str) -> bool:
    """Say whether a folder's disk may take two spellings for one name."""
    with suppress(OSError):
        status = os.stat(folder)
        return _ignores_spelling(folder, status.st_dev, status.st_ino)
    return False


@lru_cache(maxsize=16)
def _ignores_spelling(folder: str, device: int, inode: int) -> bool:
    # Look for a listed name under another spelling. An empty folder is judged by its parent.
    names = os.listdir(folder)
    for name in names:
        others = {name.swapcase(), *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))}
        if others := others.difference(names):
            return any(os.path.lexists(f"{folder}/{other}") for other in others)
    parent = os.path.dirname(folder.rstrip("/"))
    return not parent or os.stat(parent).st_dev != device or ignores_spelling(parent)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


@lru_cache(maxsize=16)
def _listing(folder: str, stamp: int) -> tuple[set[str], dict[str, str]]:
    names = os.listdir(folder)
    return set(names), {_folded(name): name for name in names}
