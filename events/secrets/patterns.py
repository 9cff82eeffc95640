"""Recognise credentials by their format, and secret values in .env files.

In other text, a name such as `api_key` is never enough, because code is full of such names.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MAX_ENV_BYTES = 2**20
SHORTEST_SECRET = 6

# Each starts with fixed text, which is quick to find, and never backtracks: the cost is linear.
_TOKENS = {
    "sk-": r"[\w-]{20,}+",  # OpenAI, Anthropic, DeepSeek, OpenRouter and others
    "sk_": r"(?:live|test)_\w{16,}+",  # Stripe
    "rk_": r"(?:live|test)_\w{16,}+",
    "whsec_": r"\w{24,}+",
    "gsk_": r"\w{32,}+",  # Groq
    "xai-": r"\w{32,}+",
    "hf_": r"[A-Za-z0-9]{30,}+",
    "gh": r"[pousr]_[A-Za-z0-9]{30,}+",
    "github_pat_": r"\w{30,}+",
    "glpat-": r"[\w-]{20,}+",
    "npm_": r"[A-Za-z0-9]{36,}+",
    "pypi-": r"AgE[\w-]{40,}+",
    "xox": r"[abeprs]-[\w-]{16,}+",  # Slack
    "AKIA": r"[A-Z0-9]{16}\b",  # AWS
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{35,}+",  # Google
    "ya29.": r"[\w-]{30,}+",
    "GOCSPX-": r"[\w-]{24,}+",
    "dop_v1_": r"[0-9a-f]{64}",  # DigitalOcean
    "SG.": r"[\w-]{22}\.[\w-]{43}",  # SendGrid
    "eyJ": r"[\w-]{8,1000}+\.eyJ[\w-]{8,8000}+\.[\w-]{16,}+",  # A signed JSON web token
}
_ASSIGNED = r"""["']?\s{0,4}[=:]\s{0,4}["']?"""
_AFTER_A_LABEL = {
    "://": r"""[^\s/:@"'<>]{0,100}+:([^\s/"'<>]{1,200})@(?=[\w\[])""",
    "Bearer ": r"([\w.~+/-]{20,}+=*)",
    "uthorization: Basic ": r"([A-Za-z0-9+/]{12,}+=*)",
    "AccountKey=": r"([A-Za-z0-9+/]{40,}+=*)",  # Azure
    "secret_access_key": _ASSIGNED + r"([A-Za-z0-9+/]{40})",
    "SECRET_ACCESS_KEY": _ASSIGNED + r"([A-Za-z0-9+/]{40})",
    "SecretAccessKey": _ASSIGNED + r"([A-Za-z0-9+/]{40})",
}
_FORMATS = [
    (start, re.compile(rf"{re.escape(start)}{rest}", re.ASCII))
    for start, rest in (_TOKENS | _AFTER_A_LABEL).items()
]
_KEY_BEGINS = re.compile(r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
# The gap allows for a patch's or grep's prefix, a string's quotes, and headers such as DEK-Info.
_KEY_LINE = re.compile(r"(?:(?!-----).){0,120}?([A-Za-z0-9/][A-Za-z0-9+/]{39,}+=*)", re.DOTALL)
_KEY_ENDS = re.compile(r"[^\w/]{1,20}+([A-Za-z0-9+/]++=*)[^\w/]{0,20}?-----END")
_COLOUR = re.compile(r"\[[0-9;]*[mK]\Z")

_PLACEHOLDER = re.compile(
    r"[$%{<\[(].*|[*x.…]+|(?:your|my|example|dummy|fake)[_-]?[a-z_-]*|change[_-]?(?:me|this)"
    r"|pass(?:wd|word)?|pwd?|secret|token|postgres|mysql|redis|root|admin|guest|test(?:ing)?"
    r"|development|production|localhost|(?:dis|en)abled|required",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"(?:KEY|TOKEN|SECRET|PASS|PASSWORD|PASSWD|PASSPHRASE|PWD|PW|CREDENTIALS?|AUTH|SALT|DSN|COOKIE)"
    r"(?:_?(?:BASE|VALUE|\d+))?$|SECRET|PASSWORD",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+=-][\w+/=-]{19,}")
_ENV_FILE = re.compile(r"(?:^|/)(?:\.env(?:rc|[._-][^/]*)?|[^/]*\.env)$", re.IGNORECASE)
_TEMPLATES = (".example", ".sample", ".template", ".dist")


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the position of each token, password and private key that has a known format."""
    for start, pattern in _FORMATS:
        if start in text:
            for found in pattern.finditer(text):
                if _is_real(found):
                    yield found.span(pattern.groups)
    if "-----BEGIN" not in text:
        return
    for begins in _KEY_BEGINS.finditer(text):
        done = begins.end()
        while line := _KEY_LINE.match(text, done):
            yield line.span(1)
            done = line.end()
        if done > begins.end() and (last := _KEY_ENDS.match(text, done)):
            yield last.span(1)


def _is_real(found: re.Match[str]) -> bool:
    secret = found[found.re.groups]
    if found[0].startswith("://"):
        return not _PLACEHOLDER.fullmatch(secret)
    before = found.string[max(0, found.start() - 12) : found.start()]
    if not found.re.groups and before[-1:].isalnum() and not _COLOUR.search(before):
        return False  # The middle of a word, as in "task-".
    # Words joined by dashes are a name, and a run of one letter is a placeholder.
    body = secret[4:]
    has_words_only = re.fullmatch(r"[a-z_.-]*|[A-Z_.-]*", body) and re.search("[_.-].*[_.-]", body)
    return not has_words_only and not body.lower().endswith("x" * 12)


def is_env_file(path: str) -> bool:
    return bool(_ENV_FILE.search(path))


def env_values(content: bytes) -> dict[str, str | None]:
    import logging

    from dotenv import dotenv_values

    logging.getLogger("dotenv.main").setLevel(logging.ERROR)  # Bad lines are only skipped.
    text = content[:MAX_ENV_BYTES].decode("utf-8-sig", "replace")
    return dotenv_values(stream=io.StringIO(text), interpolate=False)


def in_env_file(path: str, content: bytes) -> Iterator[str]:
    """Yield the values in a .env file that look secret, by their name or by being random."""
    if path.endswith(_TEMPLATES):
        return
    for name, value in env_values(content).items():
        value = (value or "").strip()
        if len(value) < SHORTEST_SECRET or _PLACEHOLDER.fullmatch(value):
            continue
        is_path = value.startswith(("./", "../", "~/"))
        if (_SECRET_NAME.search(name) and not is_path) or _RANDOM.fullmatch(value):
            yield value


def in_env_files(workspace: Path) -> Iterator[str]:
    for path in workspace.glob("*env*"):
        with suppress(OSError):
            if is_env_file(path.name) and path.is_file():
                with path.open("rb") as file:
                    yield from in_env_file(path.name, file.read(MAX_ENV_BYTES))
