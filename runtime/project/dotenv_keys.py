"""Move provider keys out of a project's `.env`, for sandboxes that cannot hide them there."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from refold.events.errors import UsageError
from refold.events.store.atomic_write import lock_for, replace_file
from refold.events.store.blobs import digest_of
from refold.events.store.disk import storing
from refold.events.store.home import Home
from refold.runtime.config.settings import load
from refold.runtime.project.keys import Keys, check_key
from refold.runtime.providers.catalog import providers
from refold.runtime.providers.credentials import Credentials, Login
from refold.sandbox.exec.dotenv_filter import without_keys


class Moved(NamedTuple):
    providers: list[str]  # Those that got a login.
    original: Path  # A copy of the file as it was.


def move_keys(
    workspace: Path, home: Home, environment: Mapping[str, str], *, try_keyring: bool
) -> Moved:
    """Save the keys in `.env` as logins, and remove their lines. Existing logins are kept."""
    path, settings = Path(os.path.realpath(workspace / ".env")), load(home.folder, environment)
    keys = Keys(environment, workspace, home)
    with storing(path):
        content = path.read_bytes() if path.is_file() else b""
    if (rest := without_keys(content, keys.secrets)) == content:
        raise UsageError(f"there is no provider key in {workspace / '.env'}")
    for variable, key in keys.in_dotenv.items():
        check_key(key, f"{variable} in .env")
    # A line may hold a key that no login takes, so the whole file is kept.
    original = home.folder / "set-aside" / f"dotenv-{digest_of(content)[:12]}"
    replace_file(original, content)
    credentials, saved = Credentials(home.folder), []
    with lock_for(credentials.path):
        for row in providers(settings).values():
            name = next((each for each in row.key_variables if each in keys.in_dotenv), None)
            if name and row.name not in credentials.entries():
                credentials.save(row.name, Login(keys.in_dotenv[name]), try_keyring=try_keyring)
                saved.append(row.name)
    replace_file(path, rest, keep_mode=True)
    return Moved(saved, original)
