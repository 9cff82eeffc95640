"""Recorded files in a temporary folder, where commands run sandboxed, offline and without keys."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.files import FileState, decode_path, encode_path
from refold.events.store.home import Home
from refold.runtime.project.config import ProjectConfig
from refold.runtime.project.keys import Keys
from refold.runtime.project.settings import load
from refold.sandbox.copies.build import DATED_FROM_S
from refold.sandbox.copies.dependency_links import DependencyLinker
from refold.sandbox.copies.lease import CopyPaths
from refold.sandbox.copies.materialize import materialize
from refold.sandbox.copies.working_tree import leased_folder
from refold.sandbox.exec import Exit, Sandbox
from refold.sandbox.files.remove import remove, unlock
from refold.sandbox.files.safe_read import stamp_of


@asynccontextmanager
async def open_scratch(
    home: Home,
    workspace: Path,
    environment: Mapping[str, str],
    links: Iterable[str] = (),
    hidden: Iterable[str] = (),
) -> AsyncIterator["ScratchCopy"]:
    """An empty folder that is gone when the block ends. `links` are lent to it, read-only.

    `run` sees neither `hidden` nor what the settings hide, here or in the workspace.
    """
    linked = _linked_paths(workspace, links)
    async with (
        leased_folder(home, f"scratch-{os.urandom(6).hex()}", workspace, workspace) as lease,
        aclosing(ScratchCopy(lease.place, home, workspace, environment, linked, hidden)) as scratch,
    ):
        yield scratch


class ScratchCopy:
    def __init__(
        self,
        place: CopyPaths,
        home: Home,
        workspace: Path,
        environment: Mapping[str, str],
        linked: list[str],
        hidden: Iterable[str],
    ) -> None:
        self.folder, self.linked = place.folder, linked
        self._staging, self._home = place.root / "staging", home
        self._linker = DependencyLinker(workspace, place.folder, place.root)
        self._built: dict[str, tuple[FileState, int, int]] = {}  # With its date and its stamp.
        keys = Keys(environment, workspace)
        self.secrets = keys.secrets  # A recorded .env may hold one: mask what commands print.
        self._link()
        project_config = ProjectConfig(home, workspace, environment, defer_errors=True)
        project_config.hidden = tuple(hidden)
        inside = (path for path in project_config.hidden_paths if workspace in path.parents)
        copies = (self.folder / path.relative_to(workspace) for path in inside)
        self._access = Access(hidden=tuple(map(str, (*project_config.hidden_paths, *copies))))
        settings = load(home.folder, environment).values
        self.sandbox = Sandbox(
            self.folder,
            home.folder,
            place.root.name,
            self._linker.environment(keys.command_environment),
            settings.sandbox_backend,
            image=settings.sandbox_image,
            secrets=keys.secrets,
            original=workspace,
        )

    async def move_to(
        self, files: Mapping[str, FileState], written_at: Mapping[str, int] | None = None
    ) -> None:
        """Hold these files and nothing that commands left, writing only what differs.

        `written_at` gives paths the number of the event that wrote them. Their times are then in
        that order, which `make` goes by.
        """
        await self.sandbox.aclose()  # That also empties the commands' temporary folder.
        inside_linked = tuple(f"{encode_path(path)}/" for path in self.linked)
        wanted = {p: state for p, state in files.items() if not f"{p}/".startswith(inside_linked)}
        dates = written_at or {}
        self._built = dict(self._prune(wanted, dates))
        missing = {path: state for path, state in wanted.items() if path not in self._built}
        # A read-only folder could not be moved into place, so modes come last.
        unlocked = {p: replace(s, mode=0o700) for p, s in missing.items() if s.is_folder}
        materialize(missing | unlocked, self._staging, self._home.blobs)
        _move_into(self._staging, self.folder)
        self._link()
        for path, state in missing.items():
            place, date = self._place(path), dates.get(path, 0)
            os.utime(place, (DATED_FROM_S + date,) * 2, follow_symlinks=False)
            self._built[path] = state, date, stamp_of(os.lstat(place))
        for path in sorted((p for p, state in wanted.items() if state.is_folder), reverse=True):
            os.chmod(self._place(path), (wanted[path].mode or 0) & 0o777)

    async def run(
        self,
        command: str,
        *,
        workdir: str = ".",
        timeout_s: float,
        on_output: Callable[[bytes], None],
    ) -> Exit:
        """Run a shell command. `workdir` is relative to the folder. What it writes stays."""
        prepared = await self.sandbox.prepare(command, self._access)
        return await prepared.run(workdir=Path(workdir), timeout_s=timeout_s, on_output=on_output)

    async def aclose(self) -> None:
        await self.sandbox.aclose()

    def _prune(
        self, wanted: Mapping[str, FileState], dates: Mapping[str, int]
    ) -> Iterator[tuple[str, tuple[FileState, int, int]]]:
        """Remove all that is not as it should be, and yield the rest."""
        pending = [(os.fspath(self.folder), "")]
        while pending:
            place, prefix = pending.pop()
            unlock(place)
            for entry in list(os.scandir(place)):
                path = prefix + encode_path(entry.name)
                state = wanted.get(path)
                stamp = stamp_of(entry.stat(follow_symlinks=False))
                if state and state.is_folder and entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, f"{path}/"))
                elif not state or self._built.get(path) != (state, dates.get(path, 0), stamp):
                    remove(Path(entry.path))
                    continue
                yield path, (state, dates.get(path, 0), stamp)

    def _link(self) -> None:
        for path in self.linked:
            self._linker.link(path)

    def _place(self, path: str) -> str:
        return f"{self.folder}/{decode_path(path)}"


def _linked_paths(workspace: Path, links: Iterable[str]) -> list[str]:
    linked: list[str] = []
    for path in sorted({os.path.relpath(workspace / link, workspace) for link in links}):
        if path.partition("/")[0] in (".", ".."):
            raise UsageError(f"cannot lend {path}: name something inside {workspace}")
        if not os.path.exists(workspace / path):
            raise UsageError(f"cannot lend {path}: it is not in {workspace}")
        if not any(Path(path).is_relative_to(outer) for outer in linked):
            linked.append(path)
    return linked


def _move_into(source: Path, target: Path) -> None:
    pending = [(source, target)]
    while pending:
        origin, destination = pending.pop()
        for entry in list(origin.iterdir()):
            place = destination / entry.name
            if place.is_dir() and not place.is_symlink():
                pending.append((entry, place))
            else:
                entry.rename(place)
    remove(source)
