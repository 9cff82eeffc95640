"""One project's package caches, in a folder under $REFOLD_HOME/cache/packages.

lock     held while a sandbox uses the folder. Its time says when one last did
layers/  what commands wrote on top of the user's caches (see layers.py)
moved/   the caches that have no layer, one folder for each tool
"""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from refold.events.lazy_regex import lazy_regex
from refold.events.store.blobs import digest_of
from refold.events.store.disk import storing
from refold.events.store.lock import open_locked
from refold.sandbox.exec.caches.places import LINKED, READ_ONLY_TOOLS, Places
from refold.sandbox.exec.policy import LaunchSpec, Policy, innermost
from refold.sandbox.files.remove import remove

if TYPE_CHECKING:
    from refold.sandbox.exec.caches.layers import Layers

KEPT_DAYS = 30
MOST_LINKS = 500
STALE_AFTER_S = 5  # Commands that follow each other faster leave the user no time to install.
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_UV_TOOL = lazy_regex(r"\b(uvx|uv tool run)\b")
_PNPM = lazy_regex(r"\bpnp[mx]\b")


def caches_of(home: Path, project: Path) -> Path:
    """Return the folder for a project's caches."""
    return home / "cache/packages" / digest_of(os.fsencode(os.path.realpath(project)))[:16]


def remove_unused_caches(home: Path) -> None:
    """Delete the caches of each project in which no command has run for a month."""
    for lock in home.glob("cache/packages/*/lock"):
        with suppress(OSError), ExitStack() as stack:
            if time.time() - lock.stat().st_mtime > KEPT_DAYS * 86400:
                stack.callback(os.close, open_locked(lock, wait=False))
                for name in ("layers", "moved", ""):  # The lock goes last, for the next attempt.
                    remove(lock.parent / name)


class ProjectCaches:
    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self._folder, self._environment = folder, environment
        self.moved = folder / "moved"  # Commands can write it.
        self.layers: Layers | None = None
        self._seeded: set[str] = set()
        self._fresh_until = float("inf")
        with storing(folder):
            self._lock = open_locked(folder / "lock", shared=True)
            os.utime(self._lock)
            self.moved.mkdir(exist_ok=True)

    @cached_property
    def _places(self) -> Places:
        return Places(self._environment)

    def overlays(self, policy: Policy) -> tuple[tuple[Path, Path], ...]:
        """Return each cache that the policy leaves read-only, with the overlay to show there."""
        if not self.layers and (places := self._places.outermost()):
            from refold.sandbox.exec.caches.layers import Layers

            self.layers = Layers(self._folder / "layers", places)
        mounts = self.layers.mounts if self.layers else {}
        others = (*policy.work_folders, *policy.hidden)
        return tuple(pair for pair in mounts.items() if not innermost(pair[0], others))

    def tools_to_move(self, policy: Policy, launch: LaunchSpec) -> dict[str, Path]:
        """Return a new place for each cache that commands cannot write, and prepare it."""
        moved = self._places.moved((*launch.overlaid, *policy.writable), self.moved)
        for tool in moved.keys() - self._seeded:
            if not innermost(self._places.by_tool[tool], policy.hidden):
                with suppress(OSError):
                    self._seed(tool)
            self._seeded.add(tool)
        return moved

    def variables(self, moved: Mapping[str, Path], policy: Policy, command: str) -> dict[str, str]:
        """Return the variables that lead one command's tools to their caches."""
        is_offline = not policy.network and not policy.proxy_port
        if is_offline:
            # Until a command has downloaded something, only the user's cache is of any use.
            moved = {tool: place for tool, place in moved.items() if not self._needs_users(tool)}
        variables = self._places.variables(moved)
        if is_offline and _UV_TOOL.search(command):
            variables["UV_OFFLINE"] = "1"  # It would first ask the index for a newer version.
        if _PNPM.search(command) or os.path.exists(f"{policy.workspace}/pnpm-lock.yaml"):
            variables |= self._places.pnpm_variables(moved)
        return variables

    def before_command(self, *, confined: bool) -> None:
        """Let a command see what has been added to the user's caches in the meantime."""
        if confined and self.layers and time.monotonic() > self._fresh_until:
            self.layers.refresh()
        self._fresh_until = time.monotonic() + STALE_AFTER_S if confined else 0

    def close(self) -> None:
        if self.layers:
            self.layers.close()
        os.close(self._lock)

    def _needs_users(self, tool: str) -> bool:
        if not (name := READ_ONLY_TOOLS.get(tool)):
            return False
        users, ours = self._places.by_tool[tool], f"{self.moved}/{tool}"
        return os.path.isdir(f"{users}/{name}") and not os.path.isdir(f"{ours}/{name}")

    def _seed(self, tool: str) -> None:
        """Add the user's files that a tool needs, or could not download again offline."""
        users = self._places.by_tool[tool]
        for pattern in LINKED.get(tool, ()):
            for entry in islice(users.glob(pattern), MOST_LINKS):
                with ExitStack() as stack, suppress(OSError):
                    folder = self._open(stack, tool, *entry.parent.relative_to(users).parts)
                    os.symlink(entry, entry.name, dir_fd=folder)
        if tool == "pre-commit":  # Its database says where each installed hook is.
            with ExitStack() as stack, open(users / "db.db", "rb") as source:
                folder = self._open(stack, tool)
                with suppress(FileNotFoundError):
                    ours = os.lstat("db.db", dir_fd=folder)
                    if ours.st_mtime_ns < os.fstat(source.fileno()).st_mtime_ns:
                        os.unlink("db.db", dir_fd=folder)
                copy = os.open("db.db", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
                shutil.copyfileobj(source, stack.enter_context(open(copy, "wb")))

    def _open(self, stack: ExitStack, *names: str) -> int:
        """Create and open a folder in `moved`, without following a link that a command made."""
        folder = os.open(self.moved, _OPEN_FOLDER)
        stack.callback(os.close, folder)
        for name in names:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
            folder = os.open(name, _OPEN_FOLDER, dir_fd=folder)
            stack.callback(os.close, folder)
        return folder
