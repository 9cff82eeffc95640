"""Recognise credentials by their format, and secret values in .env files.

In other text, a name such as `api_key` is never enough, because code is full of such names.
"""

import io
import re
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cache
from pathlib import Path

from refold.events.lazy_regex import lazy_regex

MAX_ENV_BYTES = 2**20
SHORTEST_SECRET = 6
USUAL_LENGTH = 200  # Few tokens are longer.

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
    "hvs.": r"[\w-]{24,}+",  # Vault
    "dckr_pat_": r"[\w-]{20,}+",
    "rubygems_": r"[0-9a-f]{48}",
    "shpat_": r"[0-9a-f]{32}",  # Shopify
    "lin_api_": r"\w{40}",  # Linear
    "AGE-SECRET-KEY-1": r"[A-Z0-9]{58}",
    "dop_v1_": r"[0-9a-f]{64}",  # DigitalOcean
    "SG.": r"[\w-]{22}\.[\w-]{43}",  # SendGrid
    "eyJ": r"[\w-]{8,1000}+\.eyJ[\w-]{8,8000}+\.[\w-]{16,}+",  # A signed JSON web token
}
_ASSIGNED = r"""["']?\s{0,4}[=:]\s{0,4}["']?"""
_AFTER_A_LABEL = {
    "://": r"""[^\s/:@"'<>]{0,100}+:([^\s/"'<>]{1,200})@(?=[\w\[])""",
    "Bearer ": r"([\w.~+/-]{20,}+=*)",
    "uthorization: Basic ": r"([A-Za-z0-9+/]{12,}+=*)",
    "_authToken=": r"([\w.+/-]{20,}+=*)",  # npm
    ".atlasv1.": r"([\w=-]{60,}+)",  # Terraform Cloud
    "hooks.slack.com/services/": r"\w{1,20}/\w{1,20}/(\w{20,}+)",
    "AccountKey=": r"([A-Za-z0-9+/]{40,}+=*)",  # Azure
    "secret_access_key": _ASSIGNED + r"([A-Za-z0-9+/]{40})",
    "SECRET_ACCESS_KEY": _ASSIGNED + r"([A-Za-z0-9+/]{40})",
    "SecretAccessKey": _ASSIGNED + r"([A-Za-z0-9+/]{40})",
}
_FORMATS = _TOKENS | _AFTER_A_LABEL
_STARTS = (*_FORMATS, "-----BEGIN")
# Whatever `spans` finds has one of these signs. Each is mapped to the start of its format.
SIGNS = {start: start for start in _STARTS if start != "gh"} | {f"gh{c}_": "gh" for c in "pousr"}
_LONGEST_HELD = 2**14  # More than a signed web token, or a private key of 8,192 bits.
_KEY_BEGINS = lazy_regex(r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
# The gap allows for a patch's or grep's prefix, a string's quotes, and headers such as DEK-Info.
_KEY_LINE = lazy_regex(r"(?:(?!-----).){0,120}?([A-Za-z0-9/][A-Za-z0-9+/]{39,}+=*)", re.DOTALL)
_KEY_ENDS = lazy_regex(r"[^\w/]{1,20}+([A-Za-z0-9+/]++=*)[^\w/]{0,20}?-----END")
_COLOUR = lazy_regex(r"\[[0-9;]*[mK]\Z")

_PLACEHOLDER = lazy_regex(
    r"[$%{<\[(].*|[*x.…]+|(?:your|my|example|dummy|fake)[_-]?[a-z_-]*|change[_-]?(?:me|this)"
    r"|pass(?:wd|word)?|pwd?|secret|token|postgres|mysql|redis|root|admin|guest|test(?:ing)?"
    r"|development|production|localhost|(?:dis|en)abled|required",
    re.IGNORECASE,
)
_SECRET_NAME = (
    r"(?i)(?:KEY|TOKEN|SECRET|PASS|PASSWORD|PASSWD|PASSPHRASE|PWD|PW|CREDENTIALS?|AUTH|SALT|DSN"
    r"|COOKIE)(?:_?(?:BASE|VALUE|\d+))?$|SECRET|PASSWORD"
)
_RANDOM = lazy_regex(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+=-][\w+/=-]{19,}")
_ENV_FILE = lazy_regex(r"(?:^|/)(?:\.env(?:rc|[._-][^/]*)?|[^/]*\.env)$", re.IGNORECASE)
_WORDS = r"(?:[a-z]++(?:[A-Z][a-z]{2,}+)*+|(?:[A-Z][a-z]{2,}+)++|[A-Z]++)"
_EXAMPLE = r"EXAMPLE|(?i:placeholder|your[_-])"
_FILL_IN = r"(?i)(?:\w{2,5}-)*(?:[x.*…]+|(?:your|put|insert|replace)[_-][a-z_-]*)"
TEMPLATES = (".example", ".sample", ".template", ".dist")


def spans(text: str, signs: Set[str] = SIGNS.keys()) -> Iterator[tuple[int, int]]:
    """Yield the position of each token, password and private key that has a known format.

    `signs` must include all the `SIGNS` that the text contains.
    """
    starts = {SIGNS[sign] for sign in signs if sign in SIGNS and sign in text}
    for start in filter(starts.__contains__, _FORMATS):
        pattern = _format(start)
        for found in pattern.finditer(text):
            if _is_real(found):
                yield found.span(pattern.groups)
    if "-----BEGIN" not in starts:
        return
    for begins in _KEY_BEGINS.finditer(text):
        done = begins.end()
        while line := _KEY_LINE.match(text, done):
            yield line.span(1)
            done = line.end()
        if done > begins.end() and (last := _KEY_ENDS.match(text, done)):
            yield last.span(1)


def may_have_tokens(text: str) -> bool:
    return any(start in text for start in _STARTS)


def real_tokens(text: str) -> Iterator[tuple[tuple[int, int], str]]:
    """Yield the tokens and their positions, except for those that look like names or examples."""
    for start, stop in spans(text):
        token = text[start:stop]
        if text[stop : stop + 1] == "@":
            is_real = not (is_ordinary(token) or is_placeholder(token.rstrip("0123456789")))
        else:  # The last line of a private key may be short.
            is_real = is_random(token) or len(token) < 20 or token.startswith(("AKIA", "ASIA"))
        if is_real and not re.search(_EXAMPLE, token):
            yield (start, stop), token


def unfinished(text: str) -> int:
    """Return how many of the text's last characters could be the start of a token or a key."""
    end = text[-_LONGEST_HELD:]
    key = end.rfind("-----BEGIN")
    if key >= 0 and _KEY_BEGINS.match(end, key) and not re.search("-----END.*\n", end[key:]):
        return len(end) - key
    words = end.rpartition("\n")[2].split(" ")
    if words[-1].startswith("-----") or "-----BEGIN" in words[-4:]:
        return len(" ".join(words[-4:]))
    last = words[-1]
    # A label, a sign and a value are at most three words.
    has_label = any(label in " ".join(words[-3:]) for label in _AFTER_A_LABEL if label != "://")
    in_token = re.search(rf"(?<![A-Za-z])(?:{'|'.join(map(re.escape, _TOKENS))})", last[-9000:])
    return len(last) if has_label or in_token or re.search(r"://[^/@]*@?$", last[-400:]) else 0


def is_random(value: str) -> bool:
    """Return whether a value has a long run that mixes digits or capitals with other letters."""
    runs = re.findall(r"[A-Za-z0-9+/]{12,}", value)
    return any(not (run.isalpha() and re.fullmatch(_WORDS, run)) for run in runs)


def is_ordinary(value: str) -> bool:
    """Return whether a value is a word, a short name or a number, as any text may contain."""
    is_plain = re.fullmatch(rf"\d{{1,11}}|{_WORDS}(?:[ ._-]{_WORDS})*+", value)
    return len(value) < SHORTEST_SECRET or (len(value) < 16 and bool(is_plain))


def is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value) or re.fullmatch(_FILL_IN, value))


