"""Align the lines of two versions of a file, and merge three versions, on exact bytes.

When lines repeat, two versions can be aligned in several ways. The merge tries the extreme ones,
and reports a conflict if the result depends on the choice.
"""

from bisect import bisect_left
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

Lines = Sequence[bytes]
Match = tuple[int, int]  # The position of one line in the old version and in the new one.

_STEPS_PER_LINE_MAX = 200  # The search for the fewest edits costs the square of their number.
_STEPS_MAX = 2_000_000  # About a second.
_ANCHOR_DEPTH_MAX = 8


class _Hunk(NamedTuple):
    """An edit that replaces the base's lines from `start` up to `end` with `lines`."""

    start: int
    end: int
    # 1 or -1 for an insertion that could as well be on the far side of the next or the previous
    # blank line. That decides its order against another insertion at the same place.
    lean: int
    lines: tuple[bytes, ...]


class _Run(NamedTuple):
    """Old lines, from `start` up to `end`, that are `shift` lines later in the new version."""

    start: int
    end: int
    shift: int
    before: "_Run | None"


class _Side:
    """One edited version, and its possible alignments with the base."""

    def __init__(self, base: Lines, content: bytes) -> None:
        self._base, self.lines = base, content.splitlines(keepends=True)
        anchors, gaps = _split_at_anchors(base, self.lines)
        # These map positions in the base to positions in this version.
        self._alignments = [
            dict(_match_gaps(base, self.lines, gaps, align))
            for align in (_fewest_edits, _earliest, _latest)
        ]
        usual, earliest, latest = self._alignments
        self._anchors = dict(anchors)
        self.certain = self._anchors | {-1: -1, len(base): len(self.lines)}
        self.certain.update(usual.items() & earliest.items() & latest.items())
        removed = set(range(len(base))).difference(self._anchors, usual)
        added = set(self.lines).intersection(base[i] for i in removed)
        unique = _unique_matches(base, self.lines) if added else ()
        self.moved = removed.intersection(i for i, _ in unique)

    def between(self, first: int, last: int) -> Lines:
        """Return this version's lines between two lines of the base that it certainly kept."""
        return self.lines[self.certain[first] + 1 : self.certain[last]]

    def edits(self, first: int, last: int) -> Iterator[set[_Hunk]]:
        """Yield the hunks between those two lines, once for each alignment."""
        for alignment in self._alignments:
            places = ChainMap(self._anchors, alignment)
            kept = [(i, places[i]) for i in range(first + 1, last) if i in places]
            matches = [(first, self.certain[first]), *kept, (last, self.certain[last])]
            yield {
                self._hunk(i + 1, next_i, self.lines[j + 1 : next_j])
                for (i, j), (next_i, next_j) in pairwise(matches)
                if (next_i, next_j) != (i + 1, j + 1)
            }

    def _hunk(self, start: int, end: int, lines: Lines) -> _Hunk:
        lean = 0
        if start == end:
            lean += lines[0].isspace() and lines[0] in self._base[start : start + 1]
            lean -= lines[-1].isspace() and lines[-1] in self._base[start - 1 : start]
        return _Hunk(start, end, lean, tuple(lines))


def merge(base: bytes, ours: bytes, theirs: bytes, *, force: bool = False) -> bytes | None:
    """Apply both sides' edits, or return None for a conflict. With `force`, theirs win it."""
    lines = base.splitlines(keepends=True)
    sides = _Side(lines, ours), _Side(lines, theirs)
    merged: list[bytes] = []
    for first, last in pairwise(sorted(sides[0].certain.keys() & sides[1].certain.keys())):
        part = _merge_between(lines, *sides, first, last)
        if part is None and not force:
            return None
        merged += sides[1].between(first, last) if part is None else part
        merged += lines[last : last + 1]
    return b"".join(merged)


