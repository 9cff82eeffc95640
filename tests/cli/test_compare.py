import json
import os
import pty
import threading

import anyio
import pytest

from refold.runtime import AccessChoice, RefoldError, Session
from refold.runtime.trials import Limits, compare
from support.scripted_provider import HttpError, Reply
from support.trials import laboratory, leftovers, named, prompt_of
from support.user import DONE, KEY, shell

LINES = "".join(f"line {n}\n" for n in range(10))
MODELS = {
    "right": "sed -i s/41/42/ answer; echo new > added",
    "wrong": "sed -i s/41/7/ answer",
    "down": HttpError(503, "overloaded", {"Retry-After": "0"}),
}


@pytest.fixture
def original(user):
    """A session whose one turn is still in the workspace."""
    user.write("answer", f"41\n{LINES}")
    user.work("Fix the answer", [shell("sed -i s/41/40/ answer; touch attempt"), DONE])
    return user.log.stem


def compared(user, *models, session="last", **options):
    options = {"workspace": user.project, "environment": user.env, **options}
    return anyio.run(lambda: compare(session, [f"lab/{name}" for name in models], **options))


def on_session(user, session, work):
    async def run():
        async with Session(user.project, resume=session, environment=user.env) as opened:
            return await work(opened)

    return anyio.run(run)


def test_models_work_side_by_side_from_one_point_and_leave_the_project_alone(user, original):
    before, together = user.files(), threading.Barrier(2, timeout=60)

    def at_once(model):
        return lambda prompt: (together.wait(), MODELS[model])[1]

    check = "touch by-check; ls; grep -q 42 answer"
    with laboratory(
        user, right=at_once("right"), wrong=at_once("wrong"), down=MODELS["down"]
    ) as lab:
        models = named("right", "free/wrong", "down")
        run = user.run("compare", "last", "--at", "turn:1", *models, "--check", check, "--json")

    right, wrong, down = (result := run.expect(1).lines[0])["runs"]
    assert [each["outcome"] for each in (right, wrong, down)] == ["passed", "failed", "error"]
    assert (right["changed"], right["added"], right["removed"]) == (["added", "answer"], 2, 1)
    assert (right["usage"]["input"], right["usage"]["cache_read"]) == (2000, 500)
    assert (right["cost"], wrong["cost"]) == (0.02, None)
    assert wrong["check_output"] == "answer\nby-check\n" and "overloaded" in down["why"]
    assert "say nothing of a model's quality" in result["caveats"][0]
    assert {prompt_of(request) for request in lab.turns} == {"Fix the answer"}
    assert len({json.dumps(request.json()["tools"]) for request in lab.turns}) == 1
    assert user.files() == before and not leftovers(user)
    assert json.loads(user.run("status", "last", "--json").out)["session"] == original
    assert "+42" in user.run("diff", right["session"]).expect().out
    assert "by-check" in user.run("view", wrong["session"], "-o", "-").expect().out
    user.run("replay", right["session"]).expect()


def test_adoption_replaces_the_original_turn_keeps_the_users_edits_and_is_undone(user, original):
    user.write("answer", user.read("answer").replace("line 9", "mine"))
    before = user.files()
    with laboratory(user, **MODELS):
        arguments = *named("wrong", "right"), "--check", "grep -q 42 answer", "--adopt", "lab/right"
        run = user.run("compare", *arguments).expect()
    adopted = user.files()

    assert "in place of the earlier work" in run.out and "unknown" not in run.out
    assert user.read("answer") == f"42\n{LINES}".replace("line 9", "mine")
    assert set(adopted) == {"added", "answer"}
    assert "lab/right" in user.run("blame", "answer").expect().out
    user.run("undo").expect()
    assert user.files() == before
    on_session(user, "last", lambda session: session.rollback("redo"))
    assert user.files() == adopted
    _, requests = user.work("Go on", resume="last")
    assert b"adopted its work" in requests[0].body
    user.run("replay", original).expect()
    assert "the work of lab/right" in user.run("audit", original).expect().out


