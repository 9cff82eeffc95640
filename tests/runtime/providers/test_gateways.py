"""Headers, queries, key commands and addresses from the environment."""

import pytest

from refold.runtime.config.settings import parse
from refold.runtime.providers.catalog import ModelChoice, choose
from support.scripted_provider import HttpError, ScriptedProvider
from support.user import DONE, shell

TOKEN = "gateway-token-0123456789"
AT_ONCE = {"retry-after-ms": "1"}


@pytest.fixture(autouse=True)
def _no_real_provider(user):
    """Make an unusable proxy stop any request that falls back to a provider's own address."""
    user.env["HTTPS_PROXY"] = "socks4://unusable"


def gateway(user, lines):
    user.configure(f'[providers.corp]\nbase_url = "http://corp.invalid"\nmodel = "m"\n{lines}\n')


def test_headers_and_query_are_sent_but_never_logged_or_given_to_commands(user):
    user.env |= {"CORP_PASS": TOKEN, "TEAM": "search-team"}
    gateway(
        user,
        'headers = { Auth = "Bearer ${CORP_PASS}", X-Team = "${TEAM}", Key = "literal-0123456" }\n'
        'query = { api-version = "2026 & later", n = 1 }',
    )
    echo = HttpError(400, f"Bad {TOKEN} or literal-0123456")
    _, requests = user.work("Go.", [shell("echo $CORP_PASS $TEAM"), echo], model="corp")

    assert requests[0].path == "/chat/completions?api-version=2026+%26+later&n=1"
    sent = [requests[0].headers[name] for name in ("auth", "x-team", "key")]
    assert sent == [f"Bearer {TOKEN}", "search-team", "literal-0123456"]
    assert b"search-team" in requests[1].body
    assert TOKEN.encode() not in user.logged() and b"literal-0123456" not in user.logged()
    assert "literal-0123456" not in user.run("config").expect().out


def test_a_header_whose_variable_is_not_set_stops_the_request(user):
    gateway(user, 'headers = { X-Auth = "${CORP_PASS}" }')
    answer, requests = user.work("Go.", model="corp")
    assert requests == [] and "CORP_PASS is not set" in answer.message


def test_messages_can_use_a_bearer_token(user):
    user.env["CORP_TOKEN"] = TOKEN
    gateway(user, 'like = "anthropic"\nkey_variable = "CORP_TOKEN"\nkey_header = "Authorization"')
    _, [request] = user.work("Go.", model="corp")

    assert request.headers["authorization"] == f"Bearer {TOKEN}"
    assert "x-api-key" not in request.headers and request.headers["anthropic-version"]


def test_a_key_command_runs_once_and_again_when_its_key_expires(user):
    gateway(user, f"key_command = 'echo >> runs; echo {TOKEN}-$(grep -c ^ runs)'")
    expired = HttpError(401, f"{TOKEN}-1 has expired", AT_ONCE)
    answer, requests = user.work("Go.", [shell("true"), expired, expired, DONE], model="corp")

    assert [request.headers["authorization"][-1] for request in requests] == ["1", "1", "2"]
    assert answer.reason == "failed"  # A new key that is rejected too is not tried again.
    assert TOKEN.encode() not in user.logged() and not (user.project / "runs").exists()


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (f"'echo {TOKEN}; echo Log in first >&2; exit 3'", "exited with code 3: Log in first"),
        (f"'echo Welcome; echo {TOKEN}'", "on one line"),
        ("'true'", "on one line"),
        ("['no-such-program']", "could not start"),
    ],
)
def test_a_key_command_that_fails_is_explained_without_its_output(user, command, complaint):
    gateway(user, f"key_command = {command}")
    answer, requests = user.work("Go.", model="corp")
    assert requests == [] and complaint in answer.message and TOKEN not in answer.message


def test_the_advice_for_a_key_command_is_about_that_command(user):
    gateway(user, "key_command = 'false'")
    assert "run its key_command by hand" in user.ask("Go.", [], "--model", "corp").expect(1).err


@pytest.mark.parametrize(
    ("model", "address", "key", "path", "header"),
    [
        (
            "azure/mine",
            "AZURE_OPENAI_ENDPOINT",
            "AZURE_OPENAI_API_KEY",
            "/openai/v1/responses",
            "api-key",
        ),
        ("openai", "OPENAI_BASE_URL", "OPENAI_API_KEY", "/responses", "authorization"),
        ("anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "/v1/messages", "x-api-key"),
        (
            "anthropic",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_AUTH_TOKEN",
            "/v1/messages",
            "authorization",
        ),
    ],
)
def test_the_variables_of_the_providers_own_sdk_choose_the_address(
    user, model, address, key, path, header
):
    with ScriptedProvider([DONE]) as server:
        user.env |= {address: f"{server.url}/ ", key: TOKEN}
        user.run("--model", model, "-p", "Go.").expect()
    [request] = server.turns

    assert (request.path, request.headers[header].removeprefix("Bearer ")) == (path, TOKEN)


def test_an_address_for_another_program_never_gets_a_saved_key(user):
    settings = parse("", user.home / "config.toml", {"ANTHROPIC_BASE_URL": "http://other.invalid"})
    model = choose(ModelChoice(model="anthropic"), settings=settings)
    assert model.base_url == "https://api.anthropic.com"


def test_a_bad_address_in_a_variable_stops_only_its_own_provider(user):
    user.env |= {"OPENAI_BASE_URL": "nonsense", "OPENAI_API_KEY": TOKEN}

    assert user.work("Go.")[0].text == "Done."
    assert (
        "OPENAI_BASE_URL takes an address"
        in user.run("--model", "openai", "-p", "Go.").expect(2).err
    )
