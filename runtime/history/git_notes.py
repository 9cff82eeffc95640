"""Read and write authorship notes in the Git AI format. See docs/annotate.md."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from refold.events.log.lines import is_too_intricate
from refold.events.store.blobs import digest_of
from refold.runtime.history.isolated_git import IsolatedGit
from refold.runtime.history.origin import QUOTED_MAX, Origin

REF = "refs/notes/ai"
SCHEMA = "authorship/3.0.0"
TOOL = "refold"
MAX_NOTE_BYTES = 64 * 2**20

_DIVIDER = re.compile(r"^---[ \t\r]*$", re.MULTILINE)
_RANGE = r"\d{1,10}(?:-\d{1,10})?"
_ITEM = re.compile(
    rf"[ \t]+(?P<key>\S+)[ \t]+(?P<lines>{_RANGE}(?:,{_RANGE})*+)[ \t\r]*\n"
    r'|"(?P<quoted>[^"]*+)"[ \t\r]*\n|(?P<path>\S.*)\n|[ \t\r]*\n'
)
_BLAMED = re.compile(rb"(?m)^([0-9a-f]{40,64}) (\d+) (\d+) (\d+)\n(?:.*\n)*?filename (.*)\n")


class Agent(Struct, frozen=True):
    tool: str = ""
    id: str = ""
    model: str = ""


class Note(Struct):
    """One commit's note. The metadata is kept as it came, so that unknown fields survive."""

    files: dict[str, dict[str, list[range]]]  # For each path, the lines of each key.
    metadata: dict[str, Any]

    @classmethod
    def empty(cls, commit: str) -> "Note":
        return cls({}, {"schema_version": SCHEMA, "base_commit_sha": commit, "prompts": {}})

    @classmethod
    def parse(cls, content: bytes) -> "Note":
        """Raise ValueError if the content is not a note of this format."""
        text = content.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")
        if len(content) > MAX_NOTE_BYTES or is_too_intricate(text):
            raise ValueError("it is too large")
        if not (dividers := list(_DIVIDER.finditer(text))):
            raise ValueError("it is not in the Git AI format")
        try:
            metadata = msgspec.json.decode(text[dividers[-1].end() :], type=dict[str, Any])
        except (ValueError, RecursionError):
            raise ValueError("its metadata is not a JSON object") from None
        if not str(metadata.get("schema_version")).startswith("authorship/3."):
            raise ValueError(f"its version is not {SCHEMA}")
        if not isinstance(metadata.setdefault("prompts", {}), dict):
            raise ValueError("its prompts are not a JSON object")
        return cls(_parse_files(text[: dividers[-1].start()]), metadata)

    def encode(self) -> bytes:
        lines = []
        for path, entries in self.files.items():
            # Quotes cannot hold a quote. Such a path came bare from another tool, and stays so.
            is_quoted = '"' not in path and re.search(r"\s|^---$", path)
            lines.append(f'"{path}"' if is_quoted else path)
            lines += (f"  {key} {','.join(map(_spelled, own))}" for key, own in entries.items())
        lines += ("---", json.dumps(self.metadata, indent=2, ensure_ascii=False), "")
        return "\n".join(lines).encode(errors="surrogateescape")

    def keys_of(self, path: str, wanted: range) -> dict[int, str]:
        """Return the key that claims each of the `wanted` lines of a file."""
        claims = [(own, key) for key, runs in self.files.get(path, {}).items() for own in runs]
        found: dict[int, str] = {}
        covered = wanted.start
        for own, key in sorted(claims, key=lambda claim: claim[0].start):
            # Each line is visited once, however many ranges overlap.
            found |= dict.fromkeys(range(max(own.start, covered), min(own.stop, wanted.stop)), key)
            covered = max(covered, own.stop)
        return found

    def origin_of(self, key: str, commit: str) -> Origin | None:
        """Return the session that a key stands for. A note does not tell its prompts apart."""
        try:
            record = msgspec.convert(self.metadata["prompts"].get(key), _Record)
        except msgspec.ValidationError:
            return None
        said = " / ".join(each.text for each in record.messages if each.type == "user")
        agent, prompt = record.agent_id, said[:QUOTED_MAX]
        return Origin(agent.id, 0, prompt, agent.model, agent.tool, "", None, 0, commit=commit)


