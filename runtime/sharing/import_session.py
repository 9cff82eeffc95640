"""Create a session from an export or a bare log. Everything is checked before any write."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import decode_path, encode_path, shown_path
from refold.events.log.journal import Journal
from refold.events.log.reader import as_written, without_collection
from refold.events.log.subagent_logs import subagents
from refold.events.log.verify import verify
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home
from refold.events.store.kept_blobs import KeptBlobs
from refold.runtime.history import archive
from refold.runtime.history import log as session_log
from refold.runtime.history.fork import close_open_turn, new_session
from refold.runtime.sharing.import_blobs import importing_blobs, store
from refold.runtime.sharing.mask import Masker
from refold.runtime.sharing.omit_files import FileOmitter
from refold.runtime.sharing.rewrite import (
    OverlayBlobStore,
    Rewrite,
    SessionGroup,
    VerifiedLog,
    digests_of,
)
from refold.sandbox.checkpoints.tree import is_plain
from refold.sandbox.files.transaction import FileError, split_path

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
    missing: tuple[str, ...]  # Paths whose contents a bare log came without.
    withheld: tuple[str, ...]  # Paths that the export left out.
    model: str
    address: str
    subagents: int = 0
    missing_tasks: tuple[str, ...] = ()  # Tasks whose subagent logs are missing.


def is_ours(path: Path) -> bool:
    """Return whether the file is a refold export or log."""
    if archive.is_archive(path):
        return True
    with path.open("rb") as file:
        return bool(_FIRST_LINE.match(as_written(file.read(4096))))


@without_collection()
def import_session(path: Path, home: Home, workspace: Path) -> Import:
    with ExitStack() as stack:
        transfer = stack.enter_context(importing_blobs(path, home))
        log, packed = stack.enter_context(archive.opened(path, home))
        stored = KeptBlobs(packed)  # Each is checked first, and stored later.
        folder = stack.enter_context(TemporaryDirectory())
        logs = [log, *(member.log for member in subagents(log) if member.log)]
        if sum(each.stat().st_size for each in logs) > archive.MAX_LOG_BYTES:
            raise RefoldError(f"{path} is refused: it is over {archive.MAX_LOG_BYTES >> 20:,} MB")
        group, blobs = SessionGroup(log, stored), OverlayBlobStore(stored)
        gone = _check(group, stored, transfer.sound, path, is_bare=log == path)
        rewrites = [_without(gone, blobs, source) for source in group.sources]
        contents = set[str]().union(*(rewrite.file_contents() for rewrite in rewrites))
        finish_storing = transfer.start_storing(stored, sorted(contents))
        group.copy(Path(folder), rewrites, None)
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        imported = ev.Imported(
            session="",
            workspace=encode_path(workspace),
            origin="refold",
            source_session=group.lead.state.session,
            source_sha256=sha256,
            note=_NOTE,
        )
        store(blobs, (each for each in digests_of(rewrites) if each not in contents), home.blobs)
        state = _create_sessions(group, Path(folder), home, imported, finish_storing)
        events = (event for source in group.sources for event in source.non_deltas)
        withheld = {p for event in events if isinstance(event, ev.Exported) for p in event.withheld}
    return Import(
        session=state.session,
        source_session=imported.source_session,
        events=group.lead.seq,
        missing=tuple(sorted({name for each in rewrites for name in each.omitter.paths})),
        withheld=tuple(sorted(withheld)),
        model=state.model.name,
        address=state.model.base_url,
        subagents=len(group.members),
        missing_tasks=tuple(member.label for member in group.missing),
    )


def _create_sessions(
    group: SessionGroup,
    copies: Path,
    home: Home,
    imported: ev.Imported,
    wait_for_blobs: Callable[[], None],
) -> State:
    """Create the new logs. The parent's appears last, so that it never lacks a subagent."""
    ids = {member.named: "" for member in group.missing}
    with ExitStack() as on_failure:
        with _new_session_from(copies / group.lead.path.name, home) as (lead, journal):
            wait_for_blobs()
            for member, source in group.members.items():
                with _new_session_from(copies / source.path.name, home) as (session, own):
                    was = source.state.session
                    _mark_imported(
                        own, replace(imported, session=session, source_session=was, parent=lead)
                    )
                on_failure.callback(home.log_path(session).unlink)
                ids[member.named] = session
            _mark_imported(journal, replace(imported, session=lead, subagents=ids))
        on_failure.pop_all()
    return journal.state


@contextmanager
def _new_session_from(copy: Path, home: Home) -> Iterator[tuple[str, Journal]]:
    with copy.open("rb") as lines, new_session(home, lines) as made:
        yield made


def _mark_imported(journal: Journal, imported: ev.Imported) -> None:
    journal.append(imported)
    session_log.switch_to(journal, journal.state.model, trusted=False)
    close_open_turn(journal)


def _check_paths(source: VerifiedLog, path: Path) -> None:
    gaps = {gap.path for taken in source.state.files.checkpoints for gap in taken.uncovered}
    try:
        for name in {version.path for version in source.refs.versions}:
            split_path(name)
        for name in gaps - {"."}:
            if not is_plain(decode_path(name)):
                raise FileError(name, "")
    except FileError as error:
        raise RefoldError(
            f"{path} is refused: it names the path {shown_path(name)[:200]!r}, "
            "which leaves the folder or enters .git"
        ) from error


def _check(
    group: SessionGroup,
    stored: BlobStore,
    sound: Callable[[], set[str]],
    path: Path,
    *,
    is_bare: bool,
) -> set[str]:
    """Verify the logs. Return the blobs that a bare log lacks; an export must have them all."""
    for source in group.sources:
        _check_paths(source, path)
        if source.torn and not is_bare:
            raise RefoldError(f"{path} is refused: its log ends in an incomplete line")
    read = (source.read for source in group.sources)
    faults = verify(group.lead.path, stored, already_read=read, known_sound=sound()).faults
    gone = {fault.blob for fault in faults if fault.blob}
    # A request cannot rebuild without its images.
    has_images = all(gone.isdisjoint(source.refs.attachments) for source in group.sources)
    allowed = ("blob",) if has_images else ("blob", "request")
    for fault in faults:
        if fault.kind != "missing" and not (is_bare and fault.kind in allowed):
            raise RefoldError(f"{path} is refused: {fault.message}")
    return gone


def _without(gone: set[str], blobs: OverlayBlobStore, source: VerifiedLog) -> Rewrite:
    """Return a rewrite that marks the files with missing blobs as not covered."""
    omitter = FileOmitter(source.refs, blobs, Secrets(), gone)
    return Rewrite(source, blobs, Masker(blobs, Secrets()), omitter)
