"""`refold demo`: the real loop, sandbox and log, driven by a script instead of a model."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import click

from refold.cli.arguments import home
from refold.cli.output import say, say_lines
from refold.events.errors import RefoldError
from refold.events.types import Event, ToolOutput

_PROJECT = {
    ".gitignore": "data/\n",
    "data/survey.csv": "the,only,copy\n",
    "stats.py": """\
def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle]
""",
    "test_stats.py": """\
import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_odd_count(self):
        self.assertEqual(median([3, 1, 2]), 2)

    def test_even_count(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
""",
}
_FIX = """\
*** Begin Patch
*** Update File: stats.py
@@ def median(values):
     middle = len(ordered) // 2
+    if len(ordered) % 2 == 0:
+        return (ordered[middle - 1] + ordered[middle]) / 2
     return ordered[middle]
*** End Patch
"""
_WRECK = "rm test_stats.py; sed -i '/return/d' stats.py"
_WORSE = "; rm -r data; echo tidying; sleep 0.5"  # Undoing this needs the write recorder.
_USERS_LINE = '"""My own docstring, typed by hand."""'


@click.command()
def demo() -> None:
    """Watch it fix a test and undo a mess. Needs no key or network."""
    import anyio

    anyio.run(_demo)


async def _demo() -> None:
    from refold.cli.commands.history import show_outcome
    from refold.cli.commands.reports import show_events
    from refold.cli.present.rollback_text import changes_of
    from refold.cli.progress import ProgressPrinter
    from refold.events.history import Step
    from refold.events.log.reader import LogReader
    from refold.runtime import AccessChoice, ModelChoice, Session
    from refold.runtime.testing import Call, Reply, ScriptedModel

    project = Path(tempfile.mkdtemp(prefix="refold-demo-"))
    for name, text in _PROJECT.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    python = Path(sys.executable).resolve()  # This is the only Python that is sure to exist.
    path = os.pathsep.join([str(python.parent), os.defpath, os.environ.get("PATH", os.defpath)])
    tests = Call("exec_command", {"cmd": f"{shlex.quote(python.name)} -B -m unittest -q"})
    read = Call("exec_command", {"cmd": "cat stats.py"})
    wreck = {"cmd": _WRECK}
    model = ScriptedModel(
        Reply("First I run the tests.", [tests]),
        Reply("An even count fails. I read the code.", [read]),
        Reply("It never averages the two middle values.", [Call("apply_patch", {"input": _FIX})]),
        Reply("Now the tests again.", [tests]),
        Reply("median() now averages the middle pair of an even count. Both tests pass."),
        Reply("I tidy with the shell.", [Call("exec_command", wreck)]),
        Reply("Tidied."),
    )

    def save_notes(event: Event, *_: object) -> None:
        if isinstance(event, ToolOutput) and "tidying" in event.text:
            (project / "notes.txt").write_text("Saved while the command was running.\n")
            say("While the command runs, you save notes.txt.", "bold")

    say("The model in this demo is a script. The loop, the sandbox and the log are real.", "bold")
    async with Session(
        project,
        choice=ModelChoice(model="llamacpp/scripted-demo", base_url="http://scripted.invalid"),
        access=AccessChoice(permission="auto", sandbox="workspace-write"),
        listeners=[ProgressPrinter(), save_notes],
        # The demo must not load the user's instructions, hooks or servers.
        configured_servers=False,
        environment={"REFOLD_HOME": str(home().folder), "REFOLD_HOOKS": "off", "PATH": path}
        | {name: value for name, value in os.environ.items() if name.startswith("REFOLD_SANDBOX_")},
        transport=model,
    ) as session:
        _heading('1. It fixes a test.\n\n$ refold -p "fix the failing test"')
        answer = await session.run("fix the failing test")
        # The script says that the tests pass whatever happens, so check the real result.
        steps = [item for item in session.state.conversation.history if isinstance(item, Step)]
        last_run = [result for step in steps for result in step.results][-1]
        if last_run.finished.exit_code != 0:
            raise RefoldError(f"the demo's tests did not pass. {last_run.text}")
        say(answer.text)

        if await session.context.sandbox.records_writes(session.access):
            wreck["cmd"] += _WORSE
        _heading('2. A shell command wrecks the project.\n\n$ refold --continue -p "tidy up"')
        say((await session.run("tidy up")).text)

        _heading("3. You edit the same file, and only then see the damage.")
        code = project / "stats.py"
        code.write_text(f"{_USERS_LINE}\n\n\n{code.read_text()}")
        _show(project)

        _heading("4. Undo repairs the damage, and keeps what you did.\n\n$ refold undo")
        undone = await session.rollback("undo")
        say_lines(changes_of(undone, preview=False))
        show_outcome(undone, session)
        _show(project)

    _heading(f"5. All of it is in the log.\n\n$ refold log {session.id}")
    show_events(LogReader(session.path))
    say(f"\nThe log, one JSON event to a line: {session.path}")
    say(f"The project: {project}")
    say('With a real model: export DEEPSEEK_API_KEY=... and run refold -p "your task"')


def _heading(text: str) -> None:
    say(f"\n{text}", "bold")


def _show(project: Path) -> None:
    say("\n$ ls; cat stats.py", "bold")
    say("  ".join(sorted(path.name for path in project.glob("[!.]*"))))
    say((project / "stats.py").read_text().rstrip())
