"""Read Claude Code's subagent definitions, in `.claude/agents`, as roles for subagents."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from refold.runtime.project import front_matter
from refold.runtime.project.instruction_reader import InstructionReader
from refold.runtime.project.skipped import skipped

if TYPE_CHECKING:
    from refold.runtime.config.hook_settings import Hook

MAX_DESCRIPTION = 500
MAX_LISTED_CHARS = 15_000  # Above this size, the model gets only names.
_WRITING_TOOLS = ("Edit", "Write", "MultiEdit", "NotebookEdit")
_USED = {"name", "description", "tools", "disallowedTools", "model", "effort", "maxTurns", "skills"}
_USED |= {"permissionMode", "hooks", "color"}


class CustomRole(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    path: Path
    prompt: str
    tools: tuple[str, ...] | None  # Under Claude Code's names. None means all.
    denied_tools: tuple[str, ...]
    model: str
    effort: str
    max_steps: int | None
    skills: tuple[str, ...]
    plans_only: bool
    hooks: "tuple[Hook, ...]"
    trusted: bool  # It is the user's own, or a trusted project's.

    def has_tool(self, *names: str) -> bool:
        """Return whether the role may use the tool that has these names."""
        if _is_listed(names, (each for each in self.denied_tools if "(" not in each)):
            return False
        return self.tools is None or _is_listed(names, self.tools)

    @property
    def writes(self) -> bool:
        is_denied = _is_listed(_WRITING_TOOLS, self.denied_tools)
        return not (self.plans_only or is_denied) and self.has_tool(*_WRITING_TOOLS, "apply_patch")


def find(reader: InstructionReader, places: Iterable[tuple[Path, bool]]) -> dict[str, CustomRole]:
    """Find the roles in folders, each marked if it is the user's. A later role replaces another."""
    found: dict[str, CustomRole] = {}
    for folder, is_users in places:
        unused: set[str] = set()
        for path in reader.markdown_files(folder):
            try:
                text = reader.read(path, is_users=is_users) or ""
                fields, body = front_matter.split(text)
                role = _role(path, text, fields, body, is_users or reader.trust.is_explicit)
            except ValueError as error:
                reader.note(skipped(folder, [f"{path.name} ({error})"]))
                continue
            found[role.name] = role
            unused |= fields.keys() - _USED
        if unused:
            reader.note(skipped(folder, [f"the field {name}" for name in sorted(unused)]))
    return found


def listing(roles: Mapping[str, CustomRole]) -> str:
    lines, size = [], 0
    for role in roles.values():
        line = f"- {role.name}{'' if role.writes else ' (only reads)'}"
        size += len(line) + len(role.description)
        lines.append(f"{line}: {role.description}" if size <= MAX_LISTED_CHARS else line)
    return "\n".join(["More roles for delegate:", *lines]) if lines else ""


def _role(path: Path, text: str, fields: Mapping[str, str], body: str, trusted: bool) -> CustomRole:
    name = "-".join((fields.get("name") or path.stem).lower().split())
    if not fields.get("description"):
        raise ValueError("it has no description")
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ValueError("its name has other characters than letters, digits and hyphens")
    tools, steps = front_matter.items(fields.get("tools", "")), fields.get("maxTurns", "")
    is_all = not fields.get("tools") or [tool.lower() for tool in tools] in (["all"], ["inherit"])
    return CustomRole(
        name=name,
        description=fields["description"][:MAX_DESCRIPTION],
        path=path,
        prompt=body,
        tools=None if is_all else tools,
        denied_tools=front_matter.items(fields.get("disallowedTools", "")),
        model=fields.get("model", ""),
        effort=fields.get("effort", ""),
        max_steps=int(steps) if re.fullmatch(r"[1-9][0-9]{0,5}", steps) else None,
        skills=front_matter.items(fields.get("skills", "")),
        plans_only=fields.get("permissionMode") == "plan",
        hooks=_hooks(path, text, trusted) if fields.get("hooks") else (),
        trusted=trusted,
    )


def _hooks(path: Path, text: str, trusted: bool) -> "tuple[Hook, ...]":
    """Parse a role's hooks. Raise ValueError if they cannot run, since one may be a guard."""
    from refold.runtime.project.front_matter_hooks import hooks_in

    if not trusted:
        raise ValueError("it has hooks, and the project is not trusted")
    hooks = hooks_in(path, text)
    return tuple(replace(h, event="SubagentStop") if h.event == "Stop" else h for h in hooks)


def _is_listed(names: tuple[str, ...], listed: Iterable[str]) -> bool:
    patterns = [each.partition("(")[0].strip().lower() for each in listed]
    return any(fnmatchcase(name.lower(), pattern) for name in names for pattern in patterns)
