"""Find out which logs hold a secret that is being purged, and how they are related."""

import stat
from collections.abc import Collection, Iterable, Set
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import BlobError, RefoldError
from refold.events.log.reader import LogReader, without_collection
from refold.events.log.subagent_logs import subagents
from refold.events.secrets.masking import Secrets
from refold.events.secrets.redaction import as_text
from refold.events.store.home import Home
from refold.events.store.manifest import Manifests
from refold.events.store.refs import BlobRefs
from refold.runtime.sharing.fragments import SplitSecrets
from refold.runtime.sharing.mask import StreamMasker
from refold.runtime.sharing.rewrite import OverlayBlobStore
from refold.sandbox.background_worker import background_worker

WORKER_ABOVE_LOGS = 200  # Fewer are usually searched before a worker could start.
_BLOCK_BYTES = 2**24
_OVERLAP_BYTES = 2**17  # More than the longest secret.


class LogScan(Struct):
    """Whether one log holds the secret, and how it is related to other logs."""

    holds: bool
    refs: set[str]  # Its blobs. From manifests, only those that hold the secret.
    ancestors: set[str]  # The sessions that it is a copy or a subagent of.
    subagents: set[str]


class Scans(Struct):
    by_log: dict[Path, LogScan]
    in_manifests: set[str]  # Every blob that the manifests of these logs need.


def scan_logs(home: Home, secrets: Collection[str], gone: Set[str]) -> Scans:
    """Search every log for `secrets`, and for the blobs in `gone`, which hold them."""
    logs = list(home.logs())
    if len(logs) <= WORKER_ABOVE_LOGS:
        return _scan_some(logs, home.folder, secrets, gone)
    with background_worker() as worker:
        started = worker.start(_scan_some, logs[1::2], home.folder, set(secrets), gone)
        ours, theirs = _scan_some(logs[::2], home.folder, secrets, gone), started.result()
    by_log = ours.by_log | theirs.by_log
    return Scans({log: by_log[log] for log in logs}, ours.in_manifests | theirs.in_manifests)


@without_collection()
def _scan_some(logs: list[Path], folder: Path, secrets: Collection[str], gone: Set[str]) -> Scans:
    home, sought = Home(folder), Secrets.exactly(secrets)
    manifests, split = Manifests(home.blobs, gone), SplitSecrets(sought)
    by_log = {log: _scan_log(log, home, sought, split, gone, manifests) for log in logs}
    return Scans(by_log, manifests.named)


def _scan_log(
    log: Path,
    home: Home,
    sought: Secrets,
    split: SplitSecrets,
    gone: Set[str],
    manifests: Manifests,
) -> LogScan:
    refs, ancestors, digests = BlobRefs(home.blobs), set(), set[str]()
    masker, reader = StreamMasker(OverlayBlobStore(home.blobs), sought), LogReader(log)

    def seen(event: ev.Event) -> ev.Event:
        if isinstance(event, ev.Checkpoint) and event.manifest:
            with suppress(BlobError):
                digests.update(manifests.add(event.manifest))
            refs.add(replace(event, manifest=None))
        else:
            refs.add(event)
        match event:
            case (
                ev.SessionStarted(parent=name)
                | ev.Forked(parent=name)
                | ev.Salvaged(source=name)
                | ev.Imported(source_session=name)
            ):
                ancestors.add(name)
        return event

    with suppress(RefoldError):
        exhaust(masker.events(split.dropped(map(seen, reader), masker)))
    digests |= refs.digests()
    # A secret is split between events, or in a blob, or whole in the log's own bytes.
    holds = (
        masker.count
        or masker.holds_in_torn(as_text(reader.torn))
        or not gone.isdisjoint(digests)
        or file_has_secret(log, sought)
    )
    group = {member.session for member in subagents(log)}
    return LogScan(bool(holds), digests, ancestors, group)


def file_has_secret(path: Path, secrets: Secrets) -> bool:
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                block = b""
                while more := file.read(_BLOCK_BYTES):
                    block = block[-_OVERLAP_BYTES:] + more
                    if secrets.occur_in(block):
                        return True
    return False


def exhaust(steps: Iterable[object]) -> None:
    """Consume an iterator for its side effects."""
    for _ in steps:
        pass
