"""Finds how a name is really spelled on a disk that ignores case or Unicode form.

Only a folder's listing can be trusted. FUSE disks may still find a name that has just gone.
"""

import os
import unicodedata
from contextlib import suppress
from functools import lru_cache


def listed_name(folder: str, name: str) -> str | None:
    """Return the spelling of `name` that `folder` lists, or None if it lists none."""
    with suppress(OSError):
        names = os.listdir(folder)  # It cannot be cached, as some disks keep no times for folders.
        if name in names:
            return name
        return next((each for each in names if _folded(each) == _folded(name)), None)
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
