"""What a worker prepares from the unredacted log changes nothing in the page."""

import click
import msgspec
import pytest

from refold.cli.html.render import read_session
from support.exports import TOKEN
from support.scripted_provider import Reply
from support.user import shell


@pytest.mark.parametrize("written", ["harmless", TOKEN])
def test_the_page_is_the_same_with_a_worker(user, monkeypatch, written):
    user.write("app.py", "one\n")
    commands = shell("echo two >> app.py", f"echo {written} > new.py")
    user.work("Go.", [Reply(text="**Two** steps.", calls=commands.calls), Reply(text=f"*{TOKEN}*")])
    monkeypatch.chdir(user.project)
    for name, value in user.env.items():
        monkeypatch.setenv(name, value)

    def page():
        with click.Context(click.Command("view")):
            data = read_session(user.log, redact=True)
        data["events"].pop()  # It has the time of the redaction.
        return msgspec.json.encode(data)

    alone = page()
    monkeypatch.setattr("refold.cli.html.render.WORKER_ABOVE_BYTES", 0)

    assert page() == alone and TOKEN.encode() not in alone and b"+two" in alone
