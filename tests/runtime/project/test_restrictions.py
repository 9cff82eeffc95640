"""A rule that denies or hides is enforced wherever it was configured, or refold does not start."""

import json

import pytest

from refold.events.errors import UsageError
from refold.events.store.home import Home
from refold.runtime.features.mcp.config import Configuration
from refold.runtime.project import settings_layers
from refold.runtime.project.project import Project
from refold.sandbox.exec import hidden_patterns
from refold.sandbox.shell.searches import searches_in
from support.approvals import call, command, turn
from support.sandboxed import require
from support.user import DONE, KEY, shell

SETTINGS = ".claude/settings.json"
DENY_TOUCH = {"permissions": {"deny": ["Bash(touch *)"]}}


def outcomes(user):
    return [event["outcome"] for event in user.events("tool_finished")]


def test_a_pattern_hides_files_elsewhere_in_dependencies_and_made_later(user):
    require("bubblewrap")
    for name in ("a/b/.env", "node_modules/x/.env", "../other/deep/.env", "open.txt"):
        user.write(name, f"in-{name}\n")
    user.keep(SETTINGS, {"permissions": {"deny": [f"Read(/{user.root}/**/.env)"]}})
    steps = [
        command("grep -rh in- a open.txt ../other; echo in-later > a/.env"),
        command("grep -rh in- a; cd node_modules && cat */.env"),
        call("read_file", path="node_modules/x/.env"),
    ]

    results = turn(user, *steps, harness="safe").results

    assert [word for word in " ".join(results).split() if "in-" in word] == ["in-open.txt"]
    assert "hidden from you" in results[2]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_recursive_search_reads_no_match_among_dependencies_but_programs_still_do(user, backend):
    require(backend)
    user.env["REFOLD_SANDBOX_BACKEND"] = backend
    for name in ("node_modules/x/a.pem", "sub/.venv/b.pem", "../home/.cache/c.pem"):
        user.write(name, "in-hidden\n")
    user.write("node_modules/x/open", "in-open\n")
    user.write("count.sh", "cat node_modules/x/*.pem | wc -c")
    user.configure('hidden = ["*.pem", "~/**/*.pem"]')
    searches = (
        "grep -rh in-",
        "cd sub; grep -R in- ..",
        "find . -type f | xargs cat",
        "grep -r in- ~",
    )
    steps = [call("search_files", query="in-", path="node_modules"), command("sh count.sh")]

    results = turn(user, *map(command, searches), *steps, harness="safe").results

    assert "in-hidden" not in " ".join(results) and "in-open" in results[4] and "10" in results[5]
    assert ("in-open" if backend == "bubblewrap" else "cannot hide") in results[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("grep -n x a", []),
        ("find . -name x", []),
        ("grep -rn a", [("a", True), (".", True)]),
        ("grep -r x a/file", []),
        ("cd a && rg x", [("a", False)]),
        ("rg -uu x a", [("a", True)]),
        ("grep -r x $where", [(".", True)]),
        ("find a -exec cat {} +", [("a", True)]),
    ],
)
def test_the_folders_that_a_command_searches(user, text, expected):
    user.write("a/file", "")

    found = searches_in(text, user.project, "/nowhere")

    assert set(found) == {(user.project / name, reads_all) for name, reads_all in expected}


def test_refolds_own_read_rules_take_patterns(user):
    require("bubblewrap")
    user.write("a/b.pem", "sesame")
    user.configure('rules.deny = ["read(*.pem)"]')

    (result,) = turn(user, command("cat a/*")).results

    assert "sesame" not in result and "hides" in result


def test_a_pattern_too_wide_to_search_stops_the_session(user, monkeypatch):
    monkeypatch.setattr(hidden_patterns, "MAX_ENTRIES", 2)
    for name in "abc":
        user.keep(f"papers/{name}", "")
    user.keep(SETTINGS, {"permissions": {"deny": ["Read(~/papers/**/*.pdf)"]}})

    with pytest.raises(UsageError, match="cannot be searched"):
        turn(user)


def test_claudes_sandbox_settings_are_enforced(user):
    require("bubblewrap")
    user.env["CI_SETTING"] = "in-variable"
    for name in ("private/a", "../home/b", "locked/c"):
        user.write(name, f"in-{name}\n")
    sandbox = {
        "filesystem": {"denyRead": ["./private/"], "denyWrite": ["locked"]},
        "credentials": {"files": [{"path": "~/b"}], "envVars": [{"name": "CI_SETTING"}]},
    }
    user.write(SETTINGS, json.dumps({"sandbox": sandbox}))

    user.write(
        "try.sh", "cat private/a ~/b locked/c; echo $CI_SETTING; touch locked/d; mv locked x"
    )

    (result,) = turn(user, command("sh try.sh")).results

    assert [word for word in result.split() if "in-" in word] == ["in-locked/c"]
    assert [path.name for path in (user.project / "locked").iterdir()] == ["c"]


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({"sandbox": {"network": {"deniedDomains": ["a.test"]}}}, ["--network"], "denies the host"),
        (
            {"sandbox": {"network": {"deniedDomains": ["x.a.test"]}}},
            ["--allow-host=*.a.test"],
            "x.a",
        ),
        (
            {"permissions": {"disableBypassPermissionsMode": "disable"}},
            ["--permission=full"],
            "forb",
        ),
        ({"sandbox": {"filesystem": {"denyRead": "x"}}}, [], "denyRead: Expected `array`"),
    ],
)
def test_what_cannot_be_enforced_stops_the_session(user, settings, flags, cause):
    user.keep(SETTINGS, settings)

    run = user.ask("go", [DONE], *flags).expect(2)

    assert cause in run.err and not run.requests


