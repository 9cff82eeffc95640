import os
import socket

import anyio
import pytest

from refold.runtime import AccessChoice, Decision
from support.approvals import NO, YES, Answering, call, command, opened, turn
from support.rules import texts
from support.scripted_provider import Patch, Reply
from support.user import DONE, add_file, shell

pytestmark = pytest.mark.anyio


def decisions(user):
    return [(event["decision"], event["by"]) for event in user.events("approval_decided")]


def test_a_read_edit_and_test_loop_never_asks(user):
    user.write("old.py", "")
    steps = [
        shell("cat old.py", "ls"),
        add_file("new.py"),
        shell("rm old.py; sh -c 'test -s new.py'"),
    ]
    done = turn(user, *steps, answers=[])

    assert done.results[-1] == "Exit code: 0" and not decisions(user)


def test_without_a_terminal_it_is_denied_at_once_and_the_flag_is_named(user):
    script = [shell("touch made"), add_file("new"), DONE]
    run = user.ask("Go.", script, "--permission", "ask").expect(0)

    assert "--permission auto" in run.err and not user.files()
    assert all("needs approval" in text for text in texts(run.last_body, "result"))
    assert decisions(user) == [("denied", "headless")] * 2 and not user.events("tool_started")


def test_without_recording_auto_asks_before_an_ignored_folder_is_removed(user):
    user.configure("record_writes = false")
    user.write(".gitignore", "data/\n")
    user.write("data/precious", "mine")
    no = Decision(allowed=False, reason="Those are my results.")
    done = turn(user, shell("rm -rf data"), answers=[no])

    assert "data (ignored)" in done.questions[0].why and "Those are my results." in done.results[0]
    assert user.read("data/precious") == "mine" and decisions(user) == [("denied", "user")]


def test_once_asks_again_and_a_session_grant_lasts_until_it_is_revoked(user):
    touch, session = shell("touch a"), Decision(allowed=True, scope="session")
    first = turn(user, touch, touch, shell("touch b"), answers=[YES, session], permission="ask")
    turn(user, shell("touch c"), resume="last")
    listed = user.run("grants", "--json").lines[0]
    user.run("grants", "revoke", "run(touch *)").expect(0)
    turn(user, shell("touch d"), resume="last")

    assert first.questions[0].rules == ("run(touch *)",) and sorted(user.files()) == ["a", "b", "c"]
    assert [(row["rule"], row["scope"]) for row in listed] == [("run(touch *)", "session")]
    assert [by for _, by in decisions(user)] == ["user", "user", "grant", "grant", "headless"]
    assert "no grant" in user.run("grants", "revoke", "run(touch *)").expect(2).err


def test_always_stores_a_rule_that_other_sessions_use(user):
    user.configure('# mine\npermission = "ask"\n')
    always = Decision(allowed=True, scope="always")
    turn(user, shell("touch a"), shell("touch b"), answers=[always])
    turn(user, shell("touch c"))

    assert "run(touch *)" in user.run("grants").out and decisions(user) == [("allowed", "rule")]
    user.run("grants", "revoke", "run(touch *)").expect(0)
    turn(user, shell("touch d"))
    assert sorted(user.files()) == ["a", "b", "c"]
    assert (user.home / "config.toml").read_text().startswith("# mine\n")


async def test_a_grant_can_be_revoked_in_the_session(user):
    approver = Answering([Decision(allowed=True, scope="always"), NO])
    script = [shell("touch a"), DONE, shell("touch b"), DONE]
    async with opened(user, script, approver, permission="ask") as (session, _):
        await session.run("One.")
        session.revoke(*session.grants)
        await session.run("Two.")

    assert list(user.files()) == ["a"]


def test_an_edited_command_runs_in_the_models_place_unless_a_rule_denies_it(user):
    user.configure('[rules]\ndeny = ["run(mkdir *)"]\n')
    edits = [Decision(allowed=True, command=text) for text in ("touch mine", "mkdir denied")]
    done = turn(user, shell("touch theirs", "touch again"), answers=edits, permission="ask")

    assert list(user.files()) == ["mine"] and "This ran instead: touch mine" in done.results[0]
    assert [event["command"] for event in user.events("tool_started")] == ["touch mine"]


def test_a_patch_is_shown_as_a_diff_and_keeps_a_file_saved_while_it_waited(user):
    async def save_then_agree():
        user.write("a", "one\nmine\n")
        return YES

    user.write("a", "one\n")
    patch = Reply(
        calls=[Patch("*** Begin Patch\n*** Update File: a\n@@\n-one\n+two\n*** End Patch")]
    )
    done = turn(user, patch, patch, answers=[save_then_agree, YES], permission="ask")

    assert "-one\n+two\n" in done.questions[0].subject
    assert "changed while approval was pending" in done.results[0]
    assert user.read("a") == "two\nmine\n"


@pytest.mark.parametrize("step", [shell("touch a"), add_file("a")], ids=["command", "patch"])
def test_another_session_can_work_while_one_waits_for_approval(user, step):
    async def work_then_agree():
        with anyio.fail_after(30):
            async with opened(user, [shell("touch other"), DONE]) as (other, _):
                await other.run("Go.")
        return YES

    turn(user, step, answers=[work_then_agree], permission="ask")
    assert sorted(user.files()) == ["a", "other"]


async def test_an_interrupt_during_an_approval_leaves_a_valid_history(user):
    async def interrupt():
        session.interrupt()
        await anyio.sleep_forever()

    script = [shell("touch a", "touch b"), DONE]
    async with opened(user, script, Answering([interrupt]), permission="ask") as (session, sent):
        assert (await session.run("One.")).reason == "interrupted"
        await session.run("Two.")

    assert [text[:7] for text in texts(sent[-1].body, "result")] == ["Not run"] * 2
    assert not user.files()


