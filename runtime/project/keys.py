"""Find provider keys, and keep them out of commands and the log."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from refold.events.errors import Command, UsageError
from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.runtime.config.settings import Settings, load
from refold.runtime.providers.catalog import Provider, provider_named, providers
from refold.runtime.providers.credentials import Credentials, InKeyring, Login

# Any provider's key is a secret, whether or not refold can use it.
_OTHER_VARIABLES = (
    "ANTHROPIC_AUTH_TOKEN",
    "GEMINI_API_KEY",
    "GROQ_API_KEY",
    "MISTRAL_API_KEY",
    "OPENCODE_API_KEY",
)
STORED = "refold login"


class Keys:
    """Looks for keys in the environment, then among those of `refold login`, then in `.env`.

    With `settings`, the keyring is only opened when one of its keys is used or may appear in some
    text. Without them, `secrets` has every key from the start, which cleaning a log needs.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        workspace: Path,
        home: Home | None = None,
        settings: Settings | None = None,
    ) -> None:
        home = home or Home.named_in(environment)
        self._settings = settings or load(home.folder, {})
        self._providers = providers(self._settings)
        rows = chain(providers().values(), self._providers.values())
        variables = {*_OTHER_VARIABLES, *(name for row in rows for name in row.key_variables)}
        self._exported = _keys_in(environment, variables)
        self._dotenv = _keys_in(_dotenv(workspace / ".env"), variables)
        self._credentials = Credentials(home.folder)
        self._logins = self._credentials.entries()

        self.secrets = Secrets()
        for variable, key in chain(self._dotenv.items(), self._exported.items()):
            self.secrets.add(variable, [key])
        for name, login in list(self._logins.items()):
            if isinstance(login, Login):
                self._remember(name, login)
            elif settings:
                self.secrets.expect(login.openings, login.longest, partial(self._try_open, name))
            else:
                self._try_open(name)
        self.command_environment = {
            name: value
            for name, value in environment.items()
            if name not in variables and self.secrets.mask(value) == value
        }

    def source(self, provider: str) -> str | None:
        """Describe where a provider's key was found, or return None."""
        found = self._find(self._providers[provider]) if provider in self._providers else None
        return found[0] if found else None

    def has(self, provider: str) -> bool:
        """Return whether a key was found. A local server needs none."""
        return self.source(provider) is not None

    def for_provider(self, provider: str) -> str:
        """Return a provider's key, or "" for a server that needs none."""
        return self._login(self._row(provider)).key

    async def credential(self, provider: str) -> str:
        """Return the key or token to send now. A token that is about to expire is renewed first."""
        login = self._login(row := self._row(provider))
        if login.grant and login.grant.is_due:
            from refold.runtime.providers.oauth import renewed

            login = await renewed(self._credentials, row.name, self.command_environment)
            self._remember(row.name, login)
        return login.key

    def _row(self, provider: str) -> Provider:
        return self._providers.get(provider) or provider_named(provider, self._settings)

    def _find(self, row: Provider) -> tuple[str, Login | InKeyring] | None:
        def among(keys: Mapping[str, str], place: str) -> tuple[str, Login] | None:
            names = (name for name in row.key_variables if name in keys)
            return next(((name + place, Login(keys[name])) for name in names), None)

        stored = (STORED, self._logins[row.name]) if row.name in self._logins else None
        return among(self._exported, "") or stored or among(self._dotenv, " in .env")

    def _login(self, row: Provider) -> Login:
        source, login = self._find(row) or ("", None)
        if isinstance(login, InKeyring):
            login = self._open(row.name)
        if login:
            check_key(login.key, source)
            return login
        if row.sign_in:
            raise UsageError(
                f"you are not signed in to {row.name}", "Run ", Command("login", row.name)
            )
        if row.key_variables:
            raise UsageError(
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
    from refold.events.secrets.patterns import MAX_ENV_BYTES, env_values

    try:
        if path.stat().st_size > MAX_ENV_BYTES:  # Skipping it would leave its keys unmasked.
            raise UsageError(f"{path} is over 1 MB, which is too large")
        return env_values(path.read_bytes())
    except OSError:
        return {}  # Commands cannot read it either.
