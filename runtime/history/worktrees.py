"""Create and remove worktrees, and find their unmerged work. See docs/worktrees.md."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import BlobError, RefoldError, SessionBusy
from refold.events.files import (
    FileChange,
    FileState,
    Uncovered,
    decode_path,
    encode_path,
    shown_path,
    some_paths,
)
from refold.events.log.journal import Journal, lock_log
from refold.events.log.reader import LogReader
from refold.events.store.home import Home
from refold.events.store.manifest import read_inventory
from refold.runtime.history import log
from refold.runtime.history.isolated_git import isolated_git
from refold.runtime.history.merge_back import Work, is_lost_work, store_file
from refold.runtime.project.project import Project
from refold.sandbox.checkpoints.restore import plan_restore
from refold.sandbox.checkpoints.state_merge import Clash, StateMerger
from refold.sandbox.copies.lasting_copy import LastingCopy, MergeRecord, all_copies, new_root
from refold.sandbox.copies.lease import CopyLayout
from refold.sandbox.copies.workspace_copy import (
    WorkspaceCopy,
    repository_top,
    scan_folder,
    store_folder,
)
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.dulwich_adapter import find_commit
from refold.sandbox.git.repository import Repository, parse_packed_refs
from refold.sandbox.git.state import GitState

_CANNOT_COPY = ("over the cap", "unreadable")


class KeptWorktree(Struct, frozen=True):
    folder: str
    reason: str


@contextmanager
def starting(
    project: Project, journal: Journal, hidden: Collection[str], *, trust: bool
) -> Iterator[Project]:
    """Make a worktree for a new log, and yield its project. If the block raises, it is removed."""
    load = partial(log.load_project, project.home, environment=project.environment, trust=trust)
    with ExitStack() as on_failure:
        try:
            # From inside a worktree too, it is the user's own folder that is copied.
            made = _create(load(project.root), journal.path.stem, hidden)
            on_failure.callback(made.remove, project.home)
            own = load(made.path)
        except BaseException:
            log.discard_if_empty(journal)
            raise
        yield own
        on_failure.pop_all()


def _create(project: Project, session: str, hidden: Collection[str]) -> LastingCopy:
    """Copy the project for a new session. `hidden` has the names that the session hides."""
    home, source = project.home, project.workspace
    root, top = new_root(home, source, session, project.environment), repository_top(source)
    own_top = root / "files" / (top.name or "project")  # Some tools depend on the folder's name.
    layout = CopyLayout(root, own_top, own_top / source.relative_to(top))
    record = LastingCopy(
        source=encode_path(source),
        root=encode_path(root),
        folder=encode_path(layout.folder),
        session=session,
        hidden=tuple(hidden),
    )
    record.save(home)  # This comes first, so that gc finds what a kill leaves.
    try:
        copy = WorkspaceCopy(
            home, source, layout, hidden=project.hidden_paths(hidden), backdate=True
        )
        unread = [decode_path(path) for path in project.hidden_in_workspace(hidden)]
        found = scan_folder(source, home, hidden=unread)
        if missing := [p for p, why in found.uncovered.items() if why in _CANNOT_COPY]:
            raise RefoldError(
                f"a worktree would lack {some_paths(missing)}, which cannot be read or is over the "
                "limits of checkpoints",
                "Make git ignore it, or hide it with --hide",
            )
        copy.sync_to(found.files)
        copy.make_project(project.environment, lasting=True)
        manifest = store_folder(layout.folder, home, home.blobs)
        record = replace(record, links=copy.links, linked=copy.linked, manifest=manifest)
        folders = (record.path / each for each in ("", *_nested_repositories(record, home)))
        tips = (tip for folder in folders for tip in _tips(Repository.containing(folder)).values())
        record = replace(record, commits=tuple(dict.fromkeys(tips)))
        record.save(home)
    except BaseException:
        record.remove(home)
        raise
    return record


def unmerged_work(worktree: LastingCopy, home: Home) -> Work:
    """Return what has changed in a worktree and is not merged, whoever changed it."""
    start, now = read_inventory(worktree.manifest, (), home.blobs), scan_folder(worktree.path, home)
    before, after, left_out = _with_merges(start.files, worktree, home), now.files, []
    # A large file is a link too, but replacing or deleting that link is a change to the project.
    linked = tuple(f"{p}/" for p in worktree.linked if (worktree.project / decode_path(p)).is_dir())
    for path, reason in now.uncovered.items():
        if f"{path}/".startswith(linked):
            continue
        if reason == "too large" and (state := store_file(worktree.path, path, home.blobs)):
            after[path] = state
            continue
        entry, is_made = Uncovered(path, reason), path not in start.uncovered
        is_nested_repository = reason == "git's own" and path != ".git"
        if is_lost_work(entry, is_made=is_made) or (is_made and is_nested_repository):
            left_out.append(entry)
    changes = tuple(
        FileChange(path, before.get(path), after.get(path))
        for path in sorted(before.keys() | after.keys())
        if before.get(path) != after.get(path)
        and not f"{path}/".startswith(linked)
        and "__pycache__" not in path.split("/")
        # A file that checkpoints no longer cover has not been deleted.
        and (path in after or not os.path.lexists(worktree.path / decode_path(path)))
    )
    return Work(changes, left_out=tuple(left_out))


def new_commits(worktree: LastingCopy, nested: str = "") -> dict[str, str]:
    """Return the refs, HEAD included, whose commits the project does not have.

    They are those of the worktree's own repository, or of the one in its folder `nested`.
    """
    repository = Repository.containing(worktree.path / nested)
    if not Path(repository.top).is_relative_to(decode_path(worktree.root)):
        return {}
    made = {ref: tip for ref, tip in _tips(repository).items() if tip not in worktree.commits}
    original = worktree.project / nested
    return {ref: tip for ref, tip in made.items() if not find_commit(original, tip)}


def keep_commits(worktree: LastingCopy, environment: Mapping[str, str]) -> str:
    """Copy the new commits of the worktree's HEAD to the project. Return their ref there, or ""."""
    if not (tip := new_commits(worktree).get("HEAD")):
        return ""
    if not (project := GitState.of(worktree.project)):
        raise RefoldError(f"{worktree.project} has no repository that could keep its commits")
    known = (f"^{each}" for each in set(worktree.commits) if find_commit(worktree.project, each))
    with isolated_git(Repository.containing(worktree.path), environment) as git:
        pack = git("pack-objects", "--revs", "--stdout", stdin="\n".join([tip, *known]).encode())
    ref = f"refs/refold/{worktree.session}"
    with isolated_git(project.repository, environment) as git:
        git("index-pack", "--stdin", stdin=pack)
        git("update-ref", ref, tip)
    return ref