@cache
def _format(start: str) -> re.Pattern[str]:
    return re.compile(re.escape(start) + _FORMATS[start], re.ASCII)


def _is_real(found: re.Match[str]) -> bool:
    secret = found[found.re.groups]
    if found[0].startswith("://"):
        return not _PLACEHOLDER.fullmatch(secret)
    before = found.string[max(0, found.start() - 12) : found.start()]
    if not found.re.groups and before[-1:].isalnum() and not _COLOUR.search(before):
        return False  # The middle of a word, as in "task-".
    # Words joined by dashes are a name, and one repeated letter is a placeholder.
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
    if path.endswith(TEMPLATES):
        return
    for name, value in env_values(content).items():
        value = (value or "").strip()
        if len(value) < SHORTEST_SECRET or _PLACEHOLDER.fullmatch(value):
            continue
        is_path = value.startswith(("./", "../", "~/"))
        if (re.search(_SECRET_NAME, name) and not is_path) or _RANDOM.fullmatch(value):
            yield value


def in_env_files(workspace: Path) -> Iterator[str]:
    for path in workspace.glob("*env*"):
        with suppress(OSError):
            if is_env_file(path.name) and path.is_file():
                with path.open("rb") as file:
                    yield from in_env_file(path.name, file.read(MAX_ENV_BYTES))
