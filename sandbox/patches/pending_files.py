"""Hold a patch's changes in memory while it is planned, and check the paths that it names."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from refold.events.files import decode_path, encode_path
from refold.sandbox.files.transaction import read_state
from refold.sandbox.patches import limits
from refold.sandbox.patches.errors import OutsideWorkspace, PatchError

_LINKS_FOLLOWED = 40


@dataclass(frozen=True)
class PendingEntry:
    """A file (`content`, `mode`), a symbolic link (`link`) or a folder (`mode` alone)."""

    content: bytes | None = None
    mode: int | None = None
    link: str | None = None

    @property
    def is_folder(self) -> bool:
        return self.content is None and self.link is None


class PendingFiles:
    def __init__(self, workspace: Path, folder: Path | None, hidden: Sequence[Path]) -> None:
        self.root = Path(os.path.realpath(workspace))
        self._folder = self.root / (folder or "")
        self._git = Path(os.path.realpath(self.root / ".git"))
        # These are compared without case, because some file systems ignore it.
        self._hidden = [
            Path(spell(self.root / path).casefold())
            for path in hidden
            for spell in (os.path.abspath, os.path.realpath)
        ]
        self.before: dict[Path, PendingEntry | None] = {}
        self.after: dict[Path, PendingEntry | None] = {}
        self._bytes_read = 0

    def name(self, path: Path) -> str:
        return encode_path(path.relative_to(self.root))

    def resolve(self, written: str, *, follow: bool) -> Path:
        """Return the real path for a path in a patch. `follow` also follows a final link."""
        if not written or written.endswith("/") or min(written) < " ":
            raise PatchError("that is not a file's path.")
        if len(written) > limits.PATH_CHARACTERS:
            raise PatchError(f"the path is over {limits.PATH_CHARACTERS} characters long.")
        if written.count("/") >= limits.PATH_DEPTH:
            raise PatchError(f"the path is over {limits.PATH_DEPTH} names deep.")
        if written.startswith("~/"):
            raise PatchError("'~' is not expanded. Give a path relative to the workspace.")
        path, links = Path("/"), 0
        pending = [*reversed((self._folder / written).parts)]
        while pending:
            name = pending.pop()
            path = path.parent if name == ".." else path / name
            if (pending or follow) and (target := self._link_at(path)) is not None:
                self._refuse_protected(path)
                links += 1
                if links > _LINKS_FOLLOWED:
                    raise PatchError("its symbolic links form a loop.")
                path = path.parent
                pending += reversed(Path(target).parts)
        if not path.is_relative_to(self.root):
            how = "a symbolic link leads it" if links else "it is"
            raise OutsideWorkspace(
                f"{how} outside the workspace, and patches change only files inside."
            )
        self._refuse_protected(path)
        return path

    def _link_at(self, path: Path) -> str | None:
        if path in self.after:
            entry = self.after[path]
            return decode_path(entry.link) if entry and entry.link else None
        return os.readlink(path) if os.path.islink(path) and not self._is_replaced(path) else None

    def _is_replaced(self, path: Path) -> bool:
        """Return whether the patch replaced a parent, so that the disk is out of date here."""
        return any(above and not above.is_folder for above in map(self.before.get, path.parents))

    def _refuse_protected(self, path: Path) -> None:
        if not path.is_relative_to(self.root):
            return
        folded = Path(str(path).casefold())
        if ".git" in folded.parts[len(self.root.parts) :] or path.is_relative_to(self._git):
            raise PatchError("patches never change git's own files. Use a git command.")
        if any(map(folded.is_relative_to, self._hidden)):
            raise PatchError("this path is hidden from you, so it cannot be read or changed.")

    def get(self, path: Path) -> PendingEntry | None:
        if path not in self.after:
            if len(self.after) >= limits.PATHS:
                raise PatchError(f"the patch touches over {limits.PATHS:,} paths. Split it up.")
            self.before[path] = self.after[path] = self._read(path)
        return self.after[path]

    def _read(self, path: Path) -> PendingEntry | None:
        if path == self.root:
            return PendingEntry(mode=stat.S_IMODE(path.stat().st_mode))
        if os.path.lexists(path) and not self._is_replaced(path):
            self._count(path.lstat().st_size)
        contents: list[bytes] = []

        def keep(content: bytes) -> str:
            contents.append(content)
            return ""

        state = read_state(self.root, self.name(path), keep)
        return (
            PendingEntry(contents[0] if contents else None, state.mode, state.link)
            if state
            else None
        )

    def _count(self, size: int) -> None:
        self._bytes_read += size
        if size > limits.FILE_BYTES:
            raise PatchError(f"it is over {limits.FILE_BYTES // limits.MB} MB. Use a command.")
        if self._bytes_read > limits.TOTAL_BYTES:
            total = limits.TOTAL_BYTES // limits.MB
            raise PatchError(f"the patch's files come to over {total} MB. Split it up.")

    def create(self, path: Path, entry: PendingEntry) -> None:
        """Put `entry` at a free path, making the folders above it."""
        inherited = 0
        for folder in reversed(path.relative_to(self.root).parents):
            found = self.get(self.root / folder)
            if found is None:
                self.after[self.root / folder] = PendingEntry(mode=0o777 & ~self.umask | inherited)
            elif found.is_folder:
                inherited = (found.mode or 0) & stat.S_ISGID
            else:
                raise PatchError("a file is in the way of the folder that it would go in.")
        self.after[path] = entry

    @cached_property
    def umask(self) -> int:
        mask = os.umask(0o077)  # It can be read only by setting it.
        os.umask(mask)
        return mask
