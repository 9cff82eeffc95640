"""A session's sandbox: chooses the backend, and the confinement of each command."""

import os
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from refold.events.access import Access
from refold.events.files import encode_path
from refold.events.values import Confinement
from refold.sandbox.exec import dotenv_filter, git_targets
from refold.sandbox.exec.backends import registry
from refold.sandbox.exec.caches.store import caches_of, remove_unused_caches
from refold.sandbox.exec.environment import encoded, shell_arguments
from refold.sandbox.exec.git_access import GitAccess, git_access, list_refs, parse_refs
from refold.sandbox.exec.git_environment import git_variables
from refold.sandbox.exec.hints import Adviser
from refold.sandbox.exec.instances import SandboxInstance, SandboxInstances
from refold.sandbox.exec.job import Exit, Process
from refold.sandbox.exec.network.hosts import OnConnection, parse_host
from refold.sandbox.exec.network.services import Network
from refold.sandbox.exec.paths import Paths
from refold.sandbox.exec.policy import (
    CommandSpec,
    HiddenPaths,
    Policy,
    SandboxUnavailable,
    Unusable,
)
from refold.sandbox.exec.recovery import recover
from refold.sandbox.exec.shell_functions import ShellFunctions
from refold.sandbox.exec.state_dir import SandboxStateDir
from refold.sandbox.git.repository import find_repositories, nested_worktrees
from refold.sandbox.recording.command import RecordedCommand
from refold.sandbox.shell.git_calls import is_plain_git_write, may_configure_git

if TYPE_CHECKING:
    from refold.sandbox.exec.git_backup import GitBackup
    from refold.sandbox.recording.recorder import Recorder

GetRecorder = Callable[[], "Recorder | None"]

DEFAULT_ACCESS = Access()
LINGER_S = 0.1  # For what is about to end by itself, such as the tee in `> >(tee log)`.
CLOCK_TICK_NS = 20_000_000  # The clock that dates files can be this far behind.
NO_BROKER = "seccomp cannot be supervised here"


class Prepared:
    """A command whose confinement has been decided, so that it can be logged before it runs."""

    def __init__(
        self,
        sandbox: "Sandbox",
        command: str,
        access: Access,
        git: GitAccess,
        tag: str,
        *,
        recorded: bool,
        is_bare: bool,
    ) -> None:
        self.confinement = Confinement(
            backend=git.backend,
            mode=access.sandbox,
            network=access.network or git.backend == registry.UNCONFINED,
            git=git.summary,
            recorded=recorded,
            writable=()
            if git.backend == registry.UNCONFINED
            else tuple(map(encode_path, map(str, sandbox.writable_paths(access)[1:]))),
        )
        self.git_refs: dict[str, str] = {}
        self.command, self.access, self.git, self.tag = command, access, git, tag
        self.script = command  # What the shell runs. A caller may wrap the command in more.
        self._sandbox, self.is_bare = sandbox, is_bare

    async def start(
        self,
        *,
        workdir: Path,
        on_output: Callable[[bytes], None],
        stdin: bool = False,
        tty: bool = False,
        recorded: RecordedCommand | None = None,
    ) -> Process:
        """Start the command. With `recorded`, its writes are recorded if that is possible."""
        return await self._sandbox.start(self, workdir, on_output, stdin, tty, recorded)

    async def run(
        self, *, workdir: Path, timeout_s: float, on_output: Callable[[bytes], None]
    ) -> Exit:
        """Run to the end, and leave no process behind. If cancelled, still repair git first."""
        job = await self.start(workdir=workdir, on_output=on_output)
        try:
            with anyio.move_on_after(timeout_s) as limit:
                await job.wait()
            if job.exit and job.alive:
                with anyio.move_on_after(LINGER_S):
                    await job.wait_for_all()
            left_running = bool(job.exit and job.alive)
        finally:
            ending = await job.stop()
        notes = ending.notes
        if left_running:
            notes += ("Processes left in the background were ended when the shell exited.",)
        return replace(ending, timed_out=limit.cancelled_caught, notes=notes)


