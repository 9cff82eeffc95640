"""A real sandbox around a small project, for tests that run commands."""

import ctypes
import errno
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from refold.events.access import Access
from refold.sandbox.exec import Exit, Prepared, Process, Sandbox

PYTHON = shlex.quote(os.path.realpath(sys.executable))
GIT_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.com"))
}


def require(backend):
    """Test the machine directly, so that a bug in refold cannot cause a skip."""
    if backend == "bubblewrap":
        probe = "bwrap --ro-bind / / --unshare-pid --unshare-net --proc /proc true"
        works = subprocess.run(probe, shell=True, capture_output=True).returncode == 0
    else:
        works = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) > 0
    if not works:
        pytest.skip(f"{backend} does not work on this machine")


def require_broker():
    libc, yama = ctypes.CDLL(None, use_errno=True), Path("/proc/sys/kernel/yama/ptrace_scope")
    if sys.platform == "linux":
        libc.syscall(438, -1, 0, 0)
    if ctypes.get_errno() != errno.EBADF or (yama.exists() and int(yama.read_text()) > 1):
        pytest.skip("a process cannot take a copy of its child's socket on this machine")


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def write(project, files):
    for name, content in files.items():
        (project.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (project.workspace / name).write_text(content)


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


@dataclass
class Started:
    job: Process
    output: bytearray

    async def says(self, text):
        await until(lambda: text.encode() in self.output or not self.job.alive)
        assert text.encode() in self.output, self.output
        return self.output.decode()


class Project:
    def __init__(self, folder: Path, backend: str):
        self.folder, self.backend = folder, backend
        self.workspace = folder / "project"
        self.user_home = folder / "user"
        self.home = self.user_home / ".refold"
        self.workspace.mkdir()
        self.home.mkdir(parents=True)
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.user_home), **GIT_IDENTITY}
        self.image, self.secrets, self.connections = None, [], []
        self.session, self._sandbox = "session", None

    @property
    def sandbox(self):
        """Made on first use, so that a test can change the settings above."""
        self._sandbox = self._sandbox or Sandbox(
            self.workspace,
            self.home,
            self.session,
            self.environment,
            self.backend,
            image=self.image,
            secrets=self.secrets,
            on_connection=lambda *connection: self.connections.append(connection),
        )
        return self._sandbox

    async def next_session(self):
        await self.sandbox.aclose()
        self._sandbox = None

    async def run(self, command, *, timeout_s=20, workdir=None, on_output=None, **access):
        output = bytearray()
        prepared = await self.sandbox.prepare(command, Access(**access), tag="run")
        exit = await prepared.run(
            workdir=workdir or self.workspace,
            timeout_s=timeout_s,
            on_output=on_output or output.extend,
        )
        return Ran(prepared, exit, output.decode(errors="replace"))

    async def start(self, command, *, stdin=False, tty=False, **access):
        output = bytearray()
        prepared = await self.sandbox.prepare(command, Access(**access), tag="job")
        job = await prepared.start(
            workdir=self.workspace, on_output=output.extend, stdin=stdin, tty=tty
        )
        return Started(job, output)

    async def python(self, code, **access):
        return await self.run(python(code), **access)

    def install(self, name, script):
        """Put a program of the test's own first on PATH, outside the workspace."""
        program = self.folder / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(script)
        program.chmod(0o755)
        self.environment["PATH"] = f"{program.parent}:{self.environment['PATH']}"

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

    def start_refold(self, command, mode="workspace-write"):
        """Run the command from another process, which the test can kill once it prints a line."""
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                __file__,
                self.workspace,
                self.home,
                self.backend,
                command,
                mode,
                self.image or "",
            ],
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
        )
        with process.stdout:
            assert process.stdout.readline()
        return process


def python(code):
    return f"{PYTHON} -u -S -c {shlex.quote(code)}"


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


async def _main(workspace, home, backend, command, mode, image):
    sandbox = Sandbox(Path(workspace), Path(home), "session", os.environ, backend, image=image)
    prepared = await sandbox.prepare(command, Access(sandbox=mode))
    await prepared.run(workdir=Path(workspace), timeout_s=60, on_output=lambda b: os.write(1, b))


if __name__ == "__main__":
    anyio.run(_main, *sys.argv[1:])
