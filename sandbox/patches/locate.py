"""Find the one place in a file where a hunk applies. Raise an error instead of guessing."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

from refold.sandbox.patches.errors import PatchError, clip, excerpt
from refold.sandbox.patches.limits import SearchBudget
from refold.sandbox.patches.search import NORMALIZERS, LineMatcher
from refold.sandbox.patches.sections import Hunk, HunkLine

_FIRST_WORD = re.compile(r"\w+|\S")
_AFTER_NAME = re.compile(r"[(<:={\[]")
_Finder = Callable[[int], Iterator[int]]  # Yields the matches from a given line on.


def indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


class _Scope:
    """The lines under an anchor: its indented body, or else all up to the next similar line."""

    def __init__(self, lines: list[str], anchor: int, budget: SearchBudget) -> None:
        self._lines, self._anchor, self._budget = lines, anchor, budget
        self._rest = self._body()
        self._last = anchor

    def holds(self, index: int) -> bool:
        while self._last < index and (following := next(self._rest, None)) is not None:
            self._budget.spend(2)
            self._last = following
        return index <= self._last

    def _body(self) -> Iterator[int]:
        head = self._lines[self._anchor]
        depth, kind = len(indentation(head)), _FIRST_WORD.search(head)
        indented = None
        for index in range(self._anchor + 1, len(self._lines)):
            line = self._lines[index]
            # Brackets at the head's own depth continue it: `) -> int:`, or `{` on its own line.
            if (word := _FIRST_WORD.search(line)) and word[0] not in ")]{}":
                deeper = word.start() > depth
                indented = deeper if indented is None else indented
                alike = kind is not None and word[0] == kind[0]
                if word.start() < depth or (not deeper and (indented or alike)):
                    return
            yield index


class Placer:
    """Places a section's hunks in order. Each is matched against the file before any of them."""

    def __init__(self, lines: list[str], hunks: list[Hunk], budget: SearchBudget) -> None:
        sought = {text for hunk in hunks for text in (*hunk.old, *hunk.anchors, hunk.heading)}
        self._lines, self._sought, self._budget = lines, sought, budget
        self._matchers = [
            LineMatcher(lines, normalize, sought, budget) for normalize in NORMALIZERS
        ]
        self._scopes: dict[int, _Scope] = {}
        self._cursor = 0
        self._text_end = next((n for n in range(len(lines), 0, -1) if lines[n - 1].strip()), 0)
        self._removed = bytearray(len(lines))

    def place(self, hunk: Hunk) -> tuple[int, Hunk]:
        """Return the index of the hunk's first old line, and the hunk as it matched."""
        places = self._places(hunk)
        matched = hunk if places else _without_last_blanks(hunk)
        if not places and matched != hunk:
            places = self._places(matched)
        if not places and (places := self._places_ignoring_blanks(hunk)) and len(places) == 1:
            matched = self._with_real_blanks(hunk, places[0])
            places = places if self._is_unedited(places[0], len(matched.old)) else []
        if not places:
            raise self._no_match(hunk)
        if len(places) > 1:
            raise self._ambiguous(hunk, places)
        index = places[0]
        self._cursor = index + len(matched.old)
        for sign, _ in matched.lines:
            if sign == "-":
                self._removed[index] = True
            if sign != "+":
                index += 1
            if sign != " ":
                self._cursor = index  # The next hunk may share this one's trailing context.
        return places[0], matched

    def _places(self, hunk: Hunk) -> list[int]:
        old = hunk.old
        anchors, scope, is_rough = self._follow_anchors(hunk)
        if not old:
            if anchors and not hunk.at_end and (hunk.anchors or hunk.hint is None):
                return [anchor + 1 for anchor in anchors]
            end = len(self._lines)
            return [end if hunk.at_end or hunk.hint is None else min(hunk.hint, end)]
        if hunk.at_end:
            ends = (len(self._lines) - len(old), self._text_end - len(old))
            return [at for each in self._matchers for at in ends if self._fits(each, old, at)][:1]
        # Models often repeat the anchor among the context lines.
        start = max(anchors[0] - len(old) + 1, 0) if anchors else 0
        finders = [partial(self._find_unedited, matcher, old) for matcher in self._matchers]
        places = self._choose(finders, start, scope)
        if is_rough:
            places = [place for place in places if self._is_under(anchors, place, len(old))]
        if places and hunk.hint is not None and not (hunk.anchors and len(places) == 1):
            # Line numbers are often wrong, so they only choose between equally good places.
            matcher = next(each for each in self._matchers if each.matches(old, places[0]))
            if self._fits(matcher, old, hunk.hint):
                return [hunk.hint]
        if not places and hunk.heading:
            return self._places(replace(hunk, heading=""))
        return places

    def _is_under(self, anchors: list[int], place: int, length: int) -> bool:
        return any(at < place + length and self._scope_of(at).holds(place) for at in anchors)

    def _scope_of(self, anchor: int) -> _Scope:
        return self._scopes.setdefault(anchor, _Scope(self._lines, anchor, self._budget))

    @cached_property
    def _filled(self) -> tuple[list[int], LineMatcher]:
        """The indexes of the lines that are not blank, and a matcher for only those lines."""
        indexes = [index for index, line in enumerate(self._lines) if line.strip()]
        lines = [self._lines[index] for index in indexes]
        return indexes, LineMatcher(lines, NORMALIZERS[-1], self._sought, self._budget)

    def _places_ignoring_blanks(self, hunk: Hunk) -> list[int]:
        old = [line for line in hunk.old if line.strip()]
        if len(old) < 2 or hunk.at_end:
            return []
        indexes, matcher = self._filled
        anchors, scope, is_rough = self._follow_anchors(replace(hunk, heading=""))

        def find(start: int) -> Iterator[int]:
            return (indexes[at] for at in matcher.find(old, bisect_left(indexes, start)))

        places = self._choose([find], anchors[0] if anchors else 0, scope)
        return [at for at in places if not is_rough or self._is_under(anchors, at, len(old))]

    def _with_real_blanks(self, hunk: Hunk, index: int) -> Hunk:
        """Return the hunk with the file's own blank lines. Its first text is at `index`."""
        lines: list[HunkLine] = []
        added: list[HunkLine] = []  # Since the last old line.
        previous = ""
        for line in hunk.lines:
            is_blank = index < len(self._lines) and not self._lines[index].strip()
            if line.sign == "+":
                added.append(line)
                continue
            if not (line.text.strip() or is_blank):
                continue  # The file has no such blank line.
            omitted = []
            while line.text.strip() and not self._lines[index].strip():
                sign = line.sign if line.sign == previous else " "
                omitted.append(HunkLine(sign, self._lines[index]))
                index += 1
            if omitted and added and line.sign == previous == " ":
                raise PatchError(
                    f"{_name(hunk)} leaves out the blank line {index}, so its '+' lines could go "
                    "before or after it. Add the blank line to the context.\n"
                    f"{excerpt(self._lines, index - 4, index + 3)}"
                )
            lines += [*added, *omitted] if previous == "-" else [*omitted, *added]
            lines.append(line)
            added, previous, index = [], line.sign, index + 1
        return replace(hunk, lines=lines + added)

    def _follow_anchors(self, hunk: Hunk) -> tuple[list[int], _Scope | None, bool]:
        """Return the last anchor's possible places, and the last unambiguous anchor's scope.

        The third value is true if the last anchor only shares a name with its line.
        """
        places: list[int] = []
        scope, is_rough = None, False
        for anchor in filter(None, [*hunk.anchors, hunk.heading]):
            finders: list[_Finder] = [partial(each.find, [anchor]) for each in self._matchers]
            finders.append(partial(self._matchers[-1].find_words, anchor))
            start = places[0] + 1 if places else 0
            found = self._choose(finders, start, scope)
            is_placed = found and (not scope or scope.holds(found[0]))
            if not is_placed and anchor is not hunk.heading:
                by_name = [partial(self._matchers[-1].find_words, n) for n in _names_in(anchor)]
                named = self._choose(by_name, start, scope)
                is_rough = bool(named) and (not scope or scope.holds(named[0]))
                found = named if is_rough else found
            if not found and anchor is not hunk.heading:
                raise PatchError(
                    f"the anchor {clip(anchor)!r} of {_name(hunk)} is not in the file"
                    f"{' below the anchor before it' if places else ''}. After '@@', put a line "
                    f"copied from the file, or nothing.{self._nearest([anchor])}"
                )
            places = found or places
            if len(found) == 1:
                scope = self._scope_of(found[0])
        return places, scope, is_rough

    def _choose(self, finders: Sequence[_Finder], start: int, scope: _Scope | None) -> list[int]:
        """Return up to two of the best places.

        A place in the scope is best. Next comes the most exact match, and then one after the
        previous hunk.
        """
        elsewhere: list[int] = []
        for find in finders:
            for origin in dict.fromkeys([max(start, self._cursor), start]):
                places = [*islice(find(origin), 2)]
                if inside := [place for place in places if not scope or scope.holds(place)]:
                    return inside
                elsewhere = elsewhere or places
        return elsewhere

    def _find_unedited(self, matcher: LineMatcher, old: list[str], start: int) -> Iterator[int]:
        return (index for index in matcher.find(old, start) if self._is_unedited(index, len(old)))

    def _fits(self, matcher: LineMatcher, old: list[str], index: int) -> bool:
        return matcher.matches(old, index) and self._is_unedited(index, len(old))

    def _is_unedited(self, index: int, length: int) -> bool:
        return self._removed.find(1, index, index + length) < 0

    def _ambiguous(self, hunk: Hunk, places: list[int]) -> PatchError:
        shown = min(len(hunk.old), 4) + 2
        first, second = (excerpt(self._lines, place - 3, place + shown) for place in places)
        return PatchError(
            f"{_name(hunk)} matches in more than one place: at line {places[0] + 1} and at line "
            f"{places[1] + 1}. Add context lines that differ, or name the enclosing class or "
            f"function after '@@'.\nFirst place:\n{first}\nSecond place:\n{second}"
        )

    def _no_match(self, hunk: Hunk) -> PatchError:
        old = hunk.old
        index = next(self._matchers[-1].find(old, 0), None)
        if index is None:
            return PatchError(
                f"the context and '-' lines of {_name(hunk)} are not in the file. Read it again "
                f"and copy them exactly.{self._nearest(old)}"
            )
        if not self._is_unedited(index, len(old)):
            problem = "an earlier hunk changes those lines. Merge the two hunks"
        elif hunk.at_end:
            problem = "that is not the end of the file. Leave out '*** End of File'"
        else:
            problem = "that is above its '@@' anchor. Correct the anchor, or leave it out"
        return PatchError(f"{_name(hunk)} matches at line {index + 1}, but {problem}.")

    def _nearest(self, block: list[str]) -> str:
        lenient = self._matchers[-1]
        start = lenient.nearest(block)
        if start is None:
            return f"\nNothing in its {len(self._lines)} lines resembles {clip(block[0])!r}."
        differing = (n for n, line in enumerate(block) if not lenient.matches([line], start + n))
        offset = next(differing, 0)
        index = min(max(start + offset, 0), len(self._lines) - 1)
        real = repr(clip(self._lines[index])) if self._lines[index].strip() else "a blank line"
        return (
            f"\nThe nearest text is below. It differs at line {index + 1}, where the patch has "
            f"{clip(block[offset])!r} and the file has {real}."
            f"\n{excerpt(self._lines, index - 5, index + 6)}"
        )


def _name(hunk: Hunk) -> str:
    return f"the hunk at line {hunk.number} of the patch"


def _names_in(anchor: str) -> list[str]:
    """Return the ways to name a definition without its parameters, such as "def run"."""
    head = _AFTER_NAME.split(anchor, maxsplit=1)[0].split()
    if len(head) == 1 and "(" in anchor:  # A method with no keyword.
        return [f"{head[0]}("]
    return [" ".join(head), " ".join(head[-2:])] if len(head) > 1 else []


def _without_last_blanks(hunk: Hunk) -> Hunk:
    """Drop a hunk's trailing empty lines. Models often mistake the final newline for one."""
    lines = hunk.lines
    cut = max((n for n, (sign, text) in enumerate(lines, 1) if sign != "+" and text), default=0)
    rest = [line for line in lines[cut:] if line.sign == "+"]
    if rest and not rest[-1].text and any(line.sign == "-" for line in lines[cut:]):
        rest.pop()
    return replace(hunk, lines=lines[:cut] + rest)
