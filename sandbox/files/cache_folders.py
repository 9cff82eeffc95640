"""Recognises the folders that tools fill by themselves: caches and installed dependencies."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator

from refold.events.files import decode_path

_CACHES_IN_NODE_MODULES = (".cache", ".vite")


def is_cache(folder: str) -> bool:
    """Say whether a folder, given by its absolute path, holds only what a tool can make again."""
    above, _, name = folder.rpartition("/")
    if name == "__pycache__" or (
        name in _CACHES_IN_NODE_MODULES and above.endswith("/node_modules")
    ):
        return True
    # uv also puts this tag in virtual environments, which cannot be made again without a network.
    return os.path.lexists(f"{folder}/CACHEDIR.TAG") and not is_environment(folder)


def is_environment(folder: str) -> bool:
    """Say whether a folder holds installed packages or a repository, which only work whole."""
    return folder.endswith(("/node_modules", "/.git")) or any(
        os.path.lexists(f"{folder}/{name}") for name in ("pyvenv.cfg", "conda-meta", ".git")
    )


class CacheFolders:
    """Finds the cache folder that holds a path. It looks at each folder only once."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace.rstrip("/")
        self._outermost = {"": ""}
        self.found: set[str] = set()

    def holding(self, path: str) -> str:
        """Return the outermost cache folder above a relative path, or "" if there is none."""
        folder = path.rpartition("/")[0]
        if folder not in self._outermost:
            for each in reversed([folder, *folders_above(folder)]):
                if each not in self._outermost:
                    found = self._outermost[each.rpartition("/")[0]]
                    if not found and is_cache(f"{self._workspace}/{each}"):
                        self.found.add(found := each)
                    self._outermost[each] = found
        return self._outermost[folder]


def count_roots(workspace: str, roots: Iterable[str]) -> dict[str, int]:
    """Count how often each outermost ignored path occurs. Caches are not worth naming."""
    counts = Counter(roots).items()
    return {root: n for root, n in counts if not is_cache(f"{workspace}/{decode_path(root)}")}


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders above a relative path, the nearest first."""
    while path := path.rpartition("/")[0]:
        yield path
