"""Patches, commands, git, the user's edits, undo, redo, reverts, jumps, forks and kills.

Each file has a line of the user's and a line of the agent's. The model is what each should hold:
the user's always their latest edit, the agent's whatever it was at the point gone to, unless it
was reverted. A move with `git` must leave the repository as git described it at that point.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import anyio
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from refold.events.store.home import Home
from refold.runtime import RefoldError, Session
from refold.runtime.history.fork import fork
from support.scripted_provider import Patch, Reply
from support.user import DONE, User, shell

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

NAMES = ("a.txt", "deep/er/b.txt")
names = st.sampled_from(NAMES)
GIT_COMMANDS = (
    "git commit -q --allow-empty -m {} -- a.txt deep",
    "git commit -q --allow-empty --amend -m {} -- a.txt",
    "git switch -qc {}",
    "git add a.txt deep",
    "git stash -q -m {} -- a.txt && git stash apply -q",
)


class Killed(BaseException):
    pass


class Point(NamedTuple):
    agents: dict
    turns: tuple  # For each turn, its file with the old and the new text. None if it has no change.
    undoable: tuple
    git: list


class TimeTravel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.user = User(Path(tempfile.mkdtemp()))
        self.counter = 0
        self.mine = dict.fromkeys(NAMES, "user 0")
        self.notes, self.staged_notes = {}, set()
        self.agents = dict.fromkeys(NAMES, "agent 0")  # And the files that the agent made.
        self.turns, self.undoable, self.redoable = (None,), (), []
        for name in NAMES:
            self.user.write(name, self.expected(name))
        self.user.keep(".gitconfig", "[user]\nname = T\nemail = t@example.invalid\n")
        self.shell("git init -qb main; git add .; git commit -qm Start")
        self.git = self.read_git()
        self.user.work("Hello.")
        self.points = {}
        self.remember()

    def teardown(self):
        shutil.rmtree(self.user.root)

    def expected(self, name):
        return f"{self.mine[name]}\r\n1\r\n2\r\n{self.agents[name]}\r\nend"

    def fresh(self, who):
        self.counter += 1
        return f"{who} {self.counter}"

    def shell(self, script):
        options = {"cwd": self.user.project, "env": self.user.env, "text": True}
        return subprocess.check_output(["sh", "-ec", script], **options)

    def read_git(self):
        """Return what git says of the repository, apart from the notes that the user staged."""
        said = self.shell(
            "cat .git/HEAD; git show-ref; git stash list; git ls-files -s"
        ).splitlines()
        assert {line.split("\t")[1] for line in said if "note " in line} == self.staged_notes
        return [line for line in said if "note " not in line]

    @property
    def now(self):
        return Point(self.agents, self.turns, self.undoable, self.git)

    def remember(self):
        self.points[self.user.events()[-1]["seq"]] = self.now

    def change(self, name, text):
        self.undoable, self.redoable = (*self.undoable, self.now), []
        self.agents = {k: v for k, v in (self.agents | {name: text}).items() if v is not None}

    def turn(self, step, name=None, text=None, *listeners):
        turn = name and (name, self.agents.get(name), text)
        self.change(name, text)
        self.turns += (turn,)
        self.user.work("Go.", [step, DONE], resume="last", listeners=listeners)

    def call(self, method, *arguments, kill=False, **options):
        """Return the result of a rollback or a revert, or None if it was killed and recovered."""

        def die(event, line, state):
            if kill and line.startswith(b'{"type":"rollback_started"'):
                raise Killed

        async def call(work, *listeners):
            opening = {"resume": "last", "environment": self.user.env, "listeners": listeners}
            async with Session(self.user.project, **opening) as session:
                return await work(session)

        try:
            return anyio.run(call, lambda each: getattr(each, method)(*arguments, **options), die)
        except Killed:
            return anyio.run(call, Session.recover)

    def move(self, to, point, kill=False, git=None):
        self.agents, self.turns, self.undoable = point[:3]
        self.git = point.git if git or to == "redo" else self.git
        result = self.call("rollback", to, kill=kill, git=git)
        assert not (result and result.conflicts)
        assert self.read_git() == self.git

    @rule(name=names)
    def patch(self, name):
        text = self.fresh("agent")
        hunk = f"*** Update File: {name}\n@@\n-{self.agents[name]}\n+{text}\n"
        self.turn(Reply(calls=[Patch(f"*** Begin Patch\n{hunk}*** End Patch")]), name, text)
        self.remember()

    @rule(name=names, killed_before=st.sampled_from([None, None, b"checkpoint", b"tool_finished"]))
    def command(self, name, killed_before):
        text = self.fresh("agent")
        record = {}  # The record of its writes, which is deleted once the log has them.

        def keep_the_record(event, line, state):
            if line.startswith(b'{"type":"checkpoint"'):
                found = self.user.home.glob("backups/pending/*")
                record.update({path: path.read_bytes() for path in found})

        self.turn(shell(f"sed -i 's/agent [0-9]*/{text}/' {name}"), name, text, keep_the_record)
        if killed_before:
            for path, content in record.items() if killed_before == b"checkpoint" else ():
                path.write_bytes(content)
            log = self.user.log.read_bytes()
            self.user.log.write_bytes(log[: log.rindex(b'{"type":"%b"' % killed_before) + 20])
            self.user.work("Recover.", resume="last")
            self.change(None, None)
            self.turns += (None,)
        self.remember()

    @rule(name=st.sampled_from(["made", "new/made"]))
    def make_or_remove(self, name):
        text = None if name in self.agents else self.fresh("agent")
        command = f"mkdir -p new; printf '{text}' > {name}" if text else f"rm {name}"
        self.turn(shell(command), name, text)
        self.remember()

    @rule(command=st.sampled_from(GIT_COMMANDS))
    def use_git(self, command):
        self.turn(shell(command.format(self.fresh("n").replace(" ", ""))))
        self.git = self.read_git()
        self.remember()

    @rule(name=names)
    def user_edits(self, name):
        self.mine[name] = self.fresh("user")
        self.user.write(name, self.expected(name))

    @rule(folder=st.sampled_from(["", "new/"]), stages=st.booleans())
    def user_adds_a_file(self, folder, stages):
        text = self.fresh("note")
        self.notes[folder + text] = text
        self.user.write(folder + text, text)
        if stages:
            self.user.git("add", folder + text)
            self.staged_notes.add(folder + text)

    @precondition(lambda self: self.undoable)
    @rule(kill=st.booleans(), git=st.booleans())
    def undo(self, kill, git):
        self.redoable.append(self.now)
        self.move("undo", self.undoable[-1], kill, git)

    @precondition(lambda self: self.redoable)
    @rule(kill=st.booleans())
    def redo(self, kill):
        self.move("redo", self.redoable.pop(), kill)

    @precondition(lambda self: self.undoable)
    @rule(git=st.booleans())
    def undo_then_redo_is_the_identity(self, git):
        before = self.user.files()
        self.undo(False, git)
        self.redo(False)
        assert self.user.files() == before

    @rule(data=st.data(), kill=st.booleans(), git=st.booleans())
    def jump(self, data, kill, git):
        point = data.draw(st.sampled_from(sorted(self.points)))
        self.redoable.append(self.now)
        self.move(str(point), self.points[point], kill, git)

    @precondition(lambda self: any(self.turns))
    @rule(data=st.data(), kill=st.booleans())
    def revert(self, data, kill):
        at = data.draw(st.sampled_from([at for at, turn in enumerate(self.turns) if turn]))
        name, old, new = self.turns[at]
        if self.agents.get(name) == new:
            result = self.call("revert", turn=at + 1, kill=kill)
            assert not (result and result.conflicts)
            self.change(name, old)
            self.turns = (*self.turns[:at], None, *self.turns[at + 1 :])
            self.remember()
        elif self.agents.get(name) == old:
            with pytest.raises(RefoldError, match="there is nothing"):
                self.call(
                    "revert", turn=at + 1, keep=["new"] * (self.user.project / "new").exists()
                )
        else:
            dependents = self.call("revert", turn=at + 1).dependents
            assert dependents and all(each.turn == 0 or each.turn > at + 1 for each in dependents)

    @precondition(lambda self: self.undoable)
    @rule()
    def the_diff_has_exactly_the_agents_lines(self):
        diff = self.user.run("diff").expect().out.splitlines()
        added = {line[1:] for line in diff if line.startswith("+") and "+++" not in line}
        assert added == set(self.agents.values()) - {"agent 0"}

    @rule()
    def go_on_in_a_fork(self):
        fork(self.user.log, Home(self.user.home), self.user.project, None, None)
        self.redoable = []

    @invariant()
    def the_files_are_the_users_edits_plus_the_agents_at_this_point(self):
        expected = self.agents | self.notes | {name: self.expected(name) for name in NAMES}
        found = self.user.files().items()
        assert {name: held.decode() for name, (_, held) in found if held is not None} == expected


TestTimeTravel = TimeTravel.TestCase
TestTimeTravel.settings = settings(max_examples=20, stateful_step_count=20)
