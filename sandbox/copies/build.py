"""Filling a working tree: the covered files, what is lent, and a repository."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.files import FileState, decode_path, encode_path
from refold.events.store.blobs import BlobStore
from refold.sandbox.checkpoints.scan import ScanLimits
from refold.sandbox.checkpoints.stat_cache import write_cache
from refold.sandbox.checkpoints.tree import join
from refold.sandbox.copies.dependency_links import DependencyLinker, holds_dependencies
from refold.sandbox.copies.lease import CopyPaths
from refold.sandbox.copies.materialize import materialize
from refold.sandbox.copies.private_repository import PrivateRepository
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.ignores import RULE_NAMES, Ignores
from refold.sandbox.git.repository import Repository

# Files are dated long ago, so that any write shows, and no cache takes one for its source.
DATED_FROM_S = 1_000_000_000
# Hooks run what these hold.
_AGENTS_FOLDERS = (".refold", ".claude", ".agents", ".codex", ".dscode")


class CopySpec(Struct, frozen=True, kw_only=True):
    home: Path
    blobs: Path
    source: Path
    top: Path  # Of the source's repository, or the source itself.
    place: CopyPaths
    files: dict[str, FileState]
    environment: dict[str, str]
    commit: str | None
    hidden: list[Path]


class WorkingTree(Struct, frozen=True):
    folder: Path
    environment: dict[str, str]  # For a session in it.
    linked: tuple[str, ...]  # Relative to the folder, and spelled as in the log.


def top_of(source: Path) -> Path:
    repository = Ignores(os.fspath(source)).repository
    return Path(repository.top or "/") if repository else source


def build(spec: CopySpec, progress: Callable[[], None]) -> WorkingTree:
    """`progress` may raise to stop."""
    progress()
    try:
        return _build(spec, progress)
    except OSError as error:
        raise RefoldError(f"cannot copy {spec.source} to {spec.place.root}: {error}") from error


def _build(spec: CopySpec, progress: Callable[[], None]) -> WorkingTree:
    source, place, folder = spec.source, spec.place, spec.place.folder
    hidden = [path for path in spec.hidden if not source.is_relative_to(path)]
    secret = tuple(f"{encode_path(os.path.relpath(path, source))}/" for path in hidden)
    files = {p: state for p, state in spec.files.items() if not f"{p}/".startswith(secret)}
    stamps = materialize(
        files, folder, BlobStore(spec.blobs), date_s=DATED_FROM_S, progress=progress
    )
    write_cache(spec.home, os.fspath(folder), stamps)  # So that no checkpoint reads them again.

    ignores = Ignores(os.fspath(source))
    found = list(_Gaps(source, ignores).in_folders_of(files))
    linked = [path for path in found if os.path.basename(path) != ".git"]
    within = "".join(f"{name}/" for name in source.relative_to(spec.top).parts)
    beside = list(_surroundings(spec))
    linker = DependencyLinker(spec.top, place.top, place.root, hidden)
    for path in (*(within + path for path in linked), *beside):
        progress()
        linker.link(path)
    linked = [path for path in linked if os.path.lexists(folder / path)]

    def private(repository: Repository, top: Path, commit: str | None) -> PrivateRepository:
        progress()
        made = PrivateRepository(repository, top, spec.environment)
        made.create(commit, hidden)
        linker.needed.append(made.objects)
        return made

    for nested in (os.path.dirname(path) for path in found if path.endswith("/.git")):
        private(Repository(os.fspath(source / nested)), folder / nested, None)
    if ignores.repository:
        main = private(ignores.repository, place.top, spec.commit)
        large = [path for path in linked if not (folder / path).is_dir()]
        # The rules in `files` may be older than these folders.
        whole = [path for path in linked if path not in large and encode_path(path) not in files]
        main.exclude([*beside, *(within + path for path in whole)])
        main.overlook([f":(literal){within}{path}" for path in large])
        if within:
            main.overlook([f":(literal,exclude){within}"])
    return WorkingTree(
        folder, linker.environment(spec.environment), tuple(map(encode_path, linked))
    )


class _Gaps:
    """Finds what a tree needs and the log lacks: dependencies, large files and repositories."""

    def __init__(self, source: Path, ignores: Ignores) -> None:
        self._source, self._ignores = source, ignores

    def in_folders_of(self, files: Mapping[str, FileState]) -> Iterator[str]:
        covered = set(map(decode_path, files))
        folders = {path.rpartition("/")[0] for path in covered} | {""}
        folders |= {decode_path(path) for path, state in files.items() if state.is_folder}
        linked_whole = None
        # In this order, all that is inside a folder comes right after it.
        for folder in sorted(folders, key=lambda folder: folder and f"{folder}/"):
            if linked_whole and folder.startswith(linked_whole):
                continue
            with suppress(OSError):
                names = os.listdir(f"{self._source}/{folder}")
                if not RULE_NAMES.isdisjoint(names):
                    self._ignores.load(folder)
                missing = {join(folder, name) for name in names} - covered
                # Part of an environment is covered if it ignores itself, as uv's do.
                if missing and folder and self._is_dependency(folder):
                    linked_whole = f"{folder}/"
                    yield folder
                else:
                    for path in sorted(missing):
                        yield from self._wanted(path)

    def _wanted(self, path: str) -> Iterator[str]:
        origin = self._source / path
        if origin.name == ".git" or self._is_dependency(path) or self._is_large(path):
            yield path
        elif path.partition("/")[0] in _AGENTS_FOLDERS and origin.is_dir():
            if self._ignores.ignores(path, is_folder=True):
                yield path
        elif origin.name == "build":  # Where setuptools keeps a strict editable install.
            yield from (join(path, each.name) for each in origin.glob("__editable__.*"))

    def _is_dependency(self, path: str) -> bool:
        origin = self._source / path
        return holds_dependencies(origin) and (
            self._ignores.ignores(path, is_folder=True) or os.path.isfile(origin / "pyvenv.cfg")
        )

    def _is_large(self, path: str) -> bool:
        origin, limits = self._source / path, ScanLimits()
        size = origin.stat().st_size if os.path.isfile(origin) else 0
        return size > limits.file_bytes or (
            size > limits.ignored_file_bytes and self._ignores.ignores(path, is_folder=False)
        )


def _surroundings(spec: CopySpec) -> Iterator[str]:
    """The rest of the repository, where a package finds its settings and dependencies."""
    inside = spec.source.relative_to(spec.top)
    for way in (inside, *inside.parents)[:-1]:
        for entry in (spec.top / way.parent).iterdir():
            path = way.with_name(entry.name)
            if entry.name in (".gitignore", ".gitattributes") and entry not in spec.hidden:
                # git follows no link to one of these.
                (spec.place.top / path).write_bytes(read_file(entry, os.O_NOFOLLOW))
            if entry.name not in (".git", way.name):
                yield os.fspath(path)
