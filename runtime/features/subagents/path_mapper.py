"""A subagent's changes to its copy, as the same changes to the project."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from refold.events.files import FileChange, FileState, decode_path, encode_path
from refold.runtime.history.merge_back import Work
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.copies.copy_paths import out_of_copy
from refold.sandbox.files.safe_read import READ_BYTES_MAX
from refold.sandbox.files.transaction import FileError, read_state


class PathMapper:
    def __init__(self, context: ToolContext, copy: Path, linked: Collection[str]) -> None:
        self._context, self._project, self._copy = context, context.workspace, copy
        self._blobs = context.journal.blobs
        self._linked = {encode_path(self._project / decode_path(path)): path for path in linked}

    def of(self, work: Work) -> Work:
        changes = {
            change.path: self._change(change, is_by_product=change.path in work.by_products)
            for change in work.changes
        }
        left_out = []
        for gap in work.left_out:
            if gap.reason == "too large" and (state := self._stored(self._copy, gap.path)):
                before = changes[gap.path].before if gap.path in changes else None
                changes[gap.path] = FileChange(gap.path, before, state)
            elif os.path.lexists(self._copy / decode_path(gap.path)):
                left_out.append(gap)
        # A copy that is built again lacks what has been hidden since, which is no deletion.
        hidden = tuple(f"{path}/".casefold() for path in self._context.hidden_paths())
        kept = tuple(
            change
            for path, change in sorted(changes.items())
            if change.before != change.after
            and not f"{self._project}/{decode_path(path)}/".casefold().startswith(hidden)
        )
        return Work(kept, work.by_products, tuple(left_out))

    def _change(self, change: FileChange, *, is_by_product: bool) -> FileChange:
        before, after = change.before, change.after
        if not is_by_product:  # Else a test's scratch database could replace the user's.
            before, after = self._unlent(before), self._unlent(after)
        return FileChange(change.path, before, after and self._leading_home(after))

    def _unlent(self, state: FileState | None) -> FileState | None:
        """To move, copy or replace the link to a lent file is to do so to the file."""
        path = state and self._linked.get(state.link or "")
        return (self._stored(self._project, path) if path else None) or state

    def _leading_home(self, state: FileState) -> FileState:
        """Paths into the copy would soon lead nowhere."""
        if state.link:
            link = out_of_copy(decode_path(state.link), self._project, self._copy)
            return FileState(link=encode_path(link))
        if state.blob and b"\0" not in (content := self._blobs[state.blob]):
            text = os.fsdecode(content)
            if (moved := out_of_copy(text, self._project, self._copy)) != text:
                return FileState(self._blobs.put(os.fsencode(moved)), state.mode)
        return state

    def _stored(self, folder: Path, path: str) -> FileState | None:
        """A regular file that no checkpoint holds, if a patch can."""
        with suppress(OSError, FileError):
            if os.lstat(folder / decode_path(path)).st_size <= READ_BYTES_MAX:
                state = read_state(folder, path, self._blobs.put)
                return state if state and state.blob else None
        return None
