"""Check the addresses that a provider's key may be sent to."""

from urllib.parse import urlsplit

from refold.events.errors import Command, UsageError
from refold.runtime.providers.builtin import KNOWN
from refold.runtime.providers.definitions import Provider


def checked_address(text: str, provider: Provider, given_as: str) -> str:
    """Validate an address that the user gave, and refuse another built-in provider's host."""
    address = valid_address(text, provider, given_as)
    host = urlsplit(address).hostname or ""
    owners = [row for row in KNOWN if row.needs_key and _is_at(row, host)]
    issuers = [row for row in KNOWN if _share_a_key(row, provider)]
    if owners and issuers and not any(row in owners for row in issuers):
        raise UsageError(
            f"{given_as} names the address of {owners[0].title}, which must not get the key of "
            f"{issuers[0].title}",
            "Use ",
            Command("--model", owners[0].name),
        )
    return address


def valid_address(text: str, provider: Provider, given_as: str) -> str:
    """Return an address in its usual form, or raise `UsageError`."""
    address = text.strip().rstrip("/")
    try:
        parts = urlsplit(address)
        plain = not (parts.username or parts.password or parts.query or parts.fragment)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        plain = valid = False
    if not (valid and plain and address.isascii() and address.isprintable() and " " not in address):
        # The address is logged, so it must hold no secret. The message leaves it out too.
        raise UsageError(
            f"{given_as} takes an address such as http://localhost:8080/v1, "
            "without a password or a query"
        )
    return address if parts.path else address + provider.root_path


def _is_at(row: Provider, host: str) -> bool:
    return any(
        urlsplit(each.address).hostname == host.rstrip(".") for each in row.endpoints.values()
    )


def _share_a_key(one: Provider, other: Provider) -> bool:
    return (one.sign_in and other.sign_in) or bool({*one.key_variables} & {*other.key_variables})
