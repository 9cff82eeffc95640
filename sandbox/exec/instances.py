"""Sets up a sandbox instance once for each policy, and reuses it for later commands.

Under bubblewrap the supervisor itself is confined, so each policy has its own supervisor. Other
backends confine each command separately, so their policies share supervisors.
"""

import os
import shlex
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import anyio
from msgspec import Struct
from msgspec.structs import replace

from refold.events.store.disk import storing
from refold.sandbox.exec.backends import registry
from refold.sandbox.exec.caches.store import ProjectCaches
from refold.sandbox.exec.connection import SupervisorConnection
from refold.sandbox.exec.environment import encoded, for_commands, shell_arguments
from refold.sandbox.exec.job import Process
from refold.sandbox.exec.network.services import Network
from refold.sandbox.exec.policy import CommandSpec, LaunchSpec, Policy, Unusable, identity
from refold.sandbox.exec.state_dir import SandboxStateDir, write_end_time

OWN_SCRIPT_LIMIT_S = 30
_BARE = "bare"  # The role of every bare policy.

Overlays = tuple[tuple[Path, Path], ...]


class SandboxInstance(Struct, kw_only=True):
    cache_key: object  # The policy, and the state of the disk that it was set up for.
    launch: LaunchSpec
    connection: SupervisorConnection
    variables: dict[str, str]
    environment: dict[bytes, bytes]  # The same variables, encoded.
    moved_caches: dict[str, Path]
    keepalive: Process | None = None

    @property
    def works(self) -> bool:
        return self.connection.alive and (not self.keepalive or self.keepalive.alive)


