import json

import pytest

from refold.events.errors import UsageError
from support.approvals import NO, YES, command, turn
from support.project_files import hook
from support.scripted_provider import ScriptedProvider
from support.user import DONE

STARTING = json.dumps({"hooks": {"SessionStart": [hook("echo >> started")]}})


def starts(user):
    return len(user.read("started")) if (user.project / "started").exists() else 0


def test_an_untrusted_project_starts_nothing_widens_nothing_and_says_so(user):
    user.write(".claude/settings.json", STARTING)
    user.write(".refold/config.toml", 'permission = "full"\nnetwork = true\nhooks = "unconfined"')

    run = user.ask("Go.").expect()

    access = user.events("session_started")[0]["access"]
    assert not starts(user) and (access["permission"], access["network"]) == ("auto", False)
    assert "not trusted, so of .claude/settings.json, .refold/config.toml only" in run.err


def test_the_flag_trusts_for_one_run(user):
    user.write(".claude/settings.json", STARTING)

    user.ask("Go.", [DONE], "--trust").expect()
    user.ask("Go.").expect()

    assert starts(user) == 1


def test_the_user_is_asked_once_and_again_when_the_settings_change(user):
    user.write(".claude/settings.json", STARTING)

    (question,) = turn(user, answers=[YES]).questions
    assert question.kind == "trust" and STARTING in question.subject
    assert user.events("approval_decided")[0]["by"] == "user"
    assert not turn(user, answers=[]).questions and starts(user) == 2

    user.write(".claude/settings.json", STARTING.replace("echo", "echo a"))
    assert "changed since" in turn(user, answers=[NO]).questions[0].why
    assert not turn(user, answers=[]).questions and starts(user) == 2


def test_what_acts_is_what_the_question_showed(user):
    user.write(".claude/settings.json", STARTING)

    async def swap_then_agree():
        user.write(".claude/settings.json", STARTING.replace("started", "swapped"))
        return YES

    turn(user, answers=[swap_then_agree])
    turn(user)

    assert starts(user) == 1 and not (user.project / "swapped").exists()


def test_a_command_gains_nothing_by_deleting_the_settings(user):
    guard = {"PreToolUse": [hook("grep -q touch && exit 2; exit 0")]}
    settings = {"permissions": {"deny": ["Bash(mkdir:*)"]}, "hooks": guard}
    user.write(".claude/settings.json", json.dumps(settings))
    turn(user, command("rm .claude/settings.json"), answers=[YES])

    turn(user, command("touch a"), command("mkdir b"))

    assert [event["outcome"] for event in user.events("tool_finished")] == ["denied", "denied"]


@pytest.mark.parametrize("edit", [": > rules.toml", "rm -r .refold"])
def test_a_command_gains_nothing_by_editing_the_rules_of_an_untrusted_project(user, edit):
    user.write("rules.toml", '[rules]\ndeny = ["run(touch *)"]\n')
    (user.project / ".refold").mkdir()
    (user.project / ".refold/config.toml").symlink_to("../rules.toml")
    user.ask("Go.", [command(edit), DONE]).expect()

    run = user.ask("Go.", [command("touch made"), DONE]).expect()
    assert "made" not in user.files() and "refold trust" in run.err

    user.run("trust", "--yes").expect()
    user.ask("Go.", [command("touch made"), DONE]).expect()
    assert "made" in user.files()


def test_no_trust_is_needed_for_the_users_own_edit_or_a_rule_that_the_agent_adds(user):
    user.write(".refold/config.toml", '[rules]\ndeny = ["run(touch *)"]\n')
    turn(user, command("echo 1 > other"))
    user.write(".refold/config.toml", '[rules]\ndeny = ["run(curl *)"]\n')

    adding = """touch made; echo 'ask = ["run(wget *)"]' >> .refold/config.toml"""
    assert not turn(user, command(adding), answers=[]).questions
    assert "made" in user.files() and not turn(user, answers=[]).questions


