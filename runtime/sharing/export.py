"""Export a session as one file, without its private content."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.events.log.reader import without_collection
from refold.events.log.subagent_logs import lead_of, subagents
from refold.events.store.atomic_write import atomic_write
from refold.events.store.home import Home
from refold.runtime.history import archive
from refold.runtime.history.log import workspace_of
from refold.runtime.sharing.fragments import without_fragments
from refold.runtime.sharing.mask import Masker
from refold.runtime.sharing.omit_files import FileOmitter
from refold.runtime.sharing.privacy import find_private
from refold.runtime.sharing.rewrite import (
    OverlayBlobStore,
    Rewrite,
    SessionGroup,
    VerifiedLog,
    digests_of,
)
from refold.sandbox.background_worker import background_worker

WORKER_ABOVE_FILES = 3000  # Fewer are compressed before a worker could start.


class Export(Struct, frozen=True):
    session: str
    events: int
    blobs: int
    redactions: int
    withheld: tuple[str, ...]
    old_head: str
    head: str
    subagents: int = 0
    missing: tuple[str, ...] = ()  # The tasks whose logs are missing or damaged.
    signed: bool = False


@without_collection()
def export(
    source: Path,
    target: Path,
    home: Home,
    current: Path,
    environment: Mapping[str, str] = os.environ,
    *,
    touched_only: bool = False,
    sign: Callable[[Path, int, str], bytes] | None = None,
) -> Export:
    """Write the session at `source` to the file `target`. The session may be running.

    `sign` is given the exported log, its number of events and its head, and returns a signature.
    """
    with replacing(target, source, home) as file, ExitStack() as stack:
        ahead: set[str] = set()
        packed: Callable[[], archive.Packed] = archive.Packed

        def pack_ahead(rewrites: list[Rewrite]) -> None:
            """Compress the files on another core, while the logs are masked."""
            nonlocal packed
            if home.keeps(source) and len(rewrites[0].source.refs.versions) > WORKER_ABOVE_FILES:
                worker = stack.enter_context(background_worker([file.fileno()]))
                ahead.update(*(rewrite.file_contents() for rewrite in rewrites))
                folder = home.blobs.folder.absolute()
                packed = worker.start(
                    archive.pack_ahead, file.fileno(), folder, sorted(ahead)
                ).result

        log, rewrites = stack.enter_context(
            redacted(
                source, home, current, environment, touched_only=touched_only, on_planned=pack_ahead
            )
        )
        lead, digests = rewrites[0], digests_of(rewrites)
        assert ahead.issubset(digests)
        signature = sign(log, lead.source.seq + 1, lead.chain.head) if sign else b""
        rest = lead.blobs.read_all(digest for digest in digests if digest not in ahead)
        archive.write(file, log, rest, signature, packed())
        missing = tuple(member.label for member in subagents(log) if not member.log)
    return Export(
        session=lead.source.state.session,
        events=lead.source.seq + 1,
        blobs=len(digests),
        redactions=sum(rewrite.masker.count for rewrite in rewrites),
        withheld=tuple(sorted({path for each in rewrites for path in each.omitter.paths})),
        old_head=lead.source.head,
        head=lead.chain.head,
        subagents=len(rewrites) - 1,
        missing=missing,
        signed=bool(signature),
    )


@contextmanager
def redacted(
    path: Path,
    home: Home,
    current: Path,
    environment: Mapping[str, str] = os.environ,
    *,
    touched_only: bool = False,
    for_reading: bool = False,
    on_planned: Callable[[list[Rewrite]], None] = lambda rewrites: None,
) -> Iterator[tuple[Path, list[Rewrite]]]:
    """Yield a redacted temporary copy of a log and its subagents' logs.

    The first `Rewrite` is the session's own, and all share one blob store. A copy made
    `for_reading` may still refer to private files that the session never changed, so do not share
    its blobs. `on_planned` is called when it is known which files are left out.
    """
    with (
        archive.opened(path, home) as (log, stored),
        TemporaryDirectory(prefix="refold-") as folder,
    ):
        group, blobs = SessionGroup(log, stored), OverlayBlobStore(stored)
        # One session in a group may repeat what another has read.
        whole = group if (lead := lead_of(log)) == log else SessionGroup(lead, stored)
        workspace = workspace_of(whole.lead.state, current) if home.keeps(log) else current
        sources = [(member.seq, source) for member, source in whole.members.items()]
        if log not in (source.path for source in whole.sources):  # Its parent never logged it.
            sources.append((whole.lead.seq, group.lead))
        private = find_private(
            whole.lead,
            sources,
            stored,
            workspace,
            home,
            environment,
            holds_untouched=not for_reading,
        )
        secrets = private.secrets

        def rewrite(source: VerifiedLog) -> Rewrite:
            paths = private.paths & {version.path for version in source.refs.versions}
            omitter = FileOmitter(
                source.refs,
                blobs,
                secrets,
                private.blobs,
                paths,
                touched_only=touched_only,
                is_export=True,
            )
            events = without_fragments(source.events(), (secrets, private.phrases))
            return Rewrite(source, blobs, Masker(blobs, secrets, private.phrases), omitter, events)

        on_planned(rewrites := list(map(rewrite, group.sources)))
        group.copy(Path(folder), rewrites, ev.Exported)
        yield Path(folder, log.name), rewrites


@contextmanager
def replacing(target: Path, source: Path, home: Home) -> Iterator[IO[bytes]]:
    """Yield a file that atomically replaces `target`, which must not be a session's data."""
    target = target.resolve()
    if target == source or target.is_relative_to(home.folder):
        raise UsageError(f"{target} is the session itself, or in refold's home. Name another file")
    if target.exists() and not target.is_file():
        raise UsageError(f"{target} is not a regular file. Name one, such as session.refold")
    try:
        with atomic_write(target) as file:
            yield file
    except OSError as error:
        raise RefoldError(f"cannot write {target}: {error.strerror}") from error
