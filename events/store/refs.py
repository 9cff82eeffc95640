"""Collect the blobs that a log refers to."""

from typing import NamedTuple

from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileState
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import manifest_blobs, read_manifest
from refold.events.types import Checkpoint, Event
from refold.events.walk import ATTACHMENTS, may_name_blobs, states_in, values_in

# This is limited because someone else's log could name one large manifest on every line.
MAX_VERSIONS = 3_000_000
MAX_TEAM_VERSIONS = 10_000_000  # Each subagent has a manifest of its own.


class Version(NamedTuple):
    """The state of a path, as one event recorded it."""

    seq: int
    path: str
    state: FileState | None

    @property
    def blob(self) -> str | None:
        return self.state.blob if self.state else None


class BlobRefs:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self.versions: list[Version] = []  # In the order of the log.
        self.touched: set[str] = set()  # The paths that an event names outside a manifest.
        self.attachments: dict[str, int] = {}  # Maps each blob to the first event that names it.
        self.unreadable_manifests: dict[int, BlobError] = {}
        self._in_manifests: set[str] = set()

    def add(self, event: Event) -> None:
        if not may_name_blobs(type(event)):
            return
        if isinstance(event, Checkpoint) and event.manifest:
            try:
                files = read_manifest(event.manifest, self._blobs)
                self._in_manifests |= manifest_blobs(event.manifest, self._blobs)
                self.versions += (Version(event.seq, *file) for file in files.items())
            except BlobError as error:
                self.unreadable_manifests[event.seq] = error
        for path, state in states_in(event):
            self.versions.append(Version(event.seq, path, state))
            self.touched.add(path)
        if len(self.versions) > MAX_VERSIONS:
            raise RefoldError(f"the log records over {MAX_VERSIONS:,} versions of files")
        for attachment in values_in(event, ATTACHMENTS):
            self.attachments.setdefault(attachment.blob, event.seq)

    def digests(self) -> set[str]:
        files = {version.blob for version in self.versions if version.blob}
        return files | self._in_manifests | self.attachments.keys()


def check_team_size(versions: int) -> None:
    if versions > MAX_TEAM_VERSIONS:
        raise RefoldError(
            f"the subagents' logs record over {MAX_TEAM_VERSIONS:,} versions of files"
        )
