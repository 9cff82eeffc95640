"""Decodes a command's output, masks keys in it, limits its size and logs it."""

import codecs

from refold.events.history import HEAD_CHARS, TAIL_CHARS
from refold.events.log.journal import Journal
from refold.events.secrets.masking import MaskedStream
from refold.events.types import ToolOutput
from refold.events.values import Stored

KEPT_BYTES = 4 * 2**20  # Past this, only the end is kept.
_END_BYTES = 2**17


class OutputRecorder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unlogged = MaskedStream(journal.secrets)
        self._size = 0
        self._end = bytearray()

    def add(self, printed: bytes) -> None:
        room = max(0, KEPT_BYTES - self._size)
        self._size += len(printed)
        if room:
            self._add_text(self._decoder.decode(printed[:room]))
        if len(printed) > room:
            self._end += printed[room:]
            del self._end[:-_END_BYTES]

    def flush(self) -> None:
        """Log what a command that is still running has printed, so that a kill keeps it."""
        if text := self._store_middle("".join(self._unlogged.take())):
            self._journal.append(ToolOutput(text=text))

    def finish(self, *, last: bool = True) -> str:
        """Return the output that is not logged yet. If `last` is false, more output may follow."""
        dropped = self._size - KEPT_BYTES - len(self._end)
        text = ""
        end = self._decoder.decode(self._end, final=last)
        if dropped > 0:
            # Either cut may split a key, so the text next to each cut is dropped too.
            secrets = self._journal.secrets
            text = "".join(self._unlogged.take())
            text += f"\n[about {dropped} bytes of output were not kept]\n"
            end = secrets.mask(end)[secrets.longest :]
            self._unlogged = MaskedStream(secrets)
        self._add_text(end)
        self._size, self._end = 0, bytearray()
        return self._store_middle(text + "".join(self._unlogged.take(last=last)))

    def _add_text(self, text: str) -> None:
        # A whole piece is held back if a key may start in it, so keep the last piece small.
        cut = max(0, len(text) - self._journal.secrets.longest)
        cut = max(cut, text.rfind("\n", cut) + 1)
        for piece in filter(None, (text[:cut], text[cut:])):
            self._unlogged.add(piece)

    def _store_middle(self, text: str) -> str:
        """Log the start of a long text, store its middle as a blob, and return its end."""
        if len(text) <= HEAD_CHARS + TAIL_CHARS:
            return text
        middle = text[HEAD_CHARS:-TAIL_CHARS]
        stored = Stored(self._journal.blobs.put(middle.encode()), len(middle))
        self._journal.append(ToolOutput(text=text[:HEAD_CHARS], stored=stored))
        return text[-TAIL_CHARS:]
