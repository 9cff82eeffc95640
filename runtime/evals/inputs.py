"""A run's files, put in the store: a folder as it is now, or as a commit has it."""

import os
import stat
from contextlib import closing, suppress
from pathlib import Path

from refold.events.errors import UsageError
from refold.events.files import FileState, encode_path
from refold.events.store.home import Home
from refold.events.store.manifest import read_manifest
from refold.sandbox.checkpoints.tracker import Tracker
from refold.sandbox.files.transaction import split_path
from refold.sandbox.git.repository import Repository, way_up

_FOLDER = FileState(mode=0o755)


def folder_files(folder: Path, home: Home) -> dict[str, FileState]:
    with closing(Tracker(folder, home.blobs, home.folder)) as tracker:
        taken = tracker.start(lambda paths: None)
    if any(gap.reason == "over the cap" for gap in taken.uncovered):
        raise UsageError(f"folder: {folder} is larger than checkpoints cover")
    return read_manifest(taken.manifest, home.blobs)


def places_of(folder: Path) -> tuple[Path, ...]:
    """The folder and its repository, which may be elsewhere."""
    history = Path(Repository(way_up(os.fspath(folder))[-1]).common).resolve()
    return (folder, history) if history.exists() else (folder,)


def if_known(folder: Path, commit: str | None) -> str:
    """A session may come from another repository, and git forgets a commit that was amended."""
    from dulwich.errors import NotGitRepository
    from dulwich.repo import Repo, UnsupportedExtension

    with suppress(NotGitRepository, UnsupportedExtension, OSError, ValueError):
        if commit:
            with Repo.discover(folder) as repository:
                return commit if commit.encode() in repository else ""
    return ""


def commit_files(folder: Path, name: str, home: Home) -> tuple[dict[str, FileState], str]:
    """Also the commit's full id. Git is not run: someone else's config can name programs."""
    from dulwich.errors import NotGitRepository, NotTreeError
    from dulwich.object_store import iter_tree_contents, peel_sha, tree_lookup_path
    from dulwich.objects import Commit
    from dulwich.objectspec import AmbiguousShortId, parse_object
    from dulwich.repo import Repo

    try:
        repository = Repo.discover(folder)
    except NotGitRepository:
        raise UsageError(f"commit: {folder} is not in a git repository") from None
    files: dict[str, FileState] = {}
    with repository, home.blobs.batch() as put:
        store = repository.object_store
        try:
            commit = peel_sha(store, parse_object(repository, name).id)[1]
        except (KeyError, ValueError, IndexError, AmbiguousShortId):
            commit = None
        if not isinstance(commit, Commit):
            raise UsageError(f"commit: {name[:60]!r} names no commit in {repository.path}")
        within = os.fsencode("/".join(folder.relative_to(repository.path).parts))
        try:
            mode, tree = tree_lookup_path(store.__getitem__, commit.tree, within)
            if not stat.S_ISDIR(mode):
                raise NotTreeError(tree)
            for entry in iter_tree_contents(store, tree, include_trees=True):
                if path := encode_path(os.fsdecode(entry.path)):
                    split_path(path)
                    if stat.S_ISLNK(entry.mode):
                        target = os.fsdecode(store[entry.sha].as_raw_string())
                        files[path] = FileState(link=encode_path(target))
                    elif stat.S_ISREG(entry.mode):
                        blob = put(store[entry.sha].as_raw_string())
                        files[path] = FileState(blob, 0o755 if entry.mode & 0o100 else 0o644)
                    else:  # A submodule stays empty, as in a new clone.
                        files[path] = _FOLDER
        except (KeyError, NotTreeError):
            raise UsageError(f"commit: {name[:60]!r} lacks {folder}, or some of it") from None
    return files, commit.id.decode()
