"""Store the keys of `refold login` in the system's keyring, or else in an owner-only file.

The file lists every login, so the keyring is opened only for a key that is known to be there.
"""

import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from refold.events.errors import Command, RefoldError, UsageError
from refold.events.store.disk import read_at_most

FILE_NAME = "credentials.json"
_SERVICE = "refold"
_OPENING_CHARS = 12
_RENEW_EARLY_S = 300


class Grant(Struct, frozen=True, kw_only=True):
    """The data needed to renew an OAuth sign-in."""

    issuer: str
    client_id: str
    refresh_token: str
    expires_at_s: float

    @property
    def is_due(self) -> bool:
        return time.time() > self.expires_at_s - _RENEW_EARLY_S


class Login(Struct, frozen=True, omit_defaults=True, tag="file", tag_field="kept_in"):
    key: str  # An API key, or a sign-in's access token.
    grant: Grant | None = None

    @property
    def secrets(self) -> list[str]:
        return [self.key, *([self.grant.refresh_token] if self.grant else [])]


class InKeyring(Struct, frozen=True, tag="keyring", tag_field="kept_in"):
    account: str
    # The first characters of each secret. They reveal text that may hold one, with no keyring.
    openings: tuple[str, ...]
    longest: int


class Credentials:
    """The saved logins. Hold `lock_for(path)` while changing them."""

    def __init__(self, home_folder: Path) -> None:
        self.path = home_folder / FILE_NAME

    def entries(self) -> dict[str, Login | InKeyring]:
        """Return the entries by provider name."""
        try:
            return msgspec.json.decode(
                read_at_most(self.path, 1), type=dict[str, Login | InKeyring]
            )
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None
        except (ValueError, RecursionError):
            raise UsageError(
                f"{self.path} is damaged", "Delete it, then run ", Command("login"), " again"
            ) from None

    def read(self, provider: str) -> Login | None:
        entry = self.entries().get(provider)
        if not isinstance(entry, InKeyring):
            return entry
        import keyring

        try:
            kept = keyring.get_password(_SERVICE, entry.account)
            return msgspec.json.decode(kept, type=Login) if kept else None
        except Exception as error:  # Each keyring backend raises its own errors.
            raise UsageError(
                f"the keyring, which holds the login for {provider}, cannot be read "
                f"({type(error).__name__})",
                "Unlock it, or run ",
                Command("login", provider),
                " again",
            ) from None

    def save(self, provider: str, login: Login, *, try_keyring: bool) -> bool:
        """Save a login, and return whether it went to the keyring."""
        entries = self.entries()
        old = entries.get(provider)
        account = old.account if isinstance(old, InKeyring) else f"{provider}-{os.urandom(4).hex()}"
        in_keyring = try_keyring and _put(account, login)
        openings = tuple(text[: min(_OPENING_CHARS, len(text) // 3)] for text in login.secrets)
        pointer = InKeyring(account, openings, max(map(len, login.secrets)))
        self._write(entries | {provider: pointer if in_keyring else login})
        if isinstance(old, InKeyring) and not in_keyring:
            _drop(account)
        return in_keyring

    def remove(self, provider: str) -> None:
        entries = self.entries()
        entry = entries.pop(provider, None)
        self._write(entries)
        if isinstance(entry, InKeyring) and not _drop(entry.account):
            raise RefoldError(
                f"refold removed the login from its list, but the keyring could not delete it. "
                f"Delete {entry.account!r}, under {_SERVICE!r}, in your keyring manager"
            )

    def _write(self, entries: dict[str, Login | InKeyring]) -> None:
        from refold.events.store.atomic_write import replace_file

        replace_file(self.path, msgspec.json.format(msgspec.json.encode(entries)) + b"\n")


def _put(account: str, login: Login) -> bool:
    import keyring

    text = msgspec.json.encode(login).decode()
    try:
        keyring.set_password(_SERVICE, account, text)
        return keyring.get_password(_SERVICE, account) == text  # The null backend keeps nothing.
    except Exception:
        return False


def _drop(account: str) -> bool:
    import keyring

    try:
        if keyring.get_password(_SERVICE, account) is not None:
            keyring.delete_password(_SERVICE, account)
    except Exception:
        return False
    return True
