"""Serves the client until it disconnects, and then closes every session."""

import signal
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from acp import RequestError
from acp.agent.router import build_agent_router
from acp.connection import Connection
from pydantic import ValidationError

from refold.cli.editor.agent import Agent
from refold.cli.editor.wire import Wire
from refold.cli.output import one_line, tell
from refold.cli.present.fixes import error_text
from refold.events.errors import RefoldError, UsageError
from refold.runtime.project.keys import KeyMissing

_AUTH_REQUIRED, _INVALID_PARAMS, _FAILED = -32000, -32602, -32603


async def serve(options: dict[str, Any]) -> None:
    wire = await Wire.on_stdio()

    async def handle(method: str, params: Any, is_notification: bool) -> Any:
        try:
            return await route(method, params, is_notification)
        except (RefoldError, OSError, ValidationError, RequestError) as error:
            if not is_notification:
                raise _for_the_client(error) from None
            tell(f"refold: {one_line(method)}: {_for_the_client(error)}")

    connection = Connection(handle, wire, listening=False)
    agent: Any = Agent(wire, connection, options)  # It has only the methods that it advertises.
    route = build_agent_router(agent)
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        await _until_any(connection.main_loop, wire.until_unread, lambda: anext(signals))
        await agent.close()
        await connection.close()


async def _until_any(*endings: Callable[[], Awaitable[object]]) -> None:
    async def wait_for(ending: Callable[[], Awaitable[object]]) -> None:
        await ending()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for ending in endings:
            tasks.start_soon(wait_for, ending)


def _for_the_client(error: Exception) -> RequestError:
    """Convert an error. Editors show only the message, so it must contain the cause."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "params"
        return RequestError(_INVALID_PARAMS, one_line(f"{place}: {first['msg']}", 300))
    if isinstance(error, KeyMissing):
        return RequestError(_AUTH_REQUIRED, error_text(error, "editor"))
    return RequestError(
        _INVALID_PARAMS if isinstance(error, UsageError) else _FAILED, error_text(error, "editor")
    )
