"""Work out everything that a patch would change, without changing anything."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from refold.events.files import FileChange, FileState
from refold.events.store.blobs import BlobStore
from refold.events.values import PatchedFile
from refold.sandbox.files.transaction import FileError
from refold.sandbox.patches import limits
from refold.sandbox.patches.edit import apply_hunks, is_utf8, replace_text
from refold.sandbox.patches.errors import PatchError, clip
from refold.sandbox.patches.parse import parse_patch
from refold.sandbox.patches.pending_files import PendingEntry, PendingFiles
from refold.sandbox.patches.sections import Add, Delete, Replace, Section, Update

_LETTERS = {"added": "A", "modified": "M", "moved": "M", "deleted": "D"}


@dataclass(frozen=True)
class PatchPlan:
    changes: tuple[FileChange, ...]
    files: tuple[PatchedFile, ...]
    summary: str


def plan_patch(
    text: str,
    workspace: Path,
    blobs: BlobStore,
    *,
    folder: Path | None = None,
    hidden: Sequence[Path] = (),
) -> PatchPlan:
    """Plan a patch for `write_changes`, storing old and new contents, or raise PatchError.

    Relative paths start from `folder`. Nothing under a `hidden` path is read or changed.
    """
    tree = PendingFiles(workspace, folder, hidden)
    planner = _Planner(tree)
    for section in parse_patch(text):
        with _about(section.path):
            planner.apply(section)
    files = tuple(planner.files())
    if not files:
        raise PatchError("The patch changes nothing: every file would stay as it is.")
    changes = tuple(
        FileChange(tree.name(path), _stored(tree.before[path], blobs), _stored(after, blobs))
        for path, after in sorted(tree.after.items())
        if after != tree.before[path]
    )
    listing = sorted(files, key=lambda file: "AMD".index(_LETTERS[file.action]))
    summary = "".join(f"\n{_LETTERS[file.action]} {file.path}" for file in listing)
    return PatchPlan(changes, files, f"Success. Updated the following files:{summary}")


@dataclass
class _History:
    """Where a file was before the patch, and the lines that hunks have changed in it."""

    origin: Path | None
    added: int = 0
    removed: int = 0


class _Planner:
    def __init__(self, tree: PendingFiles) -> None:
        self._tree = tree
        self._budget = limits.SearchBudget()
        self._histories: dict[Path, _History] = {}
        self._edited_inodes: dict[tuple[int, int], Path] = {}

    def apply(self, section: Section) -> None:
        match section:
            case Add(path, overwrite=True):
                target = self._tree.resolve(path, follow=True)
                if self._tree.get(target) and (origin := self._take(target)[1].origin):
                    self._check_editable(origin)
                self._add(target, section)
            case Add(path):
                self._add(self._vacant(path), section)
            case Replace(path):
                self._edit(self._tree.resolve(path, follow=True), section)
            case Delete(path):
                self._take(self._tree.resolve(path, follow=False))
            case Update(path, move_to, hunks):
                if hunks:
                    self._edit(self._tree.resolve(path, follow=True), section)
                if move_to is not None:
                    entry, history = self._take(self._tree.resolve(path, follow=False))
                    with _about(f"cannot move it to {move_to}"):
                        destination = self._vacant(move_to)
                        self._tree.create(destination, entry)
                    self._histories[destination] = history

    def _vacant(self, written: str) -> Path:
        path = self._tree.resolve(written, follow=False)
        if self._tree.get(path):
            raise PatchError(
                "it already exists. Change it with '*** Update File:', or replace it by putting "
                "'*** Delete File:' for it earlier in the same patch."
            )
        return path

    def _existing(self, path: Path) -> PendingEntry:
        entry = self._tree.get(path)
        if entry is None:
            raise PatchError("no such file. Check the path, or create it with '*** Add File:'.")
        if entry.is_folder:
            raise PatchError("it is a folder, and patches work on files. Use a command.")
        return entry

    def _add(self, path: Path, section: Add) -> None:
        replaced, text = self._tree.before[path], section.text
        mode = 0o777 if section.executable else 0o666
        entry = PendingEntry(text.encode(), mode & ~self._tree.umask)
        if replaced and replaced.content is not None:
            if "\ufffd" in text and not is_utf8(replaced.content):
                raise PatchError(
                    "it is not UTF-8, and each U+FFFD in the new text stands for a character that "
                    "would be lost. Use '*** Update File:', which keeps the other lines' bytes."
                )
            entry = replace(entry, mode=replaced.mode)
        self._tree.create(path, entry)
        self._histories[path] = _History(origin=None)

    def _take(self, path: Path) -> tuple[PendingEntry, _History]:
        entry = self._existing(path)
        self._tree.after[path] = None
        return entry, self._histories.pop(path, _History(path))

    def _edit(self, path: Path, section: Update | Replace) -> None:
        entry = self._existing(path)
        history = self._histories.setdefault(path, _History(path))
        if history.origin:
            self._check_editable(history.origin)
        if isinstance(section, Replace):
            content, count = replace_text(entry.content or b"", section, self._budget)
            history.added += count * len(section.new.splitlines())
            history.removed += count * len(section.old.splitlines())
        else:
            content = apply_hunks(entry.content or b"", section.hunks, self._budget)
            history.added += sum(len(hunk.signed("+")) for hunk in section.hunks)
            history.removed += sum(len(hunk.signed("-")) for hunk in section.hunks)
        if len(content) > limits.FILE_BYTES:
            raise PatchError(f"it would grow past {limits.FILE_BYTES // limits.MB} MB.")
        self._tree.after[path] = replace(entry, content=content)

    def _check_editable(self, path: Path) -> None:
        if not os.access(path, os.W_OK):
            raise PatchError("it is read-only. If it is meant to change, make it writable first.")
        status = path.stat()
        twin = self._edited_inodes.setdefault((status.st_dev, status.st_ino), path)
        if twin != path:
            name = clip(self._tree.name(twin))
            raise PatchError(f"it is the same file as {name}. Put all its hunks under one name.")

    def files(self) -> Iterator[PatchedFile]:
        """Yield the net change to each file, however many sections it has."""
        tree = self._tree
        before, after = (
            {path: entry for path, entry in side.items() if entry and not entry.is_folder}
            for side in (tree.before, tree.after)
        )
        sources = {
            path: history.origin
            for path, history in self._histories.items()
            if history.origin and history.origin not in after and path not in before
        }
        moved_away = set(sources.values())
        for path in tree.after:
            old, new = before.get(path), after.get(path)
            if old == new or path in moved_away:
                continue
            history = self._histories.get(path, _History(origin=None))
            edited = path in sources or history.origin == path
            action: Literal["added", "modified", "moved", "deleted"]
            if path in sources:
                action = "moved"
            elif new:
                action = "modified" if old else "added"
            else:
                action = "deleted"
            yield PatchedFile(
                path=tree.name(path),
                action=action,
                added=history.added if edited else _line_count(new),
                removed=history.removed if edited else _line_count(old),
                source=tree.name(sources[path]) if path in sources else None,
            )


def _line_count(entry: PendingEntry | None) -> int:
    if not entry or not entry.content:
        return 0
    return entry.content.removesuffix(b"\n").count(b"\n") + 1


def _stored(entry: PendingEntry | None, blobs: BlobStore) -> FileState | None:
    if entry is None:
        return None
    blob = None if entry.content is None else blobs.put(entry.content)
    return FileState(blob, entry.mode, entry.link)


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except PatchError as error:
        raise type(error)(f"{clip(subject)}: {error}") from None
    except FileError as error:
        raise PatchError(f"{clip(subject)}: {error.problem}.") from error
    except OSError as error:
        raise PatchError(f"{clip(subject)}: {error.strerror}.") from error
