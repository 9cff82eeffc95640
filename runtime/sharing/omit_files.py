"""Leave files out of a log. They become "not covered", so a rollback does not touch them.

Files are never masked, because a rollback could write the mask over the real value.
"""

from collections.abc import Iterable, Set
from typing import Any

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.files import Covered, FileChange, FileState, Reason, Uncovered
from refold.events.secrets.masking import Secrets
from refold.events.secrets.redaction import masked
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_uncovered, write_manifest
from refold.events.store.refs import BlobRefs
from refold.events.walk import may_name_blobs

PRIVATE: Reason = "ignored"
WITHHELD: Reason = "withheld"
_ALWAYS = 2**63


class FileOmitter:
    """Omits `private` paths everywhere, and others up to their last version in `gone`."""

    def __init__(
        self,
        refs: BlobRefs,
        blobs: BlobStore,
        secrets: Secrets,
        gone: Set[str],
        private: Set[str] = frozenset(),
        *,
        touched_only: bool = False,
        is_export: bool = False,
    ) -> None:
        self._refs, self._blobs, self._secrets, self._gone = refs, blobs, secrets, gone
        self._private = private
        self._until = dict.fromkeys(private, _ALWAYS)
        links = {state.link for _, _, state in refs.versions if state and state.link}
        secret_names = secrets.found_among(links.union(path for _, path, _ in refs.versions))
        for seq, path, state in refs.versions if gone or secret_names else ():
            if path in secret_names or (state and state.link in secret_names):
                self._until[path] = _ALWAYS
            elif state and state.blob in gone:
                self._until[path] = max(seq, self._until.get(path, 0))
        self._wanted = _with_folders(refs.touched) if touched_only else None
        self._untouched: set[str] = set()
        # They have the ids of staged files, and a rebase's patches. An import never uses them.
        self._omits_git = is_export and bool(self._until)

    @property
    def paths(self) -> tuple[str, ...]:
        whole = {"."} if self._refs.unreadable_manifests else set()
        return tuple(sorted(map(self._name, {*self._until, *self._untouched, *whole})))

    def event(self, event: ev.Event) -> ev.Event:
        if self._omits_git and isinstance(event, ev.Checkpoint | ev.RollbackStarted):
            event = replace(event, git_changes=None)
        if isinstance(event, ev.Checkpoint):
            return self._checkpoint(event) if self._until or event.manifest else event
        if not (self._until and may_name_blobs(event)):
            return event
        # Filter the plan of a patch or rollback. Its checkpoints record what is not covered.
        plans: dict[str, Any] = {
            name: tuple(change for change in value if not self._omits(change.path, event.seq))
            for name in event.__struct_fields__
            if isinstance(value := getattr(event, name), tuple)
            and any(isinstance(item, FileChange) for item in value)
        }
        return replace(event, **plans)

    def _omits(self, path: str, seq: int) -> bool:
        return seq <= self._until.get(path, 0)

    def _checkpoint(self, event: ev.Checkpoint) -> ev.Checkpoint:
        seq = event.seq
        ends = {change.path: change.after for change in event.changes}
        ends |= {found.path: found.state for found in event.covered}
        held = {path: state for path, state in ends.items() if self._omits(path, seq)}
        manifest, gaps = self._manifest(event) if event.manifest else (None, [])
        already = {gap.path for gap in event.uncovered}
        clean_again = (
            Covered(path, state)
            for path, state in held.items()
            if self._until[path] == seq and path not in already and self._is_clean(state)
        )
        return replace(
            event,
            manifest=manifest,
            changes=tuple(change for change in event.changes if change.path not in held),
            uncovered=(*event.uncovered, *gaps, *(self._gap(p) for p in held if p not in already)),
            covered=(*(found for found in event.covered if found.path not in held), *clean_again),
        )

    def _is_clean(self, state: FileState | None) -> bool:
        return state is None or state.blob not in self._gone

    def _manifest(self, event: ev.Checkpoint) -> tuple[str, list[Uncovered]]:
        assert event.manifest
        if event.seq in self._refs.unreadable_manifests:
            gaps = [Uncovered(".", WITHHELD)]
            return write_manifest([("", {})], gaps, self._blobs.put), gaps
        files = self._refs.manifests[event.manifest].files
        uncovered = read_uncovered(event.manifest, self._blobs)
        earlier = [Uncovered(self._name(path), why) for path, why in uncovered.items()]
        has_same_gaps = [gap.path for gap in earlier] == list(uncovered)
        if has_same_gaps and self._wanted is None and files.keys().isdisjoint(self._until):
            return event.manifest, []
        folders: dict[str, dict[str, FileState]] = {"": {}}
        gaps = []
        for path, state in sorted(files.items()):
            folder, _, name = path.rpartition("/")
            if folder not in folders:
                continue  # Left out as a whole.
            if self._omits(path, event.completes or event.seq):
                gaps.append(self._gap(path))
            elif self._wanted is not None and path not in self._wanted:
                self._untouched.add(path)
                gaps.append(Uncovered(path, PRIVATE))
            else:
                folders[folder][name] = state
                if state.is_folder:
                    folders[path] = {}
        if not gaps and has_same_gaps:
            return event.manifest, []
        return write_manifest(reversed(folders.items()), earlier + gaps, self._blobs.put), gaps

    def _gap(self, path: str) -> Uncovered:
        return Uncovered(self._name(path), PRIVATE if path in self._private else WITHHELD)

    def _name(self, path: str) -> str:
        return masked(path, self._secrets.spans(path))


def _with_folders(paths: Iterable[str]) -> set[str]:
    found = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found
