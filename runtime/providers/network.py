"""Create HTTP clients, with the proxy and certificates that the usual variables name.

There are two HTTP libraries. The `mcp` package needs httpx2. Everything else uses httpx, because it
imports about 10 ms faster and because the public `transport=` argument takes an httpx transport.
"""

import os
import ssl
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from refold.events.errors import UsageError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Desktop proxy apps write socks:// for SOCKS 5.
_SCHEMES = {"http": "http", "https": "https"} | dict.fromkeys(
    ("socks", "socks5", "socks5h"), "socks5"
)
_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# A Python that brings its own OpenSSL, as conda's does, may not know where the system's bundle is.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)


def new_http_client(
    library: ModuleType,
    environment: Mapping[str, str],
    proxy: str | None,
    *,
    tls: bool,
    **options: Any,
) -> Any:
    """Return an `AsyncClient` of `httpx` or `httpx2` that uses the user's certificates.

    `tls` says whether the client may request an https address. Without it no certificates are
    loaded, which saves about 20 ms, and so no server would be trusted.
    """
    is_tls_proxy = bool(proxy and proxy.startswith("https:"))
    context = (
        certificates(environment)
        if tls or is_tls_proxy
        else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    return library.AsyncClient(
        proxy=proxy and library.Proxy(proxy, ssl_context=context if is_tls_proxy else None),
        verify=context,
        trust_env=False,
        **options,
    )


def proxy_for(address: str, environment: Mapping[str, str]) -> str | None:
    """Return the URL of the proxy to use for an address, or None to connect directly."""
    parts = urlsplit(address)
    if is_loopback(address) or _is_exempt(address, environment):
        return None
    variable = _first_set(environment, f"{parts.scheme}_proxy", "all_proxy")
    if variable is None:
        return _macos_proxy(address) if sys.platform == "darwin" else None
    scheme, _, rest = environment[variable].strip().rpartition("://")
    try:
        proxy = urlsplit(f"{_SCHEMES[scheme.lower() or 'http']}://{rest}")
        if proxy.hostname and proxy.port != 0:
            return proxy.geturl()
    except (KeyError, ValueError):
        pass
    # The message leaves out the value, which may hold a password.
    raise UsageError(f"{variable} must be like http://HOST:PORT or socks5://HOST:PORT")


def is_loopback(address: str) -> bool:
    return urlsplit(address).hostname in _LOOPBACK


def certificates(environment: Mapping[str, str]) -> ssl.SSLContext:
    """Return a TLS context with the certificates that the environment names, or the system's."""
    variable = next((name for name in (*_BUNDLES, "SSL_CERT_DIR") if environment.get(name)), None)
    if variable is None:
        return _system_certificates()
    try:
        bundle = environment[variable].strip() if variable in _BUNDLES else None
        return _loaded(bundle, environment.get("SSL_CERT_DIR"))
    except OSError as error:
        raise UsageError(f"{variable} names no usable certificates: {error.strerror}") from None


@lru_cache(maxsize=4)
def _loaded(bundle: str | None, folder: str | None) -> ssl.SSLContext:
    """Load certificates once for all connections, because it takes about 20 ms."""
    return ssl.create_default_context(cafile=bundle, capath=folder)


@cache
def _system_certificates() -> ssl.SSLContext:
    if sys.platform == "darwin":
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It asks the keychain.
    # On Linux, truststore would load the bundle again for every connection.
    import certifi

    bundles = (*_SYSTEM_BUNDLES, ssl.get_default_verify_paths().cafile)
    found = next((path for path in bundles if path and os.path.isfile(path)), None)
    return _loaded(found or certifi.where(), ssl.get_default_verify_paths().capath)


def _macos_proxy(address: str) -> str | None:
    """Return the proxy in the system's network settings."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(address)
    return None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)


def _first_set(environment: Mapping[str, str], *names: str) -> str | None:
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next((name for name in spellings if environment.get(name, "").strip()), None)


def _is_exempt(address: str, environment: Mapping[str, str]) -> bool:
    variable = _first_set(environment, "no_proxy")
    if variable is None:
        return False
    from ipaddress import ip_address, ip_network
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    parts, exempt = urlsplit(address), environment[variable].strip().replace("*.", ".")
    for entry in exempt.split(","):
        with suppress(ValueError):  # The entry or the host is a name.
            if ip_address(parts.hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return bool(proxy_bypass_environment(parts.netloc, {"no": exempt}))
