"""Add, search and forget memories. This is the public API of the feature."""

import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.files import decode_path, encode_path, shown_path
from refold.events.history import estimate_tokens
from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.store.session_lookup import folders_up, project_of
from refold.runtime.config import settings
from refold.runtime.features.memory.index import MemoryIndex
from refold.runtime.features.memory.storage import (
    MAX_MEMORIES,
    MAX_TEXT_BYTES,
    Memory,
    MemoryLine,
    MemoryStorage,
    damage_in,
    line_of,
    memories_in,
    parse,
)
from refold.runtime.project.keys import Keys

ALWAYS_TOKENS = 250  # The user has this budget, and each project has as much again.
# A general preference, which applies to any work though no prompt shares a word with it.
_PREFERENCE = re.compile(
    r"""(?:please\s+)?(?:always|never)\s
    | (?:please\s+)?(?:answer|reply|respond|speak|talk|call\s+me)\s
    | (?:please\s+)?keep\s+(?:your\s+)?(?:answers|replies|responses)\s
    | (?:please\s+|i\s+)?(?:use|prefer)\s+\S+(?:\s+(?:not|over|instead\s+of)\s+\S+)?$
    | 请?(?:总是|始终|永远|一律|叫我|回答|回复)
    | [^，。,]{0,4}用[^，。,]{1,8}(?:回答|回复|交流)
    """,
    re.IGNORECASE | re.VERBOSE,
)

Scope = Literal["project", "user"]


class NewMemory(NamedTuple):
    """A memory that has been checked and is ready to save."""

    text: str
    project: Path | None
    always: bool | None


class Added(NamedTuple):
    """The result of saving one memory. `is_new` is False if its text was there already."""

    memory: Memory
    is_new: bool


