"""Defines what a command may reach (`Policy`), and how a backend enforces that (`LaunchSpec`)."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from refold.events.errors import RefoldError

if TYPE_CHECKING:
    from refold.sandbox.recording.recorder import Recorder

TMP = Path("/tmp")


class SandboxUnavailable(RefoldError):
    """No backend can confine the command as asked, so it is not run."""


class Unusable(Exception):
    """One backend cannot enforce a policy on this machine. The message says why."""


class KeyExposed(Unusable):
    """The backend works, but would let commands read a provider key in `.env`."""

    FIX = "Run `refold login --from-dotenv`, which moves the key out of that file"


class HiddenPaths(Struct, frozen=True):
    """Paths that work in a copy must not read, because the original project holds the answers."""

    covered: tuple[Path, ...] = ()
    shown: tuple[Path, ...] = ()  # Exceptions inside those, which the copy may read.


class Policy(Struct, frozen=True, kw_only=True):
    """What a command may reach.

    Any path that is not named can be read, but not written. The paths contain no symbolic links.
    """

    workspace: Path
    temp: Path
    writable: tuple[Path, ...] = ()
    read_only: tuple[Path, ...] = ()  # This applies even inside writable folders.
    unwritable: tuple[Path, ...] = ()  # Those of `read_only` that a rule names. None is repaired.
    hidden: tuple[Path, ...] = ()
    shown: tuple[Path, ...] = ()  # Readable, though inside a hidden folder.
    file_overrides: tuple[tuple[Path, Path], ...] = ()  # A file, and what to show in its place.
    caches: tuple[Path, ...] = ()  # The project's own package caches, which are always writable.
    overlays: tuple[tuple[Path, Path], ...] = ()  # A cache of the user's, and what to show there.
    network: bool = False
    proxy_port: int | None = None  # On the host's loopback.
    image: str | None = None
    # An earlier launch of this session made a loopback, which this one is to share.
    loopback: str | None = None
    recorder: "Recorder | None" = None  # It is told of each write, if the backend allows that.
    is_bare: bool = False  # For a script of refold's own, which needs no package caches.

    @property
    def work_folders(self) -> tuple[Path, ...]:
        """The workspace, even if it is read-only now, and the writable folders."""
        return (self.workspace, *self.writable)

    @property
    def protected(self) -> tuple[Path, ...]:
        return (*self.read_only, *self.hidden, *(file for file, _ in self.file_overrides))

    @property
    def temp_mount(self) -> Path:
        """Where a backend with mounts shows `temp`.

        That is /tmp, unless the real /tmp is needed.
        """
        return Path("/var/tmp") if TMP in self.work_folders else TMP


class CommandSpec(Struct, frozen=True, kw_only=True):
    arguments: list[bytes]
    workdir: Path
    environment: dict[bytes, bytes]
    stdin: bool = False
    tty: bool = False
    owner: int = 0  # Marks its processes for the recorder.


class LaunchSpec(Struct, frozen=True, kw_only=True):
    """How to start the supervisor, and what to add to each command. The defaults add nothing."""

    temp: Path  # Where commands find the temporary folder.
    wrapper: tuple[str, ...] = ()  # Arguments that go before the supervisor's own.
    filtered: bool = False  # Whether seccomp filters its system calls.
    recorder: "Recorder | None" = None
    network: bool = False
    # Whether it has its own process ids and, without the network, its own loopback.
    own_namespaces: bool = False
    ruleset: int | None = None  # A Landlock ruleset for each command to enter.
    # A ruleset for the supervisor, which limits signals to its own commands.
    scope: int | None = None
    landlock_abi: int = 0
    overlaid: tuple[Path, ...] = ()  # The user's caches that commands see through an overlay.
    loopback: str | None = None  # The loopback for the next policy to share.
    programs: tuple[tuple[str, str], ...] = ()  # Scripts to put first on PATH, each with its name.
    # A command that runs for as long as the sandbox does, and prints a line when it is ready.
    keepalive: tuple[str, ...] = ()

    @property
    def has_own_loopback(self) -> bool:
        return self.own_namespaces and not self.network

    def confine(self, command: CommandSpec) -> tuple[CommandSpec, CommandSpec | None]:
        """Return the command to run, and another that stops it if a signal does not."""
        return command, None

    def close(self) -> None:
        for descriptor in filter(None, (self.ruleset, self.scope)):
            os.close(descriptor)


def identity(path: Path) -> tuple[int, int] | None:
    """Return a path's device and inode.

    Mounts and rules attach to inodes, so a path that was replaced needs new ones.
    """
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def innermost(path: Path, folders: Iterable[Path]) -> Path | None:
    """Return the deepest of the folders that contains the path or is the path."""
    text = f"{path}/"  # Comparing strings is many times faster than `is_relative_to`.
    holders = (folder for folder in folders if text.startswith(f"{folder}/".replace("//", "/")))
    return max(holders, default=None)


def pinned(policy: Policy) -> set[Path]:
    """Return the writable folders above a protected path. They must not be renamed."""
    protected = list(filter(os.path.exists, policy.protected))
    return {
        folder
        for path in protected
        for folder in path.parents
        if innermost(folder, (*policy.writable, *protected)) in policy.writable
    }


def trusted_program(name: str, exposed: Iterable[Path], environment: Mapping[str, str]) -> str:
    """Find a program, but never in the `exposed` folders, where a command could have put it."""
    suspect = set(exposed) - {Path("/")}
    for folder in map(Path, os.get_exec_path(environment)):
        if folder.is_absolute() and (program := shutil.which(folder / name)):
            places = (folder.resolve(), Path(program).resolve())
            if not any(innermost(place, suspect) for place in places):
                return str(program)
    raise Unusable("not installed")
