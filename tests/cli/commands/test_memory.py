import json

from refold.runtime.memory import Memories
from support.terminal import terminal
from support.user import DONE

FACT = "Staging listens on 5433"


def test_a_fact_is_saved_recalled_audited_and_forgotten_and_its_session_still_replays(user):
    saved = json.loads(user.run("memory", "add", FACT, "--json").expect().out)
    assert json.loads(user.run("memory", "search", "staging", "--json").out) == [saved]
    assert f"{saved['id']}  {FACT}" in user.run("memory", "list").out

    run = user.ask("Connect to staging").expect()
    assert FACT.encode() in run.last_body and f"Recalled [{saved['id']}] {FACT}" in run.err
    assert "refold purge" in user.run("memory", "forget", saved["id"]).expect().out

    assert f"recalled [{saved['id']}] {FACT}" in user.run("audit").out
    assert FACT in user.run("export", "--markdown").out
    user.run("replay").expect()


def test_purge_takes_a_secret_out_of_memory_and_keeps_the_rest(user):
    memories = Memories(user.project, environment=user.env)
    memories.add("The staging password is Hunter2secret")
    user.work("Connect to staging")

    assert "memories.jsonl" in user.run("purge", "last", input=b"Hunter2secret").expect().out

    assert b"hunter2secret" not in user.stored().lower()
    assert memories.search("staging")[0].text.startswith("The staging password is [masked")
    user.run("replay").expect()


def test_a_run_with_no_memories_loads_none_of_it_whatever_the_project_holds(user):
    planted = json.dumps({"id": "0123abcd", "text": FACT, "project": None, "always": True})
    user.write(".refold/memory/memories.jsonl", planted)
    user.write(".env", f"REFOLD_HOME={user.project}/.refold")

    run = user.ask("Connect to staging", env=user.env | {"PYTHONPROFILEIMPORTTIME": "1"}).expect()

    assert (
        "refold.runtime.session.session" in run.err
        and "refold.runtime.features.memory" not in run.err
    )
    assert FACT.encode() not in run.last_body


def test_facts_are_saved_shown_and_forgotten_from_the_terminal(user):
    with terminal(user, [DONE]) as t:
        t.send("/save --user 数据库端口是 5433, don't guess")
        t.see("for every project")
        t.send("连接数据库")
        t.see("Recalled [")
        t.see("Done.")
        t.idle()
        [memory] = Memories(user.project, environment=user.env).all()
        t.send("/memory")
        t.see("For every project:")
        t.send(f"/memory forget {memory.id}")
        t.see("Forgot 1 memory")
        t.leave()

    assert memory.text == "数据库端口是 5433, don't guess"
