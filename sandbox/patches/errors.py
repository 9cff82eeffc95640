"""Errors for a rejected patch, and helpers that quote a bounded amount of text in them."""

from collections.abc import Sequence

from refold.events.errors import RefoldError

_QUOTED_CHARACTERS = 160


class PatchError(RefoldError):
    """The whole patch was rejected. The message tells the model what is wrong and what to do."""


class OutsideWorkspace(PatchError):
    """The patch names a path outside the workspace."""


def readable(text: str) -> str:
    """Show bytes that are not UTF-8 the way a command's output shows them."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def clip(text: str) -> str:
    return readable(text[:_QUOTED_CHARACTERS]) + ("…" if len(text) > _QUOTED_CHARACTERS else "")


def excerpt(lines: Sequence[str], start: int, stop: int) -> str:
    shown = range(max(start, 0), min(stop, len(lines)))
    return "\n".join(f"{index + 1:>6}| {clip(lines[index])}" for index in shown)
