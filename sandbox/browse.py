"""Read and list files for the model, with size limits and only where it may look."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.sandbox.files.safe_read import list_folder
from refold.sandbox.git.ignores import Ignores

LINE_BYTES = 2**16  # The rest of a longer line is skipped.
READ_BYTES = 2**26  # The rest of a larger file is skipped.
_SNIFFED_BYTES = 8192


class Unreadable(RefoldError):
    """A path cannot be read. The message tells the model why."""


class Bounds(Struct, frozen=True):
    """The folders that may be read and the paths that may not. All are real and absolute.

    The first root is the workspace.
    """

    roots: tuple[str, ...]
    hidden: tuple[str, ...]

    def resolve(self, written: str) -> Path:
        """Return the real path after following links. Raise Unreadable if it is off limits."""
        if "\0" in written or len(written) > 4096:
            raise Unreadable("That is not a path.")
        spelled = os.path.join(self.roots[0], os.path.expanduser(written))
        path = Path(os.path.realpath(spelled))
        if self.hides(str(path)):
            raise Unreadable(f"{written} is hidden from you.")
        if not any(map(path.is_relative_to, self.roots)):
            raise Unreadable(f"{written} leads outside the project. Use a command to read there.")
        if not os.path.exists(path):
            raise Unreadable(f"There is no {written}.")
        return path

    def hides(self, path: str) -> bool:
        folded = f"{path.casefold()}/"  # Some file systems ignore case.
        above = [each for each in self.hidden if folded.startswith(f"{each.casefold()}/")]
        if not above:
            return False
        # A root that lies inside a hidden folder is an exception to it.
        roots = [root for root in self.roots if f"{path}/".startswith(f"{root}/")]
        return max(map(len, above)) >= max(map(len, roots), default=0)

    def name(self, path: Path) -> str:
        shown = path.relative_to(self.roots[0]) if path.is_relative_to(self.roots[0]) else path
        return os.fsencode(shown).decode(errors="backslashreplace").replace("\n", "\\n")

    def walk(
        self, start: Path, pattern: str, on_folder: Callable[[], None] = lambda: None
    ) -> Iterator[Path]:
        """Yield files and links in order, except those that git ignores. Follow no link."""
        if not start.is_dir():
            yield start
            return
        root = next(Path(root) for root in self.roots if start.is_relative_to(root))
        ignores, inside = Ignores(str(root)), start.relative_to(root).parts
        for depth in range(1, len(inside)):
            ignores.load("/".join(inside[:depth]))
        for name in self.names(str(root), "/".join(inside), ignores, on_folder):
            if not pattern or _fits(name, pattern):
                yield root / name

    def names(
        self, root: str, start: str, ignores: Ignores, on_folder: Callable[[], None]
    ) -> Iterator[str]:
        """Yield the same paths as `walk`. They and `start` are relative to `root`."""
        pending = [start]
        while pending:
            folder, folders = pending.pop(), []
            on_folder()
            if folder:
                ignores.load(folder)
            for entry in list_folder(os.path.join(root, folder)):
                name = f"{folder}/{entry.name}".lstrip("/")
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.name == ".git" or (self.hidden and self.hides(entry.path)):
                    continue
                if ignores.ignores(name, is_folder=is_folder):
                    continue
                if is_folder:
                    folders.append(name)
                else:
                    yield name
            pending += reversed(folders)


class TextFile:
    """The lines of a regular file that is not binary."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.cut_short = False

    def lines(self) -> list[str]:
        """Return the lines that iterating gives. A file within the limit is decoded at once."""
        if len(content := self._file.read(LINE_BYTES)) == LINE_BYTES:
            self._file.seek(0)
            return [line for line, _ in self]
        text = content.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r")
        return text.replace("\r\n", "\n").split("\n") if content else []

    def __iter__(self) -> Iterator[tuple[str, int]]:
        """Yield each line, cut to the limit, and the number of its bytes that were skipped."""
        read = 0
        while line := self._file.readline(LINE_BYTES):
            rest, passed = line, 0
            while len(rest) == LINE_BYTES and rest[-1:] != b"\n" and read + passed < READ_BYTES:
                rest = self._file.readline(LINE_BYTES)
                passed += len(rest)
            text = line.decode("utf-8" if read else "utf-8-sig", "replace")
            yield text.removesuffix("\n").removesuffix("\r"), passed
            read += len(line) + passed
            if read >= READ_BYTES:
                self.cut_short = True
                return


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """Open a text file by its real path, without following a link that appeared since."""
    try:
        if not stat.S_ISREG(mode := os.lstat(path).st_mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
            raise Unreadable(f"{path.name} is {kind}, so it was not read.")
        with open(_open_without_links(path.parts), "rb") as file:
            if b"\0" in file.read(_SNIFFED_BYTES):
                size = os.fstat(file.fileno()).st_size
                raise Unreadable(f"{path.name} is binary ({size:,} bytes), so it was not read.")
            file.seek(0)
            yield TextFile(file)
    except OSError as error:
        raise Unreadable(f"Cannot read {path.name}: {error.strerror}.") from error


def _open_without_links(names: Sequence[str]) -> int:
    passing = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open(names[0], passing)
    try:
        for name in names[1:-1]:
            above, folder = folder, os.open(name, passing, dir_fd=folder)
            os.close(above)
        return os.open(names[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)


def _fits(name: str, pattern: str) -> bool:
    """Match a pattern against the end of a path. `*` also matches `/`, so `**/` adds nothing."""
    return fnmatchcase(f"/{name}", "*/" + pattern.removeprefix("./").replace("**/", "*"))
