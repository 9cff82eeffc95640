"""Find the session that the user means, from any folder inside its project."""

import os
import stat
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from refold.events.errors import RefoldError
from refold.events.files import encode_path
from refold.events.store.home import Home, SessionSummary


def find_log(home: Home, name: str, here: Path) -> Path:
    """Find a log as `Home.find` does, but look for `last` in the project that contains `here`."""
    if name != "last":
        return home.find(name, here)
    project = project_of(home, here)
    log = home.find(name, project)
    # Taking an older session for the last would undo or continue the wrong work.
    for newer in takewhile(lambda summary: summary.session != log.stem, home.summaries(project)):
        if newer.workspace is None:
            raise RefoldError(
                f"session {newer.session} may be the last, but is too damaged to tell its folder. "
                f"`refold salvage {newer.session}` saves what it can; or name {log.stem}, "
                "the latest undamaged one"
            )
    return log


def project_of(home: Home, here: Path, known: Iterable[SessionSummary] | None = None) -> Path:
    """Return the nearest folder that has sessions, from `here` up to its repository's top.

    `known` has the summaries of all sessions, if the caller has already read them.
    """
    used: set[str | None] = set()
    for summary in home.summaries() if known is None else known:
        used |= {summary.workspace, summary.worktree_of}
        if encode_path(here) in used:
            return here
    return next((folder for folder in folders_up(here) if encode_path(folder) in used), here)


def folders_up(here: Path) -> list[Path]:
    """List the possible project folders: `here` and its parents, up to its repository's top."""
    folders = [here]
    for above in here.parents:
        if os.path.lexists(folders[-1] / ".git") or _holds_many_projects(above):
            break
        folders.append(above)
    return folders


def _holds_many_projects(folder: Path) -> bool:
    """Return whether this is the user's home, a parent of it, or a shared folder like /tmp."""
    is_home = Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder)
    return is_home or bool(folder.stat().st_mode & stat.S_ISVTX)
