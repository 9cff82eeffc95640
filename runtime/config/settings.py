"""The user's settings: `config.toml`, overridden by environment variables."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from refold.events.access import Harness, Permission, SandboxMode
from refold.events.errors import UsageError
from refold.events.values import Effort

FILE_NAME = "config.toml"
MAX_FILE_BYTES = 2**20
MAX_DEPTH = 100
_DOTTED = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_MOST_WARNINGS = 20  # Limited, because each warning searches the file for its line.
DEFAULT = "default"
_SDK_ADDRESSES = ("_BASE_URL", "_ENDPOINT")


class Rules(Struct, frozen=True):
    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()


class McpServer(Struct, frozen=True, kw_only=True):
    """How to reach an MCP server: a `command` to run, or a `url`."""

    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    enabled_tools: tuple[str, ...] | None = None
    disabled_tools: tuple[str, ...] = ()
    startup_timeout_sec: float = 30
    tool_timeout_sec: float = 120
    oauth_client_id: str = ""  # Needed only if the server does not register clients itself.
    oauth_callback_port: int = 0
    oauth_scopes: tuple[str, ...] = ()


class Values(Struct, frozen=True, kw_only=True):
    """All settings. Any that is not a list or a table can also be set with REFOLD_<NAME>."""

    model: str | None = None
    effort: Effort | None = None
    stall_timeout: Annotated[float, Meta(gt=0, lt=10**6)] = 300.0
    max_steps: Annotated[int, Meta(ge=0)] | None = None
    max_cost: Annotated[float, Meta(ge=0)] | None = None
    permission: Permission = "auto"
    sandbox: SandboxMode = "workspace-write"
    sandbox_backend: Literal["bubblewrap", "landlock", "seatbelt", "docker", "podman"] | None = None
    sandbox_image: str | None = None
    record_writes: bool = True
    record_reads: bool = False
    backup_budget_gb: Annotated[float, Meta(ge=0, lt=10**6)] = 10.0
    network: bool = False
    allow_hosts: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    rules: Rules = Rules()
    harness: Harness = "minimal"
    system_prompt: str | None = None
    append_system_prompt: str | None = None
    compact_at: float | None = None
    memory: bool = True
    vi_keys: bool = False
    web: bool = False
    searxng_url: Annotated[str, Meta(pattern=r"^https?://\S+$")] | None = None
    embedding_model: str | None = None
    embedding_provider: str | None = None
    hooks: Literal["sandboxed", "unconfined", "off"] = "sandboxed"
    signing_key: Annotated[str, Meta(pattern=r"^[~/][^\x00]*$")] | None = None
    providers: dict[str, dict[str, Any]] = {}
    mcp_servers: dict[str, Any] = {}

    @property
    def backup_budget_bytes(self) -> int:
        return int(self.backup_budget_gb * 1e9)


class Settings(Struct, frozen=True):
    values: Values
    path: Path
    text: str = ""
    sources: dict[str, str] = {}  # Where each value that is not a default came from.
    warnings: tuple[str, ...] = ()
    other_files: dict[tuple[str, ...], list[str]] = {}  # Files that add to an entry of a table.
    root: Path | None = None  # The project whose own settings have been merged in.
    # The variables that providers' own SDKs read: each address, and "" for each key that is set.
    sdk_variables: dict[str, str] = {}

    def place_of(self, *fragments: str) -> str:
        """Find the fragments one after the other, and return the file and line of the last."""
        offset = 0
        for fragment in fragments:
            pattern = rf"(?m)^[^#\n]*?(?<![\w-])({re.escape(fragment)})(?![\w-])"
            line_start = self.text.rfind("\n", 0, offset) + 1
            if found := re.compile(pattern).search(self.text, line_start):
                offset = found.start(1)
        return f"{self.path}, line {self.text.count(chr(10), 0, offset) + 1}"

    def entries(self) -> Iterator[tuple[str, Any, str]]:
        """Yield each setting's dotted name, its value, and the source of that value."""
        in_file = dict(_leaves(table_of(self.text, self.path), ()))
        for names, value in _leaves(msgspec.to_builtins(self.values), ()):
            source = self.sources.get(names[0], DEFAULT)
            if len(names) > 1:
                places = [self.place_of(*names)] if names in in_file else []
                places += self.other_files.get(names[:2], ())
                source = "; ".join(places) or DEFAULT
            # A variable or a header may be a secret.
            if names[0] == "mcp_servers" and len(names) > 3:
                value = "(not shown)"
            yield ".".join(f'"{n}"' if "." in n else n for n in names), value, source


