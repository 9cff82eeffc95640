"""The ways to log in that an editor is offered."""

import os
import sys
from typing import Any

from acp import schema

from refold.cli.arguments import home
from refold.events.errors import UsageError
from refold.runtime.config import settings
from refold.runtime.project.keys import Keys
from refold.runtime.providers.catalog import default_model

IN_TERMINAL, SAVED_KEY = "terminal-login", "saved-key"


def methods(client: schema.ClientCapabilities | None) -> list[Any]:
    """Return a terminal login if the editor can run one. No key passes through the editor."""
    has_terminal = bool(client and client.auth and client.auth.terminal)
    # Editors that came before the `auth` capability need the whole command, in `_meta`.
    is_older = bool(client and (client.field_meta or {}).get("terminal-auth"))
    if not (has_terminal or is_older):
        how = "Run `refold login` in a terminal, then choose this"
        return [schema.AuthMethodAgent(id=SAVED_KEY, name="Use a saved key", description=how)]
    name, arguments = "Log in to a provider", [*sys.orig_argv[1:], "--login"]
    command = {"command": sys.executable, "args": arguments, "label": name}
    return [
        schema.TerminalAuthMethod(
            id=IN_TERMINAL,
            name=name,
            description="Save an API key, or sign in with a ChatGPT plan",
            args=["--login"],
            field_meta={"terminal-auth": command} if is_older else None,
        )
    ]


def check(method: str, model: str | None) -> None:
    """Raise KeyMissing unless a new session would now have a key."""
    if method not in (IN_TERMINAL, SAVED_KEY):
        raise UsageError(f"there is no way to log in called {method[:40]!r}")
    loaded = settings.load(home().folder, os.environ)
    keys = Keys(os.environ, home().folder, home(), loaded)
    keys.for_provider((model or default_model(loaded, keys.has)).partition("/")[0])