def why_kept(
    worktree: LastingCopy, home: Home, *, expendable: Collection[str] = (), keeps_head: bool = False
) -> str:
    """Describe the work that removing a worktree would lose, apart from the `expendable` paths.

    `keeps_head` means that the caller will save the commits of HEAD.
    """
    if not (worktree.manifest and worktree.exists):
        return ""
    try:
        work = unmerged_work(worktree, home)
        # The project may have got some of the changes in another way.
        plan = plan_restore(worktree.project, work.changes, home.blobs, dry_run=True)
    except RefoldError as error:
        return f"it cannot be compared with the files that it began with: {error}"
    paths = [change.path for change in plan.changes] + [clash.path for clash in plan.conflicts]
    paths += (entry.path for entry in work.left_out)
    if paths := [path for path in paths if path not in expendable]:
        return f"it has unmerged work in {some_paths(paths)}"
    for nested in ("", *_nested_repositories(worktree, home)):
        commits = new_commits(worktree, nested)
        saved = commits.get("HEAD") if keeps_head and not nested else None
        if refs := [ref for ref, tip in commits.items() if tip != saved]:
            top = shown_path(encode_path(repository_top(worktree.path / nested)))
            place = ["-C", shown_path(encode_path(worktree.project / nested))] if nested else []
            fetch = shlex.join(["git", *place, "fetch", top, refs[0]])
            where = some_paths(refs) + (nested and f" of {shown_path(encode_path(nested))}")
            return f"it has unmerged work in {where}, which only `{fetch}` brings back"
    return ""


