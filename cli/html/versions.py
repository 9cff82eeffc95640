"""Collects every version of the files that changed, with the author of each line.

The page shows the files at any step from these. A version mostly copies lines from the one before
it, so the page grows with the size of the changes.
"""

from collections.abc import Iterable, Sequence, Set
from itertools import groupby, zip_longest
from typing import NamedTuple

from msgspec import Struct

from refold.cli.present import formatting
from refold.events import types as ev
from refold.events.errors import BlobError
from refold.events.files import FileState, shown_path
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.views import audit
from refold.runtime.history.authorship import Authorship
from refold.runtime.history.moves import Deletions
from refold.runtime.history.net_diff import blob_of, net_changes
from refold.sandbox.checkpoints.merge import matching_lines
from refold.sandbox.checkpoints.unified_diff import Contents, is_binary, lines_of

FILE_BYTES_MAX = 500_000
PAGE_BYTES_MAX = 10_000_000
WITHHELD = "contents withheld"


class Written(Struct):
    """New lines. `owner` is the seq of the change that wrote them, or 0 if they are older."""

    owner: int
    lines: list[str]


class Version(Struct, omit_defaults=True):
    """A file's contents. Each part is new lines, or a range of the lines of version `base`."""

    state: FileState | None = None  # None if the log does not say what was there.
    base: int | None = None
    parts: list[Written | tuple[int, int]] = []
    note: str = ""  # Why there are no lines to show.


class NetChange(Struct):
    """What the agent alone did to a file on the current branch, as `refold diff` shows it."""

    path: str
    before: int | None
    after: int | None
    mixed: bool = False  # It builds on the user's edits, so it has some of them.


class PageVersions(Struct):
    versions: list[Version]
    # For each path, the seq from which each version stood. None means that no file was there.
    files: list[tuple[str, list[tuple[int, int | None]]]]
    net: list[NetChange] | None  # None if the log lacks the contents that it takes.


class _Text(NamedTuple):
    """A version that the next one can copy lines from."""

    version: int | None = None
    lines: Sequence[bytes] = ()
    authors: Sequence[int | None] = ()  # None for the lines that the agent did not write.


