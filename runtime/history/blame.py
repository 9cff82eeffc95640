"""Which call wrote each line of a file, by following the file through every session's log.

The agent's changes and the rollbacks of all sessions are played in the order of time. Whatever
differs between one of them and the next is the user's.
"""

import codecs
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import BlobError, RefoldError, UsageError
from refold.events.files import FileChange, decode_path, encode_path
from refold.events.log.lines import inert
from refold.events.log.reader import LogReader
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.home import Home, summarise
from refold.runtime.history.origin import Origin, origins
from refold.runtime.history.renames import blob_of, moved_from
from refold.sandbox.checkpoints.merge import matching_lines
from refold.sandbox.checkpoints.unified_diff import is_binary
from refold.sandbox.files.safe_read import READ_BYTES_MAX


class BlameLine(Struct, frozen=True):
    number: int
    text: str
    origin: Origin


class Blame(Struct, frozen=True):
    lines: list[BlameLine]  # Those that an agent wrote.
    total: int
    workspaces: set[Path]  # Of the sessions that wrote to it.
    problems: list[str]  # Why some lines may lack their credit.


class _Write(NamedTuple):
    """A call's checkpoint, or a rollback, which has no origin."""

    ts: int
    checkpoint: ev.Checkpoint
    origin: Origin | None


class _Step(NamedTuple):
    write: _Write
    file: Path
    source: Path  # Differs from `file` in a move.
    before: str | None
    after: str | None


class _Version(NamedTuple):
    blob: str | None
    lines: list[bytes]
    owners: list[Origin | None]


def blame(file: Path, home: Home) -> Blame:
    file = Path(os.path.realpath(file))
    content = _read(file)
    history = _History(home)
    credit = _Credit(home.blobs)
    for step in history.steps_to(file):
        try:
            credit.play(step)
        except BlobError as error:
            history.problems.append(str(error))
    now = credit.found(file, digest_of(content), _split(content))
    lines = [
        BlameLine(number, line.decode(errors="replace"), owner)
        for number, (line, owner) in enumerate(zip(now.lines, now.owners, strict=True), 1)
        if owner
    ]
    return Blame(lines, len(now.lines), history.workspaces, list(dict.fromkeys(history.problems)))


def _read(file: Path) -> bytes:
    if not file.is_file():
        problem = "is not a regular file" if file.exists() else "does not exist"
        raise UsageError(f"{file} {problem}")
    if file.stat().st_size > READ_BYTES_MAX:
        raise UsageError(f"{file} is larger than any file that checkpoints cover")
    if is_binary(content := file.read_bytes()):
        raise UsageError(f"{file} is a binary file, so it has no lines")
    return content


def _split(content: bytes) -> list[bytes]:
    """A line stays the same line when an editor changes only how it ends."""
    lines = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").split(b"\n")
    return lines if lines[-1] else lines[:-1]


class _History:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._logs = list(home.sessions.glob("*.jsonl"))
        self._writes: dict[Path, list[_Write]] = {}
        self.workspaces: set[Path] = set()
        self.problems: list[str] = []

    def steps_to(self, file: Path) -> list[_Step]:
        """What wrote this file, under any of its names. What forks have copied comes once."""
        steps: dict[tuple[int, int, bool, Path], _Step] = {}
        names = [file]
        for name in names:
            for step in self._steps(name):
                # A move needs its source as it was, so deletions go last.
                steps[step.write.ts, step.write.checkpoint.seq, not step.after, name] = step
                if step.source not in names:
                    names.append(step.source)
        return [steps[key] for key in sorted(steps)]

    def _steps(self, file: Path) -> Iterator[_Step]:
        path_in = {encode_path(top): encode_path(file.relative_to(top)) for top in file.parents}
        # Most logs are ruled out by their bytes, which is far quicker than folding them.
        ending = _in_json(encode_path(file.name))[1:] + b',"before":'
        for log in self._logs:
            summary = summarise(log) if _holds(log, ending) else None
            if not summary:
                continue
            if summary.workspace is None:
                self.problems.append(f"{log} is too damaged to tell which folder it belongs to")
            elif (path := path_in.get(summary.workspace)) and _holds(log, _in_json(path)):
                workspace = Path(decode_path(summary.workspace))
                self.workspaces.add(workspace)
                for write in self._writes_in(log):
                    for change in write.checkpoint.changes:
                        if change.path == path:
                            source = self._source(change, write)
                            blobs = blob_of(source.before), blob_of(change.after)
                            yield _Step(write, file, workspace / decode_path(source.path), *blobs)

    def _source(self, change: FileChange, write: _Write) -> FileChange:
        try:
            return moved_from(change, write.checkpoint.changes, self._home.blobs) or change
        except BlobError as error:
            self.problems.append(str(error))
            return change

    def _writes_in(self, log: Path) -> list[_Write]:
        if log not in self._writes:
            self._writes[log] = []
            try:
                self._writes[log] = list(_writes(log))
            except RefoldError as error:
                self.problems.append(str(error))
        return self._writes[log]