def _leaves(table: dict[str, Any], names: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*names, name))
        else:
            yield (*names, name), value


def load(home: Path, environment: Mapping[str, str]) -> Settings:
    """Load the user's settings. Any error is raised, because defaults could drop a deny rule."""
    path = home / FILE_NAME
    return parse(read_text(path), path, environment)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over 1 MB, which is too large for settings")
        return content.decode("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8") from error


def parse(text: str, path: Path, environment: Mapping[str, str]) -> Settings:
    file, table = Settings(Values(), path, text), table_of(text, path)
    unknown = [name for name in table if name not in Values.__struct_fields__]
    warnings = [
        f"{file.place_of(name[:200])}: there is no setting {name[:200]!r}; it is ignored"
        for name in unknown[:_MOST_WARNINGS]
    ]
    found = {name: table[name] for name in Values.__struct_fields__ if name in table}
    sources = {name: file.place_of(name) for name in found}
    rules = found.get("rules")
    for name in rules if isinstance(rules, dict) else ():
        # This is an error, since it may be a misspelled `deny`.
        if name not in Rules.__struct_fields__:
            raise UsageError(f"{file.place_of('rules', name)}: rules has only allow, ask and deny")
    for name in Values.__struct_fields__:
        variable = f"REFOLD_{name.upper()}"
        if environment.get(variable, "").strip():
            found[name], sources[name] = environment[variable], variable
    sdk_variables = {
        name: value.strip() if name.endswith(_SDK_ADDRESSES) else ""
        for name, value in environment.items()
        if name.endswith((*_SDK_ADDRESSES, "_API_KEY", "_AUTH_TOKEN")) and value.strip()
    }
    values = _values(found, sources)
    return Settings(values, path, text, sources, tuple(warnings), sdk_variables=sdk_variables)


def check_name(name: str) -> None:
    if name not in Values.__struct_fields__:
        from difflib import get_close_matches

        near = get_close_matches(name, Values.__struct_fields__, n=1)
        fix = f"Did you mean {near[0]}?" if near else "`refold config` lists them"
        raise UsageError(f"there is no setting {name[:40]!r}. {fix}")


def table_of(text: str, path: Path) -> dict[str, Any]:
    if not text:
        return {}
    import tomllib

    too_deep = UsageError(f"{path}: it is nested too deeply")
    # tomllib's time and memory grow with the square of a dotted key's length.
    if re.search(f"(?:{_DOTTED}){{{MAX_DEPTH}}}", text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        last_line = f"at line {len(text.splitlines())}, its end"
        raise UsageError(f"{path}: {str(error).replace('at end of document', last_line)}") from None
    except ValueError:
        raise UsageError(f"{path}: a number in it is too long") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        holders = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in holders for inner in each if isinstance(inner, dict | list)]
    if level:
        raise too_deep
    return table


def _values(found: dict[str, Any], sources: Mapping[str, str]) -> Values:
    try:
        # Strict mode is off because environment variables are always text.
        values = msgspec.convert({k: _trimmed(v) for k, v in found.items()}, Values, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).rpartition(" - at `$.")
        name = re.split(r"\W", where)[0]
        choices = re.findall(r"'([\w-]+)'", str(Values.__annotations__[name]))
        problem = "it must start with http:// or https://" if "regex" in problem else problem
        fix = f". Use one of: {', '.join(choices)}" if choices else ""
        raise UsageError(f"{sources[name]}: {name}: {problem}{fix}") from None
    at = values.compact_at
    if at is not None and not (0.1 <= at <= 0.95 or 10_000 <= at < 10**9):
        raise UsageError(
            f"{sources['compact_at']}: compact_at must be a share of the window from 0.1 to 0.95, "
            "or a number of tokens from 10000 up"
        )
    return values


def _trimmed(value: Any) -> Any:
    match value:
        case str():
            return value.strip()
        case list():
            return [_trimmed(item) for item in value]
        case dict():
            return {name: _trimmed(item) for name, item in value.items()}
    return value
