"""Recovering from a process that died in the middle of a write. Nothing is run again."""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from refold.events import types as ev
from refold.events.errors import RefoldError, SessionBusy, StorageError
from refold.events.log.journal import Journal
from refold.events.state import Running
from refold.events.store.lock import peer_lock
from refold.events.store.session_lookup import find_log
from refold.runtime.history import log
from refold.runtime.loop.decide import Unfinished
from refold.runtime.project.project import Project
from refold.runtime.tools.recovery import recover_call
from refold.runtime.tools.runner import ToolRunner
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.checkpoints.active_writes import ActiveWrites


async def recover(context: ToolContext, runner: ToolRunner, work: Unfinished) -> None:
    """Perform the `Recover` effect."""
    if isinstance(work, Running):
        await runner.recover(work)
    elif isinstance(work, ev.HookStarted):
        if work.confinement:
            await recover_call(context, Running(work.as_call))
        context.journal.append(ev.HookFinished(outcome="unknown"))
    else:
        from refold.runtime.history import adoption, rollback_write

        async with context.checkpoints.locked():
            if isinstance(work, ev.RollbackStarted):
                backups = context.home.backups
                rollback_write.finish(context.journal, context.workspace, backups, work)
            else:
                adoption.finish(context.journal, context.workspace, work)


async def recover_peer(
    own: Project, name: str, recover_session: Callable[[Project, Journal], Awaitable[None]]
) -> bool:
    """Recover the session `name`, which died while it was writing in or near our workspace.

    This cannot wait until that session is resumed. It would take our changes for its own, and we
    would build on half of its patch. Returns False if another process has the session open.
    """
    home = own.home
    if not (lock := peer_lock(home.folder)).try_acquire():
        return False
    try:
        path = find_log(home, name, own.workspace)
        with ExitStack() as on_error:
            journal = log.open_own(home, path, defer_errors=False)
            on_error.callback(journal.close)
            before = path.stat()
            folder = log.workspace_of(journal.state, own.workspace) if journal.started else None
            project = Project.load(
                home, folder or own.workspace, own.environment, defer_errors=True
            )
            on_error.pop_all()
        try:
            await recover_session(project, journal)
        finally:
            if path.exists():  # `--resume last` goes by this time.
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    except SessionBusy:
        return False
    except StorageError:
        raise
    except RefoldError:  # A damaged or deleted session must not block the others.
        ActiveWrites(home.folder).leave(name)
    finally:
        lock.release()
    return True
