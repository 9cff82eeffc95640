"""Read and write export files: a zip of a session's log, its subagents' logs and their blobs.

Names in the zip are never used as paths, except for subagent ids that have been validated.
"""

import io
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

import msgspec

from refold.events.errors import RefoldError
from refold.events.log.reader import DamagedLog
from refold.events.log.subagent_logs import SESSION_ID, subagents
from refold.events.store.atomic_write import atomic_write
from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home, signature_of
from refold.runtime.history.zip_members import MAX_RATIO, ZipWriter, unpack

FORMAT = 3  # An export has the lowest format that holds it: 2 adds subagents, and 3 a signature.
MAX_SUBAGENTS = 10_000
MAX_BLOBS = 500_000
MAX_BLOB_BYTES = 128 * 2**20
MAX_LOG_BYTES = 2**30  # For all logs together.
MAX_TOTAL_BYTES = 4 * 2**30
MAX_LISTING_BYTES = 80 * 2**20  # For the zip's central directory.

_LABEL, _LOG = "refold-export.json", "session.jsonl"
_SIGNATURE = f"{_LOG}.sig"
_BLOB = re.compile("blobs/[0-9a-f]{64}")
_SUBAGENT = re.compile(rf"subagents/({SESSION_ID.pattern}\.jsonl)")
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
    *(RuntimeError, ValueError, OverflowError),
)


class _Label(msgspec.Struct):
    format: int


class _ZipSource(io.BufferedReader):
    """Limits the size of the central directory, which zipfile loads in one read."""

    is_listed = False

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.is_listed and (size or 0) > MAX_LISTING_BYTES:
            most = MAX_LISTING_BYTES >> 20
            raise RefoldError(f"{self.name} is refused: its list of contents is over {most} MB")
        return super().read(size)


def is_archive(path: Path) -> bool:
    """Return whether the file is a zip."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PK\3\4"
    except OSError as error:
        raise RefoldError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def opened(path: Path, home: Home) -> Iterator[tuple[Path, BlobStore]]:
    """Yield the log's path and the blobs of a log or an export. Only temporary files are made."""
    if not is_archive(path):
        beside = path.parent.parent / "blobs"
        in_other_home = path.parent.name == "sessions" and beside.is_dir() and not home.keeps(path)
        yield path, BlobStore(beside) if in_other_home else home.blobs
        return
    with (
        TemporaryDirectory(prefix="refold-") as folder,
        opened_blobs(path, Path(folder, "blobs")) as blobs,
    ):
        archive = blobs.archive
        with _reading(path):
            logs = {log[0]: log[1] for log in map(_SUBAGENT.fullmatch, archive.namelist()) if log}
            own = f"{path.stem}.jsonl"
            log = Path(folder, _LOG if own in logs.values() else own)
            if _SIGNATURE in archive.namelist():
                logs[_SIGNATURE] = signature_of(log).name
            for member, name in (logs | {_LOG: log.name}).items():
                with archive.open(member) as packed, Path(folder, name).open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
        try:
            yield log, blobs
        except DamagedLog as damage:
            raise RefoldError(
                f"the log in {path} is damaged at line {damage.line}: {damage.fault}. "
                "Export the session again"
            ) from damage


@contextmanager
def opened_blobs(path: Path, new_blobs: Path = Path(os.devnull)) -> Iterator["ArchivedBlobs"]:
    """Yield the blobs of an export, once its list of contents has been checked."""
    with _ZipSource(io.FileIO(path)) as file:
        with _reading(path):
            archive = zipfile.ZipFile(file)
            file.is_listed = True
            _check(archive, file, path)
        yield ArchivedBlobs(new_blobs, archive, file, path)


class Packed(NamedTuple):
    """The blobs that have been written to the start of an export."""

    listing: Sequence[bytes] = ()
    sizes: Sequence[tuple[str, int]] = ()


def pack_ahead(descriptor: int, folder: Path, digests: list[str]) -> Packed:
    """Write blobs of the store in `folder` to an empty file, for `write` to go on from."""
    with open(descriptor, "wb", buffering=2**20) as file:
        archive = ZipWriter(file)
        sizes = _add_blobs(archive, BlobStore(folder).read_all(digests))
    return Packed(archive.listing, sizes)


def write(
    file: IO[bytes],
    log: Path,
    blobs: Iterable[tuple[str, bytes]],
    signature: bytes = b"",
    packed: Packed = Packed(),  # noqa: B008 (frozen)
) -> None:
    """Write an export of `log`, its subagents' logs and `blobs`, after what is `packed` already."""
    subagent_logs = [member.log for member in subagents(log) if member.log]
    logs = {_LOG: log} | {f"subagents/{each.name}": each for each in subagent_logs}
    sizes = [(_LABEL, 0), *((name, each.stat().st_size) for name, each in logs.items())]
    _check_importable(sizes)  # Before the logs are read into memory.
    archive = ZipWriter(file, packed.listing)
    _add_label(archive, 2 if subagent_logs else 1, signature)
    for name, each in logs.items():
        archive.add(name, each.read_bytes())
    _check_importable([*sizes, *packed.sizes, *_add_blobs(archive, blobs)])
    archive.finish()


