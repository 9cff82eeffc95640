"""Finds the workspace path that a paused process means, and looks at it safely.

The process may have mounts of its own, so its paths are resolved through /proc. The recorder is not
confined, so it reads a file only through a folder that it has checked to be in the workspace.
"""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from refold.sandbox.files.spelling import ignores_spelling, listed_name
from refold.sandbox.recording.syscalls import AT_FDCWD, Operation, Place

_LINKS_MAX = 40  # The kernel's own limit for one path.
_DELETED = " (deleted)"


class WorkspacePaths:
    """Paths are relative to the workspace unless a method says otherwise. Not thread-safe."""

    def __init__(self, workspace: str) -> None:
        self.prefix = workspace.rstrip("/") + "/"
        self.hidden: Collection[str] = ()
        self._ignores_spelling = ignores_spelling(workspace)
        self._folder, self._descriptor = "", -1  # The folder that was opened last.

    def resolve(self, thread: int, place: Place) -> str:
        """Return the absolute path that a process means, with no symbolic link on the way.

        Raises OSError if there is no such path, in which case the call itself will fail too.
        """
        folder, path, follow = place
        if not path.startswith("/"):
            start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
            start = os.readlink(f"/proc/{thread}/{start}")
            if not path:
                return start
            path = f"{start}/{path}"
        # Nearly every path is plain already, and opening its folder proves that.
        above, _, name = path.replace("/./", "/").rpartition("/")
        is_plain = name not in ("", ".", "..") and f"{above}/".startswith(self.prefix)
        if is_plain and self._open(above) and not (follow and self._is_link(name)):
            return f"{above}/{name}"
        return _resolve_links(thread, path, follow)

    def inside(self, absolute: str, *, as_typed: bool = False) -> str | None:
        """Return a resolved path relative to the workspace, or None if it is not to be recorded.

        On a disk that ignores case, each name is spelled as its folder lists it. `as_typed` leaves
        the last name as it is.
        """
        if not absolute.startswith(self.prefix):
            return None
        path = absolute[len(self.prefix) :]
        if self._ignores_spelling:
            names = path.split("/")
            for depth in range(len(names) - as_typed):
                folder, name = self.prefix + "/".join(names[:depth]), names[depth]
                if os.path.lexists(f"{folder}/{name}"):
                    names[depth] = listed_name(folder, name) or name
            path = "/".join(names)
        if not path or f"{path}/".startswith(".git/"):
            return None
        return None if any(f"{path}/".startswith(f"{top}/") for top in self.hidden) else path

    def locate(self, path: str) -> tuple[int, str]:
        """Return the descriptor of a path's folder, valid until the next call, and its name."""
        above, _, name = (self.prefix + path).rpartition("/")
        if not self._open(above):
            raise FileNotFoundError(errno.ENOENT, "its folder is missing or is a link", path)
        return self._descriptor, name

    def status(self, path: str) -> os.stat_result | None:
        """Return what is at a path, or None if nothing is there under that very spelling."""
        try:
            folder, name = self.locate(path)
            status = os.lstat(name, dir_fd=folder)
        except OSError:
            return None
        if self._ignores_spelling and listed_name(self._folder, name) != name:
            return None
        return status

    def close(self) -> None:
        """Close the open folder, which would otherwise keep its disk from being unmounted."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._folder, self._descriptor = "", -1

    def _open(self, folder: str) -> bool:
        """Open a folder, given by its absolute path, unless a symbolic link is on the way to it."""
        if folder == self._folder and self._is_still(folder):
            return True
        self.close()
        try:
            self._descriptor = os.open(folder or "/", os.O_PATH | os.O_DIRECTORY)
        except OSError:
            return False
        self._folder = folder
        return self._is_still(folder)

    def _is_still(self, folder: str) -> bool:
        real = os.readlink(f"/proc/self/fd/{self._descriptor}")
        return real == (folder or "/") or (
            self._ignores_spelling and real.casefold() == folder.casefold()
        )

    def _is_link(self, name: str) -> bool:
        try:
            return bool(os.readlink(name, dir_fd=self._descriptor))
        except OSError:
            return False


def in_root_of(thread: int, absolute: str) -> str:
    """Return a path that leads to `absolute` through a process's own mounts."""
    return f"/proc/{thread}/root{absolute}"


def seen_by(thread: int, place: Place) -> str:
    """Return a path under /proc that leads to where a process's path leads."""
    start = "cwd" if place.folder == AT_FDCWD else f"fd/{place.folder}"
    return f"/proc/{thread}/{'root' if place.name.startswith('/') else start}/{place.name}"


def certain_error(operation: Operation, paths: list[str]) -> int:
    """Return the error that a call gets from a path that is missing or exists, or else 0.

    Such a call is not recorded, so it must fail now. If it were left to the kernel, another thread
    could make or remove the path first, and the call would succeed without a record.
    """
    kind, flags = operation.kind, operation.value or 0
    if kind not in ("open", "unlink", "rename", "mkdir", "symlink", "link"):
        return 0
    for index, (place, path) in enumerate(zip(operation.places, paths, strict=True)):
        is_destination = kind in ("mkdir", "symlink") or index == 1
        may_create = is_destination or (kind == "open" and flags & os.O_CREAT)
        must_create = kind != "rename" and may_create and (is_destination or flags & os.O_EXCL)
        if not place.name or place.name.startswith(("/proc/", "/dev/")):
            return 0
        try:
            os.lstat(path)
        except FileNotFoundError:
            if not (may_create and os.path.lexists(os.path.dirname(path.rstrip("/")))):
                return errno.ENOENT
        except OSError:
            return 0
        else:
            if must_create:
                return errno.EEXIST
    return 0


def names_below(folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield everything in a folder at any depth, each with a path that starts with a slash."""
    pending = [""]
    while pending:
        above = pending.pop()
        with suppress(OSError), os.scandir(folder + above) as entries:
            for entry in list(entries):
                yield f"{above}/{entry.name}", entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{above}/{entry.name}")


def _resolve_links(thread: int, path: str, follow: bool) -> str:
    """Resolve an absolute path name by name, as the kernel would for that process."""
    names = [name for name in reversed(path.split("/")) if name]
    resolved, links = "", 0
    while names:
        name = names.pop()
        if name in (".", ".."):
            resolved = resolved if name == "." else resolved.rpartition("/")[0]
            continue
        step = f"{resolved}/{name}"
        if step in ("/proc/self", "/proc/thread-self"):
            resolved = f"/proc/{thread}"
            continue
        # The process's own entry in /proc has another number inside a PID namespace.
        root = "" if step.startswith(f"/proc/{thread}/") else f"/proc/{thread}/root"
        try:
            target = os.readlink(root + step) if names or follow else ""
        except OSError as error:
            if error.errno != errno.EINVAL and names:
                raise
            target = ""
        if not target or (step.startswith("/proc/") and target.endswith(_DELETED)):
            resolved = step  # A file without a name is known only by its descriptor.
        elif (links := links + 1) > _LINKS_MAX:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        else:
            resolved = "" if target.startswith("/") else resolved
            names += [name for name in reversed(target.split("/")) if name]
    return resolved
