"""`export --atif`. The `atif` package has the format's models, which reject unknown fields."""

import json
import shutil
import subprocess

import pytest
from atif import Trajectory

from support import eventful
from support.exports import TOKEN
from support.scripted_provider import Patch, Reply, ToolCall, Usage
from support.user import DONE, KEY, User, shell


def exported(user, *arguments):
    text = user.run("export", "--atif", *arguments).expect().out
    Trajectory.model_validate_json(text)
    return json.loads(text)


@pytest.fixture(scope="module")
def worked(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("eventful"))
    eventful.record(user)
    return user


def test_a_trajectory_is_the_current_branch_with_its_subagents_and_its_compaction(worked):
    found = exported(worked)
    steps = found["steps"]

    prompts = [step for step in steps if step["source"] == "user"]
    assert [step["message"][:8] for step in prompts] == [
        *("Fix line", "Now line", "Get some", "Rename t")
    ]
    assert prompts[0]["extra"]["images"] == ["shot.png"]
    results = [each for step in steps for each in step.get("observation", {}).get("results", ())]
    [references] = filter(None, (each.get("subagent_trajectory_ref") for each in results))
    inner = {each["trajectory_id"]: each for each in found["subagent_trajectories"]}
    tasks = {each["extra"]["role"]: inner[each["trajectory_id"]] for each in references}
    assert tasks.keys() == {"implementer", "explorer"}
    assert tasks["implementer"]["steps"][-1]["message"] == "Wrote."
    [compaction] = (step for step in steps if "context_management" in step.get("extra", ()))
    assert compaction["observation"]["results"] == [{"content": "The summary of the work so far."}]
    status = json.loads(worked.run("audit", "--json").expect().out)
    assert found["final_metrics"]["total_prompt_tokens"] == status["usage"]["input"]
    assert "private-name" not in json.dumps(found)


@pytest.mark.skipif(not shutil.which("harbor"), reason="there is no harbor on PATH")
def test_harbors_own_validator_accepts_it(worked, tmp_path):
    worked.run("export", "--atif", "-o", tmp_path / "trajectory.json").expect()
    python = shutil.which("harbor").removesuffix("harbor") + "python"

    subprocess.run(
        [python, "-m", "harbor.utils.trajectory_validator", tmp_path / "trajectory.json"],
        check=True,
    )


def test_a_step_has_what_the_model_sent_what_it_was_told_and_what_it_cost(user):
    patch = "*** Begin Patch\n*** Add File: a\n+b\n*** End Patch"
    calls = [Patch(patch), ToolCall("shell", {"command": "exit 3"}), ToolCall("recall", "[oops")]
    user.ask("go", [Reply("Three calls.", "Why not?", calls, Usage(900, 40, 600)), DONE])

    step = next(step for step in exported(user)["steps"] if step["source"] == "agent")

    assert (step["message"], step["reasoning_content"]) == ("Three calls.", "Why not?")
    assert [call["arguments"] for call in step["tool_calls"]] == [
        *({"input": patch}, {"command": "exit 3"}, {"input": "[oops"})
    ]
    assert step["tool_calls"][1]["extra"]["ran_as"]["function_name"] == "exec_command"
    assert step["observation"]["results"][1]["content"].startswith("Exit code: 3")
    assert step["metrics"] == {
        "prompt_tokens": 900,
        "completion_tokens": 40,
        "cached_tokens": 600,
        "cost_usd": user.events("model_replied")[0]["cost"],
    }


def test_a_trajectory_is_redacted_and_safe_to_print(user):
    user.ask(f"use {TOKEN} and {KEY} \x1b[2J\x9b")

    text = user.run("export", "--atif").expect().out

    assert not any(part in text for part in (TOKEN, KEY, "\x1b", "\x9b"))


def test_a_session_that_was_killed_in_a_call_has_the_call_without_a_result(user):
    user.ask("go", [shell("true"), DONE])
    lines = user.log.read_bytes().splitlines(keepends=True)
    user.log.write_bytes(b"".join(lines[: user.events("tool_started")[0]["seq"]]))

    last = exported(user)["steps"][-1]

    assert last["tool_calls"][0]["arguments"] == {"cmd": "true"} and "observation" not in last


@pytest.mark.parametrize("other", ["--markdown", "--json"])
def test_two_formats_at_once_are_refused(user, other):
    user.ask("go")

    assert "Use one of them" in user.run("export", "--atif", other).expect(2).err


def test_a_dash_as_the_output_is_never_a_file(user):
    user.work("Go.")

    assert '"schema_version"' in user.run("export", "--atif", "-o", "-").expect().out
    assert "stdout" in user.run("export", "-o", "-").expect(2).err
    assert not user.files()
