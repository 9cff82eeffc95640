"""Short lists of events, for table tests of the pure functions."""

from msgspec.structs import replace

from refold.events import FORMAT
from refold.events import types as ev
from refold.events.reducer import reduce
from refold.events.values import Model, Text
from support.logs import call, reply

MODEL = Model(
    provider="test",
    id="model",
    wire="chat",
    base_url="http://127.0.0.1",
    effort="off",
    window=100_000,
    max_output=1000,
)
START = ev.SessionStarted(
    format=FORMAT,
    version="0",
    session="s",
    workspace="/project",
    model=MODEL,
    instructions="",
    tools=(),
)
PROMPT = ev.UserMessage(text="Go.")
ANSWER = reply(Text("Done."))
ENDED = ev.TurnEnded(reason="done")
RESUMED = ev.SessionResumed(format=FORMAT, version="0", workspace="/project")
TURN = [PROMPT, ANSWER, ENDED]


def fold(events):
    """Return the state after `START` and the events, which are numbered from 2."""
    state = None
    for seq, event in enumerate([START, *events], 1):
        state = reduce(state, replace(event, seq=seq))
    return state


def calls(*ids):
    return reply(*map(call, ids))


def started(call_id):
    return ev.ToolStarted(call_id=call_id, tool="exec_command")


def finished(call_id, outcome="ok"):
    return ev.ToolFinished(call_id=call_id, outcome=outcome)


def step(call_id, outcome="ok"):
    return [calls(call_id), started(call_id), finished(call_id, outcome)]


def failure(kind="server", *, retryable=True, **fields):
    return ev.ModelFailed(kind=kind, message="No.", retryable=retryable, **fields)
