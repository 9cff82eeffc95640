"""Link into a copy what the log does not hold, such as dependencies and large files.

The links lead outside the copy, so sandboxed commands can read their targets but not write them.
A dependency folder also points back at the project, through editable installs, shebang lines and
links to local packages. It therefore becomes a real folder of links, with those pointers rewritten.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.files import FileState, decode_path, encode_path
from refold.sandbox.checkpoints.scan import ScanLimits
from refold.sandbox.checkpoints.tree import join
from refold.sandbox.copies.path_mapper import replace_paths
from refold.sandbox.exec.paths import CREDENTIAL_VARIABLES
from refold.sandbox.files.safe_read import list_folder, read_file
from refold.sandbox.git.ignores import RULE_NAMES, Ignores

# The sandbox has a private /tmp, and shows only those parts of the real one that a variable names.
LINKED_VARIABLE = "REFOLD_LINKED"

_DEPENDENCIES = re.compile(r"node_modules|bower_components|vendor|Pods|.+\.egg-info")
_STRICT_EDITABLE = "__editable__."  # The folder of links for a strict setuptools editable install.
_AGENT_FOLDERS = (".refold", ".claude", ".agents", ".codex", ".dscode")  # They hold hook scripts.
# The next three patterns match a path inside a dependency folder.
_SITE = r"lib(64)?(/(python|pypy)[^/]*(/site-packages)?)?"
_POINTER_FOLDER = re.compile(rf"\.?bin|@[^/]+|{_SITE}")
_POINTER_FILE = re.compile(
    rf"\.?bin/[^/]+|{_SITE}/([^/]+\.(pth|egg-link)|_[^/]*editable[^/]*\.py)|pyvenv\.cfg|\.gitignore"
)
_CACHES = frozenset({"__pycache__", ".cache", ".tmp", ".vite", ".vite-temp", ".vitest"})
_POINTER_BYTES_MAX = 256 * 1024
_SITECUSTOMIZE = """\
import sys
if sys.version_info[0] > 2:
    import _refold_tree
    _refold_tree.redirect({!a}, {!a}, __file__)
