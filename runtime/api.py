"""The documented way to open a session: from a folder, with the default features."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from refold.events.errors import UsageError
from refold.events.log.journal import Listener
from refold.events.store.home import Home
from refold.events.store.session_lookup import find_log
from refold.events.types import SessionNamed
from refold.runtime.concurrency import OnWait, run_in_thread
from refold.runtime.config.settings import McpServer
from refold.runtime.features.registry import default_features
from refold.runtime.history import log
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.permissions.questions import Approver
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session import session

if TYPE_CHECKING:
    import httpx

    from refold.runtime.features.mcp.servers import Servers
    from refold.runtime.features.memory.store import Memories
    from refold.runtime.history.worktree_merge import Merge


class Session(session.Session):
    """Starts a session in `workspace`, or resumes one. Use it in `async with`.

    `resume` is an id, a prefix of one, or "last". Resuming a session logs nothing by itself.
    Without an `approver`, every action that needs approval is denied. `trust` applies the project's
    own settings as if the user had trusted them. Listeners see each event once it is in the log.
    `transport` replaces the network. With `worktree`, a new session works in its own copy.
    """

    def __init__(
        self,
        workspace: Path | str = ".",
        *,
        resume: str | None = None,
        worktree: bool = False,
        choice: ModelChoice = ModelChoice(),  # noqa: B008 (frozen)
        access: AccessChoice = AccessChoice(),  # noqa: B008
        approver: Approver | None = None,
        trust: bool = False,
        tools: Iterable[Callable[..., Any]] = (),
        mcp_servers: Mapping[str, McpServer] | None = None,
        configured_servers: bool = True,
        memory: bool | None = None,
        listeners: Iterable[Listener] = (),
        on_wait: OnWait = lambda what: None,
        environment: Mapping[str, str] = os.environ,
        transport: "httpx.AsyncBaseTransport | None" = None,
    ) -> None:
        home, folder = Home.named_in(environment), Path(workspace).resolve()
        if not folder.is_dir():
            raise UsageError(f"there is no folder {workspace}")
        if worktree and resume is not None:
            raise UsageError("only a new session gets a worktree", "A session resumes in its own")
        path = home.new_log_path() if resume is None else find_log(home, resume, folder)
        journal = log.open_own(home, path)
        project = log.project_for_log(journal, home, folder, environment, trust=trust)
        with ExitStack() as stack:
            if worktree:
                from refold.runtime.history import worktrees

                project = stack.enter_context(
                    worktrees.starting(project, journal, access.hidden, trust=trust)
                )
            super().__init__(
                project,
                journal,
                default_features(
                    mcp_servers=mcp_servers, configured_servers=configured_servers, memory=memory
                ),
                choice=choice,
                access=access,
                approver=approver,
                tools=tools,
                listeners=listeners,
                on_wait=on_wait,
                transport=transport,
            )

    @property
    def mcp(self) -> "Servers":
        """The MCP servers. They start at the first prompt, or with `mcp.start()`."""
        return cast("Servers", self.features["mcp"].servers)

    @property
    def memories(self) -> "Memories":
        """What the user has saved, for themselves and for this project."""
        return cast("Memories", self.features["memory"].memories)


async def merge_worktree(
    session: str = "last",
    folder: Path | str = ".",
    *,
    keep: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    environment: Mapping[str, str] = os.environ,
) -> "Merge":
    """Merge a session's worktree into its project, as `Session.merge` does.

    The merge is logged as a new session of the project, whose `undo` takes it back.
    """
    from refold.runtime.history import fork, worktree_merge
    from refold.runtime.sharing import gc

    home = Home.named_in(environment)
    source = worktree_merge.find(home, session, Path(folder).resolve())
    merger = worktree_merge.Merger(source, home)
    project = log.load_project(home, merger.worktree.project, environment, defer_errors=True)
    with merger.locked():
        planned = await run_in_thread(partial(merger.plan, project, keep, force=force))
    if dry_run or not planned.changes:
        return planned
    with fork.new_session(home, iter(())) as (name, journal):
        journal.append(log.first_event(name, project.workspace, merger.state.model))
        journal.append(SessionNamed(name=f"Merge of {source.stem}: {merger.title}"[:200]))
    async with Session(project.workspace, resume=name, environment=environment) as own:
        merged = await own.merge(source.stem, keep=keep, force=force)
    if not merged.logged_in:  # The project has just changed. An empty session would be `last`.
        gc.delete(own.path, home)
    return merged
