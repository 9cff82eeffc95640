"""The projects and sessions that commands are timed on. The real program records them, once."""

import ast
import os
import pickle
import re
import shutil
import subprocess
import sysconfig
from collections import deque
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import anyio

from refold.events.log import lines
from refold.events.store.home import Home, signature_of
from refold.runtime import ModelChoice, Session
from support.file_keyring import NO_KEYRING
from support.scripted_provider import Patch, Reply, ScriptedProvider, Shell, Usage
from support.user import User


class Size(NamedTuple):
    files: int
    turns: int
    steps_a_turn: int
    formatted: int  # How many files the last turn changes.
    sessions: int


SIZES = {"small": Size(50, 4, 5, 10, 5), "large": Size(50_000, 200, 50, 2_000, 1_000)}
# The steps of the other sessions, in proportion: most are short.
LENGTHS = (2, 3, 5, 5, 8, 10, 15, 20, 30, 40, 60, 100, 150, 400)
PROJECTS, TURNS_A_SUMMARY, EDITED = 5, 10, 40
FILES_A_FOLDER, DEFINITIONS_A_FILE = 10, 4
ANSWER = Reply(text="The **test** passes now.\n\n- `compute` takes a step\n- Nothing else changed")


def source_path(number):
    return f"part{number // 500}/module{number // FILES_A_FOLDER}/file{number}.py"


def edit_all(size):
    """A command that adds a line to each file that the long session's last turn changed."""
    return f"sed -i '$a MORE = 1' {' '.join(map(source_path, range(size.formatted)))}"


