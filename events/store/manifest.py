"""Write and read manifests. A manifest lists all of a workspace's files at one moment.

Each folder is one JSON blob, called a listing, which names its subfolders' listings by hash. So two
manifests share every folder that did not change between them.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from operator import attrgetter
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from refold.events.errors import BlobError
from refold.events.files import Covered, FileChange, FileRecord, FileState, Reason, Uncovered
from refold.events.store.blobs import BlobStore

# A manifest from someone else could name one listing so often that it expands to any size.
_PATHS_MAX = 1_000_000
_PATH_CHARACTERS_MAX = 200_000_000

_T = TypeVar("_T")


class Row(Struct, array_like=True, omit_defaults=True, gc=False):
    """One entry of a folder's listing."""

    name: str
    mode: int | None
    blob: str | None = None
    link: str | None = None
    listing: str | None = None


class _Manifest(Struct):
    format: Literal[1]
    listing: str
    uncovered: list[Uncovered]


class Inventory(Struct):
    """What the log records about a workspace's files at one point."""

    files: dict[str, FileState]
    uncovered: dict[str, Reason]
    # For each uncovered folder, the paths that are known not to be in it.
    absent: dict[str, set[str]]

    def after(self, records: Iterable[FileRecord]) -> "Inventory":
        """Return a copy with these records applied."""
        absent = {folder: set(paths) for folder, paths in self.absent.items()}
        copy = Inventory(dict(self.files), dict(self.uncovered), absent)
        for record in records:
            copy.apply(record)
        return copy

    def apply(self, record: FileRecord) -> None:
        path = record.path
        match record:
            case Uncovered(reason=reason):
                if path not in self.uncovered:
                    self.absent[path] = set()  # It may be a new folder under an old name.
                self.uncovered[path] = reason
                self._absent_beside(path).discard(path)
                if (state := self.files.get(path)) and not state.is_folder:
                    del self.files[path]
            case Covered(state=state):
                self.uncovered.pop(path, None)
                self._set(path, state)
            case FileChange(after=state):
                # Creating or removing a folder says nothing about its other contents.
                if state and not state.is_folder:
                    self.uncovered.pop(path, None)
                self._set(path, state)

    def _set(self, path: str, state: FileState | None) -> None:
        if state:
            self.files[path] = state
            self._absent_beside(path).discard(path)
        else:
            self.files.pop(path, None)
            self._absent_beside(path).add(path)

    def _absent_beside(self, path: str) -> set[str]:
        folder = path.rpartition("/")[0] or "."
        return self.absent.setdefault(folder, set()) if folder in self.uncovered else set()


def write_manifest(
    folders: Iterable[tuple[str, Mapping[str, FileState]]],
    uncovered: Iterable[Uncovered],
    put: Callable[[bytes], str],
) -> str:
    """Store a manifest and return its hash. Subfolders come first, and the top folder is ""."""
    listings: dict[str, str] = {}
    for folder, states in folders:
        prefix = folder and f"{folder}/"
        rows = [
            Row(name, state.mode, state.blob, state.link, listings.pop(prefix + name, None))
            for name, state in states.items()
        ]
        listings[folder] = write_listing(rows, put)
    return write_top(listings[""], uncovered, put)


def write_listing(rows: Iterable[Row], put: Callable[[bytes], str]) -> str:
    return put(msgspec.json.encode(sorted(rows, key=attrgetter("name"))))


def write_top(listing: str, uncovered: Iterable[Uncovered], put: Callable[[bytes], str]) -> str:
    """Store the manifest whose top folder has this listing, and return its hash."""
    return put(msgspec.json.encode(_Manifest(1, listing, list(uncovered))))


def read_manifest(
    manifest: str, blobs: BlobStore, listings: set[str] | None = None
) -> dict[str, FileState]:
    """Return a manifest's files. The hashes of its listings are added to `listings`."""
    files: dict[str, FileState] = {}
    deeper, paths, characters = [("", _decode(manifest, _Manifest, blobs).listing)], 0, 0
    while deeper:
        level, deeper = deeper, []
        contents = blobs.read_all(listing for _, listing in level)
        for (prefix, listing), (_, content) in zip(level, contents, strict=True):
            for row in _parsed(listing, content, list[Row]):
                path = prefix + row.name
                paths, characters = paths + 1, characters + len(path)
                if paths > _PATHS_MAX or characters > _PATH_CHARACTERS_MAX:
                    raise BlobError("the manifest lists more paths than any checkpoint can hold")
                if row.listing:
                    deeper.append((f"{path}/", row.listing))
                files[path] = FileState(row.blob, row.mode, row.link)
        if listings is not None:
            listings.update(listing for _, listing in level)
    return files


def read_uncovered(manifest: str, blobs: BlobStore) -> dict[str, Reason]:
    return {gap.path: gap.reason for gap in _decode(manifest, _Manifest, blobs).uncovered}


def read_inventory(manifest: str, records: Iterable[FileRecord], blobs: BlobStore) -> Inventory:
    """Return a manifest's files after applying the records that were logged after it."""
    files, uncovered = read_manifest(manifest, blobs), read_uncovered(manifest, blobs)
    return Inventory(files, uncovered, {}).after(records)


def manifest_blobs(manifest: str, blobs: BlobStore) -> set[str]:
    """Return every blob that a manifest needs, including itself."""
    manifests = Manifests(blobs)
    manifests.add(manifest)
    return manifests.named


class Manifests:
    """Collects the blobs of many manifests, and reads each shared listing only once."""

    def __init__(self, blobs: BlobStore, sought: Set[str] = frozenset()) -> None:
        self._blobs, self._sought = blobs, sought
        # For each listing, the wanted blobs that are in it or below it.
        self._found: dict[str, set[str]] = {}
        self.named: set[str] = set()

    def add(self, manifest: str) -> set[str]:
        """Add a manifest, and return the sought blobs that it needs."""
        top = _decode(manifest, _Manifest, self._blobs).listing
        pending, read = [top], dict[str, list[Row]]()
        while pending:
            if (listing := pending.pop()) in self._found:
                continue
            if listing not in read:
                read[listing] = _decode(listing, list[Row], self._blobs)
                pending += listing, *(row.listing for row in read[listing] if row.listing)
                continue
            rows = read.pop(listing)  # All its subfolders are done.
            own = {listing, *(row.blob for row in rows if row.blob)}
            below = (self._found[row.listing] for row in rows if row.listing)
            self._found[listing] = (own & self._sought).union(*below)
            self.named |= own
        self.named.add(manifest)
        return self._found[top] | ({manifest} & self._sought)


def _decode(digest: str, kind: type[_T], blobs: BlobStore) -> _T:
    return _parsed(digest, blobs[digest], kind)


def _parsed(digest: str, content: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BlobError(f"blob {digest} is not a manifest that this refold reads") from error
