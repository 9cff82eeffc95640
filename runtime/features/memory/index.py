"""Search the memories, and choose those that are relevant to a prompt.

A search may return a weak match. Recall is stricter, because the user did not ask for it.
"""

import math
import re
import sqlite3
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import msgspec

from refold.runtime import search_terms
from refold.runtime.features.memory.storage import Memory

Scopes = Collection[str | None]  # Project folders, and None for the user's own memories.

# Only the two ends of a long prompt are used, since the request is usually there.
_END_CHARS, _END_TERMS = 2000, 48
_TOO_COMMON = 1000  # A term that this many memories have is ignored.
# One shared term is enough only if at most _RARE memories have it and the prompt is short.
_RARE = 20
_SHORT_PROMPT_TERMS = 30
_SHARE_OF_BEST = 0.5

# Words that are common in any request to a coding agent, whatever its subject.
_EVERYDAY = """
    about add after again all also always am any before but call change check code continue don
    each every explain file find first fix function get give go good hello help here hi just keep
    know let like line look make many more much must name need never new next no not now off ok one
    only other out over project put read run same see set show some take tell than thank thing
    think time too try two up use user very want way well while without work write yes
    使用 代码 文件 项目 函数 修改 添加 增加 修复 运行 需要 必须 应该 不要 不能 没有 现在 今天
    解释 继续 谢谢 所有 一些 进行 用户 已经 还是 或者 然后 如果 因为 所以 之前 之后 以后 多少
    问题 时候 为什 实现
"""
_IGNORED = search_terms.STOP_WORDS | frozenset(_EVERYDAY.split())
# A pair of characters that includes one of these spans two words.
_PARTICLES = frozenset("的了是吗呢吧我你他把这那个和都也")


class MemoryIndex:
    """A full-text index of a list of memories. It is built in memory, when it is first searched."""

    def __init__(self, memories: Sequence[Memory], damage: str) -> None:
        self.memories = memories
        self.damage = damage  # A warning about the lines that could not be read, or "".
        self.ids = {memory.id for memory in memories}
        self.always = [memory for memory in memories if memory.always]
        self.inodes = {memory.project: memory.inode for memory in memories if memory.project}
        # Each scope is indexed as one token. A stemmer leaves a number unchanged.
        self._tokens = {memory.project: str(row) for row, memory in enumerate(memories)}

    def search(self, text: str, scopes: Scopes, limit: int) -> list[Memory]:
        """Return the memories that share a word with `text`, the best match first."""
        query = "SELECT rowid FROM words(?) ORDER BY bm25(words, 1, 0), rowid DESC LIMIT ?"
        rows = self._database.execute(
            query, (self._within(scopes, search_terms.match_any(text)), limit)
        )
        return [self.memories[row] for (row,) in rows]

    def relevant(self, prompt: str, scopes: Scopes) -> Iterator[Memory]:
        """Yield the memories that fit a prompt, the best first. The newest wins a tie."""
        wanted = _terms_of(prompt)
        scores, shared, rare = dict[int, float](), Counter[int](), set[int]()
        for term in wanted:
            rows = self._rows_with(term, scopes)
            if 0 < len(rows) < _TOO_COMMON:
                weight = math.log(_TOO_COMMON / len(rows))
                scores.update({row: scores.get(row, 0) + weight for row in rows})
                shared.update(rows)
                if (
                    len(rows) <= _RARE
                    and len(wanted) <= _SHORT_PROMPT_TERMS
                    and not re.fullmatch(r"\d\d", term)
                ):
                    rare.update(rows)
        found = [(score, row) for row, score in scores.items() if shared[row] > 1 or row in rare]
        least = max(found, default=(0, 0))[0] * _SHARE_OF_BEST
        for _, row in sorted((each for each in found if each[0] >= least), reverse=True):
            yield self.memories[row]

    def _rows_with(self, term: str, scopes: Scopes) -> list[int]:
        query = "SELECT json_group_array(rowid) FROM (SELECT rowid FROM words(?) LIMIT ?)"
        [(rows,)] = self._database.execute(query, (self._within(scopes, f'"{term}"'), _TOO_COMMON))
        return msgspec.json.decode(rows, type=list[int])

    def _within(self, scopes: Scopes, query: str) -> str:
        tokens = " OR ".join(self._tokens.get(scope, "none") for scope in scopes)
        return f"text: ({query}) AND scope: ({tokens})"

    @cached_property
    def _database(self) -> sqlite3.Connection:
        # Threads may share it, because nothing is written after this.
        database = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
        weakref.finalize(self, database.close)
        with database:
            database.execute(
                "CREATE VIRTUAL TABLE words USING "
                f"fts5(text, scope, content='', tokenize='{search_terms.TOKENIZER}')"
            )
            database.executemany(
                "INSERT INTO words (rowid, text, scope) VALUES (?, ?, ?)",
                (
                    (row, search_terms.indexed(memory.text), self._tokens[memory.project])
                    for row, memory in enumerate(self.memories)
                ),
            )
        return database


def _terms_of(prompt: str) -> list[str]:
    if len(prompt) > 2 * _END_CHARS:
        prompt = f"{prompt[:_END_CHARS]} {prompt[-_END_CHARS:]}"
    found = [term for term in search_terms.indexed(prompt).split() if _has_meaning(term)]
    first, last = ([*dict.fromkeys(each)][:_END_TERMS] for each in (found, found[::-1]))
    return list(dict.fromkeys(first + last))


def _has_meaning(term: str) -> bool:
    stem = re.sub(r"(?:s|ed|ing)$", "", term)
    undoubled = stem[:-1] if stem[-2:-1] == stem[-1:] else stem  # From "running" to "run".
    forms = (term, stem, f"{stem}e", undoubled)
    return len(term) > 1 and _IGNORED.isdisjoint(forms) and _PARTICLES.isdisjoint(term)
