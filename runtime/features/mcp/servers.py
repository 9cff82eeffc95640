"""Start and stop a session's MCP servers, and collect their tools."""

import asyncio
import importlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import msgspec

from refold.events.errors import Command, RefoldError, UsageError
from refold.events.files import some_paths
from refold.events.values import ToolSpec
from refold.runtime.concurrency import OnWait
from refold.runtime.config.settings import McpServer
from refold.runtime.features.mcp.config import Configuration, ServerEntry, label
from refold.runtime.features.mcp.status import Log, ServerCapabilities, State, Status
from refold.runtime.project.project import Project
from refold.runtime.tools.external import Returned, external_tool
from refold.runtime.tools.tool import Tool

if TYPE_CHECKING:
    from refold.runtime.features.mcp.connection import McpConnection
    from refold.runtime.features.mcp.oauth import ServerLogin

_LOOPBACK = r"http://(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?(?:/|$)"
MAX_TOOLS = 110  # Providers accept 128 tools in total.
_WHY_ASK = "an MCP server runs outside the sandbox, so a rollback may not undo what it does"


class Server:
    def __init__(self, entry: ServerEntry, project: Project) -> None:
        keys, self._home = project.keys, project.home
        given = msgspec.json.encode(entry.server).decode()
        if keys.secrets.mask(given) != given:
            why = f"{entry.source}: it would be given a provider's key. Give it one of its own"
            entry = ServerEntry(entry.name, entry.source, notes=(why,))
        self.entry, self._keys = entry, keys
        self._workspace = project.workspace if project.is_worktree else project.root
        self.prefix = f"mcp__{label(entry.name)}__"
        self.log = Log(keys.secrets)
        self.connection: McpConnection | None = None

    @property
    def offer(self) -> ServerCapabilities | None:
        return self.connection.offer if self.connection else None

    @property
    def state(self) -> State:
        if not self.entry.server:
            return "disabled" if self.entry.disabled else "skipped"
        if not self.connection:
            return "not started"
        if self.connection.failure:
            return "failed"
        return "ready" if self.offer else "starting"

    @property
    def status(self) -> Status:
        entry, offer = self.entry, self.offer or ServerCapabilities({}, (), "", ())
        failure = self.connection.failure if self.connection else ""
        return Status(
            name=entry.name,
            source=entry.source,
            state=self.state,
            failure=failure and self._with_stderr(failure),
            notes=entry.notes + offer.notes,
            tools=tuple(sorted(offer.tools)),
            prompts=offer.prompts,
        )

    async def start(self) -> None:
        """Start the server, and wait until it is ready or has failed. A failure is not retried."""
        if not self.entry.server:
            return
        if not self.connection:
            # The import takes most of a second, and the terminal must stay responsive.
            await anyio.to_thread.run_sync(importlib.import_module, f"{__package__}.connection")
            from refold.runtime.features.mcp.connection import McpConnection

            self.connection = self.connection or McpConnection(
                self.entry.server,
                self.prefix,
                self._workspace,
                self._keys.command_environment,
                self.log,
                self.login() if _uses_oauth(self.entry.server) else None,
            )
        connection = self.connection
        await connection.startup_done.wait()
        await connection.refresh()

    def login(self) -> "ServerLogin":
        """Return the OAuth login of a remote server, or raise UsageError if it cannot have one."""
        from refold.runtime.features.mcp.oauth import ServerLogin

        if not (server := self.entry.server):
            why = ": ".join((self.state, *self.entry.notes))
            raise UsageError(f"the MCP server {self.entry.name} is {why}")
        if not _uses_oauth(server):
            raise UsageError(
                f"the MCP server {self.entry.name} does not use OAuth. That needs an https or "
                "loopback `url`, and no Authorization in `headers`"
            )
        return ServerLogin(server, self._home.folder, self._keys.command_environment)

    async def stop(self) -> None:
        if connection := self.connection:
            await connection.aclose()
            if self.connection is connection:
                self.connection = None

    async def restart(self) -> None:
        await self.stop()
        self.log = Log(self._keys.secrets)
        await self.start()

    async def call(self, tool: str, arguments: dict[str, Any]) -> Returned:
        try:
            return await (await self._ready()).call(tool, arguments)
        except RefoldError as error:
            raise self._named_error(error) from None

    async def prompt(self, name: str, words: Iterable[str]) -> str:
        """Fetch a prompt. `words` are NAME=VALUE, or values in the order of its arguments."""
        try:
            connection = await self._ready()
            return await connection.prompt(name, _prompt_arguments(self.status, name, words))
        except RefoldError as error:
            raise self._named_error(error) from None

    async def _ready(self) -> "McpConnection":
        """Return the connection. A server that has failed is restarted each time it is needed."""
        if self.state == "failed":
            await self.restart()
        elif self.state != "ready":
            await self.start()
        if not self.connection or self.connection.failure:
            idle = ": ".join((f"it is {self.state}", *self.entry.notes))
            why = self.connection.failure if self.connection else idle
            raise RefoldError(f"nothing was sent, since {why}")
        return self.connection

    def _named_error(self, error: RefoldError) -> RefoldError:
        text = self._with_stderr(str(error)) if self.state == "failed" else str(error)
        return type(error)(f"MCP server {self.entry.name}: {text}")

    def _with_stderr(self, text: str) -> str:
        return self._keys.secrets.mask(f"{self._with_fix(text)}\n{self.log.end}".strip())

    def _with_fix(self, text: str) -> str:
        if not (self.connection and self.connection.needs_login):
            return text
        command = Command("mcp login", shlex.quote(self.entry.name))
        return f"{text}. Run {command}, or give it a token in `headers`"


