"""A real sandbox around a small project, for tests that run commands."""

import ctypes
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from refold.sandbox.commands import Exit, Prepared, Sandbox

PYTHON = shlex.quote(os.path.realpath(sys.executable))
GIT_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.com"))
}


def require(backend):
    """Ask the machine, not our own code, so that a fault of ours cannot turn into a skip."""
    if backend == "bubblewrap":
        probe = "bwrap --ro-bind / / --unshare-pid --unshare-net --proc /proc true"
        works = subprocess.run(probe, shell=True, capture_output=True).returncode == 0
    else:
        works = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) > 0
    if not works:
        pytest.skip(f"{backend} does not work on this machine")


@dataclass
class Ran:
    prepared: Prepared
    exit: Exit
    output: str

    @property
    def code(self):
        return self.exit.code

    @property
    def notes(self):
        return "\n".join(self.exit.notes)


class Project:
    def __init__(self, folder: Path, backend: str):
        self.folder, self.backend = folder, backend
        self.workspace = folder / "project"
        self.user_home = folder / "user"
        self.home = self.user_home / ".refold"
        self.workspace.mkdir()
        self.home.mkdir(parents=True)
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.user_home), **GIT_IDENTITY}
        self._sandbox = None

    @property
    def sandbox(self):
        """Made on first use, so that a test can change the settings above."""
        self._sandbox = self._sandbox or Sandbox(
            self.workspace, self.home, "session", self.environment, self.backend
        )
        return self._sandbox

    async def run(self, command, *, timeout_s=20, workdir=None, on_output=None):
        output = bytearray()
        prepared = await self.sandbox.prepare(command)
        exit = await prepared.run(
            workdir=workdir or self.workspace,
            timeout_s=timeout_s,
            on_output=on_output or output.extend,
        )
        return Ran(prepared, exit, output.decode(errors="replace"))

    async def python(self, code):
        return await self.run(f"{PYTHON} -S -c {shlex.quote(code)}")

    def user(self, command):
        """Run a command as the user would, outside the sandbox."""
        return subprocess.check_output(
            ["sh", "-ec", command], cwd=self.workspace, env=self.environment, text=True
        ).strip()

    def make_repository(self):
        self.user(
            "git init -qb main; echo one > a; git add a; git commit -qm one; git tag v1;"
            "git branch side; git gc -q; echo two > a; git commit -qam two"
        )

    def history(self):
        return self.user(
            "git fsck --no-dangling; git show-ref --head; git log --all -p; git reflog"
        )

    def processes(self):
        """The ids of live processes that commands started, told by their working folder."""
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                if Path(os.readlink(f"/proc/{pid}/cwd")) == self.workspace:
                    found.append(int(pid))
            except OSError:
                continue
        return found

    def start_refold(self, command):
        """Run the command from another process, which the test can kill once it prints a line."""
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, self.workspace, self.home, self.backend, command],
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
        )
        with process.stdout:
            assert process.stdout.readline()
        return process


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


async def _main(workspace, home, backend, command):
    sandbox = Sandbox(Path(workspace), Path(home), "session", os.environ, backend)
    prepared = await sandbox.prepare(command)
    await prepared.run(workdir=Path(workspace), timeout_s=60, on_output=lambda b: os.write(1, b))


if __name__ == "__main__":
    anyio.run(_main, *sys.argv[1:])
