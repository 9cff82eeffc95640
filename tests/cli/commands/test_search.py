import json

import pytest

from support.approvals import call, turn
from support.terminal import terminal
from support.user import wait_until


@pytest.fixture(autouse=True)
def project(user):
    user.env["REFOLD_EMBEDDING_MODEL"] = "off"
    user.write("zoo.py", "def feed_animals():\n    ring('\x1b[2J')\n\nfeed_animals()\n")
    user.write("private/diet.py", "def feed_animals(): ...")


def test_search_and_graph_print_text_or_json(user):
    text = user.run("search", "ring", "bell").expect().out
    graph = json.loads(user.run("graph", "feed_animals", "--json").expect().out)

    assert text.startswith("zoo.py:1-2  feed_animals\n     1  def feed") and "\x1b" not in text
    assert graph["callers"] == [{"path": "zoo.py", "line": 4, "name": ""}]


def test_the_model_searches_in_plan_mode_and_never_sees_what_the_session_hides(user):
    user.run("index").expect()
    searches = call("search_code", query="feeding"), call("search_code", query="")

    found, refused = turn(
        user, *searches, harness="safe", permission="plan", hidden=("private",)
    ).results

    assert "zoo.py:1-2  feed_animals" in found and "diet" not in found
    assert "give a query" in refused


def test_the_terminal_has_both_commands(user):
    with terminal(user) as screen:
        screen.send("/search animal feeding")
        screen.see("zoo.py:1-2")
        screen.idle()
        screen.send("/graph ring")
        screen.see("Matched by name")
        assert "zoo.py:2  feed_animals" in screen.text and not screen.requests


def test_a_purge_leaves_no_piece_of_the_secret_in_an_index(user):
    user.write("notes.txt", "the code word is Xylophone_Quagga")
    turn(user, call("search_code", query="code word"), harness="safe")
    user.write("notes.txt", "gone")
    user.run("index").expect()

    user.run("purge", "last", "--secret", "Xylophone_Quagga", "--yes").expect()

    assert not list(user.home.glob("cache/index/*/index.sqlite*"))
    assert b"quagga" not in user.stored().lower()


def test_a_build_that_is_killed_is_finished_by_the_next_search(user):
    for number in range(300):
        user.write(f"f{number}.py", "def f():\n    apple()\n" * 5)
    with user.start("index") as process:
        wait_until(lambda: sum(p.stat().st_size for p in user.home.rglob("*.sqlite")) > 0)
        process.kill()

    graph = json.loads(user.run("graph", "apple", "--json").expect().out)

    assert len(graph["callers"]) + graph["left_out"] == 1500
