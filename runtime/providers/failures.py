"""Classify a provider's error, keep its own words, and decide whether a retry can help."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from refold.events.types import FailureKind

_MESSAGE_CHARS = 2000
_SEARCHED_CHARS = 8000
_TRANSIENT: set[FailureKind] = {"rate_limit", "server", "network", "empty"}

# These are searched for in an error's message, type and code. The first match wins.
_SIGNS: dict[FailureKind, str] = {
    "quota": r"insufficient[_ ](quota|balance)|credit balance is too low|usage_not_included"
    r"|usage_limit_(reached|exceeded)|exceeded_current_quota|spend(ing)?[_ ]limit|arrearage"
    r"|user_not_eligible|(available|any) credits|\(2056\)|quotaid': '\w*perday"
    r"| code:(1008|1113|1304|130[89]|131[013]|131[6-9]|132[01])$",
    "refused": r"invalid_prompt|(bio|cyber)_policy|policy_violation|data_residency_mismatch"
    r"|content_filter|data_inspection_failed| code:1301$",
    "rate_limit": r"rate[_ ]limit|throttl|too many requests|resource_exhausted",
    "overflow": r"context[_ ](length|size|window)|(prompt|input) (is )?too long|request_too_large"
    r"|maximum (prompt|allowed input) length|exceeded model token limit|prompt exceeds max length"
    r"|(input|prompt) token count.{0,40} exceeds|range of input length|decoded body exceeds"
    r"|reduce the length of the messages|max_prompt_tokens_exceeded| code:1261$",
    "auth": r"authentication_error|(incorrect|invalid)[_ ]api[_ ]key|api[_ ]key[_ ](not |in)valid"
    r"|pass a valid api key",
    "bad_request": r"invalid_request_error|requires --jinja| code:\w*image\w*$",
}
# The ways in which an overflow error names the real context window.
_WINDOW = (
    r"(?:length is|context size \(|token limit:?|tokens allowed \(?|the limit of|should be \[1,"
    r"|length of|context length \() ?([1-9]\d{2,8})\b|(?:>|with) ([1-9]\d{2,8}) maximum"
)
_BY_STATUS: dict[int, FailureKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "server",
    409: "server",
    413: "overflow",
    429: "rate_limit",
    498: "rate_limit",  # Groq's flex tier is full.
}
_DURATION = r"(\d{1,9}(?:\.\d{1,12})?) ?(ms|milli|h|m|s)[a-z]{0,8} ?"
_NAMED_WAIT = rf"(?:(?:try again|retry) (?:in|after) |retrydelay': ')((?:{_DURATION}){{1,3}})"
_UNIT_S = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}


class Failure(Exception):
    """A request to a provider failed."""

    def __init__(self, kind: FailureKind, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.message, self.status = kind, message, status
        self.retryable = kind in _TRANSIENT
        self.retry_after_s: float | None = None
        named = re.search(_WINDOW, message, re.IGNORECASE) if kind == "overflow" else None
        self.window = int(named[1] or named[2]) if named else None

    @classmethod
    def reported(cls, body: Any, status: int | None = None) -> "Failure":
        """Build a failure from an error body or frame. Providers nest them in several ways."""
        fields = _error_fields(body)
        message = _message(fields)
        code, extras = fields.get("code"), [fields.get(n) for n in ("type", "status", "details")]
        signs = f"{f'{message} {extras}'[:_SEARCHED_CHARS]} code:{str(code)[:100]}".lower()
        kind = _kind(signs, status or (code if code in range(400, 600) else None))
        failure = cls(kind, message[:_MESSAGE_CHARS], status)
        failure.retry_after_s = _named_wait_s(signs)
        if kind == "rate_limit" and "request too large" in signs:
            failure.retryable = False  # It alone is over the limit for a minute.
        return failure

    @classmethod
    def from_response(cls, status: int, headers: Mapping[str, str], content: bytes) -> "Failure":
        text = content.decode(errors="replace").strip()
        try:
            body = json.loads(text)
        except (ValueError, RecursionError):
            body = " ".join(text.split()) or "no explanation was given"
        failure = cls.reported(body, status)
        if (wait_s := _retry_after_s(headers)) is not None:
            failure.retry_after_s = wait_s
        if (advice := headers.get("x-should-retry")) in ("true", "false"):
            failure.retryable = advice == "true"
        return failure


def _error_fields(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    error = body.get("error") or body if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _message(fields: dict[str, Any]) -> str:
    message = str(fields.get("message") or fields.get("detail") or json.dumps(fields))
    match fields:
        case {"metadata": {"raw": raw}} if raw:  # OpenRouter passes on the real error here.
            return f"{message}: {raw}"
    return message


def _kind(signs: str, status: int | None) -> FailureKind:
    found = next((kind for kind, sign in _SIGNS.items() if re.search(sign, signs)), None)
    if found in ("quota", "refused") or (found == "rate_limit" and status == 413):
        return found
    # The status comes next, because a rate limit's message may also mention the context length.
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    return found or ("server" if status is None or status >= 500 else "bad_request")


def _named_wait_s(text: str) -> float | None:
    """Return the wait in a message such as "Please try again in 1m20.5s"."""
    if found := re.search(_NAMED_WAIT, text):
        amounts = re.findall(_DURATION, found[1])
        return sum(float(amount) * _UNIT_S[unit] for amount, unit in amounts)
    return None


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit_s
    from email.utils import parsedate_to_datetime

    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
