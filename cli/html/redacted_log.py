"""Makes the redacted copy of a log from which a page or a transcript is rendered.

An export refuses a log from a newer refold, but a page must still show it. So unknown events are
removed before redaction, and only their types are restored afterwards.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from refold.events import FORMAT
from refold.events import types as ev
from refold.events.errors import IllegalEvent
from refold.events.log.lines import HashChain
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import subagents
from refold.events.reducer import reduce
from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home
from refold.runtime.history.archive import opened
from refold.runtime.history.log import workspace_of
from refold.runtime.sharing.export import redacted
from refold.runtime.sharing.rewrite import NewerFormat, Rewrite

_WITHHELD = "This version of refold cannot redact this event. Use --no-redact to see it."


@contextmanager
def shareable(log: Path, home: Home, current: Path) -> Iterator[tuple[Path, BlobStore]]:
    with opened(log, home) as (path, blobs), ExitStack() as stack:
        # Use the user's logins and settings to find what is private, but this log's blobs.
        export_home = Home(home.folder)
        export_home.blobs = blobs
        try:
            copy, rewrites = stack.enter_context(
                redacted(path, export_home, current, for_reading=True)
            )
        except NewerFormat as error:
            copy, rewrites = stack.enter_context(_redacted_newer(path, export_home, current, error))
        yield copy, rewrites[0].blobs


@contextmanager
def _redacted_newer(
    path: Path, home: Home, current: Path, error: NewerFormat
) -> Iterator[tuple[Path, list[Rewrite]]]:
    reader = LogReader(path)
    if not (state := reader.state()).too_new:  # Then its parent is, and may hold private text.
        raise error
    workspace = workspace_of(state, current) if home.keeps(path) else current
    removed: dict[int, str] = {}
    with TemporaryDirectory(prefix="refold-") as folder:
        for member in subagents(path):
            if member.log:
                Path(folder, member.log.name).symlink_to(member.log)
        readable = _sealed(Path(folder, path.name), _readable(LogReader(path), removed))
        with redacted(readable, home, workspace, for_reading=True) as (copy, rewrites):
            _sealed(copy, list(_with_types(LogReader(copy), removed, reader.chain.head)))
            yield copy, rewrites


def _readable(events: Iterable[ev.Event], removed: dict[int, str]) -> Iterator[ev.Event]:
    state = None
    for event in events:
        if isinstance(event, ev.SessionStarted | ev.SessionResumed):
            event = replace(event, format=FORMAT)
        with suppress(IllegalEvent):
            if not isinstance(event, ev.Unknown):
                state = reduce(state, event)
                yield event
                continue
        removed[event.seq] = ev.type_of(event)
        yield ev.EventLost(seq=event.seq, ts=event.ts)


def _with_types(events: Iterable[ev.Event], types: dict[int, str], head: str) -> Iterator[object]:
    for event in events:
        if name := types.get(event.seq):
            yield {"type": name, "seq": event.seq, "ts": event.ts, "withheld": _WITHHELD}
        else:
            yield replace(event, old_head=head) if isinstance(event, ev.Exported) else event


def _sealed(path: Path, events: Iterable[object]) -> Path:
    chain = HashChain()
    with path.open("wb") as file:
        file.writelines(chain.seal(msgspec.json.encode(event)) for event in events)
    return path
