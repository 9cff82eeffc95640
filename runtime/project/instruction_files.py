"""Read AGENTS.md, CLAUDE.md and `.claude/rules`: the user's, the project's and its subfolders'."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from refold.events.files import decode_path, encode_path, shown_path
from refold.events.history import Step
from refold.events.state import Conversation
from refold.events.values import ToolCall
from refold.runtime.config.config_files import NOT_THE_PROJECTS
from refold.runtime.project.instruction_reader import InstructionReader
from refold.sandbox.files.globs import matched_length

MAX_CHARS = 40_000  # For one folder's files with their imports. They are never compacted.
MAX_HOPS = 4
_MAX_NAMES = 500  # The most names that are looked up for one file or one call.
_USERS: tuple[str, ...] = (
    ".claude/CLAUDE.md",
    ".codex/AGENTS.md",
    ".dscode/AGENTS.md",
    ".agents/AGENTS.md",
)
_USERS += (".pi/agent/AGENTS.md",)
_RULES = ".claude/rules"
_CLAUDES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_OF_THE_USER, _IN = "instructions of the user", "instructions in "
_RULE = "rule "  # The topic of a rule that applies only to some paths.
# Not compiled here, so that a session with none of these files does not pay for them.
_IMPORT = r"`[^`\n]*`|(?<![^\s(*])@((?:\\ |[^\s`])+)"
_FENCE = r"\s*(`{3,}|~{3,})"
_PATCHED = r"(?m)^\s*\*\*\* ?(?:\w+ File|Move to):(.+)"
_WORD = r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'";&|<>()=]+)"""


def notes(reader: InstructionReader, conversation: Conversation, copy: Path) -> dict[str, str]:
    """Return the instructions by topic, with the most specific last.

    `copy` is where the session works. A path in it stands for the same path in the project.
    """
    project, collector = reader.trust, _Collector(reader)
    named = _named_paths(copy, conversation)
    if copy != project.workspace:
        named = {
            project.workspace / path.relative_to(copy) if path.is_relative_to(copy) else path
            for path in named
        }
    scoped: dict[str, str] = {}

    def rules_in(top: Path, base: Path, *, is_users: bool) -> Iterator[Path]:
        """Yield the rules that always apply, and collect those whose paths a call has named."""
        for path, patterns in reader.rules(top, is_users=is_users):
            topic = _RULE + reader.name_of(path)
            if not patterns:
                yield path
            elif topic in conversation.standing_notes or _any_match(patterns, named, base):
                scoped[topic] = collector.gather([path], is_users=is_users)

    users = [project.home.folder / "AGENTS.md", *project.user_paths(*_USERS)]
    for top in project.user_paths(_RULES):
        users += rules_in(top, reader.folders[0], is_users=True)
    texts = {_OF_THE_USER: collector.gather(users, is_users=True)}
    for folder in (*reader.folders, *sorted(_subfolders(project.workspace, conversation, named))):
        override = folder / "AGENTS.override.md"
        agents = override if os.path.exists(override) else folder / "AGENTS.md"
        topic = _IN + encode_path(Path(os.path.relpath(folder, project.workspace)))
        claudes = [folder / name for name in _CLAUDES]
        claudes += rules_in(folder / _RULES, folder, is_users=False)
        texts[topic] = collector.gather([agents, *claudes], is_users=False)
    deleted = (topic for topic in conversation.standing_notes if topic.startswith(_RULE))
    texts |= dict.fromkeys(deleted, "") | scoped
    return {
        topic: _note(topic, text)
        for topic, text in texts.items()
        if text or topic in conversation.standing_notes
    }


def _note(topic: str, text: str) -> str:
    what = topic if topic == _OF_THE_USER else f"{shown_path(topic)}/"
    if topic.startswith(_RULE):
        what = f"instructions of the {topic}"
    if not text:
        return f"The {what} no longer apply."
    return f"Follow these {what}, in place of any earlier version.\n\n{text}"


