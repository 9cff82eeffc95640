"""A folder that holds a project's recorded files. See docs/working-trees.md.

Subagents, `compare`, `eval`, `bisect`, `replay --exec`, `fork --into` and worktrees all use
`WorkspaceCopy`.
"""

import os
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import anyio

from refold.events.errors import RefoldError
from refold.events.files import FileChange, FileState, decode_path, encode_path, some_paths
from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home
from refold.events.store.manifest import Inventory, read_inventory
from refold.sandbox.checkpoints.restore import plan_restore
from refold.sandbox.checkpoints.stat_cache import write_cache
from refold.sandbox.checkpoints.tracker import Tracker
from refold.sandbox.copies.dependency_links import DependencyLinker, Links, find_unrecorded
from refold.sandbox.copies.folder_sync import FolderSync
from refold.sandbox.copies.lease import CopyLayout, leased_folder
from refold.sandbox.copies.path_mapper import PathMapper
from refold.sandbox.copies.private_repository import PrivateRepository
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.files.transaction import read_state, write_changes
from refold.sandbox.git.ignores import Ignores
from refold.sandbox.git.repository import Repository

# Threads that make this many system calls compete for the GIL, and are slower in parallel.
_ONE_BUILD_AT_A_TIME = threading.Lock()


class WorkspaceCopy:
    """A copy of the project `source`, which is only ever read.

    `sync_to` writes the files. `link` or `make_project` then adds what the log does not hold.
    Nothing below a `hidden` path gets into the copy. With `backdate`, files get a time long ago, so
    that no cache mistakes one for its original. `check_cancelled` may raise to stop a long step.
    With `watch`, later syncs of a large copy are quicker, until `stop_watching` is called.
    """

    def __init__(
        self,
        home: Home,
        source: Path,
        layout: CopyLayout,
        *,
        blobs: BlobStore | None = None,
        hidden: Iterable[Path] = (),
        backdate: bool = False,
        watch: bool = False,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self.source, self.layout, self.folder = source, layout, layout.folder
        self.blobs = blobs or home.blobs
        self.paths = PathMapper(source, layout.folder)
        self.linked: tuple[str, ...] = ()  # Relative to the folder, and encoded as in the log.
        self.environment: dict[str, str] = {}  # For commands. `link` and `make_project` set it.
        self._home, self._backdate, self._check_cancelled = home, backdate, check_cancelled
        self._subfolder = layout.folder.relative_to(layout.top)
        self._source_top = (source, *source.parents)[len(self._subfolder.parts)]
        real_paths = (Path(os.path.realpath(path)) for path in hidden)
        self._hidden = [path for path in real_paths if not source.is_relative_to(path)]
        self._linker = DependencyLinker(self._source_top, layout.top, layout.root, self._hidden)
        self._sync = FolderSync(
            self.folder, self.blobs, backdate=backdate, watch=watch, check_cancelled=check_cancelled
        )
        self._repositories: set[Path] = set()

    @property
    def needed_outside(self) -> list[Path]:
        """The folders outside the copy that its links and repositories lead into."""
        return self._linker.needed_outside

    @property
    def links(self) -> Links:
        return self._linker.saved()

    def is_linked(self, path: str) -> bool:
        """Return whether `path` is at or below a linked path."""
        return f"{path}/".startswith(tuple(f"{linked}/" for linked in self.linked))

    def sync_to(
        self,
        files: Mapping[str, FileState],
        write_order: Mapping[str, int] | None = None,
        *,
        with_hidden: bool = False,
    ) -> None:
        """Make the copy hold `files` and nothing else, writing only what differs.

        The first call needs a missing or empty folder. Later calls delete whatever commands have
        added, and no command may be running. In a backdated copy, modification times follow
        `write_order`, so that `make` sees which file is newer.
        `with_hidden` writes hidden files too.
        """
        hidden = (encode_path(os.path.relpath(path, self.source)) for path in self._hidden)
        skipped = tuple(f"{path}/" for path in (*(() if with_hidden else hidden), *self.linked))
        wanted = dict(files)
        for path in [path for path in files if f"{path}/".startswith(skipped)] if skipped else ():
            del wanted[path]
        with self._reporting_errors():
            order = dict(write_order or {})
            self._sync.sync(wanted, order, spared=self._repositories, stale=self.linked)
            self._add_links()

    def stop_watching(self) -> None:
        self._sync.stop_watching()

    def restore(self, files: Mapping[str, FileState | None]) -> tuple[str, ...]:
        """Give these paths these states, leave all others alone, and return the paths written."""
        unknown = FileState(link="")  # Equal to no real state, so that every step is forced.
        steps = [FileChange(path, unknown, state) for path, state in files.items()]
        plan = plan_restore(self.folder, steps, self.blobs, force=True)
        if plan.conflicts:
            raise RefoldError(some_paths(f"{each.path} ({each.reason})" for each in plan.conflicts))
        write_changes(self.folder, plan.changes, self.blobs, through_links=False)
        return tuple(change.path for change in plan.changes)

    def changes(
        self, since: Mapping[str, FileState] | None = None, among: Iterable[str] | None = None
    ) -> list[FileChange]:
        """Return how the copy differs from `since`, by default the files of the last `sync_to`.

        Without `among`, this finds the new files that a checkpoint would cover. New contents are
        stored in `blobs`. Linked paths are left out.
        """
        before = (self._sync.files or {}) if since is None else since
        if among is None:
            found = scan_folder(self.folder, self._home, self.blobs).files
            among = (p for p in before.keys() | found.keys() if before.get(p) != found.get(p))
        changes = (
            FileChange(path, before.get(path), read_state(self.folder, path, self.blobs.put))
            for path in sorted(among)
            if not self.is_linked(path)
        )
        return [change for change in changes if change.before != change.after]

    def link(self, paths: Iterable[str], environment: Mapping[str, str]) -> None:
        """Link these paths from the source, and adapt `environment` for commands in the copy."""
        with self._reporting_errors():
            self.linked = tuple(map(encode_path, paths))
            self._add_links()
            self.environment = self._linker.environment(environment)

    def make_project(
        self, environment: Mapping[str, str], commit: str | None = None, *, lasting: bool = False
    ) -> None:
        """Add what a session needs besides the files: dependencies, large files and git.

        Call it once, after `sync_to`. `commit` is the copy's HEAD; the default is the source's.
        A `lasting` copy has the whole history, and keeps it whatever happens to the source.
        """
        files, ignores = self._sync.files or {}, Ignores(os.fspath(self.source))
        with self._reporting_errors():
            found = list(find_unrecorded(self.source, ignores, files))
            self.linked = tuple(encode_path(p) for p in found if os.path.basename(p) != ".git")
            self._add_links()
            siblings = self._link_rest_of_repository()
            linked = [p for p in map(decode_path, self.linked) if os.path.lexists(self.folder / p)]
            self.linked = tuple(map(encode_path, linked))

            for nested in (os.path.dirname(path) for path in found if path.endswith("/.git")):
                repository = Repository(os.fspath(self.source / nested))
                self._add_repository(
                    repository, self.folder / nested, None, environment, lasting=lasting
                )
            outer = ignores.repository
            if outer and (lasting or Path(outer.top or "/") == self._source_top):
                git = self._add_repository(
                    outer, self.layout.top, commit, environment, lasting=lasting
                )
                prefix = "".join(f"{name}/" for name in self._subfolder.parts)
                large = [path for path in linked if not (self.folder / path).is_dir()]
                # The ignore rules in `files` may be older than these folders.
                folders = [p for p in linked if p not in large and encode_path(p) not in files]
                git.exclude([*siblings, *(prefix + path for path in folders)])
                git.skip_worktree([f":(literal){prefix}{path}" for path in large])
                if prefix:
                    git.skip_worktree([f":(literal,exclude){prefix}"])
            self.environment = self._linker.environment(environment)
        if self._backdate:  # Then the stamps are stable, and the first checkpoint reads no file.
            stamps = self._sync.stamps.items()
            digests = {stamp: bytes.fromhex(b) for path, stamp in stamps if (b := files[path].blob)}
            write_cache(self._home.folder, os.fspath(self.folder), digests)

    def _add_links(self) -> None:
        for path in self.linked:
            self._check_cancelled()
            self._linker.link(self._subfolder / decode_path(path))

    def _link_rest_of_repository(self) -> list[str]:
        """Link what lies beside a project in a subfolder, such as shared settings and packages."""
        paths = []
        for level in (self._subfolder, *self._subfolder.parents)[:-1]:
            for entry in (self._source_top / level.parent).iterdir():
                path = level.with_name(entry.name)
                if entry.name in (".gitignore", ".gitattributes") and entry not in self._hidden:
                    # Git does not follow a link to these files.
                    (self.layout.top / path).write_bytes(read_file(entry, os.O_NOFOLLOW))
                if entry.name not in (".git", level.name):
                    self._linker.link(path)
                    paths.append(os.fspath(path))
        return paths

    def _add_repository(
        self,
        source: Repository,
        top: Path,
        commit: str | None,
        environment: Mapping[str, str],
        *,
        lasting: bool,
    ) -> PrivateRepository:
        self._check_cancelled()
        repository = PrivateRepository(source, top, environment)
        original = self._source_top / top.relative_to(self.layout.top)
        prefix = os.path.relpath(original, source.top or "/")
        repository.create(
            commit, self._hidden, whole=lasting, prefix="" if prefix == "." else prefix
        )
        if lasting:
            root = self.layout.root
            # A copy outside its root is the user's own folder, which they may move anywhere.
            store = root / "objects" / str(len(self._repositories))
            repository.keep_objects(root.parent, store if top.is_relative_to(root) else None)
        self._linker.needed_outside.append(repository.objects)
        self._repositories.add(top / ".git")
        return repository

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RefoldError(f"cannot copy {self.source} to {self.folder}: {error}") from error


@asynccontextmanager
async def working_tree(
    home: Home,
    source: Path,
    files: Mapping[str, FileState],
    environment: Mapping[str, str],
    *,
    name: str,
    commit: str | None = None,
    hidden: Collection[Path] = (),
) -> AsyncIterator[WorkspaceCopy]:
    """Make a temporary copy in which a session can work, and remove it when the block ends.

    The copy replaces one that a killed run left under the same `name`.
    """
    source = source.resolve()
    top = await anyio.to_thread.run_sync(repository_top, source)
    async with leased_folder(home.folder, name, top, source) as lease:
        copy = WorkspaceCopy(
            home,
            source,
            lease.layout,
            hidden=hidden,
            backdate=True,
            check_cancelled=lease.check_open,
        )

        def build() -> None:
            with _ONE_BUILD_AT_A_TIME, lease.writing:
                lease.check_open()
                copy.sync_to(files)
                copy.make_project(environment, commit)

        await anyio.to_thread.run_sync(build, abandon_on_cancel=True)
        lease.mark_complete()
        yield copy


def repository_top(folder: Path) -> Path:
    """Return the top of the repository that contains `folder`, or `folder` if there is none."""
    repository = Ignores(os.fspath(folder)).repository
    return Path(repository.top or "/") if repository else folder


def scan_folder(
    folder: Path, home: Home, blobs: BlobStore | None = None, *, hidden: Collection[str] = ()
) -> Inventory:
    """Store the files in `folder` that a checkpoint would cover, and return their inventory."""
    blobs = blobs or home.blobs
    return read_inventory(store_folder(folder, home, blobs, hidden=hidden), (), blobs)


def store_folder(
    folder: Path, home: Home, blobs: BlobStore, *, hidden: Collection[str] = ()
) -> str:
    """Like `scan_folder`, but return the hash of the stored manifest."""
    with closing(Tracker(folder, blobs, home.folder, hidden=hidden)) as tracker:
        return tracker.start(lambda paths: None).manifest
