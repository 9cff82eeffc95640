"""Adds the `search_code` tool to the safe harness, and gives a session its search index."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import anyio
from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.secrets.masking import Secrets
from refold.events.store.charges import record_charge
from refold.events.store.home import Home
from refold.events.types import ServiceCharged
from refold.runtime.loop.decide import Effect
from refold.runtime.project.project import Project
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

if TYPE_CHECKING:
    from refold.runtime.features.search.code_index import CodeIndex

T = TypeVar("T")

_MOST_HITS = 20  # Each hit is six short lines, so this many reach the model without being cut.


class SearchCodeArguments(Struct):
    query: str
    limit: Annotated[int, Meta(ge=1)] = 8


SEARCH_CODE = Tool(
    "search_code",
    "Find the functions, classes and text that best fit a description or a name, "
    "with a few lines of each. For every match of exact text, use search_files.",
    SearchCodeArguments,
    kind="search",
    title=lambda arguments: f"Search the code for {arguments.query}",
    read_only=True,
)


class SearchFeature(Feature):
    TOOLS = (SEARCH_CODE,)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._closing = ExitStack()
        self._opened: tuple[Project, CodeIndex] | None = None
        # Embedding runs in another thread, so its charges wait here until they can be logged.
        self._charges: deque[tuple[str, float | None]] = deque()
        self._is_closed = False

    @property
    def index(self) -> "CodeIndex":
        """The workspace's index. It leaves out whatever the session hides."""
        from refold.runtime.features.search.code_index import CodeIndex

        project, hidden = self._session.project, self._session.context.hidden_paths
        if not self._opened or self._opened[0] is not project:
            self._closing.close()
            index = CodeIndex(project, hidden, self._charge)
            self._opened = project, self._closing.enter_context(index)
        return self._opened[1]

    async def in_thread(self, method: Callable[..., T], *arguments: object) -> T:
        """Call a method of `index`. Its progress is shown, and an interrupt stops it."""
        from refold.runtime.features.search.progress import Progress

        def work() -> T:
            progress = Progress(self._session.on_wait, anyio.from_thread.check_cancelled)
            return method(*arguments, progress=progress)

        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)

    def tools(self) -> Iterable[Tool]:
        return [replace(SEARCH_CODE, run=self._search)]

    async def before_effect(self, effect: Effect) -> None:
        while self._charges:
            service, cost = self._charges.popleft()
            self._session.journal.append(ServiceCharged(service=service, cost=cost))

    async def aclose(self) -> None:
        self._closing.close()
        self._is_closed = True
        while self._charges:
            self._charge(*self._charges.popleft())

    def _charge(self, service: str, cost: float | None) -> None:
        if self._is_closed:
            record_charge(self._session.home.folder, self._session.workspace, service, cost)
        else:
            self._charges.append((service, cost))

    @staticmethod
    def purge(home: Home, secrets: Secrets, files: Sequence[Path]) -> None:
        from refold.runtime.features.search.store import remove_all

        remove_all(home)

    @staticmethod
    def collect_garbage(home: Home, *, dry_run: bool) -> int:
        from refold.runtime.features.search.store import remove_unused

        return remove_unused(home, dry_run=dry_run)

    async def _search(self, _: ToolContext, call: ActiveCall, given: SearchCodeArguments) -> None:
        results = await self.in_thread(self.index.search, given.query, min(given.limit, _MOST_HITS))
        call.output = "".join(f"{line}\n" for line, _ in results.lines())
