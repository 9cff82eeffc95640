"""One branch of a conversation, in a form that is the same for all programs.

Times are milliseconds since 1970. Entries compare by identity, so that one can refer to another.
"""

from typing import Literal

from msgspec import Struct, field

from refold.events.types import Outcome, Stop
from refold.events.values import PatchedFile, Reasoning, Text, ToolCall, Usage, Wire


class ImportedModel(Struct, frozen=True):
    """The model that wrote a reply, as the other program names it."""

    provider: str
    model: str
    wire: Wire
    effort: str = ""


class ImportedResult(Struct):
    ts: int
    output: str
    outcome: Outcome = "ok"
    exit_code: int | None = None
    files: tuple[PatchedFile, ...] = ()
    note: str = ""


class ImportedCall(Struct, eq=False):
    request: ToolCall
    command: str | None = None
    result: ImportedResult | None = None
    hidden: bool = False  # Its result was kept from the model.


class ImportedEntry(Struct, eq=False, kw_only=True):
    ts: int
    hidden: bool = False  # It was kept from the model.


class ImportedPrompt(ImportedEntry, kw_only=True):
    text: str


class ImportedContext(ImportedEntry, kw_only=True):
    """Context that the model received and the user did not type."""

    text: str


class ImportedReply(ImportedEntry, kw_only=True):
    speaker: ImportedModel
    said: list[Reasoning | Text] = field(default_factory=list)
    calls: list[ImportedCall] = field(default_factory=list)
    stop: Stop = "end"
    usage: Usage = Usage()
    cost: float | None = None
    error: str = ""  # If set, the request failed, and what it `said` is not part of the history.

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.said if isinstance(part, Text))


class Interruption(ImportedEntry, kw_only=True):
    pass


class Compaction(ImportedEntry, kw_only=True):
    summary: str
    keep: list[ImportedEntry] = field(default_factory=list)
    trigger: Literal["manual", "threshold"] = "threshold"
    usage: Usage = Usage()
    cost: float | None = None


class ImportedTranscript(Struct, kw_only=True):
    origin: str  # The program.
    session: str = ""
    folder: str = ""
    entries: list[ImportedEntry] = field(default_factory=list)


class Pairing:
    """Matches calls with results, which may come in either order. Ids may be reused."""

    def __init__(self) -> None:
        self.calls: dict[str, ImportedCall] = {}
        self._early: dict[str, ImportedResult] = {}

    def add_call(self, call: ImportedCall) -> ImportedCall:
        self.calls[call.request.id] = call
        call.result = self._early.pop(call.request.id, None)
        return call

    def add_result(self, call_id: str, result: ImportedResult) -> None:
        if call := self.calls.get(call_id):
            # A second result is a placeholder from a resume that missed the first.
            call.result = call.result or result
        else:
            self._early.setdefault(call_id, result)

    @property
    def has_strays(self) -> bool:
        return bool(self._early)
