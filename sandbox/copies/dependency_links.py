"""Lending a tree what the log does not hold. A link leads out of all that commands can write.

A folder of dependencies also holds pointers back at the project: editable installs, shebangs and
links to local packages. So it becomes a thin real folder of links, with those pointers rewritten.
"""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from refold.sandbox.exec.paths import CREDENTIAL_VARIABLES
from refold.sandbox.files.safe_read import list_folder, read_file

_DEPENDENCIES = re.compile(r"node_modules|bower_components|vendor|Pods|.+\.egg-info")
_TREE_OF_LINKS = "__editable__."  # What setuptools makes for a strict editable install.
# These match a path inside a folder of dependencies.
_SITE = r"lib(64)?(/(python|pypy)[^/]*(/site-packages)?)?"
_HOLDS_POINTERS = re.compile(rf"\.?bin|@[^/]+|{_SITE}")
_MAY_POINT = re.compile(
    rf"\.?bin/[^/]+|{_SITE}/([^/]+\.(pth|egg-link)|_[^/]*editable[^/]*\.py)|pyvenv\.cfg|\.gitignore"
)
_CACHES = frozenset({"__pycache__", ".cache", ".tmp", ".vite", ".vite-temp", ".vitest"})
_POINTER_BYTES_MAX = 256 * 1024
_SITECUSTOMIZE = """\
import sys
if sys.version_info[0] > 2:
    import _refold_tree
    _refold_tree.redirect({!a}, {!a})
"""

_NEVER_MOVED = re.compile("|".join(("HOME|TMPDIR|TMP|TEMP|(REFOLD|XDG)_.*", *CREDENTIAL_VARIABLES)))
_NAMES_A_REPOSITORY = re.compile("GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)")


def holds_dependencies(folder: Path) -> bool:
    is_named = _DEPENDENCIES.fullmatch(folder.name) or folder.name.startswith(_TREE_OF_LINKS)
    return os.path.isdir(folder) if is_named else os.path.isfile(folder / "pyvenv.cfg")


class DependencyLinker:
    """From `source` to `tree`. `root` is for what belongs beside the tree."""

    def __init__(self, source: Path, tree: Path, root: Path, hidden: Collection[Path] = ()) -> None:
        self._source, self._tree, self._root, self._hidden = source, tree, root, hidden
        self._moves = {source: tree}
        self._has_python = False
        self.needed: list[Path] = []  # What else commands must be able to read.

    def link(self, path: str) -> None:
        """What the tree already has there stays."""
        origin, place = self._source / path, self._tree / path
        if place.parent.resolve() != place.parent or any(map(os.path.isfile, place.parents)):
            return
        place.parent.mkdir(parents=True, exist_ok=True)
        if holds_dependencies(origin):
            self._has_python |= os.path.isfile(origin / "pyvenv.cfg")
            self._moves[origin.resolve()] = place
            self._fill(origin.resolve(), place, "")
        else:
            self._link(origin, place)
            if origin.is_symlink():
                self.needed.append(origin.resolve())

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """`given`, leading to the tree's code."""
        active = Path(given.get("VIRTUAL_ENV", ""))
        if active.is_absolute() and not active.is_relative_to(self._source):
            self._stand_in_for(active)
        moved = {
            name: value if _NEVER_MOVED.fullmatch(name) else self._moved_list(name, value)
            for name, value in given.items()
            if not _NAMES_A_REPOSITORY.fullmatch(name)
        }
        if self._has_python:
            moved["UV_NO_SYNC"] = "1"  # `uv run` would try to install the project again.
        search_path = [os.fspath(self._write_redirection()), moved.get("PYTHONPATH", "")]
        return moved | {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "GIT_CEILING_DIRECTORIES": os.fspath(self._root),
            # The sandbox has its own /tmp, and shows of the real one what the environment names.
            "REFOLD_LENT": os.pathsep.join(map(os.fspath, (*self._moves, *self.needed))),
        }

    def _stand_in_for(self, environment: Path) -> None:
        """Lend a virtual environment from outside the project too, if it points into it."""
        pointers = environment.glob("lib/*/site-packages/*")
        if any(
            os.fsencode(self._source) in read_file(file)
            for file in pointers
            if _MAY_POINT.fullmatch(os.fspath(file.relative_to(environment)))
        ):
            self._has_python = True
            self._moves[environment] = place = self._root / "environment"
            self._fill(environment, place, "")

    def _write_redirection(self) -> Path:
        folder = self._root / "python"
        folder.mkdir(exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("import_redirect.py"), folder / "_refold_tree.py")
        folders = os.fspath(self._source), os.fspath(self._tree)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(*folders))
        return folder

    def _fill(self, origin: Path, place: Path, inside: str) -> None:
        if self._is_hidden(origin) or not _make_folder(place):
            return
        # Checkpoints may cover the top of an environment, and would take a link for a new file.
        is_all_real = _TREE_OF_LINKS in str(origin) or os.path.isfile(origin / "pyvenv.cfg")
        for entry in list_folder(origin):
            path, there, here = inside + entry.name, Path(entry.path), place / entry.name
            if entry.name in _CACHES or self._is_hidden(there):
                continue
            if entry.is_dir(follow_symlinks=False) and (
                is_all_real or _HOLDS_POINTERS.fullmatch(path) or here.is_dir()
            ):
                self._fill(there, here, f"{path}/")
            elif os.path.lexists(here):
                continue
            elif entry.is_symlink():
                here.symlink_to(self._moved(Path(os.path.normpath(origin / there.readlink()))))
            elif not (_MAY_POINT.fullmatch(path) and self._copy_pointer(there, here)):
                self._link(there, here)

    def _copy_pointer(self, origin: Path, place: Path) -> bool:
        """Copy a small text file with the paths in it moved. False if it is not one."""
        status = origin.stat()
        content = read_file(origin) if status.st_size <= _POINTER_BYTES_MAX else b""
        if not content or b"\0" in content:
            return False
        moves = {os.fsencode(old): os.fsencode(new) for old, new in self._moves.items()}
        olds = b"|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
        whole = rb"(?<![\w.-])(%b)(?![\w.\x80-\xff-]| \w)" % olds
        place.write_bytes(re.sub(whole, lambda found: moves[found[1]], content))
        place.chmod(status.st_mode & 0o777)
        return True

    def _link(self, origin: Path, place: Path) -> None:
        """A folder that holds something hidden is linked entry by entry, without that."""
        if self._is_hidden(origin):
            return
        if any(Path(os.path.realpath(origin)) in secret.parents for secret in self._hidden):
            if not origin.is_symlink() and _make_folder(place):
                for entry in list_folder(origin):
                    self._link(origin / entry.name, place / entry.name)
        elif not os.path.lexists(place):
            place.symlink_to(origin)

    def _is_hidden(self, path: Path) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(each) for each in self._hidden)

    def _moved(self, path: Path) -> Path:
        old = max(filter(path.is_relative_to, self._moves), default=None)
        return self._moves[old] / path.relative_to(old) if old else path

    def _moved_list(self, name: str, value: str) -> str:
        parts = []
        for part in value.split(os.pathsep):
            place = self._moved(Path(part))
            if place == Path(part):
                parts.append(part)
            elif os.path.exists(place) or name == "PYTHONPATH":
                parts.append(os.fspath(place))
            else:  # It is ignored in the source: tools, or what the tree has yet to build.
                parts += [os.fspath(place), part] if name.endswith("PATH") else [part]
        return os.pathsep.join(parts)


def _make_folder(place: Path) -> bool:
    with suppress(FileExistsError):
        place.mkdir()
    return place.is_dir() and not place.is_symlink()
