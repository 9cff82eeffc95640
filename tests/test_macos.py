"""refold without the calls that only Linux has. On a real Mac, nothing is simulated."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.sandboxed import needs
from support.scripted_provider import Patch, Reply, ToolCall
from support.user import DONE, add_file, shell, wait_until

SIMULATION = Path(__file__).parent / "support" / "macos"
IS_SIMULATED = sys.platform != "darwin"

# The supervisor is started with `-I -S -`, so it would not load the simulation by itself.
PYTHON = """#!/bin/sh
[ "$3" = - ] || exec {python} "$@"
export SIMULATED_PYTHON="$0"
exec {python} -I -S -c 'import sys; sys.path.insert(0, sys.argv.pop(1)); import sitecustomize
exec(sys.stdin.read())' {simulation} "$4"
"""
# It confines nothing, and only drops the write with which refold checks that it does.
SANDBOX_EXEC = """#!/bin/bash
while [ "$1" != -- ]; do shift; done; shift
exec "${@//'(: >'/(: }"
"""


@pytest.fixture
def mac(user):
    if IS_SIMULATED:
        python = PYTHON.format(
            python=shlex.quote(sys.executable), simulation=shlex.quote(str(SIMULATION))
        )
        for name, script in ("simulated-python", python), ("sandbox-exec", SANDBOX_EXEC):
            user.keep(f"bin/{name}", script).chmod(0o755)
        programs = user.home.parent / "bin"
        user.env |= {
            "PATH": f"{programs}:{user.env['PATH']}",
            "PYTHONPATH": str(SIMULATION),
            "SIMULATED_PYTHON": str(programs / "simulated-python"),
        }
    user.starts_warm = False
    return user


def test_every_module_imports_and_linuxs_calls_are_missing(mac):
    code = """
import fcntl, importlib, os, pkgutil, resource, sys
from refold.sandbox.kernel import libc
assert sys.platform == "darwin" and not hasattr(libc, "inotify_init1")
assert not hasattr(os, "O_PATH") and not hasattr(resource, "prlimit")
assert not hasattr(fcntl, "F_SETLEASE") and not list(os.walk("/proc"))
for name in "events", "sandbox", "runtime", "cli":
    package = importlib.import_module(f"refold.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"refold.{name}."):
        if not module.name.endswith("__main__") and ".examples." not in module.name:
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:  # Only an optional package may be missing.
                assert error.name in ("ray", "numpy", "onnxruntime", "tokenizers", "harbor"), error
"""
    ran = subprocess.run([sys.executable, "-c", code], env=mac.env, capture_output=True, text=True)

    assert ran.returncode == 0, ran.stderr


def test_a_turn_runs_and_is_undone_and_redone(mac):
    mac.write("a.txt", "one\n")
    mac.write("old/b.txt", "b\n")
    before = mac.files()
    script = [
        shell("echo two >> a.txt; rm -r old; ln -s a.txt link; echo $((6 * 7))"),
        Reply(calls=[ToolCall("exec_command", {"cmd": "test -t 0 && mkdir new", "tty": True})]),
        Reply(calls=[ToolCall("exec_command", {"cmd": "sleep 60", "timeout_ms": 200})]),
        add_file("c.txt"),
        DONE,
    ]

    run = mac.ask("Go.", script).expect()

    after = mac.files()
    assert sorted(after) == ["a.txt", "c.txt", "link", "new"] and mac.read("a.txt") == "one\ntwo\n"
    assert b"42" in run.last_body and b"Stopped after" in run.last_body
    assert b"with BSD tools" in run.last_body and b"seatbelt" in mac.logged()
    if IS_SIMULATED:
        assert str(os.stat(mac.log).st_ino) in (mac.home.parent / "full-syncs").read_text().split()
    mac.run("undo").expect()
    assert mac.files() == before
    mac.run("redo").expect()
    assert mac.files() == after
    mac.run("verify").expect()


def test_undo_keeps_an_ignored_file_that_a_command_moved(mac):
    mac.write(".gitignore", "data/\n")
    mac.write("data/x.db", "the only copy")
    if IS_SIMULATED and subprocess.check_output(["stat", "-c%W", mac.project]) == b"0\n":
        pytest.skip("this disk does not keep birth times")
    mac.ask("Go.", [shell("mv data kept"), DONE], "--permission", "full").expect()

    assert "kept/x.db" in (undone := mac.run("undo").expect(1)).out + undone.err
    assert mac.read("kept/x.db") == "the only copy"


@pytest.mark.skipif(not IS_SIMULATED, reason="it sets the attribute with Linux's call")
def test_a_patch_keeps_a_files_extended_attributes(mac):
    mac.write("a.txt", "one\n")
    try:
        os.setxattr(mac.project / "a.txt", "user.tag", b"red")
    except OSError:
        pytest.skip("this disk has no extended attributes")
    patch = Patch("*** Begin Patch\n*** Update File: a.txt\n-one\n+two\n*** End Patch")

    mac.ask("Go.", [Reply(calls=[patch]), DONE]).expect()

    assert mac.read("a.txt") == "two\n" and os.getxattr(mac.project / "a.txt", "user.tag") == b"red"


@needs("lsof")
def test_undo_does_not_replace_a_database_that_a_program_has_open(mac):
    mac.write("数据.db", "one\n")
    mac.ask("Go.", [shell("echo two >> 数据.db"), DONE]).expect()

    with open(mac.project / "数据.db", "r+b"):
        refused = mac.run("undo", "--force").expect(1)

    assert f"(process {os.getpid()}) has it open" in refused.out + refused.err
    mac.run("undo").expect()


def test_a_command_ends_with_a_supervisor_that_is_killed(mac):
    command = "echo $$ > pid; kill -9 $PPID; exec sleep 60"

    mac.ask(
        "Go.", [shell(command), DONE], "--permission", "full", "--sandbox", "danger-full-access"
    )

    state = ["ps", "-o", "stat=", "-p", mac.read("pid").strip()]
    wait_until(lambda: subprocess.run(state, capture_output=True).stdout.strip()[:1] in (b"", b"Z"))
