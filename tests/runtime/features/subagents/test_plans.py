import anyio
import pytest

from refold.runtime import AccessChoice, Decision
from refold.runtime.features.subagents import prompts
from support.approvals import NO, YES, Answering, command, opened
from support.team import TeamScript, delegate, events_of, outcomes, says, work
from support.terminal import ESC, terminal
from support.user import DONE, add_file, shell

GRAPH = delegate(("implementer", "Make it", "make"), ("tester", "Test it", "test", ["make"]))
APPROVED = says("APPROVED")


def crew():
    return {"Make it": [add_file("a.txt", "a"), DONE], "Test it": [shell("cat a.txt"), DONE]}


def test_a_headless_plan_is_printed_and_run(user):
    script = TeamScript([GRAPH, DONE], crew())
    run = user.ask("/plan add a", script).expect()

    assert "[test] tester, after make: Test it" in run.err
    assert user.read("a.txt") == "a\n" and "graph of tasks" in script.told()


def test_in_plan_mode_a_headless_plan_changes_nothing(user):
    script = TeamScript([GRAPH, DONE], crew())
    user.ask("/plan add a", script, "--permission", "plan").expect()
    assert user.files() == {} and not script.requests["Make it"]


@pytest.mark.parametrize("order", ["/plan", "/team "])
def test_an_order_without_a_task_is_refused(user, order):
    assert "name the task" in user.ask(order).expect(2).err


def test_nothing_changes_before_the_user_has_amended_and_accepted_the_graph(user):
    wrong = delegate(("implementer", "Wrong", "wrong"))
    script = TeamScript([shell("touch early.txt"), wrong, GRAPH, DONE], crew())
    approver = Answering([Decision(allowed=False, reason="also test it"), YES])

    session = work(user, script, "/plan add a", approver=approver)

    assert list(user.files()) == ["a.txt"] and "also test it" in script.told()
    assert "[test] tester, after make\n  Test it" in approver.questions[1].subject
    assert events_of(user, session, "access_set")[-1]["access"]["permission"] == "auto"


def test_a_cancelled_plan_ends_the_turn_and_replays(user):
    script = TeamScript([GRAPH], crew())
    session = work(user, script, "/plan add a", approver=Answering([NO]))

    assert events_of(user, session, "turn_ended")[0]["reason"] == "interrupted"
    assert len(user.logs()) == 1 and len(script.requests[None]) == 1
    user.run("replay", session).expect()


def test_after_a_failure_the_new_plan_is_put_to_the_user_too(user):
    first = delegate(("implementer", "Hard way"))
    script = TeamScript([first, GRAPH, DONE], crew() | {"Hard way": [says("FAILED: no")]})
    approver = Answering([YES, YES])

    work(user, script, "/plan add a", approver=approver)

    assert len(approver.questions) == 2 and user.read("a.txt") == "a\n"


def test_a_reviewer_sees_the_work_before_it_is_merged_and_can_send_it_back(user):
    def look():
        assert user.files() == {}
        return shell("cat a.txt")

    script = TeamScript(
        [delegate(("implementer", "Make it", "make")), DONE],
        {
            "Make it": [add_file("a.txt", "draft"), DONE, shell("echo final > a.txt"), DONE],
            "Review this": [look, says("**REJECTED**: it is a draft"), APPROVED],
        },
    )
    user.ask("/team add a", script).expect()

    assert user.read("a.txt") == "final\n"
    assert b"Exit code: 0\\ndraft" in script.requests["Review this"][1].body
    assert "it is a draft" in script.told("Make it") and "+final" in script.told("Review this")
    assert "reviewer approved" in script.told()


def test_a_step_is_sent_back_twice_at_most(user):
    script = TeamScript(
        [delegate(("implementer", "Make it")), DONE],
        {
            "Make it": [add_file("a.txt", "a"), DONE, DONE, DONE],
            "Review this": [says('{"approved": false, "issues": ["ugly"]}')] * 9,
        },
    )
    session = work(user, script, "/team add a")

    assert (len(script.requests["Make it"]), len(script.requests["Review this"])) == (4, 3)
    assert outcomes(user, session)["1"] == "applied"
    assert "still objects" in script.told() and "ugly" in script.told()


def test_a_subagents_question_names_its_task_and_a_grant_serves_the_next(user):
    tasks = [("tester", "First", "one"), ("tester", "Second", "two", ["one"])]
    crew = {name: [command("curl --version", network=True), DONE] for name in ("First", "Second")}
    approver = Answering([Decision(allowed=True, scope="session")])
    script = TeamScript([delegate(*tasks), DONE], crew)

    work(user, script, approver=approver)

    assert ["task one" in question.why for question in approver.questions] == [True]
    assert "Denied" not in script.told("Second")


