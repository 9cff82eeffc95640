"""Keeps a copy of git's data while a command can write it, and has it repaired afterwards.

They are copies and not hard links, since a link shares a write made in place.
"""

import os
import shutil
import stat
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from refold.events.blobs import digest_of
from refold.events.disk import storing
from refold.sandbox.commands.git_access import GitAccess
from refold.sandbox.commands.git_repair import Repair, is_object
from refold.sandbox.commands.policy import identity
from refold.sandbox.commands.scratch import Scratch, remove, unlock
from refold.sandbox.commands.watch import Watch

# By path from the root, which is "" itself: mode, size, inode and time of change.
Listing = dict[str, tuple[int, int, int, int]]


class Debt(msgspec.Struct):
    """What a later process needs to finish the repair. Paths are bytes, as they may not be text."""

    workspace: bytes
    roots: list[bytes]  # Relative to the workspace, which may move.
    skipped: list[bytes]
    plain: bool
    boot: str
    shared: bool = False


class GitKeeper:
    def __init__(self, workspace: Path, scratch: Scratch) -> None:
        self._workspace, self._scratch = workspace, scratch
        self._watch = Watch()
        self._boot = _boot()
        self._listings: dict[Path, Listing] = {}
        self._copied_for: object = None
        self._guarded: tuple[GitAccess, Debt] | None = None

    def guard(self, running: Sequence[GitAccess], notes: list[str] | None) -> None:
        """Repair what was done since the last call, then cover the jobs that are running now.

        Without a list for the notes, what was done stays.
        """
        guarded, self._guarded = self._guarded, None
        if guarded:
            git, debt = guarded
            if notes is not None and self._may_have_changed(git):
                self._copied_for = None
                notes += _settle(debt, self._workspace, self._scratch, self._listings, None)
            self._scratch.owed.unlink()
        if running:
            # Plain calls reach the most, and what they change must not be taken for damage.
            git = max(reversed(running), key=lambda each: each.plain)
            git = replace(git, shared=all(each.shared for each in running))
            self._guarded = git, self._cover(git)

    def _cover(self, git: GitAccess) -> Debt:
        debt = Debt(
            os.fsencode(self._workspace),
            [os.fsencode(os.path.relpath(root, self._workspace)) for root in git.kept],
            [os.fsencode(os.path.relpath(path, self._workspace)) for path in git.read_only],
            git.plain,
            self._boot,
            git.shared,
        )
        with storing(self._scratch.git):
            if self._may_have_changed(git):
                self._copied_for = None
                for root, name in zip(git.kept, debt.roots, strict=True):
                    self._copy(root, _copy_of(name, self._scratch), git.read_only)
                self._copied_for = _state(git)
            self._scratch.owed.write_bytes(msgspec.json.encode(debt))
        return debt

    def close(self) -> None:
        self._watch.close()

    def _may_have_changed(self, git: GitAccess) -> bool:
        return self._watch.changed() or self._copied_for != _state(git)

    def _copy(self, root: Path, copy: Path, skipped: Collection[Path]) -> None:
        def watch(path: str, mode: int) -> None:
            if stat.S_ISDIR(mode) or path == str(root):
                self._watch.add(path)

        before, now = self._listings.pop(root, {}), _list(root, skipped, watch)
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
            if known:
                remove(copy / name)
            try:
                if stat.S_ISDIR(mode):
                    (copy / name).mkdir()
                else:
                    shutil.copy(root / name, copy / name, follow_symlinks=False)
            except (FileNotFoundError, PermissionError, shutil.SpecialFileError):
                del now[name]  # The user's own git removed it just now, or it is not git's.
        self._listings[root] = now


def settle_after_crash(workspace: Path, scratch: Scratch, ended_at: int | None) -> list[str]:
    notes: list[str] = []
    with suppress(msgspec.DecodeError):  # Half written, so the command never started.
        debt = msgspec.json.decode(scratch.owed.read_bytes(), type=Debt)
        # With no time to go by, or a copy that a power cut may have torn, only fill gaps.
        spare_after = (ended_at or 0) if debt.boot == _boot() else 0
        notes = _settle(debt, workspace, scratch, {}, spare_after)
    scratch.owed.unlink()
    return notes


def _settle(
    debt: Debt,
    workspace: Path,
    scratch: Scratch,
    listings: dict[Path, Listing],
    spare_after: int | None,
) -> list[str]:
    def place(name: bytes) -> Path:
        return Path(os.path.normpath(workspace / os.fsdecode(name)))

    notes = []
    skipped = list(map(place, debt.skipped))
    for name in debt.roots:
        root, copy = place(name), _copy_of(name, scratch)
        inside = root.is_relative_to(workspace)
        if not inside and os.fsencode(workspace) != debt.workspace:
            continue
        with storing(root):
            repair = Repair(root, copy, workspace if inside else root, scratch.set_aside)
            repair.reach_root()
            before, now = listings.get(root) or _list(copy, ()), _list(root, skipped, unlock)
            notes += repair.run(
                kept=before.keys(),
                touched={each for each in before | now if before.get(each) != now.get(each)},
                spared={
                    each
                    for each, (*_, changed_at) in now.items()
                    if spare_after is not None and changed_at > spare_after
                },
                plain=debt.plain,
                shared=debt.shared,
            )
    return notes


def _list(
    root: Path, skipped: Collection[Path], on_found: Callable[[str, int], None] = lambda *_: None
) -> Listing:
    """Parents come before their children, and links are not followed."""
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


def _copy_of(root: bytes, scratch: Scratch) -> Path:
    return scratch.git / digest_of(root)[:16]


def _boot() -> str:
    """Where the system does not say, each answer differs, as after a restart."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return os.urandom(8).hex()
