"""Prepares the costly parts of a long session's page, in a worker, while the log is redacted.

The worker reads the log as it is. So each result is stored under all that it was made from, and is
only used if the redacted log asks for exactly that.
"""

from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from refold.cli.html import markdown
from refold.cli.html.versions import Versions
from refold.events import types as ev
from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileChange
from refold.events.log.reader import LogReader, without_collection
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.kept_blobs import KeptBlobs
from refold.events.views import audit
from refold.sandbox.checkpoints.unified_diff import file_diff

_PATCH_BYTES_MAX = 64 * 2**20  # For all files together.


class Prepared(Struct):
    """Each method computes its result, unless that has been prepared."""

    trees: dict[str, bytes] = {}  # In JSON, by the text.
    patches: dict[FileChange, bytes] = {}
    histories: dict[str, bytes] = {}  # In JSON, by `_history_key`.

    def prose(self, text: str) -> Raw:
        return Raw(self.trees.get(text) or msgspec.json.encode(markdown.tree(text)))

    def patch(self, change: FileChange, blobs: BlobStore) -> bytes:
        return self.patches.get(change) or file_diff(change, blobs, binary=False)

    def history(
        self,
        events: Sequence[ev.Event],
        entries: Sequence[audit.AuditEntry],
        state: State,
        blobs: BlobStore,
        keys: Secrets,
    ) -> Raw:
        """Return the versions of the changed files."""
        withheld = withheld_in(events)
        known = self.histories and self.histories.get(_history_key(entries, state, withheld))
        if known and not keys.candidates(known):  # The worker has masked no key.
            return Raw(known)
        return Raw(msgspec.json.encode(Versions(blobs, keys, withheld).of(events, entries, state)))


def withheld_in(events: Iterable[ev.Event]) -> set[str]:
    return {p for e in events if isinstance(e, ev.Exported | ev.Purged) for p in e.withheld}


@without_collection()
def prepare(log: Path, blob_folder: Path) -> Prepared:
    """Prepare what a log's page needs. A damaged log is left for the main process to report."""
    prepared, blobs, auditor = Prepared(), KeptBlobs(BlobStore(blob_folder)), audit.Auditor()
    with suppress(RefoldError):
        history = list(audit.walk(LogReader(log), log))
        for event, state in history:
            auditor.add(event, state)
            if isinstance(event, ev.ModelReplied):
                prepared.trees[event.text] = bytes(prepared.prose(event.text))
        events, entries, room = [event for event, _ in history], auditor.entries(), _PATCH_BYTES_MAX
        for change in (file.change for entry in entries for file in entry.files):
            if room > 0 and change.is_of_a_file:
                with suppress(BlobError):
                    prepared.patches[change] = prepared.patch(change, blobs)
                    room -= len(prepared.patches[change])
        versions = bytes(prepared.history(events, entries, state, blobs, Secrets()))
        prepared.histories[_history_key(entries, state, withheld_in(events))] = versions
    return prepared


def _history_key(entries: Iterable[audit.AuditEntry], state: State, withheld: Set[str]) -> str:
    """Hash everything that `Versions` reads from a log."""
    files = [file for entry in entries for file in entry.files]
    applied = [each.checkpoint for each in state.files.applied]
    parts = files, list(state.files.checkpoints), applied, sorted(withheld)
    return digest_of(msgspec.json.encode(parts))
