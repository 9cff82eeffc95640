"""The status of an MCP server, in types that do not need the `mcp` package."""

from typing import Literal

from msgspec import Struct

from refold.events.secrets.masking import Secrets
from refold.events.values import ToolSpec

State = Literal["ready", "starting", "failed", "not started", "skipped", "disabled"]

_KEPT_BYTES = 2**16
_LAST_LINES, _LAST_CHARS = 10, 2000


class McpPrompt(Struct, frozen=True):
    name: str
    description: str
    arguments: dict[str, bool]  # Whether each is required.

    @property
    def usage(self) -> str:
        return " ".join(f"{k}=…" if needed else f"[{k}=…]" for k, needed in self.arguments.items())


class ServerCapabilities(Struct, frozen=True):
    tools: dict[str, ToolSpec]
    prompts: tuple[McpPrompt, ...]
    instructions: str
    notes: tuple[str, ...]  # These say what was left out.


class Status(Struct, frozen=True, kw_only=True):
    name: str
    source: str
    state: State
    failure: str = ""  # Includes the end of the server's stderr.
    notes: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    prompts: tuple[McpPrompt, ...] = ()


class Log:
    """The end of a server's stderr and log messages."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets, self._kept, self._is_cut = secrets, bytearray(), False

    def add(self, printed: bytes) -> None:
        self._kept += printed
        self._is_cut |= len(self._kept) > _KEPT_BYTES
        del self._kept[:-_KEPT_BYTES]

    @property
    def text(self) -> str:
        masked = self.secrets.mask(self._kept.decode(errors="replace"))
        # Drop the start, which may be the end of a key that was cut.
        return masked[self.secrets.longest :] if self._is_cut else masked

    @property
    def end(self) -> str:
        lines = list(dict.fromkeys(filter(str.strip, self.text.splitlines())))
        return "\n".join(lines[-_LAST_LINES:])[-_LAST_CHARS:]
