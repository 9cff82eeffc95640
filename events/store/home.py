"""Locates the files in $REFOLD_HOME, and finds the log that a session's name refers to."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from refold.events.errors import UsageError
from refold.events.files import encode_path
from refold.events.lazy_regex import lazy_regex
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.disk import mapped

if TYPE_CHECKING:
    from refold.events.store.backups import BackupStore

_STRING = rb'("(?:[^"\\\n]|\\.)*+")'
_WORKSPACE = lazy_regex(rb'"workspace":' + _STRING)
_WORKTREE = lazy_regex(rb'"workspace":%b,"project":%b,"worktree":true' % (_STRING, _STRING))
_TEXT = lazy_regex(rb'"text":"((?:[^"\\\n]|\\u....|\\[^u]){0,400})')
_NAME = lazy_regex(rb'"name":' + _STRING)
_PARENT = lazy_regex(rb'\{"type":"(?:session_started".{0,200}?|imported".*?)"parent":"(\w+)"')
_LONGEST_RECALLED = 2**18


class SessionSummary(Struct, frozen=True):
    session: str
    workspace: str | None  # None when the log is too damaged to tell.
    title: str  # The session's name, or else its first prompt.
    updated: float
    size: int
    parent: str = ""  # The parent session's id, if this is a subagent.
    worktree_of: str = ""  # Set if the workspace is a worktree of this project.

    def is_listed_in(self, project: Path | None) -> bool:
        """Return whether this is a session of `project`, or with None of any project.

        A log that cannot say where it belongs is listed everywhere. A subagent is never listed.
        """
        places = (self.workspace, self.worktree_of)
        return not self.parent and (not project or None in places or encode_path(project) in places)


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sessions = folder / "sessions"
        self.blobs = BlobStore(folder / "blobs")
        self.copies = folder / "copies"
        self.memories = folder / "memory" / "memories.jsonl"

    @cached_property
    def backups(self) -> "BackupStore":
        from refold.events.store.backups import BackupStore

        return BackupStore(self.folder / "backups")

    @classmethod
    def named_in(cls, environment: Mapping[str, str]) -> "Home":
        return cls(Path(environment.get("REFOLD_HOME") or "~/.refold").expanduser().resolve())

    def log_path(self, session: str) -> Path:
        return self.sessions / f"{session}.jsonl"

    def copy_record(self, folder: Path) -> Path:
        """The file that exists if `folder` is a worktree, or was made by `fork --into`."""
        return self.copies / f"{digest_of(os.fsencode(folder))[:32]}.json"

    def text_cache(self, session: str) -> Path:
        """The file that holds a session's searchable text. It can be rebuilt from the log."""
        return self.folder / "cache" / "sessions" / session

    def keeps(self, log: Path) -> bool:
        """Return whether a log is in this home folder. Any other log may be someone else's."""
        return log.parent in (self.sessions, self.sessions.resolve())

    def new_log_path(self) -> Path:
        # The whole id is random, so that a short prefix is enough to name a session.
        return self.log_path(os.urandom(6).hex())

    def logs(self) -> list[Path]:
        """Return the path of every log, newest first."""
        written_ns = {}
        for path in self.sessions.glob("*.jsonl"):
            with suppress(FileNotFoundError):  # It was just deleted, or is a broken link.
                written_ns[path] = path.stat().st_mtime_ns
        return sorted(written_ns, key=written_ns.__getitem__, reverse=True)

    def summaries(self, workspace: Path | None = None) -> Iterator[SessionSummary]:
        """Yield the sessions of one project or of all, newest first, without subagents."""
        for summary in filter(None, map(summarise, self.logs())):
            if summary.is_listed_in(workspace):
                yield summary

    def find(self, name: str, workspace: Path) -> Path:
        """Return the log that `name` refers to: an id, a unique prefix of one, `last` or a path."""
        if name == "last":
            return self._latest(workspace)
        if os.sep in name or name.endswith(".jsonl"):
            if not os.path.isfile(path := workspace / os.path.expanduser(name)):
                raise UsageError(f"there is no log at {name}. `refold sessions` lists sessions")
            return path.resolve()
        matches = [path for path in self.sessions.glob("*.jsonl") if path.stem.startswith(name)]
        matches = [path for path in matches if path.stem == name] or matches
        if not matches or not name:
            raise UsageError(f"there is no session {name!r}. `refold sessions --all` lists them")
        if len(matches) > 1:
            some = ", ".join(sorted(path.stem for path in matches)[:5])
            raise UsageError(f"{name!r} fits {len(matches)} sessions ({some}). Give more of the id")
        return matches[0]

    def _latest(self, workspace: Path) -> Path:
        fallbacks = []
        for summary in self.summaries(workspace):
            if summary.workspace and summary.title:
                return self.log_path(summary.session)
            fallbacks.append(summary)
        # Prefer a session with no prompt yet, as in a terminal that was just opened. Otherwise
        # return a damaged log, since opening it reports the damage.
        if best := min(fallbacks, key=lambda each: each.workspace is None, default=None):
            return self.log_path(best.session)
        raise UsageError(
            f"there is no session in {workspace} yet. Start one with `refold`, "
            "or find another folder's with `refold sessions --all`"
        )


