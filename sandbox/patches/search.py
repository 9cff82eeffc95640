"""Find runs of whole lines in a file, in linear time even if the lines repeat."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

from refold.sandbox.patches.errors import readable
from refold.sandbox.patches.limits import SearchBudget

_PLAIN_PUNCTUATION = {
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    **dict.fromkeys(range(0x2018, 0x201C), "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **dict.fromkeys([0xA0, *range(0x2002, 0x200B), 0x202F, 0x205F, 0x3000], " "),
}
_WORD = re.compile(r"\w+")
_CHARACTERS_PER_LINE_OF_EFFORT = 200  # Scanning this much text costs as much as visiting one line.


def _folded(line: str) -> str:
    return (line if line.isascii() else readable(line).translate(_PLAIN_PUNCTUATION)).strip()


# From strict to lenient. Each ignores only differences in spacing or punctuation style.
NORMALIZERS: tuple[Callable[[str], str], ...] = (str, str.rstrip, str.strip, _folded)


class LineMatcher:
    """Searches a file's lines after normalizing them. It computes nothing until first used."""

    def __init__(
        self,
        lines: list[str],
        normalize: Callable[[str], str],
        sought: set[str],
        budget: SearchBudget,
    ) -> None:
        self._lines, self._normalize, self._sought, self._budget = lines, normalize, sought, budget

    @cached_property
    def _keys(self) -> list[str]:
        self._budget.spend(len(self._lines))
        return list(map(self._normalize, self._lines))

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {self._normalize(line): [] for line in self._sought}
        for index, key in enumerate(self._keys):
            if key in places:
                places[key].append(index)
        return places

    @cached_property
    def _text(self) -> str:
        return _joined(self._keys)

    def matches(self, block: list[str], index: int) -> bool:
        return index >= 0 and self._keys[index : index + len(block)] == [
            *map(self._normalize, block)
        ]

    def find(self, block: list[str], start: int) -> Iterator[int]:
        """Yield every index from `start` at which the block begins."""
        keys = [*map(self._normalize, block)]
        offset = min(range(len(keys)), key=lambda offset: len(self._places[keys[offset]]))
        places = self._places[keys[offset]]
        candidates = range(bisect_left(places, start + offset), len(places))
        if len(candidates) * len(keys) > 4 * len(self._keys):
            # Even the rarest line is common. `str.find` stays linear, and the loop below does not.
            yield from (index for index, _ in self._scan(_joined(keys)) if index >= start)
            return
        for candidate in candidates:
            self._budget.spend(len(keys))
            index = places[candidate] - offset
            if self._keys[index : index + len(keys)] == keys:
                yield index

    def find_words(self, words: str, start: int) -> Iterator[int]:
        """Yield every line from `start` that contains `words` as whole words."""
        needle, text, previous = self._normalize(words), self._text, -1
        for lines_before, at in self._scan(needle):
            edges = text[at - 1 : at + 1], text[at + len(needle) - 1 : at + len(needle) + 1]
            if lines_before > max(start, previous) and not any(map(_WORD.fullmatch, edges)):
                previous = lines_before
                yield lines_before - 1

    def _scan(self, needle: str) -> Iterator[tuple[int, int]]:
        """Yield the number of line breaks before each occurrence, and its offset."""
        text, breaks, counted = self._text, 0, 0
        self._budget.spend(len(text) // _CHARACTERS_PER_LINE_OF_EFFORT)
        at = text.find(needle)
        while at >= 0:
            self._budget.spend(4 + len(needle) // 4)
            breaks, counted = breaks + text.count("\n", counted, at), at
            yield breaks, at
            at = text.find(needle, at + 1)

    def nearest(self, block: list[str]) -> int | None:
        """Return where the closest match begins. It is shown in errors, and never edited."""
        votes: dict[int, float] = {}
        for offset, key in enumerate(map(self._normalize, block[:1000])):
            places = self._places[key]
            for place in places[:200] if _WORD.search(key) else ():
                votes[place - offset] = votes.get(place - offset, 0) + 1 / len(places)
        if votes:
            return max(votes, key=votes.__getitem__)
        offset = max(range(len(block)), key=lambda offset: len(block[offset].strip()))
        index = self._most_alike(self._normalize(block[offset]))
        return None if index is None else index - offset

    def _most_alike(self, line: str) -> int | None:
        from difflib import get_close_matches

        width = 200  # Bounds the cost of comparing two lines.
        words = set(_WORD.findall(line[:width]))
        shared = Counter(
            {key: len(words.intersection(_WORD.findall(key[:width]))) for key in self._keys}
        )
        shortlist = {key[:width]: key for key, _ in shared.most_common(50)}
        best = get_close_matches(line[:width], shortlist, n=1, cutoff=0.3)
        return self._keys.index(shortlist[best[0]]) if best else None


def _joined(lines: list[str]) -> str:
    return "\n".join(["", *lines, ""])
