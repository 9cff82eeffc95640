"""Append events to a log, and keep the state that they reduce to."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, SessionBusy, StorageError
from refold.events.history import Step, uncompacted
from refold.events.log import lines
from refold.events.log.reader import MAX_LINE_BYTES, LogReader
from refold.events.reducer import reduce
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.store.disk import storing, sync_file, sync_folder, write_all
from refold.events.store.lock import open_locked, unlock_and_close
from refold.events.types import Event, InputQueued, UserMessage
from refold.events.values import Stored

if TYPE_CHECKING:
    from refold.events.secrets.output import OutputMasker

_OUTSIDE_TEXT: dict[type, tuple[str, ...]] = {
    ev.ToolOutput: ("text",),
    ev.ToolFinished: ("output", "note"),
    ev.ContextAdded: ("text",),
    ev.Warned: ("text",),
    ev.HookStarted: ("command",),
    ev.HookFinished: ("message", "output"),
    ev.UserCommandStarted: ("command",),
    ev.UserCommandFinished: ("output",),
    ev.Checked: ("output",),
}

# A listener receives the event, its line in the log, and the state after it.
Listener = Callable[[Event, bytes, State], None]
E = TypeVar("E", bound=Event)


class Journal:
    """The only writer of a log. It holds the log's lock until `close` or the process's end."""

    def __init__(self, path: Path, blobs: BlobStore, secrets: Secrets) -> None:
        self.path, self.blobs, self.secrets = path, blobs, secrets
        self._masker: OutputMasker | None = None
        self.listeners: list[Listener] = []
        self._broken: StorageError | None = None
        self._on_first_append: Callable[[], None] | None = None
        self._descriptor = lock_log(path)
        try:
            reader = LogReader(path)
            self._state = reader.fold()
            if self._state and self._state.too_new:
                raise RefoldError(
                    f"session {path.stem} can be viewed but not continued: "
                    f"{self._state.too_new}. Upgrade refold"
                )
        except BaseException:
            self.close()
            raise
        self.seq, self._chain, self._state_limits = reader.seq, reader.chain, reader.state_limits
        self._whole_size, self._torn = reader.size, reader.torn

    @property
    def started(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> State:
        assert self._state is not None, "nothing comes before session_started"
        return self._state

    @property
    def masker(self) -> "OutputMasker":
        """The masks for text from outside, such as a command's output."""
        if not self._masker or self._masker.secrets is not self.secrets:
            from refold.events.secrets.output import OutputMasker

            self._masker = OutputMasker(self.secrets, self._written, self._open_calls)
        return self._masker

    @property
    def is_broken(self) -> bool:
        """Whether a write has failed, so that nothing more can be logged."""
        return self._broken is not None

    @property
    def head(self) -> str:
        return self._chain.head

    def repair_tail(self) -> Stored | None:
        """Move a torn last line to the blob store, so that the next event starts a new line."""
        torn = Stored(self.blobs.put(self._torn), len(self._torn)) if self._torn else None
        size = self._whole_size
        with storing(self.path):
            if torn:
                os.ftruncate(self._descriptor, size)
            if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                write_all(self._descriptor, b"\n")
        return torn

    def before_first_append(self, callback: Callable[[], None]) -> None:
        """Have `callback` log the writer's opening event, but only once it has something to log."""
        self._on_first_append = callback

    def begin(self) -> None:
        """Log the writer's opening event now, unless that has been done."""
        if callback := self._on_first_append:
            self._on_first_append, seq = None, self.seq
            try:
                callback()
            finally:
                if self.seq == seq:  # It failed, and no other event may come first.
                    self._on_first_append = callback

    def append(self, event: E) -> E:
        """Log an event, reduce it and tell the listeners. Return it as it was logged."""
        if self._broken:
            raise self._broken
        self.begin()
        stamped = replace(event, seq=self.seq + 1, ts=event.ts or time.time_ns() // 1_000_000)
        encoded = lines.encode(self._masked(stamped), self.secrets)
        if len(encoded) >= MAX_LINE_BYTES - lines.SEAL_SIZE:
            raise StorageError("an event is longer than 128 MB, the most that a log's line holds")
        # Reducing the decoded event keeps the live state equal to the state read from the file.
        logged = lines.decoder.decode(encoded)
        state = reduce(self._state, logged)
        # A reader enforces the same limits, so a log that exceeded them would not open again.
        if excess := self._state_limits.excess(state, logged):
            raise RefoldError(f"the session cannot take this: {excess}")
        chain = self._chain.copy()  # If the write fails, the head must still be the file's.
        line = chain.seal(encoded)
        self._write(lambda: write_all(self._descriptor, line))
        self.seq, self._state, self._chain = logged.seq, state, chain
        for listener in self.listeners:
            listener(logged, line, state)
        return cast(E, logged)

    def sync(self) -> None:
        """Flush the log to disk. Call this before each side effect, in case of a power cut."""
        self._write(lambda: sync_file(self._descriptor))

    def close(self) -> None:
        unlock_and_close(self._descriptor)

    def _masked(self, event: Event) -> Event:
        """Mask credentials in the fields that hold text from outside, whoever filled them."""
        if self._masker and isinstance(event, UserMessage | ev.ToolStarted):
            self._masker.refresh()
        if isinstance(event, UserMessage | InputQueued):
            return replace(event, text=self.masker.mask_known(event.text))
        texts = {n: text for n in _OUTSIDE_TEXT.get(type(event), ()) if (text := getattr(event, n))}
        if not texts:
            return event
        return replace(event, **{name: self.masker.mask(text) for name, text in texts.items()})

    def _open_calls(self) -> list[str]:
        step = self._state.conversation.step if self._state else None
        return [call.arguments for call in step.open_calls] if step else []

    def _written(self) -> Iterator[str]:
        """Yield what the user and the model have written in the conversation."""
        conversation = self._state.conversation if self._state else None
        items = uncompacted(conversation.history) if conversation else []
        for item in (*items, conversation and conversation.step):
            if isinstance(item, Step):
                yield from (call.arguments for call in item.reply.calls)
            elif isinstance(item, UserMessage):
                yield item.text

    def _write(self, operation: Callable[[], None]) -> None:
        try:
            with storing(self.path):
                operation()
        except StorageError as error:
            self._broken = error  # Half a line may be on disk, so nothing may follow it.
            raise


def lock_log(path: Path) -> int:
    """Open and lock a log, and return its descriptor. Raise SessionBusy if it is locked."""
    with storing(path):
        try:
            descriptor = open_locked(path, wait=False, flags=os.O_RDWR | os.O_APPEND | os.O_CREAT)
        except BlockingIOError:
            raise SessionBusy(
                f"session {path.stem} is open in another refold",
                f"Wait for that one, or work on a copy: refold fork {path.stem}",
            ) from None
        if not os.fstat(descriptor).st_size:
            sync_folder(path.parent)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    os.close(descriptor)
    raise RefoldError(f"session {path.stem} has just been purged or deleted. Try again")
