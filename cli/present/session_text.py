"""The text of session lists and search results."""

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from refold.cli.output import Line, one_line
from refold.cli.present import formatting
from refold.events.files import shown_path
from refold.events.store.home import SessionSummary

if TYPE_CHECKING:
    from refold.runtime.history.session_search import FoundSession, Match


def row_of(summary: SessionSummary, *, with_folder: bool) -> str:
    updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.updated))
    folder = summary.worktree_of or summary.workspace
    place = f"{shown_path(folder)}  " if with_folder and folder else ""
    place += "[worktree] " * bool(summary.worktree_of)
    title = one_line(summary.title, 70) if summary.workspace else "(damaged)"
    place = "  └ " if summary.parent else place
    return f"{summary.session}  {updated}  {formatting.size(summary.size):>7}  {place}{title}"


def search_results(found: Iterable["FoundSession"], *, with_folder: bool) -> Iterator[Line]:
    for each in found:
        yield row_of(each, with_folder=with_folder), None
        yield f"    {match_line(each.match)}", "dim"


def match_line(match: "Match") -> str:
    turn = f"turn {match.turn}" if match.turn else f"event {match.seq}, not on the current branch"
    place = "name" if match.kind == "name" else f"{turn}, {match.kind}"
    return f"{place}: {one_line(match.text, 100)}"
