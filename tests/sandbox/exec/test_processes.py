"""How commands start, talk and end."""

import os
import signal
import sys
import time
from pathlib import Path

import anyio
import pytest

from refold.events.access import Access
from refold.sandbox.exec import commands_ended_at, recover
from support.user import wait_until

pytestmark = pytest.mark.anyio

STUBBORN = "trap '' TERM HUP; (setsid sleep 60 &); sleep 60 & echo started; wait"


async def test_both_streams_arrive_in_order_with_the_exit_code(project):
    ran = await project.run("echo 1; echo 2 >&2; echo 3 > /dev/stdout; exit 7")

    assert (ran.output, ran.exit.code, ran.exit.timed_out) == ("1\n2\n3\n", 7, False)


async def test_no_byte_of_a_large_binary_output_is_lost(project):
    content = bytes(range(256)) * 8000
    (project.workspace / "f").write_bytes(content)
    output = bytearray()

    await project.run("cat f", on_output=output.extend)

    assert output == content


async def test_a_move_between_folders_is_a_rename_that_no_kill_can_tear(project):
    ran = await project.run("mkdir a b; touch a/f; ls -i a; ln a/f g; mv a/f b; ls -i b")

    before, after = ran.output.splitlines()
    assert before == after


async def test_signals_act_as_in_a_terminal(project):
    assert (await project.run("yes | head -1")).output == "y\n"
    assert (await project.run("kill $$")).code == 128 + signal.SIGTERM


async def test_a_command_returns_when_its_shell_exits(project):
    ran = await project.run("sleep 60 & echo done")

    assert (ran.output, ran.code, ran.exit.timed_out) == ("done\n", 0, False)
    assert "background" in ran.notes
    assert project.processes() == []


@pytest.mark.parametrize("command", [STUBBORN, "echo started; yes > /dev/stderr"])
async def test_a_timeout_ends_the_whole_tree_and_keeps_the_output(project, command):
    chunks = []

    ran = await project.run(command, timeout_s=1, on_output=lambda c: chunks.append(c[:7]))

    assert ran.exit.timed_out
    assert chunks[0] == b"started"
    assert project.processes() == []
    assert (await project.run("echo next")).output == "next\n"


async def test_cancelling_ends_the_whole_tree_and_hands_over_the_last_output(project):
    output = bytearray()

    def cancel(chunk):
        output.extend(chunk)
        scope.cancel()

    with anyio.CancelScope() as scope:
        await project.run(f"trap 'echo bye' TERM; ({STUBBORN}) & wait", on_output=cancel)

    assert scope.cancelled_caught
    assert output == b"started\nbye\n"
    assert project.processes() == []


async def test_a_command_stops_when_its_output_cannot_be_recorded(project):
    def fail(_):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        await project.run(STUBBORN, on_output=fail)

    assert project.processes() == []
    assert (await project.run("echo next")).output == "next\n"


@pytest.mark.parametrize("mode", ["workspace-write", "danger-full-access"])
async def test_commands_die_with_refold_and_the_time_is_noted(project, mode):
    refold = project.start_refold(f"touch $TMPDIR/left; {STUBBORN}", mode)
    assert project.processes()
    killed_at = time.time_ns()

    refold.kill()
    refold.wait()

    wait_until(lambda: not project.processes())
    assert killed_at < commands_ended_at(project.home, "session") < time.time_ns()
    assert recover(project.workspace, project.home, "session") == ()
    assert not list(project.home.rglob("left"))
    assert commands_ended_at(project.home, "another") is None


async def test_a_command_cannot_kill_or_take_over_its_supervisor(project):
    ran = await project.run(
        "kill -STOP $PPID; kill -9 $PPID; readlink /proc/$PPID/fd/*; ls -l /proc/$$/fd/; echo alive"
    )

    assert ran.output.endswith("alive\n")
    assert "socket:" not in ran.output
    assert "stamp" not in ran.output


