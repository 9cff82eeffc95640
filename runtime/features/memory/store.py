"""The user's memories, as seen from one folder."""

import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.files import decode_path, encode_path, shown_path
from refold.events.history import estimate_tokens
from refold.events.secrets import patterns
from refold.events.secrets.known_keys import Secrets
from refold.events.store.home import Home
from refold.events.store.session_lookup import folders_up, project_of
from refold.runtime.config import settings
from refold.runtime.features.memory import file, relevance
from refold.runtime.features.memory.file import MAX_MEMORIES, MAX_TEXT_BYTES, Memory, MemoryLine
from refold.runtime.features.memory.index import Index
from refold.runtime.features.memory.storage import MemoryStorage
from refold.runtime.project.keys import Keys

ALWAYS_TOKENS = 250  # For the user, and as much again for a project.

Scope = Literal["project", "user"]


class NewMemory(NamedTuple):
    text: str
    project: Path | None
    always: bool | None


class Added(NamedTuple):
    memory: Memory
    is_new: bool


class Memories:
    """The user's own memories, and those of the project that `workspace` is in."""

    def __init__(
        self, workspace: Path | str = ".", *, environment: Mapping[str, str] = os.environ
    ) -> None:
        self._home, self._environment = Home.named_in(environment), environment
        self._here = Path(workspace).resolve()
        if not self._here.is_dir():
            raise UsageError(f"there is no folder {workspace}")
        self._folders = folders_up(self._here)
        self.scopes = (None, *map(encode_path, self._folders))
        self.storage = MemoryStorage(self._home)

    @cached_property
    def project(self) -> Path:
        """The repository's top. Outside one, the nearest folder with memories or sessions."""
        if os.path.lexists(self._folders[-1] / ".git"):
            return self._folders[-1]
        known = self.storage.ask(Index.projects)
        nearest = next((folder for folder in self._folders if encode_path(folder) in known), None)
        return nearest or project_of(self._home, self._here)

    def add(self, text: str, *, scope: Scope = "project", always: bool | None = None) -> Memory:
        """With `always` it is recalled whatever the prompt. By default its wording decides."""
        return self.add_all([self.draft(text, scope=scope, always=always)])[0].memory

    def draft(self, text: str, *, scope: Scope, always: bool | None = None) -> NewMemory:
        """Raises unless the text may be kept."""
        if scope not in ("project", "user"):
            raise UsageError(f"there is no scope {scope!r}. Use project or user")
        text = text.replace("\r\n", "\n").strip().encode(errors="replace").decode()
        if not text:
            raise UsageError("there is nothing to remember. Give a fact, in a sentence or two")
        if len(text.encode()) > MAX_TEXT_BYTES:
            raise UsageError(
                f"a memory has {MAX_TEXT_BYTES:,} bytes at most. Split it, or put it in AGENTS.md"
            )
        if self._secrets.mask(text) != text or any(patterns.spans(text)):
            raise UsageError("that holds a key, so it was not saved. Say where the key is instead")
        return NewMemory(text, self.project if scope == "project" else None, always)

    def add_all(self, drafts: Iterable[NewMemory]) -> list[Added]:
        """In one write: all of them or none. A text that is there already is not added again."""
        added = []
        with self.storage.changing() as lines:
            places = {(m.project, m.text): at for at, (_, m, _) in enumerate(lines) if m}
            ids = {memory.id for memory in file.memories_in(lines)}
            used = _always_tokens(lines)
            for draft in drafts:
                project = encode_path(draft.project) if draft.project else None
                at = places.setdefault((project, draft.text), len(lines))
                old = lines[at].memory if at < len(lines) else None
                if old is None and len(ids) >= MAX_MEMORIES:
                    raise UsageError(f"there is room for {MAX_MEMORIES:,} memories. Forget some")
                used[project] -= _always_cost(old)
                room = ALWAYS_TOKENS - used[project]
                memory = replace(old or _new(draft, ids), always=_is_always(draft, old, room))
                used[project] += _always_cost(memory)
                ids.add(memory.id)
                if memory != old:
                    lines[at : at + 1] = [file.line_of(memory)]
                added.append(Added(memory, old is None))
        return added

    def all(self, *, everywhere: bool = False) -> list[Memory]:
        """The oldest first. With `everywhere`, other projects' too."""
        found = file.memories_in(file.read(self.storage.path))
        return [memory for memory in found if everywhere or memory.project in self.scopes]

    def search(self, query: str, limit: int = 10) -> list[Memory]:
        """Those that share a word with the query, the best first."""
        if not query.strip():
            raise UsageError("give some words to search for")
        limit = min(limit, MAX_MEMORIES)
        return self.storage.ask(lambda index: index.search(query[:10_000], self.scopes, limit))

    def forget(self, *ids: str) -> list[Memory]:
        """All of them, or none if one is unknown."""
        wanted = set(ids)
        with self.storage.changing() as lines:
            gone = [memory for memory in file.memories_in(lines) if memory.id in wanted]
            if unknown := wanted - {memory.id for memory in gone}:
                raise UsageError(
                    f"there is no memory {min(unknown)[:40]!r}. Give its id, as listed"
                )
            lines[:] = [line for line in lines if not _is_among(line, wanted)]
        return gone

    def move(self, old: Path | str) -> list[Memory]:
        """Make the memories of a project that was at `old` this project's."""
        source, project = encode_path(Path(old).resolve()), self.project
        moved = []
        with self.storage.changing() as lines:
            for at, (_, memory, _) in enumerate(lines):
                if memory and memory.project == source:
                    moved.append(
                        replace(memory, project=encode_path(project), inode=project.stat().st_ino)
                    )
                    lines[at] = file.line_of(moved[-1])
            if not moved:
                raise UsageError(
                    f"{shown_path(source)} has no memories. `refold memory list --all` shows whose"
                )
        return moved

    def warnings(self) -> list[str]:
        """Damage, and memories that seem to have been left behind by a move."""
        return self.storage.ask(self.warnings_from)

    def warnings_from(self, index: Index) -> list[str]:
        found = [damage] if (damage := index.damage()) else []
        names = {folder.name for folder in self._folders}
        inodes = {str(folder.stat().st_ino) for folder in self._folders}
        # Names and inodes are both reused, so a likeness is never enough to share the memories.
        for project, inode in index.projects().items():
            is_alike = inode in inodes or os.path.basename(project) in names
            if is_alike and not os.path.exists(decode_path(project)):
                old = shown_path(project)
                found.append(
                    f"{old} has memories, and is gone. If it is this project, "
                    f"`refold memory move {shlex.quote(old)}` brings them here"
                )
        return found

    @cached_property
    def _secrets(self) -> Secrets:
        own = settings.load(self._home.folder, {})
        return Keys(self._environment, self._here, self._home, own).secrets


