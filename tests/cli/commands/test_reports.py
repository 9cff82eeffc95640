import re
import subprocess
import sys

import pytest

from refold.cli.app import SUBCOMMANDS
from refold.events import VERSION
from support.scripted_provider import Reply, Usage
from support.user import shell


def test_log_status_and_sessions_tell_what_happened(user):
    user.work("Say hi.", [shell("echo hi"), Reply(text="Said.", usage=Usage(900, 90, 500))])
    log, status = user.run("log", "last").expect().out, user.run("status").expect().out

    assert "user_message     Say hi." in log and "tool_finished    exit 0: hi" in log
    assert "model_delta" not in log and "model_delta" in user.run("log", "--all").out
    assert user.run("log", "--json").out == user.log.read_text()
    assert "1 turn, 2 steps" in status and "1,000 tokens in (50% cached), 100 out" in status
    assert user.run("status", "--json").lines[0]["context"] == {"used": 990, "window": 1_000_000}
    assert user.run("sessions").out.startswith(user.log.stem)
    user.write("deep/er/file", "")
    assert user.run("-C", "deep/er", "sessions").out.startswith(user.log.stem)
    assert user.run("-C", user.root, "sessions").out == ""
    assert str(user.project) in user.run("-C", user.root, "sessions", "--all").out


def test_a_prefix_that_fits_several_sessions_names_them(user):
    user.work("Go.")
    for name in ("abc1", "abc2"):
        (user.log.parent / f"{name}.jsonl").write_bytes(user.log.read_bytes())

    assert "abc1, abc2" in user.run("log", "abc").expect(2).err


def test_a_reader_that_stops_early_is_no_error(user):
    user.work("Go.")
    with user.start("log") as process:
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_offline_commands_need_no_key_and_load_no_http_client(user):
    user.work("Go.")
    env = {**user.env, "DEEPSEEK_API_KEY": "", "PYTHONPROFILEIMPORTTIME": "1"}
    for command in ("log", "status", "sessions", "--version", "--help"):
        imported = user.run(command, env=env).expect().err
        assert "click" in imported and "httpx" not in imported


@pytest.mark.parametrize("module", sorted(set(SUBCOMMANDS.values())))
def test_a_command_loads_with_no_other_imported_before_it(module):
    """Most runs in these tests start warm, which would hide a cycle of imports."""
    code = f"import refold.cli.app, refold.cli.commands.{module}"
    run = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr


def test_version_and_help(user):
    assert user.run("--version").expect().out == f"refold {VERSION}\n"
    shown = user.run("--help", env=user.env | {"COLUMNS": "82"}).expect().out

    assert 'refold -p "fix the failing test"' in shown and "\nGo back:\n  undo " in shown
    for name in SUBCOMMANDS:
        assert re.search(rf"^  {name} +[A-Z].*[^.]\.$", shown, re.M), "a summary fits on one line"


def test_the_demo_really_fixes_a_test_with_no_key(user):
    run = user.run("demo", env={**user.env, "DEEPSEEK_API_KEY": "", "TMPDIR": str(user.root)})
    [project] = user.root.glob("refold-demo-*")
    command = user.events("tool_started")[0]["command"]

    assert "is a script" in run.expect().out and str(user.log) in run.out
    assert user.events("tool_finished")[0]["exit_code"] == 1
    assert "unittest" in command and (project / "data/survey.csv").exists()
    assert (project / "notes.txt").exists() == ("rm -r data" in user.logged().decode())
    subprocess.run([sys.executable, "-m", "unittest", "-q"], cwd=project, check=True)