def _merge_between(base: Lines, ours: _Side, theirs: _Side, first: int, last: int) -> Lines | None:
    """Merge the part between two lines of the base that both sides certainly kept."""
    old, mine, other = (
        base[first + 1 : last],
        ours.between(first, last),
        theirs.between(first, last),
    )
    if old == mine or mine == other:
        return other
    if old == other:
        return mine
    if any(i in ours.moved or i in theirs.moved for i in range(first + 1, last)):
        return None  # An edit next to lines that were moved may belong with them.
    results = set()
    for (m, our_hunks), (n, their_hunks) in product(
        enumerate(ours.edits(first, last)), enumerate(theirs.edits(first, last))
    ):
        hunks = sorted(our_hunks | their_hunks)
        if not any(_clash(base, *pair) for pair in pairwise(hunks)):
            results.add(tuple(_apply(hunks, base, first + 1, last)))
        # Neighbouring blocks that end alike always overlap when they are aligned in opposite ways,
        # so a clash counts only if both sides were aligned in the same way.
        elif m == n:
            return None
    return results.pop() if len(results) == 1 else None


def _clash(base: Lines, first: _Hunk, second: _Hunk) -> bool:
    if first.end != second.start:
        return first.end > second.start
    if not first.lines and second.start == second.end:
        # Lines added at the end of a block that was deleted would join the block before it.
        deleted, added = _indents(base[first.start : first.end]), _indents(second.lines)
        if deleted and added and added[0] > min(deleted):
            return True
    seam = first.lines[-1:] + second.lines[:1]
    # Edits to neighbouring lines merge, unless their order is in doubt, a line without an ending
    # would run into the next, or both may have added the same line.
    return (
        (first.start == second.end and first.lean == second.lean)
        or len(b"".join(seam).splitlines()) < len(seam)
        or any(line.strip() for line in set(first.lines) & set(second.lines))
    )


def _indents(lines: Lines) -> list[int]:
    return [len(line) - len(line.lstrip()) for line in lines if line.strip()]


def _apply(hunks: Iterable[_Hunk], base: Lines, start: int, end: int) -> Iterator[bytes]:
    for hunk in hunks:
        yield from (*base[start : hunk.start], *hunk.lines)
        start = hunk.end
    yield from base[start:end]


def matching_lines(old: Lines, new: Lines) -> list[Match]:
    """Return the positions of the lines that two versions share, in order.

    This is a patience diff: lines that occur once on each side cut the work into small gaps, and
    each gap is aligned by the fewest edits. A gap with too many edits counts as wholly changed,
    which can cause a conflict but never loses an edit.
    """
    anchors, gaps = _split_at_anchors(old, new)
    return sorted([*anchors, *_match_gaps(old, new, gaps, _fewest_edits)])


def _split_at_anchors(old: Lines, new: Lines) -> tuple[list[Match], list[tuple[range, range]]]:
    """Return the matches that unique lines decide, and the gaps that remain to be aligned."""
    start = _safe_start(old, new)
    end = _safe_start(old[start:][::-1], new[start:][::-1])
    matches = list(_ends(len(old), len(new), start, end))
    gaps = []
    pieces = [(range(start, len(old) - end), range(start, len(new) - end), 0)]
    while pieces:
        left, right, depth = pieces.pop()
        a, b = old[left.start : left.stop], new[right.start : right.stop]
        if a == b:
            matches += zip(left, right, strict=True)
        elif set(a).isdisjoint(b):
            continue
        elif depth < _ANCHOR_DEPTH_MAX and (anchors := list(_anchors(a, b))):
            for i, j in anchors:  # The last comes first.
                matches.append((left[i], right[j]))
                if i + 1 < len(left) and j + 1 < len(right):
                    pieces.append((left[i + 1 :], right[j + 1 :], depth + 1))
                left, right = left[:i], right[:j]
            pieces.append((left, right, depth + 1))
        else:
            gaps.append((left, right))
    return matches, gaps


def _match_gaps(
    old: Lines,
    new: Lines,
    gaps: Iterable[tuple[range, range]],
    align: Callable[[Lines, Lines], Iterable[Match]],
) -> Iterator[Match]:
    for left, right in gaps:
        for i, j in align(old[left.start : left.stop], new[right.start : right.stop]):
            yield left[i], right[j]


