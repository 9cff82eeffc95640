"""Reads a few facts about a session by searching its log's bytes, so a long log costs little."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from refold.events.store.disk import mapped
from refold.events.types import ModelReplied, UserMessage

E = TypeVar("E", UserMessage, ModelReplied)

_FORK_PARENT = re.compile(rb'[^\n]{0,300}?"parent":"(\w+)"')
_LONGEST_LINE = 2**20


def forked_from(log: Path) -> str:
    """Return the id of the session that this one is a fork of, or an empty string."""
    with suppress(OSError, ValueError), mapped(log) as content:
        start = content.rfind(b'\n{"type":"forked"')
        if start >= 0 and (parent := _FORK_PARENT.match(content, start + 1)):
            return parent[1].decode()
    return ""


def last_exchange(log: Path) -> tuple[str, str]:
    """Return the latest prompt on any branch, and the model's last text after it."""
    if (prompt := next(_latest(log, b"user_message", UserMessage), None)) is None:
        return "", ""
    for reply in _latest(log, b"model_replied", ModelReplied):
        if reply.seq < prompt.seq or reply.text.strip():
            return prompt.text, reply.text if reply.seq > prompt.seq else ""
    return prompt.text, ""


def _latest(log: Path, tag: bytes, kind: type[E]) -> Iterator[E]:
    """Yield the events of one type, the latest first. It stops at one that is damaged."""
    with suppress(OSError, ValueError), mapped(log) as content:
        start = len(content)
        while (start := content.rfind(b'\n{"type":"%b"' % tag, 0, start)) >= 0:
            if (end := content.find(b"\n", start + 1, start + _LONGEST_LINE)) >= 0:
                yield msgspec.json.decode(content[start:end], type=kind)
