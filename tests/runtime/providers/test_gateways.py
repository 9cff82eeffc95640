"""Headers, queries, key commands and addresses from the environment."""

import pytest

from support.scripted_provider import HttpError
from support.user import DONE, shell

TOKEN = "gateway-token-0123456789"
AT_ONCE = {"retry-after-ms": "1"}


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
