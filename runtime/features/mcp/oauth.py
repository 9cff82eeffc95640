"""OAuth for remote MCP servers. The `mcp` package runs the protocol and stores the tokens."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

import httpx2
from mcp.client import oauth

from refold.events.errors import RefoldError
from refold.runtime.config.settings import McpServer
from refold.runtime.providers.network import new_http_client, proxy_for

_FOLDER_NAME = "mcp-oauth"


class ServerLogin:
    """The user's login to one server. Its tokens are kept in `$REFOLD_HOME`, by URL."""

    def __init__(self, server: McpServer, home: Path, environment: Mapping[str, str]) -> None:
        self._server, self._environment = server, environment
        self._store = oauth.FileOAuthStore(home / _FOLDER_NAME, encryption_key=None)

    async def auth(self) -> oauth.UserAuth:
        """Return what adds the saved token to requests and renews it. It opens no browser."""
        auth = self._auth()
        if self._server.oauth_client_id and (tokens := await auth.get_tokens()):
            return self._auth(tokens.authorization_server.issuer)
        return auth

    async def log_in(self, open_url: Callable[[str], Awaitable[None]] | None = None) -> None:
        """Have the user approve access in a browser, and save the tokens."""
        try:
            auth = self._auth()
            if self._server.oauth_client_id:
                auth = self._auth((await auth.discover()).authorization_server.issuer)
            await oauth.authorize_in_browser(auth, open_url=open_url)
        except oauth.OAuthError as error:
            raise _explained(error) from None

    async def log_out(self) -> bool:
        """Delete the tokens, and ask the server to revoke them. Return whether there were any."""
        try:
            auth = await self.auth()
            had_tokens = await auth.get_tokens() is not None
            await auth.delete_tokens()
        except oauth.OAuthError as error:
            raise _explained(error) from None
        return had_tokens

    def _auth(self, issuer: str = "") -> oauth.UserAuth:
        """`issuer` is the authorization server that the configured client is registered with."""
        server, port = self._server, self._server.oauth_callback_port
        client = issuer and oauth.RegisteredClient(issuer=issuer, client_id=server.oauth_client_id)
        proxy = proxy_for(server.url, self._environment)
        new_client = partial(new_http_client, httpx2, self._environment, proxy, tls=True)
        try:
            settings = oauth.ServerSettings(
                client=client or None,
                scopes=server.oauth_scopes or None,
                # Clients that were registered for Claude Code have this address.
                redirect_uri=f"http://localhost:{port}/callback" if port else None,
                allow_fixed_redirect_uri=bool(port),
            )
            app = oauth.OAuthApp(
                "refold",
                store=self._store,
                server_settings={server.url: settings},
                http_client_factory=new_client,
            )
            return app.auth(server.url, user_id="local")
        except ValueError as error:
            raise RefoldError(f"OAuth cannot be used with this server: {error}") from None


def _explained(error: oauth.OAuthError) -> RefoldError:
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return RefoldError(
            f"{error.issuer} only accepts clients that are registered with it",
            "Register one, and set `oauth.clientId` and `oauth.callbackPort` for this server",
        )
    return RefoldError(f"OAuth failed: {error}")
