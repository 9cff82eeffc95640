"""Recorded files in a temporary folder, where commands run sandboxed, offline and without keys."""

import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.files import FileState, decode_path, encode_path
from refold.events.home import Home
from refold.runtime.keys import Keys
from refold.runtime.settings import load
from refold.sandbox.checkpoints.materialize import materialize
from refold.sandbox.checkpoints.reading import read_file, stamp_of
from refold.sandbox.commands import Exit, Sandbox
from refold.sandbox.commands.scratch import remove, unlock

# Files are dated long ago, so that any write shows, and no recorded cache takes one for its source.
_DATED_FROM_S = 1_000_000_000
_INSTALL_POINTERS = ("*.pth", "*.egg-link", "__editable__*.py")


@asynccontextmanager
async def open_scratch(
    home: Home, workspace: Path, environment: Mapping[str, str], links: Iterable[str] = ()
) -> AsyncIterator["Scratch"]:
    """An empty folder that is gone when the block ends. `links` are lent to it, read-only."""
    lent = _lent_paths(workspace, links)
    usual = Path(tempfile.gettempdir()).resolve()
    place = "/var/tmp" if usual.is_relative_to(workspace) else usual
    root = Path(tempfile.mkdtemp(prefix="refold-", dir=place))
    try:
        async with aclosing(Scratch(root, home, workspace, environment, lent)) as scratch:
            yield scratch
    finally:
        remove(root)


class Scratch:
    def __init__(
        self,
        root: Path,
        home: Home,
        workspace: Path,
        environment: Mapping[str, str],
        lent: list[str],
    ) -> None:
        # Under the project's own name, since some tools go by it.
        self.folder = root / "files" / (workspace.name or "project")
        self.folder.mkdir(parents=True)
        self.lent = lent
        self._staging, self._home, self._workspace = root / "staging", home, workspace
        self._built: dict[str, tuple[FileState, int, int]] = {}  # With its date and its stamp.
        keys = Keys(environment, workspace)
        self.secrets = keys.secrets  # A recorded .env may hold one: mask what commands print.
        given = keys.command_environment | {
            "GIT_CEILING_DIRECTORIES": str(root),
            # The sandbox has its own /tmp, and shows of the real one what the environment names.
            "REFOLD_LENT": os.pathsep.join(str((workspace / path).resolve()) for path in lent),
        }
        if search_path := given.get("PYTHONPATH"):
            given["PYTHONPATH"] = os.pathsep.join(map(self._moved, search_path.split(os.pathsep)))
        settings = load(home.folder, environment).values
        self.sandbox = Sandbox(
            self.folder,
            home.folder,
            root.name,
            given,
            settings.sandbox_backend,
            image=settings.sandbox_image,
            secrets=keys.secrets,
        )

    async def move_to(
        self, files: Mapping[str, FileState], written_at: Mapping[str, int] | None = None
    ) -> None:
        """Hold these files and nothing that commands left, writing only what differs.

        `written_at` gives paths the number of the event that wrote them. Their times are then in
        that order, which `make` goes by.
        """
        await self.sandbox.aclose()  # That also empties the commands' temporary folder.
        inside_lent = tuple(f"{encode_path(path)}/" for path in self.lent)
        wanted = {p: state for p, state in files.items() if not f"{p}/".startswith(inside_lent)}
        dates = written_at or {}
        self._built = dict(self._prune(wanted, dates))
        missing = {path: state for path, state in wanted.items() if path not in self._built}
        # A read-only folder could not be moved into place, so modes come last.
        unlocked = {p: replace(s, mode=0o700) for p, s in missing.items() if s.is_folder}
        materialize(missing | unlocked, self._staging, self._home.blobs)
        _move_into(self._staging, self.folder)
        for name in self.lent:
            self._lend(name)
        for path, state in missing.items():
            place, date = self._place(path), dates.get(path, 0)
            os.utime(place, (_DATED_FROM_S + date,) * 2, follow_symlinks=False)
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
        prepared = await self.sandbox.prepare(command)
        return await prepared.run(workdir=Path(workdir), timeout_s=timeout_s, on_output=on_output)

    def warnings(self) -> list[str]:
        """Where a command would get today's code instead of the recorded files."""
        active = self.sandbox.environment.get("VIRTUAL_ENV")
        folders = {self._workspace / path for path in self.lent}
        return [
            f"{os.path.relpath(pointer, self._workspace)} points at {self._workspace}, so what is "
            "imported through it is today's code, not the recorded files. For Python, put the "
            "sources first, as with PYTHONPATH=src"
            for folder in sorted(folders | ({Path(active)} if active else set()))
            for pointer in _pointers_into(self._workspace, folder)
        ]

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

    def _lend(self, path: str) -> None:
        """A link leads out of the only folder that commands can write."""
        place = self.folder / path
        if place.parent.resolve() == place.parent and not any(map(os.path.isfile, place.parents)):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to((self._workspace / path).resolve())

    def _place(self, path: str) -> str:
        return f"{self.folder}/{decode_path(path)}"

    def _moved(self, path: str) -> str:
        if not Path(path).is_relative_to(self._workspace):
            return path
        return str(self.folder / Path(path).relative_to(self._workspace))


def _lent_paths(workspace: Path, links: Iterable[str]) -> list[str]:
    lent: list[str] = []
    for path in sorted({os.path.relpath(workspace / link, workspace) for link in links}):
        if path.partition("/")[0] in (".", ".."):
            raise UsageError(f"cannot lend {path}: name something inside {workspace}")
        if not os.path.exists(workspace / path):
            raise UsageError(f"cannot lend {path}: it is not in {workspace}")
        if not any(Path(path).is_relative_to(outer) for outer in lent):
            lent.append(path)
    return lent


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


def _pointers_into(workspace: Path, folder: Path) -> Iterator[Path]:
    """Python's editable installs, and the links that npm and its like make to local packages."""
    spelled = os.fsencode(workspace)
    for pattern in _INSTALL_POINTERS:
        for file in sorted(folder.glob(f"lib/*/site-packages/{pattern}")):
            if spelled in read_file(file).replace(os.fsencode(folder), b""):
                yield file
    for link in sorted(filter(Path.is_symlink, (*folder.glob("*"), *folder.glob("@*/*")))):
        target = Path(os.path.realpath(link))
        if target.is_relative_to(workspace) and not target.is_relative_to(folder.resolve()):
            yield link
