import hashlib

import pytest

from support.rules import WIRES
from support.scripted_provider import Reply, ScriptedProvider
from support.strict_hosts import PNG
from support.user import DONE, shell


@pytest.mark.parametrize("wire", WIRES)
def test_each_request_is_printed_byte_for_byte(user, wire):
    prompt = "naïve \u2028 \x9b 你好 " * 9
    _, sent = user.work(prompt, [shell("seq 9000"), DONE], transport=wire)

    for request, logged in zip(sent, user.events("model_requested"), strict=True):
        assert user.run("request", "--at", str(logged["seq"])).out.encode() == request.body


def test_a_past_request_has_the_rules_of_its_time(user):
    user.write("AGENTS.md", "The old rule.")
    _, [sent] = user.work("one")
    user.write("AGENTS.md", "The new rule.")
    user.work("two", resume="last")

    assert b"The old rule." in sent.body
    assert user.run("request", "--at", "turn:1").out.encode() == sent.body


def test_a_turn_means_its_first_request_and_no_point_the_last(user):
    _, first = user.work("one")
    _, second = user.work("two", [shell("true"), DONE], resume="last")

    assert user.run("request", "--at", "start").out.encode() == first[0].body
    assert user.run("request", "last", "--at", "turn:2").out.encode() == second[0].body
    last = user.run("request", "--json").lines[0]
    assert last["body"].encode() == second[1].body
    assert last["sha256"] == hashlib.sha256(second[1].body).hexdigest()


def test_another_event_names_the_requests_around_it(user):
    user.work("one", [shell("true"), DONE])
    before, after = (event["seq"] for event in user.events("model_requested"))

    assert (
        f"--at {before} or --at {after}"
        in user.run("request", "--at", str(before + 1)).expect(2).err
    )
    assert "no event 999" in user.run("request", "--at", "999").expect(2).err


def test_a_diff_shows_what_was_added_to_an_unbroken_prefix(user):
    user.work("one", [shell("printf 'a\\nb\\n'"), DONE])
    first = user.events("model_requested")[0]["seq"]

    out = user.run("request", "--diff").expect().out

    assert "+      | a\n+      | b\n" in out
    assert f"extends {first}:" in out
    assert "is the session's first" in user.run("request", "--diff", "--at", "start").out


def undo(user):
    user.run("undo").expect()


def exclude(user):
    user.run("exclude", "last", str(user.events("user_message")[0]["seq"])).expect()


def compact(user):
    with ScriptedProvider([Reply(text="A summary.")]) as provider:
        user.run("compact", "--base-url", provider.url).expect()


@pytest.mark.parametrize(
    ("act", "choice", "reasons"),
    [
        (undo, {}, ["undo moved the conversation to event"]),
        (exclude, {}, ["was excluded"]),
        (compact, {}, ["a summary replaced the older history"]),
        # This model takes no images, so it is not offered read_image.
        (
            None,
            {"model": "deepseek/deepseek-v4-pro"},
            ["became deepseek/deepseek-v4-pro", "tools changed"],
        ),
        (None, {"transport": "chat"}, ["(chat, effort max)"]),
    ],
)
def test_a_break_in_the_prefix_is_explained(user, act, choice, reasons):
    user.work("one", [shell("seq 100"), DONE])
    if act:
        act(user)
    user.work("two", resume="last", **choice)

    change = user.run("request", "--diff", "--json").expect().lines[0]

    assert not change["extends"]
    for expected, given in zip(reasons, change["reasons"], strict=True):
        assert expected in given


def test_a_request_with_an_image_is_rebuilt_and_replayed(user):
    user.write("a.png", PNG)
    sent = user.ask("Look at @a.png").expect().last_body

    assert user.run("request").expect().out.encode() == sent
    user.run("replay", "--strict").expect()
