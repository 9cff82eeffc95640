"""Run one session repeatedly as a real process, and inject a fault at a random time."""

import random
import subprocess
import time
from contextlib import contextmanager

from support.rules import WIRES
from support.scripted_provider import ScriptedProvider
from support.stress import phases
from support.stress.model import STEPS, Model

TIMEOUT_S = 300  # A run that takes longer is starved or deadlocked.
MOVES = (
    *(["undo"], ["undo", "--git"], ["redo"]),
    *(["rollback", "--to", "turn:2"], ["rollback", "--to", "turn:2", "--git"]),
    *(["revert", "--turn", "2"], ["revert", "--path", "{owner}"]),
)
# What the user did after a crash is listed as uncertain, and a move that lists any exits 1.
_EXPECTED_REFUSALS = ("there is nothing", "there is no turn", "who changed it is uncertain")


@contextmanager
def working(project, owner, generator):
    generator = random.Random(generator.random())
    model = Model(project, owner, random.Random(generator.random()))
    with ScriptedProvider(model, keep_bodies=False) as provider:
        yield Worker(project, model, provider.url, generator)


class Worker:
    def __init__(self, project, model, url, generator):
        self.project, self.user, self.owner = project, project.user, model.owner
        self.model, self.generator = model, generator
        self.steps, self.phase = STEPS, "idle"
        self._url, self._output = url, project.marks.parent.parent / f"{self.owner}.output"

    def begin(self):
        self.model.plan = ["command"]
        first = self.project.run("--base-url", self._url, "--mode", "json", "-p", "Begin.").expect()
        self.id = first.lines[-1]["session"]
        self.log = self.user.home / "sessions" / f"{self.id}.jsonl"
        assert f"{self.owner}-" in self.project.marks.read_text(), f"no command ran: {first.err}"

    def prompt(self, *plan, text="Go on."):
        self.model.plan = list(plan)
        wire = ["--base-url", self._url, "--transport", self.generator.choice(WIRES)]
        return ["--resume", self.id, *wire, "-p", text]

    def next_run(self):
        """Return the next command line, and the trigger for its fault."""
        generator = self.generator
        trigger = generator.choice(
            [trigger for trigger in phases.TRIGGERS if trigger.step in ("", *self.steps)]
        )
        if generator.random() < 0.25:
            move = [word.format(owner=self.owner) for word in generator.choice(MOVES)]
            arguments, trigger = [*move, self.id], phases.AT_ROLLBACK
        else:
            first = ["resume team"] * (
                self.phase in ("subagents", "merge") and trigger.step != "patch"
            )
            before = ["command"] * (trigger.step != "command" and generator.random() < 0.2)
            after = generator.choices(self.steps, k=2)
            arguments = self.prompt(*first, *before, trigger.step or "command", *after)
        if self.phase != "idle" and generator.random() < 0.12:
            trigger = phases.AT_RECOVERY
        return arguments, trigger

    def run(self, arguments, trigger=None, inject=subprocess.Popen.kill):
        """Return the exit code, the output, and the phase in which a fault was injected, if any."""
        injected, size = None, self.log.stat().st_size
        delay_s = trigger and trigger.within_s * self.generator.random() ** 2
        with (
            self._output.open("wb") as output,
            self.user.start(*arguments, stdout=output, stderr=output) as process,
        ):
            try:
                if trigger and self._wait_for(trigger.marker, size, process):
                    time.sleep(delay_s)
                    if process.poll() is None:
                        inject(process)
                        injected = True
                code = process.wait(TIMEOUT_S)
            finally:
                process.kill()
        said, log = self._output.read_text(), self.log.read_bytes()
        with self._output.with_suffix(".history").open("a") as history:
            print(
                arguments,
                trigger,
                f"exit {code}, {len(log.splitlines())} events",
                said,
                file=history,
            )
        if self.model.faults:
            raise self.model.faults[0]
        assert "Traceback" not in said, said
        self.phase = phases.phase_at_end(log)
        return code, said, injected and (self.phase if len(log) != size else "start-up")

    def _wait_for(self, marker, offset, process):
        deadline, seen = time.monotonic() + TIMEOUT_S, b""
        with self.log.open("rb") as log:
            log.seek(offset)
            while marker not in (seen := seen[-len(marker) :] + log.read()):
                assert time.monotonic() < deadline, "it is starved or deadlocked"
                if process.poll() is not None:
                    return False
                time.sleep(0.002)
        return True

    def run_and_kill(self, tally):
        code, said, injected = self.run(*self.next_run())
        if code == -9:
            tally.update(["kills", f"kills in: {injected}"])
        else:
            check_ended_well(code, said)
            tally["runs that ended before the kill"] += 1

    def succeed(self, *arguments):
        code, said, _ = self.run(arguments)
        check_ended_well(code, said)

    def resume_and_check(self):
        self.succeed(*self.prompt("patch"))
        self.succeed("verify", self.id)
        self.succeed("replay", self.id)

    def roll_back(self):
        self.succeed("rollback", "--to", "start", "--git", self.id)


def check_ended_well(code, said):
    refused = any(refusal in said for refusal in _EXPECTED_REFUSALS) and "conflict:" not in said
    refused |= "Later work depends on this" in said or "Revert the later work first" in said
    assert code == 0 or (code > 0 and refused), f"exit {code}: {said[-1500:]}"
