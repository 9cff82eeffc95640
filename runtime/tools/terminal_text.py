"""Turns what a program prints for a terminal into plain text."""

import re

from refold.events.lazy_regex import lazy_regex

_SEQUENCE = r"\[[0-?]{0,64}[ -/]{0,4}"  # Colours and cursor moves, without their last character.
_STRING = r"[\]PX^_][^\x07\x1b\n]{0,2048}"  # Titles and links, without their terminator.
_CODE = lazy_regex(rf"\x1b(?:{_SEQUENCE}[@-~]|{_STRING}(?:\x07|\x1b\\)|[()][0-9A-Z]|[78=>cM])")
_UNFINISHED_CODE = lazy_regex(rf"\x1b(?:{_SEQUENCE}|{_STRING}\x1b?|[()])?\Z")
_TO_LINE_START = lazy_regex(r"\x1b\[[01]?G")
_OVERWRITTEN = lazy_regex(r"\r[^\r\n]{0,1000}+(?=\r{1,8}[^\r\n])")
_LAST_FRAME = lazy_regex(r"\r[^\r\n]{0,1000}+\r{0,8}\Z")
_PROGRESS = lazy_regex(r"\d ?%|\d/\d|[\u2501\u2588-\u259f\u2800-\u28ff]|^\r\W{0,2}$")
_LOOK_BACK = 2100


class PlainText:
    """Removes terminal codes from a stream, and the overwritten frames of progress bars."""

    def __init__(self) -> None:
        self.from_terminal = False  # A terminal turns each line break into CRLF.
        self._code = ""  # The start of a code whose end has not arrived.
        self._frame = ""  # The text from a carriage return on, which may yet be overwritten.

    def add(self, text: str) -> str:
        text, self._code = _split_off(_UNFINISHED_CODE, self._code + text)
        if "\x1b" in text:
            text = _CODE.sub("", _TO_LINE_START.sub("\r", text))
        text, self._frame = self._frame + text, ""
        if "\r" in text:
            # Other text stays, since an old file may end its lines with a carriage return.
            text = _OVERWRITTEN.sub(lambda old: "" if _PROGRESS.search(old[0]) else old[0], text)
            text, self._frame = _split_off(_LAST_FRAME, text)
        return text.replace("\r\n", "\n") if self.from_terminal else text

    def flush(self) -> str:
        """Return the text that was held back."""
        frame, self._frame = self._frame, ""
        return frame


def _split_off(ending: re.Pattern[str], text: str) -> tuple[str, str]:
    found = ending.search(text, max(0, len(text) - _LOOK_BACK))
    return (text[: found.start()], found[0]) if found else (text, "")
