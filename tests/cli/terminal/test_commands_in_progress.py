from support.terminal import terminal
from support.user import DONE, shell


def test_ctrl_b_sends_the_running_command_to_the_background(user):
    with terminal(user, [shell("echo sta$((1))rt; sleep 300"), DONE]) as t:
        t.send("Go.")
        t.see("sta1rt")
        t.press("\x02")
        t.see("· 1 job")
    assert user.events("tool_finished")[0]["yielded"] == "user"


def test_until_starts_the_work_and_shows_each_check(user):
    with terminal(user, [DONE, shell("touch made"), DONE]) as t:
        t.send("/until test -e made")
        t.see("The check failed (exit 1)")
        t.see("The check passed")
