"""A copy's own git repository, which reads the source's objects and never writes them.

The repository is mostly built by writing files. When git has to run, it sees only the settings that
this module wrote.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from refold.events.errors import RefoldError
from refold.events.files import decode_path
from refold.sandbox.exec.policy import Unusable, trusted_program
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.dulwich_adapter import filtered_config
from refold.sandbox.git.repository import Repository, excludes_file

# These settings decide what counts as a change, or who commits. None of them can name a program.
_COPIED_SETTINGS = {
    b"core": (b"autocrlf", b"eol", b"filemode", b"ignorecase", b"precomposeunicode", b"symlinks"),
    b"extensions": (b"objectformat",),
    b"user": (b"name", b"email"),
}
_COMMITS_COPIED = 100
_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/[^./][^/]*\.(pack|idx)")
_MAX_ALTERNATES = 6  # Git follows no longer chain.
_REFS = ("packed-refs", "refs/heads", "refs/remotes", "refs/tags")


class PrivateRepository:
    """Builds a repository in the folder `top` from the repository `source`."""

    def __init__(self, source: Repository, top: Path, environment: Mapping[str, str]) -> None:
        self._source, self._top, self._folder = source, top, top / ".git"
        self._environment = environment
        self.objects = (source.common_dir / "objects").resolve()

    def create(
        self, commit: str | None, hidden: Collection[Path], *, whole: bool = False, prefix: str = ""
    ) -> None:
        """Create the repository, with the source's refs and index unless a `commit` is given.

        With a `commit`, the repository gets nothing that came later, unless it is to be `whole`. An
        empty string means the time before the first commit. It gets no history if a `hidden` path
        is in the repository, or if its top stands for the source's subfolder `prefix`.
        """
        if commit and not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit):
            raise RefoldError(f"{commit!r} is not the full id of a commit")
        top, common = Path(self._source.top or "/", prefix), self._source.common_dir
        hidden_paths = [os.path.relpath(path, top) for path in hidden if top in path.parents]
        head, branch = self._source.head()
        ref = f"refs/heads/{decode_path(branch)}" if branch and ".." not in branch else None
        for name in ("refs/heads", "objects/pack", "hooks"):
            (self._folder / name).mkdir(parents=True)
        self._write("config", filtered_config(read_file(self._source.config), _COPIED_SETTINGS))
        self._write("objects/info/alternates", os.fsencode(self.objects) + b"\n")
        # Later lines win, and info/exclude takes priority over the user's global rules.
        above = (f"{self._source.top}/{up}/.gitignore" for up in Path(prefix).parents[::-1])
        rules = (excludes_file(self._source), self._source.exclude, *above)
        has_history = not (hidden_paths or prefix)
        self._write("info/exclude", b"".join(read_file(path) + b"\n" for path in rules))
        self._copy(common, "info/attributes")
        if has_history:
            self._copy(common, "shallow")
        if (commit is None or whole) and has_history:
            self._copy_refs()
            own = self._source.git_dir
            for index in (own / "index", *own.glob("sharedindex.*")):
                self._copy(own, index.name)
        self._write("HEAD", os.fsencode(f"ref: {ref or 'refs/heads/main'}\n"))
        if commit is not None:
            head = commit
        if head and prefix and not self._git("ls-tree", head, "--", f":(literal){prefix}"):
            head = None  # That folder has never been committed.
        if head and (commit or not has_history):
            self._git("read-tree", f"{head}:{prefix}")
        if not has_history:
            head = self._commit_without(hidden_paths, has_commit=bool(head))
        elif commit is not None and not whole:
            self._copy_history_of(commit)
        if head:
            self._write(ref or "HEAD", f"{head}\n".encode())

    def keep_objects(self, area: Path, store: Path | None) -> None:
        """Stop depending on the source's objects, which `git gc` there may delete.

        They are hard-linked into the folder `store`, which must be out of the reach of commands:
        a write through a link would damage the source. Without one, they are copied. Objects that
        the source itself borrows stay borrowed, unless they are in `area`, with the other copies.
        """
        if not (alternates := self._folder / "objects/info/alternates").exists():
            return
        target, folders = store or self._folder / "objects", [self.objects]
        borrowed: list[Path] = []
        target.mkdir(parents=True, exist_ok=True)
        for folder in islice(folders, _MAX_ALTERNATES):  # The list grows during the loop.
            for line in read_file(folder / "info/alternates").splitlines():
                if line and not line.startswith(b"#"):
                    other = (folder / os.fsdecode(line)).resolve()
                    (folders if other.is_relative_to(area) else borrowed).append(other)
            for path in folder.glob("*/*"):
                name = os.fspath(path.relative_to(folder))
                if _OBJECT_FILE.fullmatch(name) and path.resolve() == path:
                    _clone_file(path, target / name, may_link=bool(store))
        self.objects, lines = target, [*([store] if store else []), *borrowed]
        alternates.write_bytes(b"".join(os.fsencode(path) + b"\n" for path in lines))

    def exclude(self, paths: Collection[str]) -> None:
        """Make git ignore these exact paths."""
        with (self._folder / "info/exclude").open("ab") as file:
            for path in map(os.fsencode, paths):
                file.write(b"/" + re.sub(rb"[\\*?\[ ]", rb"\\\g<0>", path).replace(b"\n", b"?"))
                file.write(b"\n")

    def skip_worktree(self, pathspecs: Collection[str]) -> None:
        """Make git treat these tracked paths as unchanged, although they are links or missing."""
        if pathspecs and (paths := self._git("ls-files", "-z", "--", *pathspecs)):
            self._git("update-index", "--skip-worktree", "-z", "--stdin", stdin=paths)

    def _copy_refs(self) -> None:
        """Copy the source's branches and tags. Those in a reftable become plain files."""
        if not self._source.has_reftable:
            for name in _REFS:
                self._copy(self._source.common_dir, name)
            return
        packed = []
        for name, value in self._source.table_refs(self._source.common_dir).items():
            if name.startswith(tuple(f"{folder}/" for folder in _REFS)):
                if value.startswith(b"ref: "):
                    self._write(name, value + b"\n")
                else:
                    packed.append(b"%s %s\n" % (value, os.fsencode(name)))
        self._write("packed-refs", b"".join(packed))

    def _copy_history_of(self, commit: str) -> None:
        """Copy the recent history of `commit`, and detach from the source, which has later work."""
        if commit:
            listing = self._git("rev-list", "--parents", f"--max-count={_COMMITS_COPIED}", commit)
            if not listing:
                return
            parents = {line.split()[0]: line.split()[1:] for line in listing.splitlines()}
            cut = [each + b"\n" for each in parents if set(parents[each]) - parents.keys()]
            if cut:
                self._write("shallow", read_file(self._folder / "shallow") + b"".join(cut))
            self._pack(f"{commit}\n".encode(), "--revs", "--compression=1", "--missing=allow-any")
        (self._folder / "objects/info/alternates").unlink()

    def _commit_without(self, hidden_paths: Collection[str], *, has_commit: bool) -> str | None:
        """Make one new commit of HEAD without the hidden paths, which any object might hold."""
        if has_commit:
            if pathspecs := [f":(literal){path}" for path in hidden_paths]:
                paths = self._git("ls-files", "-z", "--", *pathspecs)
                self._git("update-index", "--force-remove", "-z", "--stdin", stdin=paths)
            blobs = re.findall(rb"(?:^|\0)1[02]0\d+ (\w+)", self._git("ls-files", "-z", "--stage"))
            self._pack(b"".join(blob + b"\n" for blob in blobs))
        (self._folder / "objects/info/alternates").unlink()
        if not has_commit or not (tree := self._git("write-tree").decode().strip()):
            return None
        author = ("-c", "user.name=refold", "-c", "user.email=refold@localhost")
        message = "The last commit, without hidden paths or history"
        return self._git(*author, "commit-tree", "-m", message, tree).decode().strip()

    def _pack(self, listing: bytes, *options: str) -> None:
        self._git("pack-objects", "--window=0", *options, ".git/objects/pack/pack", stdin=listing)

    def _write(self, name: str, content: bytes) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / name).write_bytes(content)

    def _copy(self, folder: Path, name: str) -> None:
        for path in (folder / name, *(folder / name).rglob("*")):
            if path.suffix != ".lock" and (content := read_file(path, os.O_NOFOLLOW)):
                self._write(os.fspath(path.relative_to(folder)), content)

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run git and return its output. If git is not installed, no command needs the result."""
        try:
            program = trusted_program("git", [Path(self._source.top)], self._environment)
        except Unusable:
            return b""
        environment = {
            "GIT_DIR": ".git",
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
        }
        ended = subprocess.run(
            [program, *arguments], cwd=self._top, env=environment, input=stdin, capture_output=True
        )
        if ended.returncode:
            message = ended.stderr.decode(errors="replace").strip()
            raise RefoldError(f"cannot copy the repository {self._source.top}: {message}")
        return ended.stdout


def _clone_file(source: Path, target: Path, *, may_link: bool) -> None:
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    if may_link:
        with suppress(OSError):  # It is on another disk, or belongs to another user.
            os.link(source, target)
            return
    shutil.copy(source, target)
