"""A three-way merge of lines, on exact bytes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_STEPS_PER_LINE_MAX = 200  # Of the search for the fewest edits, whose cost is their square.
_STEPS_MAX = 2_000_000  # About a second.
_ANCHOR_DEPTH_MAX = 8


class _Hunk(NamedTuple):
    """The base's lines from `start` up to `end` become `lines`."""

    start: int
    end: int
    lines: tuple[bytes, ...]


class _Run(NamedTuple):
    """The old lines from `start` up to `end` are in the new version, `shift` lines further on."""

    start: int
    end: int
    shift: int
    before: "_Run | None"


def merge(base: bytes, ours: bytes, theirs: bytes, *, force: bool = False) -> bytes | None:
    """Make both sides' edits, or return None if they clash. With `force`, theirs win a clash."""
    base_lines = base.splitlines(keepends=True)
    wanted = _hunks(base_lines, theirs.splitlines(keepends=True))
    ends = [hunk.end for hunk in wanted]
    kept = []
    for hunk in _hunks(base_lines, ours.splitlines(keepends=True)):
        near = wanted[bisect_left(ends, hunk.start) : bisect_left(ends, hunk.end + 1) + 1]
        if hunk in near:
            continue
        if not any(_clash(*sorted((hunk, other))) for other in near):
            kept.append(hunk)
        elif not force:
            return None
    merged: list[bytes] = []
    done = 0
    for hunk in sorted(kept + wanted):
        merged += (*base_lines[done : hunk.start], *hunk.lines)
        done = hunk.end
    return b"".join(merged + base_lines[done:])


def _clash(first: _Hunk, second: _Hunk) -> bool:
    if first.end != second.start:
        return first.end > second.start
    # Edits to neighbouring lines merge, unless their order is in doubt, a line without an ending
    # would run into the next, or both may have added the same line.
    return (
        first.start == second.end
        or bool(first.lines and second.lines and not first.lines[-1].endswith((b"\n", b"\r")))
        or any(line.strip() for line in set(first.lines) & set(second.lines))
    )


def _hunks(old: Sequence[bytes], new: Sequence[bytes]) -> list[_Hunk]:
    hunks, next_old, next_new = [], 0, 0
    for at_old, at_new in (*matching_lines(old, new), (len(old), len(new))):
        if (at_old, at_new) != (next_old, next_new):
            hunks.append(_Hunk(next_old, at_old, tuple(new[next_new:at_new])))
        next_old, next_new = at_old + 1, at_new + 1
    return hunks


def matching_lines(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """The positions, in order, of the lines that two versions share.

    This is a patience diff: lines that occur once on each side cut the work into small pieces. A
    piece without any is aligned by the fewest edits. If those are too many to find, it counts as
    wholly changed, which can cost a conflict but never an edit.
    """
    matches = []
    pieces = [(range(len(old)), range(len(new)), 0)]
    while pieces:
        left, right, depth = pieces.pop()
        for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
            while left and right and old[left[end]] == new[right[end]]:
                matches.append((left[end], right[end]))
                left, right = left[rest], right[rest]
        if not (left and right):
            continue
        a, b = old[left.start : left.stop], new[right.start : right.stop]
        if depth < _ANCHOR_DEPTH_MAX and (anchors := list(_anchors(a, b))):
            for i, j in anchors:  # The last comes first.
                matches.append((left[i], right[j]))
                pieces.append((left[i + 1 :], right[j + 1 :], depth + 1))
                left, right = left[:i], right[:j]
            pieces.append((left, right, depth + 1))
        elif not set(a).isdisjoint(b):
            matches += ((left[i], right[j]) for i, j in _aligned(a, b))
    return sorted(matches)


def _aligned(old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """The lines that the fewest edits leave alone, by Ukkonen's search along diagonals.

    Replacing a line is one edit. As a deletion and an insertion, the two could land far apart
    among equal lines, and a merge would then shift every row of data between them.
    """
    lines = len(old) + len(new)
    steps_left = min(_STEPS_PER_LINE_MAX * lines, _STEPS_MAX + 5 * lines)
    # By diagonal (position in new less position in old): the run that gets furthest along it.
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
        for in_old, in_new in ((1, 1), (1, 0), (0, 1)):  # Replace, delete, insert.
            for run in moved:
                start, shift = run.end + in_old, run.shift + in_new - in_old
                best = reached[shift].end if shift in reached else -1
                best = starts[shift][0] if shift in starts else best
                if best < start <= len(old) and start + shift <= len(new):
                    starts[shift] = start, run if run.end > run.start else run.before


def _anchors(old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """The longest series of unique lines that is in the same order on both sides, backwards."""
    in_old, in_new = Counter(old), Counter(new)
    place = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    tails: list[int] = []  # For each length of series, where in `new` the best one ends.
    links: dict[int, tuple[int, int | None]] = {}
    for i, line in enumerate(old):
        if (j := place.get(line)) is not None:
            length = bisect_left(tails, j)
            links[j] = (i, tails[length - 1] if length else None)
            tails[length : length + 1] = [j]
    last = tails[-1] if tails else None
    while last is not None:
        i, before = links[last]
        yield i, last
        last = before