class _Collector:
    """Collects each text once, however many names, links and imports lead to it."""

    def __init__(self, reader: InstructionReader) -> None:
        self._reader = reader
        self._seen: set[str | Path] = set()

    def gather(self, paths: Iterable[Path], *, is_users: bool) -> str:
        sections, room = [], MAX_CHARS
        for path, text in (each for top in paths for each in self._read(top, is_users, 0)):
            name = self._reader.name_of(path)
            if len(text) > room:
                self._reader.skip(
                    f"the end of {path}: instructions stop at {MAX_CHARS:,} characters"
                )
                # Cut at the end of a line, because half of a key could not be masked.
                text = text[: text.rfind("\n", 0, room) + 1] + f"[Cut. Read the rest in {name}.]"
            sections.append(f"==> {name} <==\n{text}")
            room = max(0, room - len(text))
        return "\n\n".join(sections)

    def _read(self, path: Path, is_users: bool, hops: int) -> Iterator[tuple[Path, str]]:
        if not os.path.isfile(path) or (real := path.resolve()) in self._seen:
            return
        self._seen.add(real)
        text = (self._reader.read(path, is_users=is_users) or "").strip()
        if not text or text in self._seen:
            return
        self._seen.add(text)
        names = list(dict.fromkeys(_imports(text)))[:_MAX_NAMES]
        imported = [found for name in names if (found := self._find(name, real.parent))]
        # Skip a file that is only an import.
        if not (len(imported) == 1 and text == f"@{names[0]}"):
            yield path, text
        for other in imported:
            if hops < MAX_HOPS:
                yield from self._read(other, is_users, hops + 1)
            else:
                self._reader.skip(f"{other} is more than {MAX_HOPS} imports away")

    def _find(self, name: str, folder: Path) -> Path | None:
        """Resolve an import. A name that is no file is probably a user handle or a package."""
        if name.startswith("~/") and (home := self._reader.trust.user_folder):
            folder, name = home, name[2:]
        spellings = (name, name.partition("#")[0].rstrip(".,;:!?)*"))
        paths = (folder / each.replace("\\ ", " ") for each in spellings)
        return next((Path(os.path.normpath(path)) for path in paths if os.path.isfile(path)), None)


def _imports(text: str) -> Iterator[str]:
    """Return the names that follow an @, outside code."""
    if "@" not in text:
        return
    fence = ""
    for line in text.split("\n"):
        found = re.match(_FENCE, line)
        if fence:
            if found and found[1].startswith(fence):
                fence = ""
        elif found:
            fence = found[1]
        else:
            yield from filter(None, re.findall(_IMPORT, line))


def _any_match(patterns: Iterable[str], paths: Iterable[Path], base: Path) -> bool:
    inside = [path.relative_to(base).parts for path in paths if path.is_relative_to(base)]
    return any(matched_length(Path(each).parts, names) for each in patterns for names in inside)


def _named_paths(workspace: Path, conversation: Conversation) -> set[Path]:
    """Return the paths that the model's last calls may mean."""
    if not (conversation.history and isinstance(step := conversation.history.last, Step)):
        return set()
    names = (name for call in step.calls for name in _named_by(call)[:_MAX_NAMES])
    return {Path(os.path.normpath(os.path.join(workspace, name))) for name in names}


def _subfolders(workspace: Path, conversation: Conversation, named: set[Path]) -> set[Path]:
    """Return the subfolders whose instructions the model has, and those in its last calls."""
    names = [
        decode_path(topic.removeprefix(_IN))
        for topic in conversation.standing_notes
        if topic.startswith(_IN)
    ]
    found, depth = set(), len(workspace.parts)
    for path in named | {Path(os.path.normpath(workspace / name)) for name in names}:
        folder = workspace
        if path.parts[:depth] != workspace.parts:
            continue
        for part in path.parts[depth:]:
            folder /= part
            if part in NOT_THE_PROJECTS or not os.path.isdir(folder):
                break
            found.add(folder)
    return found


def _named_by(call: ToolCall) -> list[str]:
    given = {"input": call.arguments}
    with suppress(ValueError, AttributeError, RecursionError):
        given = {k: v for k, v in json.loads(call.arguments).items() if isinstance(v, str)}
    command = given.get("cmd", "")
    names = [name.strip() for name in re.findall(_PATCHED, given.get("input", command))]
    names = names or ["".join(groups) for groups in re.findall(_WORD, command)]
    return [
        os.path.join(given.get("workdir", ""), name) for name in (given.get("path", ""), *names)
    ]
