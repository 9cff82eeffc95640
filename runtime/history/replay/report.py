"""The result of a replay."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

# Receives the event number and command of each call before it runs.
OnCall = Callable[[int, str], None]
Kind = Literal["decision", "result", "files", "log", "wording", "output"]
SERIOUS: frozenset[Kind] = frozenset({"decision", "result", "files", "log"})


class Difference(Struct):
    """The first difference of one kind."""

    kind: Kind
    seq: int
    summary: str
    diff: str
    count: int = 1  # How many of this kind the session has.
    task: str = ""  # Set if `seq` is in a subagent's log.
    subagent: str = ""  # That subagent's session id.


class RerenderedRequest(Struct, frozen=True):
    """One request, rendered for another model."""

    seq: int
    model: str
    wire: str
    size: int
    sha256: str
    extends: bool  # Whether it starts with the previous request, so that a cache could hit.
    fits: bool  # Whether it fits in that model's context window.
    task: str = ""


class ReplayReport(Struct):
    decisions: int = 0  # These three count what was compared.
    requests: int = 0
    calls: int | None = None  # None unless they were run again.
    differences: list[Difference] = []
    notes: list[str] = []  # What could not be compared, and why.
    translations: list[RerenderedRequest] = []
    subagents: int = 0

    def add(self, kind: Kind, seq: int, summary: str, diff: Callable[[], str] = str) -> None:
        """Count a difference. Diffs are costly, so only the first of each kind gets one."""
        if first := next((found for found in self.differences if found.kind == kind), None):
            first.count += 1
        else:
            self.differences.append(Difference(kind, seq, summary, diff()))
            self.differences.sort(key=lambda found: (found.kind not in SERIOUS, found.seq))

    def include(self, own: "ReplayReport", task: str, subagent: str) -> None:
        """Add a subagent's report. Call this after the session's own differences are added."""
        self.subagents += 1
        self.decisions += own.decisions
        self.requests += own.requests
        if own.calls is not None:
            self.calls = (self.calls or 0) + own.calls
        self.differences += (replace(d, task=task, subagent=subagent) for d in own.differences)
        self.differences.sort(key=lambda found: found.kind not in SERIOUS)
        self.notes += (f"Task {task}: {note}" for note in own.notes if note not in self.notes)
        self.translations += (replace(each, task=task) for each in own.translations)

    def passes(self, *, strict: bool = False) -> bool:
        return not any(strict or found.kind in SERIOUS for found in self.differences)
