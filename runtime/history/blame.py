"""Find which tool call wrote each line of a file, using the logs of all sessions.

The agent's changes and all rollbacks are applied in time order. Any difference between one of them
and the next is attributed to the user. Lines that no log explains are looked up in git notes.
"""

import os
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError, UsageError
from refold.events.store.blobs import digest_of
from refold.events.store.home import Home
from refold.runtime.history import git_notes
from refold.runtime.history.authorship import Authorship, split_lines
from refold.runtime.history.file_history import History
from refold.runtime.history.isolated_git import isolated_git
from refold.runtime.history.origin import Origin
from refold.sandbox.checkpoints.merge import matching_lines
from refold.sandbox.checkpoints.unified_diff import is_binary
from refold.sandbox.files.safe_read import READ_BYTES_MAX
from refold.sandbox.git.repository import Repository


class BlameLine(Struct, frozen=True):
    number: int
    text: str
    origin: Origin


class Blame(Struct, frozen=True):
    lines: list[BlameLine]  # Only the lines that an agent wrote.
    total: int
    workspaces: set[Path]  # The workspaces of the sessions that wrote to the file.
    problems: list[str]  # Why some lines may not be attributed.


def blame(file: Path, home: Home) -> Blame:
    """Attribute the current lines of `file`."""
    file = Path(os.path.realpath(file))
    content = _read(file)
    history = History(home)
    authorship = Authorship[Path, Origin](home.blobs)
    for step in history.steps_to(file):
        with history.noting_lost_blobs():
            step.play_on(authorship)
    now = authorship.found(file, digest_of(content), split_lines(content))
    noted = {}
    try:
        noted = _noted(file, now.lines, history)
    except RefoldError as error:
        history.problems.append(f"the git notes cannot be read: {error}")
    lines = [
        BlameLine(at + 1, line.decode(errors="replace"), owner)
        for at, line in enumerate(now.lines)
        if (owner := now.owners[at] or noted.get(at))
    ]
    return Blame(lines, len(now.lines), history.workspaces, list(dict.fromkeys(history.problems)))


def _noted(file: Path, lines: list[bytes], history: History) -> dict[int, Origin]:
    """Return the origins that git notes give to a file's current lines, by index."""
    repository = Repository.containing(file.parent)
    if not (repository.resolve(git_notes.REF) and repository.head()[0]):
        return {}
    history.workspaces.add(top := Path(repository.top or "/"))
    with isolated_git(repository, os.environ) as git:
        path = os.fspath(file.relative_to(top))
        if not git("ls-tree", "HEAD", "--", path).startswith(b"100"):
            return {}
        committed = split_lines(git("cat-file", "blob", f"HEAD:{path}"))
        found = git_notes.origins_in(git, path, history.problems)
    return {now: found[at + 1] for at, now in matching_lines(committed, lines) if at + 1 in found}


def _read(file: Path) -> bytes:
    if not file.is_file():
        problem = "is not a regular file" if file.exists() else "does not exist"
        raise UsageError(f"{file} {problem}")
    if file.stat().st_size > READ_BYTES_MAX:
        raise UsageError(f"{file} is larger than any file that checkpoints cover")
    if is_binary(content := file.read_bytes()):
        raise UsageError(f"{file} is a binary file, so it has no lines")
    return content
