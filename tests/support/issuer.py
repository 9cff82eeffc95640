"""A local OAuth server that enforces the rules of "Sign in with ChatGPT"."""

import base64
import hashlib
import secrets
import time
from functools import cache
from urllib.parse import urlencode

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from support.web import Page, Site, redirect

CLIENT_ID = "oaiapp_test"
_INVALID = Page({"error": "invalid_grant"}, status=400)


@cache
def signing_key(name):
    return rsa.generate_private_key(65537, 2048)


class Issuer(Site):
    def __init__(self):
        public = jwt.algorithms.RSAAlgorithm.to_jwk(signing_key("own").public_key(), as_dict=True)
        super().__init__(
            {
                "/api/accounts/authorize": self._authorize,
                "/api/accounts/oauth/token": self._token,
                "/.well-known/openid-configuration": lambda _: Page({"jwks_uri": f"{self.url}/k"}),
                "/k": Page({"keys": [public | {"kid": "1", "alg": "RS256"}]}),
            }
        )
        self.asked = []  # The authorization requests.
        self.issued = []  # The token replies.
        self.claims, self.reply, self.signer = {}, {}, "own"  # Tests set these to invalid values.
        self.refresh_token, self.refresh_s, self._code = None, 0, None

    def _authorize(self, visit):
        self.asked.append(asked := visit.fields)
        self._code = secrets.token_hex(8)
        back = {"code": self._code, "state": asked["state"]}
        if asked["client_id"] == "dynamic_agent_client":
            back["client_id"] = CLIENT_ID
        return redirect(f"{asked['redirect_uri']}?{urlencode(back)}")

    def _token(self, visit):
        form, asked = visit.fields, self.asked[-1]
        if (form["client_id"], form["resource"]) != (CLIENT_ID, "https://api.openai.com/v1"):
            return _INVALID
        if form["grant_type"] == "refresh_token":
            due, self.refresh_token = self.refresh_token, None
            if form["refresh_token"] != due:
                return _INVALID
            time.sleep(self.refresh_s)
        else:
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            challenge = base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
            due = self._code, asked["code_challenge"], asked["redirect_uri"]
            if (form["code"], challenge, form["redirect_uri"]) != due:
                return _INVALID
        self.refresh_token = f"refresh{secrets.token_hex(16)}"
        claims = {"iss": self.url, "aud": CLIENT_ID, "sub": "1", "email": "user@example.com"}
        claims |= {"nonce": asked["nonce"], "exp": time.time() + 60, **self.claims}
        tokens = {
            "access_token": f"access{secrets.token_hex(16)}",
            "refresh_token": self.refresh_token,
            "id_token": jwt.encode(claims, signing_key(self.signer), "RS256", {"kid": "1"}),
            "expires_in": 3600,
            "scope": asked["scope"],
        }
        self.issued.append(tokens | self.reply)
        return Page(self.issued[-1])
