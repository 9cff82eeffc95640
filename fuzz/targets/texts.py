"""The smaller parsers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec

from refold.events.errors import RefoldError
from refold.events.team import delegate
from refold.events.values import Role
from refold.runtime.config import settings as settings_module
from refold.runtime.config.config_files import SettingsFile
from refold.runtime.config.hook_settings import Hook, read_hooks
from refold.runtime.evals.tasks import read_tasks
from refold.runtime.features.hooks.process import Ran
from refold.runtime.features.hooks.results import answer_of
from refold.runtime.features.memory import storage as memory_file
from refold.runtime.features.subagents.arguments import DelegateArguments
from refold.runtime.features.subagents.graph import outline, planned
from refold.runtime.history.git_notes import SCHEMA, Note
from refold.runtime.permissions.rules import RuleSet, parse_rule, suggested
from refold.runtime.project import front_matter as front_matter_module
from refold.runtime.project import settings_layers
from refold.runtime.project.claude_rules import rules_for, translate
from refold.sandbox.checkpoints import merge as merge_module
from refold.sandbox.git.ignores import Ignores
from refold.sandbox.shell.analysis import read_script
from refold.sandbox.shell.patch_calls import calls_apply_patch, patch_in
from targets import as_text, json_lines

_SCRIPTS = [
    b"cd src && FOO=1 timeout -s 9 5 git push -f origin 'a b' > out.txt 2>&1 | tee -a $HOME/x",
    b'sudo env -u A bash -lc "rm -rf $(ls `pwd`)"; for f in *.py; do xargs -I{} cat {}; done',
    b"cd x; apply_patch <<'EOF'\n*** Begin Patch\n*** End Patch\nEOF",
    b"f() { eval $'a\\n'; }; find . -exec rm {} + & (trap 'x' EXIT; [[ -f a ]] <(b) <<< c)",
]


def script(data):
    """The rule that "always" would store for a command allows that command."""
    command = as_text(data)
    patch_in(command), calls_apply_patch(command)
    for part in read_script(command).parts:
        if not part.is_redirection and (text := suggested("run", part, exact=True)):
            assert RuleSet([parse_rule(text)]).covering("run", part), text


def script_seeds():
    return _SCRIPTS


def rule(data):
    """Claude Code's rules become valid ones of ours, and a valid rule can be matched."""
    text, texts = as_text(data), []
    for allow in (True, False):
        with suppress(ValueError):
            texts += rules_for(text, Path("/base"), allow=allow)
    parsed = list(map(parse_rule, texts))
    with suppress(ValueError):
        parsed.append(parse_rule(text))
    rules, command = RuleSet(parsed), as_text(_SCRIPTS[0])
    (
        rules.touching("run", read_script(command)),
        rules.covering("run", read_script(command).parts[1]),
    )
    rules.in_text(command), rules.for_path(Path("/base/a/b"), Path("/base")), rules.for_tool("a")


def rule_seeds():
    ours = b"run(git push -f 'a b' *)\nedit(~/src/**/[a-c]*)\ntext(a|b)\ntool(a*)\nread(.env)"
    return (ours + b"\nBash(git * main:*)\nEdit(//a/**)\nRead(/b/)\nmcp__a\nWebFetch(x)").split(
        b"\n"
    )


def front_matter(data):
    try:
        fields, _ = front_matter_module.split(as_text(data))
    except ValueError as error:
        assert "no closing" in str(error)
    else:
        assert not any(b"\n" in value.encode() for value in fields.values())


def front_matter_seeds():
    return [b"---\na: \"b\\u00e9\" # c\nd: >-\n  e\n  f\n# g\nh: 'i''j'\nk: l: m # n\n---\nBody"]


def hook_answer(data):
    """Exit code 2 blocks, whatever is printed."""
    hook, printed = Hook(event="PreToolUse", source="settings.json"), as_text(data).strip()
    for code in (0, 1, 2):
        answer = answer_of(hook, Ran(code, printed, printed))
        msgspec.json.encode(answer)
    assert answer.outcome == "blocked"


def hook_answer_seeds():
    specific = {"permissionDecision": "ask", "updatedInput": {"a": 1}, "additionalContext": "b"}
    printed = {"continue": True, "decision": "block", "reason": "c", "hookSpecificOutput": specific}
    return [json_lines(printed), b"Traceback (most recent\n  at a.js:1:2\nsh: jq: not found"]


def hook_settings(data):
    file = SettingsFile(Path("settings.json"), data)
    with suppress(RefoldError):
        for hook in read_hooks(file, file.json().get("hooks") or {}, []):
            hook.matches("Bash")
        translate(file, file.json().get("permissions") or {}, Path("/base"))


