"""Chooses what to print in place of the rows that are erased when the width changes.

A program can erase the scrollback only as a whole, with all that the shell printed before. So only
refold's own rows on the screen are replaced. A terminal may have wrapped each of them into several,
and does not say so. In doubt, a row is shown twice and not lost.
"""

import re
from collections.abc import Sequence

from rich.cells import cell_len

from refold.cli.terminal.styled_text import painted, paragraphs

_STYLE = re.compile(r"\x1b\[[\d;]*m")


def replacement(
    erased: Sequence[str], transcript: Sequence[str], width: int, *, has_rows_above: bool
) -> tuple[list[str], list[str]]:
    """Return a divider, if rows may be repeated, and the transcript's rows that cover `erased`."""
    first, missing = len(transcript), sum(map(_letters, erased))
    while first and (missing > 0 or len(transcript) - first < len(erased)):
        first -= 1
        missing -= _letters(transcript[first])
    rows = list(transcript[first:])
    was_wrapped = any(cell_len(_STYLE.sub("", row)) > width for row in erased)
    if was_wrapped or (has_rows_above and rows != list(erased)):
        return painted(paragraphs("── Redrawn at the new width ──", width, "dim")), rows
    return [], rows


def _letters(row: str) -> int:
    """Measure a row's text in a way that does not depend on where its lines were broken."""
    return sum(map(str.isalnum, _STYLE.sub("", row)))
