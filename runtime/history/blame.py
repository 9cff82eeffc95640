"""Find which tool call wrote each line of a file, using the logs of all sessions.

The agent's changes and all rollbacks are applied in time order. Any difference between one of them
and the next is attributed to the user. Lines that no log explains are looked up in git notes.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from refold.events.errors import BlobError, RefoldError, UsageError
from refold.events.store.blobs import digest_of
from refold.events.store.home import Home
from refold.runtime.history import git_notes
from refold.runtime.history.authorship import Authorship, split_lines
from refold.runtime.history.file_history import History, Step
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


class LineCounts(Struct):
    """What one session did to some files."""

    added: int = 0
    deleted: int = 0
    overridden: int = 0  # Its lines that the user then changed or deleted.


def blame(file: Path, home: Home) -> Blame:
    """Attribute the current lines of `file`."""
    file = Path(os.path.realpath(file))
    content = _read(file)
    history = History(home)
    authorship = Authorship[Path, Origin](home.blobs)
    for step in history.steps_to(file):
        with _noting_lost_blobs(history):
            _play(authorship, step)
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


def owners_at_commit(
    file: Path,
    content: bytes,
    history: History,
    period: tuple[int, int],
    counts: dict[str, LineCounts],
) -> list[Origin | None]:
    """Attribute the lines of a committed file, and add to `counts` what each session did to it.

    `period` has the times of the commit's parent and of the commit, in git's whole seconds.
    """
    authorship, digest = Authorship[Path, Origin](history.home.blobs), digest_of(content)
    # A command that edits and then commits is logged after its commit, so its start counts.
    steps = [step for step in history.steps_to(file) if step.write.began // 1000 <= period[1]]
    # If the committed content was seen, the calls after that have nothing to do with the commit.
    seen = [n for n, s in enumerate(steps) if s.file == file and digest in (s.before, s.after)]
    if seen:
        del steps[seen[-1] + (steps[seen[-1]].after == digest) :]

    def found(
        name: Path, blob: str | None, lines: list[bytes] | None = None
    ) -> list[Origin | None]:
        owners = authorship.found(name, blob, lines).owners
        for owner, lost in (Counter(authorship.latest(name).owners) - Counter(owners)).items():
            if owner:
                counts[owner.session].overridden += lost
        return owners

    for step in steps:
        origin = step.write.origin
        with _noting_lost_blobs(history):
            if not origin or step.merged or step.write.ts // 1000 < period[0]:
                _play(authorship, step)
                continue
            old = found(step.source, step.before)
            _play(authorship, step)
            new = authorship.latest(step.file).owners
            counts[origin.session].added += (added := new.count(origin) - old.count(origin))
            counts[origin.session].deleted += len(old) + added - len(new)
    return found(file, digest, split_lines(content))


def _play(authorship: Authorship[Path, Origin], step: Step) -> None:
    authorship.play(step.file, step.source, step.before, step.after, step.write.origin, step.merged)


@contextmanager
def _noting_lost_blobs(history: History) -> Iterator[None]:
    try:
        yield
    except BlobError as error:
        history.problems.append(str(error))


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