class _Message(Struct):
    type: str = ""
    text: str = ""


class _Record(Struct):
    agent_id: Agent
    messages: list[_Message] = []


class Hunk(NamedTuple):
    """Consecutive lines of a file that one commit introduced."""

    commit: str
    path: str  # The file's path in that commit.
    then: range  # The line numbers in that commit.
    now: range


def key_of(session: str) -> str:
    return digest_of(f"{TOOL}:{session}".encode())[:16]


def ranges_of(numbers: Iterable[int]) -> list[range]:
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    return [range(run[0][1], run[-1][1] + 1) for run in (list(each) for _, each in runs)]


def note_blobs(git: IsolatedGit) -> dict[str, str]:
    """Return the id of the note of each commit that has one."""
    listed = map(str.split, git("notes", f"--ref={REF}", "list").decode().splitlines())
    return {commit: blob for blob, commit in listed}


def hunks_of(git: IsolatedGit, revisions: str, path: str) -> Iterator[Hunk]:
    """Say which commit introduced each line of a file, following renames as `git blame` does."""
    output = git("blame", "--incremental", revisions, "--", path)
    for commit, *numbers, name in _BLAMED.findall(output):
        then, now, count = map(int, numbers)
        if name.startswith(b'"'):  # Git quotes unusual names as C does.
            name = name[1:-1].decode("unicode_escape").encode("latin-1")
        lines = range(then, then + count), range(now, now + count)
        yield Hunk(commit.decode(), os.fsdecode(name), *lines)


def origins_in(git: IsolatedGit, path: str, problems: list[str]) -> dict[int, Origin]:
    """Return what the notes say of each line of a file at HEAD. A bad note adds to `problems`."""
    blobs, found = note_blobs(git), {}
    hunks = sorted(hunks_of(git, "HEAD", path), key=lambda hunk: hunk.commit)
    for commit, grouped in groupby(hunks, key=lambda hunk: hunk.commit):
        if commit not in blobs:
            continue
        try:
            note = Note.parse(git("cat-file", "blob", blobs[commit]))
        except ValueError as error:
            problems.append(f"the note of commit {commit[:10]} is skipped, because {error}")
            continue
        own = list(grouped)
        wanted = range(1, max(hunk.then.stop for hunk in own))
        keys = {name: note.keys_of(name, wanted) for name in {hunk.path for hunk in own}}
        origin_of = cache(partial(note.origin_of, commit=commit))
        for hunk in own:
            for then, now in zip(hunk.then, hunk.now, strict=True):
                if origin := origin_of(keys[hunk.path].get(then, "")):
                    found[now] = origin
    return found


def _parse_files(text: str) -> dict[str, dict[str, list[range]]]:
    files: dict[str, dict[str, list[range]]] = {}
    entries, at = None, 0
    while at < len(text):
        if not (item := _ITEM.match(text, at)) or (item["key"] and entries is None):
            raise ValueError("its list of lines is malformed")
        if path := item["quoted"] or (item["path"] or "").rstrip(" \t\r"):
            entries = files.setdefault(path, {})
        elif item["key"] and entries is not None:
            ends = (each.split("-") for each in item["lines"].split(","))
            own = entries.setdefault(item["key"], [])
            own += (range(int(each[0]), int(each[-1]) + 1) for each in ends)
        at = item.end()
    return files


def _spelled(lines: range) -> str:
    return str(lines.start) if len(lines) == 1 else f"{lines.start}-{lines.stop - 1}"
