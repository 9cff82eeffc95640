"""Parse the fields at the top of a skill, a command, a rule or a role.

They look like YAML, but other agents accept much that YAML refuses, such as `description: Use when:
...`. Only top-level text is needed, so each field is read separately.
"""

import json
import re
from contextlib import suppress

_MARK = re.compile(r"(?m)^[ \t]*---[ \t]*$")
_KEY = re.compile(r"(?m)^([\w-]+)[ \t]*:")
_BLOCK = re.compile(r"[|>][+\d-]*[ \t]*(?:#.*)?\n")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+')(?: #.*)?""")
# Commas and spaces inside quotes, braces or parentheses do not end an item.
_ITEM = r"""\"([^"]*)"|'([^']*)'|((?:\{[^{}]*\}|\([^()]*\)|[^\s,])+)"""


def split(text: str) -> tuple[dict[str, str], str]:
    """Return the fields, each joined into one line, and the body. Raises ValueError."""
    text = text.strip()
    if not (opening := _MARK.match(text)):
        return {}, text
    if not (closing := _MARK.search(text, opening.end())):
        raise ValueError("its front matter has no closing ---")
    pieces = _KEY.split(text[opening.end() : closing.start()])
    fields = {key: _text(value) for key, value in zip(pieces[1::2], pieces[2::2], strict=True)}
    return fields, text[closing.end() :].strip()


def items(value: str) -> tuple[str, ...]:
    """Return the items of a field that is a list: `a, b`, `[a, b]`, or lines that start with -."""
    value = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    found = re.findall(_ITEM, value[:10_000])
    return tuple(item for each in found if (item := "".join(each)) not in ("-", ""))


def _text(value: str) -> str:
    value = re.sub(r"\n#.*", "", value).strip()
    if block := _BLOCK.match(value + "\n"):
        return " ".join(value[block.end() :].split())
    value = " ".join(value.split())
    if not (quoted := _QUOTED.fullmatch(value)):
        return value.partition(" # ")[0]
    if value[0] == "'":
        return quoted[1][1:-1].replace("''", "'")
    with suppress(ValueError):
        return " ".join(json.loads(quoted[1]).encode(errors="replace").decode().split())
    return quoted[1][1:-1]