def _fewest_edits(old: Lines, new: Lines) -> Iterator[Match]:
    """Match the common start and end, and align the rest with the fewest edits."""
    start = _common_start(old, new)
    end = _common_start(old[start:][::-1], new[start:][::-1])
    yield from _ends(len(old), len(new), start, end)
    middle = _search(old[start : len(old) - end], new[start : len(new) - end], replace=True)
    yield from ((start + i, start + j) for i, j in middle)


def _earliest(old: Lines, new: Lines) -> Iterator[Match]:
    """Match lines as early as possible. Rows edited in place, in equal numbers, keep their rows."""
    return _search(old, new, replace=len(old) == len(new))


def _latest(old: Lines, new: Lines) -> Iterator[Match]:
    """Match lines as late as possible."""
    return ((len(old) - 1 - i, len(new) - 1 - j) for i, j in _earliest(old[::-1], new[::-1]))


def _common_start(old: Lines, new: Lines) -> int:
    shortest = min(len(old), len(new))
    return next((i for i in range(shortest) if old[i] != new[i]), shortest)


def _safe_start(old: Lines, new: Lines) -> int:
    """Return the length of the common start, up to its last line that occurs nowhere later.

    Repeated lines beyond that one could as well belong to a later block.
    """
    start = _common_start(old, new)
    later = {*old[start:], *new[start:]}
    while start and (old[start - 1] in later or old[start - 1].isspace()):
        start -= 1
    return start


def _ends(old_size: int, new_size: int, start: int, end: int) -> Iterator[Match]:
    """Match the first `start` lines and the last `end` lines."""
    yield from zip(range(start), range(start), strict=True)
    yield from zip(range(old_size - end, old_size), range(new_size - end, new_size), strict=True)


def _search(old: Lines, new: Lines, *, replace: bool) -> Iterator[Match]:
    """Yield the lines that the fewest edits leave unchanged, by Ukkonen's search along diagonals.

    With `replace`, replacing a line is one edit. Otherwise it is a deletion and an insertion, which
    can land far apart among equal lines and shift every row between them.
    """
    edits = ((1, 1), (1, 0), (0, 1)) if replace else ((1, 0), (0, 1))  # Lines used, old and new.
    lines = len(old) + len(new)
    steps_left = min(_STEPS_PER_LINE_MAX * lines, _STEPS_MAX + 5 * lines)
    # For each diagonal (new position minus old position), the run that gets furthest along it.
    reached: dict[int, _Run] = {}
    starts: dict[int, tuple[int, _Run | None]] = {0: (0, None)}
    while steps_left > 0:
        for shift, (start, before) in starts.items():
            end, limit = start, min(len(old), len(new) - shift)
            while end < limit and old[end] == new[end + shift]:
                end += 1
            steps_left -= 4 + end - start
            reached[shift] = _Run(start, end, shift, before)
        run = reached.get(len(new) - len(old))
        if run and run.end == len(old):
            while run:
                yield from ((i, i + run.shift) for i in range(run.start, run.end))
                run = run.before
            return
        moved, starts = [reached[shift] for shift in starts], {}
        for in_old, in_new in edits:
            for run in moved:
                start, shift = run.end + in_old, run.shift + in_new - in_old
                best = reached[shift].end if shift in reached else -1
                best = starts[shift][0] if shift in starts else best
                if best < start <= len(old) and start + shift <= len(new):
                    starts[shift] = start, run if run.end > run.start else run.before


def _unique_matches(old: Lines, new: Lines) -> Iterator[Match]:
    """Yield the lines that are not blank and occur once in each version, in their old order."""
    in_old, in_new = Counter(old), Counter(new)
    place = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    return ((i, place[line]) for i, line in enumerate(old) if line in place and line.strip())


def _anchors(old: Lines, new: Lines) -> Iterator[Match]:
    """Yield the longest series of unique lines that has one order on both sides, backwards."""
    tails: list[int] = []  # For each length of series, where in `new` the best one ends.
    links: dict[int, tuple[int, int | None]] = {}
    for i, j in _unique_matches(old, new):
        length = bisect_left(tails, j)
        links[j] = (i, tails[length - 1] if length else None)
        tails[length : length + 1] = [j]
    last = tails[-1] if tails else None
    while last is not None:
        i, before = links[last]
        yield i, last
        last = before
