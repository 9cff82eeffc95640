"""Which addresses a provider's key may be sent to."""

from urllib.parse import urlsplit

from refold.events.errors import Command, UsageError
from refold.runtime.providers.builtin import KNOWN
from refold.runtime.providers.definitions import Provider


def checked_address(text: str, provider: Provider, given_as: str) -> str:
    """An address that the user gave for `provider`."""
    address = text.strip().rstrip("/")
    try:
        parts = urlsplit(address)
        plain = not (parts.username or parts.password or parts.query or parts.fragment)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        plain = valid = False
    if not (valid and plain and address.isascii() and address.isprintable() and " " not in address):
        # The address goes into the log, so it may hold no secret; nor is it repeated here.
        raise UsageError(
            f"{given_as} takes an address such as http://localhost:8080/v1, "
            "without a password or a query"
        )
    hosts = [row for row in KNOWN if row.needs_key and _is_at(row, parts.hostname or "")]
    issuers = [row for row in KNOWN if _share_a_key(row, provider)]
    if hosts and issuers and not any(row in hosts for row in issuers):
        raise UsageError(
            f"{given_as} names the address of {hosts[0].title}, which must not get the key of "
            f"{issuers[0].title}",
            "Use ",
            Command("--model", hosts[0].name),
        )
    return address


def _is_at(row: Provider, host: str) -> bool:
    return any(
        urlsplit(each.address).hostname == host.rstrip(".") for each in row.endpoints.values()
    )


def _share_a_key(one: Provider, other: Provider) -> bool:
    return (one.sign_in and other.sign_in) or bool({*one.key_variables} & {*other.key_variables})
