"""Readable differences between what was recorded and what happens today."""

from refold.runtime.history.replay.json_outline import outline
from refold.sandbox.checkpoints.unified_diff import hunks, lines_of


def diff_text(old: bytes, new: bytes, old_name: str = "recorded", new_name: str = "today") -> str:
    if old == new:
        return ""
    before, after = (lines_of(text.replace(b"\0", rb"\x00")) for text in (old, new))
    changes = b"".join(hunks(before, after)).decode(errors="replace")
    return f"--- {old_name}\n+++ {new_name}\n{changes}"


def diff_json(old: bytes, new: bytes, old_name: str = "recorded", new_name: str = "today") -> str:
    """By content. If that is the same, by the bytes, which then differ in spacing or escapes."""
    if by_content := diff_text(outline(old).encode(), outline(new).encode(), old_name, new_name):
        return by_content
    before, after = (text.replace(b",", b",\n") + b"\n" for text in (old, new))
    return diff_text(before, after, old_name, new_name)
