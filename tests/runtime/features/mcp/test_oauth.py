"""Remote servers with OAuth, against the official package's server on loopback."""

import socket

import anyio
import httpx
from mcp.shared.auth import OAuthClientInformationFull

from support.mcp_user import use
from support.oauth_mcp_server import oauth_server


def log_in(user):
    """Run the command, and open the address that it prints, as a browser would."""
    with user.start("mcp", "login", "s", text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("http"))
            httpx.get(url.strip(), follow_redirects=True, trust_env=False).raise_for_status()
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0 and "whoami" in out, err


def test_a_login_is_named_saved_renewed_masked_and_revoked(user):
    with oauth_server() as (url, issuer):
        user.serve(s={"type": "http", "url": url})
        anyio.run(user.turn)
        assert "it needs a login. Run `refold mcp login s`" in user.warnings

        log_in(user)
        issuer.access.clear()  # The token has expired.
        (result,) = anyio.run(user.turn, use("whoami"))

        assert "You sent [masked MCP token]" in result and issuer.renewals == 1
        assert not any(token.encode() in user.logged() for token in issuer.access)
        assert "Logged out" in user.run("mcp", "logout", "s").expect().out
        assert "needs a login" in user.run("mcp").expect(1).out


def test_a_server_that_registers_no_clients_takes_a_configured_one(user):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with oauth_server(registers=False) as (url, issuer):
        issuer.clients["ours"] = OAuthClientInformationFull(
            client_id="ours",
            redirect_uris=[f"http://localhost:{port}/callback"],
            token_endpoint_auth_method="none",
        )
        user.serve(s={"url": url}, local={"command": "true", "enabled": True})
        assert "`oauth.clientId`" in user.run("mcp", "login", "s").expect(1).err
        assert "does not use OAuth" in user.run("mcp", "login", "local").expect(2).err

        user.serve(s={"url": url, "oauth": {"clientId": "ours", "callbackPort": port}})
        log_in(user)
        issuer.access.clear()

        assert "You sent" in anyio.run(user.turn, use("whoami"))[0]