def hook_settings_seeds():
    entry = {"type": "command", "command": "a", "args": ["b"], "timeout": 5, "if": "Bash(a *)"}
    hooks = {"PreToolUse": [{"matcher": "B.*|Edit", "hooks": [entry]}], "afterTool": [entry]}
    return [json_lines({"hooks": hooks, "permissions": {"deny": ["Bash(a)"], "allow": ["Edit"]}})]


def settings(data):
    with suppress(RefoldError):
        settings_layers.check(settings_module.parse(as_text(data), Path("config.toml"), {}))


def settings_seeds():
    return [
        b'model = "a/b"\nallow_hosts = ["*.a.test:1", "[::1]"]\n[rules]\ndeny = ["run(a *)"]\n'
        b'[providers.a]\nbase_url = "http://a.test/v1"\ntransport = "chat"\n'
        b"[providers.a.models.b]\nwindow = 8000\n"
    ]


def merge(data):
    """Three versions. An untouched side changes nothing, and no line is made up."""
    base, ours, theirs, *_ = [*data.split(b"="), b"", b""]
    three_way = merge_module.merge
    assert three_way(base, ours, base) == three_way(base, base, ours) == ours
    assert three_way(base, ours, ours) == ours
    if (merged := three_way(base, ours, theirs)) is not None:
        assert three_way(base, ours, theirs, force=True) == merged
        known = [set(each.splitlines()) for each in (base, ours, theirs)]
        assert (known[1] | known[2]) - known[0] <= set(merged.splitlines()) <= known[1] | known[2]


def merge_seeds():
    return [b"a\nb\nc\nd\n=A\nb\nc\nd\n=a\nb\nc\nD\ne", b"a\r\na\r\nb=a\r\nb=a\r\na\r\nb\r\nc"]


def ignore(data):
    Path(".gitignore").write_bytes(data)
    rules = Ignores(str(Path.cwd()))
    for path in ("a", "a/b/c.py", "é/\udcff", "a" * 200, "a/" * 40 + "b"):
        rules.ignores(path, is_folder=True)


def ignore_seeds():
    return [
        b"\xef\xbb\xbf# a\r\n*.py[cod]\n!/a/**/b/\n\\#c\\ \n[[:alpha:]]?*a*a*b\n[!a-c]\n**/a/**\n"
    ]


def memories(data):
    """No line is lost, however damaged."""
    Path("memories").write_bytes(data)
    lines = memory_file.parse(Path("memories").read_bytes(), Path("memories"))
    kept = b"".join(line.raw for line in lines)
    assert b"".join(kept.split()) == b"".join(data.removeprefix(b"\xef\xbb\xbf").split())
    for memory in memory_file.memories_in(lines):
        memory_file.line_of(memory)


def memories_seeds():
    memory = {"format": 1, "id": "0123abcd", "text": "a", "project": "/b", "always": True}
    return [json_lines(memory | {"saved": "2026-01-01", "inode": 2}, memory)]


def eval_tasks(data):
    Path("tasks.toml").write_bytes(data)
    with suppress(RefoldError):
        assert read_tasks(Path("tasks.toml"))


def eval_tasks_seeds():
    return [
        b'[[task]]\nname = "a"\nprompt = """b\n"""\ncheck = \'c\'\nfolder = "."\ncommit = "d"\n'
        b'expect = ["e/*"]\nprotect = "f"\ncheck_timeout = 1.5\nmax_steps = 3\n'
    ]


def delegation(data):
    """Each line is the arguments of a `delegate` call, which may continue the one before."""
    team = None
    for line in data.splitlines():
        try:
            arguments = msgspec.json.decode(line, type=DelegateArguments)
        except (ValueError, RecursionError):
            continue
        with suppress(RefoldError):
            team = delegate(
                team, planned("call", arguments, team, dict.fromkeys(get_args(Role), ""))
            )
            json.dumps(outline(team.planned.tasks))


def delegation_seeds():
    tasks = [
        {"id": "a", "role": "explorer", "task": "Look."},
        {"id": 2, "role": "implementer", "task": "Do.", "after": ["a"], "depends_on": []},
    ]
    return [json_lines({"tasks": tasks, "review": True}, {"tasks": tasks}, {"resume": True})]


def git_note(data):
    """A note that is accepted can be looked up, and loses nothing when it is written again."""
    try:
        note = Note.parse(data)
    except ValueError:
        return
    for path in note.files:
        for key in set(note.keys_of(path, range(1, 100)).values()):
            note.origin_of(key, "0" * 40)
    assert Note.parse(note.encode()) == note


def git_note_seeds():
    record = {"agent_id": {"tool": "a", "id": "b"}, "messages": [{"type": "user", "text": "Go."}]}
    metadata = json_lines({"schema_version": SCHEMA, "prompts": {"k1": record}, "other": 1.5})
    lists = (b'a.py\n  k1 1-3,7\n  k2 2\n"b c"\n  k1 1\n', b'\xef\xbb\xbf"---"\r\n\tk1 5-9\r\n\n')
    return [lines + b"---\n" + metadata for lines in lists]
