"""Saves a login, for `refold login` and for the terminal."""

import os
from pathlib import Path

from refold.cli.arguments import home
from refold.cli.output import Line
from refold.events.store.atomic_write import lock_for
from refold.runtime.config import settings
from refold.runtime.project.keys import STORED, Keys
from refold.runtime.providers.credentials import Credentials, Login
from refold.runtime.providers.definitions import Provider


def save_login(row: Provider, new: Login, folder: Path, *, try_keyring: bool = True) -> list[Line]:
    """Save a login. Return where it went, and a warning if another key is used instead."""
    credentials = Credentials(home().folder)
    with lock_for(credentials.path):
        in_keyring = credentials.save(row.name, new, try_keyring=try_keyring)
    place = "the keyring" if in_keyring else f"{credentials.path}, which only you can read"
    lines: list[Line] = [(f"Saved the login for {row.title} in {place}.", None)]
    loaded = settings.load(home().folder, os.environ)
    if (source := Keys(os.environ, folder, home(), loaded).source(row.name)) != STORED:
        lines.append((f"{source} is set, and is used instead until you unset it.", "yellow"))
    return lines
