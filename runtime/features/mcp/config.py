"""Read the configured MCP servers. An error only affects the file or the server that has it."""

import codecs
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.lazy_regex import lazy_regex
from refold.events.store.disk import read_at_most
from refold.runtime.config.config_files import SettingsFile, read_file
from refold.runtime.config.settings import McpServer, Settings, table_of
from refold.runtime.project.project import Project
from refold.runtime.project.trust import Trust

MAX_NAME_CHARS = 40  # A tool's full name is limited to 64 characters.
_MAX_CLAUDE_MB = 64  # Claude Code keeps its history in the same file.
_PROJECT_FILES = (".codex/config.toml", ".dscode/mcp.json", ".mcp.json", ".refold/config.toml")
_CLAUDE_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_TYPES = ("", "stdio", "http", "streamable-http", "streamable_http", "streamablehttp")
_NO_PROJECT = f"--prefix={os.sep}"  # It stops npx from looking in the workspace.
_VARIABLE = lazy_regex(r"\$\{(\w+)(?::-([^{}]*))?\}")

# These launchers choose the program, or code to load first, from files in the current folder.
_PROJECT_LAUNCHERS = {
    *("uv", "poetry", "pipenv", "pdm", "hatch", "rye", "pixi", "npm", "pnpm", "pnpx", "yarn"),
    *("bun", "bunx", "deno", "go", "cargo", "make", "just", "bundle", "dotnet", "mvn", "gradle"),
    *("mise", "direnv", "nix", "env", "sh", "bash", "zsh"),
}

T = TypeVar("T")
Seconds = Annotated[float, Meta(gt=0, lt=10**6)]
Scalar = str | int | float | bool


class ServerEntry(Struct, frozen=True):
    """A configured server. If `server` is None it is skipped, and a note says why."""

    name: str
    source: str
    server: McpServer | None = None
    notes: tuple[str, ...] = ()
    disabled: bool = False

    @property
    def own_args(self) -> list[str]:
        """The server's arguments as they were configured."""
        return [word for word in self.server.args if word != _NO_PROJECT] if self.server else []


class _OAuth(Struct, frozen=True, rename="camel"):
    client_id: str = ""
    callback_port: Annotated[int, Meta(ge=0, lt=2**16)] = 0
    scopes: str | tuple[str, ...] = ()


class _Written(Struct, kw_only=True):
    """All keys that refold, Claude Code, Codex or DSCode define for a server."""

    type: str = ""
    command: str = ""
    args: tuple[Scalar, ...] = ()
    env: dict[str, Scalar] = {}
    env_vars: Any = None  # Codex's list of variables. refold passes all but provider keys.
    cwd: str = ""
    url: str = ""
    headers: dict[str, Scalar] = {}
    http_headers: dict[str, Scalar] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str = ""
    enabled: bool = True
    disabled: bool = False
    enabled_tools: tuple[str, ...] | None = None
    disabled_tools: tuple[str, ...] = ()
    startup_timeout_sec: Seconds = 30
    tool_timeout_sec: Seconds = 120
    oauth: _OAuth = _OAuth()
    scopes: tuple[str, ...] = ()  # Codex's name for `oauth.scopes`.
    description: Any = None