async def test_losing_the_supervisor_ends_the_command_and_the_next_one_works(project):
    def kill_supervisor(_):
        parents = {
            int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            for pid in project.processes()
        }
        (supervisor,) = parents - set(project.processes())
        os.kill(supervisor, signal.SIGKILL)

    ran = await project.run("sleep 60 & echo started; wait", on_output=kill_supervisor)

    assert ran.code == 128 + signal.SIGKILL
    wait_until(lambda: not project.processes())
    assert (await project.run("echo next")).output == "next\n"


async def test_nothing_waits_for_a_person(repository):
    repository.environment |= dict.fromkeys(("EDITOR", "GIT_EDITOR", "PAGER"), "sleep 60;")

    assert (await repository.run("cat; echo end")).output == "end\n"
    assert (await repository.run("read answer < /dev/tty")).code == 1
    assert (await repository.run("git --paginate log")).code == 0
    assert "empty commit message" in (await repository.run("git commit --allow-empty")).output


async def test_a_rebase_waits_for_no_editor_that_the_user_has_chosen(repository):
    names = ("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR")
    repository.user(
        "git switch -qc topic HEAD~; echo other > a; git commit -qam other;"
        "git config sequence.editor 'sleep 60;'"
    )
    repository.environment |= dict.fromkeys(names, "sleep 60;")

    stopped = await repository.run("git rebase -i main", timeout_s=10)
    finished = await repository.run("git add a && git rebase --continue", timeout_s=10)

    assert "CONFLICT" in stopped.output and finished.code == 0, finished.output


async def test_a_deleted_working_folder_breaks_only_commands_that_ask_for_it(project):
    folder = project.workspace / "sub"
    folder.mkdir()
    await project.run("rmdir ../sub", workdir=folder)

    gone = await project.run("true", workdir=folder)

    assert gone.code == 126
    assert "No such file" in gone.output
    assert (await project.run("pwd")).output == f"{project.workspace}\n"


async def test_a_command_may_be_longer_than_one_argument_can_be(project):
    ran = await project.run(f"wc -c <<'EOF'\n{'é$x' * 300_000}\nEOF\necho $#")

    assert ran.output.split() == ["1200001", "0"]


@pytest.mark.parametrize("command", ["echo \0", "#" * 8_000_000], ids=["nul", "huge"])
async def test_a_command_that_cannot_start_says_why(project, command):
    ran = await project.run(command)

    assert ran.code == 126
    assert "cannot start" in ran.output


@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="not run from a virtual environment")
async def test_our_virtualenv_does_not_shadow_the_projects(project):
    project.user("mkdir bin; printf '#!/bin/sh\\necho theirs' > bin/python; chmod +x bin/python")
    project.environment |= {
        "VIRTUAL_ENV": sys.prefix,
        "PATH": f"{sys.prefix}/bin:{project.workspace}/bin:{os.defpath}",
    }

    assert (await project.run("python; echo $VIRTUAL_ENV")).output == "theirs\n\n"


async def test_apply_patch_inside_a_script_gets_a_note(project):
    ran = await project.run("touch f; apply_patch <<'EOF'\n*** Begin Patch\nEOF\necho done")

    assert "on its own" in ran.notes


async def test_temporary_folders_are_removed_however_deep_a_command_nests_them(project):
    nest = "for _ in range(2100): os.mkdir('d'); os.chdir('d')"
    ran = await project.python(f"import os; os.chdir(os.environ['TMPDIR'])\n{nest}")
    assert ran.code == 0, ran.output

    await project.sandbox.aclose()

    assert not list(project.home.glob("sandbox/*"))


async def test_a_bare_script_is_confined_and_its_supervisor_makes_way_for_commands(project):
    def children():
        lists = Path("/proc/self/task").glob("*/children")
        return {pid for each in lists for pid in each.read_text().split()}

    (project.home / "key").write_text("secret")
    before, output = children(), bytearray()
    script = f"touch made; cat {project.home}/key; echo ran"
    prepared = await project.sandbox.prepare(script, Access(sandbox="read-only"), bare=True)
    await prepared.run(workdir=project.workspace, timeout_s=20, on_output=output.extend)
    supervisors = children() - before

    assert b"ran" in output and b"secret" not in output
    assert (await project.run("ls; touch made && echo wrote")).output == "wrote\n"
    assert len(children() - before) == len(supervisors) == 1
