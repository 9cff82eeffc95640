"""Match paths against patterns in which `**` stands for any number of folders."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product


def matched_length(patterns: Sequence[str], names: Sequence[str], least: int = 1) -> int:
    """Return the fewest leading `names` that match, but at least `least`. Return 0 if none do."""
    ends = {0}  # The numbers of names that the patterns so far can have matched.
    for pattern in patterns:
        if pattern == "**":
            ends = set(range(min(ends), len(names) + 1))
        else:
            ends = {n + 1 for n in ends if n < len(names) and fnmatchcase(names[n], pattern)}
        if not ends:
            return 0
    return min((end for end in ends if end >= least), default=0)


def expand_braces(pattern: str) -> Iterator[str]:
    """Yield the patterns that one such as `*.{ts,tsx}` stands for. Braces cannot be nested."""
    pieces = re.split(r"\{([^{}]*,[^{}]*)\}", pattern[:1000])
    choices = (piece.split(",") if index % 2 else [piece] for index, piece in enumerate(pieces))
    return map("".join, product(*choices))