def test_in_ask_mode_the_merge_is_asked_for_too(user):
    approver = Answering([YES, NO])
    script = TeamScript([delegate(("implementer", "Make it")), DONE], crew())

    session = work(user, script, approver=approver, access=AccessChoice(permission="ask"))

    assert [question.kind for question in approver.questions] == ["patch", "patch"]
    assert outcomes(user, session) == {"1": "denied"} and user.files() == {}


def test_subagents_follow_the_user_into_plan_mode(user):
    async def turn():
        def narrow(event, line, state):
            if type(event).__name__ == "TaskStepped" and session.access.permission != "plan":
                session.set_access(AccessChoice(permission="plan"))

        async with opened(user, script, listeners=[narrow]) as (session, _):
            await session.run("go")

    script = TeamScript([delegate(("implementer", "Make it")), DONE], crew())
    anyio.run(turn)
    assert "no file may change in plan mode" in script.told("Make it") and user.files() == {}


def test_the_terminal_tells_of_stopped_tasks_without_the_advice_for_the_model(user):
    script = TeamScript([GRAPH, DONE], {"Make it": [shell("sleep 300")]})
    with terminal(user, script) as screen:
        screen.send("/team add a")
        screen.choose("Yes")
        screen.see("$ sleep 300")
        screen.press(ESC)
        screen.see("[test] stopped: It was interrupted. It had not begun.")
        screen.see("Stopped.")
    assert "Call delegate" not in screen.text and "The user" not in screen.text


def test_the_terminal_shows_the_graph_asks_and_shows_the_work_live(user):
    waits = shell(f"until [ -e {user.root}/go ]; do sleep 0.05; done")
    user.env["SHOWN_TO_COMMANDS"] = str(user.root)
    script = TeamScript(
        [GRAPH, DONE],
        {"Make it": [add_file("a.txt", "a"), DONE], "Test it": [waits, DONE]}
        | {"Review this": [APPROVED]},
    )
    with terminal(user, script) as screen:
        screen.send("/team add a")
        screen.see("[test] tester, after make")
        screen.choose("Yes")
        screen.see("test (tester) $ until")
        screen.see("1 of 2 tasks ended")
        (user.root / "go").touch()
        screen.see("Added a.txt")
        screen.idle()
        assert screen.text.count("/team add a") == 1
    assert user.read("a.txt") == "a\n"


@pytest.mark.parametrize(
    ("review", "verdict"),
    [
        ("APPROVED\nRejected: one idea of mine.", True),
        ("I read it all.\n\n**Final verdict:** approve", True),
        ("LGTM!", True),
        ("结论：通过。", True),
        ('```json\n{"approved": false}\n```', False),
        ("## Review\nVerdict: rejected\n- a bug", False),
        ("Changes requested: add a test", False),
        ("审查不通过：缺少测试", False),
        ("Rejection of empty input works now.\nAPPROVED", True),
        ("Approve only after the crash is fixed", None),
        ("APPROVED? Not with this bug.", None),
        ("通过阅读代码，我发现一个错误", None),
        ("Either:\nAPPROVED\nREJECTED", None),
    ],
)
def test_a_verdict_is_read_however_it_is_worded_and_never_guessed(review, verdict):
    assert prompts.approves(review) is verdict


def test_a_failure_is_told_from_a_report_that_quotes_one():
    failures = ["Failed: no disk", "Status: FAILED", "## Report\n\nFAILED", "失败：没有权限"]
    others = ["Fixed.\nFAILED test_a before", "Failed logins now lock it", "失败的测试已修复"]
    assert list(filter(prompts.admits_failure, failures + others)) == failures


def test_a_reviewer_who_gives_no_verdict_is_asked_for_one(user):
    script = TeamScript(
        [delegate(("implementer", "Make it")), DONE],
        {
            "Make it": [add_file("a.txt", "a"), DONE, shell("echo b > a.txt"), DONE],
            "Review this": [says("I can't accept: it must be b."), says("REJECTED"), APPROVED],
        },
    )
    work(user, script, "/team add a")
    assert user.read("a.txt") == "b\n" and "it must be b" in script.told("Make it")


def test_a_team_is_reviewed_also_after_a_plan_in_prose(user):
    lead = [says("I would add a."), delegate(("implementer", "Make it")), DONE]
    script = TeamScript(lead, crew() | {"Review this": [APPROVED]})
    work(user, script, "/team add a", approver=Answering([YES, YES]))
    assert "reviewer approved" in script.told()