def test_a_result_is_adopted_later_and_a_conflict_writes_nothing(user, original):
    with laboratory(user, **MODELS):
        right, wrong = compared(user, "right", "wrong").runs
    user.write("answer", f"mine\n{LINES}")
    before, log = user.files(), (user.home / f"sessions/{original}.jsonl").read_bytes()

    refused = user.run("compare", "--adopt", right.session).expect(1)
    assert "conflict: answer" in refused.err and user.files() == before
    assert (user.home / f"sessions/{original}.jsonl").read_bytes() == log

    user.write("answer", f"40\n{LINES}")
    on_session(user, original, lambda session: session.adopt(right.session))
    on_session(user, original, lambda session: session.adopt(wrong.session))
    assert set(user.files()) == {"answer"} and user.read("answer") == f"7\n{LINES}"
    assert not on_session(user, original, lambda session: session.adopt(wrong.session)).changes


def test_an_adoption_that_was_killed_is_finished_and_later_turns_stay(user, original):
    user.work("Something else", [shell("touch later"), DONE], resume="last")
    before = user.files()
    with laboratory(user, **MODELS):
        [right] = compared(user, "right", at="turn:1").runs
    on_session(user, original, lambda session: session.adopt(right.session))
    adopted, log = user.files(), user.home / f"sessions/{original}.jsonl"
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:-1]))
    (user.project / "added").unlink()

    user.work("Go on", resume=original)
    assert user.files() == adopted and set(adopted) == {"added", "answer", "later"}
    for _ in range(2):
        on_session(user, original, lambda session: session.rollback("undo"))
    assert user.files() == before


def test_a_terminal_is_asked_which_to_adopt(user, original):
    ours, theirs = pty.openpty()
    os.write(ours, b"9\n1\n")
    with laboratory(user, **MODELS):
        user.run("compare", *named("right"), stdin=theirs, stdout=theirs).expect()
    os.close(ours)
    os.close(theirs)

    assert user.read("answer").startswith("42")


def test_runs_and_checks_are_confined_whatever_the_session_was(user):
    user.write("secret", "not for models")
    user.write(".env", f"OPENAI_API_KEY={KEY}-other")
    user.ask("Look", [DONE], "--sandbox", "danger-full-access").expect()
    before = user.files()
    reach = f"touch {user.project}/escaped; cat secret {user.project}/secret {user.project}/.env"
    with laboratory(user, curious=reach) as lab:
        access = AccessChoice(hidden=("secret",))
        check = f"{reach}; env; sleep 60"
        [run] = compared(user, "curious", access=access, check=check, check_timeout_s=0.5).runs

    assert (run.outcome, run.why) == ("failed", "the check ran out of time")
    seen = run.check_output + lab.turns[-1].body.decode()
    assert "not for models" not in seen and KEY not in seen and user.files() == before


def test_a_model_that_runs_out_of_time_is_told_from_a_provider_that_never_answers(user, original):
    with laboratory(user, slow="sleep 60", silent=Reply(cut_after=0, stall_s=60)):
        slow, silent = compared(user, "slow", "silent", limits=Limits(timeout_s=2.5)).runs

    assert (slow.outcome, slow.why, silent.outcome) == ("unchecked", "it ran out of time", "error")


@pytest.mark.parametrize(
    ("models", "options", "complaint"),
    [
        (["lab/right", "nobody/x"], {}, "no provider 'nobody'"),
        (["lab/right", "openai"], {}, "OPENAI_API_KEY is not set"),
        (["lab/right", "anthropic/clod"], {}, "not a model that refold knows"),
        (["free/right"], {"limits": Limits(max_cost=1)}, "price of free/right is unknown"),
        (["lab/right"], {"at": "3"}, "no prompt follows event 3"),
        (["lab/right"], {"check": " "}, "not a command"),
        ([], {}, "--model A"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(user, models, options, complaint):
    user.work("Hello")
    with laboratory(user, **MODELS) as lab, pytest.raises(RefoldError) as refusal:
        options = {"workspace": user.project, "environment": user.env, **options}
        anyio.run(lambda: compare("last", models, **options))

    assert complaint in str(refusal.value)
    assert not lab.requests and len(user.logs()) == 1
