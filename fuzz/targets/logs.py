"""Logs and exports. Anyone can seal a log, so its hashes protect no reader from what it says."""

import io
import json
import os
import re
import zipfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from refold.cli.app import run
from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import FileChange
from refold.events.log.lines import HashChain
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.log.verify import verify
from refold.events.store.home import Home
from refold.events.values import Confinement, Image, Task, Usage
from refold.runtime.history.fork import salvage
from refold.runtime.loop.decide import decide
from refold.runtime.loop.render import render
from refold.runtime.sharing.import_session import import_session
from support.exports import members
from support.logs import add_turn, call, new_journal, reply

_GOLDEN = sorted((Path(__file__).resolve().parents[2] / "fixtures" / "golden").glob("*.refold"))
_IDS = ("0123456789ab", "ba9876543210")  # The session's, and its subagent's.
_REPORTS = [
    *("log S --all", "log S --tree", "status S", "status S --json", "sessions --all", "usage"),
    *("audit S", "audit S --json", "view S -o -", "diff S", "blame a.txt", "verify S"),
    *("replay S", "request S --diff", "export S --markdown", "export S -o out.refold"),
    *("rollback S --to start --dry-run", "fork S", "import home/sessions/S.jsonl", "gc"),
]


def log_bytes(data):
    """It opens, or is salvaged into one that does."""
    home = _home_with([data])
    log = home.log_path(_IDS[0])
    with suppress(RefoldError):
        verify(log, home.blobs)
    try:
        session, _, _ = salvage(log, home, Path.cwd())
    except RefoldError:
        assert home.logs() == [log]
    else:
        _check_state(home.log_path(session), home)
    assert log.read_bytes() == data


def log_bytes_seeds():
    return [_sealed(seed)[0] for seed in log_events_seeds()]


def log_events(data):
    """The pure core, which is quick to run."""
    log_bytes(_sealed(data)[0])
    home = Home(Path("home").resolve())
    with suppress(RefoldError):
        _check_state(home.log_path(_IDS[0]), home)


def log_events_seeds():
    return [_with_what_no_golden_session_has(), *map(_events_in, _GOLDEN)]


def log_reports(data):
    """A log that opens gets through every command that reads one, and none writes the project."""
    home = _home_with(_sealed(data))
    try:
        state = LogReader(home.log_path(_IDS[0])).state()
    except RefoldError:
        return
    changed = (change.path for taken in state.files.checkpoints for change in taken.changes)
    name = next(filter(re.compile(r"\w[\w.]{0,20}").fullmatch, changed), "a.txt")
    Path(name).write_text("one\n")
    before = set(os.listdir())
    with _silenced():
        for command in _REPORTS:
            run(command.replace("S", _IDS[0]).replace("a.txt", name).split())
    assert set(os.listdir()) - before <= {"out.refold"} and Path(name).read_text() == "one\n"


log_reports_seeds = log_events_seeds


def bundle(data):
    """An export is refused and leaves no session, or gives one that verifies."""
    home = Home(Path("home").resolve())
    Path("in.refold").write_bytes(data)
    try:
        session = import_session(Path("in.refold").resolve(), home, Path.cwd()).session
    except RefoldError:
        assert not home.logs()
    else:
        assert verify(home.log_path(session), home.blobs).ok
    assert set(os.listdir()) <= {"home", "in.refold"}


def bundle_seeds():
    yield from (path.read_bytes() for path in _GOLDEN[:2])
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        lead, subagent = _sealed(_with_what_no_golden_session_has())
        archive.writestr("refold-export.json", '{"format":2}')
        archive.writestr("session.jsonl", lead)
        archive.writestr(f"subagents/{_IDS[1]}.jsonl", subagent)
    yield packed.getvalue()


def _check_state(log, home):
    state, events = LogReader(log).state(), list(LogReader(log))
    decide(state), render(state, home.blobs)
    for request in [event for event in events if isinstance(event, ev.ModelRequested)][-2:]:
        with suppress(RefoldError):
            rebuild(events, request, home.blobs)


