"""Backs up git's data while a command can write to it, and repairs any damage afterwards.

The backup uses copies, because a hard link would share a write made in place. Large LFS files are
the exception, because there can be many gigabytes of them.
"""

import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from refold.events.errors import StorageError
from refold.events.store.blobs import digest_of
from refold.events.store.disk import storing
from refold.events.store.home import Home
from refold.events.store.lock import open_locked
from refold.sandbox.exec.git_access import GitAccess
from refold.sandbox.exec.job import Process
from refold.sandbox.exec.policy import identity
from refold.sandbox.exec.state_dir import SandboxStateDir
from refold.sandbox.files import inotify
from refold.sandbox.files.remove import remove, unlock
from refold.sandbox.git.repair import Repair, is_object
from refold.sandbox.processes import booted_ns
from refold.sandbox.recording.writes import PendingWrites

# Maps each path below the root ("" is the root itself) to its mode, size, inode and ctime.
Listing = dict[str, tuple[int, int, int, int]]
_GONE = (0, 0, 0, 0)
_LARGEST_LFS_COPY = 1 << 20


class PendingRepair(msgspec.Struct):
    """What a later process needs to finish a repair. Paths are bytes, as they may not be UTF-8."""

    workspace: bytes
    roots: list[bytes]  # Relative to the workspace, which may move.
    skipped: list[bytes]
    plain: bool
    owner: int = 0  # The process id of the refold that made the backup.
    shared: bool = False
    configures: bool = False


class GitBackup:
    """Protects git's data from a session's jobs. It adds a note to `notes` for each repair."""

    def __init__(self, workspace: Path, state_dir: SandboxStateDir, notes: list[str]) -> None:
        self._workspace = workspace
        self._state_dir = state_dir
        self._notes = notes
        # Without inotify, or beyond its limits, .git is compared after every command.
        self._inotify: inotify.Inotify | None = None
        with suppress(OSError):
            self._inotify = inotify.Inotify()
        self._guardian = _start_guardian(workspace, state_dir)
        self._jobs: dict[Process, GitAccess] = {}
        self._listings: dict[Path, Listing] = {}
        self._copied_for: object = None
        self._is_behind = False  # Whether the copy lacks changes that no repair has checked yet.
        self._covered: tuple[GitAccess, PendingRepair] | None = None

    def guard(self, job: Process, git: GitAccess) -> None:
        """Keep a copy of .git for as long as this job, which is about to start, could damage it."""

        def on_change() -> None:
            if not job.alive:
                del self._jobs[job]
            self._renew()

        def on_background() -> None:
            if job.alive:
                self._jobs[job] = replace(git, shared=True)
                self._renew()

        self._renew(git)
        self._jobs[job] = git
        job.on_background = on_background
        job.on_change.append(on_change)

    def trust(self, job: Process) -> None:
        """Accept the changes of a job that the user let out of the sandbox.

        They must not be mistaken for another job's damage.
        """
        self._renew()
        job.on_change.append(lambda: self._renew(repair=False))

    def close(self) -> None:
        with self._guardian:
            self._guardian.kill()
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None

    def _renew(self, *starting: GitAccess, repair: bool = True) -> None:
        """Repair or accept what was done since the last backup.

        Then make a new one if a job runs.
        """
        covered, self._covered = self._covered, None
        sound = self._repair(*covered) if covered and repair else None
        if covered:
            # A copy that is interrupted by a kill must never be restored.
            self._state_dir.repair_file.unlink()
        if running := [*self._jobs.values(), *starting]:
            # Plain git calls have the most access, and their changes must not count as damage.
            git = max(reversed(running), key=lambda each: (each.plain, each.configures))
            git = replace(git, shared=all(each.shared for each in running))
            is_contested = covered and self._jobs and covered[0].read_only == git.read_only
            self._covered = git, self._cover(git, sound if is_contested else None)

    def _repair(self, git: GitAccess, pending_repair: PendingRepair) -> dict[Path, Listing]:
        """Repair git's data, and return the listing of each root after the repair.

        A restored entry is listed as it was before the damage.
        """
        sound = dict(self._listings)
        if self._may_have_changed(git):
            self._copied_for = None
            try:
                self._notes += _repair_from_backup(
                    pending_repair, self._workspace, self._state_dir, sound, None
                )
            except StorageError:
                if not self._jobs:  # Otherwise a job interfered, and its end will retry the repair.
                    raise
        return sound

    def _cover(self, git: GitAccess, sound: dict[Path, Listing] | None) -> PendingRepair:
        """Back up git's data. A running job can do new damage, so then only `sound` is copied."""
        pending_repair = PendingRepair(
            os.fsencode(self._workspace),
            [os.fsencode(os.path.relpath(root, self._workspace)) for root in git.kept],
            [os.fsencode(os.path.relpath(path, self._workspace)) for path in git.read_only],
            git.plain,
            os.getpid(),
            git.shared,
            git.configures,
        )
        with storing(self._state_dir.git):
            if self._may_have_changed(git):
                self._copied_for, self._is_behind = None, False
                for root, name in zip(git.kept, pending_repair.roots, strict=True):
                    copy = _copy_of(name, self._state_dir)
                    self._copy(root, copy, git.read_only, sound.get(root) if sound else None)
                self._copied_for = None if self._is_behind else _state(git)
            self._state_dir.repair_file.write_bytes(msgspec.json.encode(pending_repair))
        return pending_repair

    def _may_have_changed(self, git: GitAccess) -> bool:
        has_events = not self._inotify or bool(list(self._inotify.read_events()))
        return has_events or self._copied_for != _state(git)

    def _copy(
        self, root: Path, copy: Path, skipped: Collection[Path], sound: Listing | None
    ) -> None:
        def watch(path: str, mode: int) -> None:
            if self._inotify and (stat.S_ISDIR(mode) or path == str(root)):
                try:
                    self._inotify.add_watch(path, inotify.ALL_CHANGES | inotify.DONT_FOLLOW)
                except OSError:
                    self._stop_watching()

        before, now = self._listings.pop(root, {}), _list(root, skipped, watch)
        if sound is not None:
            found, now = now, _judged(before, sound, now)
            self._is_behind |= found != now
        if not before:
            remove(copy)
            copy.parent.mkdir(exist_ok=True)
        for name in sorted(before.keys() - now.keys(), reverse=True):
            remove(copy / name)
        for name, (mode, size, *_) in list(now.items()):
            known = before.get(name)
            # git touches an object that it uses again, but never changes one.
            if known == now[name] or (known and known[:2] == (mode, size) and is_object(name)):
                continue
            if stat.S_ISDIR(mode) and known and stat.S_ISDIR(known[0]):
                continue
            # The old copy stays until the new one is whole, as a job may delete the file meanwhile.
            draft = f"{copy}.draft"
            remove(Path(draft))
            try:
                if stat.S_ISDIR(mode):
                    os.mkdir(draft)
                elif size <= _LARGEST_LFS_COPY or not _link_lfs_file(root / name, draft):
                    shutil.copy(root / name, draft, follow_symlinks=False)
            except (FileNotFoundError, PermissionError, shutil.SpecialFileError):
                if known and sound is not None:
                    now[name], self._is_behind = known, True
                    continue
                del now[name]  # The user's own git removed it just now, or it is not git's.
            if known:
                remove(copy / name)
            if name in now:
                os.rename(draft, copy / name)
        self._listings[root] = now


