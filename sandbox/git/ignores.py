"""Match paths against git's ignore rules, as they were when last loaded."""

import codecs
import os
import re
import zlib
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import NamedTuple

from refold.sandbox.files.safe_read import file_stamp, read_file
from refold.sandbox.git import dulwich_adapter
from refold.sandbox.git.repository import Repository, excludes_file, folders_to_top

MAX_RULE_BYTES = 2**20  # For one file. Every rule is tried on every path.
MAX_DOUBLE_STARS = 5  # In one rule. Each multiplies the cost of a match by the depth of the path.
RULE_NAMES = frozenset({".gitignore", ".git"})

# A folder outside a repository has no .gitignore to list these.
_IGNORED_IN_PLAIN_FOLDERS = frozenset(
    {".venv", "node_modules", "__pycache__", ".tox", ".nox"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache"}
)
_NEEDED = itemgetter(0)


class _Rule(NamedTuple):
    # Every matching path contains this text, which is much faster to check. It is Latin-1, since
    # `in` is seven times as slow on bytes.
    needed: str
    line: bytes
    pattern: re.Pattern[bytes]


class _Scope:
    """A repository, or a workspace outside one. The search for rules stops at its top."""

    def __init__(self, repository: Repository | None) -> None:
        self.repository = repository
        files, others = [excludes_file(repository)], []
        if repository:
            files.append(repository.exclude)
            others = [repository.index, repository.config]
        self._stamps = {path: file_stamp(path) for path in (*files, *others)}
        self.patterns = [pattern for path in files for pattern in _parse(read_file(path))]
        self._tracked: dict[str, str] | None = None

    def is_stale(self) -> bool:
        return any(file_stamp(path) != stamp for path, stamp in self._stamps.items())

    def tracked_in(self, folder: str) -> list[str]:
        if self.repository is None:
            return []
        if self._tracked is None:
            self._tracked = _names_by_folder(self.repository)
        names = self._tracked.get(folder[len(self.repository.top) + 1 :])
        return names.split("/") if names else []


class Ignores:
    """The ignore rules of a workspace. Paths are relative to it, and "" is the workspace."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace.rstrip("/")
        self._patterns: dict[str, list[_Rule]] = {}  # These two are keyed by absolute path.
        self._scopes: dict[str, _Scope] = {}
        self.repository: Repository | None = None
        self.fingerprint = 0  # A hash of the loaded rules, which is the same in every process.
        self.load("")

    def load(self, folder: str) -> None:
        """Read a folder's .gitignore, and note whether it is the top of a repository."""
        self._load(self._absolute(folder))
        if not folder:
            self._load_surroundings()

    def refresh(self) -> bool:
        """Reload the rules that are stored outside the tree. Return whether any changed."""
        stale = [top for top, scope in self._scopes.items() if scope.is_stale()]
        for top in stale:
            self._scopes[top] = _Scope(self._scopes[top].repository)
        return bool(stale)

    def add_missing(self, other: "Ignores") -> None:
        """Take over the rules of the folders that only `other` has loaded."""
        new = other._patterns.keys() - self._patterns.keys()
        self._patterns |= {folder: other._patterns[folder] for folder in new}
        self._scopes |= {folder: other._scopes[folder] for folder in new & other._scopes.keys()}

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        """Return whether a rule ignores this path. Its parents and the index are not checked."""
        absolute = self._absolute(path)
        return self._matches(absolute, is_folder) or (is_folder and _ignores_itself(absolute))

    def may_ignore_files(self, folder: str, names: Collection[str]) -> bool:
        """Return False if no rule can ignore any of these files in a folder.

        It takes about as long as `ignores` takes for one file.
        """
        above = inside = self._absolute(folder)
        while True:
            scope = self._scopes.get(above)
            if rules := (scope.patterns if scope else []) + self._patterns.get(above, []):
                # No rule's needed text has a slash, so it is in the folder's path or in one name.
                text = os.fsencode("/".join((inside[len(above) :], *names))).decode("latin-1")
                if any(map(text.__contains__, map(_NEEDED, rules))):
                    return True
            if scope:
                return False
            above = above.rpartition("/")[0]

    def tracked_in(self, folder: str) -> list[str]:
        """Return the names in a folder that are tracked or contain something tracked."""
        top = folder = self._absolute(folder)
        while top not in self._scopes:
            top = top.rpartition("/")[0]
        return self._scopes[top].tracked_in(folder)

    def is_tracked(self, path: str) -> bool:
        """Return whether git tracks this path as a file or a submodule."""
        folder, _, name = path.rpartition("/")
        return name in self.tracked_in(folder) and not self.tracked_in(path)

    def _absolute(self, path: str) -> str:
        return f"{self._workspace}/{path}" if path else self._workspace

    def _load(self, folder: str) -> None:
        self._patterns[folder] = _parse(read_file(f"{folder}/.gitignore", os.O_NOFOLLOW))
        if os.path.lexists(f"{folder}/.git"):
            self._scopes[folder] = _Scope(Repository(folder))
        else:
            self._scopes.pop(folder, None)
        self._add_to_fingerprint(folder)

    def _add_to_fingerprint(self, folder: str) -> None:
        scope, own = self._scopes.get(folder), self._patterns[folder]
        if scope or own:
            lines = [rule.line for rule in (scope.patterns if scope else []) + own]
            rules = ascii((folder, bool(scope and scope.repository), lines))
            self.fingerprint = zlib.crc32(rules.encode(), self.fingerprint)

    def _load_surroundings(self) -> None:
        """Find the repository that the workspace is part of, if there is one."""
        chain = folders_to_top(self._workspace)
        if os.path.lexists(f"{chain[-1]}/.git"):
            for folder in chain[1:]:
                self._load(folder)
            # Skip a repository that ignores the whole workspace, as one for dotfiles does.
            if not any(self._matches(folder, True) for folder in chain[:-1]):
                self.repository = self._scopes[chain[-1]].repository
                return
        self.repository = None
        self._scopes[self._workspace] = _Scope(None)
        self._add_to_fingerprint(self._workspace)

    def _matches(self, path: str, is_folder: bool) -> bool:
        # The nearest .gitignore with a matching line decides, by the last such line.
        folder, scope = path, None
        while scope is None:
            folder = folder.rpartition("/")[0]
            scope = self._scopes.get(folder)
            patterns = (scope.patterns if scope else []) + self._patterns.get(folder, [])
            name = os.fsencode(path[len(folder) + 1 :])
            text = name.decode("latin-1")
            for needed, line, pattern in reversed(patterns):
                if needed in text and (is_folder or line[-1:] != b"/") and pattern.match(name):
                    return not line.startswith(b"!")
        if scope.repository or not is_folder:
            return False
        return path.rpartition("/")[2] in _IGNORED_IN_PLAIN_FOLDERS


class RecordedIgnores(Ignores):
    """Ignore rules from recorded files. `files` maps each .gitignore's path to its content."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = {f"{os.devnull}/{path}": content for path, content in files.items()}
        super().__init__(os.devnull)

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        return self._matches(self._absolute(path), is_folder)  # There is no folder to look into.

    def _load(self, folder: str) -> None:
        self._patterns[folder] = _parse(self._files.get(f"{folder}/.gitignore", b""))

    def _load_surroundings(self) -> None:
        self._scopes[self._workspace] = _Scope(Repository(self._workspace))


def _ignores_itself(folder: str) -> bool:
    """Say whether a folder is a virtual environment, or its own rules ignore all of it."""
    if os.path.lexists(f"{folder}/pyvenv.cfg"):
        return True
    lines = read_file(f"{folder}/.gitignore", os.O_NOFOLLOW).splitlines()
    return [line.strip() for line in lines if line.strip() and not line.startswith(b"#")] == [b"*"]


def _parse(content: bytes) -> list[_Rule]:
    if not content:
        return []
    if len(content) > MAX_RULE_BYTES:  # Not an error: a command may have written it.
        content = content[:MAX_RULE_BYTES].rpartition(b"\n")[0]
    content = content.removeprefix(codecs.BOM_UTF8)
    if all(line.startswith(b"#") or not line for line in content.splitlines()):
        return []
    rules = []
    for line in dulwich_adapter.ignore_lines(content):
        glob = line.removeprefix(b"!").rstrip(b"/")
        if not glob or glob.count(b"**/") > MAX_DOUBLE_STARS:
            continue
        if regex := dulwich_adapter.glob_to_regex(glob):
            literal = max(re.split(rb"[*?/!]|[\[\\].*", line), key=len).decode("latin-1")
            rules.append(_Rule(literal, line, re.compile(_without_backtracking(regex))))
    return rules


def _without_backtracking(regex: bytes) -> bytes:
    """Take the first match between two `*`. It is enough, and trying all can take years."""
    star = re.escape(b"[^/]*")
    return re.sub(
        rb"(?s)%b((?:(?!%b|\(\?:).)+)(?=%b)" % (star, star, star), rb"(?>[^/]*?\1)", regex
    )


def _names_by_folder(repository: Repository) -> dict[str, str]:
    """Return each folder's tracked names, joined by slashes to save memory."""
    names: dict[str, list[str]] = {}
    for path in repository.tracked():
        is_new = True
        while path and is_new:
            path, _, name = path.rpartition("/")
            is_new = path not in names
            inside = names.setdefault(path, [])
            if name not in ("", ".", ".."):
                inside.append(name)
    return {folder: "/".join(inside) for folder, inside in names.items()}
