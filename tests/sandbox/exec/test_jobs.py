"""Commands that keep running, take input or have a terminal."""

import signal

import anyio
import pytest

from support.sandboxed import python, until

pytestmark = pytest.mark.anyio


async def test_what_the_shell_leaves_behind_keeps_running_and_talking(project):
    started = await project.start("(until [ -e go ]; do sleep .01; done; echo later) & echo now")

    assert (await started.job.wait()).code == 0
    assert (started.output, started.job.alive) == (b"now\n", True)
    await project.run("touch go")
    await until(lambda: not started.job.alive)
    assert started.output == b"now\nlater\n"


async def test_the_shells_exit_is_seen_though_a_chatty_process_stays(project):
    started = await project.start("yes & exit 3")

    assert (await started.job.wait()).code == 3
    assert (await started.job.stop()).code == 3
    assert project.processes() == []


async def test_cancelling_the_wait_leaves_the_job_running(project):
    started = await project.start("read line; echo got $line", stdin=True)

    with anyio.move_on_after(0.02):
        await started.job.wait()
    assert started.job.exit is None
    await started.job.write(b"it\n")

    assert ((await started.job.wait()).code, started.output) == (0, b"got it\n")


async def test_stopping_ends_one_jobs_whole_tree_and_no_other(project):
    daemon = "(trap '' TERM; env -i setsid sleep 60 &)"
    first, second = [await project.start(daemon) for _ in range(2)]
    await first.job.wait(), await second.job.wait()
    await until(lambda: len(project.processes()) == 2)

    await first.job.stop()

    assert (first.job.alive, second.job.alive, len(project.processes())) == (False, True, 1)
    await project.sandbox.aclose()
    assert (second.job.alive, project.processes()) == (False, [])


async def test_a_later_command_can_end_an_earlier_ones_process(project):
    started = await project.start("echo $$; exec sleep 60")

    assert (await project.run("kill " + await started.says("\n"))).code == 0
    assert (await started.job.wait()).code == 128 + signal.SIGTERM


async def test_input_waits_for_a_job_that_is_not_reading_yet(project):
    started = await project.start("until [ -e go ]; do sleep .01; done; wc -c", stdin=True)

    await started.job.write(bytes(3_000_000))
    started.job.close_stdin()
    (project.workspace / "go").touch()
    await started.job.wait()
    await started.job.write(b"too late")

    assert (started.output, started.job.accepts_input) == (b"3000000\n", False)


async def test_a_terminal_acts_as_one(project):
    code = "import os, getpass; print(os.get_terminal_size()[0], getpass.getpass('key?')); input()"
    started = await project.start(f"tty > /dev/stderr && {python(code)}", tty=True)

    await started.says("key?")
    await started.job.write(b"typed\n")
    await started.says("120 typed")
    await started.job.write(b"\x03")

    assert (await started.job.wait()).code == 128 + signal.SIGINT


async def test_closing_a_terminals_input_ends_a_reader(project):
    started = await project.start("wc -l", tty=True)

    await started.job.write(b"a\nb\n")
    started.job.close_stdin()

    assert (await started.job.wait()).code == 0
    assert started.output.endswith(b"2\r\n")


async def test_jobs_side_by_side_each_keep_their_own_confinement(project):
    modes = ["read-only", "workspace-write", "danger-full-access"]
    jobs = [
        (
            await project.start(f"read; touch {mode} && touch ../{mode}", stdin=True, sandbox=mode)
        ).job
        for mode in modes
    ]

    for job in jobs:
        job.close_stdin()

    assert [(await job.wait()).code for job in jobs] == [1, 1, 0]
    assert sorted(path.name for path in project.workspace.iterdir()) == sorted(modes[1:])


async def test_history_survives_a_job_in_the_background(repository):
    before = repository.history()
    started = await repository.start("(until [ -e go ]; do sleep .01; done; rm -rf .git) &")
    await started.job.wait()

    await repository.run("touch go")
    await until(lambda: not started.job.alive)

    assert repository.history() == before


@pytest.mark.parametrize("harm", ["rm -rf .git/objects", "rm -rf .git"])
async def test_history_survives_a_job_that_goes_on_destroying_it(repository, harm):
    before = repository.history()
    started = await repository.start(f"(until [ -e stop ]; do {harm}; done) 2>/dev/null &")
    await started.job.wait()

    for command in ("true", "true", "true", "touch stop"):
        await repository.run(command)
    await until(lambda: not started.job.alive)

    assert repository.history() == before


async def test_git_calls_that_are_allowed_stand_while_a_job_runs(repository):
    await repository.start("sleep 60")

    await repository.run("git branch -d side")
    await repository.run("git config user.name Me", sandbox="danger-full-access")
    ran = await repository.run("git branch --list side; git config user.name")

    assert (ran.output, ran.notes) == ("Me\n", "")