class Versions:
    """Follows the changes to one session's files, in the order of its log."""

    def __init__(self, blobs: BlobStore, keys: Secrets, withheld: Set[str]) -> None:
        self._blobs, self._keys, self._withheld = blobs, keys, withheld
        self._authorship = Authorship[str, int](blobs)
        self._versions: list[Version] = []
        self._files: dict[str, list[tuple[int, int | None]]] = {}
        self._texts: dict[str, _Text] = {}  # The latest of each path.
        self._known: dict[tuple[str, FileState], _Text] = {}  # Without lines, to save memory.
        self._first_writer: dict[tuple[str, bytes], int] = {}
        self._uncovered: dict[str, str] = {}  # A note for each path that was ever not stored.
        self._bytes_left = PAGE_BYTES_MAX

    def of(
        self, events: Iterable[ev.Event], entries: Iterable[audit.AuditEntry], state: State
    ) -> PageVersions:
        files = sorted((file for entry in entries for file in entry.files), key=lambda f: f.seq)
        changed = {seq: list(group) for seq, group in groupby(files, lambda file: file.seq)}
        # Unlike the events, these have each manifest whole, and at the point that it describes.
        checkpoints = {each.seq: each for each in state.files.checkpoints}
        for event in events:
            self._follow_changes(changed.get(event.seq, ()))
            if isinstance(event, ev.Checkpoint) and event.seq in checkpoints:
                self._follow_coverage(checkpoints[event.seq])
        net = self._net(state)
        named = [(formatting.name(path), self._files[path]) for path in sorted(self._files)]
        return PageVersions(self._versions, named, net)

    def _follow_changes(self, files: Sequence[audit.File]) -> None:
        files = [file for file in files if file.change.is_of_a_file]
        deletions = Deletions((file.change for file in files), self._blobs)
        for file in files:
            self._start(file.path)
            self._found(file.path, file.before, file.seq - 1 if self._files[file.path] else 0)
        # A move needs the earlier lines of its source, so deletions come last.
        for file in sorted(files, key=lambda file: not file.after):
            try:
                source = deletions.source_of(file.change) or file.change
            except BlobError:
                source = file.change
            if file.by != "user":
                before, after = self._text_blob(source.before), self._text_blob(file.after)
                author = None if file.by == "rollback" else file.seq
                self._authorship.play(file.path, source.path, before, after, author)
            base = self._texts.get(source.path, _Text())
            self._enter(file.path, file.after, file.seq, base, by_user=file.by == "user")

    def _follow_coverage(self, checkpoint: ev.Checkpoint) -> None:
        """Mark the stretches in which a file's contents were not stored, or were redacted."""
        for gap in checkpoint.uncovered:
            is_withheld = gap.path in self._withheld
            self._uncovered[gap.path] = WITHHELD if is_withheld else f"not stored: {gap.reason}"
            if is_withheld and checkpoint.call_id:
                self._start(gap.path)
            if gap.path in self._files:
                self._files[gap.path].append((checkpoint.seq, self._unknown(gap.path)))
        for found in checkpoint.covered:
            if found.path in self._files:
                self._found(found.path, found.state, checkpoint.seq)

    def _start(self, path: str) -> None:
        if path not in self._files:
            self._files[path] = [(0, self._unknown(path))] if path in self._uncovered else []

    def _found(self, path: str, state: FileState | None, seq: int) -> None:
        """Note what a file holds, unless the changes so far already say so."""
        if steps := self._files[path]:
            latest = steps[-1][1]
            if (latest is None and not _is_file(state)) or (
                latest is not None and state and self._versions[latest].state == state
            ):
                return
        self._enter(path, state, seq, self._texts.get(path, _Text()))

    def _enter(
        self, path: str, state: FileState | None, seq: int, base: _Text, *, by_user: bool = False
    ) -> None:
        text = _Text()
        if state and _is_file(state):
            authors = self._authorship.found(path, self._text_blob(state)).owners
            known = self._known.get((path, state))
            if known and known.authors == authors and not by_user:
                text = known._replace(lines=self._lines(state, self._blobs)[0])
            else:
                text = self._add(path, state, self._blobs, base, authors, seq if by_user else 0)
                self._known[path, state] = text._replace(lines=())
        is_shown = text.version is not None and not self._versions[text.version].note
        self._texts[path] = text if is_shown else _Text()
        self._files[path].append((seq, text.version))

    def _add(
        self,
        path: str,
        state: FileState,
        contents: Contents,
        base: _Text,
        authors: Sequence[int | None] | None,
        user_seq: int = 0,
    ) -> _Text:
        """Add a version. Without `authors`, each line keeps the author that it had before."""
        lines, note = self._lines(state, contents)
        copied = {
            new: old
            for old, new in matching_lines(base.lines, lines)
            if authors is None or base.authors[old : old + 1] == authors[new : new + 1]
        }
        size = sum(len(line) for at, line in enumerate(lines) if at not in copied)
        if not note and size > self._bytes_left:
            note = "left out, because the page is full"
        version = Version(state, note=note)
        if not note:
            self._bytes_left -= size
            version.base = base.version if copied else None
            # Keys are masked in the log, but the blob store keeps files exactly as they were.
            has_key = len(copied) < len(lines) and self._keys.candidates(b"".join(lines))
            for at, (line, author) in enumerate(zip_longest(lines, (authors or ())[: len(lines)])):
                if at in copied:
                    _extend_range(version.parts, copied[at])
                    continue
                owner = author or user_seq or self._first_writer.get((path, line), 0)
                self._first_writer.setdefault((path, line), owner)
                text = line.decode(errors="replace")
                _extend_lines(version.parts, owner, self._keys.mask(text) if has_key else text)
        self._versions.append(version)
        return _Text(len(self._versions) - 1, lines, authors or [])

    def _unknown(self, path: str) -> int:
        self._versions.append(Version(note=self._uncovered[path]))
        return len(self._versions) - 1

    def _lines(self, state: FileState, contents: Contents) -> tuple[list[bytes], str]:
        """Return a file's lines, or else a note that says why they are not shown."""
        if state.link is not None:
            return [], f"a link to {shown_path(state.link)}"
        try:
            content = contents[state.blob or ""]
        except BlobError:
            return [], "contents missing"
        if is_binary(content):
            return [], "binary"
        return ([], "too large to show") if content[FILE_BYTES_MAX:] else (lines_of(content), "")

    def _text_blob(self, state: FileState | None) -> str | None:
        content = self._blobs.get(blob) if (blob := blob_of(state)) else None
        return None if content is None or is_binary(content) else blob

    def _net(self, state: State) -> list[NetChange] | None:
        if not state.files.checkpoints:
            return None
        try:
            net = net_changes(list(state.files.applied), self._blobs, self._files.__contains__)
        except BlobError:
            return None

        def version(path: str, state: FileState | None) -> int | None:
            if not (state and _is_file(state)):
                return None
            known = self._known.get((path, state))  # A merged version never stood on disk.
            return (known or self._add(path, state, net.contents, self._texts[path], None)).version

        changes = {
            path: NetChange(
                formatting.name(path),
                version(path, change.before),
                version(path, change.after),
                path in net.mixed,
            )
            for change in net.changes
            if change.is_of_a_file and (path := change.path)
        }
        for path in (gap.path for gap in net.uncovered):
            before, after = self._files[path][0][1], self._files[path][-1][1]
            changes[path] = NetChange(formatting.name(path), before, after)
        return [changes[path] for path in sorted(changes)]


def _is_file(state: FileState | None) -> bool:
    return state is not None and not state.is_folder


def _extend_range(parts: list[Written | tuple[int, int]], at: int) -> None:
    if parts and isinstance(last := parts[-1], tuple) and last[1] == at:
        parts[-1] = last[0], at + 1
    else:
        parts.append((at, at + 1))


def _extend_lines(parts: list[Written | tuple[int, int]], owner: int, line: str) -> None:
    if parts and isinstance(last := parts[-1], Written) and last.owner == owner:
        last.lines.append(line)
    else:
        parts.append(Written(owner, [line]))
