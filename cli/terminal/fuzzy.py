"""Ranks paths by how well they match a few typed characters."""

import heapq
import re
from collections.abc import Iterable

Rank = tuple[int, int, int, int, str]  # Lower is better. The last item is the path.


def best(paths: Iterable[str], query: str, most: int) -> list[Rank]:
    """Return the best of the paths that have the query's characters in order, ignoring case.

    A match at the start of the file's name comes first, then one anywhere in the name, then one in
    the folders. Matches with gaps come last, and those with the smallest gaps first.
    """
    wanted = query.lower()
    first, *rest = map(re.escape, wanted or " ")
    # Possessive, so that a path that does not match is rejected without backtracking.
    gaps = "".join(f"[^{letter}]*+{letter}" for letter in rest)
    scattered = re.compile(f"[^{first}]*+({first}{gaps})").match
    ranks: list[Rank] = []
    for path in paths:
        folded = path.lower()
        name = folded.rfind("/", 0, -1) + 1
        if wanted in folded:
            place = folded.find(wanted, name)
            kind, spread = 0 if place == name else 1 if place >= 0 else 2, 0
        elif anywhere := scattered(folded):
            in_name = scattered(folded, name)
            kind, spread = 3 if in_name else 4, len((in_name or anywhere)[1])
        else:
            continue
        ranks.append((kind, spread, path.count("/", 0, -1), len(path), path))
    return heapq.nsmallest(most, ranks)
