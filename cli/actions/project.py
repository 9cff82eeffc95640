"""Actions on what is known about the project: search, graph, save and memory."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Struct

from refold.cli.actions.action import Action, Invocation
from refold.cli.actions.arguments import Flag, Text
from refold.cli.output import Line
from refold.cli.present import memory_text
from refold.events.errors import UsageError
from refold.runtime import Session

if TYPE_CHECKING:
    from refold.runtime.features.memory.storage import Memory
    from refold.runtime.features.memory.store import Memories
    from refold.runtime.features.search.feature import SearchFeature
    from refold.runtime.features.search.results import Graph, Results

_MAX_LISTED = 50


class SearchArguments(Struct, frozen=True):
    query: Text = ""


class SaveArguments(Struct, frozen=True):
    text: Text = ""
    user: Annotated[
        bool, Flag("For every project. Default: only this one.", opposite="project")
    ] = False
    always: Annotated[
        bool | None,
        Flag(
            "Recall it for every prompt. Default: only if it reads as a general preference.",
            opposite="when-relevant",
        ),
    ] = None


class MemoryArguments(Struct, frozen=True):
    verb: Literal["list", "search", "forget"] = "list"
    words: Text = ""


async def _search(session: Session, arguments: SearchArguments) -> "Results":
    search: SearchFeature = session.features["search"]
    return await search.in_thread(search.index.search, arguments.query)


async def _graph(session: Session, arguments: SearchArguments) -> "Graph":
    search: SearchFeature = session.features["search"]
    return await search.in_thread(search.index.graph, arguments.query)


def save_memory(memories: "Memories", arguments: SaveArguments) -> "Memory":
    scope: Literal["user", "project"] = "user" if arguments.user else "project"
    return memories.add(arguments.text, scope=scope, always=arguments.always)


async def _save(session: Session, arguments: SaveArguments) -> "Memory":
    return save_memory(session.memories, arguments)


async def _memory(session: Session, arguments: MemoryArguments) -> "list[Memory]":
    match arguments.verb, arguments.words.split():
        case "list", []:
            return session.memories.all()
        case "search", _:
            return session.memories.search(arguments.words)
        case "forget", [_, *_] as ids:
            return session.memories.forget(*ids)
    raise UsageError(
        "write /memory, /memory search WORDS or /memory forget ID",
        "`refold memory forget --all-of project` forgets all memories of this project",
    )


def _describe_memories(
    found: "list[Memory]", invocation: Invocation[MemoryArguments]
) -> list[Line]:
    if invocation.arguments.verb == "forget":
        text = memory_text.forgot(found)
    elif invocation.arguments.verb == "search":
        text = memory_text.listing(found) or memory_text.NO_MATCH
    else:
        latest = memory_text.by_project(found[-_MAX_LISTED:])
        text = memory_text.listing(latest) or memory_text.NONE_YET.format("/save")
        if len(found) > _MAX_LISTED:
            text += f"\nThe latest {_MAX_LISTED} of {len(found):,}. `refold memory list` has all."
    return _with_warnings(text, invocation.session)


def _with_warnings(text: str, session: Session) -> list[Line]:
    return [(line, None) for line in (text, *session.memories.warnings())]


SEARCH = Action(
    "search",
    "Find code by what it does, or by its name",
    "Work on the project",
    SearchArguments,
    _search,
    lambda results, invocation: results.lines(),
    usage="QUERY",
    activity="Searching",
)
GRAPH = Action(
    "graph",
    "Show a name's definitions, callers and subclasses",
    "Work on the project",
    SearchArguments,
    _graph,
    lambda graph, invocation: graph.lines(),
    usage="NAME",
    activity="Searching",
)
SAVE = Action(
    "save",
    "Remember a fact in this project, or with --user in all",
    "Context and memory",
    SaveArguments,
    _save,
    lambda memory, invocation: _with_warnings(memory_text.saved(memory), invocation.session),
    usage="TEXT",
    suggestions=("--user", "--always"),
    verbatim=True,
    mid_turn=True,
)
MEMORY = Action(
    "memory",
    "List, search or forget saved facts",
    "Context and memory",
    MemoryArguments,
    _memory,
    _describe_memories,
    usage="[search|forget ...]",
    suggestions=("search", "forget"),
    verbatim=True,
    mid_turn=True,
)
