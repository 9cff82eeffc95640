"""What went wrong with a request, in the provider's own words, and whether to try again."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from refold.events.types import FailureKind

_MESSAGE_CHARS = 2000
_TRANSIENT: set[FailureKind] = {"rate_limit", "server", "network", "empty"}

# Searched in an error's message, type and code. The first that fits wins.
_SIGNS: dict[FailureKind, str] = {
    "quota": r"insufficient[_ ](quota|balance)|credit balance is too low|usage_not_included"
    r"|usage_limit_(reached|exceeded)|exceeded_current_quota|spend(ing)?[_ ]limit"
    r"|(available|any) credits|\(2056\)| code:(1008|1113|1304|1308|1309|1310|1311|1313)$",
    "overflow": r"context[_ ](length|size|window)|prompt (is )?too long|request_too_large"
    r"|maximum prompt length|exceeded model token limit|prompt exceeds max length| code:1261$",
    "auth": r"authentication_error|(incorrect|invalid)[_ ]api[_ ]key",
    "rate_limit": r"rate[_ ]limit",
    "bad_request": r"invalid_request_error|requires --jinja",
}
_WINDOW = r"(?:length is|context size \(|token limit:?) ?([1-9]\d{2,8})\b|> ([1-9]\d{2,8}) maximum"
_BY_STATUS: dict[int, FailureKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "server",
    409: "server",
    413: "overflow",
    429: "rate_limit",
}


class Failure(Exception):
    def __init__(self, kind: FailureKind, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.message, self.status = kind, message, status
        self.retryable = kind in _TRANSIENT
        self.retry_after_s: float | None = None
        named = re.search(_WINDOW, message, re.IGNORECASE) if kind == "overflow" else None
        self.window = int(named[1] or named[2]) if named else None

    @property
    def blames_an_image(self) -> bool:
        refused = self.kind in ("bad_request", "server")
        return refused and bool(re.search(r"image|vision\b|multi-?modal", self.message, re.I))

    @classmethod
    def reported(cls, body: Any, status: int | None = None) -> "Failure":
        """From an error body or frame. Providers nest them in several ways."""
        error = body.get("error") or body if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {"message": error}
        message = str(fields.get("message") or fields.get("detail") or json.dumps(error))
        code = fields.get("code")
        signs = f"{message} {fields.get('type')} {fields.get('details')} code:{code}".lower()
        kind = _kind(signs, status or (code if code in range(400, 600) else None))
        return cls(kind, message[:_MESSAGE_CHARS], status)

    @classmethod
    def from_response(cls, status: int, headers: Mapping[str, str], content: bytes) -> "Failure":
        text = content.decode(errors="replace").strip()
        try:
            body = json.loads(text)
        except (ValueError, RecursionError):
            body = " ".join(text.split()) or "no explanation was given"
        failure = cls.reported(body, status)
        failure.retry_after_s = _retry_after_s(headers)
        if (advice := headers.get("x-should-retry")) in ("true", "false"):
            failure.retryable = advice == "true"
        return failure


def _kind(signs: str, status: int | None) -> FailureKind:
    found = next((kind for kind, sign in _SIGNS.items() if re.search(sign, signs)), None)
    if found == "quota":
        return found
    # The status goes first: rate limits mention tokens too, and are no overflow.
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    return found or ("server" if status is None or status >= 500 else "bad_request")


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit_s
    from email.utils import parsedate_to_datetime

    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
