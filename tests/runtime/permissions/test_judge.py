import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.runtime.config.settings import parse
from refold.runtime.permissions.judge import Case, Judge
from refold.runtime.permissions.programs import only_reads

GAPS = {
    ".git": "git's own",
    "data": "ignored",
    "big.bin": "too large",
    "src/__pycache__": "ignored",
}


def judge(folder, **rules):
    lines = [f"{name} = {json.dumps(texts)}" for name, texts in rules.items()]
    return Judge(parse("\n".join(["[rules]", *lines]), Path("config.toml"), {}), folder)


def verdict(folder, text, permission="auto", reach="command", gaps=GAPS, **rules):
    case = Case(Access(permission=permission), (), gaps)
    return judge(folder, **rules).command(text, folder, reach, case)


@pytest.fixture
def folder(tmp_path):
    for name in ("data/a.csv", "big.bin", "src/a.py", "src/__pycache__/a.pyc", ".git/HEAD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "link").symlink_to("data")
    return tmp_path


@pytest.mark.parametrize("permission", ["plan", "ask", "auto", "full"])
@pytest.mark.parametrize(
    "text",
    [
        "git push",
        "cd sub && git push origin main",
        "true | git push",
        "echo $(git push)",
        'echo "a `git push` b"',
        "diff <(git push) x",
        "A=1 B=2 git push",
        "env -u X A=1 timeout -s KILL 5 nice -n 3 git push",
        "sudo -u root git push",
        "sudo sh -c 'cd x; git push'",
        "uv run git push",
        "bash -lc 'true && git push'",
        "bash -o pipefail -c \"sh -c 'git push'\"",
        "eval 'git push'",
        "/usr/bin/git -C sub --no-pager push",
        "g\\it 'pu'\"sh\"",
        "gi\\\nt push",
        "ls\n\\git push",
        "git 2>/dev/null push",
        "for r in a b; do if true; then git push $r; fi; done",
        "f() { git push; }; f",
        "x=push; git $x",
        "x=git; $x push",
        "git {push,}",
        "echo git push | sh",
        "bash <<'EOF'\ngit push\nEOF",
        "cat <<EOF\n`git push`\nEOF",
        "echo ${x:-`git push`}",
        "echo push | xargs git",
        "find . -exec git push \\;",
        "trap 'git push' EXIT",
        "git push 'unclosed",
    ],
)
def test_a_deny_rule_holds_however_the_command_is_put(folder, text, permission):
    found = verdict(folder, text, permission, deny=["run(git push *)"], allow=["run(*)"])
    assert (found.answer, found.by, found.rule) == ("deny", "rule", "run(git push *)")


@pytest.mark.parametrize(
    "text",
    [
        "git stash push",
        "git commit -m push",
        "echo git push",
        "grep 'git push' notes",
        "cat > notes <<'EOF'\ngit push\nEOF",
        '"$PYTHON" -m pytest',
        "command -v git",
        "rm -r src",
    ],
)
def test_a_deny_rule_allows_what_only_looks_like_it(folder, text):
    assert verdict(folder, text, deny=["run(git push *)", "run(rm -rf *)"]).answer == "allow"


@pytest.mark.parametrize("text", ["rm -fr src", "rm src -r -f", "rm -vrf src"])
def test_a_denied_option_is_found_in_any_order(folder, text):
    assert verdict(folder, text, deny=["run(rm -rf *)"]).answer == "deny"


ALLOWED = ["run(git status *)", "run(head *)", "run(make test)", "run(find *)", "edit(logs)"]


@pytest.mark.parametrize(
    "text",
    [
        "cd sub && git status 2>/dev/null | head",
        "CI=1 timeout 60 make test 2>&1",
        "sh -c 'git status -s'",
        "head $(git status)",
        "make test > logs/out",
    ],
)
def test_a_command_passes_when_each_part_is_allowed(folder, text):
    found = verdict(folder, text, "ask", allow=ALLOWED)
    assert (found.answer, found.by) == ("allow", "rule")


@pytest.mark.parametrize(
    "text",
    [
        "git status; touch x",
        "git status $(touch x)",
        "git status `touch x`",
        "git status > src/a.py",
        "git status > $file",
        "make test install",
        "make $target",
        "./git status",
        "PATH=. git status",
        "export LD_PRELOAD=x.so; git status",
        "sudo git status",
        "env -S 'touch x' git status",
        "find . -exec touch x \\;",
        "head <<EOF\n`touch x`\nEOF",
        "git status\n\\touch x",
        "git status 'unclosed",
        "git status | sh",
    ],
)
def test_an_allow_rule_lets_nothing_else_through(folder, text):
    assert verdict(folder, text, "ask", allow=ALLOWED).answer == "ask"


def test_what_cannot_be_parsed_matches_not_even_the_widest_allow_rule(folder):
    assert verdict(folder, "if then (", "ask", allow=["run(*)"]).answer == "ask"


@pytest.mark.parametrize(
    "text",
    [
        "rm -rf data",
        "rm data/a.csv",
        "rm -rf *",
        "rm -rf .",
        "rm -rf link/",
        "cd typo; rm -rf *",
        "rm -rf {src,data}",
        "cd data && rm *.csv",
        "rm -rf $PWD/data",
        "d=data; rm -rf $d",
        "find data -type f | xargs rm",
        "find . -name '*.csv' -delete",
        "sudo rm big.bin",
        "echo > big.bin",
        "echo > link/a.csv",
        "cp src/a.py big.bin",
        "mv data /tmp/",
        "truncate -s0 big.bin",
        "dd if=/dev/zero of=big.bin",
        "sed -i s/a/b/ data/a.csv",
        "git clean -fdx",
        "rm -rf .git",
        "git gc --prune=now",
        "git reflog expire --expire=now --all",
        "git branch -D old",
    ],
)
def test_auto_asks_before_what_a_rollback_could_not_undo(folder, text):
    found = verdict(folder, text)
    assert found.answer == "ask" and "--permission full" in found.fix
    assert verdict(folder, text, "full").answer == "allow"


@pytest.mark.parametrize(
    "text",
    [
        "pytest -q 2>&1 | tail -20",
        "rm -rf src",
        "rm link",
        "rm -rf missing src/__pycache__",
        "find . -name '*.pyc' -delete",
        "find . -name __pycache__ -type d -exec rm -rf {} +",
        "sed -i s/a/b/ src/a.py",
        "echo >> data/a.csv",
        "echo > data/new.csv",
        "cp src/a.py data",
        "cp -r data src/copy",
        "cd /tmp/scratch && rm -rf *",
        'tmp=$(mktemp -d); cp -r data "$tmp"; rm -rf "$tmp"',
        "git reset --hard && git checkout .",
        "git clean -ndx",
        "git commit -m 'rm -rf data'",
    ],
)
def test_auto_does_not_ask_for_what_is_covered(folder, text):
    found = verdict(folder, text)
    assert (found.answer, found.by) == ("allow", None)


def test_a_log_that_a_command_made_in_an_ignored_folder_can_be_made_again(folder):
    same, case = judge(folder), Case(Access(), (), GAPS)
    for _ in range(2):
        assert same.command("make > data/log", folder, "command", case).answer == "allow"
        (folder / "data/log").write_text("output")


def test_a_workspace_over_the_caps_runs_as_ask(folder):
    found = verdict(folder, "make", gaps={"deep": "over the cap"})
    assert found.answer == "ask" and "too large" in found.why


@pytest.mark.parametrize(
    ("text", "offer"),
    [
        ("cd sub && git commit -m 'x' | tail", ("run(git commit *)", "run(@read-only)")),
        ("python -m pytest tests/a.py", ("run(python -m pytest *)",)),
        ("npm run build -- --watch", ("run(npm run build *)",)),
        ("python -c 'print([1])'", ("run(python -c 'print([[]1])')",)),
        ("rm -rf data", ("run(rm -rf data)",)),
        ("echo hi > out", ("run(@read-only)", "edit(./**)")),
        ("ls src && rg -n x | head", ("run(@read-only)",)),
    ],
)
def test_always_offers_rules_that_allow_the_command_next_time(folder, text, offer):
    assert verdict(folder, text, "ask").offer == offer
    assert verdict(folder, text, "ask", allow=offer).answer == "allow"


@pytest.mark.parametrize(
    "text",
    ["cat a > b", "cat $(touch a)", "sed -i s/a/b/ a", "find . -delete", "./cat", "git push"],
)
def test_allowing_reading_allows_nothing_that_writes(folder, text):
    assert verdict(folder, text, "ask", allow=["run(@read-only)"]).answer == "ask"


def test_no_rule_allows_leaving_the_sandbox_and_only_a_network_rule_the_network(folder):
    everything = ["run(*)", "network(*)", "tool(*)"]
    leaving = verdict(folder, "ls", reach="leave sandbox", allow=everything)
    install = "npm install 2>&1 | tail"

    assert (leaving.answer, leaving.offer) == ("ask", ())
    assert verdict(folder, install, reach="network", allow=["run(*)"]).answer == "ask"
    assert verdict(folder, install, reach="network", allow=["network(npm install *)"]).by == "rule"


def test_an_ask_rule_beats_an_allow_rule(folder):
    assert verdict(folder, "git tag v1", ask=["run(git tag *)"], allow=["run(*)"]).answer == "ask"


@pytest.mark.parametrize(
    ("pattern", "denied", "spared"),
    [
        ("src/**", "src/deep/a.py", "lib/src/a.py"),
        ("src", "src/a.py", "src2/a.py"),
        ("*.lock", "deep/uv.lock", "lock"),
        ("src/*.py", "src/a.py", "src/deep/a.py"),
        ("**/gen/*.c", "gen/a.c", "gen/a.h"),
    ],
)
def test_an_edit_rule_holds_for_patches_and_for_commands(folder, pattern, denied, spared):
    rules, case = judge(folder, deny=[f"edit({pattern})"]), Case(Access(), (), {})
    for path, answer in ((denied, "deny"), (spared, "allow")):
        assert rules.patch([folder / path], case).answer == answer
        assert rules.command(f"echo >> {path}", folder, "command", case).answer == answer


@pytest.mark.parametrize(
    "rule",
    ["git push", "run()", "Bash(ls)", "run(a && b)", "run(git commit:*)", "run('a)", "read()"],
)
def test_a_malformed_rule_stops_with_its_line(tmp_path, rule):
    text = f'\n[rules]\ndeny = [\n  "run(ls)",\n  {json.dumps(rule)},\n]\n'
    with pytest.raises(UsageError, match=r"config.toml, line 5: .* is not a valid rule"):
        Judge(parse(text, Path("config.toml"), {}), tmp_path)


def test_only_known_readers_count_as_reading():
    reading = ["cat a | grep -n b 2>/dev/null", "cd x && git diff", "sed -n 1,20p a", "find . -ls"]
    writing = ["cat a > b", "sed -i 1d a", "sed -n 'w x' a", "find . -delete", "git add .", "./cat"]
    assert all(map(only_reads, reading)) and not any(map(only_reads, writing))


_PIECES = [
    *"\"'`\\;&|<>(){}$*~\n\0 ",
    "rm ",
    "cd ",
    "sh -c ",
    "git ",
    "data",
    "<<E",
    "-",
    "é",
    "find ",
]


@given(st.lists(st.sampled_from(_PIECES), max_size=14).map("".join))
def test_any_text_gets_a_verdict_and_any_rule_on_offer_is_valid(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp()
    found = verdict(folder, text, "ask", deny=["run(git push *)", "edit(*.lock)"])
    if found.offer:
        assert verdict(folder, text, "ask", allow=found.offer).answer == "allow"


@pytest.mark.parametrize(
    "text", ["$(" * 20_000, "a && " * 50_000 + "b", "eval " * 5000, "x" * 2**21], ids=len
)
def test_a_huge_command_is_still_judged(folder, text):
    assert verdict(folder, f"git push; {text}", deny=["run(git push *)"]).answer == "deny"
