"""Finds how a name is really spelled on a disk that ignores case or Unicode form."""

import os
import unicodedata
from contextlib import suppress
from functools import lru_cache

from refold.sandbox.files.safe_read import is_stable, stamp_of


def listed_name(folder: str, name: str) -> str:
    """Return the name under which `folder` lists the entry that `name` leads to.

    On most Linux disks that is `name` itself, which one failed lookup proves.
    """
    if any(os.path.lexists(f"{folder}/{other}") for other in _other_spellings(name)):
        with suppress(OSError):
            status = os.stat(folder)
            read = _listing if is_stable(status) else _listing.__wrapped__
            names, by_folded_name = read(folder, stamp_of(status))
            return name if name in names else by_folded_name.get(_folded(name), name)
    return name


def ignores_spelling(folder: str) -> bool:
    """Say whether a folder's disk takes two spellings for one name, judging by a listed name."""
    with suppress(OSError):
        names = os.listdir(folder)
        for name in names:
            if others := _other_spellings(name).difference(names):
                return any(os.path.lexists(f"{folder}/{other}") for other in others)
    return True  # Nothing shows that it does not.


def _other_spellings(name: str) -> set[str]:
    others = {name.swapcase()}
    if not name.isascii():
        others |= {unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)}
    return others - {name}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


@lru_cache(maxsize=16)
def _listing(folder: str, stamp: int) -> tuple[set[str], dict[str, str]]:
    names = os.listdir(folder)
    return set(names), {_folded(name): name for name in names}
