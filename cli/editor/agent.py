"""The protocol's methods and refold's own. The `acp` package validates and routes the requests."""

import asyncio
import os
import re
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from acp import PROTOCOL_VERSION, RequestError, schema
from acp.connection import Connection
from msgspec import Struct

from refold.cli.arguments import home
from refold.cli.editor import authentication, menus
from refold.cli.editor.editor_session import EditorSession
from refold.cli.editor.history_methods import HISTORY_METHODS
from refold.cli.editor.prompts import Block
from refold.cli.editor.wire import Json, Wire, as_json
from refold.cli.options import choices
from refold.cli.output import one_line
from refold.events import VERSION
from refold.events.errors import UsageError
from refold.events.files import shown_path
from refold.events.store.home import SessionSummary
from refold.runtime import McpServer, ModelChoice, Session, search_sessions
from refold.runtime.concurrency import run_in_thread

P = TypeVar("P")

_NOT_FOUND = -32002


class ForkParams(Struct, rename="camel", forbid_unknown_fields=True):
    session_id: str
    at: str | None = None
    into: str | None = None


class NewSessionOptions(Struct, frozen=True, forbid_unknown_fields=True):
    worktree: bool | None = None


class NewSessionMeta(Struct):
    refold: NewSessionOptions = NewSessionOptions()


class SearchParams(Struct, forbid_unknown_fields=True):
    text: str
    cwd: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Agent:
    def __init__(self, wire: Wire, connection: Connection, options: dict[str, Any]) -> None:
        self._wire, self._connection, self._options = wire, connection, options
        self._sessions: dict[str, EditorSession] = {}
        self._shows_notices = self._is_closing = False

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None, **_: Any
    ) -> schema.InitializeResponse:
        for_sessions = client_capabilities and client_capabilities.session
        self._shows_notices = bool(for_sessions and for_sessions.notices)
        capabilities = {
            "loadSession": True,
            "promptCapabilities": {"image": True, "embeddedContext": True},
            "mcpCapabilities": {"http": True},
            "sessionCapabilities": {"list": {}, "resume": {}, "close": {}},
            "_meta": {
                "refold": {
                    "methods": [
                        *(f"_{name}" for name in HISTORY_METHODS),
                        "_refold/fork",
                        "_refold/search",
                    ]
                }
            },
        }
        return schema.InitializeResponse(
            protocol_version=PROTOCOL_VERSION,
            agent_capabilities=schema.AgentCapabilities.model_validate(capabilities),
            agent_info=schema.Implementation(name="refold", version=VERSION),
            auth_methods=authentication.methods(client_capabilities),
        )

    async def authenticate(self, method_id: str, **_: Any) -> Json:
        await run_in_thread(partial(authentication.check, method_id, self._options["model"]))
        return {}

    async def new_session(self, cwd: str, mcp_servers: list[Any] | None, **meta: Any) -> Json:
        # The `acp` package passes the entries of `_meta` as keywords.
        asked = _checked(meta, NewSessionMeta).refold.worktree
        worktree = self._options["worktree"] if asked is None else asked
        opened = await self._open(cwd, None, mcp_servers, worktree=worktree)
        opened.greet()
        return {"sessionId": opened.session.id, **menus.modes_and_options(opened.session)}

    async def load_session(self, session_id: str, **params: Any) -> Json:
        offered = await self.resume_session(session_id, **params)
        self._find(session_id).feed.replay()
        return offered

    async def resume_session(
        self, session_id: str, cwd: str, mcp_servers: list[Any] | None, **_: Any
    ) -> Json:
        opened = self._sessions.get(session_id) or await self._open(cwd, session_id, mcp_servers)
        opened.greet()
        return menus.modes_and_options(opened.session)

    async def list_sessions(self, cwd: str | None, **_: Any) -> schema.ListSessionsResponse:
        found = home().summaries(None if cwd is None else _absolute(cwd))
        sessions = [_info(summary) for summary in found if summary.workspace and summary.title]
        return schema.ListSessionsResponse(sessions=sessions)

    async def close_session(self, session_id: str, **_: Any) -> None:
        await self._find(session_id).close()
        self._sessions.pop(session_id, None)

    async def prompt(self, session_id: str, prompt: list[Block], **_: Any) -> Json:
        limits = {name: self._options[name] for name in ("max_steps", "max_cost")}
        return {"stopReason": await self._find(session_id).prompt(prompt, limits)}

    async def cancel(self, session_id: str, **_: Any) -> None:
        self._find(session_id).cancel()

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        menus.choose(self._find(session_id).session, "mode", mode_id)

    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        session = self._find(session_id).session
        menus.choose(session, config_id, str(value))
        return schema.SetSessionConfigOptionResponse(config_options=[*menus.options(session)])

    async def ext_method(self, method: str, params: Json) -> Json:
        if known := HISTORY_METHODS.get(method):
            asked = _checked(params, known.params)
            opened = self._find(asked.session_id)
            run = partial(known.run, opened.session, asked)
            return await (opened.work(run) if known.writes else run())
        if method == "refold/fork":
            return await run_in_thread(partial(self._fork, _checked(params, ForkParams)))
        if method == "refold/search":
            return await run_in_thread(partial(_search, _checked(params, SearchParams)))
        raise RequestError.method_not_found(f"_{method}")

    async def close(self) -> None:
        self._is_closing = True
        await asyncio.gather(*(opened.close() for opened in self._sessions.values()))

    def _fork(self, asked: ForkParams) -> Json:
        into = None if asked.into is None else _absolute(asked.into)
        made = self._find(asked.session_id).session.fork(asked.at, into=into)
        place = {"cwd": str(made.workspace), "leftOut": msgspec.to_builtins(made.left_out)}
        return {"sessionId": made.session, "at": made.at, **place}

    async def _open(
        self, cwd: str, resume: str | None, servers: list[Any] | None, *, worktree: bool = False
    ) -> EditorSession:
        # Accept only a full id, because the client keeps using the id that it sent.
        is_id = re.fullmatch(r"[\w-]{1,64}", resume or "")
        if resume is not None and not (is_id and home().log_path(resume).is_file()):
            raise RequestError(_NOT_FOUND, f"there is no session {resume[:60]!r}")
        folder = _absolute(cwd)
        (model, access) = choices(self._options)
        given = {server.name: _mcp_server(server) for server in servers or ()}
        opener = partial(
            Session,
            folder,
            resume=resume,
            worktree=worktree,
            choice=ModelChoice() if resume else model,
            access=access,
            trust=self._options["trust"],
            mcp_servers={name: server for name, server in given.items() if server},
        )
        opened = EditorSession(self._wire, self._connection, shows_notices=self._shows_notices)
        await opened.open(opener, is_new=resume is None)
        if self._is_closing or folder not in (
            opened.session.workspace,
            opened.session.project.root,
        ):
            await opened.close()
            if self._is_closing:
                raise RequestError.request_cancelled()
            raise UsageError(f"that session works in {opened.session.workspace}. Open it there")
        self._sessions[opened.session.id] = opened
        if resume is None:
            self._wire.hold(opened.session.id)
        if opened.session.workspace != folder:
            opened.feed.notice(
                f"This session works in {opened.session.workspace}. /merge brings its work back"
            )
        for name in (name for name, server in given.items() if not server):
            opened.feed.notice(f"The MCP server {name!r} is skipped. Use stdio or http, not sse")
        return opened

    def _find(self, session_id: str) -> EditorSession:
        if session_id not in self._sessions:
            raise RequestError(_NOT_FOUND, f"session {session_id[:60]!r} is not open. Load it")
        return self._sessions[session_id]


