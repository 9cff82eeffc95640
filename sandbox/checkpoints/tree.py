"""Holds a workspace's files as of the last scan.

Paths here are spelled as the OS spells them, and the workspace itself is "".
"""

import os
import stat
from collections.abc import Callable, Iterator

import msgspec
from msgspec import Struct

from refold.events.files import (
    CHANGED_EARLY,
    FileState,
    Reason,
    Uncovered,
    decode_path,
    encode_path,
)
from refold.events.store.manifest import Inventory, Row, write_listing, write_top


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def logged(path: str) -> str:
    return (path if path.isascii() else encode_path(path)) or "."


class FileEntry(Struct, frozen=True, array_like=True, gc=False):
    """The state of one path. Every file in the workspace has one, so it is kept small."""

    mode: int = 0  # This includes the file type bits. It is 0 if not even the mode is covered.
    content: bytes = b""  # A file's hash, or a link's target.
    size: int = 0
    stamp: int = 0  # It is 0 if only reading can show whether the file has changed.
    reason: Reason | None = None  # Why it is not covered.
    inode: int = 0  # Set for a covered file or link.

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def state(self) -> FileState | None:
        if stat.S_ISLNK(self.mode):
            return FileState(link=encode_path(os.fsdecode(self.content)))
        return FileState(self.content.hex() or None, stat.S_IMODE(self.mode)) if self.mode else None


ABSENT = FileEntry()
NOT_FOUND = FileEntry(reason=CHANGED_EARLY)  # It was not read yet, and then it was not there.
FOLDER = FileEntry(stat.S_IFDIR | 0o755)


