"""A log with some of its text masked and some files left out, which is still a valid log."""

import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log import lines
from refold.events.log.reader import LogReader
from refold.events.reducer import reduce
from refold.events.secrets.known_keys import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.refs import BlobRefs
from refold.runtime.loop.render import Renderer
from refold.runtime.sharing.mask import Masker
from refold.runtime.sharing.omit_files import Withholder

_NO_SECRETS = Secrets({})


class VerifiedLog:
    """A log that has been checked, up to where it ended then: it may still be growing."""

    def __init__(self, path: Path, blobs: BlobStore) -> None:
        self.path, self.needs = path, BlobRefs(blobs)
        self._reader = reader = LogReader(path, on_event=self.needs.add, every_line=True)
        self.state = reader.state()
        if self.state.too_new:
            raise RefoldError(
                f"session {path.stem} is in a newer format: {self.state.too_new}. Upgrade refold"
            )
        self.seq, self.head, self.torn = reader.seq, reader.chain.head, reader.torn

    def events(self) -> Iterator[ev.Event]:
        for event in LogReader(self.path):
            yield event
            if event.seq == self.seq:
                return


class OverlayBlobStore(BlobStore):
    """A store that keeps what is put in it in memory, and reads the rest from another."""

    def __init__(self, under: BlobStore) -> None:
        super().__init__(under.folder)
        self._under, self.place = under, under.place
        self.added: dict[str, bytes] = {}

    def put(self, content: bytes) -> str:
        digest = digest_of(content)
        if self._under.get(digest) is None:
            self.added[digest] = content
        return digest

    def __contains__(self, digest: str) -> bool:
        return digest in self.added or digest in self._under

    def __getitem__(self, digest: str) -> bytes:
        return self.added[digest] if digest in self.added else self._under[digest]


class Rewrite:
    """Every event keeps its number, and the chain starts anew at the first line that differs."""

    def __init__(
        self, source: VerifiedLog, blobs: OverlayBlobStore, masker: Masker, withholder: Withholder
    ) -> None:
        self.source, self.blobs, self.masker, self.withholder = source, blobs, masker, withholder
        self.needs, self.chain = BlobRefs(blobs), lines.HashChain()
        self.heads: dict[str, str] = {}  # What those of its subagents' logs have become.
        self._renderer = Renderer(blobs)

    def lines(self, ending: type[ev.Exported | ev.Purged] | None) -> Iterator[bytes]:
        state = None
        for event in self.masker.events(map(self.withholder.event, self.source.events())):
            if state and isinstance(event, ev.ModelRequested):
                event = self._request(state, event)
            elif isinstance(event, ev.TaskFinished):
                event = replace(event, head=self.heads.get(event.head, event.head))
            state = reduce(state, event)
            self.needs.add(event)
            yield self._line(event)
        if ending:
            yield self._line(
                ending(
                    seq=self.source.seq + 1,
                    ts=time.time_ns() // 1_000_000,
                    old_head=self.source.head,
                    redactions=self.masker.count,
                    withheld=self.withholder.paths,
                )
            )

    def _line(self, event: ev.Event) -> bytes:
        return self.chain.seal(lines.encode(event, _NO_SECRETS))

    def _request(self, state: State, sent: ev.ModelRequested) -> ev.ModelRequested:
        """Once any text is masked, a request is what the masked log renders to."""
        literal = "".join(part for part in sent.parts if isinstance(part, str)) + sent.tail
        if not self.masker.count:
            self.masker.count += len(self.masker.secrets(literal))
        if not self.masker.count:
            return sent
        new = self._renderer.request(state).event
        is_redacted = sent.redacted or new.sha256 != sent.sha256
        return replace(new, seq=sent.seq, ts=sent.ts, redacted=is_redacted)