def _start_guardian(workspace: Path, state_dir: SandboxStateDir) -> "subprocess.Popen[bytes]":
    """Start a shell that waits for refold's death, and then has any pending repair made.

    Otherwise the user's own git would use a planted hook or setting until refold next runs.
    """
    code = "from refold.sandbox.exec.recovery import repair_for_dead_owner as main; main()"
    arguments = (workspace, state_dir.home, state_dir.folder.name, os.getpid())
    python = (sys.executable, "-P", "-c", code, *map(str, arguments))
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; [ -e "$0" ] && exec "$@"', state_dir.repair_file, *python],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )


def _link_lfs_file(file: Path, copy: str) -> bool:
    if "lfs/objects/" in str(file) and is_object(str(file)):
        with suppress(OSError):  # The two may be on different disks.
            os.link(file, copy, follow_symlinks=False)
            return True
    return False


def _judged(before: Listing, sound: Listing, now: Listing) -> Listing:
    """Return `now`, but with the entries of `before` for whatever has changed since `sound`."""
    doubtful = {name for name in sound.keys() | now.keys() if sound.get(name) != now.get(name)}
    judged = {name: entry for name, entry in now.items() if name not in doubtful}
    for name in doubtful & before.keys():
        for kept in (name, *map(str, Path(name).parents[:-1]), ""):
            judged[kept] = before[kept]
    # A folder changes with each file that is added to it, and its other files still need it.
    folders = {name: sound[name] for name in doubtful if stat.S_ISDIR(sound.get(name, _GONE)[0])}
    return dict(sorted((folders | judged).items()))