def _new(draft: NewMemory, taken: set[str]) -> Memory:
    # Random, so that an id in a log says nothing of a text that was purged.
    memory_id = os.urandom(4).hex()
    while memory_id in taken:
        memory_id = os.urandom(4).hex()
    project = draft.project
    return Memory(
        id=memory_id,
        text=draft.text,
        project=encode_path(project) if project else None,
        saved=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        inode=project.stat().st_ino if project and os.path.exists(project) else None,
    )


def _is_always(draft: NewMemory, old: Memory | None, room: int) -> bool:
    fits = estimate_tokens(draft.text) <= room
    if draft.always is None:
        return old.always if old else fits and relevance.is_general(draft.text)
    if draft.always and not fits:
        raise UsageError(
            f"memories that are always recalled may take {ALWAYS_TOKENS} tokens in all. "
            "Forget one, or put long instructions in AGENTS.md"
        )
    return draft.always


def _always_cost(memory: Memory | None) -> int:
    return estimate_tokens(memory.text) if memory and memory.always else 0


def _always_tokens(lines: Iterable[MemoryLine]) -> Counter[str | None]:
    used = Counter[str | None]()
    for memory in file.memories_in(lines):
        used[memory.project] += _always_cost(memory)
    return used


def _is_among(line: MemoryLine, ids: set[str]) -> bool:
    """A repeated line counts too: it would take the place of the one that goes."""
    if line.memory:
        return line.memory.id in ids
    own = re.search(rb'"id":\s*"(\w{8})"', line.raw)
    return bool(own and own[1].decode() in ids)
