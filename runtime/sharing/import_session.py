"""A new session out of an export or a bare log. All is checked before anything is written."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import decode_path, encode_path, shown_path
from refold.events.log.journal import Journal
from refold.events.log.reader import as_written
from refold.events.log.subagent_logs import subagents
from refold.events.log.verify import verify
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home
from refold.runtime.history import archive
from refold.runtime.history import log as session_log
from refold.runtime.history.fork import close_open_turn, new_session
from refold.runtime.sharing.mask import Masker
from refold.runtime.sharing.omit_files import Withholder
from refold.runtime.sharing.rewrite import OverlayBlobStore, Rewrite, VerifiedLog
from refold.runtime.sharing.session_group import SessionGroup, digests_of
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
    missing: tuple[str, ...]  # Paths that are not covered, since a bare log came without them.
    withheld: tuple[str, ...]  # Paths that the export left out.
    model: str
    address: str
    subagents: int = 0
    missing_tasks: tuple[str, ...] = ()  # Their subagents' logs did not come.


def is_ours(path: Path) -> bool:
    if archive.is_archive(path):
        return True
    with path.open("rb") as file:
        return bool(_FIRST_LINE.match(as_written(file.read(4096))))


def import_session(path: Path, home: Home, workspace: Path) -> Import:
    with archive.opened(path, home) as (log, stored), TemporaryDirectory() as folder:
        logs = [log, *(member.log for member in subagents(log) if member.log)]
        if sum(each.stat().st_size for each in logs) > archive.MAX_LOG_BYTES:
            raise RefoldError(f"{path} is refused: it is over {archive.MAX_LOG_BYTES >> 20:,} MB")
        team, blobs = SessionGroup(log, stored), OverlayBlobStore(stored)
        gone = _check(team, stored, path, is_bare=log == path)
        rewrites = team.copy(Path(folder), partial(_without, gone, blobs), None)
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        arrival = ev.Imported(
            session="",
            workspace=encode_path(workspace),
            origin="refold",
            source_session=team.lead.state.session,
            source_sha256=sha256,
            note=_NOTE,
        )
        with home.blobs.batch() as put:
            for _, content in blobs.read_all(digests_of(rewrites)):
                put(content)
        state = _admit(team, Path(folder), home, arrival)
        events = (event for source in team.sources for event in source.events())
        withheld = {p for event in events if isinstance(event, ev.Exported) for p in event.withheld}
    return Import(
        session=state.session,
        source_session=arrival.source_session,
        events=team.lead.seq,
        missing=tuple(sorted({name for each in rewrites for name in each.withholder.paths})),
        withheld=tuple(sorted(withheld)),
        model=state.model.name,
        address=state.model.base_url,
        subagents=len(team.members),
        missing_tasks=tuple(member.label for member in team.missing),
    )


def _admit(team: SessionGroup, copies: Path, home: Home, arrival: ev.Imported) -> State:
    """The lead's log appears last, so that it never lacks a subagent."""
    ids = {member.named: "" for member in team.missing}
    with ExitStack() as unless_whole:
        with _begun(copies / team.lead.path.name, home) as (lead, journal):
            for member, source in team.members.items():
                with _begun(copies / source.path.name, home) as (session, own):
                    was = source.state.session
                    _arrive(own, replace(arrival, session=session, source_session=was, parent=lead))
                unless_whole.callback(home.log_path(session).unlink)
                ids[member.named] = session
            _arrive(journal, replace(arrival, session=lead, subagents=ids))
        unless_whole.pop_all()
    return journal.state


@contextmanager
def _begun(copy: Path, home: Home) -> Iterator[tuple[str, Journal]]:
    with copy.open("rb") as lines, new_session(home, lines) as made:
        yield made


def _arrive(journal: Journal, arrival: ev.Imported) -> None:
    journal.append(arrival)
    session_log.switch_to(journal, journal.state.model, trusted=False)
    close_open_turn(journal)


def _check_paths(source: VerifiedLog, path: Path) -> None:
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


def _check(team: SessionGroup, stored: BlobStore, path: Path, *, is_bare: bool) -> set[str]:
    """An export must be whole. A bare log comes without blobs: this returns those that it lacks."""
    for source in team.sources:
        _check_paths(source, path)
        if source.torn and not is_bare:
            raise RefoldError(f"{path} is refused: its log ends in half a line")
    faults = verify(team.lead.path, stored).faults
    gone = {fault.blob for fault in faults if fault.blob}
    # A request cannot rebuild without its images.
    has_images = all(gone.isdisjoint(source.needs.attachments) for source in team.sources)
    excused = ("blob",) if has_images else ("blob", "request")
    for fault in faults:
        if fault.kind != "missing" and not (is_bare and fault.kind in excused):
            raise RefoldError(f"{path} is refused: {fault.message}")
    return gone


def _without(gone: set[str], blobs: OverlayBlobStore, source: VerifiedLog) -> Rewrite:
    """The files whose blobs are gone become not covered."""
    withholder = Withholder(source.needs, blobs, lambda text: [], gone)
    return Rewrite(source, blobs, Masker(blobs, lambda text: []), withholder)
