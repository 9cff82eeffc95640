"""A new session out of an export or a bare log. All is checked before anything is written."""

import hashlib
import re
from pathlib import Path
from tempfile import TemporaryFile

from msgspec import Struct

from refold.events import types as ev
from refold.events.blobs import BlobStore
from refold.events.errors import RefoldError
from refold.events.files import decode_path, encode_path, shown_path
from refold.events.home import Home
from refold.events.reader import as_written
from refold.events.verify import verify
from refold.runtime import opening
from refold.runtime.fork import close_open_turn, new_session
from refold.runtime.transfer import archive
from refold.runtime.transfer.masking import Masker
from refold.runtime.transfer.rewriting import Draft, Rewrite, Source
from refold.runtime.transfer.withholding import Withholder
from refold.sandbox.checkpoints.tree import is_plain
from refold.sandbox.files import FileError, split_path

_FIRST_LINE = re.compile(rb'\{\s*"type":\s*"session_started"')
_NOTE = (
    "This conversation was imported from elsewhere. The files here may not be as it left them: "
    "read them again before you rely on them. Masks such as [masked ***] stand for text that was "
    "removed: never write one to a file."
)


class Import(Struct, frozen=True):
    session: str
    source_session: str
    events: int
    missing: tuple[str, ...]  # Paths that are not covered, since a bare log came without them.
    withheld: tuple[str, ...]  # Paths that the export left out.
    model: str
    address: str


def is_ours(path: Path) -> bool:
    if archive.is_archive(path):
        return True
    with path.open("rb") as file:
        return bool(_FIRST_LINE.match(as_written(file.read(4096))))


def import_session(path: Path, home: Home, workspace: Path) -> Import:
    with archive.opened(path, home) as (log, stored), TemporaryFile() as copy:
        if log.stat().st_size > archive.MAX_LOG_BYTES:
            raise RefoldError(f"{path} is refused: it is over {archive.MAX_LOG_BYTES >> 20:,} MB")
        source = Source(log, stored)
        _check_paths(source, path)
        rewrite = _checked(source, stored, path, is_bare=log == path)
        copy.writelines(rewrite.lines(None))
        copy.seek(0)
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        with new_session(home, copy) as (session, journal):
            with home.blobs.batch() as put:
                for digest in rewrite.needs.digests():
                    put(rewrite.blobs[digest])
            journal.append(
                ev.Imported(
                    session=session,
                    workspace=encode_path(workspace),
                    origin="refold",
                    source_session=source.state.session,
                    source_sha256=sha256,
                    note=_NOTE,
                )
            )
            opening.switch_to(journal, journal.state.model, trusted=False)
            close_open_turn(journal)
            model = journal.state.model
        exports = (event for event in source.events() if isinstance(event, ev.Exported))
        withheld = tuple(sorted({name for event in exports for name in event.withheld}))
    missing = rewrite.withholder.paths
    return Import(
        session, source.state.session, source.seq, missing, withheld, model.name, model.base_url
    )


def _check_paths(source: Source, path: Path) -> None:
    gaps = {gap.path for taken in source.state.files.checkpoints for gap in taken.uncovered}
    try:
        for name in {version.path for version in source.needs.versions}:
            split_path(name)
        for name in gaps - {"."}:
            if not is_plain(decode_path(name)):
                raise FileError(name, "")

    except FileError as error:
        raise RefoldError(
            f"{path} is refused: it names the path {shown_path(name)[:200]!r}, "
            "which leaves the folder or enters .git"
        ) from error


def _checked(source: Source, stored: BlobStore, path: Path, *, is_bare: bool) -> Rewrite:
    """An export must be whole. A bare log comes without blobs: its files become not covered."""
    faults = verify(source.path, stored).faults
    gone = {fault.blob for fault in faults if fault.blob}
    # A request cannot rebuild without its images.
    excused = ("blob",) if gone.isdisjoint(source.needs.attachments) else ("blob", "request")
    for fault in faults:
        if not (is_bare and fault.kind in excused):
            raise RefoldError(f"{path} is refused: {fault.message}")
    if source.torn and not is_bare:
        raise RefoldError(f"{path} is refused: its log ends in half a line")
    blobs = Draft(stored)
    withholder = Withholder(source.needs, blobs, lambda text: [], gone)
    return Rewrite(source, blobs, Masker(blobs, lambda text: []), withholder)
