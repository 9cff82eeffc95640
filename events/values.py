"""Defines the values that events carry."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

# The bounds are needed because JSON can express numbers that are too large for a float.
Count = Annotated[int, Meta(ge=-(2**62), le=2**62)]

Wire = Literal["responses", "chat", "messages"]
Effort = Literal["off", "low", "high", "max"]
Role = Literal["explorer", "implementer", "reviewer", "tester"]


class Value(Struct, frozen=True, omit_defaults=True):
    pass


class Model(Value, frozen=True, kw_only=True):
    """Describes a model fully enough that a log's requests can be rendered without the settings."""

    provider: str
    id: str
    wire: Wire
    base_url: str
    effort: Effort
    window: Count
    max_output: Count
    options: dict[str, Any] = {}  # Top-level request fields, such as the effort.
    summary_options: dict[str, Any] = {}  # These replace `options` in a request for a summary.
    freeform_tools: bool = False
    # Set if the provider needs reasoning in every earlier reply. It is sent for those that had
    # none.
    reasoning_filler: str | None = None
    signed_reasoning: bool = False  # It only accepts reasoning that it signed or encrypted.
    bound_signatures: bool = False  # A signature also covers everything before it.
    vision: bool = False
    # Overrides the API's usual field for the output limit. "" means that no limit is sent.
    max_output_field: str | None = None
    developer_prompt: bool = False  # The system prompt goes first in the history, as `developer`.
    cache_marks: bool = False
    cache_key: bool = False
    summary_max_output: Count | None = None  # Replaces the usual output limit of a summary.
    alternating_roles: bool = False  # User and assistant messages must take turns.
    tools_in_input: bool = False  # Tools are declared in the history's first item.
    eager_tool_input: bool = False  # Asks Claude to stream a call's arguments as it writes them.
    stream_options: bool = True  # False if the server rejects that field of Chat Completions.
    short_call_ids: bool = False  # A call's id must be nine letters and digits.
    # The `extra_content` to send with calls that another model made, where it is required.
    call_extra_filler: dict[str, Any] = {}
    limits_assumed: bool = False  # The window is a guess, so the server is asked for the real one.
    # What the server has rejected, and requests now leave out: blob hashes and tool names.
    rejected_images: tuple[str, ...] = ()
    rejected_tools: tuple[str, ...] = ()
    # Set when the user gave `base_url`. That only applies while the provider's address is this one.
    usual_url: str | None = None

    @property
    def name(self) -> str:
        return f"{self.provider}/{self.id}"


class ToolSpec(Value, frozen=True, kw_only=True):
    name: str
    description: str
    parameters: dict[str, Any]
    # If set, the tool takes raw text where the API allows it, and otherwise JSON with `input`.
    freeform: bool = False


class Text(Value, frozen=True, tag="text"):
    text: str
    item_id: str = ""  # Links the text to the encrypted reasoning before it.
    phase: str = ""  # OpenAI's: "commentary" or "final_answer".


class Reasoning(Value, frozen=True, tag="reasoning"):
    text: str
    # Signed or encrypted data. It is only valid for the model and API that made it.
    signature: str = ""
    id: str = ""
    redacted: bool = False
    bound_to: str = ""  # The hash of the history that the signature covers, where it does.
    # The Chat Completions field that it came in, unless that was `reasoning_content`.
    field: str = ""
    detail: dict[str, Any] = {}  # The rest of its entry in `reasoning_details`.


