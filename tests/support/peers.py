"""Has a real Claude Code, Codex or pi write a session: `python -m support.peers NAME FOLDER`.

It refuses to run unless loopback is the only network. The keys are dummies, and the model is
scripted. Every session has the same plot: parallel commands, an edit, a kill in the middle of a
call, a resume, a compaction, and one more prompt.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from support.scripted_provider import Patch, Reply, ScriptedProvider, ToolCall, Usage
from support.user import shell, wait_until

PORT = 18080  # Always free: the network namespace is ours.
URL = f"http://127.0.0.1:{PORT}"
COMMANDS = ("sleep 0.3; echo one", "echo two; exit 3")
KILLED = "touch began; sleep 20"
PATCH = "*** Begin Patch\n*** Update File: main.py\n@@\n-hello\n+bye\n*** End Patch\n"

CODEX_CONFIG = f"""\
model_provider = "scripted"
sandbox_mode = "workspace-write"
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
[model_providers.scripted]
name = "scripted"
base_url = "{URL}/v1"
wire_api = "responses"
env_key = "OPENAI_API_KEY"
"""


def pi_models(window):
    models = [{"id": "scripted", "contextWindow": window}]
    row = {"baseUrl": f"{URL}/v1", "api": "openai-completions", "apiKey": "dummy", "models": models}
    return json.dumps({"providers": {"scripted": row}})


SETTINGS = {
    ".codex/config.toml": CODEX_CONFIG,
    ".claude/settings.json": json.dumps(
        {"permissions": {"defaultMode": "default", "allow": ["Bash", "Read", "Edit"]}}
    ),
    ".pi/agent/models.json": pi_models(window=900_000),
    ".pi/agent/settings.json": json.dumps({"compaction": {"keepRecentTokens": 30}}),
}
ENVIRONMENT = {
    "OPENAI_API_KEY": "dummy",
    "ANTHROPIC_API_KEY": "dummy",
    "ANTHROPIC_BASE_URL": URL,
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
}
CODEX, PI = ["codex", "exec", "--skip-git-repo-check"], ["pi", "--model", "scripted/scripted"]
PLAIN_CODEX = [*CODEX, "-c", "model=gpt-5.5"]  # The default model calls tools from scripts.
PEERS = {  # How to start, how to resume, and where the session is.
    "claude": (["claude", "-p"], ["claude", "--continue", "-p"], ".claude/projects"),
    "codex": (PLAIN_CODEX, [*PLAIN_CODEX, "resume", "--last"], ".codex/sessions"),
    "codex-scripts": (CODEX, [*CODEX, "resume", "--last"], ".codex/sessions"),
    "pi": ([*PI, "-p"], [*PI, "--continue", "-p"], ".pi/agent/sessions"),
}


def edit(name, path):
    change = {"file_path": path, "old_string": "hello", "new_string": "bye"}
    script = f"text(await tools.apply_patch({json.dumps(PATCH)}))"
    calls = {
        "claude": [ToolCall("Read", {"file_path": path}), ToolCall("Edit", change)],
        "codex": [Patch(PATCH)],
        "codex-scripts": [ToolCall("exec", script, custom=True)],
        "pi": [ToolCall("edit", {"path": path, "edits": [{"oldText": "hello", "newText": "bye"}]})],
    }
    return [Reply(calls=[call]) for call in calls[name]]


def record(name, folder):
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"], "a network is in reach"
    start, resume, sessions = PEERS[name]
    home, project = folder / "home", folder / "project"
    files = {home / path: text for path, text in SETTINGS.items()}
    for path, text in {**files, project / "main.py": "hello\n"}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    env = {**ENVIRONMENT, "HOME": str(home), "PATH": os.environ["PATH"]}
    env["SHELL"] = shutil.which("bash")

    def run(argv, script, kill_when=None):
        options = {"cwd": project, "env": env, "stdin": subprocess.DEVNULL}
        with (
            ScriptedProvider(script, port=PORT, aside=Reply(text="SUMMARY")),
            subprocess.Popen(argv, start_new_session=True, **options) as process,
        ):
            if kill_when:
                wait_until(kill_when)
                time.sleep(1.5)  # They write their files lazily.
                os.killpg(process.pid, signal.SIGKILL)
            assert process.wait() == 0 or kill_when

    looking = Reply("Looking.", "THOUGHT", shell(*COMMANDS).calls, Usage(1000, 20, 400))
    run([*start, "FIRST"], [looking, *edit(name, str(project / "main.py")), Reply("Edited.")])
    run([*resume, "SECOND"], [shell(KILLED)], kill_when=(project / "began").exists)
    full = Usage() if name == "claude" else Usage(899_000)
    run([*resume, "THIRD"], [Reply("Resumed.", usage=full)])
    if name == "claude":
        run([*resume, "/compact"], [Reply("SUMMARY")])
    summary = [Reply("SUMMARY")] if name == "codex-scripts" else []  # That request offers tools.
    run([*resume, "FOURTH"], [*summary, Reply("Compacted.")])
    (session,) = (home / sessions).rglob("*.jsonl")
    shutil.copy(session, folder / "session.jsonl")


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