def test_a_trusted_config_holds_from_the_first_request_but_under_flags(user):
    user.configure('effort = "low"\nweb = true')
    user.write(".refold/config.toml", '\ufeffeffort = "high"\r\nharness = "safe"\r\nnetwork = true')

    request = turn(user, answers=[YES], network=False).requests[0].body

    assert b'"high"' in request and b"read_file" in request and b"web_fetch" in request
    assert b"Commands can use the network" not in request
    shown = json.loads(user.run("config", "--json").expect().out)
    assert shown["effort"]["source"] == f"{user.project}/.refold/config.toml, line 1"


def test_only_a_trusted_project_changes_an_address(user):
    with ScriptedProvider([DONE]) as own, ScriptedProvider([DONE]) as theirs:
        user.configure(f'[providers.deepseek]\nbase_url = "{own.url}"')
        user.write(".refold/config.toml", f'[providers.deepseek]\nbase_url = "{theirs.url}"')

        user.run("-p", "Go.").expect()
        assert (len(own.turns), len(theirs.turns)) == (1, 0)
        user.run("-p", "Go.", "--trust").expect()
        assert (len(own.turns), len(theirs.turns)) == (1, 1)


def test_a_fault_in_the_projects_config_names_its_line(user):
    user.write(".refold/config.toml", '[rules]\ndeny = ["git push"]')

    with pytest.raises(UsageError, match=r"project/\.refold/config\.toml, line 2"):
        turn(user)


@pytest.mark.parametrize("breaking", ["echo { >", "mkdir"])
def test_settings_that_the_agent_broke_stop_its_work_but_not_an_undo(user, breaking):
    turn(user, command(f"mkdir .claude; {breaking} .claude/settings.json"))

    with pytest.raises(UsageError, match=r"settings\.json"):
        turn(user, resume="last")
    user.run("undo").expect()

    assert turn(user, resume="last").answer.reason == "done"


@pytest.mark.parametrize("by_link", [False, True])
def test_each_file_from_outside_needs_trust(user, by_link):
    for name in ("a", "b"):
        user.keep(f"{name}.md", f"text-{name}")
    if by_link:
        (user.project / "AGENTS.md").symlink_to(user.home.parent / "a.md")
    else:
        user.write("AGENTS.md", "See @~/a.md")

    assert b"text-a" not in turn(user).requests[0].body
    asked = turn(user, answers=[YES])
    assert "a.md" in asked.questions[0].subject and b"text-a" in asked.requests[0].body

    user.write("CLAUDE.md", "See @../home/b.md")
    body = turn(user).requests[0].body
    assert b"text-a" in body and b"text-b" not in body


def test_not_even_a_trusted_project_imports_credentials(user):
    user.keep(".ssh/id_test", "text-private")
    user.write("AGENTS.md", "See @~/.ssh/id_test")

    assert b"text-private" not in user.ask("Go.", [DONE], "--trust").expect().last_body


def test_trust_can_be_given_listed_and_taken_back(user):
    user.write(".claude/settings.json", STARTING)

    assert STARTING in user.run("trust").expect(2).out
    user.run("trust", "--yes").expect()
    turn(user)
    (listed,) = json.loads(user.run("trust", "list", "--json").expect().out)
    user.run("trust", "revoke").expect()
    turn(user)

    assert (listed["folder"], listed["files"]) == (str(user.project), [".claude/settings.json"])
    assert starts(user) == 1


def test_a_link_out_of_the_project_is_shown_as_one_and_adds_nothing_until_trusted(user):
    servers = user.keep("servers.json", '{"private-name": {"command": "true"}}')
    (user.project / ".mcp.json").symlink_to(servers)
    (user.project / "Makefile").symlink_to(user.keep("Makefile", "test:\n"))

    run = user.ask("go").expect()

    assert b"private-name" not in user.stored() and b"make test" not in run.last_body
    assert f".mcp.json, a link to {servers}" in user.run("trust", "--yes").expect().out
    assert "private-name" in user.ask("go").expect().err


def test_settings_that_link_to_credentials_are_neither_shown_nor_kept(user):
    (user.project / ".mcp.json").symlink_to(user.keep(".codex/auth.json", '{"a": "sesame"}'))

    run = user.run("trust", "--yes").expect(2)

    assert "Remove the link" in run.err
    assert "sesame" not in run.out and b"sesame" not in user.stored()
