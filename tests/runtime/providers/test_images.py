import os
from base64 import b64encode

import anyio
import pytest

from refold.events.errors import UsageError
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.store.home import Home
from refold.runtime.tools.images import MAX_IMAGE_BYTES
from support.rules import WIRES, texts
from support.scripted_provider import HttpError, ScriptedProvider
from support.strict_hosts import PNG
from support.user import DONE

ENCODED = b64encode(PNG).decode()
TEXT_ONLY = "deepseek/deepseek-v4-pro"


@pytest.fixture(autouse=True)
def _screenshot(user):
    user.write("shot.png", PNG)


@pytest.mark.parametrize("wire", WIRES)
def test_an_image_is_stored_once_and_outlives_its_file(user, wire):
    (user.root / "outside.png").write_bytes(PNG)
    user.work("What is in @../outside.png?", transport=wire)
    (user.root / "outside.png").unlink()
    _, [request] = user.work("And in @shot.png, or @shot.png?", resume="last")
    events = list(LogReader(user.log))
    logged = events[user.events("model_requested")[-1]["seq"] - 1]

    assert texts(request.body, "image") == [ENCODED] * 2
    assert ENCODED.encode() not in user.stored()
    assert len({event["images"][0]["blob"] for event in user.events("user_message")}) == 1
    assert rebuild(events, logged, Home(user.home).blobs) == request.body


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        ('See @"my shot.PNG".', 1),
        (r"(see @my\ shot.PNG)", 1),
        ("@~/home.png and @shot.png", 2),
        ("Mail me@shot.png about logo@2x.png, @property and @shot.png.bak", 0),
        ("Why?\n\n<stdin>\n@shot.png\n</stdin>", 0),
        ("```\n@shot.png\n```", 0),
        ("````\n```\n@shot.png\n````", 0),
    ],
)
def test_only_what_the_user_attaches_is_sent(user, monkeypatch, prompt, count):
    monkeypatch.setenv("HOME", user.env["HOME"])
    (user.home.parent / "home.png").write_bytes(PNG)
    user.write("my shot.PNG", PNG)

    assert len(texts(user.work(prompt)[1][0].body, "image")) == count


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("@gone.png", "there is no image"),
        ("@pipe.png", "there is no image"),
        ("@nul\0.png", "there is no image"),
        ("@text.png", "not a PNG"),
        ("@huge.png", "over 5 MB"),
        (" ".join(f"@{n}.png" for n in range(21)), "at most 20 images"),
    ],
)
def test_an_image_that_cannot_be_sent_stops_the_prompt(user, prompt, complaint):
    os.mkfifo(user.project / "pipe.png")
    user.write("text.png", "Hello.")
    user.write("huge.png", PNG.ljust(MAX_IMAGE_BYTES + 1))

    with pytest.raises(UsageError, match=complaint):
        user.work(prompt)
    assert user.events("user_message") == []


def test_a_text_only_model_refuses_a_new_image_and_is_told_of_an_old_one(user):
    user.work("See @shot.png")
    _, [request] = user.work("Go on.", resume="last", model=TEXT_ONLY)

    assert texts(request.body, "image") == [] and b"shot.png cannot be shown" in request.body
    with pytest.raises(UsageError, match="cannot see images"):
        user.work("See @shot.png", resume="last")


def test_a_server_that_refuses_an_image_does_not_leave_the_session_stuck(user):
    refusal = HttpError(400, "image input is not supported", {"retry-after-ms": "1"})
    answer, requests = user.work("See @shot.png", [refusal, DONE], model="llamacpp")

    assert answer.reason == "done"
    assert [len(texts(request.body, "image")) for request in requests] == [1, 0]


@pytest.mark.parametrize("loss", ["excluded", "deleted"])
def test_a_session_goes_on_without_an_image_that_is_gone(user, loss):
    user.work("See @shot.png")
    [message] = user.events("user_message")

    async def exclude():
        async with user.session(server, resume="last") as session:
            await session.exclude(message["seq"])

    if loss == "excluded":
        with ScriptedProvider([]) as server:
            anyio.run(exclude)
    else:
        Home(user.home).blobs.erase({message["images"][0]["blob"]})
    answer, [request] = user.work("Go on.", resume="last")

    assert answer.reason == "done" and texts(request.body, "image") == []
