"""Separate reasoning that arrives inside the answer's text, as in `<think>…</think>`.

Servers send it that way when they run a reasoning model without a parser for its output.
"""

import re
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from refold.events.lazy_regex import lazy_regex
from refold.events.values import Part, Reasoning, Text
from refold.runtime.providers.markup import without_code

IN_TAGS = "<think>"  # The `Reasoning.field` of reasoning that came in tags.

_CLOSING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
}
# Some chat templates put the opening tag in the prompt, so the reply has only the closing one.
_LONE_CLOSING_TAG = lazy_regex(r"(?:^|(?<=\S))</think>[ \t]*$", re.MULTILINE)
_MAX_LEADING_CHARS = 200


def split_think_tags(parts: list[Part]) -> list[Part]:
    """Turn tagged reasoning at the start of the reply's text into a `Reasoning` part."""
    for index, part in enumerate(parts):
        if isinstance(part, Text) and part.text.strip():
            thought, answer = _split(part.text)
            if answer == part.text:
                break
            reasoning = [Reasoning(thought.strip(), field=IN_TAGS)] if thought.strip() else []
            rest = replace(part, text=answer.lstrip())
            return [*parts[:index], *reasoning, rest, *parts[index + 1 :]]
    return parts


def _split(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer."""
    start = text.lstrip()
    if opening := _opening_tag(start):
        thought, closing, answer = start.removeprefix(opening).partition(_CLOSING_TAGS[opening])
        # "<think> is a tag" and "<think> and </think> are tags" are sentences about the markup.
        is_sentence = thought.startswith(" ") and (not closing or len(thought.split()) == 1)
        return ("", text) if is_sentence else (thought, answer)
    if "</think>" in text:
        prose = without_code(text)
        found = _LONE_CLOSING_TAG.search(prose)
        if found and IN_TAGS not in prose[: found.start()]:
            return text[: found.start()], text[found.end() :]
    return "", text


def _opening_tag(text: str) -> str | None:
    return next((tag for tag in _CLOSING_TAGS if text.startswith(tag)), None)


class ThinkTagRouter:
    """Sends streamed text to the reasoning channel while it is inside an opening pair of tags.

    This only affects the live display. `split_think_tags` decides what the reply holds.
    """

    def __init__(self, on_delta: Callable[[Literal["text", "reasoning"], str], None]) -> None:
        self.is_active = True  # False once the rest is known to be plain text.
        self._on_delta = on_delta
        self._pending = ""  # Text that may be the first part of a tag.
        self._closing_tag = ""

    def add(self, piece: str) -> None:
        self._pending += piece
        if not self._closing_tag:
            start = self._pending.lstrip()
            if opening := _opening_tag(start):
                self._closing_tag = _CLOSING_TAGS[opening]
                self._pending = start.removeprefix(opening)
            else:
                may_be_a_tag = any(tag.startswith(start) for tag in _CLOSING_TAGS)
                if not may_be_a_tag or len(self._pending) > _MAX_LEADING_CHARS:
                    self.flush()
                return
        thought, closing, answer = self._pending.partition(self._closing_tag)
        if closing:
            self._send("reasoning", thought)
            self._pending, self._closing_tag = answer.lstrip(), ""
            self.flush()
        else:
            cut = thought.rfind(self._closing_tag[0])
            if cut < 0 or not self._closing_tag.startswith(thought[cut:]):
                cut = len(thought)
            self._send("reasoning", thought[:cut])
            self._pending = thought[cut:]

    def flush(self) -> None:
        self._send("reasoning" if self._closing_tag else "text", self._pending)
        self._pending, self.is_active = "", False

    def _send(self, channel: Literal["text", "reasoning"], text: str) -> None:
        if text:
            self._on_delta(channel, text)