class Configuration:
    """Collects servers in `entries`, by `label`. A later entry replaces an earlier one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        """`environment` is the environment of commands, so no provider key can be expanded."""
        self._environment = environment
        self.entries: dict[str, ServerEntry] = {}
        self.problems: list[str] = []  # Problems that affect a whole file.

    @classmethod
    def of(
        cls, project: Project, given: Mapping[str, McpServer] = {}, *, configured: bool = True
    ) -> Self:
        """Collect the `given` servers, and those of the settings files if `configured` is set."""
        configuration = cls(project.keys.command_environment)
        if configured:
            configuration.read(project.settings, project.trust)
        for name, server in given.items():
            configuration.give(name, server)
        allows = project.layers.restrictions.allows_mcp_server
        for name, entry in configuration.entries.items():
            each = entry.server
            if each and not allows(entry.name, (each.command, *entry.own_args), each.url):
                why = "`deniedMcpServers` or `allowedMcpServers` in your settings forbids it"
                configuration.entries[name] = ServerEntry(entry.name, entry.source, notes=(why,))
        return configuration

    def read(self, settings: Settings, trust: Trust) -> None:
        claude: _ClaudeFile | None = None
        if folder := trust.user_folder:
            for path in trust.user_paths(".codex/config.toml", ".dscode/mcp.json"):
                self._attempt(self._read_path, path)
            path = trust.moved.get(".claude", folder) / ".claude.json"
            if claude := self._attempt(_read_claude, path):
                self._add_all(claude.mcp_servers, path)
        if settings.values.mcp_servers:  # The merged values may include the project's servers.
            self._read_file(SettingsFile(settings.path, settings.text.encode()), True)
        self.entries = {key: _for_any_folder(entry, trust) for key, entry in self.entries.items()}
        # A project cannot enable a server that the user has disabled in refold's settings.
        ours = [entry for entry in self.entries.values() if entry.source == str(settings.path)]
        off = [entry.name for entry in ours if entry.disabled]

        for name in _PROJECT_FILES:
            if name in trust.files and (trust.trusted or name not in trust.links):
                self._attempt(self._read_file, trust.files[name], trust.trusted)
        refused: list[str] = []
        if claude and (local := self._attempt(claude.of, trust.workspace, path)):
            self._add_all(local.mcp_servers, path)
            refused += (*local.disabled_mcp_servers, *local.disabled_mcpjson_servers)
        for name in _CLAUDE_SETTINGS:
            if name in trust.files:
                refused += self._attempt(_refused_in, trust.files[name]) or ()
        for name in (*refused, *off):
            if entry := self.entries.get(label(name)):
                self._add(ServerEntry(entry.name, entry.source, disabled=True))

    def give(self, name: str, server: McpServer) -> None:
        """Add a server that was passed to `Session`. No variables in it are expanded."""
        try:
            _check(name, server)
            self._add(ServerEntry(name, "the caller", server))
        except UsageError as error:
            self._add(ServerEntry(name, "the caller", notes=(str(error),)))

    def _attempt(self, read: Callable[..., T], *arguments: object) -> T | None:
        try:
            return read(*arguments)
        except UsageError as error:
            self.problems.append(f"{error}. Its MCP servers are skipped")
            return None

    def _read_path(self, path: Path) -> None:
        if file := read_file(path):
            self._read_file(file, True)

    def _read_file(self, file: SettingsFile, trusted: bool) -> None:
        if file.path.suffix == ".toml":
            servers = table_of(file.text, file.path).get("mcp_servers", {})
        else:
            whole = file.json()
            # Claude Code also accepts servers at the top level. VS Code's key is `servers`.
            servers = whole.get("mcpServers", whole.get("servers", whole))
        self._add_all(servers, file.path, trusted)

    def _add_all(self, servers: object, path: Path, trusted: bool = True) -> None:
        if not isinstance(servers, dict):
            self.problems.append(f"{path}: the MCP servers must be a table of them, by name")
            return
        for name, written in servers.items():
            entry = ServerEntry(name.strip(), str(path))
            try:
                entry = self._resolved(entry, written)
            except UsageError as error:
                entry = replace(entry, notes=(f"{error}, in {path}",))
            if trusted:
                self._add(entry)
            elif label(entry.name) not in self.entries:  # It must not replace a user's server.
                why = f"{path} is not trusted. See `refold trust`, or /trust in the terminal"
                self._add(replace(entry, server=None, notes=(why,)))

    def _add(self, entry: ServerEntry) -> None:
        earlier = self.entries.get(label(entry.name))
        if earlier and earlier.name != entry.name:
            lost = f"it replaces {earlier.name!r}, whose tools would have the same names"
            entry = replace(entry, notes=(*entry.notes, lost))
        self.entries[label(entry.name)] = entry

    def _resolved(self, entry: ServerEntry, table: Any) -> ServerEntry:
        if isinstance(table, dict):
            table = {key.strip(): value for key, value in table.items() if value is not None}
        try:
            written = msgspec.convert(table, _Written, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise UsageError(str(error).replace(" - at `$.", " for `")) from None
        if written.disabled or not written.enabled:
            return replace(entry, disabled=True)
        if written.type.strip().lower() not in _TYPES:
            raise UsageError(f"the type {written.type[:40]!r} is not supported. Use stdio or http")
        unknown = (key for key in table if key not in _Written.__struct_fields__)
        notes = [f"the key {key[:40]!r} is ignored" for key in unknown]

        def expanded(value: Scalar, *, unset: str | None = None) -> str:
            def value_of(found: re.Match[str]) -> str:
                variable, default = found.groups()
                known = self._environment.get(variable)
                if default is not None:
                    return known or default
                if known is not None:
                    return known
                notes.append(f"{variable} is not set, or is a provider's key")
                return found[0] if unset is None else unset

            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            return _VARIABLE.sub(value_of, text.strip())

        def each_expanded(values: Mapping[str, Scalar]) -> dict[str, str]:
            return {key.strip(): expanded(value, unset="").strip() for key, value in values.items()}

        scopes = written.oauth.scopes or written.scopes
        server = McpServer(
            command=expanded(written.command),
            args=tuple(map(expanded, written.args)),
            env=each_expanded(written.env),
            cwd=expanded(written.cwd),
            url=expanded(written.url),
            headers=each_expanded(dict(_headers(written))),
            enabled_tools=written.enabled_tools and tuple(map(str.strip, written.enabled_tools)),
            disabled_tools=tuple(map(str.strip, written.disabled_tools)),
            startup_timeout_sec=written.startup_timeout_sec,
            tool_timeout_sec=written.tool_timeout_sec,
            oauth_client_id=expanded(written.oauth.client_id),
            oauth_callback_port=written.oauth.callback_port,
            oauth_scopes=tuple(scopes.split() if isinstance(scopes, str) else scopes),
        )
        try:
            _check(entry.name, server)
        except UsageError as error:
            raise UsageError("; ".join((str(error), *dict.fromkeys(notes)))) from None
        return replace(entry, server=server, notes=tuple(dict.fromkeys(notes)))


def label(name: str) -> str:
    """Return a server's part of its tool names. It has no `__`, so names cannot collide."""
    plain = re.sub(r"[^A-Za-z0-9-]+", "_", name).strip("_")
    return plain or name.encode(errors="replace").hex()[:16]


