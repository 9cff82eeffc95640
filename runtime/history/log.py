"""Start a new log, or open an existing one for writing."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import date
from functools import partial
from pathlib import Path

from refold.events import FORMAT, VERSION
from refold.events import types as ev
from refold.events.access import Harness
from refold.events.errors import SessionBusy, UsageError
from refold.events.files import decode_path, encode_path
from refold.events.log.journal import Journal
from refold.events.log.reader import events_of_type
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.home import Home, prompts_in, summarise
from refold.events.store.lock import peer_lock
from refold.events.store.session_lookup import find_log
from refold.events.values import Model, ToolSpec
from refold.events.views.usage import unanswered_request
from refold.runtime.config.settings import Values
from refold.runtime.loop.prompt import system_prompt
from refold.runtime.project.project import Project
from refold.runtime.providers.catalog import at_usual_address
from refold.runtime.tools import TOOLS

_PEER_WAIT_S = 30


def first_event(
    session: str,
    workspace: Path,
    model: Model,
    tools: tuple[ToolSpec, ...] | None = None,
    harness: Harness = "minimal",
    values: Values = Values(),  # noqa: B008 (frozen)
) -> ev.SessionStarted:
    """Return the event that starts a new session."""
    own, added = values.system_prompt or "", values.append_system_prompt or ""
    return ev.SessionStarted(
        format=FORMAT,
        version=VERSION,
        session=session,
        workspace=encode_path(workspace),
        model=model,
        instructions=system_prompt(workspace, _platform(), date.today(), harness, own, added),
        tools=tools or tuple(tool.spec for tool in TOOLS.values()),
    )


def _platform() -> str:
    """Describe the system to the model, which otherwise writes for GNU tools and a recent bash."""
    system = os.uname()
    platform = f"{system.sysname} {system.machine}"
    if sys.platform == "darwin":
        from refold.sandbox.exec.environment import find_shell

        is_apples = find_shell({}) == "/bin/bash"
        platform += ", with BSD tools and bash 3.2" if is_apples else ", with BSD tools"
    return platform


def open_own(
    home: Home, path: Path, as_subagent: bool = False, *, defer_errors: bool = True
) -> Journal:
    """Open and lock a log in this home's sessions folder."""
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
    # Another session may be recovering this one, which does not take long.
    lock, deadline = peer_lock(home.folder), time.monotonic() + _PEER_WAIT_S
    while not lock.try_acquire() and time.monotonic() < deadline:
        time.sleep(0.02)
    try:
        return Journal(path, home.blobs, Secrets({}))
    finally:
        lock.release()


def discard_if_empty(journal: Journal) -> None:
    """Close a journal, and delete its file if nothing was ever written to it."""
    with closing(journal), suppress(OSError):
        if not journal.path.stat().st_size:
            journal.path.unlink()


def refuse_subagent(path: Path) -> None:
    """Raise if the log is a subagent's. A subagent has no workspace to continue in."""
    if (summary := summarise(path)) and (parent := summary.parent):
        raise UsageError(
            f"{path.stem} is a subagent of session {parent}, and has no folder of its own. "
            f"Resume, undo or roll back {parent}, whose log has the work that was merged; "
            f"or go on from the subagent's files: refold fork {path.stem} --into DIR"
        )


def workspace_of(state: State, current: Path) -> Path:
    """Return the session's workspace, or `current` if that folder no longer exists."""
    own = decode_path(state.workspace)
    return Path(own).resolve() if os.path.isdir(own) else current


def project_for_log(
    journal: Journal,
    home: Home,
    current: Path,
    environment: Mapping[str, str],
    *,
    trust: bool = False,
) -> Project:
    """Load the project that a log belongs to. If that fails, the journal is closed."""
    try:
        folder = workspace_of(journal.state, current) if journal.started else current
        own = Path(decode_path(journal.state.workspace)) if journal.started else folder
        if own != folder and home.copy_record(own).exists():
            from refold.sandbox.copies.lasting_copy import copy_at

            if (copy := copy_at(home, own)) and copy.is_worktree:
                folder = own  # It is gone, but its session must not move into the project unasked.
        return load_project(home, folder, environment, trust=trust, defer_errors=journal.started)
    except BaseException:
        discard_if_empty(journal)
        raise


def load_project(
    home: Home,
    folder: Path,
    environment: Mapping[str, str],
    *,
    trust: bool = False,
    defer_errors: bool = False,
) -> Project:
    """Load the project in a folder, which may be a worktree or the folder of a fork."""
    load = partial(Project.load, home, trust=trust, defer_errors=defer_errors)
    if home.copy_record(folder).exists():
        from refold.sandbox.copies.lasting_copy import copy_at

        if (copy := copy_at(home, folder)) and copy.is_worktree and copy.project.is_dir():
            project = load(copy.project, environment)
            return project.for_worktree(folder, copy.environment(environment), copy.hidden)
        environment = copy.environment(environment) if copy else environment
    return load(folder, environment)


def take_over(journal: Journal, workspace: Path, hidden: tuple[str, ...] = ()) -> None:
    """Repair a half-written last line, and log that this process has resumed the session."""
    torn = journal.repair_tail()
    lost = unanswered_request(journal.path) if journal.state.conversation.turn else None
    journal.append(
        ev.SessionResumed(
            format=FORMAT,
            version=VERSION,
            workspace=encode_path(workspace),
            torn=torn,
            hidden=hidden,
        )
    )
    if lost:
        journal.append(lost)  # The provider charges for it, so totals and budgets count it.


def switch_to(journal: Journal, model: Model, *, trusted: bool = True) -> None:
    """Switch models. An untrusted log cannot choose the address that gets the user's key."""
    model = model if trusted else at_usual_address(model)
    if model != journal.state.model:
        journal.append(ev.ModelSwitched(model=model))


def session_to_continue(home: Home, here: Path) -> str:
    """Return the id of the last session, or if that only logs a merge, of the merged session."""
    log = find_log(home, "last", here)
    if next(prompts_in(log), None) is None:
        for event in events_of_type(log, "adoption_started"):
            if isinstance(event, ev.AdoptionStarted) and event.worktree:
                return event.run if home.log_path(event.run).exists() else log.stem
    return log.stem
