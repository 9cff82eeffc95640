"""The events with which a process starts a log, or takes one over."""

import os
from pathlib import Path

from refold.events import FORMAT, VERSION
from refold.events import types as ev
from refold.events.files import decode_path, encode_path
from refold.events.home import Home
from refold.events.journal import Journal
from refold.events.values import Model
from refold.runtime.prompt import system_prompt
from refold.runtime.tools import TOOLS


def first_event(session: str, workspace: Path, model: Model) -> ev.SessionStarted:
    system = os.uname()
    return ev.SessionStarted(
        format=FORMAT,
        version=VERSION,
        session=session,
        workspace=encode_path(workspace),
        model=model,
        instructions=system_prompt(workspace, f"{system.sysname} {system.machine}"),
        tools=tuple(tool.spec for tool in TOOLS.values()),
    )


def is_foreign(journal: Journal, home: Home) -> bool:
    """A log from elsewhere is data: the folder and the address that it names have no authority."""
    return journal.path.parent != home.sessions


def workspace_of(journal: Journal, home: Home, current: Path) -> Path:
    """The session's own folder, unless that is gone."""
    if journal.started and not is_foreign(journal, home):
        own = Path(decode_path(journal.state.workspace))
        if own.is_dir():
            return own.resolve()
    return current


def take_over(journal: Journal, workspace: Path) -> None:
    torn = journal.mend()
    journal.append(
        ev.SessionResumed(
            format=FORMAT, version=VERSION, workspace=encode_path(workspace), torn=torn
        )
    )
