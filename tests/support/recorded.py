"""Runs commands whose writes are recorded, with the user working in the middle of them."""

import shlex

from refold.events import types as ev
from support.sandboxed import PYTHON
from support.user import DONE, shell

PAUSE = "{pause}"  # Marks the place in a command at which the user acts.


def python(code):
    return f"{PYTHON} -B -c {shlex.quote(code)}"


def pause(user):
    """Return a command that waits until the user has acted. It writes nothing."""
    go = shlex.quote(str(user.root / "go"))
    return f"{{ echo paused; until [ -e {go} ]; do sleep 0.01; done; }}"


def agent_runs(user, *commands, meanwhile=None, resume=None):
    """Run one turn with one command in each step, and check that each was recorded."""
    (user.root / "go").unlink(missing_ok=True)

    def listen(event, *_):
        if isinstance(event, ev.ToolOutput) and "paused" in event.text:
            meanwhile()
            (user.root / "go").touch()

    script = [shell(command.replace(PAUSE, pause(user))) for command in commands]
    user.work("Go.", [*script, DONE], listeners=[listen], resume=resume)
    for finished in user.events("tool_finished"):
        assert finished["outcome"] == "ok", finished
    assert not {"observed", "uncertain"} & {each["cause"] for each in user.events("checkpoint")}


def save_by_rename(user, name, content):
    user.write(f"{name}.swp", content)
    (user.project / f"{name}.swp").replace(user.project / name)


def commit_all(user):
    user.git("init", "-q", "-b", "main")
    user.git("config", "user.name", "Test")
    user.git("config", "user.email", "test@example.com")
    user.git("add", "-A")
    user.git("commit", "-qm", "Start")
