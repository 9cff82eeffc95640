"""Decodes a command's output, masks secrets in it, limits its size and logs it."""

import codecs

from refold.events.history import HEAD_CHARS, TAIL_CHARS
from refold.events.log.journal import Journal
from refold.events.secrets.output import MaskedOutput
from refold.events.types import ToolOutput
from refold.events.values import Stored

KEPT_BYTES = 4 * 2**20  # Past this, only the end is kept.
_END_BYTES = 2**17


class OutputRecorder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unlogged = MaskedOutput(journal.masker)
        self._size = 0
        self._end = bytearray()

    def add(self, printed: bytes) -> None:
        room = max(0, KEPT_BYTES - self._size)
        self._size += len(printed)
        if room:
            self._unlogged.add(self._decoder.decode(printed[:room]))
        if len(printed) > room:
            self._end += printed[room:]
            del self._end[:-_END_BYTES]

    def flush(self) -> None:
        """Log what a command that is still running has printed, so that a kill keeps it."""
        if text := self._store_middle(self._unlogged.take()):
            self._journal.append(ToolOutput(text=text))

    def finish(self, *, last: bool = True) -> str:
        """Return the output that is not logged yet. If `last` is false, more output may follow."""
        dropped = self._size - KEPT_BYTES - len(self._end)
        text = ""
        end = self._decoder.decode(self._end, final=last)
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

    def _store_middle(self, text: str) -> str:
        """Log the start of a long text, store its middle as a blob, and return its end."""
        if len(text) <= HEAD_CHARS + TAIL_CHARS:
            return text
        middle = text[HEAD_CHARS:-TAIL_CHARS]
        stored = Stored(self._journal.blobs.put(middle.encode()), len(middle))
        self._journal.append(ToolOutput(text=text[:HEAD_CHARS], stored=stored))
        return text[-TAIL_CHARS:]
