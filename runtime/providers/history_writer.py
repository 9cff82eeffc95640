"""Encode a request's history entry by entry, so that each request extends the one before."""

from collections.abc import Sequence

import msgspec

from refold.runtime.providers.wire import Json

_encode = msgspec.json.Encoder().encode
_MESSAGE_END = b'"}'
# What goes between two messages that may not follow each other, by the second one's role.
_BRIDGES = {
    "user": {"role": "assistant", "content": "(continuing)"},
    "assistant": {"role": "user", "content": "(continue)"},
}


class HistoryWriter:
    """Writes the elements of a JSON array, with the commas between them."""

    def __init__(self, is_empty: bool) -> None:
        self._comma = b"" if is_empty else b","

    def add(self, entries: Sequence[Json]) -> bytes:
        comma, self._comma = self._comma, b","
        return comma + _encode(entries)[1:-1]

    def end(self) -> bytes:
        """Return what must come before the array's closing bracket."""
        return b""


class AlternatingWriter(HistoryWriter):
    """Makes user and assistant messages take turns, as many chat templates require.

    Consecutive user messages are merged. To do that without changing bytes that were already
    written, the text of the latest user message is left open until the next entry.
    """

    def __init__(self, is_empty: bool) -> None:
        super().__init__(is_empty)
        self._last_role = "assistant"
        self._is_open = False

    def add(self, entries: Sequence[Json]) -> bytes:
        return b"".join(map(self._add_one, entries))

    def end(self) -> bytes:
        return _MESSAGE_END if self._is_open else b""

    def _add_one(self, entry: Json) -> bytes:
        role = entry["role"]
        is_user_text = role == "user" and isinstance(entry["content"], str)
        if is_user_text and self._is_open:
            return _encode("\n\n" + entry["content"])[1:-1]
        clashes = (self._last_role, role) in (
            ("user", "user"),
            ("tool", "user"),
            ("assistant",) * 2,
        )
        written = self.end() + super().add([_BRIDGES[role], entry] if clashes else [entry])
        self._last_role, self._is_open = role, is_user_text
        return written.removesuffix(_MESSAGE_END) if is_user_text else written
