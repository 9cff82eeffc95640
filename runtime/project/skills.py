"""Find, list and expand Agent Skills and Claude Code's commands."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from refold.events.files import encode_path
from refold.runtime.config.config_files import Unsupported
from refold.runtime.project.instruction_reader import MAX_ENTRIES, InstructionReader

if TYPE_CHECKING:
    from refold.runtime.config.hook_settings import Hook

MAX_DESCRIPTION = 1024
MAX_LISTED_CHARS = 30_000  # Above this size, the model gets only names and paths.
_MAX_DEPTH = 3
_UNUSED_FIELDS = ("allowed-tools", "disallowed-tools", "model", "context", "agent")
_PROJECTS = (".agents/skills", ".claude/skills", ".pi/skills")
_USERS = (".agents/skills", ".claude/skills", ".codex/skills", ".dscode/skills", ".pi/agent/skills")
_PROJECTS_COMMANDS = (".claude/commands", ".pi/prompts")
_USERS_COMMANDS = (".claude/commands", ".codex/prompts", ".pi/agent/prompts")
# Not compiled here, so that a session with none of these files does not pay for them.
_NAME = r"\w[\w.:-]{0,99}"
_INVOCATION = r"\s*/(?:skill:)?([\w.:-]+)(?:\s+((?s:.*)))?"
_PLACEHOLDER = r"\$ARGUMENTS\[(\d{1,3})\]|\$ARGUMENTS|\$(\d)(?![\d]|[.,]\d)"
_HOW = (
    "Skills. When a task fits one, read its file first and follow it. Paths in it start at its "
    "folder."
)


class Skill(Struct, frozen=True):
    name: str
    description: str
    path: Path
    body: str
    takes: str  # A hint that describes its arguments.
    for_model: bool
    for_user: bool
    hooks: "tuple[Hook, ...]" = ()  # Its guards, which apply once the skill is used.


def find(reader: InstructionReader) -> dict[str, Skill]:
    """Find all skills. The first with a name wins, so a project cannot replace the user's."""
    found: dict[str, Skill] = {}
    user_paths = reader.trust.user_paths
    places = [(user_paths(*_USERS), user_paths(*_USERS_COMMANDS), True)]
    for base in reversed(reader.folders):
        places.append(
            ([base / n for n in _PROJECTS], [base / n for n in _PROJECTS_COMMANDS], False)
        )
    for skill_folders, command_folders, is_users in places:
        files = [(*each, False) for top in skill_folders for each in _skill_files(top, reader)]
        files += (
            (path, ":".join(path.relative_to(top).with_suffix("").parts), True)
            for top in command_folders
            for path in reader.markdown_files(top)
        )
        for path, usual_name, is_command in files:
            if skill := _load(reader, path, usual_name, is_command, is_users):
                found.setdefault(skill.name, skill)
    return found


def listing(skills: Mapping[str, Skill], reader: InstructionReader) -> str:
    lines, size = [], 0
    for skill in (skill for skill in skills.values() if skill.for_model):
        line = f"- {skill.name} ({reader.name_of(skill.path)})"
        size += len(line) + len(skill.description)
        lines.append(f"{line}: {skill.description}" if size <= MAX_LISTED_CHARS else line)
    return "\n".join([_HOW, *lines]) if lines else ""


def invoked(prompt: str, skills: Mapping[str, Skill]) -> tuple[Skill, str] | None:
    """Return the skill that a prompt such as `/review src` invokes, and its arguments."""
    found = re.fullmatch(_INVOCATION, prompt) if skills else None
    skill = skills.get(found[1].lower()) if found else None
    return (skill, (found[2] or "").strip()) if found and skill and skill.for_user else None


def expansion(skill: Skill, arguments: str, reader: InstructionReader) -> str:
    words = arguments.split()
    with suppress(ValueError):
        words = shlex.split(arguments) if len(arguments) < 10_000 else words

    def filled(found: re.Match[str]) -> str:
        if (index := found[1] or found[2]) is None:
            return arguments
        return words[int(index)] if int(index) < len(words) else found[0]

    body = skill.body.replace("${CLAUDE_SKILL_DIR}", encode_path(skill.path.parent))
    how = f"The user's /{skill.name} means what follows, from {reader.name_of(skill.path)}."
    if skill.path.name == "SKILL.md":
        how += " Paths in it start at that folder."
    if "!`" in body:
        how += " Where it has !`command`, run that yourself first."
    return f"{how}\n\n{re.sub(_PLACEHOLDER, filled, body)}"


def _skill_files(top: Path, reader: InstructionReader) -> Iterator[tuple[Path, str]]:
    """Yield each skill file with the name that its path gives it. Folders may group skills."""
    waiting: list[tuple[str, ...]] = [()]
    for count, parts in enumerate(waiting):
        path = top.joinpath(*parts)
        if count > MAX_ENTRIES:
            reader.skip(f"all but the first {MAX_ENTRIES:,} entries of {top}")
            return
        if parts and os.path.isfile(file := path / "SKILL.md"):
            yield file, parts[-1]
        elif len(parts) < _MAX_DEPTH:
            with suppress(OSError):
                waiting += [(*parts, n) for n in sorted(os.listdir(path)) if not n.startswith(".")]


def _load(
    reader: InstructionReader, path: Path, usual_name: str, is_command: bool, is_users: bool
) -> Skill | None:
    from refold.runtime.project import front_matter

    if (text := reader.read(path, is_users=is_users)) is None:
        return None
    try:
        fields, body = front_matter.split(text)
        description = fields.get("description")
        if is_command and not description:
            description = body.partition("\n")[0].lstrip("# ")
        if not description:
            raise ValueError("it is empty" if is_command else "its front matter has no description")
        names = ("" if is_command else fields.get("name", ""), "-".join(usual_name.split()))
        if not (name := next((each for each in names if re.fullmatch(_NAME, each)), None)):
            raise ValueError("a name is made of letters, digits and hyphens")
        hooks = _guards(reader, path, text, is_users) if fields.get("hooks") else ()
    except ValueError as error:
        reader.skip(f"{path}: {error}")
        return None
    for key in (key for key in fields if key in _UNUSED_FIELDS):
        reader.note(Unsupported(f"the field `{key}` of skills and commands is skipped"))
    return Skill(
        name=name.lower(),
        description=description[:MAX_DESCRIPTION],
        path=path,
        body=body,
        takes=fields.get("argument-hint", "")[:60],
        for_model=not is_command and fields.get("disable-model-invocation", "").lower() != "true",
        for_user=fields.get("user-invocable", "").lower() != "false",
        hooks=hooks,
    )


def _guards(reader: InstructionReader, path: Path, text: str, is_users: bool) -> "tuple[Hook, ...]":
    """Return a skill's `PreToolUse` hooks. Raises ValueError."""
    if not (is_users or reader.trust.is_explicit):
        reader.note(Unsupported(f"{path}: its hooks are skipped, as the project is not trusted"))
        return ()
    from refold.runtime.project.front_matter_hooks import hooks_in

    hooks, folder = hooks_in(path, text), encode_path(path.parent)
    if any(hook.event != "PreToolUse" for hook in hooks):
        reader.note(Unsupported("of the hooks in skills, only PreToolUse hooks are run"))
    return tuple(
        replace(hook, command=hook.command.replace("${CLAUDE_SKILL_DIR}", folder))
        for hook in hooks
        if hook.event == "PreToolUse"
    )
