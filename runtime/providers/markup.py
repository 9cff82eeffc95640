"""Recognise a tool call that a model wrote as text, and tell it from text about such markup.

Each model family has its own syntax for calls. The server should parse it, but sometimes passes it
on as the answer.
"""

import json
import re
from collections.abc import Collection

_NAME = r"[\w.:-]{1,100}+"
_BAR = r"[｜|]{1,3}"
# Each pattern needs the start of a payload too, so that a bare mention of a tag does not match.
_CALL_OPENINGS = (
    rf"<{_BAR}\s?DSML\s?{_BAR}\s?(?:\w{{0,20}}calls|invoke|parameter)",  # DeepSeek V3.2 and later
    rf"<{_BAR}tool[▁_]calls?(?:[▁_]section)?[▁_](?:begin|start){_BAR}>",  # DeepSeek V3, Kimi, LFM
    # Hermes, Qwen, GLM, MiniMax, Granite, Gemma, Seed, Grok and Claude
    r"<\|?(?:\w{1,20}:)?(?:tool_calls?|function_calls?|tool_use|start_function_call)\|?>\s{0,40}+"
    rf"(?:[<{{\[]|\Z|{_NAME}(?:\s{{0,40}}+[<{{(]))",
    rf"<function={_NAME}>",  # Qwen3-Coder and Llama
    r"<(?:\w{1,20}:)?(?:invoke|function_call|tool_call) name=",
    rf"\[TOOL_CALLS\]\s?(?:\[|{_NAME}[\[{{])",  # Mistral
    r"<\|python_tag\|>\S",  # Llama
    rf"(?:<\|channel\|>\w{{1,20}} |\bassistant\w{{0,20}} |^)to=functions\.{_NAME}",  # GPT
)
_CALL_OPENING = "|".join(_CALL_OPENINGS)
_CODE = r"(?s:```.*?```|~~~.*?~~~)|`[^`\n]*+`|^>.*|(?<=\n\n)(?:(?: {4}|\t).*\n?)++"
_MARKUP_ENDINGS = (">", "}", "}]")
_PAYLOAD_CHARS = 400


def without_code(text: str) -> str:
    """Blank out Markdown code and quotations. Every other character keeps its position."""
    return re.sub(_CODE, lambda found: "·" * len(found[0]), text, flags=re.MULTILINE)


def has_leaked_call(text: str, tool_names: Collection[str]) -> bool:
    """Return whether `text` is an attempt to call a tool rather than an answer."""
    if _is_json_call(text, tool_names):
        return True
    # Most answers stop here, before any pattern is compiled.
    if not any(sign in text for sign in ("<", "[TOOL_CALLS]", "to=functions")):
        return False
    prose = without_code(text).rstrip()
    for found in re.finditer(_CALL_OPENING, prose, re.MULTILINE):
        if prose.endswith(_MARKUP_ENDINGS):
            return True
        # Other text follows, so it counts only if it is laid out as a call of a real tool.
        payload = prose[found.start() : found.start() + _PAYLOAD_CHARS]
        first_line = payload.partition("\n")[0].rstrip()
        if not _is_in_a_sentence(first_line) and any(name in payload for name in tool_names):
            return True
    return False


def _is_in_a_sentence(line: str) -> bool:
    """Return whether words or a full stop follow the last markup on a line."""
    after = line[max(line.rfind(">"), line.rfind("}")) + 1 :]
    return after.startswith((" ", ".", ",", ":", ";", ")")) or not after.isascii()


def _is_json_call(text: str, tool_names: Collection[str]) -> bool:
    """Small local models often reply with nothing but `{"name": …, "arguments": …}`."""
    body = text.strip().removeprefix("```json").strip("`").strip()
    if not body.startswith(("{", "[")):
        return False
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return False
    match value[0] if isinstance(value, list) and value else value:
        case {"name": str(name), "arguments": _} | {"name": str(name), "parameters": _} as call:
            return name in tool_names and "description" not in call
    return False