def _search(asked: SearchParams) -> Json:
    folder = None if asked.cwd is None else _absolute(asked.cwd)
    found = search_sessions(asked.text, folder, limit=asked.limit)
    return {
        "sessions": [as_json(_info(s)) | {"match": msgspec.to_builtins(s.match)} for s in found]
    }


def _info(summary: SessionSummary) -> schema.SessionInfo:
    return schema.SessionInfo(
        session_id=summary.session,
        cwd=shown_path(summary.worktree_of or summary.workspace or ""),
        title=one_line(summary.title),
        updated_at=datetime.fromtimestamp(summary.updated, UTC).isoformat(),
    )


def _mcp_server(given: object) -> McpServer | None:
    match given:
        case schema.McpServerStdio():
            variables = {variable.name: variable.value for variable in given.env}
            return McpServer(command=given.command, args=tuple(given.args), env=variables)
        case schema.HttpMcpServer():
            return McpServer(url=given.url, headers={h.name: h.value for h in given.headers})
    return None


def _absolute(path: str) -> Path:
    if "\0" in path or not os.path.isabs(path):
        raise UsageError(f"{path[:200]!r} is not an absolute path")
    return Path(os.path.realpath(path))


def _checked(params: Json, kind: type[P]) -> P:
    try:
        return msgspec.convert({k: v for k, v in params.items() if k != "_meta"}, kind)
    except msgspec.ValidationError as error:
        raise UsageError(one_line(str(error), 300)) from None
