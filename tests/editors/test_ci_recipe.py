"""The workflow in docs/guides/ci.md."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from support.scripted_provider import Reply, ScriptedProvider, Shell, Usage
from support.user import DONE, KEY

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "ci.md").read_text()
WORKFLOW = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
STEPS = {step.get("name"): step for step in yaml.safe_load(WORKFLOW)["jobs"]["refold"]["steps"]}
TASK = '--permission=full "$(touch injected)"'


def run_step(user, name):
    """As the runner does for `shell: bash`."""
    values = {"${{ secrets.DEEPSEEK_API_KEY }}": KEY, "${{ inputs.task }}": TASK}
    env = {name: value for name, value in user.env.items() if value != KEY}
    env |= {name: values[expression] for name, expression in STEPS[name]["env"].items()}
    return subprocess.run(
        ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS[name]["run"]],
        cwd=user.project,
        env=env | {"RUNNER_TEMP": str(user.root)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("tokens", "code", "answer"), [(10, 0, "Done.\n"), (10**7, 3, "")])
def test_the_record_is_kept_within_the_budget_and_past_it(user, installed, tokens, code, answer):
    first = Reply(text="::error::x", calls=[Shell("echo hi > new")], usage=Usage(output=tokens))
    with ScriptedProvider([first, DONE]) as provider:
        installed(provider)
        work = run_step(user, "Work")
    record = run_step(user, "Record")

    assert (work.returncode, record.returncode) == (code, 0), work.stdout + record.stderr
    assert re.fullmatch(
        r"::stop-commands::(\w{32})\n.*::error::x.*::\1::\n", work.stdout, re.DOTALL
    )
    assert user.events("user_message")[0]["text"] == TASK
    assert list(user.files()) == ["new"]
    kept = user.root / "record"
    assert (kept / "answer.md").read_text() == answer
    assert "+hi" in (kept / "changes.patch").read_text()
    assert "<html" in (kept / "session.html").read_text()
    user.run("import", kept / "session.refold").expect()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflow_passes_actionlint():
    linted = subprocess.run(["actionlint", "-"], input=WORKFLOW, capture_output=True, text=True)

    assert (linted.returncode, linted.stdout) == (0, "")