def signature_of(log: Path) -> Path:
    """Return the file that holds a log's signature, if it has one."""
    return log.with_name(f"{log.name}.sig")


def summarise(path: Path) -> SessionSummary | None:
    with suppress(OSError):  # It was just deleted.
        status = path.stat()
        return _summarise(path, status.st_mtime, status.st_ino, status.st_size)
    return None


@lru_cache(maxsize=4096)  # Finding `last` reads the newest logs more than once.
def _summarise(path: Path, updated: float, *version: int) -> SessionSummary | None:
    """Summarise a log by searching its bytes, which is much quicker than parsing it.

    Quotes inside a JSON string are escaped, so logged text can never match these patterns.
    """
    try:
        with mapped(path) as log:
            if (end := log.rfind(b"\n")) < 0:
                return None  # The log has no complete event.
            start = max(0, log.find(b"{"))  # Find the start, fork or import that began it.
            for kind in (b"forked", b"imported"):
                start = max(start, log.rfind(b'{"type":"%b"' % kind, start, end))
            bound = max(start, log.rfind(b'{"type":"session_resumed"', start, end))
            workspace = _WORKSPACE.search(log, bound, end)
            prompt = log.find(b'{"type":"user_message"')
            first = _TEXT.search(log, prompt) if prompt >= 0 else None
            named = log.rfind(b'{"type":"session_named"', 0, end)
            name = _NAME.search(log, named, end) if named >= 0 else None
            title = name[1] if name else b'"%b"' % first[1] if first else b'""'
            parent = _PARENT.match(log, start)
            copy = _WORKTREE.search(log, 0, log.find(b"\n"))
            origin = copy[2] if copy and workspace and copy[1] == workspace[1] else b'""'
            return SessionSummary(
                session=path.stem,
                workspace=_string(workspace[1]) if workspace else None,
                title=" ".join((_string(title) or "").split()),
                updated=updated,
                size=len(log),
                parent=parent[1].decode() if parent else "",
                worktree_of=_string(origin) or "",
            )
    except (OSError, ValueError):  # It was just deleted, or is empty.
        return None


def prompts_in(path: Path) -> Iterator[str]:
    """Yield the user's prompts on all branches, newest first, without parsing the whole log."""
    with suppress(OSError, ValueError), mapped(path) as log:
        start = len(log)
        while (start := log.rfind(b'\n{"type":"user_message"', 0, start)) >= 0:
            if (end := log.find(b"\n", start + 1, start + _LONGEST_RECALLED)) >= 0:
                yield msgspec.json.decode(log[start:end], type=_Said).text


class _Said(Struct):
    text: str


def _string(quoted: bytes) -> str | None:
    try:
        return str(json.loads(quoted.decode(errors="ignore")))
    except ValueError:
        return None
