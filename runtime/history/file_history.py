"""Find every write to a file in the logs of all sessions, following moves and merges."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from refold.events import types as ev
from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileChange, decode_path, encode_path
from refold.events.log.lines import inert
from refold.events.log.reader import LogReader, events_of_type
from refold.events.store.home import Home, summarise
from refold.runtime.history.authorship import Authorship, Version
from refold.runtime.history.moves import Deletions
from refold.runtime.history.net_diff import blob_of
from refold.runtime.history.origin import Origin, origins


class Write(NamedTuple):
    """A tool call's checkpoint, or a rollback's. A rollback has no origin."""

    ts: int
    checkpoint: ev.Checkpoint
    origin: Origin | None
    began: int  # When its call started.
    worktree: str  # Set if it was written in that worktree, wherever its session works now.
    merged: str = ""  # Set if it merges that worktree.


class Step(NamedTuple):
    write: Write
    file: Path
    source: Path  # Differs from `file` in a move.
    before: str | None
    after: str | None
    merged: Path | None  # The same file in the worktree that is merged.

    def play_on(self, authorship: Authorship[Path, Origin]) -> Version[Origin]:
        """Apply this write, and return the version that it replaced."""
        origin = self.write.origin
        return authorship.play(self.file, self.source, self.before, self.after, origin, self.merged)


class History:
    """Finds the writes to files in all logs. `certain_only` skips those attributed by time.

    To look up many files, name the folder that they are `within`. Its logs are then read once.
    """

    def __init__(
        self, home: Home, within: Path | None = None, *, certain_only: bool = False
    ) -> None:
        self.home, self._within, self._certain_only = home, within, certain_only
        self._logs = [
            log for log in home.sessions.glob("*.jsonl") if not within or _may_write_in(log, within)
        ]
        self._changes: dict[Path, dict[Path, list[tuple[Write, Path, FileChange]]]] = {}
        self._deletions: dict[int, Deletions] = {}
        self._steps_to: dict[Path, list[Step]] = {}
        self.workspaces: set[Path] = set()
        self.problems: list[str] = []

    def steps_to(self, file: Path) -> list[Step]:
        """Return the writes to `file` under any of its names. Copies in forks count once."""
        if file in self._steps_to:
            return self._steps_to[file]
        steps: dict[tuple[int, int, bool, Path], Step] = {}
        names = [file]
        for name in names:
            for step in self._steps(name):
                # A move needs the source's earlier content, so deletions sort last.
                steps[step.write.ts, step.write.checkpoint.seq, not step.after, name] = step
                names += {step.source, step.merged or file}.difference(names)
        return self._steps_to.setdefault(file, [steps[key] for key in sorted(steps)])

    def copies_of(self, file: Path) -> list[Path]:
        """Return the same file in each worktree of its project, including removed ones."""
        return [
            worktree / file.relative_to(project)
            for worktree, project in self._worktrees.items()
            if file.is_relative_to(project)
        ]

    @contextmanager
    def noting_lost_blobs(self) -> Iterator[None]:
        try:
            yield
        except BlobError as error:
            self.problems.append(str(error))

    @cached_property
    def _worktrees(self) -> dict[Path, Path]:
        return {
            Path(decode_path(folder)): Path(decode_path(summary.worktree_of))
            for log in sorted(self._logs)
            if (summary := summarise(log)) and summary.worktree_of and (folder := _worktree_of(log))
        }

    def _steps(self, file: Path) -> Iterator[Step]:
        for log in self._logs if self._within else _logs_naming(file, self._logs):
            for write, workspace, change in self._changes_in(log).get(file, ()):
                self.workspaces.add(workspace)
                source, path = self._source(change, write), decode_path(change.path)
                merged = Path(decode_path(write.merged), path) if write.merged else None
                blobs = blob_of(source.before), blob_of(change.after)
                yield Step(write, file, workspace / decode_path(source.path), *blobs, merged)

    def _source(self, change: FileChange, write: Write) -> FileChange:
        if (key := id(write)) not in self._deletions:  # `_changes` keeps every write alive.
            self._deletions[key] = Deletions(write.checkpoint.changes, self.home.blobs)
        with self.noting_lost_blobs():
            return self._deletions[key].source_of(change) or change
        return change

    def _changes_in(self, log: Path) -> dict[Path, list[tuple[Write, Path, FileChange]]]:
        """Return a log's changes by file, each with its write and the folder it was made in."""
        if log in self._changes:
            return self._changes[log]
        found = self._changes[log] = {}
        if not (summary := summarise(log)):
            return found
        if summary.workspace is None:
            self.problems.append(f"{log} is too damaged to tell which folder it belongs to")
            return found
        try:
            for write in _writes(log):
                if not (self._certain_only and write.checkpoint.cause == "observed"):
                    folder = Path(decode_path(write.worktree or summary.workspace))
                    for change in write.checkpoint.changes:
                        file = folder / decode_path(change.path)
                        found.setdefault(file, []).append((write, folder, change))
        except RefoldError as error:
            self.problems.append(str(error))
        return found


def _logs_naming(file: Path, logs: list[Path]) -> Iterator[Path]:
    """Yield the logs that may have changed a file. Searching bytes is much faster than parsing."""
    path_in = {encode_path(top): encode_path(file.relative_to(top)) for top in file.parents}
    ending = _in_json(encode_path(file.name))[1:] + b',"before":'
    for log in logs:
        if _contains(log, ending) and (summary := summarise(log)):
            paths = (path_in.get(folder or "") for folder in (summary.workspace, _worktree_of(log)))
            if summary.workspace is None or any(p and _contains(log, _in_json(p)) for p in paths):
                yield log


def _may_write_in(log: Path, folder: Path) -> bool:
    if not (summary := summarise(log)) or summary.workspace is None:
        return bool(summary)
    places = (Path(decode_path(name)) for name in (summary.workspace, summary.worktree_of) if name)
    return any(place.is_relative_to(folder) or folder.is_relative_to(place) for place in places)


def _writes(log: Path) -> Iterator[Write]:
    times: dict[int, int] = {}  # Of calls and rollbacks, by event number.
    rollbacks, merges = set(), {}
    worktree, left_at = _worktree_of(log), sys.maxsize

    def note(event: ev.Event) -> None:
        nonlocal left_at
        match event:
            case ev.ToolStarted() | ev.HookStarted():
                times[event.seq] = event.ts
            case ev.RolledBack():
                times[event.seq] = event.ts
                rollbacks.add(event.seq)
            case ev.AdoptionStarted():
                merges[event.as_call.call_id] = event.worktree
            case ev.SessionResumed() | ev.Forked() | ev.Imported() if event.workspace != worktree:
                left_at = min(left_at, event.seq)

    state = LogReader(log, on_event=note).state()
    made_by = origins(state)
    for checkpoint in state.files.checkpoints:
        seq = checkpoint.seq
        place = worktree if seq < left_at else ""
        if seq in rollbacks:
            yield Write(times[seq], checkpoint, None, times[seq], place)
        elif (origin := made_by.get(seq)) and not checkpoint.may_be_the_users:
            began, merged = times.get(origin.seq, checkpoint.ts), merges.get(origin.call_id, "")
            yield Write(checkpoint.ts, checkpoint, origin, began, place, merged)


def _worktree_of(log: Path) -> str:
    """Return the worktree in which a session began, or "" if it had none."""
    first = next(events_of_type(log, "session_started"), None)
    return first.workspace if isinstance(first, ev.SessionStarted) and first.worktree else ""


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
