import json
import os
import pty
import subprocess
import sys
import threading
from base64 import b64encode
from itertools import pairwise

import anyio
import pytest
from rich.cells import cell_len

from refold.runtime import AccessChoice, RefoldError, Session
from refold.runtime.trials import Limits, compare
from support.evals import fake_provider, leftovers, named, prompt_of
from support.sandboxed import require
from support.scripted_provider import HttpError, Reply, ToolCall
from support.user import DONE, KEY, shell
from support.workspaces import needs_git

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
    with fake_provider(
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
    assert "say nothing about a model's quality" in result["caveats"][0]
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
    with fake_provider(user, **MODELS):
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
    with fake_provider(user, **MODELS):
        right, wrong = compared(user, "right", "wrong").runs
    user.write("answer", f"mine\n{LINES}")
    before, log = user.files(), (user.home / f"sessions/{original}.jsonl").read_bytes()

    refused = user.run("compare", "--adopt", right.session).expect(1)
    assert "conflict: answer" in refused.err and user.files() == before
    assert (user.home / f"sessions/{original}.jsonl").read_bytes() == log

    user.write("answer", f"40\n{LINES}")

    async def meanwhile(session):
        return user.run("compare", "--adopt", right.session).expect(1)

    assert f"--adopt {right.session}" in on_session(user, original, meanwhile).err
    on_session(user, original, lambda session: session.adopt(right.session))
    on_session(user, original, lambda session: session.adopt(wrong.session))
    assert set(user.files()) == {"answer"} and user.read("answer") == f"7\n{LINES}"
    assert not on_session(user, original, lambda session: session.adopt(wrong.session)).changes


def test_an_adoption_that_was_killed_is_finished_and_later_turns_stay(user, original):
    user.work("Something else", [shell("touch later"), DONE], resume="last")
    before = user.files()
    with fake_provider(user, **MODELS):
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
    with fake_provider(user, **MODELS):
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
    with fake_provider(user, curious=reach) as lab:
        access = AccessChoice(hidden=("secret",))
        check = f"{reach}; env; sleep 60"
        [run] = compared(user, "curious", access=access, check=check, check_timeout_s=0.5).runs

    assert (run.outcome, run.why) == ("failed", "the check ran out of time")
    seen = run.check_output + lab.turns[-1].body.decode()
    assert "not for models" not in seen and KEY not in seen and user.files() == before


@needs_git
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_the_original_answer_is_out_of_reach_and_what_is_linked_is_not(user, backend):
    def as_user(script):
        subprocess.run(script, shell=True, check=True, cwd=user.project, env=user.env)

    require(backend)
    user.write("src/code.py", "print('the question')")
    user.write(".gitignore", "node_modules\ntools\n")
    user.write("node_modules/a/index.js", "a dependency\n")
    user.write("tools/bin/tool", "#!/bin/sh\necho a tool")
    site = user.root / "elsewhere/site-packages"
    commit = "git add -A && git -c user.name=a -c user.email=a@b commit -qm step"
    as_user(f"git init -q && {commit} && chmod +x tools/bin/tool")
    as_user(f"mkdir -p {site} && echo $PWD/src > {site}/project.pth")
    user.env |= {"PATH": f"{user.project}/tools/bin:{user.env['PATH']}", "PYTHONPATH": str(site)}
    user.work("Answer", [shell("echo \"print('SOL' + 'UTION') # SOL''UTION\" > src/code.py"), DONE])
    as_user(f"echo '# SOLUTION' >> src/code.py && {commit}")
    python = os.path.realpath(sys.executable)
    look = (
        f"cd {user.project}; cat src/code.py; git log -p; cd -; git status -s; git log --all -p; "
        "git cat-file --batch-all-objects --batch | grep -a SOLUTION; "
        f"cat node_modules/a/index.js; tool; {python} -c 'import sys; print(sys.path)'"
    )
    check = f"cat $(dirname {user.project}/x)/src/code.py {user.root}/./project/src/code.py; {look}"
    with fake_provider(user, f'sandbox_backend = "{backend}"', curious=look) as lab:
        [run] = compared(user, "curious", check=check).runs

    for seen in (run.check_output, lab.turns[-1].json()["messages"][-1]["content"]):
        assert "SOLUTION" not in seen and " M src" not in seen
        assert "the question" in seen and "a dependency\na tool" in seen
        assert "/files/project/src'" in seen


@needs_git
def test_a_point_before_the_first_commit_has_no_history(user, original):
    script = "git init -q && git add -A && git -c user.name=a -c user.email=a@b commit -qm later"
    subprocess.run(script, shell=True, check=True, cwd=user.project, env=user.env)
    with fake_provider(user, **MODELS):
        [run] = compared(user, "right", check="git cat-file --batch-all-objects --batch").runs

    assert (run.outcome, run.check_output) == ("passed", "")


def test_an_export_is_to_be_imported_first(user, original):
    user.run("export", original, "-o", "all.refold").expect()

    assert "refold import" in user.run("compare", "all.refold", "--model", "deepseek").expect(2).err


def test_full_permission_does_not_let_a_run_out_of_its_sandbox(user):
    user.ask("Look", [DONE], "--permission", "full").expect()
    leave = {"cmd": f"touch {user.project}/escaped", "outside_sandbox": True, "reason": "I must."}
    with fake_provider(user, bold=Reply(calls=[ToolCall("exec_command", leave)])):
        [run] = compared(user, "bold").runs

    assert run.approvals == 1 and not user.files()


def test_a_new_prompt_meets_the_files_as_they_are_now_and_every_model_gets_one_effort(user):
    user.work("Begin", [shell("touch first"), DONE], effort="low")
    user.write("since", "mine")
    with fake_provider(user, copier="cp since copy"):
        [run] = compared(user, "copier", prompt="Copy it").runs

    assert (
        run.changed == ("copy",) and user.events("model_switched")[-1]["model"]["effort"] == "low"
    )
    assert [c.path for c in on_session(user, "last", lambda s: s.adopt(run.session)).changes] == [
        "copy"
    ]


def test_a_prompt_is_sent_again_with_the_images_that_it_had(user):
    picture = b"\x89PNG\r\n\x1a\n as it was"
    user.write("shot.png", picture)
    user.work("Like @shot.png")
    (user.project / "shot.png").unlink()
    sight = (
        "[providers.lab.models.seeing]\nvision = true\n[providers.lab.models.blind]\nvision = false"
    )
    with fake_provider(user, sight, seeing=DONE) as lab:
        with pytest.raises(RefoldError, match="lab/blind cannot see"):
            compared(user, "seeing", "blind")
        compared(user, "seeing")

    assert [request.body.count(b64encode(picture)) for request in lab.turns] == [1]


def test_a_table_is_folded_to_fit_a_narrow_terminal(user, original):
    ours, theirs = pty.openpty()
    user.env |= {"COLUMNS": "40", "NO_COLOR": "1"}
    with fake_provider(user, 模型="true"):
        user.run("compare", *named("模型"), stdout=theirs).expect()
    lines = os.read(ours, 10_000).decode().splitlines()
    os.close(ours)
    os.close(theirs)

    parts = [(a, b) for a, b in pairwise(lines) if b.startswith("1  lab/")]
    assert len(parts) > 2 and all(len(a) == cell_len(b) <= 40 for a, b in parts)


def test_a_model_that_runs_out_of_time_is_told_from_a_provider_that_never_answers(user, original):
    with fake_provider(user, slow="sleep 60", silent=Reply(cut_after=0, stall_s=60)):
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
    with fake_provider(user, **MODELS) as lab, pytest.raises(RefoldError) as refusal:
        options = {"workspace": user.project, "environment": user.env, **options}
        anyio.run(lambda: compare("last", models, **options))

    assert complaint in str(refusal.value)
    assert not lab.requests and len(user.logs()) == 1
