"""Patches, commands, the user's edits, undo, redo, jumps, forks and kills, against a simple model.

Each file has a line of the user's and a line of the agent's. The model is what each should hold:
the user's always their latest edit, the agent's whatever it was at the point gone to.
"""

import shutil
import tempfile
from pathlib import Path

import anyio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from refold.events.store.home import Home
from refold.runtime import Session
from refold.runtime.history.fork import fork
from support.scripted_provider import Patch, Reply
from support.user import DONE, User, shell

NAMES = ("a.txt", "deep/er/b.txt")
names = st.sampled_from(NAMES)


class Killed(BaseException):
    pass


class TimeTravel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.user = User(Path(tempfile.mkdtemp()))
        self.counter = 0
        self.mine = dict.fromkeys(NAMES, "user 0")
        self.notes = {}
        self.agents = dict.fromkeys(NAMES, "agent 0")  # And the files that the agent made.
        self.undoable, self.redoable = [], []
        for name in NAMES:
            self.user.write(name, self.expected(name))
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

    def remember(self):
        self.points[self.user.events()[-1]["seq"]] = dict(self.agents), list(self.undoable)

    def turn(self, step, name, text):
        self.undoable, self.redoable = [*self.undoable, dict(self.agents)], []
        self.user.work("Go.", [step, DONE], resume="last")
        self.agents = {k: v for k, v in (self.agents | {name: text}).items() if v is not None}

    def move(self, to, kill=False):
        def die(event, line, state):
            if kill and line.startswith(b'{"type":"rollback_started"'):
                raise Killed

        async def move(to, **options):
            user = self.user
            options["environment"] = user.env
            async with Session(user.project, resume="last", **options) as session:
                return await session.rollback(to, dry_run=not options.get("listeners"))

        try:
            assert not anyio.run(lambda: move(to, listeners=[die])).conflicts
        except Killed:
            anyio.run(move, "start")  # Any later opening finishes it.

    @rule(name=names)
    def patch(self, name):
        text = self.fresh("agent")
        hunk = f"*** Update File: {name}\n@@\n-{self.agents[name]}\n+{text}\n"
        self.turn(Reply(calls=[Patch(f"*** Begin Patch\n{hunk}*** End Patch")]), name, text)
        self.remember()

    @rule(name=names, killed_before=st.sampled_from([None, None, b"checkpoint", b"tool_finished"]))
    def command(self, name, killed_before):
        text = self.fresh("agent")
        self.turn(shell(f"sed -i 's/agent [0-9]*/{text}/' {name}"), name, text)
        if killed_before:
            log = self.user.log.read_bytes()
            self.user.log.write_bytes(log[: log.rindex(b'{"type":"%b"' % killed_before) + 20])
            self.user.work("Recover.", resume="last")
            self.undoable.append(dict(self.agents))
        self.remember()

    @rule(name=st.sampled_from(["made", "new/made"]))
    def make_or_remove(self, name):
        text = None if name in self.agents else self.fresh("agent")
        command = f"mkdir -p new; printf '{text}' > {name}" if text else f"rm {name}"
        self.turn(shell(command), name, text)
        self.remember()

    @rule(name=names)
    def user_edits(self, name):
        self.mine[name] = self.fresh("user")
        self.user.write(name, self.expected(name))

    @rule(folder=st.sampled_from(["", "new/"]))
    def user_adds_a_file(self, folder):
        text = self.fresh("note")
        self.notes[folder + text] = text
        self.user.write(folder + text, text)

    @precondition(lambda self: self.undoable)
    @rule(kill=st.booleans())
    def undo(self, kill):
        self.redoable.append((self.agents, self.undoable))
        *self.undoable, self.agents = self.undoable
        self.move("undo", kill)

    @precondition(lambda self: self.redoable)
    @rule(kill=st.booleans())
    def redo(self, kill):
        self.agents, self.undoable = self.redoable.pop()
        self.move("redo", kill)

    @precondition(lambda self: self.undoable)
    @rule()
    def undo_then_redo_is_the_identity(self):
        before = self.user.files()
        self.move("undo")
        self.move("redo")
        assert self.user.files() == before

    @rule(data=st.data(), kill=st.booleans())
    def jump(self, data, kill):
        point = data.draw(st.sampled_from(sorted(self.points)))
        self.redoable.append((self.agents, self.undoable))
        self.agents, self.undoable = self.points[point]
        self.move(str(point), kill)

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