def _writes(log: Path) -> Iterator[_Write]:
    rolled_back_at = {}

    def note(event: ev.Event) -> None:
        if isinstance(event, ev.RolledBack):
            rolled_back_at[event.seq] = event.ts

    state = LogReader(log, on_event=note).state()
    made_by = origins(state)
    for checkpoint in state.files.checkpoints:
        if checkpoint.seq in rolled_back_at:
            yield _Write(rolled_back_at[checkpoint.seq], checkpoint, None)
        elif checkpoint.seq in made_by and checkpoint.cause != "uncertain":
            yield _Write(checkpoint.ts, checkpoint, made_by[checkpoint.seq])


def _in_json(text: str) -> bytes:
    return inert(msgspec.json.encode(text))


def _holds(log: Path, wanted: bytes) -> bool:
    with (
        suppress(OSError, ValueError),  # Just deleted, or empty.
        log.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return content.find(wanted) >= 0
    return False


class _Credit:
    """The owner of each line, carried from version to version. None is the user."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._latest: dict[Path, _Version] = {}
        self._seen: dict[str | None, list[Origin | None]] = {}
        self._seen_since_rollback: set[str | None] = set()
        self._removed: dict[bytes, Origin | None] = {}

    def found(self, file: Path, blob: str | None, lines: list[bytes] | None = None) -> _Version:
        """The file as it is after whatever the user did."""
        latest = self._latest.get(file, _Version(None, [], []))
        if blob == latest.blob:
            return latest
        lines = self._lines(blob) if lines is None else lines
        if blob in self._seen_since_rollback:  # Back on another branch of git's, say.
            return _Version(blob, lines, self._seen[blob])
        return _Version(blob, lines, self._carried(latest, lines, [None] * len(lines)))

    def play(self, step: _Step) -> None:
        before, origin = self.found(step.source, step.before), step.write.origin
        lines = self._lines(step.after)
        self._remember(before)
        seen = self._seen.get(step.after)
        if origin is None:  # A rollback writes nothing new, and what it takes away is forgotten.
            added = list(seen or map(self._removed.get, lines))
            self._seen_since_rollback.clear()
        elif seen and step.after in self._seen_since_rollback:
            added = [owner and origin for owner in seen]  # `git stash pop` wrote no user's line.
        else:
            added = [origin] * len(lines)
        self._latest[step.file] = _Version(step.after, lines, self._carried(before, lines, added))
        self._remember(self._latest[step.file])

    def _carried(
        self, old: _Version, lines: list[bytes], owners: list[Origin | None]
    ) -> list[Origin | None]:
        """Give the lines that stayed their old owners. The others keep those in `owners`."""
        removed = set(range(len(old.lines)))
        for at_old, at_new in matching_lines(old.lines, lines):
            owners[at_new] = old.owners[at_old]
            removed.remove(at_old)
        self._removed |= {old.lines[at]: old.owners[at] for at in removed}
        return owners

    def _remember(self, version: _Version) -> None:
        self._seen[version.blob] = version.owners
        self._seen_since_rollback.add(version.blob)

    def _lines(self, blob: str | None) -> list[bytes]:
        return _split(self._blobs[blob]) if blob else []
