"""Which files an edit changed, and by how many lines. The contents are not kept."""

import re
from collections.abc import Iterable
from typing import Literal

from refold.events.values import PatchedFile
from refold.runtime.providers.wire import string
from refold.runtime.sharing.importers.fields import decoded
from refold.runtime.sharing.importers.transcript import ImportedCall

Action = Literal["added", "modified", "deleted", "moved"]

_SECTION = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)\n(?:\*\*\* Move to: (.+)\n)?", re.M)
_ACTIONS: dict[str, Action] = {"Add": "added", "Update": "modified", "Delete": "deleted"}


def edited(path: str, action: Action, diff: Iterable[str], moved_to: str = "") -> PatchedFile:
    """`diff` is the lines of its hunks."""
    signs = [line[:1] for line in diff]
    added, removed = signs.count("+"), signs.count("-")
    if moved_to:
        return PatchedFile(moved_to, "moved", added, removed, source=path)
    return PatchedFile(path, action, added, removed)


def whole(path: str, action: Action, content: str) -> PatchedFile:
    lines = len(content.splitlines())
    added, removed = (0, lines) if action == "deleted" else (lines, 0)
    return PatchedFile(path, action, added, removed)


def patched_by(call: ImportedCall) -> tuple[PatchedFile, ...]:
    """What an `apply_patch` call names, for files that record no more than the call."""
    request = call.request
    if request.name != "apply_patch":
        return ()
    patch = request.arguments if request.freeform else string(decoded(request.arguments), "input")
    pieces = _SECTION.split(patch)
    sections = (pieces[at : at + 4] for at in range(1, len(pieces), 4))
    return tuple(
        edited(path.strip(), _ACTIONS[verb], body.split("\n"), (moved_to or "").strip())
        for verb, path, moved_to, body in sections
    )
