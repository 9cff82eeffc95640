"""The agents in the race, and how each is installed and driven."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from racing.processes import isolated
from support.peers import CODEX_CONFIG, URL, pi_models
from support.scripted_provider import Shell

PEERS = Path(os.environ.get("PEERS_DIR") or Path(tempfile.gettempdir(), "peers")).resolve()


@dataclass(frozen=True)
class Agent:
    """How to drive one agent. The prompt is appended to ``start`` and to ``resume``."""

    program: Sequence[str]
    start: Sequence[str]
    resume: Sequence[str] | None  # Continues the latest session; None if it cannot.
    sessions: str  # Glob under HOME for the files that hold the session.
    sandbox: str  # What confines shell commands in this configuration.
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # Written under HOME.
    npm: str | None = None
    pip: Sequence[str] = ()
    finish: Shell | None = None  # For agents that cannot end a turn with text alone.

    def at(self, url: str, authority: Path) -> "Agent":
        """Return this agent set up for another address, whose certificate `authority` signed."""
        trusted = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")
        return replace(
            self,
            program=[word.replace(URL, url) for word in self.program],
            start=[word.replace(URL, url) for word in self.start],
            resume=None,
            env={name: value.replace(URL, url) for name, value in self.env.items()}
            | dict.fromkeys(trusted, str(authority)),
            files={name: text.replace(URL, url) for name, text in self.files.items()},
        )


def npm_bin(name: str) -> list[str]:
    return [str(PEERS / name / "node_modules" / ".bin" / name)]


CLAUDE_SETTINGS = {
    "permissions": {"defaultMode": "default", "allow": ["Bash"]},
    "sandbox": {"enabled": True, "failIfUnavailable": True},
}

OPENCODE_CONFIG = {
    "model": "scripted/scripted",
    "autoupdate": False,
    "share": "disabled",
    "provider": {
        "scripted": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{URL}/v1", "apiKey": "dummy"},
            "models": {"scripted": {"limit": {"context": 10_000_000, "output": 32_000}}},
        }
    },
}

# The OpenHands SDK is a library: this is the smallest persistent agent built on it.
OPENHANDS_DRIVER = f"""\
import os, sys, uuid
from openhands.sdk import LLM, Agent, Conversation, Tool, __version__
if sys.argv[1] == "--version":
    sys.exit(print(__version__))
from openhands.tools.file_editor import FileEditorTool
from openhands.tools.terminal import TerminalTool
llm = LLM(model="openai/scripted", base_url="{URL}/v1", api_key="dummy", stream=True)
tools = [Tool(name=TerminalTool.name), Tool(name=FileEditorTool.name)]
conversation = Conversation(
    Agent(llm=llm, tools=tools), workspace=os.getcwd(), max_iteration_per_run=5000,
    persistence_dir=os.path.expanduser("~/sessions"), conversation_id=uuid.UUID(int=1),
    token_callbacks=[lambda chunk: None], visualizer=None,
)
conversation.send_message(sys.argv[1])
conversation.run()
conversation.close()
"""

AGENTS: dict[str, Agent] = {
    "refold": Agent(
        program=[os.environ.get("REFOLD_BIN") or shutil.which("refold") or "refold"],
        start=["--base-url", URL, "-p"],
        resume=["--base-url", URL, "--continue", "-p"],
        env={"DEEPSEEK_API_KEY": "dummy"},
        sessions=".refold/sessions/*.jsonl",
        sandbox="workspace-write",
    ),
    "codex": Agent(
        npm="@openai/codex",
        program=npm_bin("codex"),
        start=["exec"],
        resume=["exec", "resume", "--last"],
        files={".codex/config.toml": CODEX_CONFIG},
        sessions=".codex/sessions/**/*.jsonl",
        sandbox="workspace-write",
    ),
    "pi": Agent(
        npm="@earendil-works/pi-coding-agent",
        program=npm_bin("pi"),
        start=["--model", "scripted/scripted", "-p"],
        resume=["--model", "scripted/scripted", "--continue", "-p"],
        env={"PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        files={".pi/agent/models.json": pi_models(window=10_000_000)},
        sessions=".pi/agent/sessions/**/*.jsonl",
        sandbox="none",
    ),
    "claude": Agent(
        npm="@anthropic-ai/claude-code",
        program=npm_bin("claude"),
        start=["-p"],
        resume=["--continue", "-p"],
        env={
            "ANTHROPIC_BASE_URL": URL,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_AUTO_COMPACT": "1",
        },
        files={".claude/settings.json": json.dumps(CLAUDE_SETTINGS)},
        sessions=".claude/projects/**/*.jsonl",
        sandbox="bubblewrap (opt-in)",
    ),
    "opencode": Agent(
        npm="opencode-ai",
        program=npm_bin("opencode"),
        start=["run"],
        resume=["run", "--continue"],
        env={
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        },
        files={".config/opencode/opencode.json": json.dumps(OPENCODE_CONFIG)},
        sessions=".local/share/opencode/opencode.db*",
        sandbox="none",
    ),
    "mini": Agent(
        pip=["mini-swe-agent"],
        program=[str(PEERS / "mini" / "bin" / "mini")],
        start=["-m", "openai/scripted", "-y", "-l", "0", "--exit-immediately", "-t"],
        resume=None,
        env={
            "OPENAI_API_BASE": f"{URL}/v1",
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        sessions=".config/mini-swe-agent/*.traj.json",
        sandbox="none",
        finish=Shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    ),
    "openhands": Agent(
        pip=["openhands-sdk", "openhands-tools"],
        program=[str(PEERS / "openhands" / "bin" / "python"), "-c", OPENHANDS_DRIVER],
        start=[],
        resume=[],
        env={"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENHANDS_SUPPRESS_BANNER": "1"},
        sessions="sessions/**/*.json",
        sandbox="none",
    ),
}


def base_env(home: Path) -> dict[str, str]:
    return {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(PEERS / "node" / "bin"), os.defpath]),
        "SHELL": shutil.which("bash") or "sh",
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "DO_NOT_TRACK": "1",
        "OPENAI_API_KEY": "dummy",
        "ANTHROPIC_API_KEY": "dummy",
    }


def install(names: Sequence[str]) -> None:
    """Needs micromamba, and uv for those in Python. npm install scripts run without a network."""
    node = PEERS / "node"
    if any(AGENTS[name].npm for name in names) and not node.exists():
        conda = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", str(node)]
        subprocess.run([*conda, "nodejs>=22", "socat"], check=True)
    env = {**os.environ, "PATH": os.pathsep.join([str(node / "bin"), os.environ["PATH"]])}
    for name in names:
        agent, folder = AGENTS[name], str(PEERS / name)
        if os.path.exists(agent.program[0]):
            continue  # Delete its folder to race a newer version.
        if agent.npm:
            flags = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *flags, f"{agent.npm}@latest"], env=env, check=True)
            with tempfile.TemporaryDirectory() as home:
                rebuild = isolated(["npm", "rebuild", "--offline", "--prefix", folder])
                clean = {**base_env(Path(home)), **agent.env}
                subprocess.run(rebuild, env=clean, cwd=home, check=True)
        elif agent.pip:
            python = PEERS / "py312"  # The OpenHands SDK needs 3.12.
            if not python.exists():
                conda = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", str(python)]
                subprocess.run([*conda, "python=3.12"], check=True)
            base = str(python / "bin" / "python") if name == "openhands" else sys.executable
            subprocess.run(["uv", "venv", "-q", "--allow-existing", "-p", base, folder], check=True)
            pip = ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", folder]
            subprocess.run([*pip, *agent.pip], check=True)
