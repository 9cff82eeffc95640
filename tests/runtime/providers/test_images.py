import os
import random
from base64 import b64decode, b64encode
from io import BytesIO

import anyio
import pytest
from PIL import Image

from refold.events.errors import UsageError
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.store.home import Home
from refold.runtime.providers.image_scaling import MAX_BYTES, scaled_to_fit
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
        ("@huge.png", "over 32 MB"),
        (" ".join(f"@{n}.png" for n in range(21)), "at most 20 images"),
    ],
)
def test_an_image_that_cannot_be_sent_stops_the_prompt(user, prompt, complaint):
    os.mkfifo(user.project / "pipe.png")
    user.write("text.png", "Hello.")
    user.write("huge.png", PNG)
    os.truncate(user.project / "huge.png", MAX_IMAGE_BYTES + 1)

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


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def test_a_full_page_screenshot_is_scaled_down_and_a_small_image_is_sent_as_it_is(user):
    user.write("page.png", saved(Image.new("RGB", (900, 9000), "red")))
    user.write("icon.gif", icon := saved(Image.new("P", (9, 9)), "GIF"))
    page, sent_icon = map(b64decode, texts(user.work("@page.png @icon.gif")[1][0].body, "image"))

    assert Image.open(BytesIO(page)).size == (200, 2000) and sent_icon == icon


def test_a_photo_keeps_its_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6  # Turned by a quarter.
    photo = saved(Image.new("RGB", (4000, 1000)), "JPEG", exif=exif)
    assert Image.open(BytesIO(scaled_to_fit(photo))).size == (500, 2000)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "I;16"])
def test_every_kind_of_png_keeps_its_shades(mode):
    grey = Image.new("I;16", (2100, 9), 2**15) if mode == "I;16" else Image.new("L", (2100, 9), 128)
    scaled = Image.open(
        BytesIO(scaled_to_fit(saved(grey if mode == "I;16" else grey.convert(mode))))
    )
    assert scaled.width == 2000 and 100 < scaled.convert("L").resize((1, 1)).getpixel((0, 0)) < 156


def test_an_image_that_is_too_many_bytes_is_compressed():
    noise = Image.frombytes("RGB", (1200, 1200), random.Random(0).randbytes(3 * 1200**2))
    assert len(scaled_to_fit(original := saved(noise))) < MAX_BYTES < len(original)


def test_an_image_that_cannot_be_scaled_says_why():
    with pytest.raises(ValueError, match="is damaged"):
        scaled_to_fit(saved(Image.new("RGB", (3000, 9)))[:60])
    with pytest.raises(ValueError, match="100 million pixels"):
        scaled_to_fit(saved(Image.new("1", (11_000, 11_000))))


def test_only_a_rejected_image_is_left_out_even_after_a_resume(user):
    user.write("bad.png", PNG + b"bad")
    user.write("new.png", PNG + b"new")
    user.work("See @shot.png")
    _, requests = user.work("See @bad.png", [HttpError(400, "Invalid image"), DONE], resume="last")
    requests += user.work("See @new.png", resume="last")[1]

    sent = [[b64decode(each)[len(PNG) :] for each in texts(r.body, "image")] for r in requests]
    assert sent == [[b"", b"bad"], [b""], [b"", b"new"]]