def _add_blobs(archive: ZipWriter, blobs: Iterable[tuple[str, bytes]]) -> list[tuple[str, int]]:
    sizes = []
    for digest, content in blobs:
        sizes.append((name := f"blobs/{digest}", len(content)))
        if len(content) > MAX_BLOB_BYTES:
            _check_importable(sizes)
        archive.add(name, content)
    return sizes


def _check_importable(sizes: list[tuple[str, int]]) -> None:
    if excess := _exceeded_limit(sizes):
        raise RefoldError(f"the export could not be imported: {excess}. Try --touched-only")


def add_signature(path: Path, signature: bytes) -> None:
    """Rewrite an export that `opened` has accepted, with this signature in place of any other."""
    with path.open("rb") as source, atomic_write(path) as file:
        os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
        _add_label(new := ZipWriter(file), FORMAT, signature)
        with _reading(path):
            members = zipfile.ZipFile(source).infolist()
        for member in members:
            if member.filename not in (_LABEL, _SIGNATURE):
                with _reading(path):
                    content = unpack(source.fileno(), member)
                new.add(member.filename, content)
        new.finish()


def _add_label(archive: ZipWriter, unsigned_format: int, signature: bytes) -> None:
    archive.add(_LABEL, msgspec.json.encode(_Label(FORMAT if signature else unsigned_format)))
    if signature:
        archive.add(_SIGNATURE, signature)


class ArchivedBlobs(BlobStore):
    """Unpacks each blob on demand. New blobs go to a temporary folder."""

    def __init__(
        self, folder: Path, archive: zipfile.ZipFile, file: IO[bytes], place: Path
    ) -> None:
        super().__init__(folder)
        self.archive, self._file, self.place = archive, file, place

    def digests(self) -> list[str]:
        return [name[-64:] for name in self.archive.namelist() if _BLOB.fullmatch(name)]

    def _copies(self, digest: str) -> Iterator[bytes]:
        try:
            yield unpack(self._file.fileno(), self.archive.getinfo(f"blobs/{digest}"))
        except KeyError:
            yield from super()._copies(digest)
        except _UNREADABLE:
            yield b"unreadable"  # This has the wrong hash, so it is reported as damaged.


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise RefoldError(f"{path} is cut short or damaged: {error}") from error


def _check(archive: zipfile.ZipFile, file: IO[bytes], path: Path) -> None:
    members, names = archive.infolist(), set(archive.namelist())
    if _LABEL not in names:
        raise RefoldError(f"{path} is a zip file, but not a session that refold exported")
    methods = {member.compress_type for member in members}
    if excess := _exceeded_limit([(member.filename, member.file_size) for member in members]):
        raise RefoldError(f"{path} is refused: {excess}")
    if sum(member.file_size for member in members) > MAX_RATIO * path.stat().st_size + 2**20:
        raise RefoldError(f"{path} is refused: it unpacks to over {MAX_RATIO} times its size")
    if not methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise RefoldError(f"{path} is refused: it is compressed with something other than deflate")
    label = msgspec.json.decode(unpack(file.fileno(), archive.getinfo(_LABEL)), type=_Label)
    if label.format > FORMAT:
        raise RefoldError(f"{path} is in the newer export format {label.format}. Upgrade refold")
    for name in sorted(names - {_LABEL, _LOG, _SIGNATURE, "blobs/", "subagents/"}):
        if not (_BLOB.fullmatch(name) or _SUBAGENT.fullmatch(name)):
            raise RefoldError(f"{path} is refused: {name[:100]!r} does not belong in an export")
    if _LOG not in names or len(names) != len(members):
        raise RefoldError(f"{path} is refused: it must hold one {_LOG}, and no duplicate names")


def _exceeded_limit(sizes: list[tuple[str, int]]) -> str | None:
    """Describe the limit that members of these names and sizes exceed, or return None."""
    logs = [size for name, size in sizes if name == _LOG or _SUBAGENT.fullmatch(name)]
    if len(logs) > MAX_SUBAGENTS + 1:
        return f"it holds over {MAX_SUBAGENTS:,} subagents"
    if sum(name != _SIGNATURE for name, _ in sizes) - len(logs) > MAX_BLOBS + 1:
        return f"it holds over {MAX_BLOBS:,} blobs"
    if sum(size for _, size in sizes) > MAX_TOTAL_BYTES:
        return f"it unpacks to over {MAX_TOTAL_BYTES >> 30} GB"
    for name, size in sizes:
        most = MAX_LOG_BYTES if name.endswith(".jsonl") else MAX_BLOB_BYTES
        if size > most:
            return f"{name[:100]!r} unpacks to over {most >> 20:,} MB"
    if sum(logs) > MAX_LOG_BYTES:
        return f"its logs unpack to over {MAX_LOG_BYTES >> 20:,} MB"
    return None