@pytest.mark.parametrize("place", ["moved", "usual", "managed", "codex"])
def test_a_denial_applies_from_every_place(user, place, monkeypatch):
    user.env["CLAUDE_CONFIG_DIR"] = "~/work"
    monkeypatch.setattr(settings_layers, "MANAGED_FOLDER", user.home.parent / "etc")
    name, content = {
        "moved": ("work/settings.json", DENY_TOUCH),
        "usual": (SETTINGS, DENY_TOUCH),
        "managed": ("etc/managed-settings.d/10-a.json", DENY_TOUCH),
        "codex": (
            ".codex/rules/default.rules",
            'prefix_rule(pattern=["ls"], decision="allow")\n'
            'prefix_rule(pattern=[["rm", "touch"], "x"], decision="forbidden", match=["rm x"])',
        ),
    }[place]
    user.keep(name, content)

    turn(user, command("touch x"), command("ls"))

    assert outcomes(user) == ["denied", "ok"]


def test_codexs_permission_profile_hides_paths_and_variables(user):
    require("bubblewrap")
    user.env["Corp_ID"] = "in-variable"
    for name in ("a/b.env", "../home/papers/c", "open.txt"):
        user.write(name, f"in-{name}\n")
    user.keep(
        ".codex/config.toml",
        'default_permissions = "work"\nshell_environment_policy.exclude = ["CORP_*"]\n'
        '[permissions.base.filesystem]\n"~/papers" = "deny"\nglob_scan_max_depth = 3\n'
        '[permissions.work]\nextends = "base"\n'
        'filesystem.":workspace_roots" = { "." = "write", "**/*.env" = "none" }\n',
    )

    (result,) = turn(user, command("cat a/* ~/papers/c open.txt; echo $Corp_ID")).results

    assert [word for word in result.split() if "in-" in word] == ["in-open.txt"]


def test_the_denials_of_the_repositorys_root_apply_in_a_subfolder(user):
    require("bubblewrap")
    user.git("init", "-q")
    denied = ["Read(./.env)", "Read(*.pem)", "Edit(./web/gen/**)", "Bash(curl *)"]
    user.write(
        SETTINGS, json.dumps({"permissions": {"deny": denied}, "sandbox": {"enabled": True}})
    )
    user.write(".refold/config.toml", 'hidden = ["notes"]\nrules.deny = ["run(touch *)"]')
    for name in (".env", "notes", "web/a.pem", "web/gen/open.txt"):
        user.write(name, f"in-{name}\n")
    user.write("web/try.sh", "cat ../.env ../notes a.pem gen/open.txt; echo > gen/new")
    user.project /= "web"

    results = turn(user, *map(command, ("sh try.sh", "touch x", "curl -V"))).results

    assert [word for word in results[0].split() if "in-" in word] == ["in-web/gen/open.txt"]
    assert outcomes(user) == ["failed", "denied", "denied"]


def test_a_codex_rule_that_cannot_be_translated_stops_the_session(user):
    user.keep(".codex/rules/a.rules", 'x = 1\n[prefix_rule([c], "forbidden") for c in "ab"]')

    with pytest.raises(UsageError, match="line 2: refold cannot enforce"):
        turn(user)


def test_mcp_servers_follow_the_allow_and_deny_lists(user):
    servers = {name: {"url": f"https://{name}.test/mcp"} for name in ("a", "b", "c")}
    user.keep(".claude.json", {"mcpServers": servers | {"d": {"command": "d"}}})
    allowed = [{"serverUrl": "https://a.test"}, {"serverUrl": "https://b.*"}, {"serverName": "c"}]
    user.keep(SETTINGS, {"allowedMcpServers": allowed, "deniedMcpServers": [{"serverName": "b"}]})

    entries = Configuration.of(Project.load(Home(user.home), user.project, user.env)).entries

    assert [name for name, entry in entries.items() if entry.server] == ["a"]


def test_landlock_refuses_a_key_in_dotenv_until_the_named_command_moves_it(user):
    require("landlock")
    user.env["REFOLD_SANDBOX_BACKEND"] = "landlock"
    del user.env["DEEPSEEK_API_KEY"]
    user.write(".env", f"PORT=80\r\nDEEPSEEK_API_KEY={KEY}\r\nOPENAI_API_KEY=your-key-here\r\n")
    script = [shell("cp .env .env.example"), DONE]

    refused = user.ask("go", script)
    user.run("login", "--from-dotenv", "--no-keyring").expect()
    user.ask("go", script).expect()

    assert refused.code and not refused.requests
    assert "`refold login --from-dotenv`" in refused.err
    assert user.read(".env.example") == "PORT=80\r\nOPENAI_API_KEY=your-key-here\r\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rules/a.rules", 'network_rule(host="a.test", protocol="https", decision="deny")'),
        (
            "config.toml",
            'default_permissions = "p"\n[permissions.p.network.domains]\n"**.a.test" = "deny"',
        ),
    ],
)
def test_a_host_that_codex_denies_cannot_be_allowed(user, name, content):
    user.keep(f".codex/{name}", content)

    with pytest.raises(UsageError, match=r"denies the host a\.test"):
        turn(user, allow_hosts=("a.test",))
