"""Run git on a repository's objects and refs, without the repository's settings or hooks.

Those can name programs, and a command may have written them. So git gets a temporary git folder
that only links to the data.
"""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from refold.events.errors import RefoldError, UsageError, last_line
from refold.sandbox.exec.policy import Unusable, trusted_program
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.dulwich_adapter import filtered_config
from refold.sandbox.git.repository import Repository

_LINKED = ("objects", "refs", "packed-refs", "reftable", "shallow")
_SETTINGS = {b"core": (b"sharedrepository",), b"extensions": (b"objectformat", b"refstorage")}
_OWN_IDENTITY = "refold <refold@localhost>"


class IsolatedGit:
    def __init__(self, repository: Repository, folder: str, environment: Mapping[str, str]) -> None:
        self._top, self._folder, self._given = repository.top or "/", folder, environment
        try:
            self._program = trusted_program("git", [Path(self._top)], environment)
        except Unusable:
            raise UsageError("git is not installed") from None

    def __call__(self, *arguments: str, stdin: bytes = b"", identity: str = _OWN_IDENTITY) -> bytes:
        """Run git and return its output. `identity` is the author of any commit that it makes."""
        name, _, email = identity.removesuffix(">").partition(" <")
        environment = {
            "GIT_DIR": self._folder,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_NO_REPLACE_OBJECTS": "1",
        }
        settings = ("-c", f"user.name={name}", "-c", f"user.email={email}")
        ended = subprocess.run(
            [self._program, "--bare", "--literal-pathspecs", *settings, *arguments],
            cwd=self._folder,
            env=environment,
            input=stdin,
            capture_output=True,
        )
        if ended.returncode:
            message = last_line(ended.stderr.decode(errors="replace")).removeprefix("fatal: ")
            raise RefoldError(f"git {arguments[0]} failed in {self._top}: {message}")
        return ended.stdout

    def identity(self) -> str:
        """Return the user's `Name <email>`. This reads their settings, which starts no program."""
        command = [self._program, "--no-pager", "var", "GIT_COMMITTER_IDENT"]
        ended = subprocess.run(command, cwd=self._top, env=self._given, capture_output=True)
        name, closing, _ = ended.stdout.decode(errors="replace").rpartition(">")
        return name + closing or _OWN_IDENTITY


@contextmanager
def isolated_git(repository: Repository, environment: Mapping[str, str]) -> Iterator[IsolatedGit]:
    with TemporaryDirectory(prefix="refold-") as folder:
        for name in _LINKED:
            Path(folder, name).symlink_to(repository.common_dir / name)
        Path(folder, "HEAD").write_bytes(read_file(repository.git_dir / "HEAD"))
        Path(folder, "config").write_bytes(filtered_config(read_file(repository.config), _SETTINGS))
        if repository.has_reftable and repository.git_dir != repository.common_dir:
            own = Path(folder, "worktrees/own")  # A linked worktree's HEAD is in its own table.
            own.mkdir(parents=True)
            (own / "reftable").symlink_to(repository.git_dir / "reftable")
            (own / "HEAD").write_bytes(read_file(repository.git_dir / "HEAD"))
            (own / "commondir").write_text("../..")
            folder = os.fspath(own)
        yield IsolatedGit(repository, folder, environment)
