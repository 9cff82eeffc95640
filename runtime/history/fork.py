"""Create sessions from other logs: fork a session at a point, or salvage a damaged one."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.files import FileState, Uncovered, decode_path, encode_path
from refold.events.log.journal import Journal
from refold.events.log.reader import DamagedLog, LogReader
from refold.events.log.salvage import copy_readable
from refold.events.log.subagent_logs import subagents
from refold.events.secrets.masking import Secrets
from refold.events.state import Authority, State, snapshot_at
from refold.events.store.disk import make_private_folder, storing, sync_folder
from refold.events.store.home import Home
from refold.events.store.manifest import read_inventory
from refold.events.views.timeline import commit_at, known_files, point_named, way_between
from refold.runtime.history import log
from refold.runtime.history.rollback import files_differ
from refold.runtime.history.whole_manifest import completion_for, with_whole_manifest
from refold.runtime.loop.decide import Record, decide
from refold.runtime.project.project import Project
from refold.runtime.providers.catalog import ModelChoice, choose
from refold.sandbox.copies.lasting_copy import LastingCopy, new_root
from refold.sandbox.copies.lease import CopyLayout
from refold.sandbox.copies.workspace_copy import WorkspaceCopy, scan_folder
from refold.sandbox.files.remove import remove
from refold.sandbox.git.dulwich_adapter import find_commit
from refold.sandbox.git.repository import head_of


class Fork(Struct, frozen=True):
    session: str
    at: int
    workspace: Path
    # Paths that the log never stored, so the new folder lacks them.
    left_out: tuple[Uncovered, ...] = ()


def fork(
    source: Path,
    home: Home,
    current: Path,
    at: str | None,
    into: Path | None,
    *,
    built: bool = False,
    environment: Mapping[str, str] = os.environ,
) -> Fork:
    """Create a session that is a copy of `source` up to the point `at`.

    The source is only read, so it may be running. `into` is a new folder that gets the files of
    that point, with git and the project's dependencies, unless `built` says that it is ready.
    Without `into`, no file changes.
    """
    if into is None:
        log.refuse_subagent(source)
    arrivals = [0]  # Events before each of these came from someone else.
    places: list[str] = []  # The folders that it has worked in, or in a copy of.

    def note(event: ev.Event) -> None:
        if isinstance(event, ev.SessionStarted | ev.Forked) and event.project:
            places.append(event.project)
        match event:
            case ev.Imported() | ev.Forked(trusted=False) | ev.Salvaged(trusted=False):
                arrivals.append(event.seq)

    reader = LogReader(source, on_event=note)
    parent = reader.state()
    point = reader.seq if at is None else point_named(at, parent, reader.seq)
    own = log.workspace_of(parent, current) if home.keeps(source) else current
    workspace = into.resolve() if into else own
    if into:
        parent = with_whole_manifest(parent, home, own, environment)
    ways = way_between(parent.files.applied, snapshot_at(parent, point).applied)
    changed = (c.path for way in ways for applied in way for c in applied.checkpoint.changes)
    left_out: tuple[Uncovered, ...] = ()
    prefix = (line for _, line in islice(LogReader(source).with_lines(), point))
    with new_session(home, prefix) as (session, journal):
        journal.append(
            ev.Forked(
                session=session,
                parent=source.stem,
                parent_head=journal.head,
                workspace=encode_path(workspace),
                note="" if into else files_differ(changed),
                trusted=home.keeps(source) and point >= arrivals[-1],
                project=encode_path(own) if built else "",
                subagents={m.named: m.session for m in subagents(source) if m.named != m.session},
            )
        )
        log.switch_to(journal, parent.model, trusted=home.keeps(source))
        if home.keeps(source):
            _keep_authority(journal, parent.authority)
        close_open_turn(journal)
        if rest := completion_for(journal.state, parent):
            journal.append(rest)
        if into and not built:
            files, left_out = files_at(parent, point, home, own)
            # The paths in someone else's log say nothing about this machine.
            known = (parent.workspace, *(() if arrivals[-1] else places[::-1]))
            folders = (Path(decode_path(name)) for name in known if home.keeps(source))
            if origin := next(filter(os.path.isdir, folders), None):
                project = log.load_project(home, origin.resolve(), environment, defer_errors=True)
                is_added = _build_project(project, parent, point, files, workspace, session)
                left_out = tuple(each for each in left_out if not is_added(each.path))
            else:
                WorkspaceCopy(home, own, CopyLayout(workspace, workspace, workspace)).sync_to(files)
    return Fork(session, point, workspace, left_out)


def _build_project(
    project: Project,
    state: State,
    point: int,
    files: Mapping[str, FileState],
    folder: Path,
    session: str,
) -> Callable[[str], bool]:
    """Make `folder` a working copy of a project at a point.

    Return a function that says whether a path outside `files` was linked, or is a repository.
    """
    home, source, access = project.home, project.workspace, state.authority.access
    root = new_root(home, source, session, project.environment)
    hidden = project.hidden_paths(access.hidden if access else ())
    copy = WorkspaceCopy(home, source, CopyLayout(root, folder, folder), hidden=hidden)
    commit = commit_at(state, point)
    # At the source's own commit, the copy also gets what the user has staged.
    if not commit or commit == head_of(source)[0] or find_commit(source, commit) != commit:
        commit = None
    copy.sync_to(files, with_hidden=True)  # The folder is the user's, and they hide the same names.
    record = LastingCopy(
        source=encode_path(source),
        root=encode_path(root),
        folder=encode_path(folder),
        inode=folder.stat().st_ino,
    )
    try:
        record.save(home)
        root.mkdir(0o700)
        copy.make_project(project.environment, commit, lasting=True)
        replace(record, links=copy.links).save(home)
    except BaseException:
        for entry in folder.iterdir():
            remove(entry)
        record.remove(home)
        raise
    return lambda path: (
        copy.is_linked(path)
        or (os.path.basename(path) == ".git" and (folder / decode_path(path)).exists())
    )


def _keep_authority(journal: Journal, latest: Authority) -> None:
    """Apply the latest access settings, so that a fork does not restore revoked permissions."""
    if latest.access and latest.access != journal.state.authority.access:
        journal.append(ev.AccessSet(access=latest.access))
    for rule in journal.state.authority.grants:
        if rule not in latest.grants:
            journal.append(ev.GrantRevoked(rule=rule))


@contextmanager
def new_session(home: Home, lines: Iterator[bytes]) -> Iterator[tuple[str, Journal]]:
    """Create a log that starts with `lines`. It appears atomically when the block ends."""
    path = home.new_log_path()
    draft = path.with_suffix(".draft")
    try:
        with storing(draft):
            make_private_folder(draft.parent)
            draft.touch(0o600)
            with draft.open("wb") as copy:
                copy.writelines(lines)
        with closing(Journal(draft, home.blobs, Secrets({}))) as journal:
            yield path.stem, journal
            journal.sync()
            with storing(path):
                draft.rename(path)
                sync_folder(path.parent)
    finally:
        if draft.exists():
            draft.unlink()


def close_open_turn(journal: Journal) -> None:
    """Append the events that end an unfinished turn, without running anything."""
    while isinstance(effect := decide(journal.state), Record):
        journal.append(effect.event)


def files_at(
    state: State, point: int, home: Home, workspace: Path
) -> tuple[dict[str, FileState], tuple[Uncovered, ...]]:
    """Return the files at a point, and the paths that were not covered."""
    known = known_files(state, point)
    # If no tool was ever called, the files are as the user has them now.
    inventory = read_inventory(*known, home.blobs) if known else scan_folder(workspace, home)
    return inventory.files, tuple(Uncovered(*gap) for gap in sorted(inventory.uncovered.items()))


def salvage(source: Path, home: Home, workspace: Path) -> tuple[str, int, list[int]]:
    """Copy what is readable of a damaged log into a new session.

    Return the new session's id, the first damaged line, and the numbers of the lost events.
    """
    try:
        LogReader(source).fold()
    except DamagedLog as damage:
        line = damage.line
    else:
        raise UsageError(f"{source} is not damaged, so there is nothing to salvage")
    with new_session(home, iter(())) as (session, target):
        start = log.first_event(session, workspace, choose(ModelChoice()))
        lost = copy_readable(source, target, start)
        # A different id means that the event marking an import was lost, so do not trust the log.
        own = home.keeps(source) and target.state.session in (source.stem, session)
        target.append(
            ev.Salvaged(session=session, source=source.stem, damaged_line=line, trusted=own)
        )
        if not own:
            log.take_over(target, workspace)
            log.switch_to(target, target.state.model, trusted=False)
    return session, line, lost