class ToolCall(Value, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: str  # Exactly as the model wrote them, so they may not be valid JSON.
    freeform: bool = False
    item_id: str = ""  # As in `Text`.
    extra: dict[str, Any] = {}  # Chat's `extra_content`, where Gemini puts its signature.

    @property
    def given(self) -> dict[str, Any]:
        """The arguments as a dict. It is empty unless they are a JSON object of valid text."""
        try:
            return msgspec.json.decode(self.arguments, type=dict[str, Any])
        except (ValueError, RecursionError):
            return {}

    @property
    def command(self) -> str | None:
        return command if isinstance(command := self.given.get("cmd"), str) else None


Part = Reasoning | Text | ToolCall


class Usage(Struct, frozen=True):
    input: Count = 0  # Includes cache reads and writes.
    cache_read: Count = 0
    cache_write: Count = 0
    output: Count = 0  # Includes reasoning.

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.output + other.output,
        )


class Estimate(Value, frozen=True, array_like=True):
    """What a request is likely to cost, for when the provider's own figures never arrive."""

    input: Count
    cache_read: Count
    input_cost: float | None  # US dollars. None if the price is unknown.
    output_price: float  # US dollars per million tokens.


class Quote(Value, frozen=True, array_like=True):
    """A reference to logged text, so that a logged request does not repeat that text."""

    seq: int
    field: str  # A dotted path into that event, or "printed" for all of a call's inline output.
    start: int = 0  # `start` and `stop` select a slice, in characters.
    stop: int | None = None
    raw: bool = False  # If set, the text is inserted as it is, without JSON escapes.
    base64: bool = False  # If set, the field is a blob's hash, and the blob is inserted in base64.


class Confinement(Struct, frozen=True):
    backend: str
    mode: str = "workspace-write"
    network: bool = False
    git: Literal["read-only", "writable", "restored", "none"] = "none"
    recorded: bool = False  # Each write to the workspace is recorded as it happens.
    writable: tuple[str, ...] = ()  # The folders outside the workspace that it could write.


class Shell(Value, frozen=True):
    """What the bash harness carries from one command to the next."""

    folder: str = "."  # Relative to the workspace, if it is inside it.
    # Those that commands changed, as "A=1", "export A=1" or "unset A". Values are not quoted. A
    # name stays beside its value, because masking and redaction recognise secrets by it.
    variables: tuple[str, ...] = ()
    workspace: str = ""  # The folder that paths in the variables refer to.


class Program(Value, frozen=True):
    """A program that a command started, once or many times."""

    path: str
    count: int
    examples: tuple[str, ...] = ()  # Its first few different command lines, masked and shortened.


class Trace(Value, frozen=True):
    """A summary of what a command did besides changing the project's files."""

    programs: tuple[Program, ...] = ()
    unlisted: int = 0  # The starts of further programs, past the limit of the list.
    denied_writes: tuple[str, ...] = ()
    denied_connections: tuple[str, ...] = ()
    reads: dict[str, tuple[str, ...]] | None = None  # Names by folder. None if not recorded.
    is_partial: bool = False  # A process did not let its memory be read.


class GitHead(Value, frozen=True):
    commit: str | None = None
    branch: str | None = None


class Reverted(Value, frozen=True):
    """What a revert reverses."""

    label: str  # For people, such as "turn 2".
    checkpoints: tuple[int, ...] = ()  # Their event numbers. Empty if single hunks were chosen.


class PatchedFile(Value, frozen=True):
    path: str
    action: Literal["added", "modified", "deleted", "moved"]
    added: int
    removed: int
    source: str | None = None


class PlanStep(Value, frozen=True):
    step: str
    status: Literal["pending", "in_progress", "completed"]


class Task(Value, frozen=True, kw_only=True):
    id: str
    role: str  # A `Role`, or the name of one that the user has defined.
    text: str
    after: tuple[str, ...] = ()  # The ids of the tasks whose results it needs.
    custom: Literal["", "reader", "writer"] = ""  # Set if the user has defined the role.

    @property
    def writes(self) -> bool:
        return self.custom == "writer" if self.custom else self.role in ("implementer", "tester")


class Image(Value, frozen=True):
    blob: str
    media_type: str
    name: str


class Stored(Value, frozen=True):
    """A reference to content in the blob store."""

    blob: str
    size: Count