def test_a_kill_during_an_approval_leaves_a_valid_history(user):
    async def die():
        os._exit(0)

    if not (child := os.fork()):
        try:
            turn(user, add_file("a"), answers=[die], permission="ask")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

    assert turn(user, resume="last").results[0].startswith("Not run") and not user.files()


def test_only_the_user_or_full_lets_a_command_leave_the_sandbox(user):
    user.configure('[rules]\nallow = ["run(*)"]\n')
    outside = user.root / "home" / "outside"
    leave = command(f"echo x >> {outside}", outside_sandbox=True, reason="It is a cache.")
    turn(user, leave)
    turn(user, leave, permission="plan")
    assert not outside.exists()

    done = turn(user, leave, leave, answers=[Decision(allowed=True, scope="always"), NO])
    assert outside.read_text() == "x\n" and done.questions[1].kind == "leave sandbox"
    assert "It is a cache." in done.questions[0].why
    assert user.events("tool_started")[0]["confinement"]["mode"] == "danger-full-access"

    turn(user, leave, permission="full")
    assert outside.read_text() == "x\nx\n" and decisions(user) == [("allowed", "mode")]
    turn(user, leave, permission="full", hidden=("secret",))
    assert decisions(user) == [("denied", "headless")]


def test_one_approval_lets_one_command_write_a_folder_and_undo_still_covers_the_project(user):
    modules = user.root / "modules"
    modules.mkdir()
    user.keep(".ssh/key", "s3cret")
    (user.project / "link").symlink_to(modules)
    write = "cat ~/.ssh/key; echo x | tee -a own ../modules/a"
    asking = command(write, writable=["link", "."], network=True, reason="For the cache.")

    headless, planning = turn(user, asking), turn(user, asking, permission="plan")
    missing = turn(user, command(write, writable=["../nope"]))
    done = turn(user, asking, command("echo y >> ../modules/a"), answers=[YES])

    assert f"--writable {modules} with --network" in headless.results[0]
    assert "Denied" in planning.results[0] and "no folder '../nope'" in missing.results[0]
    [question] = done.questions
    assert question.kind == "write outside" and not question.rules
    assert str(modules) in question.why and "the network" in question.why
    assert (modules / "a").read_text() == "x\n" and "s3cret" not in done.results[0]
    assert user.events("tool_started")[0]["confinement"]["writable"] == [str(modules)]
    undone = user.run("undo").expect()
    assert "outside the project" in undone.out + undone.err and "own" not in user.files()


def test_the_network_is_granted_to_one_command(user):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        asking = command(connect, network=True)
        done = turn(user, asking, command(connect), answers=[YES])
        headless = user.ask("Go.", [asking, DONE])
        allowed = user.ask("Go.", [asking, DONE], "--network")

    assert [text[:12] for text in done.results] == ["Exit code: 0", "Exit code: 1"]
    assert "--network" in headless.err and texts(allowed.last_body, "result") == ["Exit code: 0"]


def test_approved_pruning_works(user):
    identity = "-c user.name=a -c user.email=a@example.com"
    setup = f"git init -q && git {identity} commit -q --allow-empty -m one && git branch old"
    assert os.system(f"cd {user.project} && {setup}") == 0
    done = turn(user, shell("git branch -D old"), answers=[YES])

    assert "prunes" in done.questions[0].why and "Deleted branch old" in done.results[0]


def test_an_edit_through_a_link_is_judged_on_its_target(user):
    user.configure('[rules]\ndeny = ["edit(locked)"]\n')
    user.write("locked", "one\n")
    (user.project / "link").symlink_to("locked")
    patch = Patch("*** Begin Patch\n*** Update File: link\n@@\n-one\n+two\n*** End Patch")
    done = turn(user, Reply(calls=[patch]), shell("echo two > link"))

    assert all("edit(locked)" in text for text in done.results) and user.read("locked") == "one\n"


def test_a_tool_can_be_denied_by_name(user):
    user.configure('[rules]\ndeny = ["tool(recall)"]\n')
    assert "tool(recall)" in turn(user, call("recall", query="x"), permission="full").results[0]


async def test_a_patch_approved_after_a_switch_to_plan_mode_is_not_applied(user):
    async def switch_then_agree():
        session.set_access(AccessChoice(permission="plan"))
        return YES

    approver = Answering([switch_then_agree, NO])
    async with opened(user, [add_file("a"), DONE], approver, permission="ask") as (session, sent):
        await session.run("Go.")

    assert not user.files() and "Plan mode" in texts(sent[-1].body, "user")[-1]


def test_a_malformed_rule_stops_before_any_session_starts(user):
    user.configure('[rules]\n\ndeny = ["rm -rf"]\n')
    assert "config.toml, line 3" in user.ask("Go.").expect(2).err and not user.logs()


def test_a_turn_that_repeats_one_failing_call_ends_with_an_explanation(user):
    run = user.ask("Go.", [shell("false") for _ in range(9)]).expect(1)
    varied = [shell("false") for _ in range(4)] + [shell("true"), shell("false")]

    assert "same failing exec_command call 5 times" in run.err and len(run.requests) == 5
    assert turn(user, *varied, resume="last").answer.reason == "done"


def test_in_a_folder_over_the_caps_every_unrecorded_command_is_asked_about(user):
    user.configure("record_writes = false")
    for number in range(104):
        with (user.project / f"sparse{number}").open("wb") as file:
            file.truncate(20 * 2**20)

    done = turn(user, command("touch a"), add_file("b"), command("touch c"), answers=[NO, YES])

    assert [question.kind for question in done.questions] == ["command", "command"]
    assert all("too large" in question.why for question in done.questions)
    assert [name for name in "abc" if (user.project / name).exists()] == ["b", "c"]
