"""Decide whether a complete reply can be used as an answer or a summary."""

from collections.abc import Sequence

from refold.events.values import Part, Text, ToolCall, ToolSpec
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.markup import has_leaked_call


def check_usable(parts: Sequence[Part], stop: str | None, tools: Sequence[ToolSpec]) -> None:
    """Raise `Failure` if the reply has nothing to show or run."""
    if any(isinstance(part, ToolCall) for part in parts):
        return
    text = "".join(part.text for part in parts if isinstance(part, Text))
    if has_leaked_call(text, [tool.name for tool in tools]):
        raise Failure("empty", "the model wrote a tool call as text")
    if text.strip():
        return
    if stop == "length":
        raise Failure("bad_request", "the model reached its output limit before it answered")
    raise Failure("empty", "the model gave no answer" + (", only reasoning" if parts else ""))


def check_summary(parts: Sequence[Part], stop: str | None, tools: Sequence[ToolSpec]) -> None:
    """Raise `Failure` unless the reply is complete text, since it will replace the history."""
    if stop != "end" or any(isinstance(part, ToolCall) for part in parts):
        raise Failure("empty", "the model did not write a complete summary")
    check_usable(parts, stop, tools)
