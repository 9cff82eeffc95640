"""Parse a patch into sections and hunks. Accept any mistake whose meaning is certain."""

import re

from refold.sandbox.patches import limits
from refold.sandbox.patches.errors import PatchError, clip
from refold.sandbox.patches.sections import Add, Delete, Hunk, HunkLine, Replace, Section, Update
from refold.sandbox.patches.unified import FileDiff, split_diff, starts_a_diff

_BEGIN = re.compile(r"\*\*\* ?Begin Patch(?: \*\*\*)?", re.IGNORECASE)
_END = re.compile(r"\*\*\* ?End(?: of)? Patch(?: \*\*\*)?", re.IGNORECASE)
_END_OF_FILE = re.compile(r"\*\*\* ?End of File(?: \*\*\*)?", re.IGNORECASE)
_HEADER = re.compile(
    r"\*\*\* ?(Add|Create|Delete|Update|Write|Replace(?: All)? In) File:(.*)", re.IGNORECASE
)
_MOVE = re.compile(r"\*\*\* ?Move to:(.*)", re.IGNORECASE)
_LINE_HINT = re.compile(r"-(\d{1,9})(?:,(\d+))?(?: \+\d+(?:,\d+)?)? ?(?:@@(.*))?")
_FENCE = re.compile(r"(?:`{3,}|~{3,})[\w-]*|")
_HEREDOC = re.compile(r"""(?:apply_?patch ?)?<<-? ?(['"]?)(\w+)\1""")
_NO_NEWLINE = "\\ No newline at end of file"

_Numbered = list[tuple[int, str]]


def parse_patch(text: str) -> list[Section]:
    """Parse text in the `apply_patch` format, or a unified diff."""
    lines = _lines(text)
    if diff := _unified_diff(lines):
        return [_section_of_diff(file) for file in split_diff(diff)]
    if not any(_BEGIN.fullmatch(line.strip()) for line in lines):
        if not _HEADER.fullmatch(next((line for line in lines if not _may_wrap(line)), "")):
            raise PatchError(
                "The patch must start with the line '*** Begin Patch', or be a unified diff with "
                "'--- a/PATH', '+++ b/PATH' and '@@' lines."
            )
        lines = ["*** Begin Patch", *lines]
    sections = [_section(header, body) for header, body in _split_sections(lines)]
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
        return lines
    if begin.endswith("\r"):
        lines = [line.removesuffix("\r") for line in lines]
    margin = begin[: begin.index("*")]
    inside = lines[lines.index(begin.removesuffix("\r")) :]
    if margin and all(line.startswith(margin) for line in inside if not _may_wrap(line.strip())):
        lines = [line.removeprefix(margin) for line in lines]
    return lines


def _may_wrap(line: str) -> bool:
    return bool(_FENCE.fullmatch(line) or line.isidentifier())


def _unified_diff(lines: list[str]) -> _Numbered:
    """Return the lines of a unified diff without any wrapper, or none if the text is not one."""
    inner = [
        number
        for number, line in enumerate(map(str.rstrip, lines))
        if not (_may_wrap(line) or any(each.fullmatch(line) for each in (_BEGIN, _END, _HEREDOC)))
    ]
    if not inner or not starts_a_diff(lines[inner[0]]):
        return []
    ending = "\r" if lines[inner[0]].endswith("\r") else ""
    return [(n + 1, lines[n].removesuffix(ending)) for n in range(inner[0], inner[-1] + 1)]


def _section_of_diff(file: FileDiff) -> Section:
    if file.new is None:
        return Delete(file.old or "")
    if file.old is None:
        return Add(file.new, _added_text(file.body), executable=file.executable)
    return _checked_update(file.old, None if file.new == file.old else file.new, file.body)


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
        case "add" | "create":
            return Add(path, _added_text(body))
        case "write":
            return Add(path, _added_text(body), overwrite=True)
        case "replace in" | "replace all in" as kind:
            return _replacement(path, body, everywhere="all" in kind)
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


def _replacement(path: str, body: _Numbered, *, everywhere: bool) -> Replace:
    for number, line in body:
        if line.strip() and line[0] not in "+-":
            raise _at(number, line, "every line of a replacement must start with '-' or '+'")
    old, new = ("\n".join(line[1:] for _, line in body if line[:1] == sign) for sign in "-+")
    if not old:
        raise PatchError(f"{clip(path)}: the text to replace is empty.")
    return Replace(path, old, new, everywhere)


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
    return _checked_update(path, move_to, body)


def _checked_update(path: str, move_to: str | None, body: _Numbered) -> Update:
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
