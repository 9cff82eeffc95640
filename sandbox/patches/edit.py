"""Apply hunks to a file's bytes. Every line that no hunk removes is copied exactly."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import replace

from refold.sandbox.patches import limits
from refold.sandbox.patches.errors import PatchError, clip
from refold.sandbox.patches.locate import Placer, indentation
from refold.sandbox.patches.sections import Hunk, HunkLine, Replace

_BOM = "\ufeff"


def apply_hunks(content: bytes, hunks: list[Hunk], budget: limits.SearchBudget) -> bytes:
    text = _editable_text(content, [line for hunk in hunks for line in hunk.signed("+")])
    budget.spend(len(content) // 100)
    bom = _BOM if text.startswith(_BOM) else ""
    if bom:
        hunks = [_without_bom(hunk) for hunk in hunks]
    *whole, unfinished = text.removeprefix(bom).split("\n")
    lines = [line.removesuffix("\r") for line in whole]
    endings = ["\r\n" if line.endswith("\r") else "\n" for line in whole]
    if unfinished:
        lines.append(unfinished)
        endings.append(endings[-1] if endings else "\n")

    # Slot 2n holds what is inserted before line n, and slot 2n + 1 that line.
    slots = [""] * (2 * len(lines) + 1)
    slots[1::2] = map(str.__add__, lines, endings)
    inserted: dict[int, list[str]] = {}
    final_newline = not unfinished
    placer = Placer(lines, hunks, budget)
    for written in hunks:
        index, hunk = placer.place(written)
        for sign, line in _reindented(hunk, lines[index : index + len(hunk.old)]):
            if sign == "+":
                ending = endings[max(index - 1, 0)] if endings else "\n"
                inserted.setdefault(index, []).append(line + ending)
                continue
            if sign == "-":
                slots[2 * index + 1] = ""
            index += 1
        if index == len(lines) and hunk.final_newline is not None:
            final_newline = hunk.final_newline
    for index, new_lines in inserted.items():
        slots[2 * index] = "".join(new_lines)

    result = "".join(slots)
    # Deleting the last line must not take the newline of the line before it.
    if not final_newline and any(slots[-2:]):
        ending = endings[-1] if endings else "\n"
        shorter = result.removesuffix(ending)
        if shorter and not shorter.endswith("\n"):  # An empty last line needs its newline.
            result = shorter
    return (bom + result).encode(errors="surrogateescape")


def replace_text(
    content: bytes, section: Replace, budget: limits.SearchBudget
) -> tuple[bytes, int]:
    """Return the new content, and the number of replacements."""
    text = _editable_text(content, section.new.split("\n"))
    budget.spend(len(content) // 100)
    old, new = section.old, section.new
    if text.count("\r\n") == text.count("\n") > 0:
        old, new = (each.replace("\r\n", "\n").replace("\n", "\r\n") for each in (old, new))
    first = text.find(old)
    if first < 0:  # Whole lines may still match, apart from their spacing.
        lines = [HunkLine("-", line) for line in _split(section.old)]
        lines += [HunkLine("+", line) for line in _split(section.new)]
        if section.everywhere:
            raise PatchError(f"{clip(section.old)!r} is not in the file. Read it again.")
        return apply_hunks(content, [Hunk(3, lines=lines)], budget), 1
    if not section.everywhere and (second := text.find(old, first + 1)) >= 0:
        one, other = (text.count("\n", 0, at) + 1 for at in (first, second))
        raise PatchError(
            f"the text to replace is in more than one place: at line {one} and at line {other}. "
            "Include more of the text around it, or replace all of them."
        )
    count = text.count(old)
    if len(text) + count * (len(new) - len(old)) > limits.FILE_BYTES:
        raise PatchError(f"it would grow past {limits.FILE_BYTES // limits.MB} MB.")
    return text.replace(old, new).encode(errors="surrogateescape"), count


def _split(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def _editable_text(content: bytes, added: list[str]) -> str:
    """Decode without loss, so that an ASCII edit works in any encoding that extends ASCII."""
    if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" in content:
        raise PatchError(
            "it is binary, UTF-16 or UTF-32, which a patch would damage. Edit it with a command "
            "that keeps its format."
        )
    if content.count(b"\n") > limits.FILE_LINES:
        raise PatchError(f"it has over {limits.FILE_LINES:,} lines. Edit it with a command.")
    foreign = next((line for line in added if not line.isascii()), "")
    if foreign and not is_utf8(content):
        raise PatchError(
            f"it is not UTF-8, so only ASCII can be added to it, which {clip(foreign)!r} is not. "
            "Leave such lines as context, or edit it with a command that names its encoding."
        )
    return content.decode(errors="surrogateescape")


def is_utf8(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content


def _without_bom(hunk: Hunk) -> Hunk:
    return replace(
        hunk, lines=[HunkLine(sign, text.removeprefix(_BOM)) for sign, text in hunk.lines]
    )


def _reindented(hunk: Hunk, matched: list[str]) -> list[HunkLine]:
    """If the whole hunk is indented too much or too little, correct its added lines too."""
    pairs = {
        (indentation(written), indentation(real))
        for written, real in zip(hunk.old, matched, strict=True)
        if real.strip()
    }
    added = [indentation(text) for text in hunk.signed("+") if text.strip()]
    if not pairs or not added:
        return hunk.lines
    if (width := _spaces_per_tab(pairs)) and not any("\t" in each for each in added):
        return [HunkLine(sign, _with_tabs(text, width)) for sign, text in hunk.lines]
    written, real = min(pairs)
    excess = written.removesuffix(real) if written.endswith(real) else ""
    lack = real.removesuffix(written) if real.endswith(written) else ""
    uniform = all(lack + written == excess + real for written, real in pairs)
    # The added lines may be right as they are: shift them only if they share the mistake.
    shares_mistake = added[0] in {written for written, _ in pairs} or (
        excess == "\t" and added[0] not in {real for _, real in pairs}
    )
    only_a_sign_slipped = excess + lack == " " and not hunk.signed("-")
    if only_a_sign_slipped or not (
        uniform and shares_mistake and all(a.startswith(excess) for a in added)
    ):
        return hunk.lines
    return [
        HunkLine(sign, (lack if text.strip() else "") + text.removeprefix(excess))
        for sign, text in hunk.lines
    ]


def _spaces_per_tab(pairs: set[tuple[str, str]]) -> int:
    """Return how many spaces a hunk consistently writes for each of the file's tabs, or 0."""
    written, real = max(pairs, key=lambda pair: len(pair[1]))
    width = len(written) // len(real) if "\t" in real else 0
    is_consistent = all(real.replace("\t", " " * width) == written for written, real in pairs)
    return width if width > 1 and is_consistent else 0


def _with_tabs(line: str, width: int) -> str:
    tabs = (len(line) - len(line.lstrip(" "))) // width
    return "\t" * tabs + line[tabs * width :]
