"""One file's change as a view record: its patch, its status and its line counts."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from refold.cli.output import Line
from refold.cli.present.formatting import DIFF_STYLES

Status = Literal["added", "deleted", "modified"]


class FileDiff(Struct, frozen=True):
    """One file's change. `refold diff --json` prints these fields."""

    path: str
    status: Status
    added: int
    removed: int
    binary: bool
    patch: str

    @classmethod
    def parse(cls, path: str, patch: str) -> "FileDiff":
        """Read one path's patch in git's format. The caller must have masked any keys in it."""
        # A file that became a link has two sections: a deletion and an addition.
        hunks = "".join(part.partition("\n@@")[2] for part in patch.split("\ndiff --git "))
        is_new, is_gone = "\nnew file mode" in patch, "\ndeleted file mode" in patch
        status: Status = "modified" if is_new == is_gone else "added" if is_new else "deleted"
        counts = hunks.count("\n+"), hunks.count("\n-")
        return cls(path, status, *counts, "\nBinary files " in patch, patch)

    @property
    def hunks(self) -> str:
        """The patch without its header."""
        _, start, rest = self.patch.partition("\n@@ ")
        return (start + rest).removeprefix("\n").removesuffix("\n")

    def styled_lines(self) -> Iterator[Line]:
        in_hunk = False
        for line in self.patch.removesuffix("\n").split("\n"):
            in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
            yield line, DIFF_STYLES.get(line[:1]) if in_hunk else "bold"
