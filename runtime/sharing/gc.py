"""Deleting sessions, and the blobs that none needs. Nothing is ever deleted unasked."""

import os
import re
import time
from pathlib import Path

from msgspec import Struct

from refold.events.errors import BlobError, UsageError
from refold.events.log.journal import lock_log
from refold.events.log.reader import MAX_LINE_BYTES, DamagedLog, LogReader, events_of_type
from refold.events.log.subagent_logs import subagents
from refold.events.store.home import Home, summarise
from refold.events.store.manifest import Manifests
from refold.sandbox.exec.state_dir import SandboxStateDir, tidy_after_dead_sessions

SPARE_S = 3600  # A running session may have stored a blob that its log does not name yet.

# The bytes are searched, not parsed, so that a damaged log or a later refold's keeps its blobs.
_NAMED = re.compile(rb'"(\w+)": ?"([0-9a-f]{64})"')


class DiskUse(Struct, frozen=True):
    sessions: int
    log_bytes: int
    store_bytes: int  # Before the collection.
    freed_blobs: int
    freed_bytes: int
    freed_trees: int  # The working trees that killed runs left.
    freed_index_bytes: int  # In the search indexes of folders that are gone.
    subagents: int = 0  # Their logs are in `log_bytes`, and not among `sessions`.


class Deletion(Struct, frozen=True):
    size: int
    subagents: int
    kept: int  # The subagents that another session still names.


def delete(path: Path, home: Home, *, dry_run: bool = False) -> Deletion:
    """Remove a log, and those of its subagents. Its forks are copies, so they stay whole."""
    if not home.keeps(path):
        raise UsageError(f"{path} is not in {home.sessions}, so refold leaves it alone")
    lock = lock_log(path)  # So none of its subagents is running.
    try:
        team, kept = _team_of(path, home)
        size = sum(log.stat().st_size for log in (path, *team))
        # The session goes last, so that deleting it again finishes what a kill cut short.
        if not dry_run:
            for log in (*team, path):
                SandboxStateDir(home.folder, log.stem).tidy(keep_end_time=False)
                log.unlink()
    finally:
        os.close(lock)
    return Deletion(size, len(team), kept)


def _team_of(path: Path, home: Home) -> tuple[list[Path], int]:
    """The subagents that go with it, and how many must stay."""
    summary = summarise(path)
    is_subagent = summary is not None and bool(summary.parent)
    if not (is_subagent or any(events_of_type(path, "tasks_planned"))):
        return [], 0
    team = {member.session for member in subagents(path) if member.log}
    namers: dict[str, str] = {}  # For each subagent, another session that names it.
    for other in filter(None, map(summarise, home.logs())):
        if other.parent == path.stem:  # It may have died before it could log this one.
            team.add(other.session)
        elif not other.parent and other.session != path.stem:
            namers |= {m.session: other.session for m in subagents(home.log_path(other.session))}
    if (namer := namers.get(path.stem)) and not _is_damaged(path):
        raise UsageError(
            f"{path.stem} is a subagent of session {namer}, whose replay and audit need it. "
            f"`refold delete {namer}` takes it along, and `refold purge` removes a secret"
        )
    return [home.log_path(name) for name in team - namers.keys()], len(team & namers.keys())


def _is_damaged(log: Path) -> bool:
    """Such a log cannot be purged, so deleting it is the only way to be rid of a secret in it."""
    try:
        LogReader(log).fold()
    except DamagedLog:
        return True
    return False


def collect(home: Home, *, dry_run: bool = False, spare_s: float = SPARE_S) -> DiskUse:
    from refold.runtime.features.search.store import remove_unused
    from refold.sandbox.copies.lease import sweep

    trees = sweep(home.folder, dry_run=dry_run)
    indexes = remove_unused(home, dry_run=dry_run)
    if not dry_run:
        tidy_after_dead_sessions(home.folder)
    began = time.time()
    keep, manifests = set[str](), Manifests(home.blobs)
    sizes, team = [], 0
    for path in [*home.sessions.glob("*.draft"), *home.sessions.glob("*.jsonl")]:
        try:
            status = path.stat()
            if path.suffix == ".draft" and status.st_mtime < began - SPARE_S:
                if not dry_run:
                    path.unlink()  # A fork or an import that was killed.
                continue
            _add_blobs(path, keep, manifests)
            sizes.append(status.st_size)
            if (summary := summarise(path)) and summary.parent:
                team += 1
        except FileNotFoundError:
            continue
    size = home.blobs.size()
    freed = home.blobs.sweep(
        keep | manifests.named, spare_newer_than_s=spare_s + time.time() - began, dry_run=dry_run
    )
    return DiskUse(
        sessions=len(sizes) - team,
        log_bytes=sum(sizes),
        store_bytes=size,
        freed_blobs=freed.blobs,
        freed_bytes=freed.bytes,
        freed_trees=trees,
        freed_index_bytes=indexes,
        subagents=team,
    )


def _add_blobs(log: Path, keep: set[str], manifests: Manifests) -> None:
    with log.open("rb") as file:
        while block := file.read(2**20) + file.readline(MAX_LINE_BYTES):
            for field, name in _NAMED.findall(block):
                digest = name.decode()
                if field == b"manifest":
                    try:
                        manifests.add(digest)
                    except BlobError as error:
                        raise BlobError(
                            f"nothing was freed, since it is not known what session {log.stem} "
                            f"needs: {error}. `refold delete {log.stem}` would let this go on"
                        ) from error
                elif field != b"sha256":
                    keep.add(digest)
