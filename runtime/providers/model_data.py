"""Look up a model's limits and prices in models.jsonl, which scripts/update_models.py generates.

A lookup searches the file's bytes and decodes one line, so start-up does not pay for its size.
"""

import os
import re
from functools import cache, lru_cache

import msgspec
from msgspec import Struct

ANY_MAKER = "*"  # The section name that searches the models of every maker.
_MAKERS = ("anthropic", "openai", "gemini", "deepseek", "zai", "moonshot", "minimax", "xai")
_RENAMED = {("deepseek", "deepseek-v4-flash"): "deepseek-flash"}  # Old ids that still work.
# A dated snapshot, or a way of routing on OpenRouter, shares the row of the plain id.
_SUFFIX = r"(-\d{8}|-\d{4}-\d\d-\d\d|:nitro|:floor|:exacto)$"


class Row(Struct, frozen=True, array_like=True):
    section: str
    id: str
    window: int
    max_output: int  # Zero for an embedding model.
    vision: bool
    efforts: str
    # Each has the prompt size above which it applies, then the four prices of `Prices`.
    tiers: tuple[tuple[int, float, float, float, float], ...]


@lru_cache(maxsize=256)
def find(section: str, model_id: str) -> Row | None:
    if section == ANY_MAKER:
        return next(filter(None, (find(maker, model_id) for maker in _MAKERS)), None)
    if not section:
        return None
    model_id = _RENAMED.get((section, model_id), model_id)
    return _exact(section, model_id) or _exact(section, re.sub(_SUFFIX, "", model_id))


@cache
def as_of() -> str:
    return str(msgspec.json.decode(_line_at(0))["as_of"])


def _exact(section: str, model_id: str) -> Row | None:
    start = _content().find(f'\n["{section}","{model_id}",'.encode(errors="replace"))
    return msgspec.json.decode(_line_at(start + 1), type=Row) if start >= 0 else None


def _line_at(start: int) -> bytes:
    return _content()[start : _content().index(b"\n", start)]


@cache
def _content() -> bytes:
    with open(os.path.join(os.path.dirname(__file__), "models.jsonl"), "rb") as file:
        return file.read()
