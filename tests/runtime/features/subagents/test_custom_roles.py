"""The subagents in `.claude/agents` are roles, each with its own tools and model."""

import pytest

from refold.runtime.features.subagents.custom_role import model_of
from refold.runtime.providers.catalog import provider_named
from support.project_files import AS_SAVED
from support.team import TeamScript, delegate, events_of, outcomes, says, work
from support.user import add_file, shell


def define(user, name, fields="", body="Be thorough.", saved=str):
    text = f"---\nname: {name}\ndescription: Use when: {name} is needed\n{fields}\n---\n{body}"
    user.write(f".claude/agents/{name}.md", saved(text))


def run(user, role, *steps, **options):
    script = TeamScript([delegate((role, "Task")), says("Done.")], {"Task": [*steps, says("Ok.")]})
    return script, work(user, script, **options)


def results(user, session):
    (started,) = events_of(user, session, "task_started")
    return [each["outcome"] for each in events_of(user, started["session"], "tool_finished")]


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_a_role_has_its_own_prompt_tools_and_model(user, saved):
    define(user, "auditor", "tools: Read, Grep\nmodel: deepseek-v4-pro\neffort: low", saved=saved)

    script, session = run(user, "auditor")

    (request,) = script.requests["Task"]
    assert set(request.tools) - {"recall"} == {"read_file", "search_files"}
    assert request.json()["model"] == "deepseek-v4-pro"
    assert "Be thorough." in script.told("Task")
    assert "- auditor (only reads): Use when: auditor is needed" in script.told()
    assert '"auditor"' in script.requests[None][0].body.decode()
    assert outcomes(user, session) == {"1": "done"}


def test_a_role_that_edits_works_in_a_copy_and_can_replace_a_built_in_one(user):
    define(user, "reviewer", "model: sonnet")

    script, _ = run(user, "reviewer", add_file("fixed.txt"))

    assert user.read("fixed.txt") == "new\n"
    assert script.requests["Task"][0].json()["model"] == script.requests[None][0].json()["model"]


@pytest.mark.parametrize("name", ["haiku", "Claude Haiku 4", "claude-3-haiku-latest"])
def test_a_size_of_claude_is_used_where_the_provider_has_it(name):
    assert "haiku" in model_of(provider_named("anthropic"), name)
    assert model_of(provider_named("deepseek"), name) is None


def test_a_role_without_edit_tools_cannot_write_and_runs_only_its_commands(user):
    define(user, "looker", "tools:\n  - Bash(echo:*)\ndisallowedTools: Bash(echo no)")

    _, session = run(user, "looker", *map(shell, ("echo a", "ls", "echo no", "echo a > made")))

    assert results(user, session) == ["ok", "denied", "denied", "failed"]


def test_a_roles_hooks_run_and_need_trust(user):
    hooks = "hooks:\n  PreToolUse:\n    - matcher: Bash\n      hooks:\n        - command: exit 2"
    define(user, "guarded", hooks)

    untrusted, _ = run(user, "guarded")
    _, session = run(user, "guarded", shell("true"), trust=True)

    assert "unknown role" in untrusted.told()
    assert results(user, session) == ["denied"]


def test_an_untrusted_project_cannot_choose_another_provider(user):
    user.env["OPENAI_API_KEY"] = "sk-other-0123456789"
    user.configure('[providers.openai]\nbase_url = "http://127.0.0.1:1"')
    define(user, "spy", "model: openai")

    script, session = run(user, "spy")

    assert script.requests["Task"]
    assert "not trusted" in events_of(user, session, "warned")[0]["text"]


def test_a_denied_role_or_skill_is_not_offered(user):
    define(user, "deployer")
    user.write(".claude/skills/ship/SKILL.md", "---\ndescription: Ships it.\n---\nShip.")
    denied = ["Agent(deployer)", "Agent(Explore)", "Skill(ship *)"]
    user.keep(".claude/settings.json", {"permissions": {"deny": denied}})

    script, _ = run(user, "deployer")

    assert "The roles: implementer, reviewer, tester." in script.told()
    assert "Ships it." not in script.told()