class Folder(Struct):
    """A folder's entries. A name without one is absent if the folder is covered, else unknown."""

    entries: dict[str, FileEntry] = {}
    inode: tuple[int, int] | None = None  # The device and inode, or None until it is seen on disk.

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the entries with msgpack, which is several times as fast."""
        packed = msgspec.msgpack.encode(list(self.entries.values()))
        return _unpickled_folder, (list(self.entries), packed, self.inode)


def _unpickled_folder(names: list[str], packed: bytes, inode: tuple[int, int] | None) -> Folder:
    return Folder(dict(zip(names, _decode_entries(packed), strict=True)), inode)


_decode_entries = msgspec.msgpack.Decoder(list[FileEntry]).decode


class FileTree:
    def __init__(self) -> None:
        self.top = FOLDER
        self.folders = {"": Folder()}
        # For each folder, the names to cover even if they are ignored.
        self.pins: dict[str, set[str]] = {}
        self.count = 0
        self.size = 0

    @classmethod
    def from_inventory(cls, inventory: Inventory) -> "FileTree":
        tree = cls()
        for path, state in inventory.files.items():
            above, _, name = path.rpartition("/")
            folder, entry = tree.folders.get(above), _entry(state)
            # Nearly every path is a file with an ordinary name, in a folder that is known already.
            is_ordinary = path.isascii() and "\0" not in path and name not in ("", ".", "..")
            is_file = entry.content and path not in tree.folders
            if folder and is_ordinary and is_file and path[0] != "/":
                tree.count += name not in folder.entries
                folder.entries[name] = entry
            else:
                tree._restore(path, entry)
        for path, reason in inventory.uncovered.items():
            if path == ".":
                tree.top = FileEntry(FOLDER.mode, reason=reason)
            else:
                known = tree.get(decode_path(path))
                tree._restore(path, FileEntry(known.mode if known else 0, reason=reason))
        for above in inventory.uncovered:
            for path in inventory.absent.get(above, set()).difference(inventory.uncovered):
                tree._restore(path, ABSENT)
        for path, folder in tree.folders.items():
            if (own := tree.get(path)) and own.reason:
                for name in [name for name, inside in folder.entries.items() if not inside.reason]:
                    tree.pin(join(path, name))
        return tree

    def get(self, path: str) -> FileEntry | None:
        if not path:
            return self.top
        above, _, name = path.rpartition("/")
        folder = self.folders.get(above)
        return folder.entries.get(name) if folder else None

    def set(self, path: str, entry: FileEntry | None) -> None:
        if not path:
            self.top = entry or FOLDER
            return
        above, _, name = path.rpartition("/")
        entries = self.folders[above].entries
        if old := entries.pop(name, None):
            self.count -= 1
            self.size -= old.size
        if entry:
            entries[name] = entry
            self.count += 1
            self.size += entry.size

    def set_absent(self, path: str) -> None:
        above = self.get(path.rpartition("/")[0])
        self.set(path, ABSENT if above and above.reason else None)

    def graft(self, source: "FileTree", path: str) -> list[str]:
        """Copy what `source` has at a path that is not a known folder. Return the copied folders.

        If it has nothing, the path has gone since this tree found it.
        """
        copied = [path] if path in source.folders else []
        for folder in copied:
            entries, inode = source.folders[folder].entries, source.folders[folder].inode
            self.folders[folder] = Folder(entries.copy(), inode)
            self.count += len(entries)
            for name, entry in entries.items():
                self.size += entry.size
                if not entry.content and join(folder, name) in source.folders:
                    copied.append(join(folder, name))
        found = source.get(path)
        self.set(path, found if found and found != ABSENT else NOT_FOUND)
        return copied

    def pin(self, path: str) -> None:
        while path:
            path, _, name = path.rpartition("/")
            self.pins.setdefault(path, set()).add(name)

    def is_pinned(self, path: str) -> bool:
        above, _, name = path.rpartition("/")
        return name in self.pins.get(above, ())

    def entries(self) -> Iterator[FileEntry]:
        for folder in self.folders.values():
            yield from folder.entries.values()

    def uncovered_paths(self) -> Iterator[tuple[str, Reason]]:
        if self.top.reason:
            yield "", self.top.reason
        for path, folder in self.folders.items():
            for name, entry in folder.entries.items():
                if entry.reason:
                    yield join(path, name), entry.reason

    def uncovered(self) -> tuple[Uncovered, ...]:
        return tuple(
            Uncovered(logged(path), reason) for path, reason in sorted(self.uncovered_paths())
        )

    def store_manifest(self, put: Callable[[bytes], str], listings: dict[str, str]) -> str:
        """Store the tree as a manifest, and return its hash. See `store_listings`."""
        self.store_listings(put, listings)
        return write_top(listings[""], self.uncovered(), put)

    def store_listings(self, put: Callable[[bytes], str], listings: dict[str, str]) -> None:
        """Store each folder's listing that `listings` lacks, and add its hash there.

        An uncovered folder is listed for the covered paths in it. An empty listing is noted as "".
        """
        for path in sorted(self.folders.keys() - listings.keys(), reverse=True):
            rows = []
            for name, entry in self.folders[path].entries.items():
                if stat.S_ISREG(entry.mode) and not entry.reason:
                    rows.append(Row(logged(name), entry.mode & 0o7777, entry.content.hex()))
                elif state := entry.state:
                    below = listings.get(join(path, name)) or None
                    if below or not entry.reason:
                        rows.append(Row(logged(name), state.mode, None, state.link, below))
            listings[path] = write_listing(rows, put) if rows or not path else ""

    def _restore(self, logged_path: str, entry: FileEntry) -> None:
        path = decode_path(logged_path)
        if not is_plain(path):
            return  # The log may be someone else's.
        folder = ""
        for name in path.split("/")[:-1]:
            folder = join(folder, name)
            if folder not in self.folders:
                known = self.get(folder)
                # The log names only some of this folder's contents, so the rest is unknown.
                self.set(
                    folder, FileEntry(FOLDER.mode, reason=(known and known.reason) or "ignored")
                )
                self.folders[folder] = Folder()
        if entry.is_folder:
            self.folders.setdefault(path, Folder())
        elif path in self.folders:
            entry = FileEntry(FOLDER.mode, reason=entry.reason)
        self.set(path, entry)


def is_plain(path: str) -> bool:
    """Return whether a path stays inside the workspace and is valid for the OS."""
    try:
        return {b"", b".", b".."}.isdisjoint(os.fsencode(path).split(b"/")) and "\0" not in path
    except UnicodeEncodeError:
        return False


def _entry(state: FileState) -> FileEntry:
    mode = (state.mode or 0) & 0o7777
    try:
        if state.link is not None:
            return FileEntry(stat.S_IFLNK, os.fsencode(decode_path(state.link)))
        if state.blob is not None:
            return FileEntry(stat.S_IFREG | mode, bytes.fromhex(state.blob))
    except ValueError:
        return FileEntry(reason="unreadable")
    return FileEntry(stat.S_IFDIR | mode)
