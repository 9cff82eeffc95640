"""Copying a session together with its subagents."""

from collections.abc import Callable
from pathlib import Path

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log.subagent_logs import Member, heads_of, subagents
from refold.events.store.blobs import BlobStore
from refold.events.store.refs import check_team_size
from refold.runtime.sharing.rewrite import Rewrite, VerifiedLog


class SessionGroup:
    """A checked log, and its subagents'. One that cannot be read is left out, and named."""

    def __init__(self, log: Path, blobs: BlobStore, kind: type[VerifiedLog] = VerifiedLog) -> None:
        self.lead = kind(log, blobs)
        self.members: dict[Member, VerifiedLog] = {}
        self.missing: list[Member] = []
        versions = 0
        for member in subagents(log):
            if member.seq > self.lead.seq:
                break  # The session is running, and has gone on since.
            if source := _readable(member, blobs, kind):
                self.members[member] = source
                versions += len(source.needs.versions)
                check_team_size(versions)
            else:
                self.missing.append(member)

    @property
    def sources(self) -> list[VerifiedLog]:
        return [self.lead, *self.members.values()]

    def copy(
        self,
        folder: Path,
        rewrite: Callable[[VerifiedLog], Rewrite],
        ending: type[ev.Exported] | None,
    ) -> list[Rewrite]:
        """Each log keeps its name. The lead's comes first, and has the heads of the copies."""
        rewrites = [rewrite(source) for source in self.sources]
        for member, made in zip(self.members, rewrites[1:], strict=True):
            copy = _written(folder, made, ending)
            recorded = {end.head for end in member.ends}
            pairs = zip(heads_of(made.source.path), heads_of(copy), strict=False)
            rewrites[0].heads |= {old: new for old, new in pairs if old in recorded}
        _written(folder, rewrites[0], ending)
        return rewrites


def digests_of(rewrites: list[Rewrite]) -> list[str]:
    return sorted(set[str]().union(*(rewrite.needs.digests() for rewrite in rewrites)))


def _readable(member: Member, blobs: BlobStore, kind: type[VerifiedLog]) -> VerifiedLog | None:
    try:
        return kind(member.log, blobs) if member.log else None
    except RefoldError:
        return None


def _written(folder: Path, rewrite: Rewrite, ending: type[ev.Exported] | None) -> Path:
    with (copy := folder / rewrite.source.path.name).open("wb") as file:
        file.writelines(rewrite.lines(ending))
    return copy
