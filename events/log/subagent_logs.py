"""Find a session's subagents and their logs, which are in the same folder as its own."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.log.lines import HashChain
from refold.events.log.reader import LogReader, events_of_type
from refold.events.store.home import summarise

SESSION_ID = re.compile("[0-9a-f]{12}")


class Member(Struct, frozen=True):
    """A subagent. One that was stopped and later continued still counts once."""

    task: str
    role: str
    seq: int  # The number of the parent's first `task_started` event for it.
    named: str  # Its id in the parent's events.
    session: str  # Its id in this home folder, which an import changes.
    log: Path | None = None  # None if it is missing.
    ends: tuple[ev.TaskFinished, ...] = ()

    @property
    def label(self) -> str:
        return f"task {self.task} ({self.role}, subagent {self.session})"


def subagents(log: Path) -> list[Member]:
    """Return the subagents of all branches, oldest first, including those a fork inherited."""
    found: dict[str, Member] = {}
    renamed: dict[str, str] = {}
    for event in events_of_type(log, "task_started|task_finished|forked|imported"):
        match event:
            case ev.TaskStarted(session=name) if name not in found:
                found[name] = Member(event.task, event.role, event.seq, name, name)
            case ev.TaskFinished(session=name) if name in found:
                found[name] = replace(found[name], ends=(*found[name].ends, event))
            case ev.Forked() | ev.Imported():
                renamed |= event.subagents
    members = []
    for name, member in found.items():
        session = renamed.get(name, name)
        members.append(replace(member, session=session or name, log=_subagent_log(log, session)))
    return members


def lead_of(log: Path) -> Path:
    """Return the log of a subagent's parent if that exists, and otherwise `log` itself."""
    summary = summarise(log)
    parent = summary and summary.parent and log.with_name(f"{summary.parent}.jsonl")
    return parent if parent and parent.is_file() else log


def heads_of(log: Path) -> Iterator[str]:
    """Yield the head of the hash chain after each event."""
    chain = HashChain()
    for _, line in LogReader(log).with_lines():
        chain.accept(line)
        yield chain.head


def _subagent_log(parent: Path, session: str) -> Path | None:
    """Return a subagent's log. A forged id must not lead to another file or session."""
    if not SESSION_ID.fullmatch(session):
        return None
    log = parent.with_name(f"{session}.jsonl")
    summary = summarise(log) if log != parent and log.is_file() else None
    return log if summary and summary.parent else None
