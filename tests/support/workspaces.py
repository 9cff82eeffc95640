"""A real folder with a real tracker, and the log that a session would keep for it."""

import hashlib
import os
import shutil
import stat
import subprocess
from contextlib import suppress

import pytest

from refold.events.files import FileState, encode_path
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory
from refold.sandbox.checkpoints.restore import plan_restore
from refold.sandbox.checkpoints.scan import ScanLimits
from refold.sandbox.checkpoints.tracker import Tracker
from refold.sandbox.files.transaction import write_changes

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def walk(folder):
    """Every path's state, found without the code under test."""
    states = {}
    for above, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for name in folders + files:
            path = os.path.join(above, name)
            mode, key = os.lstat(path).st_mode, encode_path(os.path.relpath(path, folder))
            if stat.S_ISLNK(mode):
                states[key] = FileState(link=encode_path(os.readlink(path)))
            elif stat.S_ISDIR(mode):
                states[key] = FileState(mode=stat.S_IMODE(mode))
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                states[key] = FileState(digest, stat.S_IMODE(mode))
    return states


def perform(root, verb, name, other_name):
    """Where a path does not suit the verb, the nearest thing that exists is used instead."""
    path, other = root / name, root / other_name
    existing = sorted(p for p in root.rglob("*") if not p.is_symlink() or not p.exists())
    if verb in ("remove", "move", "chmod", "hardlink") and existing and not os.path.lexists(path):
        path = existing[len(name + other_name) % len(existing)]
    with suppress(OSError):
        if verb in ("write", "grow", "mkdir", "symlink", "ignore"):
            path.parent.mkdir(parents=True, exist_ok=True)
        match verb:
            case "write":
                path.write_bytes(os.fsencode(other_name))
            case "grow":
                path.write_bytes(b"x" * 60 * len(other_name))
            case "mkdir":
                path.mkdir()
            case "symlink":
                path.symlink_to("missing/" + other_name)
            case "ignore":
                path.with_name(".gitignore").write_text(other.name + "\n")
            case "remove":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            case "move":
                path.rename(other)
            case "chmod":
                path.chmod(path.stat().st_mode ^ 0o011)
            case "hardlink":
                os.link(path, other)


def summary(look):
    return {
        change.path: "changed" if change.before and change.after else
        "created" if change.after else "deleted"
        for change in look.changes
    }  # fmt: skip


def gaps(found):
    return {gap.path: gap.reason for gap in found.uncovered}


class TrackedFolder:
    def __init__(self, root):
        self.path, self.home = root / "project", root / "home"
        self.path.mkdir()
        self.blobs = BlobStore(self.home / "blobs")
        self.tracker = None

    def sh(self, script):
        identity = 'git() { command git -c user.name=t -c user.email=t@example.com "$@"; }\n'
        command = ["sh", "-ec", identity + script]
        return subprocess.run(command, cwd=self.path, check=True, stdout=subprocess.PIPE).stdout

    def start(self, script="", **limits):
        self.sh(script)
        self.limits, self.records = ScanLimits(**limits), []
        self.snapshot = self._new_tracker().start(lambda seen: None)
        return self.snapshot

    def resume(self):
        self._new_tracker().resume(self.snapshot.manifest, self.records, lambda seen: None)
        return self.scan()

    def scan(self, *also, full=False):
        look = self.tracker.scan(also, full=full)
        self.records += [*look.changes, *look.uncovered, *look.covered]
        return look

    def run(self, script):
        self.sh(script)
        return self.scan()

    def inventory(self):
        return read_inventory(self.snapshot.manifest, self.records, self.blobs)

    def count_files(self):
        return sum(not state.is_folder for state in self.inventory().files.values())

    def plan_undo(self, *looks, **options):
        steps = [change.reversed() for look in reversed(looks) for change in look.changes]
        return plan_restore(self.path, steps, self.blobs, **options)

    def undo(self, *looks, **options):
        plan = self.plan_undo(*looks, **options)
        assert plan.conflicts == ()
        write_changes(self.path, plan.changes, self.blobs)
        return plan

    def close(self):
        if self.tracker:
            self.tracker.close()

    def _new_tracker(self):
        self.close()
        self.tracker = Tracker(self.path, self.blobs, self.home, self.limits)
        return self.tracker
