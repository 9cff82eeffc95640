"""Provider keys: finding them, and keeping them from commands and the log."""

from collections.abc import Mapping
from pathlib import Path

from refold.events.errors import UsageError
from refold.events.secrets import Secrets
from refold.runtime.providers.catalog import provider_named, providers

# Any provider's key is a secret, whether or not refold can use it.
KEY_VARIABLES = {name for row in providers().values() for name in row.key_variables} | {
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "GEMINI_API_KEY",
    "GLM_API_KEY",
    "GROQ_API_KEY",
    "KIMI_API_KEY",
    "MINIMAX_API_KEY",
    "MISTRAL_API_KEY",
    "MOONSHOT_API_KEY",
    "OPENAI_API_KEY",
    "OPENCODE_API_KEY",
    "OPENROUTER_API_KEY",
    "XAI_API_KEY",
    "ZAI_API_KEY",
    "ZHIPU_API_KEY",
}


class Keys:
    """The keys in the environment, else in the project's `.env`."""

    def __init__(self, environment: Mapping[str, str], workspace: Path) -> None:
        found = [
            (variable, key)
            for source in (_dotenv(workspace / ".env"), environment)
            for variable in sorted(KEY_VARIABLES)
            if (key := (source.get(variable) or "").strip())
        ]
        self._by_variable = dict(found)
        self.secrets = Secrets({key: variable for variable, key in found})
        self.command_environment = {
            name: value
            for name, value in environment.items()
            if name not in KEY_VARIABLES and self.secrets.mask(value) == value
        }

    def for_provider(self, name: str) -> str:
        variables = provider_named(name).key_variables
        if not variables:
            return ""
        variable = next((each for each in variables if each in self._by_variable), variables[0])
        key = self._by_variable.get(variable)
        if key is None:
            raise UsageError(
                f"{variable} is not set. Export it, or try `refold demo`, which needs no key"
            )
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{variable} holds a character that no key has. Copy it again")
        return key


def _dotenv(path: Path) -> Mapping[str, str | None]:
    if not path.is_file():
        return {}
    import io
    import logging

    from dotenv import dotenv_values

    # The file is the project's: lines that are not for us are no cause for a warning.
    logging.getLogger("dotenv.main").setLevel(logging.ERROR)
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return {}  # Then commands cannot read it either.
    return dotenv_values(stream=io.StringIO(text), interpolate=False)
