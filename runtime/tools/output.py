"""Decodes a command's output, masks secrets in it, limits its size and logs it."""

import codecs

from refold.events.history import HEAD_CHARS, TAIL_CHARS
from refold.events.lazy_regex import lazy_regex
from refold.events.log.journal import Journal
from refold.events.secrets.output import MaskedOutput
from refold.events.types import ToolOutput
from refold.events.values import Stored
from refold.runtime.tools.terminal_text import PlainText

KEPT_BYTES = 4 * 2**20  # Past this, only the end is kept.
_END_BYTES = 2**17
_RECENT_BYTES = 2**15
_NOT_UTF8 = lazy_regex("[\udc80-\udcff]")
NOT_UTF8 = (
    "Some of this is not UTF-8, and U+FFFD stands for each byte that could not be shown. If it is "
    "text, `file` may name its encoding, and `iconv -f ENCODING -t UTF-8` reads it."
)


class OutputRecorder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.plain = PlainText()
        self.has_invalid_bytes = False
        self._recent = bytearray()
        self._unlogged = MaskedOutput(journal.masker)
        self._size = 0
        self._end = bytearray()

    def add(self, printed: bytes) -> None:
        self._recent += printed[-_RECENT_BYTES:]
        del self._recent[:-_RECENT_BYTES]
        room = max(0, KEPT_BYTES - self._size)
        self._size += len(printed)
        if room:
            self._unlogged.add(self._text_of(printed[:room]))
        if len(printed) > room:
            self._end += printed[room:]
            del self._end[:-_END_BYTES]

    @property
    def ending(self) -> str:
        """The last of the output, not masked. Never show or log it."""
        return PlainText().add(self._recent[-4000:].decode(errors="replace"))

    def recent(self, most_chars: int) -> str:
        """Return the last lines of the output, whether or not they have been read."""
        plain, masker = PlainText(), self._journal.masker
        plain.from_terminal = self.plain.from_terminal
        text = masker.mask(plain.add(self._recent.decode(errors="replace")) + plain.flush())
        if len(self._recent) == _RECENT_BYTES:
            text = text[masker.longest :]  # The cut may have split a secret.
        elif len(text) <= most_chars:
            return text
        end = text[-most_chars:]
        return "[…]\n" + (end.partition("\n")[2] or end)

    @property
    def unread_lines(self) -> int:
        """How many of the last lines `finish` has not returned yet, in whole or in part."""
        return len(self._recent[-self._size :].splitlines()) if self._size else 0

    def flush(self) -> None:
        """Log what a command that is still running has printed, so that a kill keeps it."""
        if text := self._store_middle(self._unlogged.take()):
            self._journal.append(ToolOutput(text=text))

    def finish(self, *, last: bool = True) -> str:
        """Return the output that is not logged yet. If `last` is false, more output may follow."""
        dropped = self._size - KEPT_BYTES - len(self._end)
        text = ""
        end = self._text_of(self._end, last=last) + self.plain.flush()
        if dropped > 0:
            # Either cut may split a key, so the text next to each cut is dropped too.
            masker = self._journal.masker
            text = self._unlogged.take()
            text += f"\n[about {dropped} bytes of output were not kept]\n"
            end = masker.mask(end)[masker.longest :]
            self._unlogged = MaskedOutput(masker)
        self._unlogged.add(end)
        self._size, self._end = 0, bytearray()
        return self._store_middle(text + self._unlogged.take(last=last))

    def _text_of(self, printed: bytes | bytearray, *, last: bool = False) -> str:
        text = self._decoder.decode(printed, final=last)
        if not text.isascii():
            text, count = _NOT_UTF8.subn("\ufffd", text)
            self.has_invalid_bytes |= count > 0 and self._size <= KEPT_BYTES
        return self.plain.add(text)

    def _store_middle(self, text: str) -> str:
        """Log the start of a long text, store its middle as a blob, and return its end."""
        if len(text) <= HEAD_CHARS + TAIL_CHARS:
            return text
        middle = text[HEAD_CHARS:-TAIL_CHARS]
        stored = Stored(self._journal.blobs.put(middle.encode()), len(middle))
        self._journal.append(ToolOutput(text=text[:HEAD_CHARS], stored=stored))
        return text[-TAIL_CHARS:]
