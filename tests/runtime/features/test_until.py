import anyio

from refold.cli.actions.action import Prompt
from refold.cli.actions.table import ACTIONS
from support.approvals import opened
from support.rules import texts
from support.user import DONE, shell

CHECK = "echo ran >> log; cat answer; grep -qx 42 answer"


def test_the_agent_goes_on_until_the_check_passes(user):
    user.write("answer", "41\n")
    run = user.ask("Fix it.", [DONE, shell("echo 42 > answer"), DONE], "--until", CHECK).expect()

    assert CHECK in texts(run.requests[0].body, "user")[0]
    assert "Exit code: 1\n41" in texts(run.requests[1].body, "user")[-1]
    assert "The check failed (exit 1)" in run.err and "The check passed" in run.err
    user.run("replay", "last").expect()
    user.ask("Thanks.", [DONE], "--continue").expect()
    assert user.read("log") == "ran\nran\n"
    user.run("rollback", "last", "--to", "start").expect()
    assert list(user.files()) == ["answer"] and user.read("answer") == "41\n"


def test_the_budget_ends_it_and_the_check_survives_a_resume_but_not_an_import(user):
    script = [shell("touch a"), DONE, DONE]
    user.ask("Go.", script, "--until", "test -e b", "--max-steps", "2").expect(3)
    user.run("export", "last", "-o", user.root / "shared.zip").expect()
    user.ask("Go on.", [DONE, shell("touch b"), DONE], "--continue", "--max-steps", "9").expect()

    user.run("import", user.root / "shared.zip").expect()
    assert "The check" not in user.ask("Hello.", [DONE], "--continue").expect().err


def test_a_model_that_has_stopped_trying_ends_the_turn_with_a_failure(user):
    run = user.ask("Go.", [DONE] * 9, "--until", "false").expect(1)
    assert len(run.requests) == 3 and "`false` still fails" in run.err


def test_the_check_is_sandboxed(user):
    user.ask("Go.", [DONE] * 3, "--until", f"touch {user.root}/home/outside; false").expect(1)
    assert not (user.root / "home/outside").exists()


def test_the_slash_command_sets_and_removes_the_check(user):
    async def work():
        async with opened(user, []) as (session, _):
            action = ACTIONS["until"]
            started = await action.run(session, action.parse("pytest -k 'a b' --lf"))
            assert session.state.authority.until == "pytest -k 'a b' --lf"
            assert isinstance(started, Prompt)
            assert await action.run(session, action.parse("off")) is None
            assert not session.state.authority.until

    anyio.run(work)
