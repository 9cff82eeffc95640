"""The parts of a parsed patch: one section for each file, and the hunks of an update."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class HunkLine(NamedTuple):
    sign: Literal[" ", "-", "+"]
    text: str


@dataclass
class Hunk:
    number: int  # The number of its first line in the patch.
    anchors: list[str] = field(default_factory=list)
    hint: int | None = None  # The index of its first line in the file, as `@@ -12,3` claims.
    heading: str = ""  # The text after the hint. It is an anchor that need not exist.
    lines: list[HunkLine] = field(default_factory=list)
    at_end: bool = False
    final_newline: bool | None = None  # None leaves the end of the file as it is.

    @property
    def old(self) -> list[str]:
        return [text for sign, text in self.lines if sign != "+"]

    def signed(self, sign: str) -> list[str]:
        return [line.text for line in self.lines if line.sign == sign]


@dataclass
class Add:
    path: str
    text: str
    overwrite: bool = False
    executable: bool = False


@dataclass
class Delete:
    path: str


@dataclass
class Update:
    path: str
    move_to: str | None
    hunks: list[Hunk]


@dataclass
class Replace:
    """Replaces a piece of text, which need not be whole lines."""

    path: str
    old: str
    new: str
    everywhere: bool = False


Section = Add | Delete | Update | Replace
