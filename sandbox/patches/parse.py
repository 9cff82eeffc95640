"""Parse a patch into sections and hunks. Accept any mistake whose meaning is certain."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from refold.sandbox.patches import limits
from refold.sandbox.patches.errors import PatchError, clip

_BEGIN = re.compile(r"\*\*\* ?Begin Patch(?: \*\*\*)?", re.IGNORECASE)
_END = re.compile(r"\*\*\* ?End(?: of)? Patch(?: \*\*\*)?", re.IGNORECASE)
_END_OF_FILE = re.compile(r"\*\*\* ?End of File(?: \*\*\*)?", re.IGNORECASE)
_HEADER = re.compile(r"\*\*\* ?(Add|Delete|Update) File:(.*)", re.IGNORECASE)
_MOVE = re.compile(r"\*\*\* ?Move to:(.*)", re.IGNORECASE)
_LINE_HINT = re.compile(r"-(\d{1,9})(?:,(\d+))?(?: \+\d+(?:,\d+)?)? ?(?:@@(.*))?")
_FENCE = re.compile(r"(?:`{3,}|~{3,})[\w-]*|")
_HEREDOC = re.compile(r"""(?:apply_?patch ?)?<<-? ?(['"]?)(\w+)\1""")
_NO_NEWLINE = "\\ No newline at end of file"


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


@dataclass
class Delete:
    path: str


@dataclass
class Update:
    path: str
    move_to: str | None
    hunks: list[Hunk]


Section = Add | Delete | Update
_Numbered = list[tuple[int, str]]


def parse_patch(text: str) -> list[Section]:
    sections = [_section(header, body) for header, body in _split_sections(_lines(text))]
    if not sections:
        raise PatchError(
            "The patch names no file. Between '*** Begin Patch' and '*** End Patch', start each "
            "with '*** Add File: PATH', '*** Update File: PATH' or '*** Delete File: PATH'."
        )
    return sections


def _lines(text: str) -> list[str]:
    try:
        too_large = len(text) > limits.PATCH_BYTES or len(text.encode()) > limits.PATCH_BYTES
    except UnicodeEncodeError:
        raise PatchError("The patch holds half of a surrogate pair. Send valid Unicode.") from None
    if too_large:
        raise PatchError(f"The patch is over {limits.PATCH_BYTES // limits.MB} MB. Split it up.")
    if "\0" in text:
        raise PatchError("The patch holds a NUL character. Write binary data with a command.")
    lines = text.removeprefix("\ufeff").split("\n")
    begin = next((line for line in lines if _BEGIN.fullmatch(line.strip())), None)
    if begin is None:
        raise PatchError("The patch must start with the line '*** Begin Patch'.")
    if begin.endswith("\r"):
        lines = [line.removesuffix("\r") for line in lines]
    margin = begin[: begin.index("*")]
    inside = lines[lines.index(begin.removesuffix("\r")) :]
    if margin and all(line.startswith(margin) for line in inside if not _may_wrap(line.strip())):
        lines = [line.removeprefix(margin) for line in lines]
    return lines


def _may_wrap(line: str) -> bool:
    return bool(_FENCE.fullmatch(line) or line.isidentifier())


def _split_sections(lines: list[str]) -> list[tuple[re.Match[str], _Numbered]]:
    """Return each file's header and lines, from one patch or from several in a row."""
    last = max((n for n, line in enumerate(lines, 1) if not _may_wrap(line.strip())), default=0)
    sections: list[tuple[re.Match[str], _Numbered]] = []
    body: _Numbered | None = None
    delimiter, is_open, in_hunk = None, False, False
    for number, line in enumerate(lines, 1):
        # In a hunk a leading space means context, even before text that looks like a marker.
        marker = "" if in_hunk and line.startswith(" ") and number != last else line.strip()
        if _BEGIN.fullmatch(marker):
            if is_open and body is not None:
                raise _at(number, line, "the patch before it has no '*** End Patch'")
            is_open = True
        elif _END.fullmatch(marker):
            is_open, in_hunk, body = False, False, None
        elif not is_open:
            if heredoc := _HEREDOC.fullmatch(marker):
                delimiter = heredoc[2]
            elif marker != delimiter and not _FENCE.fullmatch(marker):
                raise _at(number, line, "it is outside '*** Begin Patch' … '*** End Patch'")
        elif header := _HEADER.fullmatch(marker):
            body, in_hunk = [], header[1].lower() == "update"
            sections.append((header, body))
        elif body is not None:
            body.append((number, line))
            if _END_OF_FILE.fullmatch(marker):
                in_hunk = False
            elif marker.startswith("@@"):
                in_hunk = True
        elif marker:
            raise _at(
                number, line, "expected '*** Add File:', '*** Update File:' or '*** Delete File:'"
            )
    if is_open:
        raise PatchError(
            "The patch does not end with the line '*** End Patch', so it may have been cut off. "
            "Send it again whole, or as several smaller patches."
        )
    return sections


def _section(header: re.Match[str], body: _Numbered) -> Section:
    path = _path(header[2])
    match header[1].lower():
        case "add":
            return Add(path, _added_text(body))
        case "update":
            return _update(path, body)
    for number, line in body:
        if line.strip():
            raise _at(number, line, "nothing may follow '*** Delete File:' but the next file")
    return Delete(path)


def _path(text: str) -> str:
    path = text.strip()
    return path[1:-1] if len(path) > 2 and path[0] == path[-1] and path[0] in "`'\"" else path


def _added_text(body: _Numbered) -> str:
    while body and (not body[-1][1].strip() or _END_OF_FILE.fullmatch(body[-1][1].strip())):
        body.pop()
    ending = "\n"
    if body and body[-1][1].strip() == _NO_NEWLINE:
        body, ending = body[:-1], ""
    if body and body[0][1].startswith("@@"):
        body = body[1:]
    for number, line in body:
        if line.strip() and not line.startswith("+"):
            raise _at(number, line, "every line of an added file must start with '+'")
    return "\n".join(line[1:] for _, line in body) + ending if body else ""


def _update(path: str, body: _Numbered) -> Update:
    move_to = None
    start = 0
    for _, line in body:
        if move_to is None and (move := _MOVE.fullmatch(line.strip())):
            move_to = _path(move[1])
        elif line.strip():
            break
        start += 1
    body = body[start:]
    if [line[:3] for _, line in body[:2]] == ["---", "+++"] and body[2:] and body[2][1][:2] == "@@":
        body = body[2:]  # The header of a unified diff.
    hunks = [hunk for hunk in _hunks(body) if hunk.lines]
    if move_to is None and not any(line.sign != " " for hunk in hunks for line in hunk.lines):
        raise PatchError(
            f"{clip(path)}: the update has no '+' or '-' line. Start each added line with '+', "
            "each removed line with '-' and each context line with a space."
        )
    return Update(path, move_to, hunks)


def _hunks(body: _Numbered) -> list[Hunk]:
    hunks: list[Hunk] = []
    blanks = 0  # Empty lines are context inside a hunk, but only spacing after one.
    for number, raw in body:
        line = raw.removesuffix("\r")
        hunk = hunks[-1] if hunks else None
        if not line:
            blanks += 1
            continue
        if line.startswith("@@"):
            if hunk is None or hunk.lines:
                hunks.append(Hunk(number))
            _read_hunk_header(hunks[-1], line[2:])
        elif hunk and _END_OF_FILE.fullmatch(line.rstrip()):
            hunk.at_end = True
        elif hunk and hunk.lines and line.rstrip() == _NO_NEWLINE:
            # After a removed line alone, it says that the new text gains the newline.
            hunk.final_newline = hunk.lines[-1].sign == "-" and hunk.final_newline is None
        elif line.startswith("***"):
            raise _at(number, line, "that marker is unknown or out of place")
        else:
            if hunk is None or (hunk.at_end and hunk.lines):
                hunks.append(Hunk(number))
            hunks[-1].lines += [*[HunkLine(" ", "")] * blanks, _hunk_line(line)]
        blanks = 0
    return hunks


def _hunk_line(line: str) -> HunkLine:
    if line[0] == "+":
        return HunkLine("+", line[1:])
    if line[0] == "-":
        return HunkLine("-", line[1:])
    # A line with no sign counts as context. That is safe, because the file must then contain it.
    return HunkLine(" ", line.removeprefix(" "))


def _read_hunk_header(hunk: Hunk, text: str) -> None:
    if hint := _LINE_HINT.fullmatch(text.strip()):
        # In a unified diff, an empty range names the line before it.
        line = int(hint[1])
        hunk.hint = line if hint[2] == "0" else max(line - 1, 0)
        hunk.heading = (hint[3] or "").strip()
        return
    anchor = text.rstrip().removesuffix("@@").rstrip()
    if anchor.strip() not in ("", "...", "…"):
        hunk.anchors.append(anchor.removeprefix(" "))


def _at(number: int, line: str, problem: str) -> PatchError:
    return PatchError(f"Line {number} of the patch, {clip(line)!r}: {problem}.")
