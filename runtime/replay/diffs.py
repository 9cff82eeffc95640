"""Readable differences between what was recorded and what happens today."""

from refold.events.files import FileChange, FileState
from refold.runtime.changes.unified import file_diff
from refold.runtime.replay.outline import outline


def diff_text(old: bytes, new: bytes, old_name: str = "recorded", new_name: str = "today") -> str:
    if old == new:
        return ""
    # As text, even if it holds a NUL.
    contents = {"old": old.replace(b"\0", rb"\x00"), "new": new.replace(b"\0", rb"\x00")}
    patch = file_diff(FileChange("text", FileState("old"), FileState("new")), contents)
    hunks = patch[patch.find(b"\n@@") :].decode(errors="replace")
    return f"--- {old_name}\n+++ {new_name}{hunks}"


def diff_json(old: bytes, new: bytes, old_name: str = "recorded", new_name: str = "today") -> str:
    """By content. If that is the same, by the bytes, which then differ in spacing or escapes."""
    names = old_name, new_name
    return diff_text(outline(old).encode(), outline(new).encode(), *names) or diff_text(
        old.replace(b",", b",\n") + b"\n", new.replace(b",", b",\n") + b"\n", *names
    )
