"""Chooses background tints that suit the terminal's own background colour.

Text uses only the terminal's 16 colours. Those have no faint backgrounds, so the tints need to know
whether the terminal is dark or light. A terminal that does not tell us gets no tints.
"""

import os
import re
from collections.abc import Callable

QUERY = "\x1b]11;?\x1b\\"
_START = "\x1b]11;"
_ANSWER = re.compile(r"\x1b\]11;([^\x07\x1b]{0,40})(?:\x07|\x1b\\)")
_RGB = re.compile(r"rgba?:([\da-f]{2})\w*/([\da-f]{2})\w*/([\da-f]{2})", re.IGNORECASE)
_LONGEST_ANSWER = 50
_GREEN, _RED, _GREY = (46, 160, 67), (248, 81, 73), (128, 128, 128)
# For each tint: the colour to mix in, its share, and the nearest of 256 colours on dark and light.
_TINTS = {
    "added": (_GREEN, 0.16, 22, 194),
    "added words": (_GREEN, 0.42, 28, 157),
    "removed": (_RED, 0.14, 52, 224),
    "removed words": (_RED, 0.38, 88, 217),
    "prompt": (_GREY, 0.18, 236, 254),
}

tints: dict[str, str] = {}  # Styles by name. It is empty until the terminal has answered.


def has_true_colour() -> bool:
    return os.environ.get("COLORTERM") in ("truecolor", "24bit")


def without_answer(read: Callable[[], str]) -> Callable[[], str]:
    """Wrap a reader of the keyboard, so that the answer to `QUERY` is used and not typed."""
    held = ""

    def use(answer: re.Match[str]) -> str:
        if rgb := _RGB.match(answer[1]):
            _set_background([int(part, 16) for part in rgb.groups()])
        return ""

    def filtered() -> str:
        nonlocal held
        text, held = _ANSWER.sub(use, held + read()), ""
        start = text.rfind(_START[:2], -_LONGEST_ANSWER)
        if start >= 0 and _START.startswith(text[start : start + len(_START)]):
            text, held = text[:start], text[start:]  # The rest of it is still on its way.
        return text

    return filtered


def _set_background(background: list[int]) -> None:
    is_light = sum(background) > 3 * 128
    for name, (colour, share, on_dark, on_light) in _TINTS.items():
        mixed = (round(b + (c - b) * share) for b, c in zip(background, colour, strict=True))
        nearest = f"color({on_light if is_light else on_dark})"
        tints[name] = f"on #{bytes(mixed).hex()}" if has_true_colour() else f"on {nearest}"