class Memories:
    """The user's own memories, and those of the project that contains `workspace`."""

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
        """The project's folder: the top of its repository, if it has one.

        Otherwise it is the nearest folder that has memories or sessions.
        """
        if os.path.lexists(self._folders[-1] / ".git"):
            return self._folders[-1]
        known = self.index().inodes
        nearest = next((folder for folder in self._folders if encode_path(folder) in known), None)
        return nearest or project_of(self._home, self._here)

    def add(self, text: str, *, scope: Scope = "project", always: bool | None = None) -> Memory:
        """Save a memory and return it.

        With `always`, it is recalled for every prompt. By default, that depends on whether the text
        reads like a general preference.
        """
        return self.add_all([self.draft(text, scope=scope, always=always)])[0].memory

    def draft(self, text: str, *, scope: Scope, always: bool | None = None) -> NewMemory:
        """Check a text for `add_all`. Raise UsageError if it is empty, too long or holds a key."""
        if scope not in ("project", "user"):
            raise UsageError(f"there is no scope {scope!r}", "Use project or user")
        text = text.replace("\r\n", "\n").strip().encode(errors="replace").decode()
        if not text:
            raise UsageError("there is nothing to remember", "Give a fact in a sentence or two")
        if len(text.encode()) > MAX_TEXT_BYTES:
            raise UsageError(
                f"a memory can have at most {MAX_TEXT_BYTES:,} bytes",
                "Split it, or put it in AGENTS.md",
            )
        if self._secrets.spans(text):
            raise UsageError(
                "that holds a key, so it was not saved", "Say where the key is instead"
            )
        return NewMemory(text, self.project if scope == "project" else None, always)

    def add_all(self, drafts: Iterable[NewMemory]) -> list[Added]:
        """Save all the memories in one write, or none. A text that exists is not added again."""
        added = []
        with self.storage.changing() as lines:
            places = {(m.project, m.text): at for at, (_, m, _) in enumerate(lines) if m}
            ids = {memory.id for memory in memories_in(lines)}
            used = _always_tokens(lines)
            for draft in drafts:
                project = encode_path(draft.project) if draft.project else None
                at = places.setdefault((project, draft.text), len(lines))
                old = lines[at].memory if at < len(lines) else None
                if old is None and len(ids) >= MAX_MEMORIES:
                    raise UsageError(f"there is room for {MAX_MEMORIES:,} memories", "Forget some")
                used[project] -= _always_cost(old)
                room = ALWAYS_TOKENS - used[project]
                memory = replace(old or _new(draft, ids), always=_is_always(draft, old, room))
                used[project] += _always_cost(memory)
                ids.add(memory.id)
                if memory != old:
                    lines[at : at + 1] = [line_of(memory)]
                added.append(Added(memory, old is None))
        return added

    def all(self, *, everywhere: bool = False) -> list[Memory]:
        """Return the memories, oldest first. With `everywhere`, include those of other projects."""
        found = self.index().memories
        return [memory for memory in found if everywhere or memory.project in self.scopes]

    def search(self, query: str, limit: int = 10) -> list[Memory]:
        """Return the memories that share a word with the query, the best match first."""
        if not query.strip():
            raise UsageError("give some words to search for")
        limit = min(limit, MAX_MEMORIES)
        return self.index().search(query[:10_000], self.scopes, limit)

    def forget(self, *ids: str) -> list[Memory]:
        """Delete memories by id and return them. If one id is unknown, delete none."""
        wanted = set(ids)
        with self.storage.changing() as lines:
            gone = [memory for memory in memories_in(lines) if memory.id in wanted]
            if unknown := wanted - {memory.id for memory in gone}:
                raise UsageError(
                    f"there is no memory {min(unknown)[:40]!r}", "Give its id, as listed"
                )
            lines[:] = [line for line in lines if not _is_among(line, wanted)]
        return gone

    def move(self, old: Path | str) -> list[Memory]:
        """Give this project the memories of a project that was at `old`, and return them."""
        source, project = encode_path(Path(old).resolve()), self.project
        moved = []
        with self.storage.changing() as lines:
            for at, (_, memory, _) in enumerate(lines):
                if memory and memory.project == source:
                    moved.append(
                        replace(memory, project=encode_path(project), inode=project.stat().st_ino)
                    )
                    lines[at] = line_of(moved[-1])
            if not moved:
                raise UsageError(
                    f"{shown_path(source)} has no memories",
                    "`refold memory list --all` shows the projects that have some",
                )
        return moved

    def index(self) -> MemoryIndex:
        """Return the index of all memories. It is rebuilt only when the file has changed."""
        return _index_of(self.storage.read(), self.storage.path)

    def warnings(self) -> list[str]:
        """Describe damaged lines, and memories that a moved project seems to have left behind."""
        index = self.index()
        found = [index.damage] if index.damage else []
        names = {folder.name for folder in self._folders}
        inodes = {folder.stat().st_ino for folder in self._folders}
        # Names and inodes are both reused, so a match only leads to a suggestion.
        for project, inode in index.inodes.items():
            is_alike = inode in inodes or os.path.basename(project) in names
            if is_alike and not os.path.exists(decode_path(project)):
                old = shown_path(project)
                found.append(
                    f"{old} has memories but no longer exists. If it is this project, "
                    f"`refold memory move {shlex.quote(old)}` brings them here"
                )
        return found

    @cached_property
    def _secrets(self) -> Secrets:
        own = settings.load(self._home.folder, {})
        return Keys(self._environment, self._here, self._home, own).secrets.with_patterns()


def _new(draft: NewMemory, taken: set[str]) -> Memory:
    # The id is random, so that a log that names it reveals nothing about a purged text.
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
        return old.always if old else fits and bool(_PREFERENCE.match(draft.text))
    if draft.always and not fits:
        raise UsageError(
            f"memories that are always recalled may take {ALWAYS_TOKENS} tokens in all",
            "Forget one, or put long instructions in AGENTS.md",
        )
    return draft.always


def _always_cost(memory: Memory | None) -> int:
    return estimate_tokens(memory.text) if memory and memory.always else 0


def _always_tokens(lines: Iterable[MemoryLine]) -> Counter[str | None]:
    used = Counter[str | None]()
    for memory in memories_in(lines):
        used[memory.project] += _always_cost(memory)
    return used


def _is_among(line: MemoryLine, ids: set[str]) -> bool:
    """Return whether a line has one of the ids.

    A damaged or repeated line counts too, since it could replace the line that is deleted.
    """
    if line.memory:
        return line.memory.id in ids
    own = re.search(rb'"id":\s*"(\w{8})"', line.raw)
    return bool(own and own[1].decode() in ids)


@lru_cache(maxsize=1)
def _index_of(content: bytes, path: Path) -> MemoryIndex:
    lines = parse(content, path)
    return MemoryIndex(memories_in(lines), damage_in(lines, path))
