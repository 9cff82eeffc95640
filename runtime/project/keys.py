"""Find provider keys, and keep them out of commands and the log."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from refold.events.errors import Command, UsageError
from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.values import Wire
from refold.runtime.config.settings import Settings, load
from refold.runtime.providers.authentication import Identity, identity, secret_values
from refold.runtime.providers.catalog import Provider, provider_named, providers
from refold.runtime.providers.credentials import Credentials, InKeyring, Login

if TYPE_CHECKING:
    from refold.events.secrets.credentials import UserCredentials

# Any provider's key is a secret, whether or not refold can use it.
_OTHER_VARIABLES = ("ANTHROPIC_AUTH_TOKEN", "OPENCODE_API_KEY")
_COMMAND_KEY_LIFE_S = 300
STORED = "refold login"


class KeyMissing(UsageError):
    """The user must log in to a provider first."""


class Keys:
    """Looks for keys in the environment, then among those of `refold login`, then in `.env`.

    With `settings`, the keyring is only opened when one of its keys is used or may appear in some
    text. Without them, `secrets` has every key from the start, which cleaning a log needs.
    `added` and `removed` change the environment of commands. No key is taken from `added`, since it
    may be meant for another agent's gateway.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        workspace: Path,
        home: Home | None = None,
        settings: Settings | None = None,
        added: Mapping[str, str] = {},
        removed: Collection[str] = (),
    ) -> None:
        home = home or Home.named_in(environment)
        self._settings = settings or load(home.folder, {})
        self._providers = providers(self._settings)
        rows = chain(providers().values(), self._providers.values())
        variables = {*_OTHER_VARIABLES, *(name for row in rows for name in row.key_variables)}
        self._exported = _keys_in(environment, variables)
        self.in_dotenv = _keys_in(_dotenv(workspace / ".env"), variables)
        self._credentials = Credentials(home.folder)
        self._logins = self._credentials.entries()

        self.secrets = Secrets()
        self.secrets.find_credentials = lambda *texts: self._other_credentials.find(*texts)
        self.secrets.read_test_files = self._read_test_files
        for variable, key in chain(
            _keys_in(added, variables).items(), self.in_dotenv.items(), self._exported.items()
        ):
            self.secrets.add(variable, [key])
        self._environment, self._workspace, self._added = environment, workspace, added
        self._from_commands: dict[str, tuple[str, float]] = {}  # Each key, and when it was printed.
        self._reused_keys: set[str] = set()  # The providers whose latest request reused one.
        for row in self._providers.values():
            if values := list(secret_values(row, environment)):
                self.secrets.add(f"{row.name} header", values)
        for name, login in list(self._logins.items()):
            if isinstance(login, Login):
                self._remember(name, login)
            elif settings:
                self.secrets.expect(login.openings, login.longest, partial(self._try_open, name))
            else:
                self._try_open(name)
        self.command_environment = {
            name: value
            for name, value in {**environment, **added}.items()
            if name not in variables
            and not any(fnmatchcase(name.upper(), pattern.upper()) for pattern in removed)
            and self.secrets.mask(value) == value
        }

    def source(self, provider: str) -> str | None:
        """Describe where a provider's key was found, or return None."""
        if provider in self._providers and self._providers[provider].key_command:
            return "key_command"
        found = self._find(self._providers[provider]) if provider in self._providers else None
        return found[0] if found else None

    def has(self, provider: str) -> bool:
        """Return whether a key was found. A local server needs none."""
        return self.source(provider) is not None

    def for_provider(self, provider: str) -> str:
        """Return a provider's key, or "" if it needs none or gets it from a command."""
        return self._login(self._row(provider)).key

    async def credential(self, provider: str) -> str:
        """Return the key or token to send now. A token that is about to expire is renewed first."""
        if (row := self._row(provider)).key_command:
            return await self._from_command(row)
        login = self._login(row)
        if login.grant and login.grant.is_due:
            from refold.runtime.providers.oauth import renewed

            login = await renewed(self._credentials, row.name, self.command_environment)
            self._remember(row.name, login)
        return login.key

    async def identity(self, provider: str, wire: Wire) -> Identity:
        """Return the headers and query to send now."""
        key = await self.credential(provider)
        return identity(self._row(provider), wire, key, self._environment)

    def forget_expired(self, provider: str) -> bool:
        """Drop a rejected key that a command printed earlier. Return whether a new one may work."""
        self._from_commands.pop(provider, None)
        return provider in self._reused_keys

    async def _from_command(self, row: Provider) -> str:
        from refold.runtime.providers.key_command import run_key_command

        key, printed_s = self._from_commands.get(row.name, ("", 0.0))
        if time.time() - printed_s < _COMMAND_KEY_LIFE_S:
            self._reused_keys.add(row.name)
            return key
        self._reused_keys.discard(row.name)
        key = await run_key_command(row, self._environment)
        self._from_commands[row.name] = key, time.time()
        self.secrets.add(f"{row.name} key", [key])
        return key

    def _row(self, provider: str) -> Provider:
        return self._providers.get(provider) or provider_named(provider, self._settings)

    @cached_property
    def _other_credentials(self) -> "UserCredentials":
        from refold.events.secrets.credentials import UserCredentials

        return UserCredentials({**self._environment, **self._added}, self._workspace)

    def _read_test_files(self) -> Iterable[str]:
        from refold.runtime.project.fixture_files import read_test_files

        return read_test_files(self._workspace)

    def _find(self, row: Provider) -> tuple[str, Login | InKeyring] | None:
        def among(keys: Mapping[str, str], place: str) -> tuple[str, Login] | None:
            names = (name for name in row.key_variables if name in keys)
            return next(((name + place, Login(keys[name])) for name in names), None)

        stored = (STORED, self._logins[row.name]) if row.name in self._logins else None
        return among(self._exported, "") or stored or among(self.in_dotenv, " in .env")

    def _login(self, row: Provider) -> Login:
        source, login = self._find(row) or ("", None)
        if isinstance(login, InKeyring):
            login = self._open(row.name)
        if login:
            check_key(login.key, source)
            return login
        if row.sign_in:
            raise KeyMissing(
                f"you are not signed in to {row.name}", "Run ", Command("login", row.name)
            )
        if row.key_variables:
            raise KeyMissing(
                f"{row.key_variables[0]} is not set",
                "Export it, or run ",
                Command("login", row.name),
                ". `refold demo` needs no key",
            )
        return Login("")

    def _open(self, provider: str) -> Login | None:
        login = self._credentials.read(provider)
        return login and self._remember(provider, login)

    def _try_open(self, provider: str) -> None:
        with suppress(UsageError):  # A locked keyring is an error only once its key is needed.
            self._open(provider)

    def _remember(self, provider: str, login: Login) -> Login:
        self._logins[provider] = login
        self.secrets.add(f"{provider} key", login.secrets)
        return login


def check_key(key: str, source: str) -> None:
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{source} holds a character that no key has", "Copy it again")


def _keys_in(source: Mapping[str, str | None], variables: Collection[str]) -> dict[str, str]:
    return {name: key for name in sorted(variables) if (key := (source.get(name) or "").strip())}


def _dotenv(path: Path) -> Mapping[str, str | None]:
    if not path.is_file():
        return {}
    from refold.events.secrets.patterns import MAX_ENV_BYTES, env_values, is_placeholder

    try:
        if path.stat().st_size > MAX_ENV_BYTES:  # Skipping it would leave its keys unmasked.
            raise UsageError(f"{path} is over 1 MB, which is too large")
        values = env_values(path.read_bytes()).items()
        return {name: value for name, value in values if not is_placeholder(value or "")}
    except OSError:
        return {}  # Commands cannot read it either.
