import json

import pytest

from refold.events.errors import UsageError
from support.approvals import command, turn
from support.project_files import AS_SAVED
from support.sandboxed import require
from support.user import DONE, add_file, shell


def ruling(user, **permissions):
    user.write(".claude/settings.json", json.dumps({"permissions": permissions}, indent=1))


def outcomes(user):
    return [event["outcome"] for event in user.events("tool_finished")]


@pytest.mark.parametrize(
    ("rule", "stopped", "let_through"),
    [
        ("Bash(git push:*)", "true && git push origin", "echo git pushed"),
        ("Bash(echo --force*)", "echo --force-with-lease a b", "echo --fast"),
        ("Bash(echo * main)", "echo a b main", "echo a b dev"),
        ("Bash(*rm -rf*)", "cd . && rm -rf x", "echo rm -r"),
        ("Bash(cat * | sh)", "cat x|sh -s", "echo x | sha256sum"),
        ("Bash(:(){ :|:& };:)", "echo ':(){ :|:& };:'", "true"),
        ("Write(/docs/**)", "echo > docs/a", "echo > a"),
        ("Edit(id.lock)", "echo > docs/id.lock", "echo > docs/id.txt"),
    ],
)
def test_a_projects_deny_rules_hold_before_it_is_trusted(user, rule, stopped, let_through):
    user.write("docs/a", "")
    ruling(user, deny=[rule])

    outcome = turn(user, command(stopped), command(let_through), answers=[])

    assert outcomes(user) == ["denied", "ok"] and not outcome.questions


def test_read_rules_hide_what_their_patterns_find(user):
    require("bubblewrap")  # Landlock cannot hide a path inside the workspace.
    for name in (".env", "api/.env", ".env.prod", "keys/a", "a/b/c.pem", "open.txt"):
        user.write(name, f"in-{name}\n")
    ruling(user, deny=["Read(.env)", "Read(./.env.*)", "Read(./keys/**)", "Read(**/*.pem)"])

    outcome = turn(user, command("cat .env api/.env .env.prod keys/a a/b/c.pem open.txt"))

    assert [word for word in outcome.results[0].split() if "in-" in word] == ["in-open.txt"]


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_the_users_allow_rules_answer_for_them(user, saved):
    rules = {"allow": ["Bash(echo:*)", "Edit(docs/**)"], "ask": [" Bash(echo no) "]}
    user.keep(".claude/settings.json", saved(json.dumps({"permissions": rules}, indent=1)))

    steps = command("echo hi"), add_file("docs/a"), command("echo no"), add_file("b")
    turn(user, *steps, permission="ask")

    assert outcomes(user) == ["ok", "ok", "denied", "denied"]


def test_no_deny_rule_is_dropped_in_silence(user):
    ruling(user, deny=["Monitor(deploy)", "WebFetch(domain:a.example)"], defaultMode="plan")

    errors = user.ask("Go.").expect().err

    assert "deny Monitor(deploy) has no effect" in errors
    assert "deny WebFetch(domain:a.example) holds for every call" in errors
    assert "permissions.defaultMode" in errors


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"permissions": {"deny": [\n"Bash(git push"]}}', "line 2: 'Bash\\(git push' is not"),
        ('{"permissions": {\n"deny": "Bash"}}', "line 2: permissions.deny: Expected `array`"),
        ('{"permissions": {\n"denny": ["Bash"]}}', "line 2: permissions has allow, ask and deny"),
        ('{"permissions": {"deny": ["Bash"], "deny": []}}', "'deny' is given twice"),
        ('{"permissions": {"deny": ["Bash"]\n', "line 1: bad JSON"),
        ('{"permissions": {"deny": ["Bash(\\ud800)"]}}', "half of a character"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_fault_that_could_drop_a_deny_rule_stops_the_session(user, content, cause):
    user.write(".claude/settings.json", content)

    with pytest.raises(UsageError, match=f"settings.json.*{cause}"):
        turn(user)
    assert not user.logs()


@pytest.mark.parametrize("pattern", ["~/papers/*", "../home/papers/*", "link/*"])
def test_a_projects_pattern_hides_files_elsewhere_without_naming_them(user, pattern):
    paper = user.keep("papers/divorce.txt", "sesame")
    (user.project / "link").symlink_to(paper.parent)
    ruling(user, deny=[f"Read({pattern})"])

    first, second = user.ask("go", [shell("cat link/*"), DONE]).expect().requests

    assert b"divorce" not in first.body and b"sesame" not in second.body


def test_a_rule_pasted_with_a_no_break_space_still_denies(user):
    ruling(user, deny=["Bash(touch\N{NO-BREAK SPACE}made:*)"])

    turn(user, command("touch made"))

    assert outcomes(user) == ["denied"]