class Servers:
    """A session's servers. None runs before `start`, so a rollback alone starts none."""

    def __init__(self, by_label: Mapping[str, Server], problems: list[str]) -> None:
        self._servers, self._unread = dict(sorted(by_label.items())), problems
        self._reported: set[str] = set()

    def __iter__(self) -> Iterator[Server]:
        return iter(self._servers.values())

    def __getitem__(self, name: str) -> Server:
        if label(name) not in self._servers:
            known = some_paths([server.entry.name for server in self])
            fix = f"There are: {known}" if known else "None is configured"
            raise UsageError(f"there is no MCP server {name[:80]!r}. {fix}")
        return self._servers[label(name)]

    @property
    def problems(self) -> list[str]:
        """The problems that do not belong to a single server."""
        left_out = [name for server in self for name in server.status.tools][MAX_TOOLS:]
        too_many = (
            f"MCP tools past the first {MAX_TOOLS} are left out: {some_paths(left_out)}. "
            "`enabled_tools` chooses a server's"
        )
        return [*self._unread, too_many] if left_out else [*self._unread]

    async def start(self, on_wait: OnWait = lambda what: None) -> None:
        """Start the servers in parallel, and wait until each is ready or has failed."""
        pending = {asyncio.create_task(s.start()): s.entry.name for s in self if s.entry.server}
        try:
            while late := [task for task in pending if not task.done()]:
                _, still = await asyncio.wait(late, timeout=0.5)
                if still:
                    on_wait(f"starting MCP servers: {some_paths([pending[t] for t in still])}")
            for task in pending:
                task.result()
        finally:
            for task in pending:
                task.cancel()  # This cancels the wait, but not a server that is starting.

    async def aclose(self) -> None:
        await asyncio.gather(*(server.stop() for server in self if server.connection))

    def tools(self, logged: Iterable[ToolSpec]) -> dict[str, Tool]:
        """Return the tools in a fixed order, so that the provider's cache keeps hitting.

        For the same reason, a server that is down keeps the tools that were `logged` for it.
        """
        found: list[tuple[ToolSpec, Server]] = []
        for server in (server for server in self if server.entry.server):
            kept = {spec.name: spec for spec in logged if spec.name.startswith(server.prefix)}
            specs = server.offer.tools if server.offer else kept
            found += ((specs[name], server) for name in sorted(specs))
        return {
            spec.name: external_tool(
                spec, dict[str, Any], partial(server.call, spec.name), asks=_WHY_ASK
            )
            for spec, server in found[:MAX_TOOLS]
        }

    def instructions(self, told: bool) -> str | None:
        """Return the servers' instructions for the model, or None to keep the earlier ones."""
        if told and any(server.entry.server and not server.offer for server in self):
            return None
        return "\n\n".join(
            f"The MCP server {server.entry.name} says this of its tools:\n{offer.instructions}"
            for server in self
            if (offer := server.offer) and offer.instructions
        )

    def new_problems(self) -> list[str]:
        """Return the problems that this method has not reported yet."""
        lines = self.problems
        for status in (server.status for server in self):
            skipped = " is skipped" if status.state == "skipped" else ""
            lines += (f"MCP server {status.name}{skipped}: {note}" for note in status.notes)
            if status.failure:
                lines.append(f"MCP server {status.name} failed: {status.failure}")
        fresh = [line for line in lines if line not in self._reported]
        self._reported = set(lines)
        return fresh


def find(
    project: Project, configuration: Configuration | None = None, earlier: Iterable[Server] = ()
) -> Servers:
    """Create the servers of a configuration, by default the project's.

    Started servers in `earlier` are kept.
    """
    configuration = configuration or Configuration.of(project)
    entries = configuration.entries.items()
    servers = {key: Server(entry, project) for key, entry in entries}
    servers |= {label(server.entry.name): server for server in earlier if server.connection}
    return Servers(servers, configuration.problems)


def _uses_oauth(server: McpServer) -> bool:
    """A token of the user's own comes first, and none is sent over an open connection."""
    url = server.url
    is_safe = url.startswith("https:") or re.match(_LOOPBACK, url)
    return bool(is_safe) and not any(name.lower() == "authorization" for name in server.headers)


def _prompt_arguments(status: Status, name: str, words: Iterable[str]) -> dict[str, str]:
    prompts = {each.name: each for each in status.prompts}
    if name not in prompts:
        raise UsageError(f"it has no prompt {name[:80]!r}. It has: {', '.join(prompts) or 'none'}")
    wanted, given, loose = prompts[name].arguments, {}, []
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key in wanted:
            given[key] = value
        else:
            loose.append(word)
    free = [key for key in wanted if key not in given]
    given |= zip(free, loose, strict=False)
    if len(loose) > len(free) or any(wanted[key] and key not in given for key in wanted):
        raise UsageError(f"the prompt {name} takes {prompts[name].usage or 'no arguments'}")
    return given
