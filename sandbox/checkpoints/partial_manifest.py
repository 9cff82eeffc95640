"""Builds the manifest of a large workspace in parts, so that no call has to wait for all of it.

The first part lists only the top folder, and names the rest as not read yet. One rule keeps the
later parts true to that first moment: nothing that refold runs may change a path until the log has
its part. So whatever has changed in a part before it was read, someone else has changed.
"""

import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from refold.events.files import CHANGED_EARLY, NOT_READ, Covered, Uncovered, decode_path
from refold.sandbox.checkpoints.scan import ScanContext
from refold.sandbox.checkpoints.tree import NOT_FOUND, FileEntry, FileTree, join, logged
from refold.sandbox.files.cache_folders import folders_above
from refold.sandbox.git.ignores import RULE_NAMES, Ignores


class NotRead(Exception):
    """A write has to wait until these paths have been read. With none, it waits for every path."""

    def __init__(self, *paths: str) -> None:
        self.paths = paths


class UnreadPaths:
    """The parts of a workspace that the log's manifest lacks. It is false if there are none."""

    def __init__(self, workspace: str = "", uncovered: Iterable[Uncovered] = ()) -> None:
        self._workspace = workspace
        self._paths = {decode_path(gap.path) for gap in uncovered if gap.reason == NOT_READ}
        self._above = {folder for path in self._paths for folder in ("", *folders_above(path))}

    def __bool__(self) -> bool:
        return bool(self._paths)

    def among(self, paths: Iterable[str]) -> list[str]:
        """Return those of the paths that have not been read, or are in a folder that has not."""
        return [path for path in paths if not self._paths.isdisjoint((path, *folders_above(path)))]

    def check(self, paths: Iterable[str | None], *, only_creates: bool = False) -> None:
        """Raise NotRead if a write to these paths could change a part that has not been read."""
        inside = list(filter(None, paths if self._paths else ()))
        for path in inside:
            folder, _, name = path.rpartition("/")
            is_a_rule = name in RULE_NAMES and folder in self._above
            if is_a_rule or (not only_creates and (path in self._above or self._is_linked(path))):
                raise NotRead
        if waiting := self.among(inside):
            raise NotRead(*waiting)

    def _is_linked(self, path: str) -> bool:
        with suppress(OSError, ValueError):
            status = os.lstat(os.path.join(self._workspace, path))
            return stat.S_ISREG(status.st_mode) and status.st_nlink > 1
        return False


class PartialManifest:
    """The files as they were when the manifest was begun, as far as they have been read."""

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree

    @property
    def unread(self) -> list[str]:
        return [path for path, reason in self.tree.uncovered_paths() if reason == NOT_READ]

    def give_up_on(self, paths: Iterable[str]) -> None:
        """Note that unread paths have gone, so that what they held will never be known."""
        for path in paths:
            self.tree.set(path, NOT_FOUND)

    def fill(
        self,
        paths: Iterable[str],
        source: FileTree,
        changed: Iterable[str],
        put: Callable[[bytes], str],
        listings: Mapping[str, str] = {},
    ) -> tuple[str, tuple[Covered, ...]]:
        """Take unread paths from `source`, whose stored `listings` are reused, and store the whole.

        The earlier state of the `changed` paths is unknown, so the manifest names them as not
        covered. Return its hash, and the state in which those paths were found.
        """
        tree, filled = self.tree, set(paths)
        reused: dict[str, str] = {}
        for path in filled:
            reused |= {
                each: listings[each] for each in tree.graft(source, path) if each in listings
            }
        covered = []
        for path in sorted(changed):
            entry, above = tree.get(path), (path, *folders_above(path))
            if entry and not entry.reason and not filled.isdisjoint(above):
                covered.append(Covered(logged(path), entry.state))
                tree.set(path, FileEntry(entry.mode * entry.is_folder, reason=CHANGED_EARLY))
                for folder in above:
                    reused.pop(folder, None)
        return tree.store_manifest(put, reused), tuple(covered)


def is_large(context: ScanContext) -> bool:
    """Say whether a workspace has so much to read that a call should not wait for it."""
    limits, ignores = context.limits, Ignores(context.workspace)
    paths, size, folders = 0, 0, [""]
    for folder in folders:
        if folder and ignores.ignores(folder, is_folder=True):
            continue
        with suppress(OSError), os.scandir(f"{context.workspace}/{folder}") as entries:
            for entry in entries:
                path, paths = join(folder, entry.name), paths + 1
                if entry.name in RULE_NAMES:
                    ignores.load(folder)
                if entry.name == ".git" or path in context.never_read:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(path)
                elif (own := entry.stat(follow_symlinks=False).st_size) <= limits.file_bytes:
                    size += own
                if paths > limits.quick_paths or size > limits.quick_bytes:
                    return True
    return False
