"""Rewrite logs with text masked and files left out, so that they are still valid logs."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log import lines
from refold.events.log.reader import DamagedLog, LogReader
from refold.events.log.subagent_logs import Member, heads_of, subagents
from refold.events.log.verify import ReadLog
from refold.events.reducer import reduce
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.refs import BlobRefs, check_team_size
from refold.events.walk import may_name_blobs
from refold.runtime.loop.render import Renderer
from refold.runtime.sharing.mask import Masker
from refold.runtime.sharing.omit_files import FileOmitter

_NO_SECRETS = Secrets({})


class NewerFormat(RefoldError):
    """A log has events that this version cannot read, and so cannot rewrite."""


class VerifiedLog:
    """A log that has been checked. Events appended after the check are ignored."""

    def __init__(self, path: Path, blobs: BlobStore) -> None:
        self.path, self.read = path, ReadLog(path, blobs)
        if isinstance(self.read.outcome, DamagedLog):
            raise self.read.outcome
        self.state, reader = self.read.outcome, self.read.reader
        self.refs, self.non_deltas = self.read.refs, self.read.non_deltas
        if self.state.too_new:
            raise NewerFormat(
                f"session {path.stem} is in a newer format: {self.state.too_new}. Upgrade refold"
            )
        self.seq, self.head, self.torn = reader.seq, reader.chain.head, reader.torn

    def events(self) -> Iterator[ev.Event]:
        for event in LogReader(self.path):
            yield event
            if event.seq == self.seq:
                return


class OverlayBlobStore(BlobStore):
    """Keeps new blobs in memory, and reads all others from another store."""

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

    def get_all(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
        for digest, content in self._under.get_all(digests):
            yield digest, self.added.get(digest, content)


class Rewrite:
    """Produces the new lines of one log. Events keep their numbers, and hashes are recomputed.

    `events` stands in for the source's own, if it is given.
    """

    def __init__(
        self,
        source: VerifiedLog,
        blobs: OverlayBlobStore,
        masker: Masker,
        omitter: FileOmitter,
        events: Iterable[ev.Event] | None = None,
    ) -> None:
        self._events = events or source.events()
        self.source, self.blobs, self.masker, self.omitter = source, blobs, masker, omitter
        self.refs, self.chain = BlobRefs(blobs, source.refs.manifests), lines.HashChain()
        self.heads: dict[str, str] = {}  # Maps the old heads of subagent logs to the new ones.
        self._renderer = Renderer(blobs)
        self._state: State | None = None
        self._unfolded: list[ev.Event] = []  # No state is needed until something is masked.

    def lines(self, ending: type[ev.Exported | ev.Purged] | None) -> Iterator[bytes]:
        for event in self.masker.events(map(self.omitter.event, self._events)):
            if isinstance(event, ev.ModelRequested):
                event = self._request(event)
            elif isinstance(event, ev.TaskFinished):
                event = replace(event, head=self.heads.get(event.head, event.head))
            if type(event) is not ev.ModelDelta:
                self._unfolded.append(event)
                self.refs.add(event)
            yield self._line(event)
        if self.masker.count or self.omitter.paths:
            self._folded()  # This raises an error if the changes have made the log invalid.
        if ending:
            yield self._line(
                ending(
                    seq=self.source.seq + 1,
                    ts=time.time_ns() // 1_000_000,
                    old_head=self.source.head,
                    redactions=self.masker.count,
                    withheld=self.omitter.paths,
                )
            )

    def file_contents(self) -> set[str]:
        """Return the blobs of the files that the new log will have. Masking leaves those alone."""
        refs = BlobRefs(self.blobs, self.source.refs.manifests)
        for event in filter(may_name_blobs, self.source.non_deltas):
            refs.add(self.omitter.event(event))
        return {state.blob for _, _, state in refs.versions if state and state.blob}

    def _line(self, event: ev.Event) -> bytes:
        return self.chain.seal(lines.encode(event, _NO_SECRETS))

    def _folded(self) -> State:
        for event in self._unfolded:
            self._state = reduce(self._state, event)
        self._unfolded.clear()
        assert self._state
        return self._state

    def _request(self, sent: ev.ModelRequested) -> ev.ModelRequested:
        """Render a request again from the masked log, once any text has been masked."""
        if not self.masker.count:
            literal = "".join(part for part in sent.parts if isinstance(part, str)) + sent.tail
            self.masker.count += len(self.masker.secrets.spans(literal))
        if not self.masker.count:
            return sent
        new = self._renderer.request(self._folded()).event
        is_redacted = sent.redacted or new.sha256 != sent.sha256
        return replace(new, seq=sent.seq, ts=sent.ts, redacted=is_redacted, estimate=sent.estimate)


class SessionGroup:
    """A verified log and its subagents' logs. Unreadable ones are listed in `missing`."""

    def __init__(self, log: Path, blobs: BlobStore) -> None:
        self.lead = VerifiedLog(log, blobs)
        self.members: dict[Member, VerifiedLog] = {}
        self.missing: list[Member] = []
        versions = 0
        for member in subagents(log):
            if member.seq > self.lead.seq:
                break  # The session is running, and started this subagent after the check.
            if source := _readable(member, blobs):
                self.members[member] = source
                versions += len(source.refs.versions)
                check_team_size(versions)
            else:
                self.missing.append(member)

    @property
    def sources(self) -> list[VerifiedLog]:
        return [self.lead, *self.members.values()]

    def copy(
        self,
        folder: Path,
        rewrites: list[Rewrite],
        ending: type[ev.Exported] | None,
    ) -> None:
        """Write the rewrite of each of the `sources` into `folder`, under its own name."""
        for member, made in zip(self.members, rewrites[1:], strict=True):
            copy = _written(folder, made, ending)
            recorded = {end.head for end in member.ends}
            pairs = zip(heads_of(made.source.path), heads_of(copy), strict=False)
            rewrites[0].heads |= {old: new for old, new in pairs if old in recorded}
        _written(folder, rewrites[0], ending)


def digests_of(rewrites: list[Rewrite]) -> list[str]:
    return sorted(set[str]().union(*(rewrite.refs.digests() for rewrite in rewrites)))


def _readable(member: Member, blobs: BlobStore) -> VerifiedLog | None:
    try:
        return VerifiedLog(member.log, blobs) if member.log else None
    except RefoldError:
        return None


def _written(folder: Path, rewrite: Rewrite, ending: type[ev.Exported] | None) -> Path:
    with (copy := folder / rewrite.source.path.name).open("wb") as file:
        file.writelines(rewrite.lines(ending))
    return copy
