"""The list of earlier sessions, with a search, a preview, and each fork under its parent."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from rich.text import Text

from refold.cli.arguments import home
from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.terminal.markdown_stream import markdown
from refold.cli.terminal.screen import Menu, Option, Screen
from refold.cli.terminal.styled_text import ACCENT, cropped, label, painted, safe
from refold.events.errors import UsageError
from refold.events.store.home import SessionSummary
from refold.events.store.preview import forked_from, last_exchange

_AGES = ((86400, "day"), (3600, "hour"), (60, "minute"))
_ANSWER_ROWS, _ANSWER_CHARS, _DEEPEST = 5, 2000, 4


async def pick(screen: Screen, workspace: Path, own: str | None) -> str | None:
    """Let the user choose a session of this folder other than `own`, and return its id."""
    found, parents = await asyncio.to_thread(_sessions, workspace)
    if not (others := [each for each in found if each.session != own]):
        raise UsageError(
            f"there is no {'other ' * bool(own)}session in {workspace}. "
            "`refold sessions --all` lists every folder's"
        )
    rows = list(nested(found, parents))
    listed = [summary for summary, _ in rows]
    options = [
        Option(
            "  " * min(depth - 1, _DEEPEST)
            + "└ " * bool(depth)
            + "fork: " * bool(parents[each.session])
            + label(each.title),
            f"{'open now' if each.session == own else _ago(each.updated)} · {each.session[:6]}"
            + " · worktree" * bool(each.worktree_of),
        )
        for each, depth in rows
    ]
    passages: dict[str, str] = {}  # Where the latest search found its words, by session.

    async def search(query: str) -> list[int]:
        passages.clear()
        if query.strip():
            passages.update(await asyncio.to_thread(_passages, query, workspace))
        return [index for index, each in enumerate(listed) if each.session in passages]

    def preview(index: int, width: int) -> list[str]:
        return _preview(listed[index], passages.get(listed[index].session, ""), width)

    menu = Menu("Resume a session", options, listed.index(others[0]), searchable=True)
    chosen = await screen.choose(menu._replace(preview=preview, search=search))
    return None if chosen is None or listed[chosen].session == own else listed[chosen].session


def nested(
    found: Sequence[SessionSummary], parents: Mapping[str, str]
) -> Iterator[tuple[SessionSummary, int]]:
    """Yield each session with its depth. A family is listed where its latest member would be."""
    by_id = {summary.session: summary for summary in found}
    children: dict[str, list[str]] = defaultdict(list)
    placed: set[str] = set()
    for name in by_id:
        line: set[str] = set()  # Edited logs could name each other as parents.
        while name and name not in placed:
            placed.add(name)
            line.add(name)
            parent = parents[name] if parents[name] in by_id and parents[name] not in line else ""
            children[parent].append(name)
            name = parent
    pending = [(name, 0) for name in reversed(children[""])]
    while pending:
        name, depth = pending.pop()
        yield by_id[name], depth
        pending += [(child, depth + 1) for child in reversed(children[name])]


def _sessions(workspace: Path) -> tuple[list[SessionSummary], dict[str, str]]:
    store = home()
    found = [summary for summary in store.summaries(workspace) if summary.title]
    return found, {each.session: forked_from(store.log_path(each.session)) for each in found}


def _passages(query: str, workspace: Path) -> dict[str, str]:
    from refold.runtime.history.session_search import search_sessions

    try:
        return {each.session: each.match.text for each in search_sessions(query, workspace)}
    except UsageError:  # The query has no words yet, or is too long.
        return {}


def _preview(summary: SessionSummary, passage: str, width: int) -> list[str]:
    prompt, answer = last_exchange(home().log_path(summary.session))
    rows = [Text.assemble(("› ", ACCENT), safe(one_line(prompt, width), "bold"))]
    if passage:
        rows.insert(0, Text.assemble(("Found: ", "yellow"), safe(passage)))
    drawn = (row for row in markdown(answer[:_ANSWER_CHARS], width - 4) if row.plain.strip())
    rows += islice(drawn, _ANSWER_ROWS)
    return painted(cropped(Text.assemble(("  │ ", "dim"), row), width) for row in rows)


def _ago(moment: float) -> str:
    age_s = time.time() - moment
    for size, unit in _AGES:
        if age_s >= size:
            return f"{formatting.counted(int(age_s // size), unit)} ago"
    return "just now"
