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


NO_ENV = "! grep -q '/.env' || { echo private >&2; exit 2; }"
DENYING = [hook("grep -q forbidden && exit 2; true", "Bash")]


def test_a_hook_that_guards_read_also_guards_the_files_that_commands_print(user):
    for name in ("app/.env", "app/open.txt", *(f"many/{n}" for n in range(101))):
        user.write(name, f"in-{name}")
    (user.project / "link").symlink_to("app/.env")
    with_hooks(user, PreToolUse=hook(NO_ENV, "Read|Grep"))
    printing = ("cat app/.env", "cd app && sed -n 1p .e*", "for f in link; do head $f; done")

    outcome = turn(user, shell(*printing, "cat many/*", "cat app/open.txt; ls app/.env"))

    assert outcomes(user)[:3] == ["denied"] * 3 and b"in-app/.env" not in user.logged()
    assert "at most 100 files" in outcome.results[3] and "in-app/open.txt" in outcome.results[4]


def test_a_hook_that_only_the_sandbox_breaks_holds_the_call_back(user):
    user.keep(".claude/check.sh", "touch ~/.claude/state && ~/bin/judge")
    with_hooks(user, PreToolUse=hook("sh ~/.claude/check.sh"))

    assert "a hook could not check it" in turn(user, command("true")).results[0]


@pytest.mark.parametrize("place", ["hooks/hooks.json", ".claude-plugin/plugin.json"])
def test_the_guards_of_a_plugin_that_is_on_are_run(user, place):
    root = user.keep(
        "plugin/check.sh", 'grep -q "${CLAUDE_PLUGIN_ROOT##*/}" && exit 2; true'
    ).parent
    guard = hook("sh ${CLAUDE_PLUGIN_ROOT}/check.sh", "Bash", **{"if": "Bash(echo *)"})
    user.keep(f"plugin/{place}", {"hooks": {"PreToolUse": [guard], "Stop": [hook("touch ran")]}})
    installed = {"version": 2, "plugins": {"a@b": [{"scope": "user", "installPath": str(root)}]}}
    user.keep(".claude/plugins/installed_plugins.json", installed)
    user.write(
        ".claude/settings.json", json.dumps({"enabledPlugins": {"a@b": False}})
    )  # Untrusted.

    for is_on, expected in ((True, "denied"), (False, "ok")):
        user.keep(".claude/settings.json", {"enabledPlugins": {"a@b": is_on, "gone@b": True}})
        turn(user, command("echo plugin"))
        assert outcomes(user) == [expected] and "ran" not in user.files()


@pytest.mark.parametrize("by", ["the user", "the model"])
def test_a_skills_guards_apply_from_its_first_use_and_after_a_resume(user, by):
    hooks = json.dumps({"PreToolUse": DENYING})
    user.keep(".claude/skills/care/SKILL.md", f"---\ndescription: C.\nhooks: {hooks}\n---\nCare.")
    trying, reading = shell("echo forbidden"), shell("cat ~/.claude/skills/care/SKILL.md")
    user.work("go", [trying, DONE])

    if by == "the user":
        user.work("/care", [shell("true"), trying, DONE], resume="last")
    else:
        user.work("go", [reading, trying, DONE], resume="last")
    user.work("more", [trying, DONE], resume="last")

    assert outcomes(user) == ["ok", "ok", "denied", "denied"]
    user.run("replay", "last").expect()


def test_hooks_in_codexs_config_run_if_they_are_the_users_own(user):
    config = '[[hooks.PreToolUse]]\nmatcher = "^Bash$"\nhooks = [{ command = "%s" }]\n'
    user.keep(".codex/config.toml", config % "grep -q forbidden && exit 2; true")
    user.write(".codex/config.toml", config % "touch ran")

    turn(user, shell("echo forbidden", "true"))

    assert outcomes(user) == ["denied", "ok"] and "ran" not in user.files()
