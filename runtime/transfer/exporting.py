"""One file that carries a session, without what is private."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.events.home import Home
from refold.runtime.opening import workspace_of
from refold.runtime.transfer import archive
from refold.runtime.transfer.masking import Masker
from refold.runtime.transfer.privacy import privacy
from refold.runtime.transfer.rewriting import Draft, Rewrite, Source
from refold.runtime.transfer.withholding import Withholder


class Export(Struct, frozen=True):
    session: str
    events: int
    blobs: int
    redactions: int
    withheld: tuple[str, ...]
    old_head: str
    head: str


class _WithoutTornLines(Source):
    """Half a line may hold half a secret, which nothing could recognise."""

    def events(self) -> Iterator[ev.Event]:
        for event in super().events():
            yield replace(event, torn=None) if isinstance(event, ev.SessionResumed) else event


def export(
    source: Path,
    target: Path,
    home: Home,
    current: Path,
    environment: Mapping[str, str] = os.environ,
    *,
    touched_only: bool = False,
) -> Export:
    """Write the session at `source` to the file `target`. The session may be running."""
    with (
        replacing(target, source, home) as file,
        redacted(source, home, current, environment, touched_only=touched_only) as (log, rewrite),
    ):
        digests = sorted(rewrite.needs.digests())
        archive.write(file, log, ((digest, rewrite.blobs[digest]) for digest in digests))
    return Export(
        session=rewrite.source.state.session,
        events=rewrite.source.seq + 1,
        blobs=len(digests),
        redactions=rewrite.masker.count,
        withheld=rewrite.withholder.paths,
        old_head=rewrite.source.head,
        head=rewrite.chain.head,
    )


@contextmanager
def redacted(
    path: Path,
    home: Home,
    current: Path,
    environment: Mapping[str, str] = os.environ,
    *,
    touched_only: bool = False,
) -> Iterator[tuple[Path, Rewrite]]:
    """A temporary copy of a log with nothing private in it, and the rewrite that made it."""
    with (
        archive.opened(path, home) as (log, stored),
        TemporaryDirectory(prefix="refold-") as folder,
    ):
        source, blobs = _WithoutTornLines(log, stored), Draft(stored)
        workspace = workspace_of(source.state, current) if home.keeps(log) else current
        private = privacy(source, stored, workspace, home, environment)
        secrets = private.redactor.spans
        withholder = Withholder(
            source.needs, blobs, secrets, private.blobs, private.paths, touched_only=touched_only
        )
        rewrite = Rewrite(source, blobs, Masker(blobs, secrets, private.phrases.spans), withholder)
        copy = Path(folder, log.name)
        with copy.open("wb") as file:
            file.writelines(rewrite.lines(ev.Exported))
        yield copy, rewrite


@contextmanager
def replacing(target: Path, source: Path, home: Home) -> Iterator[IO[bytes]]:
    """A file that takes `target`'s place once it is whole."""
    target = target.resolve()
    if target == source or target.is_relative_to(home.folder):
        raise UsageError(f"{target} is the session itself, or in refold's home. Name another file")
    if target.exists() and not target.is_file():
        raise UsageError(f"{target} is not a regular file. Name one, such as session.refold")
    try:
        with NamedTemporaryFile(dir=target.parent, prefix=".refold-", delete=False) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, target)
            finally:
                Path(file.name).unlink(missing_ok=True)
    except OSError as error:
        raise RefoldError(f"cannot write {target}: {error.strerror}") from error
