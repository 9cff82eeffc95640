"""Rule out, in one pass over a text, nearly all of the strings that a search would look for."""

import re
from collections.abc import Iterable, Set

from ahocorasick_rs import BytesAhoCorasick, MatchKind

# An escape can stand for these, and surrogates have no single encoding.
_UNRELIABLE = re.compile("[\n\r\t\\\\\ud800-\udfff]")
_UNICODE_ESCAPE = re.compile(rb"\\u([0-9a-fA-F]{4})")
_ANCHOR_BYTES = 48  # More would rule out little else, and cost memory.
_FEW = 128


class Prefilter:
    """Tells which literals a text may contain, as it stands or once it is `Unescaped`.

    It never misses one, so a search that skips the others finds exactly what it would have found.
    Every escape but `\\uXXXX` either stands for white space or only adds backslashes. So it is
    enough to look for a literal's anchor, its longest part without either, in the text without
    its backslashes. A `\\uXXXX` for a character of any literal rules nothing out. What is ruled
    out for a text is also ruled out for each part of that text.
    """

    def __init__(self, literals: Iterable[str]) -> None:
        self._all = frozenset(literals)
        self._characters = frozenset(_UNRELIABLE.sub("", "".join(self._all)))
        by_anchor: dict[bytes, list[str]] = {}
        for literal in self._all:
            anchor = max(_UNRELIABLE.split(literal), key=len).encode()[:_ANCHOR_BYTES]
            by_anchor.setdefault(anchor, []).append(literal)
        self._without_anchor = frozenset(by_anchor.pop(b"", ()))
        self._anchors, self._literals = BytesAhoCorasick(by_anchor), list(by_anchor.values())
        # Without overlapping matches, a few anchors are found three times as fast, with SIMD.
        is_few = len(by_anchor) <= _FEW
        self._any = BytesAhoCorasick(by_anchor, MatchKind.LeftmostFirst) if is_few else None

    def candidates(self, text: str | bytes) -> Set[str]:
        """Return the literals that cannot be ruled out. Bytes are taken as UTF-8."""
        if not self._literals:
            return self._without_anchor
        content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        bare = content.replace(b"\\", b"")
        if len(bare) < len(content) and (escapes := _UNICODE_ESCAPE.findall(content)):
            escaped = (chr(int(digits, 16)) for digits in set(escapes))
            if not self._characters.isdisjoint(escaped):
                return self._all
        if self._any and not self._any.find_matches_as_indexes(bare):
            return self._without_anchor
        matches = self._anchors.find_matches_as_indexes(bare, overlapping=True)
        found = {index for index, _, _ in matches}
        return self._without_anchor.union(*map(self._literals.__getitem__, found))
