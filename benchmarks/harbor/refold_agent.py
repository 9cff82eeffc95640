"""refold as an agent for Harbor. docs/harbor.md has the command.

This module runs in Harbor's environment and imports nothing of refold's. It installs the checkout
that it is in, so a result belongs to exactly that code.
"""

import json
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from harbor.agents.agent_auth_resolution import ModelConnectionSpec
from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent, with_prompt_template
from harbor.agents.options import InstalledAgentOptions
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext
from pydantic import Field

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCES = ("cli", "events", "runtime", "sandbox")
FILES = ("pyproject.toml", "README.md", "LICENSE")

ROOT = "/installed-agent"
BIN, STATE = f"{ROOT}/venv/bin", f"{ROOT}/state"
HOME = {"REFOLD_HOME": f"{STATE}/home"}
INSTALL = f"""
set -e
export PATH="$PATH:{ROOT}/uv" UV_PYTHON_INSTALL_DIR={ROOT}/python
command -v uv || curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL={ROOT}/uv sh
cd {ROOT}
uv venv --quiet --python '>=3.11' venv
uv pip install --quiet --python venv ./source
chmod -R a+rX {ROOT}
"""
FINISH = f"""
pid=$(cat {STATE}/pid)
for _ in $(seq 150); do
    [ -e {STATE}/ended ] || ! kill -INT $pid && break
    sleep 0.2
done
{BIN}/refold export last --atif -o {{logs}}/trajectory.json
{BIN}/refold export last --touched-only -o {{logs}}/session.refold
chmod a+r {{logs}}/trajectory.json {{logs}}/session.refold
"""


class Options(InstalledAgentOptions):
    reasoning_effort: Literal["off", "low", "high", "max"] | None = Field(
        default=None, description="How much the model reasons."
    )
    harness: Literal["minimal", "safe", "bash"] | None = Field(
        default=None, description="The set of tools."
    )
    max_steps: int | None = Field(default=None, gt=0, description="Stop after this many replies.")
    max_cost: float | None = Field(default=None, gt=0, description="Stop at this cost, in USD.")


class Refold(BaseInstalledAgent):
    capabilities = AgentCapabilities(atif=True, base_url=True, reasoning_effort=True)
    MODEL_CONNECTION = ModelConnectionSpec()
    options_model = Options

    @staticmethod
    def name() -> str:
        return "refold"

    def get_version_command(self) -> str:
        return f"{BIN}/refold --version"

    def parse_version(self, stdout: str) -> str:
        return stdout.split()[-1]

    async def install(self, environment: BaseEnvironment) -> None:
        await self.ensure_system_dependencies(environment, ("bash", "curl"))
        with TemporaryDirectory() as folder:
            for name in SOURCES:
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(CHECKOUT / name, Path(folder, name), ignore=ignore)
            for name in FILES:
                shutil.copy(CHECKOUT / name, folder)
            await environment.upload_dir(folder, f"{ROOT}/source")
        await self.exec_as_root(environment, INSTALL)

    async def configure(self, environment: BaseEnvironment) -> None:
        await self.exec_as_root(environment, f"mkdir -p -m 1777 {STATE}")
        await environment.upload_file(
            Path(__file__).with_name("run_task.py"), f"{ROOT}/run_task.py"
        )

    @with_prompt_template
    async def run(
        self, instruction: str, environment: BaseEnvironment, context: AgentContext
    ) -> None:
        connection, logs = self.model_connection, shlex.quote(str(self.environment_logs_dir))
        task = {
            "prompt": instruction,
            "model": self.model_name,
            "base_url": connection.execution_base_url,
            **self.options.model_dump(
                include={"reasoning_effort", "harness", "max_steps", "max_cost"}
            ),
        }
        # A file keeps the instruction out of shell commands and process lists.
        await self._upload_config_text(
            environment, content=json.dumps(task), remote_path=f"{STATE}/task.json", filename="task"
        )
        # The runner prints one line when the turn has ended, and then stays for the task's servers.
        runner = f"setsid {BIN}/python -I {ROOT}/run_task.py {STATE}"
        wait = (
            f"read -r ending < <({runner} < /dev/null 2> {logs}/refold.txt); "
            f"case $ending in done|budget) ;; *) tail -n 20 {logs}/refold.txt; exit 1;; esac"
        )
        env = {**connection.env, **HOME}
        try:
            await self.exec_as_agent(environment, wait, env=env)
        finally:
            # After Harbor's timeout the turn is still running, and must stop before the tests do.
            await environment.exec(FINISH.format(logs=logs), env=env)

    def populate_context_post_run(self, context: AgentContext) -> None:
        if (path := self.logs_dir / "trajectory.json").is_file():
            totals = json.loads(path.read_bytes())["final_metrics"]
            context.n_input_tokens = totals["total_prompt_tokens"]
            context.n_cache_tokens = totals["total_cached_tokens"]
            context.n_output_tokens = totals["total_completion_tokens"]
            context.cost_usd = totals.get("total_cost_usd")
