"""Reads the whole output of a call. The state keeps only the two ends of a long one."""

from pathlib import Path

from refold.events.errors import BlobError
from refold.events.history import ToolResult
from refold.events.log.reader import LogReader
from refold.events.store.blobs import BlobStore
from refold.events.types import ToolFinished, ToolOutput


class WholeOutputs:
    """Reads the log when a long output is first needed, and again only for a newer call."""

    def __init__(self, log: Path, blobs: BlobStore) -> None:
        self._log, self._blobs = log, blobs
        self._pieces: dict[int, list[ToolOutput]] = {}  # By the number of the call's last event.

    def of(self, result: ToolResult) -> str:
        if not result.printed.omitted:
            return result.printed.head + result.printed.tail
        if result.finished.seq not in self._pieces:
            self._read()
        pieces = self._pieces.get(result.finished.seq, [])
        return "".join(map(self._text_of, pieces)) + result.finished.output

    def _read(self) -> None:
        pieces: list[ToolOutput] = []
        for event in LogReader(self._log):
            if isinstance(event, ToolOutput):
                pieces.append(event)
            elif isinstance(event, ToolFinished):
                self._pieces[event.seq], pieces = pieces, []

    def _text_of(self, piece: ToolOutput) -> str:
        if not piece.stored:
            return piece.text
        try:
            return piece.text + self._blobs[piece.stored.blob].decode()
        except BlobError:
            return f"{piece.text}\n[{piece.stored.size} characters are missing from the store]\n"
