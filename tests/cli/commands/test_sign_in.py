import json
import subprocess

import anyio
import httpx
import pytest

from refold.events.errors import UsageError
from refold.runtime.project.keys import Keys
from support import file_keyring
from support.issuer import CLIENT_ID, Issuer
from support.sandboxed import until
from support.scripted_provider import ScriptedProvider
from support.user import DONE, Run, shell
from support.web import Page


@pytest.fixture
def issuer(user):
    user.env |= file_keyring.NO_KEYRING
    with Issuer() as server:
        yield server


def visit(url):
    return httpx.get(url, trust_env=False, verify=False)


def in_browser(process, back):
    assert visit(back).status_code == 200


def sign_in(user, issuer, come_back=in_browser):
    flags = "--issuer", issuer.url, "--port", "0", "--no-browser"
    with user.start("login", "chatgpt", *flags, stdin=subprocess.PIPE, bufsize=0) as process:
        try:
            url = next(line for line in process.stderr if line.startswith(issuer.url.encode()))
            come_back(process, visit(url.decode().strip()).headers["location"])
            code = process.wait(30)  # With stdin still open, as in a terminal.
        finally:
            process.kill()
        run = Run(code, process.stdout.read().decode(), process.stderr.read().decode(), [])
    assert "Traceback" not in run.err
    return run


def sign_in_nearly_expired(user, issuer, expires_in=60):
    issuer.reply = {"expires_in": expires_in}
    sign_in(user, issuer).expect()
    issuer.reply = {}


def credential(user):
    return anyio.run(Keys(user.env, user.project).credential, "chatgpt")


def test_a_sign_in_gives_the_token_that_requests_carry(user, issuer):
    run = sign_in(user, issuer).expect()
    [request] = user.ask("Go.", [DONE], "--model", "chatgpt").expect().requests

    assert "user@example.com" in run.out
    assert request.headers["authorization"] == f"Bearer {issuer.issued[0]['access_token']}"
    assert issuer.asked[0]["code_challenge_method"] == "S256"


def test_a_pasted_address_works_and_a_wrong_one_or_a_forged_call_changes_nothing(user, issuer):
    def paste(process, back):
        forged = back.replace("state=", "state=x")
        assert visit(forged).status_code == 400
        process.stdin.write(f"{forged}\n\n  {back} \r\n".encode())

    assert "not this sign-in's" in sign_in(user, issuer, paste).expect().err
    assert credential(user) == issuer.issued[0]["access_token"]


def test_a_later_sign_in_keeps_the_issued_client_and_the_installation(user, issuer):
    sign_in(user, issuer).expect()
    user.run("logout").expect()
    sign_in(user, issuer).expect()

    first, second = issuer.asked
    assert (first["client_id"], second["client_id"]) == ("dynamic_agent_client", CLIENT_ID)
    assert first["ext_agent_host_id"] == second["ext_agent_host_id"]
    assert first["state"] != second["state"]


@pytest.mark.parametrize(
    "spoiled",
    [
        {"signer": "another"},
        {"claims": {"nonce": "other"}},
        {"claims": {"aud": "other"}},
        {"claims": {"iss": "https://other.example"}},
        {"claims": {"exp": 1}},
        {"reply": {"id_token": ""}},
        {"reply": {"scope": "openid email"}},
    ],
    ids=str,
)
def test_nothing_is_kept_without_a_valid_id_token_and_the_plan(user, issuer, spoiled):
    vars(issuer).update(spoiled)
    run = sign_in(user, issuer).expect(2)

    assert "ID token is not valid" in run.err or "ChatGPT plan" in run.err
    assert issuer.issued[0]["access_token"].encode() not in user.stored()


def test_a_refusal_in_the_browser_is_reported(user, issuer):
    def refuse(process, back):
        visit(back.replace("code=", "error=access_denied&x="))

    assert "access_denied" in sign_in(user, issuer, refuse).expect(2).err


@pytest.mark.parametrize("keyring", [False, True])
def test_sessions_that_start_together_refresh_once(user, issuer, keyring):
    if keyring:
        user.env |= file_keyring.variables(user.root / "keyring")
    sign_in_nearly_expired(user, issuer)
    issuer.refresh_s = 0.5
    with ScriptedProvider(lambda request: DONE) as provider:
        flags = "--model", "chatgpt", "--base-url", provider.url, "-p", "Go."
        for process in [user.start(*flags) for _ in range(3)]:
            _, err = process.communicate(timeout=60)
            assert process.returncode == 0, err

    _, renewed = issuer.issued
    sent = {request.headers["authorization"] for request in provider.turns}
    assert sent == {f"Bearer {renewed['access_token']}"}
    assert (renewed["refresh_token"].encode() in user.stored()) != keyring


def test_renewed_tokens_are_masked(user, issuer):
    sign_in_nearly_expired(user, issuer)

    def script(request):
        if len(provider.turns) > 1:
            return DONE
        user.write("tokens", "{access_token} {refresh_token}".format(**issuer.issued[-1]))
        return shell("cat tokens")

    with ScriptedProvider(script) as provider:
        user.run("--model", "chatgpt", "--base-url", provider.url, "-p", "Go.").expect()

    assert len(issuer.issued) == 2
    assert user.events("tool_finished")[0]["output"] == "[masked chatgpt key] [masked chatgpt key]"


def test_an_interrupt_during_a_refresh_does_not_lose_the_sign_in(user, issuer):
    sign_in_nearly_expired(user, issuer)
    issuer.refresh_s, visits_before = 0.3, len(issuer.visits)

    async def interrupted():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Keys(user.env, user.project).credential, "chatgpt")
            await until(lambda: len(issuer.visits) > visits_before)
            tasks.cancel_scope.cancel()

    anyio.run(interrupted)
    kept = json.loads((user.home / "credentials.json").read_text())
    assert kept["chatgpt"]["grant"]["refresh_token"] == issuer.issued[1]["refresh_token"]


def test_a_token_that_still_holds_is_used_while_the_issuer_is_down(user, issuer):
    sign_in_nearly_expired(user, issuer)
    issuer.pages["/api/accounts/oauth/token"] = Page(status=503)

    assert credential(user) == issuer.issued[0]["access_token"]


def test_a_revoked_sign_in_says_how_to_sign_in_again(user, issuer):
    sign_in_nearly_expired(user, issuer, expires_in=0)
    issuer.refresh_token = None

    with pytest.raises(UsageError, match="refold login chatgpt"):
        credential(user)
