"""Format text and JSON as readable lines, and show the differences between two versions."""

import json
from collections.abc import Iterator
from typing import Any

from refold.events.log.lines import well_formed
from refold.sandbox.checkpoints.unified_diff import hunks, lines_of

_WIDTH = 120


def diff_text(old: bytes, new: bytes, old_name: str = "recorded", new_name: str = "today") -> str:
    if old == new:
        return ""
    before, after = (lines_of(text.replace(b"\0", rb"\x00")) for text in (old, new))
    changes = b"".join(hunks(before, after)).decode(errors="replace")
    return f"--- {old_name}\n+++ {new_name}\n{changes}"


def diff_json(old: bytes, new: bytes, old_name: str = "recorded", new_name: str = "today") -> str:
    """Diff two JSON texts by content, or by bytes if only spacing or escapes differ."""
    if by_content := diff_text(outline(old).encode(), outline(new).encode(), old_name, new_name):
        return by_content
    before, after = (text.replace(b",", b",\n") + b"\n" for text in (old, new))
    return diff_text(before, after, old_name, new_name)


def outline(encoded: bytes) -> str:
    """Format JSON as indented lines, so that a request can be read and compared by line."""
    try:
        return well_formed("".join(f"{line}\n" for line in _lines(json.loads(encoded), "", "")))
    except (ValueError, RecursionError):  # Someone else's log may hold anything.
        return encoded.decode(errors="replace") + "\n" if encoded else ""


def _lines(value: Any, label: str, indent: str) -> Iterator[str]:
    """Yield the lines of a value. The first starts with `label`, and the rest with `indent`."""
    if isinstance(value, str) and "\n" in value:
        yield label.rstrip()
        for line in value.split("\n"):
            yield f"{indent}| {line}" if line else f"{indent}|"
    elif isinstance(value, list) and not _fits(value, label):
        yield label.rstrip()
        for item in value:
            yield from _lines(item, f"{indent}- ", f"{indent}  ")
    elif isinstance(value, dict) and not _fits(value, label):
        if label.endswith(": "):  # After a dash, the first field can share the line.
            yield label.rstrip()
            label = indent
        for name, item in value.items():
            yield from _lines(item, f"{label}{name}: ", f"{indent}  ")
            label = indent
    else:
        yield label + json.dumps(value, ensure_ascii=False)


def _fits(value: list[Any] | dict[str, Any], label: str) -> bool:
    """Return whether a nested value is short enough for one line."""
    if not value:
        return True
    if not label:
        return False
    text = json.dumps(value, ensure_ascii=False)
    return len(label + text) <= _WIDTH and "\\n" not in text