def sessions_in(worktree: LastingCopy, home: Home) -> list[str]:
    """Return the ids of the sessions that work in a worktree, such as forks of its first one."""
    return [s.session for s in home.summaries(worktree.path) if s.workspace == worktree.folder]


@contextmanager
def unused(worktree: LastingCopy, home: Home) -> Iterator[None]:
    """Keep the worktree's sessions closed during the block. Raise SessionBusy if one is open."""
    with ExitStack() as locks:
        for path in map(home.log_path, {worktree.session, *sessions_in(worktree, home)}):
            if path.exists():
                locks.callback(os.close, lock_log(path))
        yield


def sweep(home: Home, *, dry_run: bool = False) -> tuple[int, tuple[KeptWorktree, ...]]:
    """Remove the worktrees that have no session and no unmerged work.

    Return their number, and those that have no session but were kept. The helper files of a fork
    whose folder is gone are removed too.
    """
    removed, kept = 0, []
    for copy in all_copies(home):
        if not copy.is_worktree:
            if not (copy.exists or dry_run):
                copy.remove(home)
        elif not sessions_in(copy, home):
            with suppress(SessionBusy), unused(copy, home):  # It may be being built.
                if reason := why_kept(copy, home):
                    kept.append(KeptWorktree(copy.folder, reason))
                    continue
                removed += 1
                if not dry_run:
                    copy.remove(home)
    return removed, tuple(kept)


def _with_merges(
    start: Mapping[str, FileState], worktree: LastingCopy, home: Home
) -> dict[str, FileState | None]:
    """Return the worktree's first files, with the changes that the project has got from it.

    Each change is merged in, since an earlier merge of the same file may have been undone.
    """
    files: dict[str, FileState | None] = dict(start)
    merger = StateMerger(lambda path, digest: home.blobs[digest])
    for merge in worktree.merges:
        for change in _still_merged(merge, home):
            with suppress(Clash, BlobError):  # It then counts as unmerged.
                state = merger.apply(change.path, [change], files.get(change.path))
                if state and state.blob and state != change.after:
                    home.blobs.put(merger.content(change.path, state.blob))
                files[change.path] = state
    return files


def _still_merged(merge: MergeRecord, home: Home) -> list[FileChange]:
    """Return the changes that were written and not undone. If the log is gone, assume none."""
    written: set[str] = set()
    with suppress(RefoldError):
        for applied in LogReader(home.log_path(merge.session)).state().files.applied:
            if applied.call.id == merge.call_id:
                written.update(applied.checkpoint.paths)
    return [change for change in merge.changes if change.path in written]


def _nested_repositories(worktree: LastingCopy, home: Home) -> list[str]:
    """Return the folders of the submodules and other repositories that the worktree began with."""
    uncovered = read_inventory(worktree.manifest, (), home.blobs).uncovered
    return [decode_path(path.removesuffix("/.git")) for path in uncovered if path.endswith("/.git")]


def _tips(repository: Repository) -> dict[str, str]:
    """Return the commits of HEAD, the stash and each branch."""
    folder = repository.common_dir
    loose = (os.fspath(path.relative_to(folder)) for path in (folder / "refs/heads").rglob("*"))
    packed = parse_packed_refs(read_file(folder / "packed-refs"))
    refs = {"HEAD", "refs/stash", *loose, *(r for r in packed if r.startswith("refs/heads/"))}
    return {ref: tip for ref in sorted(refs) if (tip := repository.resolve(ref))}
