"""Write which lines of a commit the agent wrote to the commit's git note. See docs/annotate.md."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError, UsageError
from refold.events.files import shown_path
from refold.events.log.reader import LogReader
from refold.events.store.home import Home
from refold.events.store.lock import FileLock
from refold.runtime.history import git_notes
from refold.runtime.history.commit_authorship import CommittedFile, CommitTimes, LineCounts
from refold.runtime.history.commit_lines import added_lines
from refold.runtime.history.file_history import History
from refold.runtime.history.git_notes import Note
from refold.runtime.history.isolated_git import IsolatedGit, isolated_git
from refold.runtime.history.origin import Origin, origins
from refold.runtime.sharing.export import redacted
from refold.sandbox.git.repository import Repository

Lines = dict[str, dict[int, Origin]]  # By path, the origin of each line number.


class AnnotatedCommit(Struct, frozen=True):
    commit: str
    lines: int  # The commit's new lines that the agent wrote.
    files: int
    sessions: tuple[str, ...]
    changed: bool  # Whether the note is new or different.
    skipped: str = ""  # Why its existing note cannot be extended.


class Annotation(Struct, frozen=True):
    commits: tuple[AnnotatedCommit, ...]
    problems: tuple[str, ...]  # Why some lines may not be attributed.


def annotate(
    revision: str = "HEAD",
    folder: Path | str = ".",
    *,
    prompts: bool = False,
    dry_run: bool = False,
    environment: Mapping[str, str] = os.environ,
) -> Annotation:
    """Write a note for one commit, or for each commit of a range such as `main..HEAD`.

    A note holds no prompt text without `prompts`. Whatever an existing note says is kept.
    """
    home, repository = Home.named_in(environment), Repository.containing(Path(folder).resolve())
    if not (repository.git_dir / "HEAD").is_file():
        raise UsageError(f"{Path(folder).resolve()} is not in a git repository")
    # Git does not notice if the notes change between reading and writing them.
    with FileLock(home.folder / "locks" / "notes"), isolated_git(repository, environment) as git:
        writer = _Writer(git, Path(repository.top or "/"), home, environment)
        done = [
            writer.annotate(c, prompts=prompts, dry_run=dry_run) for c in _commits(git, revision)
        ]
    return Annotation(tuple(done), tuple(dict.fromkeys(writer.history.problems)))


def _commits(git: IsolatedGit, revision: str) -> list[str]:
    named = [revision] if ".." in revision else [f"{revision}^{{commit}}"]
    with suppress(RefoldError, ValueError):
        listed = git("rev-list", "--no-walk", "--reverse", "--end-of-options", *named, "--")
        return listed.decode().split()
    raise UsageError(f"{revision[:100]!r} is not a commit or a range of commits")


def _times_and_parents(git: IsolatedGit, commit: str) -> tuple[CommitTimes, list[str]]:
    log = git("log", "--first-parent", "--max-count=2", "--format=%at %ct %P", commit, "--")
    (authored, committed, *parents), *earlier = map(str.split, log.decode().splitlines())
    # A parent that was rebased along with the commit was committed after this work began.
    since = (int(time) for row in earlier for time in row[:2] if int(time) <= int(authored))
    return CommitTimes(max(since, default=0), int(authored), int(committed)), parents


class _Writer:
    def __init__(
        self, git: IsolatedGit, top: Path, home: Home, environment: Mapping[str, str]
    ) -> None:
        self._git, self._top, self._home, self._environment = git, top, home, environment
        self._notes, self._identity = git_notes.note_blobs(git), git.identity()
        self._redacted_prompts = cache(self._read_redacted_prompts)
        self.history = History(home, top, certain_only=True)
        self._committed = cache(partial(CommittedFile, history=self.history))

    def annotate(self, commit: str, *, prompts: bool, dry_run: bool) -> AnnotatedCommit:
        counts = LineCounts()
        lines = dict(self._agents_lines(commit, counts))
        made = [origin for own in lines.values() for origin in own.values()]
        sessions = tuple(dict.fromkeys(origin.session for origin in made))
        if not made:
            return AnnotatedCommit(commit, 0, 0, (), changed=False)
        blob = self._notes.get(commit)
        try:
            note = Note.parse(self._git("cat-file", "blob", blob)) if blob else Note.empty(commit)
        except ValueError as error:
            return AnnotatedCommit(commit, len(made), len(lines), sessions, False, str(error))
        before = note.encode()
        _claim(note, lines)
        for session in sessions:
            own = [origin for origin in made if origin.session == session]
            self._describe(note, own, counts, prompts=prompts)
        if (content := note.encode()) != before and not dry_run:
            # With -C, git stores the content as it is, and does not tidy its white space.
            blob = self._git("hash-object", "-w", "--stdin", stdin=content).decode().strip()
            add = ("notes", f"--ref={git_notes.REF}", "add", "--force", "-C", blob, commit)
            self._git(*add, identity=self._identity)
        return AnnotatedCommit(commit, len(made), len(lines), sessions, content != before)

    def _agents_lines(
        self, commit: str, counts: LineCounts
    ) -> Iterator[tuple[str, dict[int, Origin]]]:
        """Yield each file's lines that are new in the commit, and that the agent wrote."""
        times, parents = _times_and_parents(self._git, commit)
        for path, content, new in added_lines(self._git, commit, parents, self._was_written):
            if '"' in path and re.search(r'\s|^"', path):
                self.history.problems.append(f"the format cannot hold the path {shown_path(path)}")
                continue
            own, done = self._committed(self._top / path).attribute(content, new, times)
            # The commit may have been made in a worktree, and fetched from there.
            for copy in map(self._committed, self.history.copies_of(self._top / path)):
                if not own and copy.once_had(content):
                    own, done = copy.attribute(content, new, times)
            counts.add(done)
            if own:
                yield path, own

    def _was_written(self, path: str) -> bool:
        file = self._top / path
        return any(map(self.history.steps_to, (file, *self.history.copies_of(file))))

    def _describe(
        self, note: Note, made: list[Origin], counts: LineCounts, *, prompts: bool
    ) -> None:
        """Add or update a session's record. `made` has the origin of each of its lines."""
        session = made[0].session
        key, records = git_notes.key_of(session), note.metadata["prompts"]
        accepted = sum(len(run) for own in note.files.values() for run in own.get(key, ()))
        if not accepted:
            return
        [(model, _)] = Counter(origin.model for origin in made).most_common(1)
        earlier = records[key] if isinstance(records.get(key), dict) else {}
        messages = earlier.get("messages", [])
        if prompts:
            texts = self._redacted_prompts(session)
            said = (texts.get(seq) for seq in sorted({origin.seq for origin in made}))
            messages = [{"type": "user", "text": t} for t in dict.fromkeys(said) if t] or messages
        records[key] = earlier | {
            "agent_id": {"tool": git_notes.TOOL, "id": session, "model": model},
            "messages": messages,
            "total_additions": max(counts.added[session], accepted),
            "total_deletions": counts.deleted[session],
            "accepted_lines": accepted,
            "overriden_lines": counts.overridden[session],  # The format spells it so.
        }

    def _read_redacted_prompts(self, session: str) -> dict[int, str]:
        """Return the prompt behind each of a session's calls, masked as in an export."""
        log = self._home.log_path(session)
        try:
            with redacted(log, self._home, self._top, self._environment, for_reading=True) as made:
                return {o.seq: o.prompt for o in origins(LogReader(made[0]).state()).values()}
        except RefoldError as error:
            self.history.problems.append(f"the prompts of session {session} are left out: {error}")
            return {}


def _claim(note: Note, lines: Lines) -> None:
    """Add the agent's lines to a note, except those that it already attributes."""
    for path, own in lines.items():
        claimed = note.keys_of(path, range(1, max(own) + 1))
        numbers = defaultdict(list)
        for number in own.keys() - claimed.keys():
            numbers[git_notes.key_of(own[number].session)].append(number)
        for key, added in sorted(numbers.items()):
            runs = note.files.setdefault(path, {}).setdefault(key, [])
            runs += git_notes.ranges_of(added)
            runs.sort(key=lambda run: run.start)
