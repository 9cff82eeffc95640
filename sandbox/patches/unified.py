"""Split a unified diff into its files. The hunks are parsed like those of any other patch."""

import codecs
import re
from dataclasses import dataclass, field

from refold.sandbox.patches.errors import PatchError, clip

_STARTS = ("diff ", "--- ", "Index: ")
_REMARKS = ("index ", "similarity index ", "dissimilarity index ", "====")
_COUNTS = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_NO_FILE = "/dev/null"


@dataclass
class FileDiff:
    old: str | None = ""  # None if the file is new.
    new: str | None = ""  # None if the file is deleted.
    executable: bool = False
    body: list[tuple[int, str]] = field(default_factory=list)  # Each line with its number.


def starts_a_diff(line: str) -> bool:
    return line.startswith(_STARTS)


def split_diff(lines: list[tuple[int, str]]) -> list[FileDiff]:
    files = [FileDiff()]
    has_names = False  # Whether the last file's `---` and `+++` lines have been read.
    left = (0, 0)  # The old and new lines that the hunk's header still promises.
    position = 0
    while position < len(lines):
        (number, line), file = lines[position], files[-1]
        following = [text for _, text in lines[position + 1 : position + 3]]
        position += 1
        if line.startswith(("diff ", "Index: ")):
            path = _same_path_twice(line.removeprefix("diff --git "))
            files.append(FileDiff(path, path))
            has_names, left = False, (0, 0)
        elif _is_header(line, following, left):
            if has_names:
                files.append(file := FileDiff())
            _read_names(file, _path(line[4:]), _path(following[0][4:]))
            has_names, left, position = True, (0, 0), position + 1
        elif has_names:
            if counts := _COUNTS.match(line):
                left = int(counts[1] or 1), int(counts[2] or 1)
            elif not line.startswith("\\"):
                left = left[0] - (line[:1] != "+"), left[1] - (line[:1] != "-")
            file.body.append((number, line))
        elif line.strip() and not line.startswith(_REMARKS):
            _read_git_header(file, number, line)
    files = [file for file in files if file != FileDiff()]
    if not files or not all(
        file.old != "" != file.new and (file.old or file.new) for file in files
    ):
        raise PatchError("Start each file of a diff with '--- a/PATH', '+++ b/PATH' and '@@'.")
    return files


def _is_header(line: str, following: list[str], left: tuple[int, int]) -> bool:
    """Tell a file's names from a hunk that ends by changing `-- x` to `++ y`."""
    if len(following) < 2 or (line[:4], following[0][:4], following[1][:2]) != (
        "--- ",
        "+++ ",
        "@@",
    ):
        return False
    old, new = _path(line[4:]).removeprefix("a/"), _path(following[0][4:]).removeprefix("b/")
    # A model's counts are often wrong, so they decide only if the names do not.
    return old == new or _NO_FILE in (old, new) or left != (1, 1)


def _read_names(file: FileDiff, old: str, new: str) -> None:
    if old.startswith(("a/", _NO_FILE)) and new.startswith(("b/", _NO_FILE)):
        old, new = old.removeprefix("a/"), new.removeprefix("b/")
    elif _NO_FILE not in (old, new) and not file.old:
        old = new  # As in `diff -u app.py.orig app.py`.
    file.old, file.new = (None if path == _NO_FILE else path for path in (old, new))


def _read_git_header(file: FileDiff, number: int, line: str) -> None:
    match line.split(" ", 2):
        case ["rename", "from", path]:
            file.old = _path(path)
        case ["rename", "to", path]:
            file.new = _path(path)
        case ["new", "file", "mode 100644" | "mode 100755" as mode]:
            file.old, file.executable = None, mode.endswith("755")
        case ["deleted", "file", _]:
            file.new = None
        case _:
            raise PatchError(
                f"Line {number} of the diff, {clip(line)!r}: expected '--- a/PATH', '+++ b/PATH' "
                "and '@@'. For modes, copies, links and binary files, use a command."
            )


def _same_path_twice(paths: str) -> str:
    """Return the path in "a/PATH b/PATH", or "" if the two differ. It may contain spaces."""
    middle = len(paths) // 2
    old, new = _path(paths[:middle]), _path(paths[middle + 1 :])
    return old[2:] if (old[:2], new[:2]) == ("a/", "b/") and old[2:] == new[2:] else ""


def _path(text: str) -> str:
    path = text.split("\t")[0].strip()  # A time may follow a tab.
    if len(path) > 1 and path[0] == path[-1] == '"':
        try:
            return codecs.escape_decode(path[1:-1].encode())[0].decode()
        except ValueError:
            raise PatchError(f"The path {clip(path)} is not quoted as git does it.") from None
    return path
