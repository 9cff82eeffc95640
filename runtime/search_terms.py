"""Split English, Chinese and source code into terms for SQLite's full-text search.

Create the table with `tokenize='{TOKENIZER}'`, fill it with `indexed(text)`, and query it with
`MATCH match_any(text)`.
"""

import re
import unicodedata
from functools import lru_cache

TOKENIZER = "porter unicode61 remove_diacritics 2"
MAX_QUERY_TERMS = 64
_LONGEST_WORD = 80  # Longer runs are hashes and encoded data.

# Chinese and Japanese are written without spaces, and Korean joins particles to its words.
UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_RUN = re.compile(rf"([{UNSPACED}]+)|([^\W{UNSPACED}]+)")
_ONLY_WORDS = re.sub(rb"\W", b" ", bytes(range(256)))  # A table that turns all else into spaces.
_SEAM = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

_FILLERS = """
    a an and are as at be by can could did do does for from had has have how i if in into is it its
    me my of on or our please s should so t that the their them then there these they this to us was
    we were what when where which who why will with would you your
    的 了 是 在 和 吗 呢 我 你 请 一个 一下 这个 那个 什么 怎么 如何 哪里 我们 我的 可以
"""
STOP_WORDS = frozenset(_FILLERS.split())


def indexed(text: str) -> str:
    """Return the value to store in a full-text column for this text."""
    if text.isascii():  # The same result, several times sooner.
        words = text.encode().translate(_ONLY_WORDS).decode().split()
        return " ".join(filter(None, map(_spaced_parts, words)))
    return " ".join(_terms(text, each_character=True))


def query_terms(text: str) -> list[str]:
    """Return the distinct terms to search for. Stop words are kept only if nothing else is left."""
    terms = list(dict.fromkeys(_terms(text, each_character=False)))
    return ([term for term in terms if term not in STOP_WORDS] or terms)[:MAX_QUERY_TERMS]


def match_any(text: str) -> str:
    """Return a query for rows with any of the text's terms. No input acts as an operator."""
    # An empty phrase matches no row, whereas an empty query is a syntax error.
    return " OR ".join(f'"{term}"' for term in query_terms(text)) or '""'


def _terms(text: str, *, each_character: bool) -> list[str]:
    terms: list[str] = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            # Overlapping pairs find any word of two or more characters, with no dictionary.
            terms += (unspaced[at : at + 2] for at in range(len(unspaced) - 1))
            if each_character or len(unspaced) == 1:
                terms += unspaced
        else:
            terms += _spaced_parts(word).split()
    return terms


@lru_cache(maxsize=1 << 16)
def _spaced_parts(word: str) -> str:
    """Split an identifier: `readFile` and `read_file` both give read, file and readfile."""
    if len(word) > _LONGEST_WORD:
        return ""
    parts = [part.lower() for part in _SEAM.split(word) if part]
    return " ".join((*parts, "".join(parts)) if len(parts) > 1 else parts)
