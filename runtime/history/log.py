"""How a process starts a log, or takes one over."""

import os
import time
from pathlib import Path

from refold.events import FORMAT, VERSION
from refold.events import types as ev
from refold.events.errors import SessionBusy, UsageError
from refold.events.files import decode_path, encode_path
from refold.events.log.journal import Journal
from refold.events.secrets.known_keys import Secrets
from refold.events.state import State
from refold.events.store.home import Home, summarise
from refold.events.store.lock import peer_lock
from refold.events.values import Model, ToolSpec
from refold.runtime.loop.prompt import system_prompt
from refold.runtime.providers.catalog import at_usual_address
from refold.runtime.tools import TOOLS

_PEER_WAIT_S = 30


def first_event(
    session: str, workspace: Path, model: Model, tools: tuple[ToolSpec, ...] | None = None
) -> ev.SessionStarted:
    system = os.uname()
    return ev.SessionStarted(
        format=FORMAT,
        version=VERSION,
        session=session,
        workspace=encode_path(workspace),
        model=model,
        instructions=system_prompt(workspace, f"{system.sysname} {system.machine}"),
        tools=tools or tuple(tool.spec for tool in TOOLS.values()),
    )


def open_own(
    home: Home, path: Path, as_subagent: bool = False, *, defer_errors: bool = True
) -> Journal:
    if not home.keeps(path):
        raise UsageError(
            f"{path} is not in {home.sessions}, so it is only read. "
            f"`refold fork {path}` makes a copy that can be continued"
        )
    if not as_subagent:
        refuse_subagent(path)
    try:
        return Journal(path, home.blobs, Secrets({}))
    except SessionBusy:
        if not defer_errors:
            raise
    # It may only be that a neighbour is recovering it, which is soon over.
    lock, deadline = peer_lock(home.folder), time.monotonic() + _PEER_WAIT_S
    while not lock.try_acquire() and time.monotonic() < deadline:
        time.sleep(0.02)
    try:
        return Journal(path, home.blobs, Secrets({}))
    finally:
        lock.release()


def refuse_subagent(path: Path) -> None:
    """Its folder is gone or is its parent's, so any other folder would be the wrong one."""
    if (summary := summarise(path)) and (parent := summary.parent):
        raise UsageError(
            f"{path.stem} is a subagent of session {parent}, and has no folder of its own. "
            f"Resume, undo or roll back {parent}, whose log has the work that was merged; "
            f"or go on from the subagent's files: refold fork {path.stem} --into DIR"
        )


def workspace_of(state: State, current: Path) -> Path:
    """The session's own folder, unless that is gone."""
    own = decode_path(state.workspace)
    return Path(own).resolve() if os.path.isdir(own) else current


def take_over(journal: Journal, workspace: Path, hidden: tuple[str, ...] = ()) -> None:
    torn = journal.mend()
    journal.append(
        ev.SessionResumed(
            format=FORMAT,
            version=VERSION,
            workspace=encode_path(workspace),
            torn=torn,
            hidden=hidden,
        )
    )


def switch_to(journal: Journal, model: Model, *, trusted: bool = True) -> None:
    """Someone else's log is data: it does not get to choose where the user's key is sent."""
    model = model if trusted else at_usual_address(model)
    if model != journal.state.model:
        journal.append(ev.ModelSwitched(model=model))
