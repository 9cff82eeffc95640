"""The editor protocol's requests. Any message is a sign of life."""

import json
import subprocess

from timing.cases import source_path, step
from timing.meter import Meter

STEPS = 20


def requests(case, model):
    place = {"cwd": str(case.project), "mcpServers": []}
    own = {"sessionId": case.long.stem}
    start, resume = ("initialize", {"protocolVersion": 1}), ("session/resume", own | place)
    opening = {
        "session/new": place,
        "session/list": {},
        "session/load": own | place,
        "session/resume": own | place,
        "_refold/search": {"text": "number 3"},
    }
    on_a_session = {
        "session/prompt": {"prompt": [{"type": "text", "text": "Go."}]},
        "session/set_mode": {"modeId": "ask"},
        "session/set_config_option": {"configId": "effort", "value": "low"},
        "session/close": {},
        "_refold/rollback": {"to": "undo"},
        "_refold/fork": {},
        "_refold/revert": {"turn": 1, "force": True},
        "_refold/hunks": {},
        "_refold/show": {"path": source_path(0), "at": "turn:2"},
    }
    in_worktree = "session/new", place | {"_meta": {"refold": {"worktree": True}}}
    talks = [
        [start],
        *([start, request] for request in opening.items()),
        *([start, resume, (method, own | params)] for method, params in on_a_session.items()),
        [start, resume, in_worktree, ("_refold/merge", own)],
    ]
    for conversation in talks:
        yield (
            conversation[-1][0],
            lambda conversation=conversation: _last_of(conversation, case, model),
        )


def _last_of(conversation, case, model):
    with case.start("acp", "--base-url", model.url, stdin=subprocess.PIPE) as server:
        for method, params in conversation:
            if method == "session/prompt":
                model.steps += map(step, range(1, 10 * STEPS, 10))
            meter = Meter(server.pid, from_birth=method == "initialize")
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            server.stdin.write(json.dumps(request).encode() + b"\n")
            server.stdin.flush()
            while "id" not in (answer := json.loads(server.stdout.readline())):
                meter.hear()
            meter.hear()
            assert "result" in answer, answer
        cost = meter.cost()
        server.communicate()
    return cost
