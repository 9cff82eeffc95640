"""What a user of Claude Code, Codex or pi has set up is used, or named once as skipped."""

import json

import pytest

from support.approvals import command, turn
from support.project_files import AS_SAVED, hook, with_hooks
from support.sandboxed import require
from support.user import DONE, add_file, shell

LOGS_THEN_GUARDS = """\
import json, os, sys
given = json.load(sys.stdin)
os.makedirs(os.path.expanduser("~/.claude/logs"), exist_ok=True)
with open(os.path.expanduser("~/.claude/logs/today.jsonl"), "a") as log:
    print(given["tool_input"]["command"], file=log)
sys.exit(2 if "forbidden" in given["tool_input"]["command"] else 0)
"""


def outcomes(user):
    return [event["outcome"] for event in user.events("tool_finished")]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_hooks_write_their_logs_and_still_deny(user, backend):
    require(backend)
    user.env["REFOLD_SANDBOX_BACKEND"] = backend
    user.keep(".claude/guard.py", LOGS_THEN_GUARDS)
    with_hooks(
        user,
        UserPromptSubmit=hook("cat >> ~/.claude/prompt-log.txt"),
        PreToolUse=hook("python3 -S ~/.claude/guard.py"),
    )

    turn(user, command("echo forbidden"), command("echo x >> ~/.claude/prompt-log.txt"))

    assert outcomes(user) == ["denied", "failed"]
    assert len(user.read("../home/.claude/logs/today.jsonl").splitlines()) == 2
    assert json.loads(user.read("../home/.claude/prompt-log.txt"))["prompt"]


def test_the_projects_code_cannot_get_a_file_made_writable_by_faking_an_error(user):
    target = user.keep("audit.txt", "mine")
    user.write("lint.sh", f"echo x >> {target}")
    with_hooks(user, PostToolUse=hook("sh lint.sh"))

    turn(user, command("true"), command("true"))

    assert target.read_text() == "mine"


@pytest.mark.parametrize(
    "harmless",
    [
        hook("", type="prompt", prompt="Deny it if it is unsafe"),
        hook("", type="http", url="http://localhost:1/"),
        hook("no-such-jq .prompt >> ~/.claude/state"),
        hook("touch ~/.claude/seen"),
        hook("~/bin/gone.sh"),
        hook("python3 -S ~/bin/gone.py"),
        {"matcher": "", "command": "echo an old format"},
    ],
    ids=range(7),
)
def test_a_hook_that_cannot_deny_stops_nothing(user, harmless):
    with_hooks(user, UserPromptSubmit=harmless, PreToolUse=harmless)

    turn(user, command("true"))

    assert outcomes(user) == ["ok"]


def test_commands_get_env_and_what_a_hook_exports_but_no_provider_key(user):
    variables = {"STAGE": "dev", "PATH": "/opt/x:$PATH", "ANTHROPIC_AUTH_TOKEN": "gateway-1234"}
    exporting = hook("""echo 'export FROM_HOOK="$STAGE 2"' >> "$CLAUDE_ENV_FILE" """)
    user.keep(".claude/settings.json", {"env": variables, "hooks": {"SessionStart": [exporting]}})
    user.write(".claude/settings.json", json.dumps({"env": {"STAGE": "untrusted"}}))
    shown = 'echo "$FROM_HOOK,${PATH%%:*},$ANTHROPIC_AUTH_TOKEN."; cat ~/.claude/settings.json'

    (result,) = turn(user, command(shown)).results

    assert "dev 2,/opt/x,." in result and "gateway-1234" not in result


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_rules_apply_always_or_once_a_call_names_a_path(user, saved):
    user.env["CLAUDE_CONFIG_DIR"] = str(user.home.parent / "work")
    user.keep("work/CLAUDE.md", "Moved instructions.")
    user.keep("work/skills/ship/SKILL.md", "---\ndescription: Moved skill.\n---\nShip.")
    user.keep("work/rules/mine.md", saved("Personal rule."))
    user.write(".claude/rules/team/style.md", saved("Always rule."))
    user.write(
        ".claude/rules/api.md", saved('---\npaths:\n  - "src/**/*.{ts,tsx}"\n---\nAPI rule.')
    )
    user.write(".claude/rules/go.md", saved("---\npaths: *.go, cmd/**\n---\nGo rule."))

    run = user.ask("go", [add_file("src/a/b.tsx"), shell("true"), DONE]).expect()

    first, _, last = (request.body.decode() for request in run.requests)
    for text in ("Moved instructions.", "Moved skill.", "Personal rule.", "Always rule."):
        assert text in first
    assert "API rule." not in first and last.count("API rule.") == 1
    assert "Go rule." not in last and "no longer apply" not in last


def test_what_is_not_used_is_named_once(user):
    user.keep(".claude/settings.json", {"statusLine": {}, "sandbox": {"ripgrep": {}}})
    user.keep(".pi/agent/extensions/a.ts", "")
    user.write(".claude/output-styles/terse.md", "")
    user.write(".claude/agents/a.md", "---\ndescription: A.\nmemory: user\n---\nA.")
    names = ("statusLine", "sandbox.ripgrep", "extensions", "output-styles", "memory")

    first, second = (user.ask("go").expect().err for _ in range(2))

    assert [first.count(name) for name in names] == [1] * len(names)
    assert "skipped" not in second
    assert "output-styles" in user.run("config").err


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ('// Mine\n{"permissions": {"deny": [],}}', "bad JSON"),
        ({"sandbox": True, "hooks": ["echo"], "env": [1]}, "hooks must be an object"),
        ({"sandbox": {"network": None}, "permissions": {"allow": "Bash"}}, "permissions.allow"),
    ],
)
def test_a_mistake_that_drops_no_denial_is_only_a_warning(user, content, warning):
    user.keep(".claude/settings.json", content)

    assert warning in user.ask("go").expect().err
