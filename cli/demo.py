"""`refold demo`: the real loop, sandbox and log, driven by a script instead of a model."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import click

from refold.cli.terminal import say
from refold.events.errors import RefoldError

_PROJECT = {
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
_PROMPT = "fix the failing test"


@click.command()
def demo() -> None:
    """Watch refold fix a failing test. Needs no key and no network."""
    import anyio

    anyio.run(_demo)


async def _demo() -> None:
    from refold.cli.demo_model import scripted
    from refold.cli.progress import Progress
    from refold.cli.reports import show_events
    from refold.events.history import Step
    from refold.events.reader import LogReader
    from refold.runtime import ModelChoice, Session

    project = Path(tempfile.mkdtemp(prefix="refold-demo-"))
    for name, text in _PROJECT.items():
        (project / name).write_text(text)
    python = Path(sys.executable).resolve()  # The one Python that is sure to be there.
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    tests: dict[str, object] = {"cmd": f"{shlex.quote(python.name)} -B -m unittest -q"}
    model = scripted(
        [
            ("First I run the tests.", "exec_command", tests),
            ("An even count fails. I read the code.", "exec_command", {"cmd": "cat stats.py"}),
            ("It never averages the two middle values.", "apply_patch", {"input": _FIX}),
            ("Now the tests again.", "exec_command", tests),
            ("median() now averages the middle pair of an even count. Both tests pass.", "", {}),
        ]
    )

    say("The model in this demo is a script. The loop, the sandbox and the log are real.", "bold")
    say(f'\n$ refold -C {project} -p "{_PROMPT}"\n', "bold")
    async with Session(
        project,
        choice=ModelChoice(
            model="deepseek/scripted-demo", transport="chat", base_url="http://scripted.invalid"
        ),
        listeners=[Progress()],
        environment={**os.environ, "PATH": path, "DEEPSEEK_API_KEY": "none"},
        transport=model,
    ) as session:
        answer = await session.run(_PROMPT)
    # The script says that the tests pass whatever happens, so look at what did.
    steps = [item for item in session.state.conversation.history if isinstance(item, Step)]
    last_run = [result for step in steps for result in step.results][-1]
    if last_run.finished.exit_code != 0:
        raise RefoldError(f"the demo's tests did not pass. {last_run.text}")
    say(answer.text)

    say(f"\n$ refold log {session.id}\n", "bold")
    show_events(LogReader(session.path))
    say(f"\nThe log, one JSON event to a line: {session.path}")
    say(f"The project: {project}")
    say('With a real model: export DEEPSEEK_API_KEY=... and run refold -p "your task"')
