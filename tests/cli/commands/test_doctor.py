import json
import shlex
import subprocess

import pytest

from support.scripted_provider import HttpError, Reply, ScriptedProvider, ToolCall
from support.user import KEY

PING = Reply(calls=[ToolCall("ping", {"word": "hello"})])


def examined(user, code):
    return json.loads(user.run("doctor", "--json").expect(code).out)


def tried(user, step, *flags):
    with ScriptedProvider([step]) as provider:
        run = user.run("doctor", *flags, "--base-url", provider.url)
    run.requests = provider.requests
    return run


def test_a_valid_installation_is_described_without_its_keys(user):
    user.work("Go.")
    user.write(".env", "OPENAI_API_KEY=another-secret-key\n")
    report, out = examined(user, 0), user.run("doctor").expect().out
    [used] = [each for each in report["sandboxes"] if each["in_use"]]

    assert report["keys"] == {"deepseek": "DEEPSEEK_API_KEY", "openai": "OPENAI_API_KEY in .env"}
    assert report["store"]["log_bytes"] == user.log.stat().st_size
    assert f"{used['backend']} is in use" in out and used["guarantees"][0] in out
    assert KEY not in out and "another-secret-key" not in out


def test_one_run_names_every_problem_with_its_fix(user):
    del user.env["DEEPSEEK_API_KEY"]
    user.home.mkdir()
    user.home.chmod(0o755)
    (user.home / "config.toml").write_text('\n[rules]\ndeny = ["git push"]\n')
    problems = {problem["area"]: problem for problem in examined(user, 1)["problems"]}

    assert "config.toml, line 3" in problems["settings"]["cause"]
    assert "refold login deepseek" in problems["keys"]["fix"]
    subprocess.run(shlex.split(problems["store"]["fix"].split("`")[1]), check=True)
    assert "store" not in [problem["area"] for problem in examined(user, 1)["problems"]]


def test_a_sandbox_that_cannot_work_comes_with_its_fix(user):
    user.env |= {"REFOLD_SANDBOX_BACKEND": "bubblewrap", "PATH": str(user.root)}
    [problem] = examined(user, 1)["problems"]

    assert "commands are refused" in problem["cause"] and "Install bubblewrap" in problem["fix"]


def test_a_home_that_is_no_folder_is_a_problem(user):
    user.home.touch()
    assert "Set REFOLD_HOME" in user.run("doctor").expect(1).out


@pytest.mark.parametrize("transport", ["responses", "chat", "messages"])
def test_a_provider_is_tried_with_one_small_request_that_leaves_no_session(user, transport):
    run = tried(user, PING, "--provider", "deepseek", "--transport", transport).expect()
    [request] = run.requests

    assert "It works" in run.out and not user.logs()
    assert (request.protocol, list(request.tools)) == (transport, ["ping"])
    assert len(request.body) < 1000 and str(user.project).encode() not in request.body


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (Reply(text="Hello."), "without calling the tool"),
        (HttpError(401, f"{KEY} is wrong"), "Check the key: DEEPSEEK_API_KEY"),
        (HttpError(402), "Add credit"),
        (HttpError(500), "status 500"),
    ],
)
def test_a_provider_that_fails_is_asked_once_and_explained(user, step, said):
    run = tried(user, step, "--provider", "deepseek").expect(1)
    assert said in run.out and KEY not in run.out and len(run.requests) == 1


def test_a_provider_without_a_key_is_not_asked(user):
    run = tried(user, PING, "--provider", "openai").expect(2)
    assert "OPENAI_API_KEY" in run.err and not run.requests


def test_settings_that_only_another_agent_supports_are_no_problem(user):
    user.keep(".claude/settings.json", '{"permissions": {"defaultMode": "plan"}}')

    assert "skipped" in user.ask("Go.").expect().err
    assert examined(user, 0)["problems"] == []
