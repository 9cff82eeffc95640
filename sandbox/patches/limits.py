"""Limits on the size and cost of one patch."""

from refold.sandbox.patches.errors import PatchError

MB = 1024 * 1024
PATCH_BYTES = 5 * MB
FILE_BYTES = 20 * MB
FILE_LINES = 2_000_000
TOTAL_BYTES = 200 * MB  # For all the files that it touches.
PATHS = 10_000  # Files, and the folders made for them.
PATH_CHARACTERS = 1024
PATH_DEPTH = 64
SEARCHED_LINES = 20_000_000


class SearchBudget:
    """Counts the lines searched. Only a repetitive file or patch can reach the limit."""

    def __init__(self) -> None:
        self._lines = 0

    def spend(self, lines: int) -> None:
        self._lines += lines
        if self._lines > SEARCHED_LINES:
            raise PatchError(
                f"placing these hunks means searching over {SEARCHED_LINES:,} lines. Use one "
                "section for each file and distinctive context, or send several smaller patches."
            )
