"""Sign in to a ChatGPT plan with OAuth and PKCE, and renew the tokens."""

import base64
import hashlib
import secrets
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import Command, RefoldError, UsageError
from refold.events.store.atomic_write import lock_for, replace_file
from refold.runtime.providers import http_client
from refold.runtime.providers.credentials import Credentials, Grant, InKeyring, Login

ISSUER = "https://auth.openai.com"
CALLBACK_PATH = "/auth/callback"
_RESOURCE = "https://api.openai.com/v1"
_PLAN_SCOPE = "chatgpt.tokens.use.direct"
_SCOPE = f"openid profile email offline_access resource.invoke {_PLAN_SCOPE}"
_NEW_CLIENT = "dynamic_agent_client"  # Asks the issuer to register this installation.
_CLOCK_SKEW_S = 120
_LOCK_POLL_S = 0.02


class Refused(UsageError):
    """The issuer refused, so trying again will not help."""


class _Installation(Struct, frozen=True):
    """Identifies this installation. It is kept after `logout`, so the account lists refold once."""

    host_id: str
    client_ids: dict[str, str] = {}  # By issuer.


class _Tokens(Struct, frozen=True):
    access_token: str
    expires_in: float = 3600
    refresh_token: str | None = None
    id_token: str = ""
    scope: str = _SCOPE  # OAuth omits this when every scope was granted.


class SignInAttempt:
    """One sign-in. Send the user to `url`, then pass the redirect's address to `finish`."""

    def __init__(
        self, home_folder: Path, environment: Mapping[str, str], port: int, issuer: str = ISSUER
    ) -> None:
        self._client = http_client.HttpClient(environment)
        self._issuer, self._path = _checked_issuer(issuer), home_folder / "installation.json"
        self._installation = _installation(self._path)
        self._client_id = self._installation.client_ids.get(self._issuer, _NEW_CLIENT)
        self._redirect_uri = f"http://127.0.0.1:{port}{CALLBACK_PATH}"
        self._state, self._nonce, self._verifier = (secrets.token_urlsafe(32) for _ in range(3))

    @property
    def url(self) -> str:
        digest = hashlib.sha256(self._verifier.encode()).digest()
        query = {
            "client_id": self._client_id,
            **({"agent_name_hint": "refold"} if self._client_id == _NEW_CLIENT else {}),
            "ext_agent_host_id": self._installation.host_id,
            "response_type": "code",
            "resource": _RESOURCE,
            "redirect_uri": self._redirect_uri,
            "scope": _SCOPE,
            "state": self._state,
            "nonce": self._nonce,
            "code_challenge": base64.urlsafe_b64encode(digest).rstrip(b"=").decode(),
            "code_challenge_method": "S256",
        }
        return f"{self._issuer}/api/accounts/authorize?{urlencode(query)}"

    def is_answered_by(self, address: str) -> bool:
        state = _query(address).get("state", "")
        return secrets.compare_digest(ascii(state), ascii(self._state))

    async def finish(self, address: str) -> tuple[Login, str]:
        """Exchange the code for tokens. Return the login and the account's name."""
        if not self.is_answered_by(address):
            raise Refused("that address does not come from this sign-in")
        query = _query(address)
        if "code" not in query:
            raise Refused(
                f"the sign-in was refused: {query.get('error', 'no code was returned')[:100]}"
            )
        client_id = (
            query.get("client_id", "") if self._client_id == _NEW_CLIENT else self._client_id
        )
        if client_id in ("", _NEW_CLIENT):
            raise Refused("the sign-in came back without a client id")
        tokens = await _tokens(
            self._client,
            self._issuer,
            grant_type="authorization_code",
            client_id=client_id,
            code=query["code"],
            code_verifier=self._verifier,
            redirect_uri=self._redirect_uri,
        )
        claims = await self._claims(tokens.id_token, client_id)
        client_ids = self._installation.client_ids | {self._issuer: client_id}
        known = replace(self._installation, client_ids=client_ids)
        replace_file(self._path, msgspec.json.encode(known))
        if _PLAN_SCOPE not in tokens.scope.split() or not tokens.refresh_token:
            raise Refused("the account did not let refold use its ChatGPT plan")
        login = _login(tokens, self._issuer, client_id, tokens.refresh_token)
        return login, str(claims.get("email") or claims["sub"])

    async def _claims(self, id_token: str, client_id: str) -> dict[str, Any]:
        import jwt

        try:
            described = await _json(
                self._client, f"{self._issuer}/.well-known/openid-configuration"
            )
            key_set = jwt.PyJWKSet.from_dict(await _json(self._client, described["jwks_uri"]))
            claims: dict[str, Any] = jwt.decode(
                id_token,
                key_set[jwt.get_unverified_header(id_token)["kid"]],
                algorithms=["RS256", "ES256"],
                audience=client_id,
                issuer=[self._issuer, f"{self._issuer}/"],
                leeway=_CLOCK_SKEW_S,
                options={"require": ["exp", "sub"]},
            )
        except (jwt.PyJWTError, KeyError, TypeError, ValueError) as error:
            raise Refused(f"the sign-in's ID token is not valid: {error}") from None
        if claims.get("nonce") != self._nonce:
            raise Refused("the sign-in's ID token is not valid: it is for another sign-in")
        return claims


