"""Which memories bear on a prompt. A search may offer a weak match; recall, unasked, may not."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from refold.runtime import search_terms
from refold.runtime.features.memory.file import Memory
from refold.runtime.features.memory.index import Index, Scopes

_END_CHARS, _END_TERMS = 2000, 48  # The request is at one end of a long prompt, or the other.
_TOO_COMMON = 1000  # A term that so many memories have tells none of them apart.
_TELLING = 20  # One shared term is enough only if no more memories than this have it,
_SHORT = 30  # and the prompt has no more terms than this.
_SHARE_OF_BEST = 0.5

# What any request to a coding agent may say, whatever it is about.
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
_PARTICLES = frozenset("的了是吗呢吧我你他把这那个和都也")  # A pair with one straddles two words.

_PREFERENCE = re.compile(
    r"""(?:please\s+)?(?:always|never)\s
    | (?:please\s+)?(?:answer|reply|respond|speak|talk|call\s+me)\s
    | (?:please\s+)?keep\s+(?:your\s+)?(?:answers|replies|responses)\s
    | (?:please\s+|i\s+)?(?:use|prefer)\s+\S+(?:\s+(?:not|over|instead\s+of)\s+\S+)?$
    | 请?(?:总是|始终|永远|一律|叫我|回答|回复)
    | [^，。,]{0,4}用[^，。,]{1,8}(?:回答|回复|交流)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_general(text: str) -> bool:
    """Whether it reads as a preference for any work, which no prompt will share a word with."""
    return bool(_PREFERENCE.match(text))


def relevant(index: Index, prompt: str, scopes: Scopes) -> Iterator[Memory]:
    """The best first, and of equals the latest."""
    wanted = _terms_of(prompt)
    scores, shared, telling = dict[int, float](), Counter[int](), set[int]()
    for term in wanted:
        rows = index.rows_with(term, scopes, _TOO_COMMON)
        if 0 < len(rows) < _TOO_COMMON:
            weight = math.log(_TOO_COMMON / len(rows))
            scores.update({row: scores.get(row, 0) + weight for row in rows})
            shared.update(rows)
            if len(rows) <= _TELLING and len(wanted) <= _SHORT and not re.fullmatch(r"\d\d", term):
                telling.update(rows)
    found = [(score, row) for row, score in scores.items() if shared[row] > 1 or row in telling]
    least = max(found, default=(0, 0))[0] * _SHARE_OF_BEST
    for _, row in sorted((each for each in found if each[0] >= least), reverse=True):
        yield index.memory(row)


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
