"""Finding the lines of some files in other text, whatever a patch or `grep` put round them."""

import re
from collections.abc import Iterator, Set

from refold.events.secrets.redactor import Span, Unescaped

_FEW = 50  # Looking for each of so many is quicker than cutting a text into words.
_WORD = re.compile(r"\w+")
# A line from its first word on. Long ones are cut up, which bounds the work done at each word.
_PHRASE = re.compile(r"\w.{0,80}\w*(?:.{0,12}$)?", re.MULTILINE)


def phrases_of(text: str, shortest: int) -> set[str]:
    found = (phrase.rstrip(" \t\r\\") for phrase in _PHRASE.findall(Unescaped(text).text))
    return {phrase for phrase in found if len(phrase) >= shortest}


class Phrases:
    def __init__(self, phrases: Set[str]) -> None:
        self._phrases = phrases
        self._lengths: dict[str, set[int]] = {}  # By first word.
        for phrase in phrases:
            if word := _WORD.match(phrase):
                self._lengths.setdefault(word[0], set()).add(len(phrase))

    def spans(self, text: str) -> list[Span]:
        if not self._phrases:
            return []
        plain = Unescaped(text)
        return plain.in_original(self._places(plain.text))

    def found_in(self, text: str) -> set[str]:
        plain = Unescaped(text).text if self._phrases else ""
        return {plain[start:stop] for start, stop in self._places(plain)}

    def _places(self, text: str) -> Iterator[Span]:
        if len(self._phrases) <= _FEW and not any(phrase in text for phrase in self._phrases):
            return
        if self._lengths.keys().isdisjoint(_WORD.findall(text)):
            return
        for word in _WORD.finditer(text):
            start = word.start()
            for length in self._lengths.get(word[0], ()):
                phrase = text[start : start + length]
                if len(phrase) == length and phrase in self._phrases:
                    yield start, start + length