async def renewed(credentials: Credentials, provider: str, environment: Mapping[str, str]) -> Login:
    """Renew a login under a lock, because a refresh token can be used only once."""
    lock = lock_for(credentials.path)
    while not lock.try_acquire():
        await anyio.sleep(_LOCK_POLL_S)
    try:
        login = credentials.read(provider)
        if login is None:
            raise Refused(f"you were logged out of {provider}", "Run ", Command("login", provider))
        if login.grant and login.grant.is_due:
            # An interrupt between the request and the save would lose the sign-in.
            with anyio.CancelScope(shield=True):
                login = await _refreshed(
                    http_client.HttpClient(environment), provider, login, login.grant
                )
                in_keyring = isinstance(credentials.entries().get(provider), InKeyring)
                credentials.save(provider, login, try_keyring=in_keyring)
        return login
    finally:
        lock.release()


async def _refreshed(
    client: http_client.HttpClient, provider: str, login: Login, grant: Grant
) -> Login:
    try:
        tokens = await _tokens(
            client,
            grant.issuer,
            grant_type="refresh_token",
            client_id=grant.client_id,
            refresh_token=grant.refresh_token,
        )
    except Refused as error:
        raise Refused(error.cause, "Sign in again with ", Command("login", provider)) from None
    except http_client.Unreachable:
        if time.time() < grant.expires_at_s:
            return login
        raise
    return _login(tokens, grant.issuer, grant.client_id, grant.refresh_token)


def _login(tokens: _Tokens, issuer: str, client_id: str, old_refresh_token: str) -> Login:
    grant = Grant(
        issuer=issuer,
        client_id=client_id,
        refresh_token=tokens.refresh_token or old_refresh_token,
        expires_at_s=time.time() + tokens.expires_in,
    )
    return Login(tokens.access_token, grant)


async def _tokens(client: http_client.HttpClient, issuer: str, **form: str) -> _Tokens:
    address = f"{issuer}/api/accounts/oauth/token"
    answer = await client.ask("POST", address, data=form | {"resource": _RESOURCE})
    if answer.status in (400, 401, 403):
        # The body is not shown, because it could contain a token.
        raise Refused(f"{issuer} did not accept the sign-in (status {answer.status})")
    try:
        return msgspec.json.decode(answer.body, type=_Tokens, strict=False)
    except ValueError:
        raise http_client.Unreachable(f"{issuer} sent no token (status {answer.status})") from None


async def _json(client: http_client.HttpClient, address: str) -> dict[str, Any]:
    answer = await client.ask("GET", address)
    if answer.status != 200:
        raise RefoldError(f"{address} answered with status {answer.status}")
    return msgspec.json.decode(answer.body, type=dict[str, Any])


def _query(address: str) -> dict[str, str]:
    return dict(parse_qsl(address.strip().partition("?")[2].partition("#")[0]))


def _checked_issuer(address: str) -> str:
    try:
        parts = urlsplit(address)
        if parts.hostname and (parts.scheme == "https" or parts.hostname == "127.0.0.1"):
            return address.rstrip("/")
    except ValueError:
        pass
    raise UsageError("the issuer must be an https:// address, or one on 127.0.0.1")


def _installation(path: Path) -> _Installation:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Installation)
    except (FileNotFoundError, ValueError):
        new = _Installation(uuid.uuid4().urn)
        replace_file(path, msgspec.json.encode(new))
        return new