class SandboxInstances:
    def __init__(
        self,
        state_dir: SandboxStateDir,
        environment: Mapping[str, str],
        network: Network,
        caches: Path,
    ) -> None:
        self._state_dir, self._environment, self._network = state_dir, environment, network
        self._end_time_file = state_dir.open()
        self.caches = ProjectCaches(caches, environment)
        self._current: dict[Hashable, SandboxInstance] = {}
        self._shared: dict[Hashable, SupervisorConnection] = {}
        self._connections: list[SupervisorConnection] = []
        self._jobs: dict[Process, SupervisorConnection] = {}
        self._holders: list[Process] = []
        self._proven: set[str] = set()
        self._overlays_work = True

    async def get(self, backend: str, policy: Policy, role: Hashable) -> SandboxInstance:
        """Return the instance last used in this role if it still fits, or else replace it."""
        paths = (*policy.writable, *policy.protected)
        cache_key: list[object] = [backend, policy, *map(identity, paths)]
        if backend == "landlock":
            # Landlock grants the home folder entry by entry, and saving ~/.gitconfig replaces an
            # entry.
            with suppress(KeyError, OSError):
                cache_key.append(os.stat(self._environment["HOME"]).st_mtime_ns)
        if policy.is_bare:
            role = _BARE
        elif (bare := self._current.get(_BARE)) and not bare.keepalive:
            # Its supervisor would sit idle on 11 MB. A container is too slow to start again.
            self._current.pop(_BARE).launch.close()
            self._close_unused()
        if old := self._current.get(role):
            if old.cache_key == cache_key and old.works:
                return old
            self._current.pop(role).launch.close()
        try:
            self._current[role] = await self._set_up(backend, policy, cache_key)
        finally:
            self._close_unused()
        return self._current[role]

    async def start(self, instance: SandboxInstance, command: CommandSpec, job: Process) -> None:
        confined, stopper = instance.launch.confine(command)
        if stopper:
            job.before_stop = partial(self._run, instance.connection, stopper)
        if not self._jobs:
            self._note_time(0)
        self._jobs[job] = instance.connection
        job.on_change.insert(0, partial(self._forget, job))
        events = recorder.descriptors() if (recorder := instance.launch.recorder) else {}
        await job.start(confined, ruleset=instance.launch.ruleset, **events)

    async def ask(self, instance: SandboxInstance, script: str, workdir: Path) -> str:
        """Run a short script of refold's own in the sandbox, and return what it prints."""
        arguments = shell_arguments(script, self._environment)
        command = CommandSpec(
            arguments=arguments, workdir=workdir, environment=instance.environment
        )
        confined, _ = instance.launch.confine(command)
        return await self._run(instance.connection, confined, instance.launch.ruleset)

    async def aclose(self) -> None:
        async def stop(job: Process) -> None:
            with suppress(Exception):  # There is no caller left to report an error to.
                await job.stop()

        for job in self._holders:
            job.close_stdin()
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as group:
                for job in (*self._jobs, *self._holders):
                    group.start_soon(stop, job)
        for instance in self._current.values():
            instance.launch.close()
        for connection in self._connections:
            connection.close()
        self.caches.close()
        os.close(self._end_time_file)

    async def _set_up(self, backend: str, policy: Policy, cache_key: object) -> SandboxInstance:
        confined = backend != registry.UNCONFINED
        untried = confined and not registry.BACKENDS[backend].tried
        # A link may have appeared on the way to a secret since the session began.
        policy = replace(policy, hidden=tuple(Path(os.path.realpath(p)) for p in policy.hidden))
        if untried:
            policy = replace(policy, read_only=(*policy.read_only, self._state_dir.proof))
        if confined:
            shown = (*policy.shown, self._state_dir.tools)
            policy = replace(policy, caches=(self.caches.moved,), shown=shown)
        launch, connection = await self._launch(backend, policy)
        if launch.temp == policy.temp:
            launch = replace(launch, temp=self._state_dir.short_name_of_temp())
        environment = for_commands(self._environment, policy, launch, confined=confined)
        if launch.programs:
            folders = (self._state_dir.add_tool(*program).parent for program in launch.programs)
            environment["PATH"] = os.pathsep.join(
                [*map(str, folders), *os.get_exec_path(environment)]
            )
        has_caches = confined and not policy.is_bare
        instance = SandboxInstance(
            cache_key=cache_key,
            launch=launch,
            connection=connection,
            variables=environment,
            environment=encoded(environment),
            moved_caches=self.caches.tools_to_move(policy, launch) if has_caches else {},
        )
        if launch.keepalive:
            instance.keepalive = await self._hold(instance)
        if untried and backend not in self._proven:
            await self._prove(instance, policy)
            self._proven.add(backend)
        self._network.loopback = launch.loopback or self._network.loopback
        return instance

    async def _launch(
        self, backend: str, policy: Policy
    ) -> tuple[LaunchSpec, SupervisorConnection]:
        """Launch the backend, without a shared loopback or cache overlays if those do not work."""
        may_overlay = backend == "bubblewrap" and self._overlays_work and not policy.is_bare
        wanted = self.caches.overlays(policy) if may_overlay else ()
        *hopeful, plainest = dict.fromkeys(product((self._network.loopback, None), (wanted, ())))

        async def attempt(
            loopback: str | None, layered: Overlays
        ) -> tuple[LaunchSpec, SupervisorConnection]:
            tried = replace(policy, loopback=loopback, overlays=layered)
            launch = registry.launch(backend, tried, self._environment)
            if launch.filtered:
                launch = replace(launch, recorder=policy.recorder)
            try:
                connected = await self._connect(launch)
            except BaseException:
                launch.close()
                raise
            if layered != wanted:
                self._overlays_work = False
            return connected

        for choice in hopeful:
            with suppress(Unusable):
                return await attempt(*choice)
        return await attempt(*plainest)

    async def _connect(self, launch: LaunchSpec) -> tuple[LaunchSpec, SupervisorConnection]:
        kind = launch.filtered, launch.network, launch.recorder
        shared = None if launch.wrapper else self._shared.get(kind)
        if shared and shared.alive:
            return launch, shared
        # The first launch that has its own loopback creates it, and later launches join it.
        joins = launch.has_own_loopback and bool(launch.loopback)
        makes = launch.has_own_loopback and not launch.loopback

        def enter() -> None:
            if launch.overlaid and self.caches.layers:
                self.caches.layers.enter()
            if joins:
                self._network.join()

        connection = SupervisorConnection(launch, enter if joins or launch.overlaid else None)
        opened = await connection.start(self._end_time_file, new_network=makes)
        self._connections.append(connection)
        self._network.take_sockets(opened)
        if "calls" in opened:
            from refold.sandbox.exec.listener import listen

            listen(opened["calls"], launch, self._network.broker)
        if not launch.wrapper:
            self._shared[kind] = connection
        if launch.has_own_loopback:
            launch = replace(launch, loopback=self._network.loopback)
        return launch, connection

    async def _hold(self, instance: SandboxInstance) -> Process:
        """Start the launch's keepalive process, and wait until it is ready."""
        said, spoke = bytearray(), anyio.Event()

        def on_output(chunk: bytes) -> None:
            said.extend(chunk)
            if b"ready" in said.split():
                spoke.set()

        job = Process(instance.connection, on_output)
        job.on_change.append(spoke.set)
        arguments = list(map(os.fsencode, instance.launch.keepalive))
        environment = encoded(self._environment)
        command = CommandSpec(
            arguments=arguments, workdir=Path("/"), environment=environment, stdin=True
        )
        await job.start(command)
        self._holders.append(job)
        with anyio.move_on_after(OWN_SCRIPT_LIMIT_S):
            await spoke.wait()
        if job.exit or not spoke.is_set():
            await job.stop()
            raise Unusable(f"does not start ({_first_line(said.decode(errors='replace'))})")
        return job

    async def _prove(self, instance: SandboxInstance, policy: Policy) -> None:
        """Have it run a command, with a write that it must refuse and one that it must allow."""
        target = self._state_dir.proof / "written"
        script = f"(: > {shlex.quote(str(target))}); echo ran"
        script += '; mkdir "$TMPDIR/.proof$$" && rmdir "$TMPDIR/.proof$$" && echo wrote'
        said = await self.ask(instance, script, policy.workspace)
        if target.exists():
            target.unlink()
            raise Unusable("it allowed a write that it had to refuse")
        if "ran" not in said.splitlines():
            raise Unusable(f"does not start ({_first_line(said)})")
        if "wrote" not in said.splitlines():
            raise Unusable("it refused a write that it had to allow")

    async def _run(
        self, connection: SupervisorConnection, command: CommandSpec, ruleset: int | None = None
    ) -> str:
        said = bytearray()
        job = Process(connection, said.extend)
        await job.start(command, ruleset=ruleset)
        try:
            with anyio.move_on_after(OWN_SCRIPT_LIMIT_S):
                await job.wait()
        finally:
            await job.stop()
        return said.decode(errors="replace")

    def _forget(self, job: Process) -> None:
        if not job.alive:
            del self._jobs[job]
            if not self._jobs:
                self._note_time(time.time_ns())
            self._close_unused()

    def _note_time(self, nanoseconds: int) -> None:
        """Record when the last job ended, or 0 while one runs. Recovery relies on this."""
        with storing(self._state_dir.end_time_file):
            write_end_time(self._end_time_file, nanoseconds)

    def _close_unused(self) -> None:
        """Close each replaced supervisor whose last job has ended."""
        used = {each.connection for each in self._current.values()}
        used |= {*self._jobs.values()}
        for connection in [each for each in self._connections if each not in used]:
            self._connections.remove(connection)
            connection.close()


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0] or "no reason given"
