"""`search_code`, which the safe harness adds, and a session's other uses of its index."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import anyio
from msgspec import Meta, Struct

from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

T = TypeVar("T")

_MOST_HITS = 20  # Of six short lines each, so that the model is shown them whole.


class SearchCodeArguments(Struct):
    query: str
    limit: Annotated[int, Meta(ge=1)] = 8


async def in_thread(context: ToolContext, ask: Callable[..., T], *arguments: object) -> T:
    """Call a method of `context.code_index`. It shows its progress, and an interrupt stops it."""
    from refold.runtime.features.search.progress import Progress

    def work() -> T:
        progress = Progress(context.checkpoints.on_wait, anyio.from_thread.check_cancelled)
        return ask(*arguments, progress=progress)

    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)


async def _search(context: ToolContext, call: ActiveCall, arguments: SearchCodeArguments) -> None:
    limit = min(arguments.limit, _MOST_HITS)
    results = await in_thread(context, context.code_index.search, arguments.query, limit)
    call.output = "".join(f"{line}\n" for line, _ in results.lines())


SEARCH_CODE = Tool(
    "search_code",
    "Find the functions, classes and text that best fit a description or a name, "
    "with a few lines of each. For every match of exact text, use search_files.",
    SearchCodeArguments,
    _search,
    kind="search",
    title=lambda arguments: f"Search the code for {arguments.query}",
    read_only=True,
)
