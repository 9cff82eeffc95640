"""A tree's private git repository, which reads the source's objects and never writes them.

It is put together from files. Where git has to run, it sees no settings but those written here.
"""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path

from refold.events.errors import RefoldError
from refold.events.files import decode_path
from refold.sandbox.exec.policy import Unusable, trusted_program
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.dulwich_adapter import filtered_config
from refold.sandbox.git.repository import Repository, excludes_file

# The settings that decide what counts as a change, or who commits. None can name a program.
_CARRIED_OVER = {
    b"core": (b"autocrlf", b"eol", b"filemode", b"ignorecase", b"precomposeunicode", b"symlinks"),
    b"extensions": (b"objectformat",),
    b"user": (b"name", b"email"),
}
_COMMITS = 100
_REFS = ("packed-refs", "refs/heads", "refs/remotes", "refs/tags")


class PrivateRepository:
    def __init__(self, source: Repository, top: Path, environment: Mapping[str, str]) -> None:
        self._source, self._top, self._folder = source, top, top / ".git"
        self._environment = environment
        self.objects = (source.common_dir / "objects").resolve()

    def create(self, commit: str | None, hidden: Collection[Path]) -> None:
        """With a `commit`, it gets nothing that came later: no other refs, and nothing staged.

        An empty `commit` is the time before the first.
        """
        if commit and not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit):
            raise RefoldError(f"{commit!r} is not the full id of a commit")
        top, common = Path(self._source.top), self._source.common_dir
        secrets = [os.path.relpath(path, top) for path in hidden if top in path.parents]
        head, branch = self._source.head()
        ref = f"refs/heads/{decode_path(branch)}" if branch and ".." not in branch else None
        for name in ("refs/heads", "objects/pack", "hooks"):
            (self._folder / name).mkdir(parents=True)
        self._write("config", filtered_config(read_file(self._source.config), _CARRIED_OVER))
        self._write("objects/info/alternates", os.fsencode(self.objects) + b"\n")
        # The later line wins, as info/exclude does over the user's own rules.
        rules = (excludes_file(self._source), self._source.exclude)
        self._write("info/exclude", b"".join(read_file(path) + b"\n" for path in rules))
        self._copy(common, "info/attributes")
        if not secrets:
            self._copy(common, "shallow")
        if commit is None and not secrets:
            for name in _REFS:
                self._copy(common, name)
            own = self._source.git_dir
            for index in (own / "index", *own.glob("sharedindex.*")):
                self._copy(own, index.name)
        self._write("HEAD", os.fsencode(f"ref: {ref or 'refs/heads/main'}\n"))
        if commit is not None:
            head = commit
        if head and (commit or secrets):
            self._git("read-tree", head)
        if secrets:
            head = self._start_afresh(secrets, has_commit=bool(head))
        elif commit is not None:
            self._keep_only(commit)
        if head:
            self._write(ref or "HEAD", f"{head}\n".encode())

    def exclude(self, paths: Collection[str]) -> None:
        with (self._folder / "info/exclude").open("ab") as file:
            for path in map(os.fsencode, paths):
                file.write(b"/" + re.sub(rb"[\\*?\[ ]", rb"\\\g<0>", path).replace(b"\n", b"?"))
                file.write(b"\n")

    def overlook(self, pathspecs: Collection[str]) -> None:
        """Have git take these tracked paths as unchanged, though they are links or missing."""
        if pathspecs and (paths := self._git("ls-files", "-z", "--", *pathspecs)):
            self._git("update-index", "--skip-worktree", "-z", "--stdin", stdin=paths)

    def _keep_only(self, commit: str) -> None:
        """The source's objects include later commits, so copy the recent earlier ones."""
        if commit:
            listing = self._git("rev-list", "--parents", f"--max-count={_COMMITS}", commit)
            if not listing:
                return
            parents = {line.split()[0]: line.split()[1:] for line in listing.splitlines()}
            cut = [each + b"\n" for each in parents if set(parents[each]) - parents.keys()]
            if cut:
                self._write("shallow", read_file(self._folder / "shallow") + b"".join(cut))
            self._pack(f"{commit}\n".encode(), "--revs", "--compression=1", "--missing=allow-any")
        (self._folder / "objects/info/alternates").unlink()

    def _start_afresh(self, secrets: Collection[str], *, has_commit: bool) -> str | None:
        """Any of the source's objects may hold a secret. Take only what the rest of HEAD needs."""
        if has_commit:
            paths = self._git("ls-files", "-z", "--", *(f":(literal){path}" for path in secrets))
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
        """Does nothing if git is not installed: then no command can miss it."""
        try:
            program = trusted_program("git", [Path(self._source.top)], self._environment)
        except Unusable:
            return b""
        alone = {"GIT_DIR": ".git", "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
        ended = subprocess.run(
            [program, *arguments], cwd=self._top, env=alone, input=stdin, capture_output=True
        )
        if ended.returncode:
            said = ended.stderr.decode(errors="replace").strip()
            raise RefoldError(f"cannot copy the repository {self._source.top}: {said}")
        return ended.stdout
