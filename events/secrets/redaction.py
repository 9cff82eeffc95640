"""Replace spans of text with masks of the same length, in characters and in bytes.

So a text that was joined for a search can be split again at the same places, and no offset or token
estimate in a log changes.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable

from refold.events.lazy_regex import lazy_regex

MASK_OPENING = "[masked "

Span = tuple[int, int]

_ESCAPE = lazy_regex(r"\\\\*+(u[0-9a-fA-F]{4}|.?)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "": "\\"}
_FILLS = "*·•🔒"  # By length in UTF-8.
_HIDDEN = lazy_regex(r"[^\r\n]")


class Unescaped:
    """Text without its backslash escapes, however many layers of JSON and shell added them."""

    def __init__(self, original: str) -> None:
        self._original = original
        self.text = _unescaped(original) if "\\" in original else original

    def in_original(self, spans: Iterable[Span]) -> list[Span]:
        """Map spans to the original text. Each covers whole escapes, so JSON stays valid."""
        spans = list(spans)
        places: list[int] = []
        shifts = [0]
        for escape in _ESCAPE.finditer(self._original) if spans else ():
            places.append(escape.start() - shifts[-1])
            shifts.append(shifts[-1] + len(escape[0]) - 1)
        return [
            (start + shifts[bisect_left(places, start)], stop + shifts[bisect_left(places, stop)])
            for start, stop in spans
        ]


def _unescaped(text: str) -> str:
    # A call for each escape is slow, so the common ones are replaced in bulk first.
    while "\\\\" in text:
        text = text.replace("\\\\", "\\")
    text = text.replace("\\n", "\n").replace("\\t", "\t").replace('\\"', '"')
    return _ESCAPE.sub(_unescape, text)


def _unescape(escape: re.Match[str]) -> str:
    name = escape[1]
    return chr(int(name[1:], 16)) if len(name) > 1 else _ESCAPED.get(name, name)


def merged(spans: Iterable[Span]) -> list[Span]:
    apart: list[Span] = []
    for start, stop in sorted(spans):
        if apart and start <= apart[-1][1]:
            apart[-1] = apart[-1][0], max(stop, apart[-1][1])
        else:
            apart.append((start, stop))
    return apart


def masked(text: str, spans: Iterable[Span]) -> str:
    pieces: list[str] = []
    done = 0
    for start, stop in merged(spans):
        pieces += text[done:start], mask_for(text[start:stop])
        done = stop
    return "".join((*pieces, text[done:]))


def mask_for(secret: str) -> str:
    fill = _HIDDEN.sub(lambda found: _FILLS[len(found[0].encode(errors="replace")) - 1], secret)
    if fill.startswith("*" * (len(MASK_OPENING) + 2)) and fill.endswith("*"):
        return f"{MASK_OPENING}{fill[len(MASK_OPENING) : -1]}]"
    return fill


def as_text(content: bytes) -> str:
    """Decode any bytes for searching, so that `as_bytes` restores them exactly."""
    return content.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
