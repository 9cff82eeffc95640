"""The proxy and the certificates that the usual variables name."""

import ssl
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from refold.events.errors import UsageError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Desktop proxy apps set socks://, and mean SOCKS 5.
_SCHEMES = {"http": "http", "https": "https"} | dict.fromkeys(
    ("socks", "socks5", "socks5h"), "socks5"
)
_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def proxy_for(address: str, environment: Mapping[str, str]) -> str | None:
    parts = urlsplit(address)
    variable = _first_set(environment, f"{parts.scheme}_proxy", "all_proxy")
    if variable is None or parts.hostname in _LOOPBACK or _is_exempt(address, environment):
        return None
    scheme, _, rest = environment[variable].strip().rpartition("://")
    try:
        proxy = urlsplit(f"{_SCHEMES[scheme.lower() or 'http']}://{rest}")
        if proxy.hostname and proxy.port != 0:
            return proxy.geturl()
    except (KeyError, ValueError):
        pass
    # Its value is not repeated: it may hold a password.
    raise UsageError(f"{variable} must be like http://HOST:PORT or socks5://HOST:PORT")


def certificates(environment: Mapping[str, str]) -> ssl.SSLContext:
    variable = next((name for name in (*_BUNDLES, "SSL_CERT_DIR") if environment.get(name)), None)
    if variable is None:
        import certifi

        return _loaded(certifi.where(), None)
    try:
        bundle = environment[variable].strip() if variable in _BUNDLES else None
        return _loaded(bundle, environment.get("SSL_CERT_DIR"))
    except OSError as error:
        raise UsageError(f"{variable} names no usable certificates: {error.strerror}") from None


@lru_cache(maxsize=4)
def _loaded(bundle: str | None, folder: str | None) -> ssl.SSLContext:
    """It takes some 20 ms, so every connection shares the result."""
    return ssl.create_default_context(cafile=bundle, capath=folder)


def _first_set(environment: Mapping[str, str], *names: str) -> str | None:
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next((name for name in spellings if environment.get(name, "").strip()), None)


def _is_exempt(address: str, environment: Mapping[str, str]) -> bool:
    variable = _first_set(environment, "no_proxy")
    if variable is None:
        return False
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    exempt = {"no": environment[variable].strip().replace("*.", ".")}
    return bool(proxy_bypass_environment(urlsplit(address).netloc, exempt))
