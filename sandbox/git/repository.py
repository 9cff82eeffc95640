"""Find git repositories and read their files.

git itself is never run, because a repository's config can name programs for git to execute.
"""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from refold.events.files import encode_path
from refold.events.lazy_regex import lazy_regex
from refold.sandbox.files.safe_read import file_stamp, read_file
from refold.sandbox.git import dulwich_adapter
from refold.sandbox.git.index import index_paths

# The entries of a git folder that can make git run a program or read its config from elsewhere.
CONFIG_ENTRIES = ("config", "config.worktree", "commondir", "gitdir", "hooks")
# The limits of the search for nested repositories.
MAX_NESTED_DEPTH = 3
MAX_NESTED_FOLDERS = 500
MAX_ENTRIES_PER_FOLDER = 1000

_OBJECT_ID = lazy_regex(rb"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_MAX_SYMBOLIC_DEPTH = 5
_PER_WORKTREE_REFS = ("refs/bisect/", "refs/rewritten/", "refs/worktree/")
# The places in which git looks for a short ref name, in order (see gitrevisions).
_REF_PATTERNS = (
    *("{}", "refs/{}", "refs/tags/{}", "refs/heads/{}"),
    *("refs/remotes/{}", "refs/remotes/{}/HEAD"),
)


class Repository:
    """The repository whose working tree is at `top`. If none is there, it reads as empty.

    `git_dir` holds HEAD and the index, and `common_dir` holds the objects, refs and config. The two
    differ only in a linked worktree. `top` has no trailing slash, so the root folder is "".
    """

    def __init__(self, top: str) -> None:
        self.top = top
        self.dot_git = Path(f"{top}/.git")
        # In a submodule or a linked worktree, .git is a file that names the git folder.
        self.git_dir = _read_pointer(self.dot_git, b"gitdir:") or self.dot_git
        if os.path.islink(self.git_dir):
            self.git_dir = Path(os.path.realpath(self.git_dir))
        self.common_dir = _read_pointer(self.git_dir / "commondir") or self.git_dir
        self.index = f"{self.git_dir}/index"
        self.exclude = f"{self.common_dir}/info/exclude"
        self.config = f"{self.common_dir}/config"

    @classmethod
    def containing(cls, folder: os.PathLike[str]) -> "Repository":
        """Return the nearest repository at or above a folder."""
        return cls(folders_to_top(os.fspath(folder))[-1])

    def head(self) -> tuple[str | None, str | None]:
        """Return the commit and the branch that are checked out. Either may be None."""
        commit, ref = self._follow("HEAD")
        return commit, None if ref == "HEAD" else encode_path(ref.removeprefix("refs/heads/"))

    def head_changed_ns(self) -> int:
        """Return when HEAD or the current branch was last written, or 0 if that is unknown."""
        changed_ns = 0
        for ref in ("HEAD", self._follow("HEAD")[1]):
            name = "reftable/tables.list" if self.has_reftable else ref
            with suppress(OSError, ValueError):
                changed_ns = max(changed_ns, os.lstat(self._folder_of(ref) / name).st_ctime_ns)
        return changed_ns

    def resolve(self, name: str) -> str | None:
        """Return the commit that a ref such as `HEAD`, `main` or `refs/tags/v1` points to.

        Return None if there is no such ref.
        """
        for pattern in _REF_PATTERNS:
            object_id, ref = self._follow(pattern.format(name))
            if object_id and ref.startswith("refs/tags/"):  # It may point to a tag object.
                return dulwich_adapter.find_commit(self.top or "/", object_id)
            if object_id:
                return object_id
        return None

    def tracked(self) -> Iterator[str]:
        """Yield the paths in the index. A split index may also yield some that were removed."""
        indexes = [self.index]
        with suppress(OSError, ValueError):
            shared = [name for name in os.listdir(self.git_dir) if name.startswith("sharedindex.")]
            indexes += [f"{self.git_dir}/{name}" for name in shared]
        for index in indexes:
            with suppress(struct.error, ValueError, IndexError):  # Keep what precedes any damage.
                yield from index_paths(read_file(index), self.id_bytes())

    def id_bytes(self) -> int:
        """Return the size of an object id: that of SHA-1, or of SHA-256."""
        return 32 if re.search(rb"(?i)objectformat\s*=\s*sha256", read_file(self.config)) else 20

    def packed_refs(self) -> dict[str, bytes]:
        path = f"{self.common_dir}/packed-refs"
        return _read_packed_refs(path, file_stamp(path))

    @property
    def has_reftable(self) -> bool:
        return os.path.isdir(f"{self.common_dir}/reftable")

    def table_refs(self, folder: Path) -> dict[str, bytes]:
        """Return the refs in the reftable of `git_dir` or `common_dir`, if it has one."""
        if not self.has_reftable:
            return {}
        from refold.sandbox.git.reftable import table_refs

        return table_refs(os.fspath(folder))

    def trusted_common_dir(self, workspace: Path) -> Path | None:
        """Return the folder with the history, unless a command could have forged the way to it.

        A command can write any pointer file inside the workspace. So `commondir` is not used here,
        and a git folder outside the workspace counts only if something out there confirms it.
        """
        main = self.git_dir.parent.parent
        if (
            self.git_dir.parent.name == "worktrees"
            and _read_pointer(self.git_dir / "gitdir") == self.dot_git
            and os.path.isfile(main / "HEAD")
        ):
            return main
        is_trusted = (
            workspace in self.git_dir.parents
            or not self.dot_git.parent.is_relative_to(workspace)
            or any(self.git_dir.is_relative_to(up / ".git/modules") for up in workspace.parents)
        )
        return self.git_dir if is_trusted else None

    def _follow(self, ref: str) -> tuple[str | None, str]:
        """Follow symbolic refs, and return the object id and the name of the last ref."""
        value = b""
        for _ in range(_MAX_SYMBOLIC_DEPTH + 1):
            if ".." in ref:  # git forbids this in a name, and it could lead out of the repository.
                break
            value = read_file(self.ref_path(ref)).strip()
            if not value and ref.startswith("refs/"):
                value = self.packed_refs().get(ref, b"")
            # A repository that keeps its refs in a reftable has ".invalid" as a placeholder.
            if not value or value.endswith(b"/.invalid"):
                value = self.table_refs(self._folder_of(ref)).get(ref, b"")
            if not value.startswith(b"ref: refs/"):
                break
            ref = os.fsdecode(value.removeprefix(b"ref: "))
        return value.decode() if _OBJECT_ID.fullmatch(value) else None, ref

    def ref_path(self, ref: str) -> str:
        return f"{self._folder_of(ref)}/{ref}"

    def _folder_of(self, ref: str) -> Path:
        is_common = ref.startswith("refs/") and not ref.startswith(_PER_WORKTREE_REFS)
        return self.common_dir if is_common else self.git_dir


def head_of(folder: os.PathLike[str]) -> tuple[str | None, str | None]:
    """Return the commit and the branch of the repository that contains a folder."""
    return Repository.containing(folder).head()


def folders_to_top(folder: str) -> list[str]:
    """List a folder and its parents, up to the top of its repository or else the root ("")."""
    chain = [folder.rstrip("/")]
    while chain[-1] and not os.path.lexists(f"{chain[-1]}/.git"):
        chain.append(chain[-1].rpartition("/")[0])
    return chain


def find_repositories(workspace: Path, nested: list[Path]) -> list[Repository]:
    """Return the repository that contains the workspace, then those at the `nested` folders.

    A repository without a HEAD is left out, and so is one that is reached through a symbolic link.
    """

    def valid(folders: list[Path]) -> Iterator[Repository]:
        for folder in folders:
            if os.path.exists(folder / ".git") and folder in (workspace, folder.resolve()):
                repository = Repository(os.fspath(folder).rstrip("/"))
                if os.path.isfile(repository.git_dir / "HEAD"):
                    yield repository

    return [*islice(valid([workspace, *workspace.parents]), 1), *valid(nested)]


def nested_worktrees(workspace: Path) -> list[Path]:
    """List the folders inside the workspace that have their own .git.

    The search is bounded, so that a large project starts as fast as a small one.
    """
    folders = [(str(workspace), 0)]
    found = []
    for folder, depth in islice(folders, MAX_NESTED_FOLDERS):
        if depth and os.path.exists(f"{folder}/.git"):
            found.append(Path(folder))
        if depth < MAX_NESTED_DEPTH:
            with suppress(OSError), os.scandir(folder) as entries:
                folders += [
                    (entry.path, depth + 1)
                    for entry in islice(entries, MAX_ENTRIES_PER_FOLDER)
                    if entry.is_dir(follow_symlinks=False)
                    and not entry.name.startswith((".", "node_modules"))
                ]
    return found


def excludes_file(repository: Repository | None) -> str:
    """Return the path of the user's own ignore rules: `core.excludesFile` or git's default."""
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    configs = [f"{folder}/git/config", os.path.expanduser("~/.gitconfig")]
    if "GIT_CONFIG_GLOBAL" in os.environ:
        configs = [os.environ["GIT_CONFIG_GLOBAL"]]
    if "GIT_CONFIG_NOSYSTEM" not in os.environ:
        configs.insert(0, os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig"))
    if repository:
        configs.append(repository.config)
    for config in reversed(configs):
        if path := _configured_excludes(config):
            return os.path.join(repository.top if repository else "/", path)
    return f"{folder}/git/ignore"


def parse_packed_refs(content: bytes) -> dict[str, bytes]:
    """Return the object ids in a packed-refs file, by ref name."""
    lines = re.findall(rb"(?m)^([0-9a-f]{40,64}) (refs/\S+)\r?$", content)
    # git forbids ".." in a name, and it could lead out of the repository.
    return {os.fsdecode(name): object_id for object_id, name in lines if b".." not in name}


@lru_cache(maxsize=4)
def _read_packed_refs(path: str, stamp: int) -> dict[str, bytes]:
    return parse_packed_refs(read_file(path))


def _configured_excludes(config: str) -> str | None:
    content = read_file(config)
    if not re.search(rb"(?i)excludesfile|\[include", content):
        return None  # This is the usual case, and it saves importing the parser.
    value = dulwich_adapter.config_value(config, content, b"core", b"excludesfile")
    return os.path.expanduser(os.fsdecode(value)) if value else None


def _read_pointer(file: Path, prefix: bytes = b"") -> Path | None:
    """Return the real path that the first line of a file such as `commondir` names."""
    target = read_file(file)[:4096].partition(b"\n")[0].strip().removeprefix(prefix).strip()
    if not target or b"\0" in target:
        return None
    return Path(os.path.realpath(file.parent / os.fsdecode(target)))
