"""JSON as indented lines, so that a request can be read, and two can be compared by line."""

import json
from collections.abc import Iterator
from typing import Any

from refold.events.log.lines import well_formed

_WIDTH = 120


def outline(encoded: bytes) -> str:
    try:
        return well_formed("".join(f"{line}\n" for line in _lines(json.loads(encoded), "", "")))
    except (ValueError, RecursionError):  # Someone else's log may hold anything.
        return encoded.decode(errors="replace") + "\n" if encoded else ""


def _lines(value: Any, label: str, indent: str) -> Iterator[str]:
    """`label` opens the first line, and `indent` any that follow."""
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
    """Whether it reads well on one line. The whole never does."""
    if not value:
        return True
    if not label:
        return False
    text = json.dumps(value, ensure_ascii=False)
    return len(label + text) <= _WIDTH and "\\n" not in text
