"""Collect the blobs that a log refers to."""

from collections.abc import Mapping
from itertools import repeat
from typing import NamedTuple

from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileState
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_manifest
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


class ManifestFiles(NamedTuple):
    files: dict[str, FileState]
    blobs: set[str]  # The manifest itself and its listings.


class BlobRefs:
    """The blobs that some events name. Manifests that are `known` are not read again."""

    def __init__(self, blobs: BlobStore, known: Mapping[str, ManifestFiles] = {}) -> None:
        self._blobs, self._known = blobs, known
        self.versions: list[Version] = []  # In the order in which the log names them.
        self.touched: set[str] = set()  # The paths that an event names outside a manifest.
        self.attachments: dict[str, int] = {}  # Maps each blob to the first event that names it.
        self.manifests: dict[str, ManifestFiles] = {}
        self.unreadable_manifests: dict[int, BlobError] = {}

    def add(self, event: Event) -> None:
        if not may_name_blobs(event):
            return
        if isinstance(event, Checkpoint) and event.manifest:
            try:
                files = self._read(event.manifest).files
                seq = event.completes or event.seq
                self.versions += map(Version, repeat(seq), files, files.values())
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
        files = {state.blob for _, _, state in self.versions if state and state.blob}
        return files.union(self.attachments, *(each.blobs for each in self.manifests.values()))

    def _read(self, manifest: str) -> ManifestFiles:
        if not (read := self.manifests.get(manifest) or self._known.get(manifest)):
            named = {manifest}
            read = ManifestFiles(read_manifest(manifest, self._blobs, named), named)
        return self.manifests.setdefault(manifest, read)


def check_team_size(versions: int) -> None:
    if versions > MAX_TEAM_VERSIONS:
        raise RefoldError(
            f"the subagents' logs record over {MAX_TEAM_VERSIONS:,} versions of files"
        )
