"""What a step costs through `refold acp`, against a headless run. The model answers at once."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.scripted_provider import ScriptedProvider
from support.user import DONE, User, shell

STEPS = 200
SCRIPT = [*(shell(f"echo {n} > file") for n in range(STEPS)), DONE]


def timed(label, server, method, **params):
    began = time.perf_counter()
    server.stdin.write(json.dumps({"id": 1, "method": method, "params": params}).encode() + b"\n")
    server.stdin.flush()
    while "id" not in (answer := json.loads(server.stdout.readline())):
        pass
    print(f"{label}: {(time.perf_counter() - began) * 1000:.0f} ms")
    return answer["result"]


def report(label, provider):
    gaps = [after.arrived - before.finished for before, after in pairwise(provider.turns)]
    best, median = min(gaps) * 1000, statistics.median(gaps) * 1000
    print(f"{label}: {best:.1f} ms a step at best, {median:.1f} ms median")


with tempfile.TemporaryDirectory() as folder:
    user = User(Path(folder))
    with ScriptedProvider(SCRIPT) as provider:
        user.run("--base-url", provider.url, "-p", "Go.").expect()
    report("headless", provider)
    place, earlier = {"cwd": str(user.project), "mcpServers": []}, user.log.stem
    with (
        ScriptedProvider(SCRIPT) as provider,
        user.start("acp", "--base-url", provider.url, stdin=subprocess.PIPE) as server,
    ):
        timed("start", server, "initialize", protocolVersion=1)
        session = timed("new session", server, "session/new", **place)["sessionId"]
        prompt = [{"type": "text", "text": "Go."}]
        timed(f"{STEPS} steps", server, "session/prompt", sessionId=session, prompt=prompt)
        timed(f"load {STEPS} steps", server, "session/load", sessionId=earlier, **place)
        server.stdin.close()
        server.wait()
    report("acp", provider)