def _sealed(data):
    """The lines as a log, with their numbers and hashes mended. A blank line begins another."""
    logs = []
    for part in data.replace(b"/project", os.getcwdb()).split(b"\n\n", 1):
        chain, lines = HashChain(), enumerate(filter(None, part.split(b"\n")), 1)
        numbered = (re.sub(rb'"seq":\d+', b'"seq":%d' % n, line, count=1) for n, line in lines)
        logs.append(b"".join(map(chain.seal, numbered)))
    return logs


def _unsealed(log):
    workspace = json.loads(log.partition(b"\n")[0])["workspace"].encode()
    return re.sub(rb',"hash":"\w+"\}\n', b"}\n", log).replace(workspace, b"/project")


def _events_in(export):
    return _unsealed(members(export)["session.jsonl"])


def _home_with(logs):
    home = Home(Path("home").resolve())
    home.sessions.mkdir(parents=True)
    for session, log in zip(_IDS, logs, strict=False):
        home.log_path(session).write_bytes(log)
    for digest, content in _golden_blobs().items():
        if digest.encode() in logs[0] or content.startswith((b"[", b"{")) or len(content) < 200:
            home.blobs.path(digest).parent.mkdir(parents=True, exist_ok=True)
            home.blobs.path(digest).write_bytes(content)
    return home


@cache
def _golden_blobs():
    packed = (member for export in _GOLDEN for member in members(export).items())
    return {name[6:]: content for name, content in packed if name.startswith("blobs/")}


@contextmanager
def _silenced():
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "wb") as nowhere:
        for descriptor in saved:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


@cache
def _with_what_no_golden_session_has():
    """Subagents, hooks, an adoption and more."""
    with TemporaryDirectory() as folder:
        lead, subagent = (new_journal(Path(folder, "sessions", f"{id}.jsonl")) for id in _IDS)
        add_turn(subagent, outputs=["one"])
        task, model = Task(id="a", role="implementer", text="Do."), lead.state.model
        change, sandboxed = FileChange("a.txt", None, None), Confinement("landlock")
        for event in (
            ev.HookStarted(hook="SessionStart", command="ls", source="a", confinement=sandboxed),
            ev.Checkpoint(cause="observed", call_id="hook-2", changes=(change,)),
            ev.HookFinished(outcome="failed", exit_code=1, message="a", output="b"),
            ev.UserCommandStarted(command="ls"),
            ev.UserCommandFinished(exit_code=0, output="a"),
            ev.SessionNamed(name="a"),
            ev.ContextAdded(topic="memory", text="a", memories=("0123abcd",), standing=True),
            ev.UserMessage(text="Go."),
            reply(call("c")),
            ev.ToolStarted(call_id="c", tool="delegate"),
            ev.ConnectionMade(call_id="c", host="a.test", port=443, allowed=False),
            ev.TasksPlanned(call_id="c", tasks=(task,), continued={"a": "a"}),
            ev.TaskStarted(task="a", role="implementer", session=_IDS[1], at=1),
            ev.TaskStepped(task="a", at=3, usage=Usage(1, 0, 0, 1), cost=0.5, calls=("$ ls",)),
            ev.PatchStarted(call_id="c", changes=(change,), task="a"),
            ev.Checkpoint(cause="exact", call_id="c", changes=(change,)),
            ev.TaskFinished(task="a", outcome="applied", report="Done.", session=_IDS[1]),
            ev.ToolFinished(call_id="c", outcome="ok"),
            ev.TurnEnded(reason="done"),
            ev.AdoptionStarted(run=_IDS[1], model=model, at=1, prompt="Go.", changes=(change,)),
            ev.Checkpoint(cause="exact", changes=(change,)),
            ev.Checked(command="ls", exit_code=1, output="a", restored=("a.txt",)),
            ev.GrantRevoked(rule="run(ls)"),
            ev.ToolsChanged(tools=lead.state.tools[:1]),
            ev.InputQueued(text="More.", images=(Image(min(_golden_blobs()), "image/png", "a"),)),
            ev.InputWithdrawn(queued=26),
            ev.Purged(old_head="0" * 64, redactions=1, withheld=("a.txt",)),
        ):
            lead.append(event)
        lead.close(), subagent.close()
        own, other = (_unsealed(journal.path.read_bytes()) for journal in (lead, subagent))
    parent = f'"parent":"{_IDS[0]}","workspace"'.encode()
    return own + b"\n" + other.replace(b'"workspace"', parent, 1)
