"""A session's sandbox: chooses the backend, and the confinement of each command."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct

from refold.events.errors import UsageError
from refold.events.types import Confinement
from refold.sandbox.commands import hints, repositories
from refold.sandbox.commands.environment import for_commands, shell_arguments
from refold.sandbox.commands.git_access import GitAccess, git_access, list_refs, parse_refs
from refold.sandbox.commands.policy import (
    Launch,
    Policy,
    SandboxUnavailable,
    Unusable,
    identity,
    secret_paths,
)
from refold.sandbox.commands.recovery import recover
from refold.sandbox.commands.scratch import Scratch
from refold.sandbox.shell import PATCH_ALONE, calls_apply_patch, is_plain_git_write

if TYPE_CHECKING:
    from refold.sandbox.commands.connection import Connection
    from refold.sandbox.commands.git_keeper import GitKeeper

BACKENDS = ("bubblewrap", "landlock")  # In order of preference. Each is a module with launch().
FIX = (
    "Install bubblewrap (apt install bubblewrap, or your system's equivalent) and let it create "
    "user namespaces (on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
)
TAIL_BYTES = 4096
LIST_REFS_LIMIT_S = 30


class Exit(Struct, frozen=True):
    code: int  # 128 + N after signal N.
    timed_out: bool = False
    notes: tuple[str, ...] = ()  # For the model and the user.


class Prepared:
    """A command whose confinement is settled, so that it can be logged before it runs."""

    def __init__(
        self, sandbox: "Sandbox", command: str, git: GitAccess, git_refs: dict[str, str]
    ) -> None:
        self.confinement = Confinement(backend=git.backend, git=git.summary)
        self.git_refs = git_refs
        self.notes: tuple[str, ...] = ()  # As in Exit, but there after a cancellation too.
        self._sandbox, self._command, self._git = sandbox, command, git

    async def run(
        self, *, workdir: Path, timeout_s: float, on_output: Callable[[bytes], None]
    ) -> Exit:
        """Run to the end. When cancelled, end every process and repair git before leaving."""
        tail = b""

        def relay(chunk: bytes) -> None:
            nonlocal tail
            tail = (tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
            on_output(chunk)

        sandbox = self._sandbox
        arguments = shell_arguments(self._command, sandbox.environment)
        workdir = Path(os.path.realpath(sandbox.workspace / workdir))
        notes: list[str] = []
        try:
            async with sandbox._confined(self._git, notes) as connection:
                ending = await connection.run(arguments, workdir, timeout_s, relay)
        finally:
            self.notes = tuple(notes)
        if ending.left_running:
            notes.append("Processes left in the background were ended when the shell exited.")
        if calls_apply_patch(self._command):
            notes.append(PATCH_ALONE)
        if ending.code and not ending.timed_out:
            notes += hints.explain(tail, self.confinement)
        self.notes = tuple(notes)
        return Exit(ending.code, ending.timed_out, self.notes)


class Sandbox:
    """Nothing starts, and nothing is read or written, before the first command."""

    def __init__(
        self,
        workspace: Path,
        home: Path,
        session_id: str,
        environment: Mapping[str, str],
        backend: str | None = None,
    ) -> None:
        if backend not in (None, *BACKENDS):
            raise UsageError(f"no sandbox backend is called {backend}: use {' or '.join(BACKENDS)}")
        self.workspace = workspace
        self.environment = environment
        self._home, self._session_id = home, session_id
        self._backends = (backend,) if backend else BACKENDS
        self._scratch = Scratch(home, session_id)
        self._stamp: int | None = None
        self._hidden: tuple[Path, ...] = ()
        self._nested: list[Path] = []
        self._keeper: GitKeeper | None = None
        # One supervisor for plain git calls and one for the rest, with what each was built from.
        self._supervisors: dict[bool, tuple[object, Connection]] = {}
        self._turn = anyio.Lock(fast_acquire=True)

    async def prepare(self, command: str) -> Prepared:
        async with self._turn:
            self._open()
            found = [repositories.enclosing(self.workspace)]
            found += [repositories.at(folder, self.workspace) for folder in self._nested]
            present = tuple(filter(None, found))
            plain = any(each.ours for each in present) and is_plain_git_write(command)
            reasons = []
            for backend in self._backends:
                git = git_access(backend, self.workspace, present, plain=plain)
                try:
                    connection = await self._supervisor(git)
                except Unusable as reason:
                    reasons.append(f"{backend}: {reason}")
                    continue
                self._backends = (backend,)
                refs = await self._refs(connection, present) if plain else {}
                return Prepared(self, command, git, refs)
        raise _refusal("; ".join(reasons))

    async def aclose(self) -> None:
        while self._supervisors:
            self._supervisors.popitem()[1][1].close()
        if self._keeper:
            self._keeper.close()
        self._scratch.tidy(keep_stamp=False)
        if self._stamp is not None:
            os.close(self._stamp)
        self._stamp = self._keeper = None

    def _open(self) -> None:
        if self._stamp is not None:
            return
        if sys.platform != "linux":
            raise SandboxUnavailable(
                "commands are refused: the sandbox needs Linux. Use WSL2, a container or a VM"
            )
        self.workspace, self._home = self.workspace.resolve(), self._home.resolve()
        self._hidden = secret_paths(self._home, self.environment)
        if self.workspace in self._hidden:
            raise SandboxUnavailable(
                f"commands are refused: {self.workspace} is hidden from them. Use another folder"
            )
        self._scratch = Scratch(self._home, self._session_id)
        if self._scratch.owed.exists():
            recover(self.workspace, self._home, self._session_id)
        self._stamp = self._scratch.open()
        self._nested = repositories.nested_worktrees(self.workspace)

    async def _supervisor(self, git: GitAccess) -> "Connection":
        """The running supervisor if its confinement still fits the disk, or else a new one."""
        from refold.sandbox.commands.connection import Connection

        writable = (self.workspace, *git.writable)
        paths = (*writable, *git.read_only, *self._hidden)
        basis: list[object] = [(path, identity(path)) for path in paths]
        if git.backend == "landlock":
            # It grants the home folder entry by entry, and saving ~/.gitconfig makes a new one.
            with suppress(KeyError, OSError):
                basis.append(os.stat(self.environment["HOME"]).st_mtime_ns)
        if git.plain in self._supervisors:
            built_from, connection = self._supervisors[git.plain]
            if built_from == basis and connection.alive:
                return connection
            del self._supervisors[git.plain]
            connection.close()
        if not self.workspace.is_dir():
            raise SandboxUnavailable(f"commands are refused: {self.workspace} no longer exists")
        assert self._stamp is not None
        # A link may have appeared on the way to a secret since the session began.
        hidden = tuple(Path(os.path.realpath(path)) for path in self._hidden)
        policy = Policy(self._scratch.temp, writable, git.read_only, hidden)
        backend = import_module(f"{__package__}.{git.backend}")
        launch: Launch = backend.launch(policy, self.environment)
        connection = Connection(launch, self._stamp)
        await connection.start(for_commands(self.environment, self.workspace, launch.temp))
        self._supervisors[git.plain] = basis, connection
        return connection

    async def _refs(
        self, connection: "Connection", present: tuple[repositories.Repository, ...]
    ) -> dict[str, str]:
        listing = bytearray()
        arguments = shell_arguments(list_refs(self.workspace, present), self.environment)
        await connection.run(arguments, self.workspace, LIST_REFS_LIMIT_S, listing.extend)
        return parse_refs(listing.decode(errors="replace"))

    @asynccontextmanager
    async def _confined(self, git: GitAccess, notes: list[str]) -> AsyncIterator["Connection"]:
        async with self._turn:
            try:
                connection = await self._supervisor(git)
            except Unusable as reason:
                raise _refusal(f"{git.backend}: {reason}") from reason
            with self._git_keeper().guarding(git, notes) if git.kept else nullcontext():
                yield connection

    def _git_keeper(self) -> "GitKeeper":
        from refold.sandbox.commands.git_keeper import GitKeeper

        self._keeper = self._keeper or GitKeeper(self.workspace, self._scratch)
        return self._keeper


def _refusal(reasons: str) -> SandboxUnavailable:
    return SandboxUnavailable(f"commands are refused, as no sandbox works here ({reasons}). {FIX}")
