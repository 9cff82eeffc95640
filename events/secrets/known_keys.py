"""Masking of known keys."""

import re
from collections.abc import Iterator, Mapping

# Shorter values are stand-ins for local servers ("none", "ollama"), and also ordinary words.
SHORTEST_KEY = 8
MASK_OPENING = "[masked "
_STARRED = re.compile(rf"{re.escape(MASK_OPENING)}\*+\]?")


class Secrets:
    def __init__(self, variable_by_key: Mapping[str, str]) -> None:
        keys = sorted(variable_by_key, key=len, reverse=True)  # One key may contain another.
        self._masks = {
            key: f"{MASK_OPENING}{variable_by_key[key]}]"
            for key in keys
            if len(key) >= SHORTEST_KEY
        }
        self.longest = max(map(len, self._masks), default=0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._masks)

    def mask(self, text: str) -> str:
        for key, mask in self._masks.items():
            text = text.replace(key, mask)
        return text

    def mask_in(self, text: str) -> str | None:
        """The first of our masks that `text` holds, be it ours, an export's or a purge's."""
        if starred := _STARRED.search(text):
            return starred[0]
        return next((mask for mask in self._masks.values() if mask in text), None)

    def open_ended(self, text: str) -> int:
        """How many of the last characters could be the start of a key."""
        for start in range(max(0, len(text) - self.longest + 1), len(text)):
            ending = text[start:]
            if any(key.startswith(ending) for key in self._masks):
                return len(ending)
        return 0


class MaskedStream:
    """Text that arrives in pieces, which may split a key between them."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held: list[str] = []

    def add(self, piece: str) -> None:
        self._held.append(piece)

    def take(self, *, last: bool = False) -> tuple[str, ...]:
        """The pieces that are safe to log. Their boundaries stay, unless they held a key."""
        pieces, self._held = self._held, []
        whole = "".join(pieces)
        if (masked := self._secrets.mask(whole)) != whole:
            pieces = masked.splitlines(keepends=True)
        doubtful = 0 if last else self._secrets.open_ended(masked)
        while doubtful > 0:
            self._held.insert(0, pieces.pop())
            doubtful -= len(self._held[0])
        return tuple(pieces)
