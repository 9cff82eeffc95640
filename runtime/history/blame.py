"""Find which tool call wrote each line of a file, using the logs of all sessions.

The agent's changes and all rollbacks are applied in time order. Any difference between one of them
and the next is attributed to the user.
"""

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
from refold.events.store.blobs import digest_of
from refold.events.store.home import Home, summarise
from refold.runtime.history.authorship import Authorship, split_lines
from refold.runtime.history.net_diff import blob_of, moved_from
from refold.runtime.history.origin import Origin, origins
from refold.sandbox.checkpoints.unified_diff import is_binary
from refold.sandbox.files.safe_read import READ_BYTES_MAX


class BlameLine(Struct, frozen=True):
    number: int
    text: str
    origin: Origin


class Blame(Struct, frozen=True):
    lines: list[BlameLine]  # Only the lines that an agent wrote.
    total: int
    workspaces: set[Path]  # The workspaces of the sessions that wrote to the file.
    problems: list[str]  # Why some lines may not be attributed.


class _Write(NamedTuple):
    """A tool call's checkpoint, or a rollback's. A rollback has no origin."""

    ts: int
    checkpoint: ev.Checkpoint
    origin: Origin | None


class _Step(NamedTuple):
    write: _Write
    file: Path
    source: Path  # Differs from `file` in a move.
    before: str | None
    after: str | None


def blame(file: Path, home: Home) -> Blame:
    """Attribute the current lines of `file`."""
    file = Path(os.path.realpath(file))
    content = _read(file)
    history = _History(home)
    authorship = Authorship[Path, Origin](home.blobs)
    for step in history.steps_to(file):
        try:
            authorship.play(step.file, step.source, step.before, step.after, step.write.origin)
        except BlobError as error:
            history.problems.append(str(error))
    now = authorship.found(file, digest_of(content), split_lines(content))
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


class _History:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._logs = list(home.sessions.glob("*.jsonl"))
        self._writes: dict[Path, list[_Write]] = {}
        self.workspaces: set[Path] = set()
        self.problems: list[str] = []

    def steps_to(self, file: Path) -> list[_Step]:
        """Return the writes to `file` under any of its names. Copies in forks count once."""
        steps: dict[tuple[int, int, bool, Path], _Step] = {}
        names = [file]
        for name in names:
            for step in self._steps(name):
                # A move needs the source's earlier content, so deletions sort last.
                steps[step.write.ts, step.write.checkpoint.seq, not step.after, name] = step
                if step.source not in names:
                    names.append(step.source)
        return [steps[key] for key in sorted(steps)]

    def _steps(self, file: Path) -> Iterator[_Step]:
        path_in = {encode_path(top): encode_path(file.relative_to(top)) for top in file.parents}
        # Searching the bytes rules out most logs, and is much faster than parsing them.
        ending = _in_json(encode_path(file.name))[1:] + b',"before":'
        for log in self._logs:
            summary = summarise(log) if _contains(log, ending) else None
            if not summary:
                continue
            if summary.workspace is None:
                self.problems.append(f"{log} is too damaged to tell which folder it belongs to")
            elif (path := path_in.get(summary.workspace)) and _contains(log, _in_json(path)):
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
        elif checkpoint.seq in made_by and not checkpoint.may_be_the_users:
            yield _Write(checkpoint.ts, checkpoint, made_by[checkpoint.seq])


def _in_json(text: str) -> bytes:
    return inert(msgspec.json.encode(text))


def _contains(log: Path, wanted: bytes) -> bool:
    with (
        suppress(OSError, ValueError),  # The log is empty, or was just deleted.
        log.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return content.find(wanted) >= 0
    return False
