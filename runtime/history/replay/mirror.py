"""Keeping a temporary folder in step with the files that a recording describes."""

import os
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from msgspec.structs import replace

from refold.events.files import FileChange, FileState, decode_path, encode_path
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import Inventory, read_inventory
from refold.events.types import Checkpoint
from refold.runtime.history.replay.relocation import Relocation
from refold.runtime.history.scratch_copy import ScratchCopy
from refold.runtime.history.unified_diff import file_diff
from refold.sandbox.files.transaction import read_state, write_changes


class Mirror:
    """What commands build in ignored folders stays from call to call, as it did at the time."""

    def __init__(
        self, scratch: ScratchCopy, relocation: Relocation, recorded: BlobStore, own: BlobStore
    ) -> None:
        self._scratch, self._relocation = scratch, relocation
        self._recorded, self._own = recorded, own
        self._inventory = Inventory({}, {}, {})
        self._stale: set[str] = set()  # Where the folder may not match the inventory.
        self._built = False
        self.lacking: set[str] = set()  # What the session had, and the folder does not.

    def follow(self, checkpoint: Checkpoint) -> None:
        if checkpoint.manifest:
            self._stale.update(self._inventory.files)
            self._inventory = read_inventory(checkpoint.manifest, (), self._recorded)
            self._stale.update(self._inventory.files)
        for record in checkpoint.records:
            self._inventory.apply(record)
            self._stale.add(record.path)
        if checkpoint.call_id is None:
            gaps = (gap for gap in checkpoint.uncovered if gap.reason != "refold's own")
            self.lacking.update(gap.path for gap in gaps if not self._is_linked(gap.path))

    async def catch_up(self) -> None:
        """Make the folder as the recording has it, so that one difference causes no more."""
        paths, self._stale = sorted(filter(self._is_known, self._stale)), set()
        if self._built:
            changes = [
                FileChange(path, self._found(path), self._placed(path, self._own.put))
                for path in paths
                if self._diff(path) or self._is_folder(path) != self._has_folder(path)
            ]
            write_changes(self._scratch.folder, changes, self._own, through_links=False)
            return
        with self._own.batch() as put:
            files = {path: state for path in paths if (state := self._placed(path, put))}
        await self._scratch.move_to(files)
        self._built = True

    def differences(self, paths: Iterable[str]) -> dict[str, bytes]:
        """A patch from the recorded file to the folder's, for each of `paths` that differs."""
        # Bytecode holds its source's date, so it is never the same twice.
        known = sorted(
            {p for p in paths if self._is_known(p) and "__pycache__" not in p.split("/")}
        )
        self._stale.update(known)
        return {path: patch for path in known if (patch := self._diff(path))}

    def _is_known(self, path: str) -> bool:
        """Whether the recording says what is at `path`, even if that is nothing."""
        if self._is_linked(path):
            return False
        if state := self._inventory.files.get(path):
            if state.blob and state.blob not in self._recorded:
                self.lacking.add(path)  # An export left it out.
                return False
            return True
        above = map(str, PurePosixPath(path).parents)
        return self._inventory.uncovered.keys().isdisjoint((path, *above))

    def _is_linked(self, path: str) -> bool:
        return any(
            f"{path}/".startswith(f"{encode_path(linked)}/") for linked in self._scratch.linked
        )

    def _is_folder(self, path: str) -> bool:
        return (state := self._inventory.files.get(path)) is not None and state.is_folder

    def _has_folder(self, path: str) -> bool:
        return (state := self._found(path)) is not None and state.is_folder

    def _found(self, path: str) -> FileState | None:
        return read_state(self._scratch.folder, path, self._own.put)

    def _placed(self, path: str, put: Callable[[bytes], str]) -> FileState | None:
        """The recorded file, as the folder is to have it."""
        state = self._inventory.files.get(path)
        return _rewritten(state, self._recorded, self._relocation.moved, put)

    def _diff(self, path: str) -> bytes:
        recorded, found = self._inventory.files.get(path), self._found(path)
        if recorded == found:
            return b""
        contents: dict[str, bytes] = {}

        def hold(content: bytes) -> str:
            contents[name := str(len(contents))] = content
            return name

        before = _rewritten(recorded, self._recorded, self._relocation.restored, hold)
        after = _rewritten(found, self._own, self._relocation.restored, hold)
        return file_diff(FileChange(path, before, after), contents, binary=False)


def _rewritten(
    state: FileState | None,
    blobs: BlobStore,
    rewrite: Callable[[bytes], bytes],
    put: Callable[[bytes], str],
) -> FileState | None:
    if state is None:
        return None
    if state.link is not None:
        target = rewrite(os.fsencode(decode_path(state.link)))
        return replace(state, link=encode_path(os.fsdecode(target)))
    # Someone else's log must not make a program that runs with our rights.
    return FileState(state.blob and put(rewrite(blobs[state.blob])), (state.mode or 0) & 0o777)