def repair_after_crash(
    workspace: Path, state_dir: SandboxStateDir, ended_at: int | None, *, owner: int | None = None
) -> None:
    """Make the repair that a dead refold left, if any, and save its notes for the session.

    With `owner`, a repair is made only if that process left it.
    """
    try:
        descriptor = open_locked(state_dir.repair_file, flags=os.O_RDONLY)
    except FileNotFoundError:
        return
    with open(descriptor, "rb") as file:
        status = os.fstat(descriptor)
        if not status.st_nlink:  # Another process made the repair while this one waited.
            return
        try:
            pending_repair = msgspec.json.decode(file.read(), type=PendingRepair)
        except msgspec.DecodeError:  # Half written, so the command never started.
            pending_repair = PendingRepair(b"", [], [], plain=False)
        if owner not in (None, pending_repair.owner):
            return
        # If the end time is unknown, or a power cut may have damaged the copy, only restore what is
        # missing.
        spare_after = (ended_at or 0) if status.st_mtime_ns > booted_ns() else 0
        if notes := _repair_from_backup(pending_repair, workspace, state_dir, {}, spare_after):
            with storing(state_dir.repair_notes):
                state_dir.repair_notes.write_bytes(os.fsencode("\0".join(notes)))
        state_dir.repair_file.unlink()


def _repair_from_backup(
    pending_repair: PendingRepair,
    workspace: Path,
    state_dir: SandboxStateDir,
    listings: dict[Path, Listing],
    spare_after: int | None,
) -> list[str]:
    """Repair each root. What changed later than `spare_after` is the user's, and stays.

    `listings` are those of the copies, and become those of the repaired roots.
    """

    def place(name: bytes) -> Path:
        return Path(os.path.normpath(workspace / os.fsdecode(name)))

    notes = []
    skipped = list(map(place, pending_repair.skipped))
    for name in pending_repair.roots:
        root, copy = place(name), _copy_of(name, state_dir)
        inside = root.is_relative_to(workspace)
        if not inside and os.fsencode(workspace) != pending_repair.workspace:
            continue
        with storing(root):
            repair = Repair(root, copy, workspace if inside else root, state_dir.set_aside)
            repair.reach_root()
            before = listings.get(root) or _list(copy, ())
            now = _list(root, skipped, unlock)
            if spare_after:
                recorded = _recorded_locks(state_dir)
                _remove_dead_locks(root, before, now, spare_after, recorded, pending_repair.plain)
            notes += repair.run(
                kept=before.keys(),
                touched={each for each in before | now if before.get(each) != now.get(each)},
                spared={
                    each
                    for each, (*_, changed_at) in now.items()
                    if spare_after is not None and changed_at > spare_after
                },
                plain=pending_repair.plain,
                shared=pending_repair.shared,
                configures=pending_repair.configures,
            )
            kept = {name: entry for name, entry in now.items() if name not in repair.removed}
            listings[root] = kept | {name: before.get(name, _GONE) for name in repair.restored}
    return notes


def _recorded_locks(state_dir: SandboxStateDir) -> Mapping[bytes, int | None]:
    pending = Home(state_dir.home).backups.pending
    return PendingWrites(pending / state_dir.folder.name).git_locks


def _remove_dead_locks(
    root: Path,
    before: Listing,
    now: Listing,
    ended_at: int,
    recorded: Mapping[bytes, int | None],
    has_called_git: bool,
) -> None:
    """Remove the lock files of a git that was stopped, since they block every commit.

    If a lock is not in the record and has content, it may be the user's, whose `git commit` is
    waiting for its message.
    """
    for name, (mode, size, _, changed_at) in list(now.items()):
        is_new_lock = name.endswith(".lock") and name not in before and stat.S_ISREG(mode)
        if is_new_lock and changed_at <= ended_at:
            is_recorded = recorded.get(bytes(root / name), 0) in (None, changed_at)
            if is_recorded or (has_called_git and not size):
                (root / name).unlink(missing_ok=True)
                del now[name]


def _list(
    root: Path, skipped: Collection[Path], on_found: Callable[[str, int], None] = lambda *_: None
) -> Listing:
    """List a folder tree, with parents before their children. Links are not followed."""
    listing: Listing = {}
    ignored = set(map(str, skipped))
    paths, start = [str(root)], len(str(root)) + 1
    for path in paths:
        if path in ignored:
            continue
        with suppress(OSError):
            found = os.lstat(path)
            listing[path[start:]] = found.st_mode, found.st_size, found.st_ino, found.st_ctime_ns
            on_found(path, found.st_mode)
            if stat.S_ISDIR(found.st_mode):
                paths += [f"{path}/{name}" for name in os.listdir(path)]
    return listing


def _state(git: GitAccess) -> object:
    return git.kept, git.read_only, [identity(root) for root in git.kept]


def _copy_of(root: bytes, state_dir: SandboxStateDir) -> Path:
    return state_dir.git / digest_of(root)[:16]