"""

_KEPT_VARIABLES = re.compile(
    "|".join(("HOME|TMPDIR|TMP|TEMP|(REFOLD|XDG)_.*", *CREDENTIAL_VARIABLES))
)
_GIT_VARIABLES = re.compile("GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)")


def find_unrecorded(
    source: Path, ignores: Ignores, files: Mapping[str, FileState]
) -> Iterator[str]:
    """Yield the dependencies, large files and `.git` entries that `source` has beside `files`."""
    limits = ScanLimits()

    def is_dependency(path: str) -> bool:
        return _holds_dependencies(source / path) and (
            ignores.ignores(path, is_folder=True) or _is_venv(source / path)
        )

    def is_large(path: str) -> bool:
        size = os.path.getsize(source / path) if os.path.isfile(source / path) else 0
        return size > limits.file_bytes or (
            size > limits.ignored_file_bytes and ignores.ignores(path, is_folder=False)
        )

    def needed_at(path: str) -> Iterator[str]:
        original = source / path
        if original.name == ".git" or is_dependency(path) or is_large(path):
            yield path
        elif path.partition("/")[0] in _AGENT_FOLDERS and original.is_dir():
            if ignores.ignores(path, is_folder=True):
                yield path
        elif original.name == "build":
            yield from (join(path, each.name) for each in original.glob(f"{_STRICT_EDITABLE}*"))

    recorded = set(map(decode_path, files))
    folders = {path.rpartition("/")[0] for path in recorded} | {""}
    folders |= {decode_path(path) for path, state in files.items() if state.is_folder}
    linked_whole = None
    # In this order, a folder's contents come directly after it.
    for folder in sorted(folders, key=lambda folder: folder and f"{folder}/"):
        if linked_whole and folder.startswith(linked_whole):
            continue
        with suppress(OSError):
            names = os.listdir(f"{source}/{folder}")
            if not RULE_NAMES.isdisjoint(names):
                ignores.load(folder)
            missing = {join(folder, name) for name in names} - recorded
            # A virtual environment that ignores itself, as uv's do, is partly recorded.
            if missing and folder and is_dependency(folder):
                linked_whole = f"{folder}/"
                yield folder
            else:
                for path in sorted(missing):
                    yield from needed_at(path)


class Links(Struct, frozen=True):
    """What a linker has done, for a later process. Paths are encoded as in the log."""

    moves: tuple[tuple[str, str], ...]  # Folders and their copies. The project comes first.
    needed_outside: tuple[str, ...]
    has_venv: bool


class DependencyLinker:
    """Links paths from the folder `source` into `copy`. Its own files go into `root`."""

    def __init__(self, source: Path, copy: Path, root: Path, hidden: Collection[Path] = ()) -> None:
        self._source, self._copy, self._root, self._hidden = source, copy, root, hidden
        self._moves = {source: copy}
        self._has_venv = False
        self.needed_outside = [source]  # The folders that commands must be able to read.

    @classmethod
    def restored(cls, links: Links, root: Path) -> "DependencyLinker":
        """Return a linker that continues where the one that saved `links` stopped."""
        moves = [(Path(decode_path(old)), Path(decode_path(new))) for old, new in links.moves]
        linker = cls(*moves[0], root)
        linker._moves, linker._has_venv = dict(moves), links.has_venv
        linker.needed_outside = [Path(decode_path(path)) for path in links.needed_outside]
        return linker

    def saved(self) -> Links:
        moves = tuple((encode_path(old), encode_path(new)) for old, new in self._moves.items())
        return Links(moves, tuple(map(encode_path, self.needed_outside)), self._has_venv)

    def link(self, path: Path) -> None:
        """Link one relative path. Anything that the copy already has there is kept."""
        path = Path(os.path.normpath(path))  # It can go up from a project in a subfolder.
        original, target = self._source / path, self._copy / path
        if target.parent.resolve() != target.parent or any(map(os.path.isfile, target.parents)):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if _holds_dependencies(original):
            self._link_dependencies(original.resolve(), target)
        else:
            self._link(original, target)
            if original.is_symlink():
                self.needed_outside.append(original.resolve())

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables `given`, changed so that commands run the copy's code."""
        venv = Path(given.get("VIRTUAL_ENV", ""))
        is_outside = venv.is_absolute() and not any(
            map(venv.is_relative_to, (self._source, self._copy))
        )
        if is_outside and venv not in self._moves and self._points_at_source(venv):
            name = f"environment-{len(self._moves)}"  # A lasting copy may see several.
            self._link_dependencies(venv, self._root / name)
        mapped = {
            name: value if _KEPT_VARIABLES.fullmatch(name) else self._map_variable(name, value)
            for name, value in given.items()
            if not _GIT_VARIABLES.fullmatch(name)
        }
        if self._has_venv:
            mapped["UV_NO_SYNC"] = "1"  # `uv run` would try to install the project again.
        search_path = [os.fspath(self._write_import_redirect()), mapped.get("PYTHONPATH", "")]
        # The source may itself be a copy, whose links lead further on.
        needed = [*map(os.fspath, self.needed_outside), given.get(LINKED_VARIABLE, "")]
        return mapped | {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "GIT_CEILING_DIRECTORIES": os.fspath(self._root),
            LINKED_VARIABLE: os.pathsep.join(filter(None, needed)),
        }

    def _points_at_source(self, venv: Path) -> bool:
        return any(
            os.fsencode(self._source) in read_file(file)
            for file in venv.glob("lib/*/site-packages/*")
            if _POINTER_FILE.fullmatch(os.fspath(file.relative_to(venv)))
        )

    def _write_import_redirect(self) -> Path:
        folder = self._root / "python"
        folder.mkdir(exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("import_redirect.py"), folder / "_refold_tree.py")
        folders = os.fspath(self._source), os.fspath(self._copy)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(*folders))
        return folder

    def _link_dependencies(self, original: Path, target: Path) -> None:
        self._has_venv |= _is_venv(original)
        self._moves[original] = target
        self.needed_outside.append(original)
        self._link_entries(original, target, "")

    def _link_entries(self, original: Path, target: Path, prefix: str) -> None:
        """Make `target` a real folder, with a link or a rewritten copy of each entry."""
        if self._is_hidden(original) or not _make_folder(target):
            return
        # Checkpoints may cover the top of a virtual environment, and would see a link as new.
        needs_real_folders = _STRICT_EDITABLE in str(original) or _is_venv(original)
        for entry in list_folder(original):
            path, there, here = prefix + entry.name, Path(entry.path), target / entry.name
            if entry.name in _CACHES or self._is_hidden(there):
                continue
            if entry.is_dir(follow_symlinks=False) and (
                needs_real_folders or _POINTER_FOLDER.fullmatch(path) or here.is_dir()
            ):
                self._link_entries(there, here, f"{path}/")
            elif os.path.lexists(here):
                continue
            elif entry.is_symlink():
                here.symlink_to(self._map(Path(os.path.normpath(original / there.readlink()))))
            elif not (_POINTER_FILE.fullmatch(path) and self._copy_pointer(there, here)):
                self._link(there, here)

    def _copy_pointer(self, original: Path, target: Path) -> bool:
        """Copy a small text file and rewrite its paths. Return false for any other file."""
        status = original.stat()
        content = read_file(original) if status.st_size <= _POINTER_BYTES_MAX else b""
        if not content or b"\0" in content:
            return False
        moves = {str(old): str(new) for old, new in self._moves.items()}
        target.write_bytes(os.fsencode(replace_paths(os.fsdecode(content), moves)))
        target.chmod(status.st_mode & 0o777)
        return True

    def _link(self, original: Path, target: Path) -> None:
        """Make one link. A folder with a hidden path inside is linked entry by entry."""
        if self._is_hidden(original):
            return
        if any(Path(os.path.realpath(original)) in path.parents for path in self._hidden):
            if not original.is_symlink() and _make_folder(target):
                for entry in list_folder(original):
                    self._link(original / entry.name, target / entry.name)
        elif not os.path.lexists(target):
            target.symlink_to(original)

    def _is_hidden(self, path: Path) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(each) for each in self._hidden)

    def _map(self, path: Path) -> Path:
        old = max(filter(path.is_relative_to, self._moves), default=None)
        return self._moves[old] / path.relative_to(old) if old else path

    def _map_variable(self, name: str, value: str) -> str:
        parts = []
        for part in value.split(os.pathsep):
            mapped = self._map(Path(part))
            if mapped == Path(part):
                parts.append(part)
            elif os.path.exists(mapped) or name == "PYTHONPATH":
                parts.append(os.fspath(mapped))
            else:  # The source ignores it: it holds tools, or output that is not built yet.
                parts += [os.fspath(mapped), part] if name.endswith("PATH") else [part]
        return os.pathsep.join(parts)


def _holds_dependencies(folder: Path) -> bool:
    is_named = _DEPENDENCIES.fullmatch(folder.name) or folder.name.startswith(_STRICT_EDITABLE)
    return os.path.isdir(folder) if is_named else _is_venv(folder)


def _is_venv(folder: Path) -> bool:
    return os.path.isfile(folder / "pyvenv.cfg")


def _make_folder(path: Path) -> bool:
    """Create a folder if nothing is there. Return whether `path` is now a real folder."""
    with suppress(FileExistsError):
        path.mkdir()
    return path.is_dir() and not path.is_symlink()
