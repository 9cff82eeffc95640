"""Shows each of the user's caches through an overlay, whose upper layer receives all writes.

A layer can be mounted only once at a time. So the overlays live in one mount namespace, which every
sandbox of the project enters, also those of other sessions. It ends when the last one has closed.
"""

import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from refold.events.store.blobs import digest_of
from refold.events.store.lock import FileLock, open_locked
from refold.sandbox.files.remove import remove
from refold.sandbox.kernel import call, enter_namespace

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_REMOUNT, _RECURSIVE, _FOLLOW_HOST = 0x20, 0x4000, 0x80000
# Without "volatile", unmounting would wait until the whole disk has been flushed.
_OPTIONS = "lowerdir={},upperdir={},workdir={},userxattr,volatile"


class _Holder(msgspec.Struct):
    """How to find the namespace that a running session has open."""

    path: str
    inode: int
    mounted: list[str]


class Layers:
    """`mounts` says where each cache's overlay is. It lacks those that could not be mounted."""

    def __init__(self, folder: Path, places: Iterable[Path]) -> None:
        self._folder = folder
        self._namespace = self._lock = -1
        self.mounts: dict[Path, Path] = {}
        names = {place: digest_of(bytes(place))[:16] for place in places}
        with suppress(OSError, subprocess.SubprocessError, msgspec.DecodeError):
            with FileLock(folder / "lock"):
                holder = next(self._holders(), None)
                mounted = self._join(holder) if holder else self._create(names)
                self._announce(mounted)
            self.mounts = {p: folder / "mounts" / n for p, n in names.items() if n in mounted}

    def enter(self) -> None:
        """Enter the namespace. This runs in a child, between fork and exec."""
        enter_namespace(self._namespace)

    def refresh(self) -> None:
        """Make the overlays forget the names that they have looked up in the user's caches."""

        def remount() -> None:
            self.enter()
            for mount in self.mounts.values():
                call("mount", None, bytes(mount), None, _REMOUNT, None)

        if self.mounts:
            with suppress(OSError, subprocess.SubprocessError), _child(remount):
                pass

    def close(self) -> None:
        for descriptor in (self._namespace, self._lock):
            if descriptor >= 0:
                os.close(descriptor)
        self._namespace = self._lock = -1

    def _holders(self) -> Iterator[_Holder]:
        for file in self._folder.glob("holder-*"):
            try:
                os.close(open_locked(file, wait=False))
                file.unlink()
            except BlockingIOError:
                yield msgspec.json.decode(file.read_bytes(), type=_Holder)

    def _announce(self, mounted: list[str]) -> None:
        path = f"/proc/{os.getpid()}/fd/{self._namespace}"
        self._lock = open_locked(self._folder / f"holder-{os.urandom(8).hex()}")
        holder = _Holder(path, os.fstat(self._namespace).st_ino, mounted)
        os.write(self._lock, msgspec.json.encode(holder))

    def _join(self, holder: _Holder) -> list[str]:
        if os.stat(holder.path).st_ino != holder.inode:
            raise ProcessLookupError  # It runs in another container, with other process ids.
        self._namespace = os.open(holder.path, os.O_RDONLY)
        return holder.mounted

    def _create(self, names: dict[Path, str]) -> list[str]:
        remove(self._folder / "work")  # A volatile overlay leaves a mark that stops the next one.
        for name in names.values():
            for kind in ("upper", "work", "mounts"):
                (self._folder / kind / name).mkdir(parents=True, exist_ok=True)
        with _child(partial(self._mount, names)) as process:
            self._namespace = os.open(f"{process}/ns/mnt", os.O_RDONLY)
            mounts = self._folder / "mounts"
            return [
                name
                for name in names.values()
                if os.stat(f"{process}/root{mounts}/{name}").st_dev != mounts.stat().st_dev
            ]

    def _mount(self, names: dict[Path, str]) -> None:
        """Create the namespace. This runs in a child, between fork and exec."""
        user, group = os.geteuid(), os.getegid()
        call("unshare", _NEW_MOUNTS | (_NEW_USERS if user else 0))
        if user:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        call("mount", None, b"/", None, _RECURSIVE | _FOLLOW_HOST, None)
        for place, name in names.items():
            upper, work, target = (self._folder / k / name for k in ("upper", "work", "mounts"))
            with suppress(OSError):  # Not every file system can be a layer.
                # A descriptor's name has none of the commas and colons that separate options.
                layers = (f"/proc/self/fd/{os.open(p, os.O_PATH)}" for p in (place, upper, work))
                options = _OPTIONS.format(*layers).encode()
                call("mount", b"overlay", bytes(target), b"overlay", 0, options)


@contextmanager
def _child(prepare: Callable[[], None]) -> Iterator[str]:
    """Run a function in a new process, and yield its folder in /proc while it is still there."""
    arguments = ["/bin/sh", "-c", "read _"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, env={}, preexec_fn=prepare) as process:
        yield f"/proc/{process.pid}"
