"""A user with a home, a project and a key, who runs the real program against a scripted model."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from support.rules import check_request
from support.scripted_provider import Patch, Reply, ScriptedProvider, Shell
from support.warm_start import LANG, run_warm

KEY = "sk-test-4f9a7c1e0b2d48e6a3c5"
PROGRAM = [sys.executable, "-m", "refold.cli"]
SHARED = Path(__file__).resolve().parents[3] / "shared"
DONE = Reply(text="Done.")
TIMEOUT_S = 120


def shell(*commands):
    return Reply(calls=[Shell(command) for command in commands])


def add_file(path, text="new"):
    lines = "".join(f"+{line}\n" for line in text.splitlines())
    return Reply(calls=[Patch(f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch")])


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@dataclass
class Run:
    code: int
    out: str
    err: str
    requests: list

    @property
    def last_body(self):
        return self.requests[-1].body

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def expect(self, code=0):
        assert self.code == code, self.err
        return self


class User:
    starts_warm = False  # Only in the suite: a benchmark must pay for each start.

    def __init__(self, root):
        self.root = root
        self.project, self.home = root / "project", root / "home" / ".refold"
        self.project.mkdir(parents=True, exist_ok=True)
        self.home.parent.mkdir(exist_ok=True)
        self.env = {
            "HOME": str(self.home.parent),
            "REFOLD_HOME": str(self.home),
            "PATH": os.environ["PATH"],
            "LANG": LANG,
            "DEEPSEEK_API_KEY": KEY,
        }

    def start(self, *args, **options):
        """The program, left running."""
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        options = {"cwd": self.project, "env": self.env, **streams, **options}
        return subprocess.Popen([*PROGRAM, *map(os.fspath, args)], **options)

    def run(self, *args, **options):
        options = {"cwd": self.project, "env": self.env, **options}
        args = list(map(os.fspath, args))
        is_plain = options.keys() == {"cwd", "env"}
        ended = self.starts_warm and is_plain and run_warm(args, timeout_s=TIMEOUT_S, **options)
        code, out, err = ended or self._run_cold(args, **options)
        assert b"Traceback" not in err, err.decode()
        return Run(code, (out or b"").decode(errors="replace"), err.decode(), [])

    def _run_cold(self, args, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*args, **options) as process:
            try:
                out, err = process.communicate(input, timeout=TIMEOUT_S)
            finally:
                process.kill()
        return process.returncode, out, err

    def ask(self, prompt, script=(DONE,), *args, **options):
        """One headless run. Every request that it makes must be valid."""
        with ScriptedProvider(script) as provider:
            run = self.run("--base-url", provider.url, "-p", prompt, *args, **options)
        run.requests = _checked(provider)
        return run

    @contextmanager
    def asking(self, prompt, script, *args, **options):
        """A headless run in progress, killed at the end if it is still there."""
        with (
            ScriptedProvider(script) as provider,
            self.start("--base-url", provider.url, "-p", prompt, *args, **options) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def session(self, provider, *, resume=None, listeners=(), **choice):
        from refold.runtime import ModelChoice, Session

        choice = ModelChoice(base_url=provider.url, **choice)
        return Session(
            self.project, resume=resume, choice=choice, listeners=listeners, environment=self.env
        )

    def work(self, prompt, script=(DONE,), **options):
        """Like `ask`, through the API in this process. Returns the answer and the requests."""

        async def work():
            async with self.session(provider, **options) as session:
                return await session.run(prompt)

        with ScriptedProvider(script) as provider:
            answer = anyio.run(work)
        return answer, _checked(provider)

    def logs(self):
        return sorted(self.home.glob("sessions/*.jsonl"), key=lambda path: path.stat().st_mtime_ns)

    @property
    def log(self):
        return self.logs()[-1]

    def logged(self):
        """The latest log's bytes, while it may still be being written."""
        return self.log.read_bytes() if self.logs() else b""

    def events(self, kind=None):
        events = map(json.loads, self.log.read_bytes().splitlines())
        return [event for event in events if kind in (None, event["type"])]

    def stored(self):
        """Every byte that refold keeps."""
        return b"".join(path.read_bytes() for path in self.home.rglob("*") if path.is_file())

    def files(self, *, git=False):
        """Each path in the project, with its mode and its content or target."""
        found = {}
        for path in self.project.rglob("*"):
            name = path.relative_to(self.project)
            if git or ".git" not in name.parts:
                is_link = path.is_symlink()
                content = path.read_bytes() if path.is_file() and not is_link else None
                found[str(name)] = path.lstat().st_mode, path.readlink() if is_link else content
        return found

    def write(self, name, content):
        _put(self.project / name, content)

    def keep(self, name, content):
        """Write a file in the home folder. A dict is written as JSON."""
        content = json.dumps(content) if isinstance(content, dict) else content
        return _put(self.home.parent / name, content)

    def configure(self, settings):
        _put(self.home / "config.toml", settings)

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, cwd=self.project, env=self.env, text=True).strip()

    def read(self, name):
        return (self.project / name).read_bytes().decode()


def _put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def _checked(provider):
    for request in provider.turns:
        thinking = b'"none"' not in request.body[-60:] and b'"disabled"' not in request.body[-60:]
        check_request(request.body, reasoning_required=thinking)
    return provider.turns
