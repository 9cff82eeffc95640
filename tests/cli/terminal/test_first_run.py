"""From no key to a first answer, and /help."""

import pytest

from refold.cli.terminal.slash.help import DETAILS
from refold.cli.terminal.slash.registry import COMMANDS
from refold.runtime.providers.catalog import KNOWN
from refold.runtime.providers.key_pages import KEY_PAGES
from support.scripted_provider import HttpError, Reply
from support.terminal import ENTER, ESC, pasted, terminal
from support.user import DONE, KEY


@pytest.fixture(autouse=True)
def no_key(user):
    del user.env["DEEPSEEK_API_KEY"]


def paste_key(t, key):
    t.see("Paste your DeepSeek API key")
    t.press(pasted(f" {key}\n"))
    t.see("•" * len(key))
    t.press(ENTER)


def test_a_key_is_checked_before_it_is_saved_and_is_never_shown(user):
    script = [HttpError(401, "Bad key"), Reply("pong"), Reply("pong"), DONE]
    with terminal(user, script, wait=False) as t:
        t.see("Watch the demo")
        t.choose("DeepSeek")
        t.see("https://platform.deepseek.com/api_keys")
        paste_key(t, f"{KEY}wrong")
        t.see("answered 401: Bad key. The key was not saved")
        assert not (user.home / "credentials.json").exists()
        paste_key(t, KEY)
        t.see("The key works")
        t.idle()
        t.send("/login deepseek")
        paste_key(t, f"{KEY}2")
        t.see("Saved the login", 2)
        t.idle()
        t.ask("Go.")

    assert t.requests[-1].headers["authorization"] == f"Bearer {KEY}2" and KEY.encode() not in t.raw


def test_a_key_that_cannot_be_checked_may_be_saved_anyway(user):
    with terminal(user, [HttpError(402, "Insufficient Balance")], wait=False) as t:
        t.choose("DeepSeek")
        paste_key(t, KEY)
        t.see("Insufficient Balance")
        t.choose("Save it anyway")
        t.idle()

    assert KEY in (user.home / "credentials.json").read_text()


def test_a_local_model_needs_no_key_and_becomes_the_default(user):
    with terminal(user, wait=False) as t:
        t.see("Choose a provider")
        t.type("olla")
        t.press(ENTER)
        t.see("Which model of Ollama?")
        t.send("qwen3")
        t.idle()

    assert "ollama/qwen3" in (user.home / "config.toml").read_text()


def test_escape_says_what_to_do_next(user):
    with terminal(user, wait=False) as t:
        t.see("Choose a provider")
        t.press(ESC)
        assert t.exit_code() == 0
        t.see("No key was saved. Run refold again, set DEEPSEEK_API_KEY, or try `refold demo`.")


def test_every_provider_says_where_its_keys_are():
    assert set(KEY_PAGES) == {row.name for row in KNOWN if row.key_variables}


def test_help_has_details_only_for_commands_that_exist():
    assert set(DETAILS) <= {command.name for command in COMMANDS}
