"""Delete sessions, and the blobs that no session needs. Only the user starts either."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.errors import BlobError, Command, RefoldError, UsageError
from refold.events.files import decode_path
from refold.events.log.journal import lock_log
from refold.events.log.reader import MAX_LINE_BYTES, DamagedLog, LogReader, events_of_type
from refold.events.log.subagent_logs import subagents
from refold.events.store.home import Home, signature_of, summarise
from refold.events.store.manifest import Manifests
from refold.runtime.config.settings import load
from refold.runtime.history import worktrees
from refold.runtime.history.worktrees import KeptWorktree
from refold.sandbox.copies.lasting_copy import LastingCopy, copy_at
from refold.sandbox.exec.caches.store import remove_unused_caches
from refold.sandbox.exec.state_dir import SandboxStateDir, tidy_after_dead_sessions

SPARE_S = 3600  # A running session may have stored a blob that its log does not name yet.

# Search the bytes instead of parsing, so that damaged and newer logs keep their blobs.
_NAMED = re.compile(rb'"(\w+)": ?"([0-9a-f]{64})"')
_BACKUP = re.compile(rb'"backup": ?\{"id": ?"(\w+)"')


class DiskUse(Struct, frozen=True):
    sessions: int
    log_bytes: int
    store_bytes: int  # Before the collection.
    freed_blobs: int
    freed_bytes: int
    freed_trees: int  # The number of working trees, left by killed runs, that were removed.
    freed_index_bytes: int  # In the search indexes of folders that are gone.
    subagents: int = 0  # Their logs are in `log_bytes`, and not among `sessions`.
    backup_bytes: int = 0  # The backups of ignored and large files, after the collection.
    backup_budget_bytes: int = 0
    freed_backup_bytes: int = 0
    freed_worktrees: int = 0
    kept_worktrees: tuple[KeptWorktree, ...] = ()  # They have unmerged work, and no session.


class Deletion(Struct, frozen=True):
    size: int
    subagents: int
    kept: int  # The subagents that another session still names.
    worktree: str = ""  # The folder of the worktree that goes with it.


def delete(path: Path, home: Home, *, dry_run: bool = False, discard: bool = False) -> Deletion:
    """Delete a log and its subagents' logs. Forks are copies, so they are not affected.

    Its worktree goes too, unless another session works there. If that has unmerged work, nothing
    is deleted without `discard`.
    """
    if not home.keeps(path):
        raise UsageError(f"{path} is not in {home.sessions}, so refold leaves it alone")
    lock = lock_log(path)  # The lock also proves that no subagent is running.
    try:
        children, kept = _subagents_to_delete(path, home)
        worktree = _worktree_to_delete(path, home, discard=discard)
        size = sum(log.stat().st_size for log in (path, *children))
        # Delete the session last, so that a killed deletion can be repeated.
        if not dry_run:
            if worktree:
                worktree.remove(home)
            for log in (*children, path):
                SandboxStateDir(home.folder, log.stem).tidy(keep_end_time=False)
                (home.backups.pending / log.stem).unlink(missing_ok=True)
                signature_of(log).unlink(missing_ok=True)
                log.unlink()
                home.text_cache(log.stem).unlink(missing_ok=True)
    finally:
        os.close(lock)
    return Deletion(size, len(children), kept, worktree.folder if worktree else "")


def _worktree_to_delete(path: Path, home: Home, *, discard: bool) -> LastingCopy | None:
    summary = summarise(path)
    copy = copy_at(home, Path(decode_path(summary.workspace or ""))) if summary else None
    if not (copy and copy.is_worktree and worktrees.sessions_in(copy, home) == [path.stem]):
        return None
    if not discard and (reason := worktrees.why_kept(copy, home)):
        raise RefoldError(
            f"session {path.stem} has a worktree, and {reason}",
            Command("merge", path.stem),
            " brings its files back, and ",
            Command("delete", f"{path.stem} --discard"),
            " deletes everything",
        )
    return copy


def _subagents_to_delete(path: Path, home: Home) -> tuple[list[Path], int]:
    """Return the subagent logs to delete, and the number that other sessions still need."""
    summary = summarise(path)
    is_subagent = summary is not None and bool(summary.parent)
    if not (is_subagent or any(events_of_type(path, "tasks_planned"))):
        return [], 0
    children = {member.session for member in subagents(path) if member.log}
    referrers: dict[str, str] = {}  # For each subagent, another session that names it.
    for other in filter(None, map(summarise, home.logs())):
        if other.parent == path.stem:  # The parent may have died before logging this subagent.
            children.add(other.session)
        elif not other.parent and other.session != path.stem:
            referrers |= {m.session: other.session for m in subagents(home.log_path(other.session))}
    if (referrer := referrers.get(path.stem)) and not _is_damaged(path):
        raise UsageError(
            f"{path.stem} is a subagent of session {referrer}, whose replay and audit need it. "
            f"`refold delete {referrer}` deletes both, and `refold purge` removes a secret"
        )
    return [home.log_path(name) for name in children - referrers.keys()], len(
        children & referrers.keys()
    )


def _is_damaged(log: Path) -> bool:
    """Return whether a log is damaged. It then cannot be purged, so deleting must be allowed."""
    try:
        LogReader(log).fold()
    except DamagedLog:
        return True
    return False


def collect(home: Home, *, dry_run: bool = False, spare_s: float = SPARE_S) -> DiskUse:
    """Remove unused blobs, backups, working trees and indexes, and report disk use."""
    from refold.runtime.features.registry import default_features
    from refold.sandbox.copies.lease import sweep

    trees = sweep(home.folder, dry_run=dry_run)
    freed_worktrees, kept_worktrees = worktrees.sweep(home, dry_run=dry_run)
    indexes = sum(each.load().collect_garbage(home, dry_run=dry_run) for each in default_features())
    if not dry_run:
        tidy_after_dead_sessions(home.folder)
        remove_unused_caches(home.folder)
        for cached in home.text_cache("*").parent.glob("*"):
            if not home.log_path(cached.name).exists():
                cached.unlink(missing_ok=True)
    began = time.time()
    keep, backups, manifests = set[str](), set[str](), Manifests(home.blobs)
    sizes, children = [], 0
    for path in [*home.sessions.glob("*.draft"), *home.sessions.glob("*.jsonl")]:
        try:
            status = path.stat()
            if path.suffix == ".draft" and status.st_mtime < began - SPARE_S:
                if not dry_run:
                    path.unlink()  # A fork or an import that was killed.
                continue
            _add_blobs(path, keep, backups, manifests)
            sizes.append(status.st_size)
            if (summary := summarise(path)) and summary.parent:
                children += 1
        except FileNotFoundError:
            continue
    for record in home.copies.glob("*.json"):  # A merge needs the files that a worktree began with.
        with suppress(FileNotFoundError):
            _add_blobs(record, keep, backups, manifests)
    size = home.blobs.size()
    freed = home.blobs.sweep(
        keep | manifests.named, spare_newer_than_s=spare_s + time.time() - began, dry_run=dry_run
    )
    budget = load(home.folder, os.environ).values.backup_budget_bytes
    freed_backups = home.backups.sweep(backups, spare_newer_than_s=spare_s, dry_run=dry_run)
    if not dry_run:
        freed_backups += home.backups.size() - home.backups.expire(budget)
    return DiskUse(
        sessions=len(sizes) - children,
        log_bytes=sum(sizes),
        store_bytes=size,
        freed_blobs=freed.blobs,
        freed_bytes=freed.bytes,
        freed_trees=trees,
        freed_index_bytes=indexes,
        subagents=children,
        backup_bytes=home.backups.size(),
        backup_budget_bytes=budget,
        freed_backup_bytes=freed_backups,
        freed_worktrees=freed_worktrees,
        kept_worktrees=kept_worktrees,
    )


def _add_blobs(log: Path, keep: set[str], backups: set[str], manifests: Manifests) -> None:
    with log.open("rb") as file:
        while block := file.read(2**20) + file.readline(MAX_LINE_BYTES):
            backups.update(name.decode() for name in _BACKUP.findall(block))
            for field, name in _NAMED.findall(block):
                digest = name.decode()
                if field == b"manifest":
                    try:
                        manifests.add(digest)
                    except BlobError as error:
                        raise BlobError(
                            f"nothing was freed, because the blobs that session {log.stem} needs "
                            f"are unknown: {error}. Run `refold delete {log.stem}`, then try again"
                        ) from error
                elif field != b"sha256":
                    keep.add(digest)
