"""Actions on the project's other sessions."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from refold.cli.actions.action import Action, Invocation
from refold.cli.actions.arguments import Text
from refold.cli.output import Line
from refold.cli.present import session_text
from refold.runtime import Session
from refold.runtime.concurrency import run_in_thread

if TYPE_CHECKING:
    from refold.runtime.history.session_search import FoundSession

_MAX_LISTED = 20


class FindArguments(Struct, frozen=True):
    text: Text


async def _find(session: Session, arguments: FindArguments) -> "list[FoundSession]":
    from refold.runtime import search_sessions

    project = session.project
    search = partial(search_sessions, limit=_MAX_LISTED, environment=project.environment)
    return await run_in_thread(partial(search, arguments.text, project.root))


def _describe_found(found: "list[FoundSession]", _: Invocation[FindArguments]) -> Iterable[Line]:
    if not found:
        return [("No session of this project has that.", None)]
    return session_text.search_results(found, with_folder=False)


FIND = Action(
    "sessions",
    "Search this project's sessions",
    "Sessions",
    FindArguments,
    _find,
    _describe_found,
    usage="TEXT",
    activity="Searching",
    mid_turn=True,
)