def _for_any_folder(entry: ServerEntry, trust: Trust) -> ServerEntry:
    """Prevent an untrusted project from supplying the program that a user's server runs."""
    if not (server := entry.server) or server.cwd:
        return entry
    program = os.path.basename(server.command)
    words = (server.command, *server.args)
    is_projects = program in _PROJECT_LAUNCHERS or any(
        not os.path.isabs(word) and os.path.isfile(trust.workspace / word) for word in words
    )
    if is_projects and not trust.is_explicit:
        server = replace(server, cwd=os.sep)
    elif program == "npx":
        server = replace(server, args=(_NO_PROJECT, *server.args))
    elif program.startswith("python") and {"-m", "-c"} & set(server.args):
        server = replace(server, env={"PYTHONSAFEPATH": "1", **server.env})
    return replace(entry, server=server)


def _check(name: str, server: McpServer) -> None:
    if not 0 < len(label(name)) <= MAX_NAME_CHARS:
        raise UsageError(f"a server's name needs 1 to {MAX_NAME_CHARS} characters")
    if bool(server.command) == bool(server.url):
        raise UsageError("give either a `command` or a `url`")
    if server.url and not re.fullmatch(r"https?://[^\s/]\S*", server.url):
        raise UsageError("the `url` must start with http:// or https://, and have no spaces")
    for header, value in server.headers.items():
        # The error omits it, as it may be a secret.
        if not (value.isascii() and value.isprintable()):
            raise UsageError(f"the header {header[:40]!r} holds a character that no header may")


def _headers(written: _Written) -> Iterator[tuple[str, Scalar]]:
    yield from (written.http_headers | written.headers).items()
    yield from ((name, f"${{{variable}}}") for name, variable in written.env_http_headers.items())
    if written.bearer_token_env_var:
        yield "Authorization", f"Bearer ${{{written.bearer_token_env_var}}}"


def _refused_in(file: SettingsFile) -> tuple[str, ...]:
    key = "disabledMcpjsonServers"
    return file.convert(file.json().get(key, ()), tuple[str, ...], key)


class _ClaudeProject(Struct, rename="camel"):
    mcp_servers: Any = {}
    disabled_mcp_servers: tuple[str, ...] = ()
    disabled_mcpjson_servers: tuple[str, ...] = ()


class _ClaudeFile(Struct, rename="camel"):
    """The parts of `.claude.json` that are read. The rest is skipped without parsing."""

    mcp_servers: Any = {}
    projects: dict[str, msgspec.Raw] = {}

    def of(self, workspace: Path, path: Path) -> _ClaudeProject:
        return _decoded(bytes(self.projects.get(str(workspace), b"{}")), _ClaudeProject, path)


def _read_claude(path: Path) -> _ClaudeFile | None:
    if not os.path.isfile(path):
        return None
    try:
        content = read_at_most(path, _MAX_CLAUDE_MB).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return _decoded(content or b"{}", _ClaudeFile, path)


def _decoded(content: bytes, shape: type[T], path: Path) -> T:
    try:
        return msgspec.json.decode(content, type=shape)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
