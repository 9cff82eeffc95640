"""Remove secrets from sessions in place. This is the only time that a log is rewritten.

Each log is replaced in one rename, and blobs are erased last. A killed purge therefore leaves every
session valid, and can be run again.
"""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.events.log.journal import lock_log
from refold.events.log.reader import LogReader, without_collection
from refold.events.log.subagent_logs import lead_of
from refold.events.secrets import patterns
from refold.events.secrets.masking import Secrets
from refold.events.secrets.redaction import Span, Unescaped, as_bytes, as_text
from refold.events.store.atomic_write import atomic_write, replace_file
from refold.events.store.disk import storing, sync_folder
from refold.events.store.home import Home
from refold.runtime.features.registry import default_features
from refold.runtime.history.log import workspace_of
from refold.runtime.project.keys import Keys
from refold.runtime.sharing.fragments import SplitSecrets
from refold.runtime.sharing.mask import Masker
from refold.runtime.sharing.omit_files import FileOmitter
from refold.runtime.sharing.purge_scan import LogScan, exhaust, file_has_secret, scan_logs
from refold.runtime.sharing.rewrite import OverlayBlobStore, Rewrite, SessionGroup, VerifiedLog
from refold.sandbox.exec.state_dir import SandboxStateDir


class PurgedLog(Struct, frozen=True):
    session: str
    redactions: int
    withheld: tuple[str, ...]
    old_head: str
    head: str


class Purge(Struct, frozen=True):
    dry_run: bool
    sessions: tuple[PurgedLog, ...] = ()
    blobs: int = 0
    files: tuple[str, ...] = ()  # Other cleaned files in refold's home.
    other_sessions: tuple[str, ...] = ()  # Sessions that still hold the secret.
    other_files: tuple[str, ...] = ()  # Files that still hold the secret.

    @property
    def found(self) -> bool:
        return bool(self.sessions or self.blobs or self.files)


@without_collection()
def purge(
    path: Path,
    home: Home,
    current: Path,
    secrets: Collection[str],
    environment: Mapping[str, str] = os.environ,
    *,
    everywhere: bool = False,
    dry_run: bool = False,
) -> Purge:
    """Purge `secrets` from a session. If there are none, purge all that look like secrets."""
    if not home.keeps(path):
        raise UsageError(f"{path} is not in {home.sessions}, so refold leaves it alone")
    path = home.log_path(path.stem)
    group = SessionGroup(path, home.blobs)  # A damaged log is refused here, before any work.
    if not secrets:
        workspace = workspace_of(LogReader(lead_of(path)).state(), current)
        secrets = _recognised(group.sources, home, workspace, environment)
    if not secrets:
        return Purge(dry_run)
    sought = Secrets.exactly(secrets)
    gone = {digest for digest, blob in home.blobs.copies() if sought.occur_in(blob)}
    large_backups = home.backups.blobs.copies()
    gone_backups = {digest for digest, blob in large_backups if sought.occur_in(blob)}
    found = scan_logs(home, secrets, gone)
    scans = found.by_log
    targets = _targets(path, scans, gone, everywhere=everywhere)
    others = {log: scan for log, scan in scans.items() if log not in targets}
    files = list(_files_with_secret(home, sought))
    features = [plugin.load() for plugin in default_features()]
    plain = [file for file in files if _can_clean(file, home)]
    cleanable = [f for f in files if f in plain or any(each.owns(home, f) for each in features)]

    with ExitStack() as locks:
        if not dry_run:
            for log in targets:
                locks.callback(os.close, lock_log(log))
            for file in plain:
                _clean(file, home, sought)
            for feature in features:
                feature.purge(home, sought, [file for file in files if feature.owns(home, file)])
        kept = (found.in_manifests - gone).union(*(scan.refs for scan in others.values()))
        logs = []
        for log in targets:
            rewrite = _rewrite(_current(log, group, home), home, sought, gone)
            _write(rewrite, home, locks, dry_run=dry_run)
            logs.append(_summary(rewrite))
            # What was masked in stored output may be only part of the secret.
            gone |= rewrite.source.refs.attachments.keys() - rewrite.refs.digests()
        if not dry_run:
            home.blobs.erase(gone - kept)
            home.backups.erase_blobs(gone_backups)
            # Parts of the format itself, such as an event's type, cannot be masked.
            files += (log for log in targets if file_has_secret(log, sought))
    return Purge(
        dry_run=dry_run,
        sessions=tuple(reversed(logs)),
        blobs=len(gone - kept) + len(gone_backups),
        files=tuple(map(str, cleanable)),
        other_sessions=tuple(log.stem for log, scan in others.items() if scan.holds),
        other_files=tuple(str(file) for file in files if file not in cleanable),
    )


def _recognised(
    sources: list[VerifiedLog], home: Home, workspace: Path, environment: Mapping[str, str]
) -> set[str]:
    own = Keys(environment, workspace, home).secrets
    # The session may not have stored every .env file. Naming one has all folders searched.
    known = {*own, *(each.value for each in own.find_credentials(".env") if not each.is_word)}
    files = {(v.path, v.blob) for source in sources for v in source.refs.versions if v.blob}
    for path, digest in files:
        if patterns.is_env_file(path):
            known.update(patterns.in_env_file(path, home.blobs.get(digest) or b""))
    collector = _Collector(Secrets.exactly(known).with_patterns(workspace))
    for _, content in home.blobs.get_all({digest for _, digest in files}):
        collector.spans(as_text(content or b""))
    for source in sources:
        exhaust(Masker(OverlayBlobStore(home.blobs), collector).events(source.events()))
        collector.spans(as_text(source.torn))
    return collector.found


