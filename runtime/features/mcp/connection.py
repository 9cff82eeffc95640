"""A connection to one MCP server, from its start to its end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.client import MCPMessage, SendNext
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from refold.events import VERSION
from refold.events.errors import RefoldError
from refold.events.values import ToolSpec
from refold.runtime.config.settings import McpServer
from refold.runtime.features.mcp import content, specs, transports
from refold.runtime.features.mcp.oauth import ServerLogin
from refold.runtime.features.mcp.schemas import portable_schema
from refold.runtime.features.mcp.status import Log, McpPrompt, ServerCapabilities
from refold.runtime.tools.external import Piece, Returned

_MAX_PAGES = 100
_STDERR_WAIT_S = 1  # How long to wait for the stderr of a server that is exiting.
_LIST_CHANGED = (
    types.ToolListChangedNotification,
    types.PromptListChangedNotification,
    types.ResourceListChangedNotification,
)
_RESOURCES = "read_resource"

# Otherwise Python prints the package's warnings, with tracebacks, on the user's terminal.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class McpConnection:
    """Runs in its own task, because different tasks may open and close a session."""

    def __init__(
        self,
        server: McpServer,
        prefix: str,
        workspace: Path,
        environment: Mapping[str, str],
        log: Log,
        login: ServerLogin | None = None,
    ) -> None:
        self._server, self._prefix, self._log = server, prefix, log
        self._workspace, self._environment = workspace, environment
        self._login = login
        self.needs_login = False
        self.offer: ServerCapabilities | None = None  # Set when the server is ready.
        self.failure = ""
        self.startup_done = anyio.Event()  # Set when the server is ready or has failed.
        self._life = anyio.CancelScope()
        self._is_stale = False
        self._unfit: dict[str, str] = {}
        self._task = asyncio.create_task(self._live())

    async def aclose(self) -> None:
        self._end("it was stopped")
        await asyncio.wait([self._task])

    async def refresh(self) -> None:
        """List the tools and prompts again if they have changed. On failure, keep the old lists."""
        if self._is_stale and not self.failure:
            with suppress(RefoldError):
                async with self._asking(self._server.startup_timeout_sec):
                    await self._list()

    async def call(self, offered: str, arguments: dict[str, Any]) -> Returned:
        if not self.offer or offered not in self.offer.tools:
            raise RefoldError("it no longer has this tool")
        async with self._asking(self._server.tool_timeout_sec):
            if (name := self._own_names[offered]) is None:
                return Returned(await self._resource(str(arguments.get("uri") or "")))
            result = await self._client.call_tool(name, arguments)
            return Returned(list(content.of_result(result)), failed=result.is_error)

    async def prompt(self, name: str, arguments: dict[str, str]) -> str:
        async with self._asking(self._server.tool_timeout_sec):
            return content.of_prompt(await self._client.get_prompt(name, arguments))

    async def _live(self) -> None:
        limit_s = self._server.startup_timeout_sec
        late = f"it did not start in {limit_s:g} s, its startup_timeout_sec"
        alarm = asyncio.get_running_loop().call_later(limit_s, self._end, late)
        try:
            with self._life:
                # Try the handshake first, because older servers exit or hang at any other first
                # message.
                try:
                    await self._serve("legacy", alarm.cancel)
                except Exception as error:
                    if type(_cause(error)) is not MCPError or self.offer:
                        raise
                    await self._serve("auto", alarm.cancel)
        except Exception as error:
            self.needs_login = isinstance(_cause(error), AuthorizationRequiredError)
            self._end(_in_words(_cause(error)))
        finally:
            alarm.cancel()
            self._end("it was stopped")

    async def _serve(self, mode: str, on_ready: Callable[[], None]) -> None:
        server, log = self._server, self._log.add
        transport = (
            transports.http(server, self._environment, log, self._login, self._log.secrets)
            if server.url
            else transports.process(server, self._workspace, self._environment, log, self._on_exit)
        )
        self._client = Client(
            transport,
            mode=mode,
            client_info=types.Implementation(name="refold", version=VERSION),
            message_handler=self._on_message,
            middleware=[self._sift],
            cache=None,
            validate_tool_results=False,  # The call has run, so show the model any result.
        )
        async with self._client:
            await self._list()
            on_ready()
            self.startup_done.set()
            await anyio.sleep_forever()

    def _on_exit(self) -> None:
        if self.offer:  # During start-up the handshake fails too, with a better error.
            self._end("it has exited")

    def _end(self, why: str) -> None:
        self.failure = self.failure or why
        self.startup_done.set()
        self._life.cancel()

    @asynccontextmanager
    async def _asking(self, limit_s: float) -> AsyncIterator[None]:
        """Limit one request, so that only it fails. The server is told about a cancellation."""
        try:
            with anyio.fail_after(limit_s):
                yield
        except TimeoutError:
            raise RefoldError(
                f"it gave no answer in {limit_s:g} s, its tool_timeout_sec. "
                "The call may still take effect"
            ) from None
        except (ConnectionClosedError, SessionNotFoundError) as error:
            with anyio.move_on_after(_STDERR_WAIT_S):
                await asyncio.wait([self._task])
            self._end(_in_words(error))
            raise RefoldError(f"{self.failure}. The call may have taken effect") from None
        except AuthorizationRequiredError as error:
            self.needs_login = True
            self._end(_in_words(error))
            raise RefoldError(self.failure) from None
        except (MCPError, OAuthError, ValueError, RuntimeError) as error:
            raise RefoldError(_in_words(error)) from None

    async def _on_message(self, message: object) -> None:
        if isinstance(message, _LIST_CHANGED):
            self._is_stale = True
        elif isinstance(message, types.LoggingMessageNotification):
            self._log.add(f"{message.params.level}: {message.params.data}\n".encode())
        elif isinstance(message, ValidationError):
            printed = str(message.errors()[0]["input"])[:200]
            self._log.add(f"refold: this on its stdout is not MCP: {printed}\n".encode())

    async def _sift(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        """Filter out invalid tools, because the package would refuse the whole list for one."""
        result = await send(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            fit = await anyio.to_thread.run_sync(lambda: list(map(self._fit, result["tools"])))
            result["tools"] = list(filter(None, fit))
        return result

    def _fit(self, tool: Any) -> dict[str, Any] | None:
        name = tool.get("name") if isinstance(tool, dict) else None
        if not (name and isinstance(name, str)):
            self._unfit[""] = "it has no name"
        elif self._is_wanted(name):
            try:
                schema = portable_schema(tool.get("inputSchema"))
                description = specs.capped(str(tool.get("description") or name))
                return {"name": name, "description": description, "inputSchema": schema}
            except ValueError as error:
                self._unfit[name] = str(error)
        return None

    def _is_wanted(self, name: str) -> bool:
        only = self._server.enabled_tools
        return name not in self._server.disabled_tools and (only is None or name in only)

    async def _list(self) -> None:
        client, has = self._client, self._client.server_capabilities
        self._is_stale, self._unfit = False, {}
        tools = {t.name: t for t in await _pages(client.list_tools, "tools")} if has.tools else {}
        prompts = await _optional(client.list_prompts, "prompts") if has.prompts else []
        names = specs.offered_names(self._prefix, tools)
        own_names: dict[str, str | None] = {offered: name for name, offered in names.items()}
        offered = {
            whole: ToolSpec(
                name=whole, description=tools[name].description, parameters=tools[name].input_schema
            )
            for name, whole in names.items()
        }
        reader = self._prefix + _RESOURCES
        is_free = has.resources and self._is_wanted(_RESOURCES) and reader not in offered
        if is_free and await self._resource_lines():
            offered[reader], own_names[reader] = _resource_reader(reader), None
        self._own_names = own_names
        self.offer = ServerCapabilities(
            tools=offered,
            prompts=tuple(map(_prompt, prompts)),
            instructions=specs.capped(client.instructions or "").strip(),
            notes=tuple(
                f"the tool {n[:80]!r} is left out: {why}" for n, why in self._unfit.items()
            ),
        )

    async def _resource(self, uri: str) -> list[Piece]:
        if not uri:
            return [*await self._resource_lines()]
        return list(map(content.of_resource, (await self._client.read_resource(uri)).contents))

    async def _resource_lines(self) -> list[str]:
        fixed = await _optional(self._client.list_resources, "resources")
        forms = await _optional(self._client.list_resource_templates, "resource_templates")
        return [
            *(content.line_for(each.uri, each.name, each.description) for each in fixed),
            *(content.line_for(each.uri_template, each.name, each.description) for each in forms),
        ]


async def _pages(listing: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    found, cursor = [], None
    for _ in range(_MAX_PAGES):
        page = await listing(cursor=cursor)
        found += getattr(page, field)
        if page.next_cursor in (None, "", cursor):
            break
        cursor = page.next_cursor
    return found


async def _optional(listing: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    """Fetch a list that may be unavailable. Many servers announce lists and then refuse them."""
    try:
        return await _pages(listing, field)
    except (ConnectionClosedError, SessionNotFoundError):
        raise
    except (MCPError, ValidationError):
        return []


def _resource_reader(name: str) -> ToolSpec:
    return ToolSpec(
        name=name,
        description="Read one of this server's resources. Without uri, list them.",
        parameters={"type": "object", "properties": {"uri": {"type": "string"}}},
    )


def _prompt(prompt: types.Prompt) -> McpPrompt:
    arguments = {each.name: bool(each.required) for each in prompt.arguments or ()}
    return McpPrompt(prompt.name, specs.capped(prompt.description or ""), arguments)


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _in_words(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"its answer is not valid MCP: {'.'.join(map(str, first['loc']))}: {first['msg']}"
    if isinstance(error, AuthorizationRequiredError):
        return (
            "it needs more access" if error.reason == "insufficient_scope" else "it needs a login"
        )
    if isinstance(error, ConnectionClosedError):
        return "the connection was closed"
    return str(error)[:2000] or type(error).__name__
