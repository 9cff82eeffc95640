"""Extract the searchable text of a log, and cache it in one file for each session.

The file's first line holds the log's stamp and summary. The rest holds the turns, once a search has
needed them. A file counts only while its log exists and has that stamp, so a search can never find
what was deleted or purged.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from refold.events import VERSION
from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import shown_path
from refold.events.log.reader import LogReader
from refold.events.store.disk import make_private_folder
from refold.events.store.home import Home, SessionSummary, summarise

Kind = Literal["name", "prompt", "answer", "command", "path"]

_PATCHED_PATH = re.compile(r"^\*\*\* (?:\w+ File|Move to): (.+)", re.MULTILINE)
_ARGUMENTS: dict[str, Kind] = {
    "cmd": "command",
    "command": "command",
    "path": "path",
    "file_path": "path",
}


class Passage(Struct, frozen=True, array_like=True):
    seq: int
    kind: Kind
    text: str


class TurnText(Struct, frozen=True, array_like=True):
    number: int | None  # As in `turn:N`. None if the turn is not on the current branch.
    folded: bytes  # Each passage after `fold`, on a line of its own.
    encoded: Raw  # The passages. They are only decoded for a match.

    @property
    def passages(self) -> list[Passage]:
        return _PASSAGES.decode(self.encoded)


class _Header(Struct, frozen=True):
    stamp: str
    summary: SessionSummary


_HEADER = msgspec.json.Decoder(_Header)
_TURNS = msgspec.msgpack.Decoder(list[TurnText])
_PASSAGES = msgspec.msgpack.Decoder(list[Passage])


def fold(text: str) -> str:
    """Remove the differences that a search ignores: case, character width and white space."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class CachedText:
    """The summary and the turns of one log. `summary` is None if the log is gone or empty."""

    def __init__(self, home: Home, log: Path) -> None:
        self._log, self._file = log, home.text_cache(log.stem)
        self._stamp = _stamp(log)
        self.summary = self._read(with_turns=False)[0]
        if not self.summary:
            self.summary = summarise(log)
            self._write(b"")

    def turns(self) -> list[TurnText]:
        with suppress(ValueError):  # They are not cached yet, or the file is damaged.
            return _TURNS.decode(self._read(with_turns=True)[1])
        encoded = msgspec.msgpack.encode(_turns_of(self._log))
        self._write(encoded)
        return _TURNS.decode(encoded)

    def _read(self, *, with_turns: bool) -> tuple[SessionSummary | None, bytes]:
        with suppress(OSError, ValueError), open(self._file, "rb") as file:
            header = _HEADER.decode(file.readline())
            if header.stamp == self._stamp:
                return header.summary, file.read() if with_turns else b""
        return None, b""

    def _write(self, turns: bytes) -> None:
        """Replace the file, without a sync. If that fails, the next search is only slower."""
        if not self.summary:
            return
        draft = self._file.with_suffix(f".{os.urandom(4).hex()}")
        with suppress(OSError, UnicodeEncodeError):
            try:
                make_private_folder(draft.parent)
                draft.touch(0o600)
                header = msgspec.json.encode(_Header(self._stamp, self.summary))
                draft.write_bytes(b"%b\n%b" % (header, turns))
                draft.rename(self._file)
            finally:
                draft.unlink(missing_ok=True)
            if _stamp(self._log) != self._stamp:  # A purge or a deletion may have just missed it.
                self._file.unlink()


def _stamp(log: Path) -> str:
    with suppress(OSError):
        status = log.stat()
        return f"{VERSION} {status.st_ino} {status.st_size} {status.st_ctime_ns}"
    return ""


def _turns_of(log: Path) -> list[TurnText]:
    """Return the turns of every branch. Of a damaged log, return those before the damage."""
    # For the event that begins each turn, the event at which each distinct text first appears.
    found: dict[int, dict[tuple[Kind, str], int]] = {0: {}}
    is_open = False

    def note(event: ev.Event) -> None:
        nonlocal is_open
        if isinstance(event, ev.UserMessage) and not is_open:
            found[event.seq], is_open = {}, True
        elif isinstance(event, ev.TurnEnded):
            is_open = False
        for text in _texts(event):
            found[next(reversed(found))].setdefault(text, event.seq)

    numbers: dict[int, int] = {}
    with suppress(RefoldError):
        state = LogReader(log, on_event=note).state()
        numbers = {prompt.seq: n for n, prompt in enumerate(state.conversation.prompts, 1)}
        found[0]["name", state.name] = 1
    turns = []
    for start, texts in found.items():
        if passages := [Passage(seq, kind, text) for (kind, text), seq in texts.items() if text]:
            folded = "\n".join(fold(passage.text) for passage in passages).encode()
            turns.append(
                TurnText(numbers.get(start), folded, Raw(msgspec.msgpack.encode(passages)))
            )
    return turns


def _texts(event: ev.Event) -> Iterator[tuple[Kind, str]]:
    match event:
        case ev.UserMessage():
            yield "prompt", event.text
        case ev.ModelReplied():
            yield "answer", event.text
            # An imported session has only the calls, and none of the events that running them logs.
            for call in event.calls:
                given = call.given
                for name, kind in _ARGUMENTS.items():
                    if isinstance(value := given.get(name), str):
                        yield kind, value
                if isinstance(patch := given.get("input", call.arguments), str):
                    yield from (("path", path) for path in _PATCHED_PATH.findall(patch))
        case ev.ToolStarted(command=str(command)) | ev.UserCommandStarted(command=command):
            yield "command", command
        case ev.Checkpoint() if event.cause != "outside":
            yield from (("path", shown_path(path)) for path in event.paths)
