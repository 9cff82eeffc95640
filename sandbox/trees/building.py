"""Filling a working tree: the covered files, a repository, and what is lent."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.files import FileState, decode_path, encode_path
from refold.events.home import Home
from refold.sandbox.checkpoints.git import Repository
from refold.sandbox.checkpoints.ignores import Ignores
from refold.sandbox.checkpoints.materialize import materialize
from refold.sandbox.checkpoints.reading import read_file
from refold.sandbox.checkpoints.scan import Limits
from refold.sandbox.checkpoints.stat_cache import write_cache
from refold.sandbox.checkpoints.tree import join
from refold.sandbox.trees.claims import Claim
from refold.sandbox.trees.lending import Lender, holds_dependencies
from refold.sandbox.trees.repository import PrivateRepository


class WorkingTree(Struct, frozen=True):
    folder: Path
    environment: dict[str, str]  # For a session in it.
    lent: tuple[str, ...]  # Relative to the folder, and spelled as in the log.


class Builder:
    def __init__(
        self,
        home: Home,
        source: Path,
        files: Mapping[str, FileState],
        hidden: Collection[Path],
    ) -> None:
        self._home, self.source = home, source.resolve()
        self._ignores = Ignores(os.fspath(self.source))
        repository = self._ignores.repository
        self.top = Path(repository.top or "/") if repository else self.source
        real = {Path(os.path.realpath(path)) for path in hidden}
        self._hidden = [path for path in real if not self.source.is_relative_to(path)]
        inside = (path for path in self._hidden if self.source in path.parents)
        secret = tuple(f"{encode_path(path.relative_to(self.source))}/" for path in inside)
        self._files = {p: state for p, state in files.items() if not f"{p}/".startswith(secret)}

    def build(
        self,
        claim: Claim,
        environment: Mapping[str, str],
        commit: str | None,
        progress: Callable[[], None],
    ) -> WorkingTree:
        """`progress` may raise to stop."""
        stamps = materialize(self._files, claim.folder, self._home.blobs, progress=progress)
        write_cache(self._home.folder, os.fspath(claim.folder), stamps)
        found = list(self._uncovered())
        nested = [os.path.dirname(path) for path in found if os.path.basename(path) == ".git"]
        lent = [path for path in found if os.path.basename(path) != ".git"]
        within = "".join(f"{name}/" for name in self.source.relative_to(self.top).parts)
        beside = list(self._surroundings(claim.top))
        lender = Lender(self.top, claim.top, claim.root, self._hidden)
        for path in (*(within + path for path in lent), *beside):
            progress()
            lender.lend(path)
        lent = [path for path in lent if os.path.lexists(claim.folder / path)]

        needed = []
        for folder in nested:
            repository = Repository(os.fspath(self.source / folder))
            if folder and not os.path.islink(claim.folder / folder):
                private = PrivateRepository(repository, claim.folder / folder, environment)
                private.create(None, self._hidden)
                needed.append(private.objects)
        if self._ignores.repository:
            private = PrivateRepository(self._ignores.repository, claim.top, environment)
            private.create(commit, self._hidden)
            large = [path for path in lent if not (claim.folder / path).is_dir()]
            private.exclude([*beside, *(within + path for path in lent if path not in large)])
            private.overlook([f":(literal){within}{path}" for path in large])
            private.overlook([f":(literal,exclude){within}"] if within else [])
            needed.append(private.objects)
        given = lender.environment(environment, needed)
        return WorkingTree(claim.folder, given, tuple(map(encode_path, lent)))

    def _uncovered(self) -> Iterator[str]:
        """What the source has in the covered folders that the tree needs and the log lacks."""
        covered = set(map(decode_path, self._files))
        skipped = "\0"
        folders = {path.rpartition("/")[0] for path in covered} | {""}
        folders |= {decode_path(path) for path, state in self._files.items() if state.is_folder}
        for folder in sorted(folders, key=lambda folder: f"{folder}/" if folder else ""):
            if folder.startswith(skipped):
                continue
            with suppress(OSError):
                names = os.listdir(f"{self.source}/{folder}")
                if ".gitignore" in names or ".git" in names:
                    self._ignores.load(folder)
                missing = [path for name in names if (path := join(folder, name)) not in covered]
                # Part of an environment is covered if it ignores itself, as uv's do.
                if missing and folder and self._is_dependency(folder, names):
                    skipped = f"{folder}/"
                    yield folder
                else:
                    yield from filter(self._is_wanted, sorted(missing))

    def _is_dependency(self, path: str, names: Collection[str] = ()) -> bool:
        return holds_dependencies(self.source / path) and (
            "pyvenv.cfg" in names or self._ignores.ignores(path, is_folder=True)
        )

    def _is_wanted(self, path: str) -> bool:
        origin, limits = self.source / path, Limits()
        if origin.name == ".git" or self._is_dependency(path):
            return True
        if os.path.isdir(origin):
            return os.path.isfile(origin / "pyvenv.cfg")
        size = os.lstat(origin).st_size
        return size > limits.file_bytes or (
            size > limits.ignored_file_bytes and self._ignores.ignores(path, is_folder=False)
        )

    def _surroundings(self, top: Path) -> Iterator[str]:
        """The rest of the repository, where a package finds its settings and dependencies."""
        for way in (inside := self.source.relative_to(self.top), *inside.parents)[:-1]:
            for entry in (self.top / way.parent).iterdir():
                path = way.with_name(entry.name)
                if entry.name in (".gitignore", ".gitattributes"):  # git follows no link to one.
                    (top / path).write_bytes(read_file(entry, os.O_NOFOLLOW))
                if entry.name not in (".git", way.name):
                    yield os.fspath(path)