class Sandbox:
    """Runs a session's commands. It starts, reads and writes nothing before the first command.

    `secrets` are keys to leave out of the project's .env, and out of that of `original`, the folder
    that the workspace is a copy of. `unwritable` are paths or patterns that commands can only read.
    `on_connection` is called for each host that a command asks the proxy for. `recorder` returns
    the recorder that is told of each write.
    """

    def __init__(
        self,
        workspace: Path,
        home: Path,
        session_id: str,
        environment: Mapping[str, str],
        backend: str | None = None,
        *,
        image: str | None = None,
        secrets: Iterable[str] = (),
        unwritable: Sequence[str] = (),
        original: Path | None = None,
        keep_caches: bool = True,
        hidden_paths: HiddenPaths = HiddenPaths(),  # noqa: B008 (frozen)
        on_connection: OnConnection | None = None,
        recorder: GetRecorder = lambda: None,
    ) -> None:
        self.workspace = workspace
        self.environment = environment
        self._home = home
        self._session_id = session_id
        self._backends = registry.candidates(backend, image)
        self._image = image
        self._secrets, self._unwritable = secrets, unwritable
        self.preamble = ""  # Shell code that runs before each command, such as `export` lines.
        self.preamble_modes = {"read-only", "workspace-write"}  # The sandbox modes that it runs in.
        self._hidden_paths = hidden_paths
        self._on_connection = on_connection
        self._recorder = recorder
        self._env_files = dict.fromkeys(str(f / ".env") for f in (workspace, original) if f)
        self._state_dir = SandboxStateDir(home, session_id)
        self._project = original or workspace
        # A cache could carry the answers from one isolated copy to the next.
        self._keep_caches = keep_caches and not hidden_paths.covered
        self._network = Network(on_connection, environment)
        self._instances: SandboxInstances | None = None
        self._nested: list[Path] = []
        self._made_ns = time.time_ns() - CLOCK_TICK_NS
        self._git_backup: GitBackup | None = None
        self._repairs: list[str] = []  # Notes on repairs to git, for the next job that exits.
        self._need_git: set[str] = set()  # Commands whose scripts turned out to make git calls.
        self._functions: dict[bool, ShellFunctions] = {}  # By whether they were read unconfined.
        self._turn = anyio.Lock(fast_acquire=True)

    def hidden_paths(self, access: Access = DEFAULT_ACCESS, named: str = "") -> tuple[Path, ...]:
        """Return the real hidden paths, whether or not they exist. The workspace may be in one.

        `named` is a path that the caller is about to read.
        """
        self._paths.refresh(access.hidden, shlex.quote(named))
        return self._paths.hidden(access)

    def hidden_below(self, folder: Path, access: Access) -> tuple[Path, ...]:
        """Return the paths, besides `hidden_paths`, that a search of a folder must leave out."""
        return self._paths.searched_by(access.hidden, "rg", folder)

    def is_hidden(self, path: Path | str, access: Access = DEFAULT_ACCESS) -> bool:
        """Return whether a path is hidden.

        Links are followed, and a relative path starts at the workspace.
        """
        return self._paths.is_hidden(Path(path), access)

    def exists(self, name: str) -> bool:
        """Return whether a path exists. It may be absolute, or start at `~` or the workspace."""
        return os.path.exists(self._paths.spelled(name))

    def writable_paths(self, access: Access = DEFAULT_ACCESS) -> tuple[Path, ...]:
        return self._paths.writable(access)

    async def prepare(
        self,
        command: str,
        access: Access = DEFAULT_ACCESS,
        *,
        workdir: Path = Path(),
        tag: str = "",
        bare: bool = False,
    ) -> Prepared:
        """Settle a command's confinement.

        `bare` is for a read-only script of refold's own. It is confined like any command, but gets
        no recorder, package caches or hints, so its sandbox starts sooner.
        """
        assert access.sandbox == "read-only" or not bare
        async with self._turn:
            instances, workspace = self._open(), self._paths.workspace
            calls = command if bare else self._git_calls_of(command, workspace / workdir)
            present = find_repositories(workspace, self._nested)
            unconfined = access.sandbox == "danger-full-access"
            writable = () if unconfined else self._paths.writable(access)
            plain = (
                access.sandbox != "read-only"
                and any(each.trusted_common_dir(workspace) for each in present)
                and (command in self._need_git or is_plain_git_write(calls))
            )
            configures = plain and may_configure_git(calls)
            reasons: dict[str, Unusable] = {}
            for backend in (registry.UNCONFINED,) if unconfined else self._backends:
                git = git_access(
                    backend, workspace, writable, present, plain=plain, configures=configures
                )
                try:
                    _, instance = await self._enclose(access, git, bare)
                except Unusable as reason:
                    reasons[backend] = reason
                    continue
                if not unconfined:
                    # The session stays with the first backend that works.
                    self._backends = (backend,)
                recorded = bool(instance.launch.recorder) and self._network.brokered
                prepared = Prepared(
                    self, command, access, git, tag, recorded=recorded, is_bare=bare
                )
                if plain:
                    refs = await instances.ask(instance, list_refs(workspace, present), workspace)
                    prepared.git_refs = parse_refs(refs)
                return prepared
        raise registry.refusal(reasons) from next(iter(reasons.values()))

    async def start(
        self,
        prepared: Prepared,
        workdir: Path,
        on_output: Callable[[bytes], None],
        stdin: bool,
        tty: bool,
        recorded: RecordedCommand | None,
    ) -> Process:
        async with self._turn:
            instances = self._open()
            self._paths.refresh(prepared.access.hidden, prepared.command, workdir)
            searched = self._paths.searched_by(prepared.access.hidden, prepared.command, workdir)
            try:
                # What it protects may have changed on disk since the command was prepared.
                policy, instance = await self._enclose(
                    prepared.access, prepared.git, prepared.is_bare, searched
                )
            except Unusable as reason:
                raise registry.refusal({prepared.git.backend: reason}) from reason
            workdir = Path(os.path.realpath(policy.workspace / workdir))
            adviser = Adviser(
                prepared.command,
                workdir,
                prepared.confinement,
                prepared.git,
                policy,
                repairs=self._repairs,
                denied=lambda: list(recorded.denied) if recorded else [],
                allow_git=partial(self._need_git.add, prepared.command),
                brokered=self._network.brokered,
            )

            def relay(chunk: bytes) -> None:
                adviser.feed(chunk)
                on_output(chunk)

            job = Process(instance.connection, relay)
            if not prepared.is_bare:
                job.explain, job.notes_so_far = partial(adviser.explain, job), adviser.so_far
            variables, script = await self._adapt(prepared, policy, instance)
            if policy.proxy_port:
                proxy, revoke = self._network.admit(
                    instance.launch,
                    prepared.access.allow_hosts,
                    prepared.tag,
                    adviser.refused,
                    adviser.failures,
                )
                variables |= proxy
                job.on_change.append(lambda: None if job.alive else revoke())
            command = CommandSpec(
                arguments=shell_arguments(script, self.environment),
                workdir=workdir,
                environment=instance.environment | encoded(variables),
                stdin=stdin,
                tty=tty,
                owner=recorded.owner if recorded else 0,
            )
            if recorded and policy.recorder and prepared.confinement.recorded:
                recorded.is_read_only = prepared.access.sandbox == "read-only"
                if instance.launch.ruleset:
                    folders = (policy.temp, *policy.writable, *policy.caches)
                    recorded.writable = tuple(f"{folder}/".replace("//", "/") for folder in folders)
                running = policy.recorder.commands
                running[command.owner] = recorded
                job.on_change.append(lambda: job.alive or running.pop(command.owner, None))
            self._guard_git(job, prepared.git)
            await instances.start(instance, command, job)
        return job

    async def records_writes(self, access: Access) -> bool:
        """Say whether the writes of a command with this access would be recorded."""
        return (await self.prepare("true", access)).confinement.recorded

    async def check(self, access: Access = DEFAULT_ACCESS) -> tuple[str, ...]:
        """Raise if commands would be refused. Return notes on what they lack on this machine."""
        backend = (await self.prepare("true", access)).confinement.backend
        lost = {"bubblewrap": "named Unix sockets", "landlock": "loopback or named Unix sockets"}
        if backend in lost and not self._network.brokered:
            return (f"Commands have no {lost[backend]}, as {NO_BROKER}",)
        return ()

    async def check_secrets(self, access: Access) -> None:
        """Raise if the workspace has something to hide or protect, and no backend can do that."""
        if access.sandbox == "danger-full-access":
            return
        paths = self._paths
        named = paths.named(access.hidden) | paths.named(self._unwritable)
        has_paths = any(p.is_relative_to(paths.workspace) and os.path.exists(p) for p in named)
        if has_paths or dotenv_filter.has_keys(paths.workspace / ".env", self._secrets):
            await self.check(access)

    async def aclose(self, *, cut_off: bool = False) -> None:
        """End every job. A later command starts the sandbox again.

        `cut_off` means that a call's result could not be logged, so its recovery will need the end
        time.
        """
        instances, self._instances = self._instances, None
        if instances:
            await instances.aclose()
            remove_unused_caches(self._paths.home)
        self._network.close()
        if self._git_backup:
            self._git_backup.close()
        self._state_dir.tidy(keep_end_time=cut_off)
        self._network = Network(self._on_connection, self.environment)
        self._git_backup = None

    @cached_property
    def _paths(self) -> Paths:
        return Paths(self.workspace, self._home, self.environment)

    def _git_calls_of(self, command: str, workdir: Path) -> str:
        """Return the text that has a command's git calls, and note the repositories in it."""
        workspace = self._paths.workspace
        scripts = git_targets.scripts_with_git(command, workdir, workspace)
        whole = f"{command}\n{scripts}" if scripts else command
        if "git" in whole:
            self._nested += git_targets.older_repositories(
                whole, workdir, workspace, set(self._nested), self._made_ns
            )
        return command if scripts and is_plain_git_write(command) else whole

    async def _adapt(
        self, prepared: Prepared, policy: Policy, instance: SandboxInstance
    ) -> tuple[dict[str, str], str]:
        """Return the variables that one command needs besides the usual ones, and its script."""
        instances, command, backend = self._open(), prepared.command, prepared.git.backend
        unconfined, script = backend == registry.UNCONFINED, self._script(prepared)
        variables: dict[str, str] = {}
        if not policy.is_bare:
            instances.caches.before_command(confined=not unconfined)
            if not unconfined:
                variables = instances.caches.variables(instance.moved_caches, policy, command)
        if instance.keepalive:  # A container lacks the user's start-up files and refold's Python.
            return variables, script
        variables |= git_variables(
            command, prepared.git, policy, instance.launch, instance.variables, self._state_dir
        )
        if wrappers := variables.get("PATH", "").partition(os.pathsep)[0]:
            script = f'git() {{ {shlex.quote(wrappers)}/git "$@"; }}; {script}'  # If PATH changes.
        # What was read inside the sandbox must not run outside it.
        if unconfined not in self._functions:
            self._functions[unconfined] = ShellFunctions(self.environment, self._secrets)
        run = partial(instances.ask, instance, workdir=Path("/"))
        return variables, await self._functions[unconfined].definitions(command, run) + script

    def _script(self, prepared: Prepared) -> str:
        # A sandboxed hook wrote the preamble, so it must not run outside the sandbox.
        if not self.preamble or prepared.access.sandbox not in self.preamble_modes:
            return prepared.script
        return f"eval {shlex.quote(self.preamble)}; {prepared.script}"

    def _open(self) -> SandboxInstances:
        if not self._instances:
            workspace, home = self._paths.workspace, self._paths.home
            self._state_dir = SandboxStateDir(home, self._session_id)
            if self._state_dir.repair_file.exists():
                recover(workspace, home, self._session_id)
            caches = caches_of(home, self._project) if self._keep_caches else self._state_dir.caches
            self._instances = SandboxInstances(
                self._state_dir, self.environment, self._network, caches
            )
            self._nested = nested_worktrees(workspace)
        return self._instances

    async def _enclose(
        self, access: Access, git: GitAccess, is_bare: bool, also_hidden: tuple[Path, ...] = ()
    ) -> tuple[Policy, SandboxInstance]:
        policy = self._policy(access, git, is_bare)
        if also_hidden:
            policy = replace(policy, hidden=(*policy.hidden, *also_hidden))
        # `writable` is part of the role because a hook may write its log.
        role = access.sandbox, git.plain, git.configures, access.writable, bool(also_hidden)
        instance = await self._open().get(git.backend, policy, role)
        if policy.proxy_port and git.backend == "landlock" and not self._network.brokered:
            raise Unusable(f"cannot keep commands to the allowed hosts, as {NO_BROKER}")
        return policy, instance

    def _policy(self, access: Access, git: GitAccess, is_bare: bool) -> Policy:
        workspace, temp = self._paths.workspace, self._state_dir.temp
        if not workspace.is_dir():
            raise SandboxUnavailable(f"commands are refused: {workspace} no longer exists")
        if git.backend == registry.UNCONFINED:
            return Policy(workspace=workspace, temp=temp, network=True)
        hidden = self._paths.hidden(access)
        if workspace in hidden:
            raise SandboxUnavailable(
                f"commands are refused: {workspace} is hidden from them. Use another folder"
            )
        env_files = (
            path
            for name in self._env_files
            for path in self._paths.targets(name)
            if path.parent == workspace or not self._paths.is_hidden(path, access)
        )
        for host in access.allow_hosts:
            parse_host(host)  # A bad one is refused now, and not at the first connection.
        self._paths.refresh(self._unwritable)
        writable = self._paths.writable(access)
        unwritable = {  # Each named path inside a writable folder, and each such folder inside one.
            max(path, folder)
            for path in filter(os.path.exists, self._paths.named(self._unwritable, outside=False))
            for folder in writable
            if path.is_relative_to(folder) or folder.is_relative_to(path)
        }
        proxied = bool(access.allow_hosts) and not access.network
        return Policy(
            workspace=workspace,
            temp=temp,
            writable=(*writable, *git.writable),
            read_only=(*git.read_only, *sorted(unwritable)),
            unwritable=tuple(sorted(unwritable)),
            hidden=(*hidden, *self._hidden_paths.covered),
            shown=tuple(
                path
                for path in self._hidden_paths.shown
                if os.path.exists(path) and not self._paths.is_hidden(path, access)
            ),
            file_overrides=tuple(
                dotenv_filter.file_overrides(env_files, self._secrets, self._state_dir.folder)
            ),
            network=access.network,
            proxy_port=self._network.proxy_port() if proxied else None,
            image=self._image,
            recorder=None if is_bare else self._recorder(),
            is_bare=is_bare,
        )

    def _guard_git(self, job: Process, git: GitAccess) -> None:
        if git.kept:
            from refold.sandbox.exec.git_backup import GitBackup

            if not self._git_backup:
                self._git_backup = GitBackup(self._paths.workspace, self._state_dir, self._repairs)
            self._git_backup.guard(job, git)
        elif self._git_backup and git.backend == registry.UNCONFINED:
            self._git_backup.trust(job)