def write_project(folder, files):
    """Real code: the standard library's shorter definitions, a few to a file, over and over."""
    definitions = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        rows = path.read_text().split("\n")
        nodes = (n for n in ast.parse("\n".join(rows)).body if hasattr(n, "decorator_list"))
        pieces = (rows[node.lineno - 1 : node.end_lineno] for node in nodes)
        definitions += ("\n".join(piece) for piece in pieces if len(piece) < 300)
    supply = cycle(definitions)
    for number in range(files):
        path = folder / source_path(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        code = "\n\n".join(next(supply) for _ in range(DEFINITIONS_A_FILE))
        path.write_text(f"# File {number}.\n{code}\n")
    (folder / ".gitignore").write_text("".join(f"*.ext{n}\nout{n}/\n" for n in range(50)))
    return path


def step(number):
    """A command that reads, but one in ten writes and one in ten is a patch."""
    call = Shell(f"head -n 30 {source_path(number % EDITED)}")
    if number % 10 == 0:
        call = Shell(f"echo 'LIMIT_{number} = {number}' >> {source_path(number // 10 % EDITED)}")
    elif number % 10 == 2:
        code = "".join(f"+value_{line} = compute({line}, {number})\n" for line in range(20))
        call = Patch(f"*** Begin Patch\n*** Add File: new/m{number}.py\n{code}*** End Patch")
    return Reply(
        text=f"Step {number}: `m{number}.py` **may** matter.",
        reasoning=["Let me think about this. "] * 20,
        calls=[call],
        usage=Usage(50_000, 300, 49_000),
    )


def shell_step(command):
    return Reply(calls=[Shell(command)])


class Model(ScriptedProvider):
    """Gives the steps that it has been handed, and a plain answer whenever it has none."""

    def __init__(self, port=0):
        self.steps = deque()
        super().__init__(
            lambda _: self.steps.popleft() if self.steps else ANSWER, port=port, keep_bodies=False
        )


class Case(User):
    """One project whose last session is the long one, in a home that has others too."""

    def __init__(self, folder, name):
        super().__init__(folder / name)
        self.name, self.size, self._kept = name, SIZES[name], self.root / "kept.pickle"
        self.scratch = self.root / "scratch"
        self.env |= NO_KEYRING | {"TERM": "xterm-256color", "REFOLD_EMBEDDING_MODEL": "off"}

    def open(self, url, folder=None, **options):
        choice = ModelChoice(base_url=url)
        return Session(folder or self.project, choice=choice, environment=self.env, **options)

    def build(self):
        if not self._kept.exists():
            for folder in self.root.iterdir():  # What a build that was stopped has left.
                shutil.rmtree(folder)
            write_project(self.project, self.size.files)
            with Model() as model:
                anyio.run(self._record_others, model)
                long = anyio.run(self._record_long, model)
            changed = [*map(source_path, range(max(self.size.formatted, EDITED)))]
            paths = [long, *(self.project / path for path in changed), *self.project.glob("new/*")]
            files = {path: path.read_bytes() for path in paths}
            self._kept.write_bytes(pickle.dumps((long, set(self.logs()), files)))
        self.long, self._logs, self._files = pickle.loads(self._kept.read_bytes())
        log = self._files[self.long]
        self.last_prompt = int(re.findall(rb'"user_message","seq":(\d+)', log)[-1])
        # The session remembers its model's address.
        self.port = int(re.search(rb"127\.0\.0\.1:(\d+)", log)[1])

    def reset(self):
        """Put back whatever a command has changed."""
        for path, content in self._files.items():
            if not path.exists() or path.read_bytes() != content:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        os.utime(self.long)
        for log in set(self.logs()) - self._logs:
            log.unlink()
        for file in (self.home / "config.toml", signature_of(self.long)):
            file.unlink(missing_ok=True)
        copies = self.home / "copies", f"{self.home}-copies"
        for folder in (self.home / "memory", self.scratch, self.project / ".git", *copies):
            shutil.rmtree(folder, ignore_errors=True)
        self.scratch.mkdir()

    def add_repository(self):
        """Until the next reset. Its second commit has the files that the long session wrote."""
        kept, own = self.root / "repository", self.project / ".git"
        if not kept.exists():
            self.git("init", "-qb", "main")
            for setting in ("user.name Test", "user.email t@example.com", "gc.auto 0"):
                self.git("config", *setting.split())
            self.git("add", "-A")
            written = (path for path in self._files if path != self.long)
            self.git("rm", "-q", "--cached", *written)
            self.git("commit", "-qm", "The project")
            self.git("add", "-A")
            self.git("commit", "-qm", "The session's work")
            self.git("gc", "-q")
            own.rename(kept)
        shutil.copytree(kept, own)

    def add_key(self):
        """Write an SSH key and the list of signers that has it, in the scratch folder."""
        key = self.scratch / "key"
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
        (self.scratch / "signers").write_text(f"test {key.with_suffix('.pub').read_text()}")

    async def _record_long(self, model):
        size, numbers = self.size, iter(range(10**9))
        async with self.open(model.url) as session:
            for turn in range(1, size.turns):
                await _turn(session, model, [step(next(numbers)) for _ in range(size.steps_a_turn)])
                if turn % TURNS_A_SUMMARY == 2:
                    await session.rollback("undo")
                elif turn % TURNS_A_SUMMARY == 3:
                    await session.compact()
            paths = " ".join(map(source_path, range(size.formatted)))
            await _turn(session, model, [shell_step(f"sed -i '1s/File/Part/' {paths}")])
            return session.path

    async def _record_others(self, model):
        """A few are recorded in each project, and the rest are copies of those under new ids."""
        home, recorded = Home(self.home), []
        folders = [self.project, *(self.root / f"other{n}" for n in range(1, PROJECTS))]
        for length, folder in zip(LENGTHS[: self.size.sessions - 1], cycle(folders[::-1])):
            if not folder.exists():
                write_project(folder, min(self.size.files, 500))
            async with self.open(model.url, folder) as session:
                for first in range(0, length, 20):
                    steps = map(step, range(first, min(first + 20, length)))
                    await _turn(session, model, list(steps))
                await session.rollback("start", scope="files")
                recorded.append(session.path)
        for _, log in zip(range(self.size.sessions - 1 - len(recorded)), cycle(recorded)):
            copy, chain = home.new_log_path(), lines.HashChain()
            rows = log.read_bytes().replace(log.stem.encode(), copy.stem.encode()).splitlines(True)
            copy.write_bytes(b"".join(chain.seal(row[: -lines.SEAL_SIZE] + b"}") for row in rows))


async def _turn(session, model, steps):
    model.steps += steps
    number = len(session.state.conversation.prompts) + 1
    answer = await session.run(f"Fix failing test number {number}, and say why it failed.")
    assert answer.reason == "done" and not model.steps, answer