class _Collector:
    """A `Finder` that notes the secrets that it finds, and has nothing masked."""

    def __init__(self, sought: Secrets) -> None:
        self._sought, self.candidates = sought, sought.candidates
        self.found: set[str] = set()

    def spans(self, text: str) -> list[Span]:
        for start, stop in self._sought.spans(text):
            # A short password may be an ordinary word too, so match it with its delimiters.
            is_short = stop - start < 2 * patterns.SHORTEST_SECRET
            margin = 1 if is_short and text.startswith("@", stop) else 0  # As in `:password@`.
            secret = text[max(0, start - margin) : stop + margin]
            self.found.add(secret if secret in set(self._sought) else Unescaped(secret).text)
        return []


def _is_readable(log: Path) -> bool:
    with suppress(RefoldError):
        return not LogReader(log).state().too_new
    return False


def _targets(
    path: Path, scans: Mapping[Path, LogScan], gone: Set[str], *, everywhere: bool
) -> list[Path]:
    """Return the logs to rewrite: related sessions, those that share a blob, and last `path`."""

    def goes_with(log: Path, other: Path, shared: Set[str]) -> bool:
        own, scan = scans[log], scans[other]
        return (
            log.stem in scan.ancestors
            or other.stem in own.subagents
            or (log.stem in scan.subagents and (own.holds or log == path))
            or not shared.isdisjoint(scan.refs)
        )

    chosen, is_readable = [path], cache(_is_readable)
    for log in chosen:  # The list grows during the loop.
        shared = scans[log].refs & gone
        chosen += [
            other
            for other, scan in scans.items()
            if other not in chosen
            and (everywhere or goes_with(log, other, shared))
            and is_readable(other)
        ]
    return [log for log in reversed(chosen) if scans[log].holds]


def _current(log: Path, group: SessionGroup, home: Home) -> VerifiedLog:
    """Return a log as it is now. One of the group is read again only if it has changed since."""
    for source in group.sources:
        if source.path == log:
            with storing(log), log.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == source.head:
                    return source
    return VerifiedLog(log, home.blobs)


def _rewrite(source: VerifiedLog, home: Home, sought: Secrets, gone: Set[str]) -> Rewrite:
    blobs = OverlayBlobStore(home.blobs)
    omitter = FileOmitter(source.refs, blobs, sought, gone)
    masker = Masker(blobs, sought)
    events = SplitSecrets(sought).dropped(source.events(), masker)
    return Rewrite(source, blobs, masker, omitter, events)


def _write(rewrite: Rewrite, home: Home, locks: ExitStack, *, dry_run: bool) -> None:
    log, lines = rewrite.source.path, rewrite.lines(ev.Purged)
    if dry_run:
        exhaust(lines)
        return
    draft = log.with_suffix(".draft")
    locks.callback(os.close, lock_log(draft))  # The lock stays with the file as it is renamed.
    with storing(log), atomic_write(log, draft) as file:
        file.writelines(lines)
        if not rewrite.masker.holds_in_torn(as_text(rewrite.source.torn)):
            file.write(rewrite.source.torn)  # The next writer will set it aside and report it.
        file.flush()
        with home.blobs.batch() as put:
            for content in rewrite.blobs.added.values():
                put(content)
        status = log.stat()
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))  # `last` uses this time.
    home.text_cache(log.stem).unlink(missing_ok=True)


def _summary(rewrite: Rewrite) -> PurgedLog:
    return PurgedLog(
        session=rewrite.source.path.stem,
        redactions=rewrite.masker.count,
        withheld=rewrite.omitter.paths,
        old_head=rewrite.source.head,
        head=rewrite.chain.head,
    )


def _files_with_secret(home: Home, secrets: Secrets) -> Iterator[Path]:
    """Yield the files in the home, other than logs and blobs, that contain a secret."""
    for folder, inner, names in os.walk(home.folder):
        if Path(folder) in (home.blobs.folder, home.backups.blobs.folder):
            inner.clear()
            continue
        for path in (Path(folder, name) for name in names):
            is_log = home.keeps(path) and path.suffix == ".jsonl"
            if not is_log and file_has_secret(path, secrets):
                yield path


def _can_clean(path: Path, home: Home) -> bool:
    """Return whether purge may change a file. Settings and needed sandbox files are kept."""
    area, *inside = path.relative_to(home.folder).parts
    if area == "sandbox" and inside:
        scratch = SandboxStateDir(home.folder, inside[0])
        return not (scratch.in_use() or scratch.repair_file.exists())
    if area == "backups":
        return not path.is_relative_to(home.backups.pending)
    return area in ("cache", "set-aside") or (home.keeps(path) and path.suffix == ".draft")


def _clean(path: Path, home: Home, secrets: Secrets) -> None:
    """Mask a set-aside file, which may be the only copy. Delete any other file."""
    if path.is_relative_to(home.folder / "set-aside"):
        with storing(path):
            text = as_text(path.read_bytes())
        replace_file(path, as_bytes(secrets.redact(text)))
    else:
        with storing(path):
            path.unlink(missing_ok=True)
            sync_folder(path.parent)
