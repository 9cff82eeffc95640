"""Formats rows of text as aligned columns."""

import math
import shutil
from collections.abc import Sequence

from refold.cli.output import STDOUT, is_terminal, plain

Row = Sequence[str]


def aligned(rows: Sequence[Row], sides: str) -> list[str]:
    """Return one line for each row. `sides` aligns each column left (<) or right (>)."""
    return _lines(_columns(rows, sides))


def table(rows: Sequence[Row], *, labels: int = 1, repeated: int = 1) -> str:
    """Format a table with its first `labels` columns aligned left, and the others right.

    Columns that do not fit the terminal go in another table, after the first `repeated` columns.
    """
    from rich.cells import cell_len

    room = shutil.get_terminal_size().columns if is_terminal(STDOUT) else math.inf
    unbroken = [[" ".join(cell.split()) for cell in row] for row in rows]
    columns = _columns(unbroken, ("<" * labels).ljust(len(rows[0]), ">"))
    parts = [columns[: repeated + 1]]
    for more in columns[repeated + 1 :]:
        if cell_len("  ".join(each[0] for each in (*parts[-1], more))) > room:
            parts.append(columns[:repeated])
        parts[-1].append(more)
    return "\n\n".join("\n".join(_lines(part)) for part in parts)


def _columns(rows: Sequence[Row], sides: str) -> list[list[str]]:
    """Pad each column to one width on screen, where a Chinese character takes two cells."""
    from rich.cells import cell_len

    columns = []
    for side, column in zip(sides, zip(*rows, strict=True), strict=True):
        cells = [plain(cell) for cell in column]
        width = max(map(cell_len, cells))
        gaps = ((cell, " " * (width - cell_len(cell))) for cell in cells)
        columns.append([cell + gap if side == "<" else gap + cell for cell, gap in gaps])
    return columns


def _lines(columns: list[list[str]]) -> list[str]:
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
