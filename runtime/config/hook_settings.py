"""Parse the hooks in a settings file, in Claude Code's format or in DSCode's."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from typing import Annotated, Any
from warnings import catch_warnings

from msgspec import Meta, Struct, field

from refold.events.errors import UsageError
from refold.runtime.config.config_files import SettingsFile, Unsupported

MAX_FAULTS = 100  # The limit for one file, since each fault searches the file for its line.
GUARDS = ("PreToolUse", "UserPromptSubmit")  # If one of these breaks, the action is held back.
_TIMEOUTS_S = {
    "PreToolUse": 600,
    "PostToolUse": 600,
    "PostToolUseFailure": 600,
    "UserPromptSubmit": 30,
    "Stop": 600,
    "SubagentStop": 600,
    "SessionStart": 600,
    "SessionEnd": 5,
    "PreCompact": 600,
    "Notification": 5,
}
_DSCODE = {
    "sessionStart": ("SessionStart",),
    "beforeTool": ("PreToolUse",),
    "afterTool": ("PostToolUse", "PostToolUseFailure"),
    "agentEnd": ("Stop",),
}
_SPELLED = {name.lower(): name for name in (*_TIMEOUTS_S, *_DSCODE)}
_NAMES = re.compile(r"[\w\s,|-]*", re.ASCII)


class Hook(Struct, frozen=True, kw_only=True):
    event: str
    source: str
    kind: str = "command"  # Hooks of other types are skipped.
    command: str = ""
    args: tuple[str, ...] | None = None  # If set, `command` is a program and not a shell script.
    matcher: str = ""
    condition: str = ""  # A permission rule that the call must match.
    timeout_s: float = 0
    advisory: bool = False  # Its answer never blocks anything.
    dscode_event: str = ""
    plugin_root: str = ""  # The folder of the plugin that it came with.
    fault: str = ""  # Why the hook cannot be run, if it is broken.

    def matches(self, *names: str) -> bool:
        if self.matcher in ("", "*"):
            return True
        if _NAMES.fullmatch(self.matcher):
            listed = {name.strip() for name in re.split("[,|]", self.matcher.lower())}
            return any(name.lower() in listed for name in names)
        return any(map(_pattern(self.matcher).search, names))


class _Group(Struct):
    hooks: list[Any]
    matcher: str | None = None


class _Entry(Struct):
    type: str = "command"
    command: str = ""
    args: tuple[str, ...] | None = None
    timeout: Annotated[float, Meta(gt=0, lt=10**9)] | None = None
    timeout_ms: Annotated[float, Meta(gt=0, lt=10**9)] = field(default=30_000, name="timeoutMs")
    condition: str = field(default="", name="if")
    is_async: bool = field(default=False, name="async")


def read_hooks(file: SettingsFile, hooks: object, warnings: list[str]) -> Iterator[Hook]:
    """Yield a file's hooks. A broken guard is kept, because it may have to hold an action back."""
    skipped, faults, skips_a_guard = [], 0, False
    for key, groups in file.convert(hooks, dict[str, Any], "hooks").items():
        name = key if key in _TIMEOUTS_S or key in _DSCODE else _SPELLED.get(key.lower())
        if name is None:
            skipped.append(key[:40])
            continue
        dscode_event = name if name in _DSCODE else ""
        listed = groups if isinstance(groups, list) else [groups]
        for event, group in product(_DSCODE.get(name, (name,)), listed):
            for hook in _group(file, key, event, dscode_event, group):
                is_guard = event in GUARDS and not hook.advisory
                if hook.kind != "command":
                    skipped.append(f"{key} hooks of type {hook.kind[:40]}")
                    skips_a_guard |= is_guard
                    continue
                if hook.fault:
                    faults += 1
                    if faults > MAX_FAULTS:
                        raise UsageError(f"{file.path}: over {MAX_FAULTS} hooks are broken")
                    effect = (
                        "If it could deny, what it guards is held back"
                        if is_guard
                        else "It is skipped"
                    )
                    warnings.append(f"{hook.fault}. {effect}")
                if is_guard or not hook.fault:
                    yield hook
    if skipped:
        names = ", ".join(dict.fromkeys(skipped))
        text = f"{file.path}: skipped, as refold has no such hooks: {names}"
        warnings.append(text if skips_a_guard else Unsupported(text))


def tool_guards(hooks: object) -> dict[str, object]:
    """Return the part of a table of hooks that can deny a tool call."""
    events = hooks if isinstance(hooks, dict) else {}
    return {name: groups for name, groups in events.items() if name == "PreToolUse"}


@cache
def _pattern(matcher: str) -> re.Pattern[str]:
    # Python warns that the meaning of `[[` may change. Today it is the same as in JavaScript.
    with catch_warnings(action="ignore"):
        return re.compile(matcher)


def _commands(given: object) -> str:
    """Return the texts in a malformed definition, which show whether it was meant to deny."""
    if isinstance(given, dict | list):
        return " ".join(map(_commands, given.values() if isinstance(given, dict) else given))
    return str(given)


def _group(
    file: SettingsFile, key: str, event: str, dscode_event: str, given: Any
) -> Iterable[Hook]:
    source, matcher = str(file.path), ""
    try:
        group = _Group([given]) if dscode_event else file.convert(given, _Group, "hooks", key)
        if (wanted := (group.matcher or "").strip()) != "*":
            _pattern(wanted)
        matcher = wanted
    except UsageError as error:
        return [Hook(event=event, source=source, command=_commands(given), fault=str(error))]
    except (re.error, RecursionError, OverflowError) as error:
        fault = f"{file.place_of('hooks', key, wanted)}: this matcher is no pattern: {error}"
        return [Hook(event=event, source=source, command=_commands(given), fault=fault)]
    return (_hook(file, key, event, dscode_event, matcher, each) for each in group.hooks)


def _hook(
    file: SettingsFile, key: str, event: str, dscode_event: str, matcher: str, given: Any
) -> Hook:
    try:
        entry = file.convert(given, _Entry, "hooks", key)
    except UsageError as error:
        source, command = str(file.path), _commands(given)
        return Hook(event=event, source=source, command=command, matcher=matcher, fault=str(error))
    fault = ""
    if not entry.command.strip():
        fault = f"{file.place_of('hooks', key)}: a {key} hook has no command"
    return Hook(
        event=event,
        source=str(file.path),
        kind=entry.type.strip(),
        command=entry.command.strip(),
        args=(entry.args or ()) if dscode_event else entry.args,
        matcher=matcher,
        condition=entry.condition.strip(),
        timeout_s=entry.timeout_ms / 1000 if dscode_event else entry.timeout or _TIMEOUTS_S[event],
        advisory=entry.is_async,
        dscode_event=dscode_event,
        fault=fault,
    )
