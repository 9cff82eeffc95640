import json
import shutil

import pytest

from refold.events.log.reader import LogReader
from refold.events.store.home import Home
from refold.runtime import Decision
from support.approvals import NO, YES, turn
from support.scripted_provider import Reply
from support.user import DONE, add_file, shell

PLAN = Reply(text="1. Add it.")


def modes(user, session="last"):
    return LogReader(Home(user.home).find(session, user.project)).state().authority


def tool_names(request):
    return [tool["name"] for tool in json.loads(request.body)["tools"]]


def test_a_flag_beats_the_session_which_beats_the_settings(user):
    user.configure('permission = "ask"\n')
    turn(user, network=True)
    user.configure('permission = "full"\n')
    turn(user, resume="last")
    assert (modes(user).access.permission, modes(user).access.network) == ("ask", True)
    assert not user.events("access_set")

    turn(user, resume="last", network=False)
    user.run("undo").expect(0)
    assert (modes(user).access.permission, modes(user).access.network) == ("ask", False)


def test_the_model_is_told_of_other_modes_once_and_of_their_end(user):
    assert turn(user).said == ["Go."]
    turn(user, resume="last", network=True)
    turn(user, resume="last")
    notes = [text for text in turn(user, resume="last", network=False).said if text != "Go."]

    assert len(notes) == 2 and "can use the network" in notes[0] and "as usual" in notes[1]


def test_a_fork_keeps_its_parents_modes_and_grants(user):
    grant = Decision(allowed=True, scope="session")
    turn(user, shell("true"), answers=[grant], permission="ask")
    parent = modes(user)

    assert modes(user, user.run("fork", "last").out.strip()) == parent and parent.grants


def test_a_fork_from_the_past_does_not_bring_back_what_was_taken_away(user):
    grant = Decision(allowed=True, scope="session")
    turn(user, shell("touch a"), answers=[grant], permission="ask")
    turn(user, resume="last", sandbox="read-only")
    user.run("grants", "revoke", "run(touch *)").expect(0)
    child = modes(user, user.run("fork", "last", "--at", "turn:2").out.strip())

    assert (child.access.sandbox, child.grants) == ("read-only", ())


@pytest.mark.parametrize("way", ["fork", "salvage", "import"])
def test_someone_elses_log_brings_no_modes_and_no_grants(user, way):
    grant = Decision(allowed=True, scope="session")
    turn(user, shell("touch a"), answers=[grant], permission="ask")
    turn(user, resume="last", permission="full", sandbox="danger-full-access", web=True)
    theirs = shutil.move(user.log, user.root / "theirs.jsonl")
    if way == "salvage":
        theirs.write_bytes(theirs.read_bytes().replace(b'"text":"Go."', b'"text":"Oh."', 1))
    user.configure('permission = "ask"\n')
    session = user.run(way, theirs).expect(0).out.strip()
    done = turn(user, shell("touch b"), resume=session)

    assert "needs approval" in done.results[-1] and list(user.files()) == ["a"]
    assert modes(user).access.sandbox == "workspace-write"
    assert "web_fetch" not in tool_names(done.requests[0])


@pytest.mark.parametrize("mode", [{"permission": "plan"}, {"sandbox": "read-only"}])
def test_plan_and_read_only_change_nothing(user, mode):
    user.write("a", "mine")
    done = turn(user, add_file("new"), shell("echo x > a"), shell("cat a"), **mode)

    assert list(user.files()) == ["a"] and done.results[2] == "Exit code: 0\nmine"
    assert "no file may change" in done.results[0] and "read-only" in done.results[1]


def test_an_accepted_plan_is_carried_out_in_the_earlier_mode(user):
    turn(user, permission="ask")
    refine = Decision(allowed=False, reason="Shorter.")
    steps = [Reply(text="A long plan."), PLAN, add_file("new")]
    done = turn(user, *steps, answers=[refine, YES, YES], resume="last", permission="plan")

    assert [question.kind for question in done.questions] == ["plan", "plan", "patch"]
    assert done.questions[1].subject == "1. Add it." and "Shorter." in done.said
    assert user.read("new") == "new\n" and modes(user).access.permission == "ask"
    assert (done.answer.text, done.answer.spent.steps) == ("Done.", 4)


def test_a_refused_plan_stays_in_plan_mode(user):
    done = turn(user, PLAN, answers=[NO], permission="plan")
    assert done.answer.text == "1. Add it." and modes(user).access.permission == "plan"


def test_a_headless_plan_says_how_to_go_on(user):
    run = user.ask("Plan.", [PLAN], "--permission", "plan").expect(0)
    assert f"--resume {user.log.stem} --permission auto" in run.err and run.out == "1. Add it.\n"


def test_the_tools_follow_the_harness_and_a_change_is_an_event(user):
    usual = tool_names(turn(user).requests[0])
    turn(user, resume="last", harness="safe", web=True)
    done = turn(user, resume="last")

    added = ["read_file", "list_files", "search_files", "language_diagnostics"]
    of_features = ["delegate", "search_code", "web_search", "web_fetch"]
    assert tool_names(done.requests[0]) == [*usual[:-1], *added, *of_features]
    assert len(user.events("tools_changed")) == 1
    seq = user.events("model_requested")[-1]["seq"]
    assert user.run("request", "last", "--at", str(seq)).out == done.requests[0].body.decode()


def test_the_settings_hide_paths_from_a_session_that_began_without_them(user):
    turn(user)
    user.write("keys/a", "TOP-SECRET")
    user.write("b", "TOP-SECRET")
    user.configure('hidden = ["keys"]\n[rules]\ndeny = ["read(b)"]\n')
    done = turn(user, shell("cat keys/a b"), add_file("keys/new"), resume="last", permission="full")

    assert "TOP-SECRET" not in done.results[0] and "hidden" in done.results[1]
    refused = user.ask("Go.", [DONE], "--sandbox", "danger-full-access").expect(2)
    assert "cannot be hidden" in refused.err


def test_an_extra_folder_is_written_by_commands_and_not_emptied_unasked(user):
    (extra := user.root / "extra").mkdir()
    steps = [add_file(extra / "a"), shell(f"touch {extra}/b"), shell(f"rm {extra}/b")]
    done = turn(user, *steps, writable=(str(extra),))

    assert "Use a command" in done.results[0] and "outside the project" in done.results[2]
    assert [path.name for path in extra.iterdir()] == ["b"]
