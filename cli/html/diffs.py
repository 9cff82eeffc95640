"""Changed files as the page shows them, within a size that can still be attached to something."""

from collections.abc import Iterable

from msgspec import Struct

from refold.cli.present import formatting
from refold.events.errors import BlobError
from refold.events.secrets.known_keys import Secrets
from refold.events.store.blobs import BlobStore
from refold.events.views.audit import Author, File
from refold.runtime.history.unified_diff import file_diff

FILE_BYTES_MAX = 100_000
PAGE_BYTES_MAX = 5_000_000


class PageFile(Struct):
    path: str
    action: str
    by: Author
    diff: str = ""  # Its hunks.
    added: int = 0
    removed: int = 0
    note: str = ""


def withheld_file(path: str) -> PageFile:
    return PageFile(formatting.name(path), "changed", "agent", note="contents withheld")


class Diffs:
    """Unlike the log, the store keeps files as they were, so `keys` are masked here."""

    def __init__(self, blobs: BlobStore, keys: Secrets) -> None:
        self._blobs, self._keys, self._room = blobs, keys, PAGE_BYTES_MAX

    def of(self, files: Iterable[File]) -> list[PageFile]:
        """Folders are left out, as git leaves them out."""
        return [self._shown(file) for file in files if file.change.is_of_a_file]

    def _shown(self, file: File) -> PageFile:
        before, after = file.before, file.after
        action = "added" if before is None else "deleted" if after is None else "changed"
        shown = PageFile(formatting.name(file.path), action, file.by)
        try:
            patch = file_diff(file.change, self._blobs, binary=False)
        except BlobError:
            shown.note = "contents missing"
            return shown
        header, opening, rest = patch.partition(b"\n@@ ")
        hunks = opening + rest
        shown.added = hunks.count(b"\n+")
        shown.removed = hunks.count(b"\n-")
        if b"\nBinary files " in header:
            shown.note = "binary"
        elif before and after and before.mode and after.mode and before.mode != after.mode:
            shown.note = f"mode {before.mode:o} → {after.mode:o}"
        if len(hunks) > min(FILE_BYTES_MAX, self._room):
            shown.note = "too much to show; `refold diff` has it"
        else:
            self._room -= len(hunks)
            text = self._keys.mask(hunks.decode(errors="replace"))
            shown.diff = text.removeprefix("\n").removesuffix("\n")
        return shown
